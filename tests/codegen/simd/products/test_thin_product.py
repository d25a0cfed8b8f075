"""Products with few rows, for every form of weights, both layouts and several kinds of processor."""

import dataclasses
import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.simd.products import schedule as product
from tests.support import quantized
from tests.support.cpu import HOST, TARGETS, check, execute, optimize, whole_numbers
from tests.support.matrix_units import UNITS, target_with
from tests.support.programs import module_of

W = whole_numbers
BF16 = jnp.bfloat16


@pytest.fixture(autouse=True)
def schedules(monkeypatch):
    """The thin schedules that a test makes. Each test must make one."""
    made = []

    def record(*arguments, schedule=product.schedule_thin_product):
        made.append(schedule(*arguments))
        return made[-1]

    monkeypatch.setattr(product, "schedule_thin_product", record)
    yield made
    assert made


def in_small_blocks(target):
    """Small arrays then get several blocks, parts and panels. A unit for bf16 changes no choice."""
    simd = target.costs.simd._replace(
        most_thin_rows_beside_units=16,
        most_plain_thin_rows=16,
        uneven_run_bytes=1,
        smallest_thin_operand=1,
        thin_terms_per_row=1,
        task_work=64,
        fewest_part_trips=4,
        fewest_streamed_part_trips=8,
        shortest_thin_run=128,
        widest_thin_panel=96,
        fewest_thin_vectors=4,
        thin_prefetch_bytes=256,
    )
    costs = dataclasses.replace(target.costs, simd=simd)
    return dataclasses.replace(target, l1_bytes=1 << 10, l2_bytes=1 << 10, thread_count=3, costs=costs)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("form", quantized.FORMS)
def test_each_form_of_weights(form, axis):
    function, arguments = quantized.layer(form, 3, 320, 202, axis)
    check(function, *arguments)


@pytest.mark.parametrize("seed", range(24))
def test_random_sizes_and_processors(seed):
    choose = random.Random(seed)
    form = quantized.FORMS[seed % len(quantized.FORMS)]
    is_grouped = form not in (quantized.plain, quantized.half, quantized.cast, quantized.int8_by_channel)
    terms = choose.randrange(128, 400, 2 * quantized.GROUP if is_grouped else 1)
    columns = choose.randrange(32, 200, 2 if is_grouped else 1)
    function, arguments = quantized.layer(form, choose.randint(1, 16), terms, columns, choose.randrange(2))
    target = TARGETS[choose.choice(["host", "small caches", "narrow"])]
    check(function, *arguments, target=in_small_blocks(target))


CASES = {
    "scores against a cache": (lambda q, k: jnp.einsum("hgd,thd->gth", q, k), W(2, 4, 64), W(37, 2, 64)),
    "a mix of cached values": (lambda p, v: jnp.einsum("hgt,thd->hgd", p, v), W(2, 4, 77), W(77, 2, 40)),
    "few columns": (lambda a, b: jnp.maximum(a @ b, 0), W(70, 131), W(131, 5)),
    "several axes": (lambda a, b: jnp.einsum("ijab,cbad->djci", a, b), W(2, 3, 7, 9), W(3, 9, 7, 21)),
    "short last axis": (lambda a, b: jnp.einsum("ab,cab->c", a, b * a[:, :1]), W(30, 3), W(19, 30, 3)),
    "a computed layer": (lambda x, w, i: x @ w[i[0]], W(2, 50), W(3, 50, 70), np.int32([7])),
    "gathered terms": (lambda x, w, i: x @ w[i], W(2, 50), W(9, 70), W(50, dtype=np.int32)),
    "gathered terms of two axes": (
        lambda x, w, i: jnp.einsum("ab,abc->c", x, w[i]),
        *(W(20, 3), W(9, 70, dtype=BF16), W(20, 3, dtype=np.int32)),
    ),
    "a few gathered matrices": (
        lambda x, w, i: jnp.einsum("ab,abc->c", x, w[i]),
        *(W(2, 30), W(9, 30, 70, dtype=BF16), W(2, dtype=np.int32)),
    ),
    "terms in distant runs": (lambda x, w: x @ w[:, :22], W(120), W(120, 25, dtype=np.float16)),
    "gathered columns": (lambda x, w, i: w[i] @ x, W(70), W(9, 70, dtype=BF16), W(50, dtype=np.int32)),
    "a table of codes": (
        lambda x, codes, table: x @ table[codes & 15],
        *(W(2, 50), W(50, 70, dtype=np.uint8), W(16)),
    ),
    "two large arrays": (lambda x, a, b: x @ (a + b), W(2, 50), W(50, 70), W(50, 70, seed=1)),
    "whole words": (jnp.matmul, W(3, 50, dtype=np.int32), W(50, 70, dtype=np.int32)),
    "bfloats in pairs": (lambda x, w: x @ w[1:, 1:], W(3, 50, dtype=BF16), W(51, 103, dtype=BF16)),
}


