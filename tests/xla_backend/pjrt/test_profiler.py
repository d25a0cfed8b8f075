"""The CPU's kernels in the traces of `jax.profiler`."""

import collections
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable

import xla_backend as xb
from tests.support.process import run_python
from tests.support.traces import X, check_traces_program, line_of, program, traced
from xla_backend.runtime.profiling import native_log
from xla_backend.runtime.timings import MOST_LOOP_EVENTS


@pytest.fixture(autouse=True)
def device():
    with jax.default_device(jax.devices("xb_cpu")[0]):
        yield jax.devices("xb_cpu")[0]


def test_a_program_that_was_compiled_before_shows_its_kernels(tmp_path):
    check_traces_program(jax.jit(program), tmp_path, "/host:CPU")


def test_a_trace_has_only_its_own_calls_even_of_programs_that_are_gone(tmp_path):
    early = jax.jit(lambda x: jnp.sin(x))
    with traced(tmp_path / "first") as first:
        early(X).block_until_ready()
    early(X).block_until_ready()
    with traced(tmp_path / "second") as second:
        jax.jit(lambda x: jnp.cos(x))(X).block_until_ready()
        gc.collect()
    assert [[kernel.ops for kernel in trace.kernels] for trace in (first, second)] == [["sine"], ["cosine"]]


def test_a_function_of_jaxs_own_has_the_line_of_each_call(tmp_path):
    def function(x):
        y = jnp.cumsum(x)
        return jnp.cumsum(y)

    with traced(tmp_path) as trace:
        jax.jit(function)(X[0]).block_until_ready()
    assert [kernel.source for kernel in trace.kernels] == [line_of(function, x) for x in ("y =", "return")]


def test_kernels_have_the_named_scopes_of_their_ops_and_of_the_calls_around_them(tmp_path):
    @jax.jit
    def layer(x):
        with jax.named_scope("product"):
            x = x @ x
        return jax.named_call(jnp.tanh, name="activation")(x)

    def model(x):
        for name in ("encoder", "decoder"):
            with jax.named_scope(name):
                x = layer(x)
        return x

    with traced(tmp_path) as trace:
        jax.jit(model)(X).block_until_ready()
    assert [kernel.scopes.split() for kernel in trace.kernels if "dot_general" in kernel.ops] == [
        [f"jit(model)/{name}/product", f"jit(model)/{name}/activation"] for name in ("encoder", "decoder")
    ]


def test_xlas_own_programs_get_no_line_of_ours(tmp_path):
    x = jax.device_put(X, jax.devices("cpu")[0])
    with traced(tmp_path) as trace:
        jnp.sin(x).block_until_ready()
    assert trace.kernels == []


def test_a_long_loop_shows_its_first_kernels_and_leaves_room_for_what_follows(tmp_path):
    def function(x, trips):
        return jnp.cumsum(lax.fori_loop(0, trips, lambda _, x: x[::-1] + 1, x))

    function, x = jax.jit(function), np.zeros(500, np.float32)
    function(x, 1)
    with traced(tmp_path) as trace:
        result = function(x, 3 * MOST_LOOP_EVENTS).block_until_ready()
    assert result[0] == 3 * MOST_LOOP_EVENTS
    (loop,) = (kernel for kernel in trace.kernels if kernel.name.startswith("while"))
    inside = [kernel for kernel in trace.kernels if loop.start < kernel.end < loop.end]
    assert len(inside) == MOST_LOOP_EVENTS
    assert trace.kernels[-1].start >= loop.end and "cumulative" in trace.kernels[-1].ops


