"""Shows how compile time and the compiler's memory grow with a program's size.

JAX_PLATFORMS=xb_cpu python compile_scaling.py [NAME...] [--largest OPS] [--need GROWTH]

Each size is compiled in a process of its own. With --need, it fails if ten times the size takes more than so
many times as long.
"""

import argparse
import itertools
import json
import math
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PROGRAMS = {}
"""Each builds a function and its arguments from a size, which is about its number of StableHLO ops."""
OPS = (1000, 10_000, 100_000)


def program(sizes=OPS):
    return lambda build: PROGRAMS.setdefault(build.__name__, (build, sizes))[0]


def in_a_loop(step):
    return lambda state, *fixed: lax.fori_loop(0, 10, lambda _, state: step(state, *fixed), state)


@program(sizes=(1000, 10_000))
def transformer_gradient(ops, width=128):
    def loss(blocks, x):
        for qkv, out, up, down in blocks:
            q, k, v = jnp.split(jax.nn.standardize(x) @ qkv, 3, -1)
            x += jax.nn.softmax(q @ k.mT / 8) @ v @ out
            x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        return (x**2).mean()

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    blocks = [[np.zeros(shape, "f") for shape in shapes]] * (ops // 250)
    return jax.grad(loss), (blocks, np.zeros((2, 64, width), "f"))


@program()
def unrolled_ops(ops):
    """No two kernels are equal, so none is compiled once for many."""

    def chain(x):
        for step in range(ops // 12):
            x = jnp.tanh(x * (1 + step / ops) + x[::-1]) - 0.5
        return x

    return chain, (np.zeros(100, "f"),)


@program()
def unequal_ops_in_a_loop(ops):
    chain, arguments = unrolled_ops(ops)
    return in_a_loop(chain), arguments


def _layers(x, weights):
    for w, b in weights:
        x = jnp.tanh(x @ w + b)
    return x


def _weights(count):
    return [(np.zeros((16, 16), "f"), np.zeros(16, "f"))] * count


@program()
def layers_in_a_loop(ops):
    return in_a_loop(_layers), (np.zeros(16, "f"), _weights(ops // 7))


@program()
def scalars_in_a_loop(ops):
    """Its kernels are so short that all are inlined."""

    def step(state):
        for number in range(ops // 4):
            state = [*state[1:], lax.optimization_barrier(state[0] * state[1 + number % 7] + 0.5)]
        return state

    return in_a_loop(step), ([np.float32(0)] * 8,)


@program()
def training_in_a_loop(ops):
    """Every weight is a carry."""

    def step(weights, x):
        gradients = jax.grad(lambda weights: _layers(x, weights).sum())(weights)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)

    return in_a_loop(step), (_weights(ops // 48), np.zeros((4, 16), "f"))


@program()
def carries_that_move(ops):
    """Half of the carries trade places with a spare, and the others move along by one."""

    def step(state):
        turned, shifted = state
        return [[x[::-1] for x in turned], shifted[1:] + shifted[:1]]

    return in_a_loop(step), ([[np.zeros(100, "f")] * (ops // 6)] * 2,)


@program()
def loops_in_a_loop(ops):
    def step(x):
        for _ in range(ops // 18):
            x = lax.fori_loop(0, 3, lambda _, x: x[::-1] * 0.5 + 1, x)
        return x

    return in_a_loop(step), (np.zeros(8, "f"),)


@program()
def deeply_nested_loops(ops, depth=20):
    def nest(level):
        def step(x, weights):
            x = _layers(x, weights * (ops // (5 * depth)))
            return nest(level + 1)(x, weights) if level < depth else x

        return in_a_loop(step)

    return nest(1), (np.zeros(16, "f"), _weights(1))


@program()
def conditions_in_a_loop(ops):
    def step(x):
        for number in range(ops // 16):
            x = lax.cond(x[number % 100] > 0, lambda x: x[::-1] - 1, lambda x: x * 2, x)
        return x

    return in_a_loop(step), (np.zeros(100, "f"),)


@program(sizes=(1000, 10_000))
def wide_switch(ops):
    """Each branch has weights of its own. JAX takes too long to trace more."""

    def step(x, index, weights):
        return lax.switch(index, [lambda x, pair=pair: _layers(x, [pair] * 3) for pair in weights], x)

    return in_a_loop(step), (np.zeros(16, "f"), np.int32(0), _weights(ops // 17))


@program()
def recursive_calls(ops):
    """Its size counts the ops that run."""
    function = jax.jit(lambda x: jnp.tanh(x[::-1]) + x)
    for _ in range(round(math.log2(ops / 3))):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    return function, (np.zeros(100, "f"),)


def peak_megabytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    (line,) = (line for line in lines if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def measure(name, size):
    build, _ = PROGRAMS[name]
    for warming in (100, size):  # The first loads the parts of the compiler that the second needs.
        function, arguments = build(warming)
        lowered = jax.jit(function).lower(*arguments)
        before, start = peak_megabytes(), time.perf_counter()
        lowered.compile()
    return time.perf_counter() - start, peak_megabytes() - before


def growths(name, largest):
    """Print the program's figures, and give the growth in time from each size to the next."""
    seconds = []
    for size in (size for size in PROGRAMS[name][1] if size <= largest):
        output = subprocess.check_output([sys.executable, __file__, name, "--measure", str(size)])
        duration, megabytes = json.loads(output)
        growth = f", {duration / seconds[-1]:.1f} times as long" if seconds else ""
        print(f"{name} {size}: {duration:.2f} s, {megabytes:.0f} MB{growth}", flush=True)
        seconds.append(duration)
    return [large / small for small, large in itertools.pairwise(seconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--largest", type=int, default=OPS[-1])
    parser.add_argument("--need", type=float, default=math.inf)
    parser.add_argument("--measure", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*options.names, options.measure)))
        return
    worst = max(growth for name in options.names for growth in growths(name, options.largest))
    print(f"worst={worst:.1f}")
    sys.exit(worst > options.need)


if __name__ == "__main__":
    main()
