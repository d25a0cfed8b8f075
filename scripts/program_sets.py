"""The programs that scripts compile without running them: benchmarks, and files of StableHLO cases."""

import json
import lzma
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from xla_backend.frontend.programs import read_program
from xla_backend.runtime.source import Source

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def add_case_options(parser, every):
    parser.add_argument(
        "--cases", help="more programs: lines of JSON with a name and a module, in an xz file"
    )
    parser.add_argument("--every", type=int, default=every, help="take only every Nth of those cases")


def case_sources(path, every):
    if path is None:
        return
    with lzma.open(path, "rt") as lines:
        for case in map(json.loads, lines.readlines()[::every]):
            yield case["name"], Source(content=case["module"])


def benchmark_sources(path, platform):
    """The workloads of a benchmark file, at the sizes that it gives them on this platform."""
    for name, (_, build) in runpy.run_path(str(path))["WORKLOADS"].items():
        build.__globals__["rng"] = _Unfilled()
        function, arguments = build(big=platform != "cpu")
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)), arguments)
        yield name, read_program(function, shapes, platform).source


class _Unfilled(np.random.Generator):
    """Gives ones in place of gigabytes of normally distributed numbers."""

    def __init__(self):
        super().__init__(np.random.PCG64(0))

    def standard_normal(self, size=None, dtype=np.float64):
        return np.broadcast_to(np.ones((), dtype), size or ())