def test_a_full_trace_says_what_it_lacks(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(native_log.recorder(), "_trace_log", native_log.EventLog(3))
    function = jax.jit(jnp.sin)
    with traced(tmp_path) as trace:
        jax.block_until_ready([function(X) for _ in range(5)])
    assert len(trace.kernels) == 3 and "lacks its last 2 kernels" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_only_the_branches_that_are_taken_show(seed, tmp_path):
    branches = {"sine": jnp.sin, "cosine": jnp.cos, "tanh": jnp.tanh}

    def function(x, choices):
        # The transpose keeps the loop from being cut into tiles.
        return lax.scan(lambda x, choice: (lax.switch(choice, [*branches.values()], x).T, None), x, choices)[
            0
        ]

    choices = np.random.default_rng(seed).integers(0, 3, 20)
    with traced(tmp_path) as trace:
        jax.jit(function)(X, choices).block_until_ready()
    shown = [kernel.ops for kernel in trace.kernels if getattr(kernel, "ops", "") in branches]
    assert shown == [list(branches)[choice] for choice in choices]


def test_calls_on_several_threads_do_not_overlap_on_a_line(device, tmp_path):
    function, x = jax.jit(lambda x: jnp.sin(x @ x) @ x), jax.device_put(X, device)
    function(x).block_until_ready()
    with traced(tmp_path) as trace, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: function(x).block_until_ready(), range(30)))
    assert collections.Counter(collections.Counter(x.run_id for x in trace.kernels).values()) == {2: 30}
    for line in {kernel.line for kernel in trace.kernels}:
        kernels = [kernel for kernel in trace.kernels if kernel.line == line]
        assert all(first.end <= second.start for first, second in itertools.pairwise(kernels))


def test_restored_machine_code_keeps_its_names_and_lines(device, tmp_path):
    compiled = jax.jit(program).lower(X).compile()
    saved = serialize_executable.serialize(compiled)
    restored = serialize_executable.deserialize_and_load(*saved, device.client, [device])
    with traced(tmp_path) as trace:
        compiled(X).block_until_ready()
        restored(X).block_until_ready()
    labels = [(kernel.name, getattr(kernel, "source", None)) for kernel in trace.kernels]
    assert labels[: len(labels) // 2] == labels[len(labels) // 2 :]
    assert labels[-1][1] == line_of(program, "sin")


def test_a_profile_and_a_trace_may_be_taken_at_once(tmp_path):
    xb.profile(jnp.sin, X, runs=1)  # The ceilings are measured once.
    with traced(tmp_path) as trace:
        profile = xb.profile(jnp.sin, X, runs=2)
    assert (profile.kernels[0].calls, [kernel.ops for kernel in trace.kernels]) == (2, ["sine"] * 3)


def test_each_device_has_a_line_and_a_trace_may_be_left_on_at_exit(tmp_path):
    code = f"""
import pathlib, jax, numpy as np
from tests.support.traces import X, traced
function = jax.pmap(lambda x: jax.lax.psum(x @ x, "i"), "i")
function(np.stack([X, X]))
with traced(pathlib.Path({str(tmp_path)!r})) as trace:
    function(np.stack([X, X])).block_until_ready()
print(*sorted(x.line for x in trace.kernels if x.name.startswith("dot_general")), sep="\\n")
jax.profiler.start_trace({str(tmp_path)!r})
function(np.stack([X, X]))
"""
    finished = run_python("-c", code, JAX_PLATFORMS="xb_cpu", XLA_BACKEND_CPU_DEVICES="2")
    assert (finished.returncode, finished.stderr) == (0, "")
    assert [line[:28] for line in finished.stdout.splitlines()] == [
        f"xla-backend kernels on CPU {x}" for x in "01"
    ]


def test_kernels_that_share_a_round_or_a_callee_each_show(tmp_path):
    @jax.jit
    def layer(arrays):
        for _ in range(30):
            arrays = [jnp.sin(lax.optimization_barrier(x)) for x in arrays]
        return arrays

    def function(arrays):
        for _ in range(20):
            arrays = layer(arrays)
        return arrays

    function, arrays = jax.jit(function), [np.full(500, n, np.float32) for n in range(4)]
    expected = function(arrays)
    with traced(tmp_path) as trace:
        np.testing.assert_array_equal(function(arrays), expected)
    assert sum(getattr(kernel, "ops", "") == "sine" for kernel in trace.kernels) == 4 * 30 * 20
    assert all(first.end <= second.start for first, second in itertools.pairwise(trace.kernels))
