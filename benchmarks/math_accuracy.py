"""Prints the table of largest errors in docs/measurements.md.

Run it from the repository's root: python -m benchmarks.math_accuracy [--stride N] [FUNCTION ...]
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

from tests.support.accuracy import BINARY, FUNCTIONS, arguments, reference, ulp_errors
from tests.support.lanewise import HOST, PLAIN, PORTABLE, compile_map

CHUNK = 1 << 15
SAMPLES_PER_SEED = 120_000


def bit_patterns(start: int, stop: int, stride: int) -> Iterator[list[np.ndarray[Any, Any]]]:
    for first in range(start, stop, CHUNK * stride):
        yield [np.arange(first, min(first + CHUNK * stride, stop), stride).astype(np.uint32).view(np.float32)]


def batches(name: str, dtype: type, stride: int, seeds: int) -> Iterator[list[np.ndarray[Any, Any]]]:
    for seed in range(seeds):
        yield arguments(name, dtype, SAMPLES_PER_SEED, seed)
    if dtype is np.float32 and name not in BINARY:
        yield from bit_patterns(0, 1 << 32, stride)
        # The functions switch between their approximations here.
        for bounds in ([0.25, 4], [-0.25, -4]):
            start, stop = np.array(bounds, np.float32).view(np.uint32).tolist()
            yield from bit_patterns(start, stop, 1)


def largest_errors(name: str, dtype: type, stride: int, seeds: int) -> list[float]:
    """With FMA, and without."""
    dtypes = [dtype] * (2 if name in BINARY else 1)
    functions = [compile_map(FUNCTIONS[name][0], dtypes, target=target) for target in (HOST, PORTABLE, PLAIN)]
    largest = np.zeros(len(functions))
    for operands in batches(name, dtype, stride, seeds):
        exact = reference(name, *operands)
        largest = np.maximum(
            largest, [ulp_errors(function(*operands), exact).max() for function in functions]
        )
    return [largest[:2].max(), largest[2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help=", ".join(FUNCTIONS))
    parser.add_argument("--stride", type=int, default=127, help="between f32 bit patterns; 1 is exhaustive")
    parser.add_argument(
        "--seeds", type=int, default=50, help=f"each gives {SAMPLES_PER_SEED} random arguments"
    )
    options = parser.parse_args()
    if unknown := set(options.functions) - set(FUNCTIONS):
        parser.error(f"unknown functions: {', '.join(sorted(unknown))}")
    if not HOST.has_fma or np.finfo(np.longdouble).nmant < 63:
        parser.error("this needs a processor with FMA, and a long double wider than double")
    print("| Function | f32 | f32, no FMA | f64 | f64, no FMA |\n|---|---|---|---|---|")
    for name in options.functions or FUNCTIONS:
        errors = [
            largest_errors(name, dtype, options.stride, options.seeds) for dtype in (np.float32, np.float64)
        ]
        cells = [f"{np.ceil(100 * error) / 100:.2f}" for error in np.ravel(errors)]
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
