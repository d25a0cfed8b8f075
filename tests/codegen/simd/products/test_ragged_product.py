"""Ragged products on every kind of CPU, between guard pages."""

import dataclasses
import random

import ml_dtypes
import numpy as np
import pytest

from tests.support.cpu import HOST, TARGETS, execute, kernels_of, optimize, whole_numbers
from tests.support.matrix_units import UNITS, target_with
from tests.support.programs import run
from transfer.element_type import F32, S32
from transfer.shape import Shape
from xla_backend.backends.native.program import emit_program
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Module

MODES = ("rows", "terms")


def module_for(function, arguments):
    return Module(name="ragged", entry=ops.trace(function, map(Shape.of, arguments)))


def check(function, arguments, target, more_ends=()):
    """Compare with the evaluator exactly, also with other values for the last argument."""
    module = module_for(function, arguments)
    optimized = optimize(module, target)
    for ends in (arguments[-1], *more_ends):
        values = [*arguments[:-1], ends]
        np.testing.assert_array_equal(execute(optimized, values, target), run(module, *values), strict=True)
    return optimized


def random_ends(dice, batch, groups, length):
    """Mostly in order, with empty and tiny groups, and ending before or after the last position."""

    def one():
        ends = sorted(dice.choice([0, dice.randint(0, length + length // 4)]) for _ in range(groups))
        if dice.random() < 0.3:
            ends = list(np.cumsum([dice.randint(0, 9) for _ in ends]))
        return dice.sample([-2, *ends], groups) if dice.random() < 0.25 else ends

    return np.int32([one() for _ in np.ndindex(*batch)]).reshape(*batch, groups)


def check_random(seed, target, types=(np.float32, np.float32)):
    """A product of any sizes, whose operands may be transposed, and which may have an epilogue."""
    dice = random.Random(seed)
    mode = MODES[seed % 2]
    batch = dice.choice([(), (), (2,)])
    rows, terms, columns = (
        dice.choice([1, dice.randint(2, 20), *dice.sample(range(21, 300), 4)]) for _ in "mkn"
    )
    groups = dice.choice([1, 3, 7, 40])
    shapes = [(*batch, rows, terms), (*batch, *([groups] if mode == "rows" else []), terms, columns)]
    swaps = [dice.random() < 0.4 for _ in range(3)]
    has_epilogue = dice.random() < 0.5
    sums = S32 if np.issubdtype(types[0], np.integer) else F32

    def swapped(x, is_swapped):
        return ops.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if is_swapped else x

    def function(lhs, rhs, ends):
        product = ops.ragged_dot(swapped(lhs, swaps[0]), swapped(rhs, swaps[1]), ends, mode, sums)
        return swapped(ops.elementwise("add", product, 1) if has_epilogue else product, swaps[2])

    operands = [
        whole_numbers(*shape, seed=seed, dtype=int).astype(x) for shape, x in zip(shapes, types, strict=True)
    ]
    operands = [x.swapaxes(-1, -2).copy() if swap else x for x, swap in zip(operands, swaps, strict=False)]
    ends = [random_ends(dice, batch, groups, rows if mode == "rows" else terms) for _ in range(2)]
    check(function, [*operands, ends[0]], target, ends[1:])


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("seed", range(4))
def test_random_products(name, seed):
    check_random(seed + 4 * list(TARGETS).index(name), TARGETS[name])


@pytest.mark.parametrize("name", ["amx-bf16", "amx-int8", "avx512-vnni", "avx2-pmaddwd", "smmla", "bfmmla"])
@pytest.mark.parametrize("seed", range(2))
def test_random_products_on_a_matrix_unit(name, seed):
    type = ml_dtypes.bfloat16 if UNITS[name].unit.sums == "f32" else np.int8
    check_random(seed + 2 * list(UNITS).index(name), target_with(name, is_small=True), (type, type))


def test_a_gather_and_an_activation_share_the_products_kernel():
    def layer(x, order, w, ends):
        return ops.elementwise("maximum", ops.ragged_dot(ops.take(x, order, 0), w, ends, "rows"), 1)

    order = np.random.default_rng(0).permutation(np.arange(70, dtype=np.int32) // 2)
    arguments = [whole_numbers(35, 40), order, whole_numbers(3, 40, 50), np.int32([9, 9, 66])]
    assert len(kernels_of(check(layer, arguments, HOST).entry)) == 1


@pytest.mark.parametrize(("rows", "is_packed"), [(1, False), (20, False), (400, True)])
def test_matrices_are_streamed_for_few_rows_and_packed_for_many(rows, is_packed):
    ends = np.int32([0, 0, 1, 1, rows // 2 + 1, rows, rows, rows])
    arguments = [whole_numbers(rows, 130), whole_numbers(8, 130, 150), ends]
    kernels = emit_program(check(lambda *x: ops.ragged_dot(*x, "rows"), arguments, HOST), HOST).kernels
    assert any(function.name.startswith("microkernel") for function in kernels.functions) == is_packed


@pytest.mark.parametrize("rows", [1, 13, 120])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_quantised_weights_are_decoded_in_the_products_kernel(rows, order):
    def layer(x, codes, scales, ends):
        w = ops.convert(ops.transpose(codes, order), F32)
        scaled = ops.elementwise("multiply", w, ops.broadcast(scales, w.dimensions, [0, 2]))
        return ops.ragged_dot(x, scaled, ends, "rows")

    codes = whole_numbers(6, 150, 170, dtype=np.int8).transpose(order).copy()
    shares = [(0, 0.1, 0.1, 0.8, 1, 1), (0, 0, 0, 0, 0.3, 0.6), (1, 0.2, 0.7, 0, 0.5, 0.9)]
    first, *others = np.multiply(shares, rows).astype(np.int32)
    arguments = [whole_numbers(rows, 150), codes, whole_numbers(6, 170), first]
    assert len(kernels_of(check(layer, arguments, TARGETS["small caches"], others).entry)) == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["host", "amx-bf16"])
def test_a_nan_reaches_no_other_group(mode, name):
    lhs = whole_numbers(80, 80, dtype=ml_dtypes.bfloat16)
    rhs = whole_numbers(*([4] if mode == "rows" else []), 80, 40, dtype=ml_dtypes.bfloat16)
    lhs[75, 75] = rhs[1] = np.nan
    target = HOST if name == "host" else target_with(name)
    check(lambda *x: ops.ragged_dot(*x, mode, F32), [lhs, rhs, np.int32([1, 3, 3, 75])], target)


@pytest.mark.parametrize(("mode", "rows"), [("rows", 60), ("rows", 600), ("terms", 600)])
def test_the_bits_do_not_depend_on_the_threads(mode, rows):
    numbers = np.random.default_rng(0)
    lhs = numbers.standard_normal((rows, 600), np.float32)
    rhs = numbers.standard_normal((*([30] if mode == "rows" else []), 600, 130), np.float32)
    arguments = [lhs, rhs, np.int32([*range(0, 56, 2), 345, 590])]
    module = optimize(module_for(lambda *x: ops.ragged_dot(*x, mode), arguments))
    one, many = (execute(module, arguments, dataclasses.replace(HOST, thread_count=n)) for n in (1, 7))
    np.testing.assert_array_equal(one, many)
