"""Each target's object is linked and run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.aot.machines import MACHINES, run_tool, tool
from tests.support.aot.models import EXACT, MODELS, case
from tests.support.programs import run
from xla_backend.aot.build import build
from xla_backend.aot.functions import AotFunction
from xla_backend.frontend.programs import read_program
from xla_backend.tools.testing.comparison import mismatch

DIVISION = {
    "armv7": {"__aeabi_idiv", "__aeabi_idivmod", "__aeabi_uidiv", "__aeabi_uidivmod"},
    "hexagon": {"__hexagon_divsi3", "__hexagon_modsi3", "__hexagon_udivsi3", "__hexagon_umodsi3"},
}
DIVISION["armv7-neon"] = DIVISION["armv7"]
CONVERSIONS = ["integers", "floats"]


def check(machine, names, folder):
    cases = list(map(case, names))
    built = build([function for function, _, _ in cases], machine.options)
    outputs = machine.run(built, [(function, arguments) for function, arguments, _ in cases], folder)
    for name, results, (_, _, expected) in zip(names, outputs, cases, strict=True):
        for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            if name in MODELS:
                np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5, err_msg=name)
            else:
                assert mismatch(result, wanted) == "", f"{name}, result {number}"
    return built


@pytest.mark.parametrize("name", MACHINES)
def test_models_and_awkward_values_match_the_evaluator(name, tmp_path):
    if name == "wasm32":
        tool("wasm-ld")
    apart = CONVERSIONS if name == "riscv64-v" else []
    built = check(MACHINES[name], [x for x in (*MODELS, *EXACT) if x not in apart], tmp_path)
    assert set(built.support_routines) <= DIVISION.get(name, set())


def test_vector_conversions_on_riscv(tmp_path):
    version = re.findall(rb"version (\d+)\.(\d+)", run_tool("qemu-riscv64", "--version"))[0]
    if tuple(map(int, version)) < (8, 1):
        pytest.skip("qemu-riscv64 8.1 is not installed, and earlier versions abort on these instructions")
    check(MACHINES["riscv64-v"], CONVERSIONS, tmp_path)


def test_optimizing_for_size_makes_less_code_for_the_same_results(tmp_path):
    usual = MACHINES["cortex-m4"]
    small = check(usual.with_options(optimize_size=True), list(MODELS), tmp_path)
    assert small.code_bytes < build([case(name)[0] for name in MODELS], usual.options).code_bytes


def test_a_vendor_names_its_own_llc_and_data_layout(tmp_path):
    if int(re.findall(rb"LLVM version (\d+)", run_tool("llc", "--version"))[0]) < 15:
        pytest.skip("llc 15 is not installed, and earlier versions have no opaque pointers")
    (tmp_path / "llc").symlink_to(tool("llc"))
    (tmp_path / "chip.toml").write_text(
        """
        triple = "aarch64-acme-linux-gnu"
        cpu = "cortex-a53"
        vector_bytes = 16
        vector_registers = 32
        llc = "./llc"
        data_layout = "e-m:e-i8:8:32-i16:16:32-i64:64-i128:128-n32:64-S128-Fn32"
        """
    )
    machine = MACHINES["aarch64"].with_options(triple=str(tmp_path / "chip.toml"), extras=["llvm"])
    built = check(machine, ["transformer", "floats", "indexing"], tmp_path)
    assert b'target datalayout = "e-m:e-i8:8:32' in built.files["model.ll"]
    assert b"<4 x float>" in built.files["model.ll"]
    assert built.stack_bytes > 0


@pytest.mark.parametrize("name", ["c", "armv7-neon"])
def test_fused_attention_needs_no_vectors_and_no_division(name, tmp_path):
    def attend(q, k, v, filled):
        return jax.nn.softmax(jnp.where(jnp.arange(len(k)) < filled, q @ k.T, -1e30)) @ v

    numbers = np.random.default_rng(0).standard_normal((2100, 5)).astype(np.float32)
    cases = [(numbers[:queries], numbers, numbers, np.int32(150)) for queries in (3, 70)]
    calls = [
        (AotFunction.of_program(f"model_{number}", read_program(attend, arguments, "cpu")), arguments)
        for number, arguments in enumerate(cases)
    ]
    built = build([function for function, _ in calls], MACHINES[name].options)
    assert built.workspace_bytes < 70 * 2100 * 4
    assert not built.support_routines
    for (function, arguments), results in zip(calls, MACHINES[name].run(built, calls, tmp_path), strict=True):
        np.testing.assert_allclose(results, run(function.module, *arguments), atol=1e-5)
