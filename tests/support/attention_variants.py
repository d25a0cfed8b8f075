"""Seeded attention programs, and the check that a fused one is no further from f64 than the unfused one.

python -m tests.support.attention_variants FIRST_SEED COUNT [PLATFORM]
"""

import dataclasses
import functools
import importlib.util
import math
import random
import shutil
import sys
from collections.abc import Callable

import jax
import numpy as np

from tests.support import opencl_devices
from tests.support.attention_programs import as_program_has, program
from tests.support.attention_recipes import BF16, Recipe, draw
from tests.support.attention_reference import reference
from tests.support.costs import folding_all_pairs, retuned, storing_all_pairs
from tests.support.cpu import HOST, TARGETS, execute, optimize
from tests.support.matrix_units import target_with
from xla_backend.frontend.programs import read_program
from xla_backend.runtime.registry import get_devices
from xla_backend.support.options import Options

ERROR_FACTOR = 2
"""How many times the unfused program's error the fused one may have, on top of the floor."""

FLOOR_UNITS = 0.5
"""The floor, in `Expected.units`. The usual error is a third of one, or two roundings of the result."""

LUCK_UNITS = 4
"""More floor, in units of the largest row. A result that few rows decide may be near f64 by luck."""

ROW_UNITS = 16
"""The floor for each row on its own, since the norm of a large result would hide one wrong row."""

UNFUSED_UNITS = 8
"""The error beyond which the unfused program is itself wrong, and so no measure."""


@dataclasses.dataclass(frozen=True)
class Expected:
    name: str
    values: np.ndarray
    units: np.ndarray
    """For each element, what one rounding of every array that leads to it amounts to."""


@dataclasses.dataclass(frozen=True)
class Variant:
    """`function` takes `arguments`, and returns a flat tuple that matches `expected`."""

    seed: int
    recipe: Recipe
    function: Callable
    arguments: tuple[np.ndarray, ...]
    expected: tuple[Expected, ...]

    @property
    def description(self):
        return f"seed {self.seed}: {self.recipe}"

    @property
    def needs_flax(self):
        return self.recipe.spelling.startswith("flax")


def variant(seed):
    return variant_of(seed, *draw(seed))


def variant_of(seed, recipe, arrays, clean_arrays):
    results = reference(recipe, arrays)
    clean_results = reference(recipe, clean_arrays) if recipe.poisoned else results
    expected = []
    for name, (values, variance) in results.items():
        variance = np.where(np.isfinite(variance), variance, clean_results[name][1])
        units = np.sqrt(np.nan_to_num(variance, posinf=0))
        label = f"gradient of {name}" if name in recipe.gradients else name
        expected.append(Expected(label, *(as_program_has(recipe, name, x) for x in (values, units))))
    arguments = tuple(as_program_has(recipe, name, array) for name, array in arrays.items())
    return Variant(seed, recipe, program(recipe, tuple(arrays)), arguments, tuple(expected))


def check(variant, fused_results, unfused_results):
    """Assert that the fused results agree with f64 no worse than the unfused ones do."""
    found = faults(variant, fused_results, unfused_results)
    assert not found, f"{variant.description}: {'; '.join(found)}"


def faults(variant, fused_results, unfused_results):
    """What `check` objects to, in words."""
    # A weight times a seen infinity is NaN if the weight underflows, which a wider or rescaled one may not.
    may_swap_kinds = math.isinf(variant.recipe.poison) and variant.recipe.is_poison_seen
    found = []
    for expected, *results in zip(variant.expected, fused_results, unfused_results, strict=True):
        fused, unfused = map(np.asarray, results)
        if (fused.dtype, fused.shape) != (unfused.dtype, expected.values.shape):
            found.append(f"{expected.name} is {fused.dtype}{list(fused.shape)}")
            continue
        fused, unfused = fused.astype(np.float64), unfused.astype(np.float64)
        fault = _non_finite_fault(fused, unfused, may_swap_kinds) or _error_fault(expected, fused, unfused)
        if fault:
            found.append(f"{expected.name} {fault}")
    return found


def _non_finite_fault(fused, unfused, may_swap_kinds):
    differs = np.isfinite(fused) != np.isfinite(unfused)
    if not may_swap_kinds:
        differs |= (np.isnan(fused) != np.isnan(unfused)) | (np.isinf(unfused) & (fused != unfused))
    if not differs.any():
        return None
    place = tuple(np.argwhere(differs)[0].tolist())
    return f"is {fused[place]} for {unfused[place]} at {place}, one of {differs.sum()} such places"


