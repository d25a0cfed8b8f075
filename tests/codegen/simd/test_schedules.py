"""Each schedule, on shapes that reach its tails and blocks, for several kinds of processor."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.llvm.emitter import emit_llvm
from tests.support.cpu import HOST, TARGETS, check, execute, optimize, whole_numbers
from tests.support.programs import module_of
from xla_backend.aot.build import build
from xla_backend.aot.functions import AotFunction
from xla_backend.aot.options import AotCompilationOptions
from xla_backend.backends.native.program import emit_program


def indices(high, *shape):
    return np.random.default_rng(high).integers(-2, high + 2, shape, np.int32)


def extremes(dtype, *shape):
    limits = np.iinfo(dtype)
    choices = np.array([limits.min, limits.min + 1, 0, 1, 77, limits.max], dtype)
    return np.random.default_rng(shape).choice(choices, shape)


def byte_product(a, b):
    return a.astype(np.int32) @ b.astype(np.int32)


W = whole_numbers
CASES = {
    "ragged map": (lambda x, y: x * y + 1, W(70001), W(70001, seed=1)),
    "short last dimension": (lambda x, y: x * y[:, None] + jnp.arange(3), W(501, 3), W(501)),
    "transposes": (lambda x: (x + x.T, x.astype(np.int8).T), W(53, 53)),
    "transposes of each width": (
        lambda *arrays: [x.T for x in arrays],
        *(W(37, 50, dtype=dtype) for dtype in (np.int8, np.int16, np.int32)),
    ),
    "transpose of every other column": (lambda x: (x[:, ::2].T + x[:, 1::2].T, x[:, :33:2].T), W(37, 50)),
    "batched transpose": (lambda x: x.transpose(2, 0, 3, 1), W(3, 37, 2, 21)),
    "stencil": (lambda x: jnp.pad(x[1:] - x[:-1], ((2, 1), (1, 3)))[::-1, ::2], W(150, 300)),
    "interior padding": (lambda x: lax.pad(x, 7.0, [(1, -1, 1), (-2, 3, 2)]), W(9, 41)),
    "many pieces": (lambda x: jnp.concatenate([x[:, : n + 1] * n for n in range(9)], 1), W(33, 9)),
    "row sums": (lambda x: (x.sum(1), x.max(1), x.argmin(1)), W(37, 1003)),
    "column sums": (lambda x: (x.sum(0), x.argmax(0), (x > 3).any(0)), W(301, 333)),
    "whole sum": (lambda x: x.sum(), W(200003)),
    "outer and inner sums": (lambda x: lax.reduce(x, 5.0, lax.add, (0, 2)), W(50, 7, 45)),
    "body in order": (lambda x: lax.reduce(x, 1.0, lambda total, y: y - total, (1,)), W(20, 1)),
    "body that branches": (
        lambda x: lax.reduce(x, -9.0, lambda a, b: lax.cond(a > b, lambda: a, lambda: b), (0,)),
        W(11, 20),
    ),
    "pooling": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3), (1, 2, 2), "SAME"), W(3, 21, 70)),
    "wide padded windows": (lambda x: lax.reduce_window(x, 0.0, lax.add, (5, 5), (1, 1), "SAME"), W(17, 43)),
    "scans": (lambda x: (lax.cumsum(x, 1), lax.cummax(x, 0), lax.cumsum(x, 1, reverse=True)), W(40, 75)),
    "product": (lambda a, b: a @ b, W(101, 67), W(67, 83)),
    "deep product": (lambda a, b, c: jnp.maximum(a @ b + c, 0), W(110, 1300), W(1300, 310), W(310)),
    "split product": (lambda a, b: a.T @ b * 2, W(5003, 33), W(5003, 35)),
    "transposed product": (lambda a, b: (a.T @ b.T).T, W(45, 99), W(70, 45)),
    "batched product": (lambda a, b: jnp.einsum("bqhd,bkhd->bhqk", a, b), W(2, 19, 3, 24), W(2, 35, 3, 24)),
    "product of several axes": (
        lambda a, b: jnp.einsum("iajb,bkac->jick", a, b),
        W(7, 5, 9, 6),
        W(6, 4, 5, 19),
    ),
    "few rows": (lambda a, b: a @ b + 1, W(3, 300), W(300, 523)),
    "few columns": (lambda a, b: a @ b + 1, W(2, 1100, 260), W(2, 260, 2)),
    "matrix and vector": (lambda a, x, y: (a @ x, y @ a), W(300, 517), W(517), W(300)),
    "integer product": (lambda a, b: a @ b, W(20, 90, dtype=np.int8), W(90, 40, dtype=np.int8)),
    "product of bytes": (byte_product, extremes(np.int8, 21, 2300), extremes(np.uint8, 2300, 81)),
    "transposed product of bytes": (
        lambda a, b: byte_product(a.T, b.T).T + 1,
        extremes(np.uint8, 70, 33),
        extremes(np.int8, 23, 70),
    ),
    "split product of half words": (byte_product, extremes(np.int16, 13, 9002), extremes(np.int16, 9002, 19)),
    "odd product of bytes": (byte_product, extremes(np.int8, 9, 37), extremes(np.int8, 37, 19)),
    "product of unsigned half words": (byte_product, extremes(np.uint16, 9, 38), extremes(np.int8, 38, 19)),
    "vectors of several ragged registers": (
        lambda a, x: (jnp.einsum("bij,bj->bi", a, x), a.argmax(2), (a > 3).any(0)),
        W(50, 12, 12),
        W(50, 12),
    ),
    "gather": (lambda x, i: (x[i], x[:, i[:40] % 30].T), W(50, 30), indices(50, 77)),
    "small tables": (
        lambda x, i: [
            x[0, :1][i],
            x[1, :7][i],
            x[0][i],
            x[2, :17][::-1][i],
            jnp.take_along_axis(x, i % 61, 1),
        ],
        W(3, 61),
        indices(61, 3, 37),
    ),
    "scatter of rows": (lambda x, i, y: x.at[i].add(y), W(50, 130), indices(50, 2000), W(2000, 130)),
    "scatter of elements": (
        lambda x, i, y: x.at[i, i[::-1]].max(y * y / 4 - 1),
        W(50, 50),
        indices(50, 3001),
        W(3001),
    ),
    "scatter in order": (lambda x, i, y: x.at[i].set(y), W(50), indices(50, 300), W(300)),
    "radix sort": (lambda x, y: (jnp.argsort(x), lax.sort((x, y), num_keys=2)), W(3, 300), W(3, 300, seed=1)),
    "merge sort": (lambda x: jnp.argsort(x, axis=0, descending=True), W(21, 5)),
    "ranking": (
        lambda x, y: (jnp.argsort(x[:, :3]), lax.sort((x, y, x * y), num_keys=2), lax.top_k(x[:, :13], 2)),
        W(9, 61),
        W(9, 61, dtype=np.int8),
    ),
    "selection": (lambda x: (lax.top_k(x, 5), lax.top_k(x, 90)), W(4, 203)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_values(name, target):
    check(*CASES[name], target=TARGETS[target])


@pytest.mark.parametrize("name", CASES)
def test_a_target_without_vectors_gets_none(name):
    """C could not spell one."""
    function, *arguments = CASES[name]
    build(
        [AotFunction.of_module("model", module_of(function, *arguments))], AotCompilationOptions(triple="c")
    )


def test_results_do_not_depend_on_the_thread_count():
    def function(x, i):
        return (
            x.sum(),
            x.sum(0),
            x.T @ x,
            x @ x[:70].T,
            jnp.zeros((9, 150)).at[i].add(x),
            (x - x.mean(1)[:, None]).sum(0),
        )

    arguments = np.random.default_rng(0).standard_normal((4096, 150), np.float32), indices(9, 4096)
    module = module_of(function, *arguments)
    targets = [dataclasses.replace(HOST, thread_count=count) for count in (1, 2, 5)]
    first, *others = (execute(optimize(module, target), arguments, target) for target in targets)
    for results in others:
        assert [x.tobytes() for x in results] == [x.tobytes() for x in first]


def test_long_sums_stay_accurate():
    x = np.full((1 << 22, 2), 0.1, np.float32)
    module = optimize(module_of(lambda x: (x.sum(), x.sum(0), x[:, 0] @ jnp.ones(len(x))), x))
    for total, count in zip(execute(module, [x]), (x.size, len(x), len(x)), strict=True):
        np.testing.assert_allclose(total, count * np.float64(x[0, 0]), rtol=5e-6)


@pytest.mark.parametrize("is_slow", [False, True])
def test_both_kinds_of_gather(is_slow):
    target = dataclasses.replace(HOST, has_slow_gather=is_slow)
    tables = W(300), W(300, dtype=np.int8), W(300, 3)
    check(lambda i, *tables: [x[i] for x in tables], indices(300, 1003), *tables, target=target)


@pytest.mark.parametrize("size", [3, 8, 31])
def test_small_tables_of_wide_elements(size):
    with jax.enable_x64():
        check(lambda x, i: x[i] * 2, np.arange(size) / 7, indices(size, 45).astype(np.int64))


def test_a_ragged_vector_passes_between_blocks_padded():
    target = TARGETS["narrow"]
    module = check(lambda x: x.sum(0), W(100, 11), target=target)
    text = emit_llvm(emit_program(module, target).kernels)
    assert "fadd <11 x float>" in text and "phi <16 x float>" in text and "phi <11 x" not in text
