"""Shared partitioning, on the device of examples/tiled."""

import dataclasses
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import xla_backend as xb
from stream_executor.stream import ThreadStream
from tests.support.opencl_devices import whole_numbers as numbers
from tests.support.programs import module_of, run
from tests.support.tiled_example import tiled_backend
from transfer import Literal
from xla_backend.backends.library.steps import Part, Transfer
from xla_backend.runtime.registry import get_devices

FALLBACK = xb.Options(cpu_fallback=True, verify=True)
X, W = numbers(9, 9, limit=2), numbers(9, 9, limit=1, seed=1)


@pytest.fixture(autouse=True)
def package():
    return tiled_backend()


def check(function, *arguments, options=FALLBACK, platform="tiled", aliases=()):
    """Compare with the evaluator, exactly. Returns the executable."""
    device, donated = get_devices(platform)[0], dict(aliases).values()
    module = dataclasses.replace(module_of(function, *arguments), aliases=dict(aliases))
    executable, inputs = device.compile(module, options), [device.put(Literal.of(x)) for x in arguments]
    results, _ = device.run(executable, inputs, donated)
    for result, expected in zip(results, run(module, *arguments), strict=True):
        assert_array_equal(device.read(result).value, expected, strict=True)
    for number in set(range(len(inputs))) - set(donated):
        assert_array_equal(device.read(inputs[number]).value, arguments[number])
    return executable


def outline(executable):
    """The parts by their sides and the transfers by their counts, indented as they are nested."""

    def word(step):
        if isinstance(step, Transfer):
            return f"{len(step.outputs)} to {step.side.name}"
        return step.side.name if isinstance(step, Part) else step.op.opcode

    return [" " * depth + word(step) for depth, step in executable.block.walk()]


def test_another_op_is_an_error_that_names_it_and_its_line():
    def program(x):
        return jnp.cos(jnp.tanh(x @ x))

    line = program.__code__.co_firstlineno + 1
    message = rf"tiled cannot run tanh\(f32\[9,9\]\).*test_partitioning.py:{line} .*cosine.*CPU_FALLBACK=1"
    with pytest.raises(xb.UnsupportedError, match=message):
        xb.compile(program, X, platform="tiled")
    with jax.enable_x64(), pytest.raises(xb.UnsupportedError, match=r"add\(f64.*test_partitioning.py"):
        xb.compile(lambda x: x + x, X.astype(np.float64), platform="tiled")


def test_each_op_on_the_cpu_and_each_transfer_is_reported(caplog, monkeypatch):
    monkeypatch.setenv("XLA_BACKEND_CPU_FALLBACK", "1")
    with caplog.at_level(logging.INFO, "xla_backend"):
        executable = xb.compile(lambda x: jnp.abs(x @ x) @ x, X, platform="tiled")
    assert_array_equal(executable(X), abs(X @ X) @ X)
    lines = [
        "transfer to cpu: f32[9,9] from dot_general at ",
        "on cpu: abs(",
        "transfer to tiled: f32[9,9] from abs",
    ]
    summary, *details = caplog.records
    assert summary.levelname == "WARNING"
    assert "ops on cpu 1, transfers 2 (648 bytes); the cpu runs abs" in summary.message
    for line, record in zip(lines, details, strict=True):
        assert line in record.message and "test_partitioning.py" in record.message
        assert f"// {line}" in executable.text()


def test_a_convolution_on_the_cpu_can_be_timed():
    def program(x, w):
        return lax.conv((x @ w)[None, None], w[None, None, :3, :3], (1, 1), "SAME")

    executable = check(program, X, W, options=dataclasses.replace(FALLBACK, time_convolutions=True))
    assert "on cpu: convolution(" in executable.text("optimized")


def test_independent_work_shares_parts():
    executable = check(lambda x, w: [jnp.abs(x @ w) @ w, jnp.sign(w @ x) @ x, -(x @ x) @ w], X, W)
    assert outline(executable) == ["tiled", "3 to cpu", "cpu", "3 to tiled", "tiled"]


def test_cheap_ops_go_where_they_save_transfers():
    def program(x, w):
        y = x @ w + 1
        for _ in range(4):
            y = jnp.abs(y * 2 - 3) + 1
        return (y @ w) * 2

    assert outline(check(program, X, W)) == ["tiled", "1 to cpu", "cpu", "1 to tiled", "tiled"]


def test_a_program_that_the_device_has_never_uses_the_cpu(caplog):
    for options in (xb.Options(), FALLBACK):
        assert outline(check(lambda x, w: (x @ w * 2).sum(0), X, W, options=options)) == ["tiled"]
    assert not caplog.records


def test_the_host_steers_a_loop_whose_products_stay_on_the_device():
    def program(x, w, scale, trips):
        return lax.fori_loop(0, trips, lambda step, y: (jnp.sign(y @ w) * scale + step) @ w, x)

    for trips in (0, 3):
        executable = check(program, X, W, W, np.int32(trips))
    inside = [line.strip() for line in outline(executable) if line.startswith(" ")]
    assert inside.count("tiled") == 2
    assert [line for line in inside if " to " in line] == ["1 to cpu", "1 to tiled"]


def test_a_loop_without_costly_device_ops_runs_whole_on_the_cpu():
    executable = check(lambda x: lax.fori_loop(0, 50, lambda _, y: jnp.abs(y - 3), x @ x), X)
    assert outline(executable) == ["tiled", "1 to cpu", "cpu", "1 to tiled"]


