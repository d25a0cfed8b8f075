import json
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from codegen.ir import I32
from codegen.simd.products.unit_choice import choose_unit
from stream_executor.host.processor import usable_target
from tests.support.programs import text_of
from xla_backend.tools.cli import main

X = np.ones((48, 48), np.float32)


def program(x):
    y = lax.fori_loop(0, 7, lambda _, y: jnp.tanh(y @ y), x)
    return lax.fori_loop(0, 100, lambda _, total: total * 0.5 + 1, y[0, 0])


def test_kernels_are_counted_and_traced(tmp_path):
    profile = xb.profile(program, X, runs=2)
    (product,) = (kernel for kernel in profile.kernels if "dot_general" in kernel.ops)
    assert (product.calls, product.flops) == (14, 14 * (2 * 48**3 + 48**2))
    assert product.bytes_accessed == 14 * 2 * X.nbytes
    assert product.source_lines[0].endswith(f"test_profiler.py:{program.__code__.co_firstlineno + 1}")
    (inlined,) = (kernel for kernel in profile.kernels if "multiply" in kernel.ops)
    assert inlined.name.startswith("while") and inlined.flops >= 2 * 100 * 2
    assert {"import", "fusion", "kernels", "llvm"} <= set(profile.compile_seconds)
    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == product.name for event in events) == 14


def test_a_loop_in_tiles_is_one_row_with_all_its_trips():
    def recurrence(y, w):
        return lax.fori_loop(0, 20, lambda _, y: jnp.tanh(y @ w), y)

    profile = xb.profile(recurrence, np.ones((64, 48), np.float32), X, runs=1)
    (row,) = (kernel for kernel in profile.kernels if "dot_general" in kernel.ops)
    assert row.name.startswith("tiled_call") and "tanh" in row.ops and row.calls == 1
    assert row.flops == pytest.approx(20 * 64 * (2 * 48**2 + 48), rel=0.01)
    line = f"test_profiler.py:{recurrence.__code__.co_firstlineno + 1}"
    assert any(x.endswith(line) for x in row.source_lines)


def test_a_product_is_rated_against_the_unit_that_it_ran_on(tmp_path):
    def function(x, codes):
        return jnp.tanh(x), x @ x, jnp.dot(codes, codes, preferred_element_type=np.int32)

    profile = xb.profile(function, X, np.ones((64, 64), np.int8), runs=1)
    rows = {kernel.name: kernel for kernel in profile.kernels}
    assert rows["fusion f32[48,48]"].unit_ceiling is None
    assert rows["dot_general f32[48,48]"].unit_ceiling == ("f32 multiply-add", profile.peak_flops)
    row = rows["dot_general s32[64,64]"]
    name, flops = row.unit_ceiling
    assert name == choose_unit(64, 64, [64], I32, ("s8", "s8"), False, usable_target()).unit.name
    lines = str(profile).splitlines()
    assert f"  {name}: {flops / 1e9:.1f} GFLOP/s" in lines
    line = next(line for line in lines if line.endswith(f" on {name}"))
    assert line.split()[5] == f"{row.flops / row.seconds / flops:.0%}"
    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["args"].get("unit") for event in events} == {None, "f32 multiply-add", name}


def test_the_kernels_of_one_source_line_share_a_row():
    def model(x, weights):
        for w in weights:
            x = jnp.tanh(w @ x)
            x = x @ w
        return x

    profile = xb.profile(model, X, [X / 999] * 30, runs=2)
    lines = str(profile).splitlines()
    by_line = lines[lines.index("by source line:") + 2 : lines.index("by kernel:")]
    by_kernel = lines[lines.index("by kernel:") + 2 : -1]
    rows = {row.partition("test_profiler.py:")[2].split()[0]: row.split()[1:3] for row in by_line}
    first = model.__code__.co_firstlineno
    assert rows == {str(first + 2): ["30", "60"], str(first + 3): ["30", "60"]}
    assert sum(float(row.partition("%")[0]) for row in by_line) == pytest.approx(100, abs=0.11)
    assert len(profile.kernels) == 60 and by_kernel[-1].endswith("in 30 more kernels")
    assert all(row.split()[1:3] == ["1", "2"] for row in by_kernel[:-1])


def test_the_command_prints_a_table(tmp_path, capsys):
    (tmp_path / "program.mlir").write_text(text_of(program, X))
    assert main(["profile", str(tmp_path / "program.mlir"), "--trace", str(tmp_path / "trace.json")]) == 0
    assert "dot_general f32[48,48] [dot_general tanh] test_profiler.py:" in capsys.readouterr().out
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_a_jax_program_is_profiled_through_the_environment(tmp_path):
    code = "import jax, numpy; jax.jit(jax.nn.softmax)(numpy.ones((9, 99), 'f'))"
    environment = {**os.environ, "JAX_PLATFORMS": "xb_cpu", "XLA_BACKEND_PROFILE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    (table,) = tmp_path.glob("*softmax.txt")
    assert "exponential" in table.read_text()
    assert len(json.loads(table.with_suffix(".json").read_text())["traceEvents"]) == 3


def test_a_platform_without_timings_says_so():
    with pytest.raises(xb.UnsupportedError, match="does not time its kernels"):
        xb.profile(jnp.abs, X, platform="interpreter")
