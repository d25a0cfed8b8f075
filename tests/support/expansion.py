"""Runs programs through the expansion passes and then the evaluator."""

import jax
import numpy as np

from codegen.targets.costs import CPU_COSTS
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.ir import Module
from xla_backend.hlo.verifier import verify
from xla_backend.importer import import_module
from xla_backend.passes.expanders.expansion import Expansion

_EXPANDED = {"cholesky", "triangular_solve", "fft", "rng_bit_generator", "select_and_scatter", "custom_call"}


def expand(module: Module, **options) -> Module:
    module = Expansion(CPU_COSTS.passes, **options).run(module)
    verify(module)
    return module


def opcodes_of(module: Module) -> list[str]:
    return [instruction.opcode for instruction in module.entry.walk()]


def run_expanded(module: Module, *arrays) -> list[np.ndarray]:
    """Also checks that only core ops on real types remain."""
    module = expand(module)
    assert not {*_EXPANDED, "real", "imag", "complex"} & set(opcodes_of(module))
    for instruction in module.entry.walk():
        if instruction.element_type.is_complex:
            assert instruction in module.entry.parameters or instruction in module.entry.results
            assert instruction.opcode in ("parameter", "reinterpret")
    with np.errstate(all="ignore"):
        return evaluate(module.entry, [np.asarray(array) for array in arrays])


def traced(build, *arrays) -> Module:
    """The module that a function of instructions builds."""
    return Module(name="test", entry=ops.trace(build, [Shape.of(array) for array in arrays]))


def lowered(function, *arrays, platform: str = "cpu") -> Module:
    with jax.enable_x64():
        program = jax.jit(function, keep_unused=True).trace(*arrays)
        return import_module(program.lower(lowering_platforms=(platform,)).as_text())


def run_jax(function, *arrays, platform: str = "cpu") -> list[np.ndarray]:
    return run_expanded(lowered(function, *arrays, platform=platform), *arrays)


def run_on_xla(function, *arrays) -> list[np.ndarray]:
    with jax.enable_x64():
        results = jax.jit(function)(*jax.device_put(arrays, jax.devices("cpu")[0]))
        return [np.asarray(leaf) for leaf in jax.tree.leaves(results)]


def random_array(shape, dtype, seed: int = 0) -> np.ndarray:
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_near(actual, expected, epsilons: float) -> None:
    """The error is at most so many epsilons of the largest expected element."""
    assert actual.shape == expected.shape
    bound = epsilons * np.finfo(actual.dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound)