@pytest.mark.parametrize("name", CASES)
def test_neighbouring_forms(name):
    check(*CASES[name], target=in_small_blocks(HOST))


def extremes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).choice(np.array([limits.min, 0, 1, 77, limits.max], dtype), shape)


LANE_UNITS = [name for name, offer in UNITS.items() if offer.unit.is_lanewise]


@pytest.mark.parametrize("name", LANE_UNITS)
def test_units_in_both_layouts(name, schedules):
    def function(*arrays):
        pairs = zip(arrays[::2], arrays[1::2], strict=True)
        options = {"preferred_element_type": "i" if sums == "i32" else "f"}
        return [jnp.einsum(form, x, w, **options) for x, w in pairs for form in ("ik,kj->ij", "ik,jk->ij")]

    sums = UNITS[name].unit.sums
    if sums == "i32":
        shapes = [(np.int8, 3, 71), (np.int8, 71, 71), (np.uint8, 2, 85), (np.int8, 85, 85)]
        arrays = [extremes(*shape) for shape in shapes]
    else:
        arrays = [W(3, 71, dtype=BF16), W(71, 71, dtype=BF16)]
    check(function, *arrays, target=in_small_blocks(target_with(name)))
    assert schedules[0].unit.name == name


@pytest.mark.parametrize("axis", [0, 1])
def test_bytes_times_packed_nibbles(axis):
    def function(x, packed):
        w = quantized.nibbles(packed, axis)
        return lax.dot_general(x, w, (((1,), (axis,)), ((), ())), preferred_element_type="i")

    packed = extremes(np.int8, *((70, 75) if axis else (75, 70)))
    check(function, extremes(np.int8, 5, 150), packed, target=in_small_blocks(HOST))


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_of_memory_in_distant_runs(axis, rows, dtype):
    def function(x, w):
        return lax.dot_general(x, w, (((1,), (axis,)), ((), ())), preferred_element_type=np.float32) + 1

    weights = np.moveaxis(W(136, 84, dtype=dtype), 0, axis)
    check(function, W(rows, 136, dtype=dtype), weights, target=in_small_blocks(HOST))


@pytest.mark.parametrize("columns", [73, 83])
def test_runs_that_go_beyond_the_last_column_take_nothing_from_there(columns):
    def function(x, w):
        return jnp.einsum("brk,bck->brc", x, w[:, :columns])

    weights = W(2, columns + 1, 77)
    weights[0, columns] = np.nan
    check(function, W(2, 2, 77), weights, target=in_small_blocks(HOST))


def test_bits_do_not_depend_on_the_thread_count():
    generator = np.random.default_rng(0)
    arguments = [generator.standard_normal(shape, np.float32) for shape in ((3, 1100), (1100, 1100))]
    module = module_of(lambda x, w: (x @ w, x @ w.T), *arguments)
    targets = [dataclasses.replace(HOST, thread_count=count) for count in (1, 5)]
    first, second = (execute(optimize(module, target), arguments, target) for target in targets)
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]


@pytest.mark.parametrize("shape", [(1 << 17, 16), (16, 1 << 17)])
def test_long_sums_stay_accurate(shape):
    w = np.full(shape, 0.1, np.float16)
    x = np.full(max(shape), 0.7, np.float32)
    module = optimize(module_of(lambda x, w: w @ x if len(w) < len(x) else x @ w, x, w))
    np.testing.assert_allclose(execute(module, [x, w])[0], len(x) * np.float64(w[0, 0]) * x[0], rtol=5e-6)