@pytest.mark.parametrize("index", [-1, 0, 1, 2])
def test_branches_in_loops_with_swapped_carries(index):
    def program(x, w, index):
        def body(step, pair):
            branches = [lambda y: jnp.sign(y @ w), lambda y: y, lambda y: jnp.ones_like(y) @ w]
            return pair[1], lax.switch(index + step, branches, pair[0])

        once = jax.jit(lambda pair: lax.fori_loop(0, 3, body, pair))
        return once(once((x, w)))

    check(program, X, W, np.int32(index))


def test_a_branch_of_supported_ops_needs_no_fallback():
    text = """
    func.func @main(%i: tensor<i32>, %x: tensor<4xf32>) -> tensor<4xf32> {
      %y = "stablehlo.case"(%i) ({ stablehlo.return %x : tensor<4xf32> }, {
        %sum = stablehlo.add %x, %x : tensor<4xf32>
        stablehlo.return %sum : tensor<4xf32>
      }) : (tensor<i32>) -> tensor<4xf32>
      return %y : tensor<4xf32>
    }"""
    executable = xb.compile(text, platform="tiled")
    assert [executable(index, np.ones(4, np.float32))[0] for index in (0, 1, -5, 9)] == [1, 2, 2, 2]


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: (w, x),
        lambda x, w: (x @ w, w @ x),
        lambda x, w: (jnp.abs(w), x, x, np.float32(3), jnp.zeros((0, 2))),
        lambda x, w: lax.fori_loop(0, 3, lambda _, pair: (pair[1], pair[0] @ w), (x, w)),
        lambda x, w: lax.optimization_barrier((w @ w, x)),
    ],
)
def test_donation(program):
    for aliases in ({0: 0, 1: 1}, {0: 1, 1: 0}, {1: 1}):
        assert check(program, X, W, aliases=aliases).module.aliases == aliases


def test_nothing_is_merged_or_hoisted_across_a_barrier():
    def program(x, w):
        first, again = lax.optimization_barrier((jnp.abs(x @ w), x))
        return first + again @ w

    lines = outline(check(program, X, W))
    assert lines.count("tiled") == 2 and lines[-1] == "tiled" and "optimization_barrier" in lines


@pytest.mark.parametrize("ordered", [False, True])
def test_callbacks_run_in_order_between_device_parts(ordered):
    seen = []

    def program(x, w):
        def body(_, y):
            jax.debug.callback(lambda y: seen.append(float(y[0, 0])), y @ w, ordered=ordered)
            jax.debug.callback(lambda: seen.append("next"), ordered=ordered)
            return jax.pure_callback(np.negative, y, y @ w)

        return lax.fori_loop(0, 2, body, x)

    assert_array_equal(xb.compile(program, X, W, platform="tiled", options=FALLBACK)(X, W), X @ W @ W)
    assert seen == [(X @ W)[0, 0], "next", -(X @ W @ W)[0, 0], "next"]


def test_a_custom_call_has_its_platforms_target_and_fails_its_waiter():
    xb.register_custom_call(
        "invert", lambda x: np.float32([1 / value for value in x.tolist()]), platform="tiled"
    )
    invert, x = jax.ffi.ffi_call("invert", jax.ShapeDtypeStruct((2,), np.float32)), np.float32([1, 2])
    with pytest.raises(xb.UnsupportedError, match="cannot run 'invert'"):
        xb.compile(invert, x, platform="tiled")
    executable = xb.compile(lambda x: invert(x + x), x, platform="tiled", options=FALLBACK)
    with pytest.raises(xb.ExecutionError, match="division by zero"):
        executable(x - 1)
    assert executable(x).tolist() == [0.5, 0.25]


def test_a_driver_with_queues_of_its_own(package):
    class Queue(ThreadStream):
        def is_current_thread(self):
            """Work that waited for its own queue would hang."""
            return False

    class Executor(package.TiledExecutor):
        stream_class = Queue

    xb.register_backend("queued", xb.Backend(**vars(package.BACKEND) | {"executor": Executor}))
    check(lambda x, w: lax.fori_loop(0, 2, lambda _, y: jnp.abs(y @ w), x), X, W, platform="queued")


def test_temporaries_are_freed_as_they_die():
    def program(x):
        for _ in range(10):
            x = jnp.sign(x @ x)
        return x

    device, in_use = get_devices("tiled")[0], []

    def watched(x):
        y = program(x)
        jax.debug.callback(lambda _: in_use.append(device.executor.memory_stats().bytes_in_use), y)
        return y

    executable = xb.compile(watched, X, platform="tiled", options=FALLBACK)
    before = device.executor.memory_stats().bytes_in_use
    executable(X)
    assert in_use[0] - before <= 4 * 16 * 128 * 4
    assert executable._executable.workspace_bytes == 2 * 16 * 128 * 4
    assert re.search(r"parts on tiled 10\b", executable.text())


def test_a_saved_program_is_partitioned_again(tmp_path):
    options = dataclasses.replace(FALLBACK, cache_dir=tmp_path)
    xb.compile(lambda x: abs(x @ x), X, platform="tiled", options=options).save(tmp_path / "program.xbx")
    assert_array_equal(xb.load(tmp_path / "program.xbx", options=options)(X), abs(X @ X))
    with pytest.raises(xb.UnsupportedError, match="cannot run abs"):
        xb.load(tmp_path / "program.xbx")


def test_a_lack_of_room_shows_before_the_call_starts(monkeypatch):
    def refuse(size):
        if size > 1 << 20:
            raise MemoryError("no room")
        return allocate(size)

    device, x = get_devices("tiled")[0], numbers(2048, 8)
    executable = device.compile(module_of(lambda x: (x @ x.T) @ x, x), FALLBACK)
    allocate, argument = device.executor.allocate, device.put(Literal.of(x))
    monkeypatch.setattr(device.executor, "allocate", refuse)
    with pytest.raises(MemoryError, match="no room"):
        device.prepare(executable, [argument], donated=())
