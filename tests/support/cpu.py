"""Runs modules through the CPU compiler for variants of this machine, with no runtime in between."""

import dataclasses

import numpy as np

from codegen.targets.cpu_units import units_with
from stream_executor.host.processor import usable_target
from tests.support.guard_pages import WholeWorkspace, run_guarded
from tests.support.programs import module_of, run
from xla_backend.backends.native.pipeline import cpu_passes
from xla_backend.buffers.verifier import verify_buffers
from xla_backend.passes.pipeline import Pipeline

HOST = dataclasses.replace(usable_target(), thread_count=2)


def _narrowed(vector_bytes, **changes):
    width = min(vector_bytes, HOST.vector_bytes)
    permuted_bits = HOST.permuted_bits[:1] if width == 32 else ()
    return dataclasses.replace(
        HOST,
        vector_bytes=width,
        has_exponent_instructions=False,
        permuted_bits=permuted_bits,
        matrix_units=units_with(HOST.architecture, width, ()),
        **changes,
    )


TARGETS = {
    "host": HOST,
    "small caches": _narrowed(32, vector_registers=16, l1_bytes=1 << 10, l2_bytes=8 << 10, thread_count=3),
    "narrow": _narrowed(16, vector_registers=16, has_fma=False, thread_count=1),
    "scalar": _narrowed(0, vector_registers=16, l2_bytes=16 << 10),
}
"""Small caches make small arrays take the paths of large ones."""


def optimize(module, target=HOST):
    module = Pipeline(cpu_passes(target), verify=True).run(module)
    verify_buffers(module)
    return module


def kernels_of(computation):
    return [x for x in computation.walk() if x.opcode == "fusion"]


def execute(module, arguments, target=HOST, workspace=WholeWorkspace):
    """The results of an optimised module, which runs with a guard page before its buffers and then after."""
    return run_guarded(module, arguments, workspace(target))


def check(function, *arguments, target=HOST, rtol=0.0, atol=0.0, aliases=None):
    """Compare with the evaluator, exactly unless a tolerance is given. Returns the optimised module.

    `rtol` is relative to each element. `atol` is for terms that cancel, and follows from their size.
    """
    module = dataclasses.replace(module_of(function, *arguments), aliases=aliases or {})
    optimized = optimize(module, target)
    for actual, expected in zip(execute(optimized, arguments, target), run(module, *arguments), strict=True):
        if rtol or atol:
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
    return optimized


def whole_numbers(*shape, dtype=np.float32, seed=0):
    """Values whose sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)
