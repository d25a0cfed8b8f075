"""Takes a trace with JAX's profiler, and reads our kernels back from its files."""

import contextlib
import gzip
import inspect
import itertools
import json
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xla_backend as xb
from xla_backend.backends.grid import stopwatch

SIDE, TRIPS = 200, 5
X = np.full((SIDE, SIDE), 1 / SIDE, np.float32)


def program(x):
    y = jnp.exp(x)[::-1].T
    y = lax.fori_loop(0, TRIPS, lambda _, y: jnp.tanh(y @ y), y)
    return jnp.sin(y)


def line_of(function, text):
    """The `file:line` at which a function's source has this text."""
    lines, first = inspect.getsourcelines(function)
    (number,) = (number for number, line in enumerate(lines, first) if text in line)
    return f"{function.__code__.co_filename}:{number}"


def _events(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # jaxlib's own iterators lack a module.
        return [
            SimpleNamespace(
                name=x.name, plane=plane.name, line=line.name, start=x.start_ns, end=x.end_ns, **dict(x.stats)
            )
            for plane in jax.profiler.ProfileData.from_file(str(path)).planes
            for line in plane.lines
            for x in line.events
            if x.name == "block" or line.name.startswith("xla-backend")
        ]


@contextlib.contextmanager
def traced(folder, perfetto=False):
    """Gives an object that afterwards has the `kernels` in order, and the host's event for the `block`."""
    trace = SimpleNamespace()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with (
        jax.profiler.trace(folder, create_perfetto_trace=perfetto, profiler_options=options),
        jax.profiler.TraceAnnotation("block"),
    ):
        yield trace
    (path,) = folder.rglob("*.xplane.pb")
    events = sorted(_events(path), key=lambda event: (event.start, -event.end))
    (trace.block,) = (event for event in events if event.name == "block")
    trace.kernels = [event for event in events if event is not trace.block]
    if perfetto:
        with gzip.open(path.with_name("perfetto_trace.json.gz")) as file:
            trace.slices = [x for x in json.load(file)["traceEvents"] if "hlo_op" in x.get("args", ())]


def check_traces_program(function, folder, plane):
    """Trace two later calls of a compiled form of `program`, and check all that a trace should tell."""
    expected = np.asarray(function(X))
    with traced(folder, perfetto=True) as trace:
        results = jax.block_until_ready([function(X), function(X)])
    assert all(np.array_equal(result, expected) for result in results)

    assert {(x.plane, x.hlo_module, x.device_ordinal) for x in trace.kernels} == {(plane, "jit_program", 0)}
    assert all(trace.block.start <= x.start <= x.end <= trace.block.end for x in trace.kernels)
    run_ids = {kernel.run_id for kernel in trace.kernels}
    assert len(run_ids) == 2
    for run_id in run_ids:
        kernels = [kernel for kernel in trace.kernels if kernel.run_id == run_id]
        (loop,) = (x for x in kernels if x.name.startswith("while"))
        kernels.remove(loop)
        assert all(first.end <= second.start for first, second in itertools.pairwise(kernels))
        (before,) = (x for x in kernels if "exponential" in getattr(x, "ops", ""))
        products = [x for x in kernels if x.name.startswith(("dot_general", "__cublas"))]
        assert len(products) == TRIPS and {x.source for x in products} == {line_of(program, "y @ y")}
        assert before.end <= loop.start <= products[0].start < products[-1].end <= loop.end
        assert before.source == line_of(program, "exp")
        assert loop.end <= kernels[-1].start and kernels[-1].source == line_of(program, "sin")
    in_perfetto = sorted((x["name"], x["args"].get("source", "")) for x in trace.slices)
    assert in_perfetto == sorted((x.name, getattr(x, "source", "")) for x in trace.kernels)


def _turn(x):
    return jnp.roll(x, 1) + 1


LONG_LOOPS = {
    "counted": lambda x, _: lax.fori_loop(0, 31, lambda _, x: _turn(x), x),
    "open": lambda x, trips: lax.fori_loop(0, trips, lambda _, x: _turn(x), x),
    "nested": lambda x, trips: lax.fori_loop(
        0, trips // 10, lambda _, x: lax.fori_loop(0, 10, lambda _, x: _turn(x), x), _turn(x)
    ),
}
"""Each turns its array 31 times, in a loop whose carry trades places with a spare."""


def check_cuts_long_loop(platform, kind, folder, monkeypatch):
    """Wherever a grid device's trace stops following a loop, the result is right and later kernels show."""
    x = np.arange(50_000, dtype=np.float32)
    arguments = x, np.int32(31)
    function = xb.compile(lambda *x: -LONG_LOOPS[kind](*x)[::2], *arguments, platform=platform)
    monkeypatch.setattr(stopwatch, "_MOST_UNREAD_MARKS", 5)
    for most_events in (4, 7, 14):
        monkeypatch.setattr(stopwatch, "MOST_LOOP_EVENTS", most_events)
        with traced(folder / str(most_events)) as trace:
            assert np.array_equal(function(*arguments), -(np.roll(x, 31) + 31)[::2])
        loop = next(kernel for kernel in trace.kernels if kernel.name.startswith("while"))
        inside = [x for x in trace.kernels if x is not loop and loop.start <= x.start <= x.end <= loop.end]
        assert len(inside) == most_events
        assert trace.kernels[-1].start >= loop.end and "negate" in trace.kernels[-1].ops