def _error_fault(expected, fused, unfused):
    is_finite = np.isfinite(unfused)
    has_reference = np.isfinite(expected.values)
    # A keyless row's logsumexp is the fill, which would swamp the other rows in a common norm.
    is_fill = (np.abs(unfused) > 6e4) & (expected.name == "logsumexp")
    return (
        _norm_fault(is_finite & has_reference & ~is_fill, expected.values, expected.units, fused, unfused)
        or _norm_fault(is_finite & has_reference & is_fill, expected.values, expected.units, fused, unfused)
        or _norm_fault(is_finite & ~has_reference, unfused, expected.units, fused, unfused)
    )


def _norm_fault(chosen, truth, units, fused, unfused):
    def row_norms(values):
        return np.linalg.norm(np.atleast_2d(np.where(chosen, values, 0)), axis=-1)

    with np.errstate(invalid="ignore"):
        rows = row_norms(fused - truth), row_norms(unfused - truth), row_norms(units)
    error, unfused_error, unit = map(np.linalg.norm, rows)
    row_errors, unfused_row_errors, row_units = rows
    figures = f"errs by {error:.3g}, unfused by {unfused_error:.3g}, and a unit is {unit:.3g}"
    if unfused_error > UNFUSED_UNITS * unit:
        return f"is wrong even unfused: it {figures}"
    if error > ERROR_FACTOR * unfused_error + FLOOR_UNITS * unit + LUCK_UNITS * row_units.max():
        return figures
    wrong_rows = np.argwhere(row_errors > ERROR_FACTOR * unfused_row_errors + ROW_UNITS * row_units)
    if len(wrong_rows):
        return f"is wrong in {len(wrong_rows)} rows, first in {wrong_rows[0].tolist()}: it {figures}"
    return None


def _read(variant):
    read = read_program(variant.function, variant.arguments, "cpu")
    return read.source.read(), [*read.convention.hidden, *variant.arguments]  # Newer JAX has constants first.


def _run(variant, target):
    module, arguments = _read(variant)
    return execute(optimize(module, target), arguments, target)


def run_unfused(variant):
    return _run(variant, storing_all_pairs(HOST))


def run_fused(variant):
    """The seed picks a variant of this machine, or a model of a matrix unit, and the size of a block."""
    dice = random.Random(variant.seed)
    target = dice.choice([HOST, HOST, *TARGETS.values()])
    if variant.recipe.dtype == BF16 and shutil.which("gcc") and dice.random() < 0.5:
        target = target_with(dice.choice(["amx-bf16", "avx512-bf16", "bfmmla"]))
    return _run(variant, folding_all_pairs(target, pair_block=dice.choice([16, 32, 64, 128])))


def faults_on(device, variant):
    """The same comparison on a device that takes kernels. If that multiplies f32 as TF32, so do the units.

    A row without keys that has a mask added is rounded to steps of 64, which an error of TF32 can cross.
    Such programs ask for the highest precision.
    """
    recipe = variant.recipe
    is_exact = recipe.dtype == np.float32 and recipe.has_keyless_rows and recipe.masking == "add"
    with jax.default_matmul_precision("highest" if is_exact else None):
        module, arguments = _read(variant)
    folding = functools.partial(
        folding_all_pairs, pair_block=random.Random(variant.seed).choice([32, 64, 64])
    )
    executables = (retuned(device, x).compile(module, Options()) for x in (folding, storing_all_pairs))
    results = [opencl_devices.execute(device, x, arguments) for x in executables]
    if recipe.dtype == np.float32 and not is_exact:
        coarser = 2.0 ** (24 - device.compiler.tolerances(device.executor).product_bits)
        expected = tuple(dataclasses.replace(x, units=x.units * coarser) for x in variant.expected)
        variant = dataclasses.replace(variant, expected=expected)
    return faults(variant, *results)


def main(first, count, platform="cpu"):
    """Prints a line for each variant that fails, and returns how many did."""
    failures = skipped = 0
    for drawn in map(variant, range(first, first + count)):
        if drawn.needs_flax and not importlib.util.find_spec("flax"):
            skipped += 1
            continue
        try:
            if platform == "cpu":
                found = faults(drawn, run_fused(drawn), run_unfused(drawn))
            else:
                found = faults_on(get_devices(platform)[0], drawn)
        except Exception as error:
            found = [f"{type(error).__name__}: {error}".splitlines()[0]]
        if found:
            failures += 1
            print(f"{drawn.description}: {'; '.join(found)}", flush=True)
    print(f"{failures} of {count - skipped} variants failed, and {skipped} more need Flax")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:3]), *sys.argv[3:])))
