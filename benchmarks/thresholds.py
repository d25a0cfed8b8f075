#!/usr/bin/env python3
"""Time both sides of each threshold at which the CPU's compiler changes its algorithm.

    JAX_PLATFORMS=xb_cpu python benchmarks/thresholds.py [PATTERN]

Each row has two neighbouring sizes, the time for a unit of work at each, and the ratio of those times.
The sizes come from this machine's cost record. The exit status is 1 if a jump exceeds `--limit`.
"""

from __future__ import annotations

import argparse
import functools
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from codegen.targets.host import host_target

TARGET = host_target()
PASSES, SIMD, LANES = TARGET.costs.passes, TARGET.costs.simd, TARGET.lanes(4)
ELEMENTS = 1 << 18
SECONDS = 0.03
rng = np.random.default_rng(0)


class Case(NamedTuple):
    function: Callable[..., Any]
    arguments: list[np.ndarray]
    work: float


class Threshold(NamedTuple):
    name: str
    build: Callable[[int], Case]
    below: int
    above: int


def after(name: str, build: Callable[[int], Case], size: float) -> Threshold:
    return Threshold(name, build, int(size), int(size) + 1)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def on_rows(function: Callable[..., Any], length: int, work: float = 1) -> Case:
    """A function of about `ELEMENTS` elements in rows, with so much work for each."""
    x = normal(max(1, ELEMENTS // length), length)
    return Case(function, [x], work * x.size)


def sort(length: int) -> Case:
    return on_rows(jnp.argsort, length, math.log2(length))


def top_k(length: int, k: int) -> Case:
    return on_rows(lambda x: lax.top_k(x, k), length)


def sorts() -> Iterator[Threshold]:
    yield after("sort: row of one stretch", sort, SIMD.most_ranked_registers * LANES)
    yield after("sort: ranked row", sort, SIMD.longest_ranked_row * LANES)
    for length in (64, 1024):
        for k in (2, 4, 8, 16, 32):
            yield Threshold(f"top_k of {length}: k", lambda k, n=length: top_k(n, k), k, 2 * k)
    yield after("top_k: selected share", lambda k: top_k(4096, k), 4096 * SIMD.most_selected_share)
    yield after("top_k: row of one part", lambda length: top_k(length, 100), SIMD.selection_part)


def scatter(method: str, targets: int, window: int) -> Case:
    updates = normal(ELEMENTS // window, window)
    arguments = [normal(targets, window), rng.integers(0, targets, len(updates), np.int32), updates]
    return Case(lambda x, i, y: getattr(x.at[i], method)(y), arguments, updates.size)


def window(*sizes: int) -> Case:
    def function(x: Any) -> Any:
        return lax.reduce_window(x, 0.0, lax.add, sizes, (1, 1), "SAME")

    return on_rows(function, 1024)


def pooling_gradient(taps: int) -> Case:
    def pool(x: Any) -> Any:
        return lax.reduce_window(x, -jnp.inf, lax.max, (taps, 1), (1, 1), "SAME").sum()

    return on_rows(jax.grad(pool), 256, taps)


def own_fold(rows: int, length: int) -> Case:
    x = rng.integers(0, 9, (rows, length), np.int32)
    return Case(lambda x: lax.reduce(x, 0, lambda a, b: a + b + a * b, (1,)), [x], x.size)


def folds() -> Iterator[Threshold]:
    for name, function in ("scan", lambda x: jnp.cumsum(x, 1)), ("sum", lambda x: x.sum(1)):
        for length in (4, LANES, 256):
            yield after(f"{name}: row", lambda n, f=function: on_rows(f, n), length)
    yield Threshold("scan: rows", lambda n: on_rows(lambda x: jnp.cumsum(x, 1), ELEMENTS // n), 1, 2)
    yield after(
        "sum: rows", lambda n: on_rows(lambda x: x.sum(1), ELEMENTS // n), SIMD.enough_reduction_tasks - 1
    )
    columns = SIMD.shortest_streamed_column - 1
    yield after("sum: streamed column", lambda n: on_rows(lambda x: x.sum(0), ELEMENTS // n), columns)
    yield after("own fold: results", lambda rows: own_fold(rows, 10_000), PASSES.most_regrouped_results)
    yield after("window: taps", lambda taps: window(1, taps), PASSES.most_unrolled_taps)
    yield after("window: padded taps", lambda taps: window(1, taps), PASSES.most_padded_taps)
    yield after("window: stages", lambda taps: window(1, taps), PASSES.widest_window_stage**2)
    yield after("window: side", lambda side: window(side, side), math.isqrt(PASSES.most_padded_taps))
    yield after("pooling gradient: taps", pooling_gradient, PASSES.most_unrolled_pooling_terms)
    for size in (PASSES.longest_scalar_window, LANES - 1, 4 * LANES, 8 * LANES):
        yield after("scatter: window", lambda size: scatter("add", 500, size), size)
    copied = ELEMENTS // (2 * SIMD.updates_per_copied_element)
    yield after("scatter: copied target", lambda targets: scatter("max", targets, 1), copied)


def fft(length: int, rows: int = 0) -> Case:
    shape = rows or ELEMENTS // 2 // length, length
    return Case(jnp.fft.fft, [normal(*shape) + 1j * normal(*shape)], math.prod(shape) * math.log2(length))


def prime_after(number: int) -> int:
    return next(x for x in range(number + 1, 2 * number + 2) if all(x % y for y in range(2, x)))


def transforms() -> Iterator[Threshold]:
    yield Threshold("fft: shortest dft", fft, PASSES.shortest_dft - 1, PASSES.shortest_dft)
    for name, prime in ("dft", PASSES.largest_dft_prime), ("product", PASSES.largest_fft_prime):
        yield Threshold(f"fft: prime of a {name}", fft, prime, prime_after(prime))
        yield Threshold(f"fft: 16 times that of a {name}", fft, 16 * prime, 16 * prime_after(prime))
    yield Threshold("fft: one stage", fft, PASSES.longest_dft_radix, PASSES.longest_dft_radix * 5 // 4)
    yield after("fft: transforms", lambda rows: fft(1024, rows), PASSES.fewest_dft_transforms - 1)


def on_matrices(function: Callable[..., Any], count: int) -> Callable[[int], Case]:
    def build(size: int) -> Case:
        x = normal(count, size, size)
        return Case(function, [x @ x.mT + size * np.eye(size, dtype=np.float32)], x.size * size)

    return build


def factorisations() -> Iterator[Threshold]:
    def solve(x: Any) -> Any:
        return lax.linalg.triangular_solve(x, x[..., :1], left_side=True)

    for name, function, largest in (
        ("cholesky", jnp.linalg.cholesky, PASSES.largest_inline_substitution),
        ("triangular solve", solve, PASSES.largest_inline_substitution),
        ("lu", lax.linalg.lu, PASSES.largest_inline_factorisation),
        ("qr", jnp.linalg.qr, PASSES.largest_inline_factorisation),
    ):
        yield after(f"{name}: size, of 64", on_matrices(function, 64), largest)
        many = PASSES.fewest_batched_matrices
        yield after(f"{name}: size, of {many}", on_matrices(function, many), PASSES.largest_batched_matrix)


def product(rows: int, terms: int, columns: int, batch: int = 1) -> Case:
    return Case(
        jnp.matmul,
        [normal(batch, rows, terms), normal(batch, terms, columns)],
        batch * rows * terms * columns,
    )


def convolution(side: int, channels: int, features: int, groups: int = 1) -> Case:
    def function(x: Any, w: Any) -> Any:
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, groups)

    x, w = normal(4, 48, 48, channels), normal(side, side, channels // groups, features)
    return Case(function, [x, w], x.size // channels * w.size)


def attention(queries: int, depth: int) -> Case:
    def function(q: Any, k: Any, v: Any) -> Any:
        return jax.nn.softmax(q @ k.mT) @ v

    return Case(
        function, [normal(4, n, depth) / 4 for n in (queries, 1024, 1024)], 4 * queries * 1024 * depth
    )


def products() -> Iterator[Threshold]:
    yield after("product: unrolled terms", lambda n: product(512, n, 512), PASSES.most_unrolled_terms)
    yield after(
        "product: tiny result", lambda n: product(n, 64, n, 512), math.isqrt(SIMD.tiny_product_results)
    )
    yield after("product: tiny cube", lambda n: product(n, n, n, 2048), SIMD.tiny_product_terms ** (1 / 3))
    few_rows = {SIMD.fewest_packing_rows - 1, SIMD.most_plain_thin_rows, SIMD.few_product_rows}
    for rows in sorted({*few_rows, PASSES.most_thin_rows}):
        yield after("product: rows", lambda n: product(n, 1024, 1024), rows)
    for columns in (LANES, 2 * LANES):
        yield after("product: columns", lambda n: product(1024, 512, n), columns)
    for groups, taps in ((64, SIMD.most_taps_across_groups), (16, SIMD.most_unrolled_taps)):
        depthwise = functools.partial(convolution, channels=groups, features=groups, groups=groups)
        yield after(f"depthwise: side, of {groups}", depthwise, math.isqrt(taps))
    yield after("convolution: features", lambda n: convolution(3, 32, n), SIMD.few_columns)
    yield after("convolution: channels", lambda n: convolution(3, n, 32), PASSES.fewest_channels_last - 1)
    yield after("attention: queries", lambda n: attention(n, 64), PASSES.most_streamed_lines)
    yield after("attention: depth", lambda n: attention(256, n), PASSES.deepest_pair_product)


def pieces(count: int) -> Case:
    return on_rows(lambda x: jnp.concatenate([x * n for n in range(count)], 1) + 1, 100, count)


def maps() -> Iterator[Threshold]:
    def tanh(size: int) -> Case:
        return Case(jnp.tanh, [normal(size)], size)

    def softmax(rows: int) -> Case:
        return Case(jax.nn.softmax, [normal(rows, 1024)], rows * 1024)

    tiled_rows = PASSES.caches_per_tiled_array * TARGET.l2_bytes // 4096
    yield Threshold("tiling: rows", softmax, tiled_rows - PASSES.fewest_tiles, tiled_rows)
    yield Threshold("tiling: prime rows", softmax, 2048, prime_after(2048))
    yield after("concatenate: pieces", pieces, PASSES.most_inlined_pieces)
    yield after("transpose: side", lambda n: on_rows(jnp.transpose, n), SIMD.shortest_transposed_side - 1)
    for size in (1 << 13, 1 << 20):
        yield Threshold("tanh: size", tanh, size, 2 * size)


def nanoseconds(case: Case) -> float:
    """The best time for each unit of work."""
    arguments = jax.device_put(case.arguments)
    compiled = jax.jit(case.function).lower(*arguments).compile()
    times: list[float] = []
    while sum(times) < SECONDS or len(times) < 3:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - start)
    return 1e9 * min(times) / case.work


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over the rows' names")
    parser.add_argument("--limit", type=float, default=math.inf)
    options = parser.parse_args()
    print(f"{'threshold':36}{'size':>9}{'ns':>9}{'size':>9}{'ns':>9}{'jump':>7}")
    worst = 1.0
    for group in (sorts, folds, transforms, factorisations, products, maps):
        for name, build, below, above in group():
            if re.search(options.pattern, name):
                times = nanoseconds(build(below)), nanoseconds(build(above))
                jump = max(times) / min(times)
                worst = max(worst, jump)
                print(f"{name:36}{below:9}{times[0]:9.3f}{above:9}{times[1]:9.3f}{jump:7.2f}", flush=True)
    return int(worst > options.limit)


if __name__ == "__main__":
    sys.exit(main())
