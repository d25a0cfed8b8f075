"""Looks for cliffs: times random everyday programs beside XLA, at two sizes, and prints those that are slow.

    JAX_PLATFORMS=xb_cpu,cpu python benchmarks/find_cliffs.py --seconds 3600
    JAX_PLATFORMS=xb_cpu,cpu python benchmarks/find_cliffs.py --family loops --seeds 17 40

A finding is a program that is three times slower than on XLA, whose time grows three times faster than its
size, or whose results differ from XLA's. The exit status is 1 if there is any.
"""

import argparse
import itertools
import math
import statistics
import sys
import time

import jax
import numpy as np
from everyday_programs import FAMILIES, generate

MOST_SLOWDOWN = MOST_GROWTH = 3
MOST_DIFFERENCE = 1e-2


def measure(function, arguments, device, seconds):
    """The best time of a call, and the results as one vector."""
    arguments = jax.device_put(arguments, device)
    compiled = jax.jit(function).lower(*arguments).compile()
    times = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        results = jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - start)
        if times[0] > 20 * seconds:
            break
    return min(times), np.concatenate([np.ravel(x) for x in jax.tree.leaves(results)])


def examine(program, devices, seconds):
    """Our speed against XLA at each size, how much faster than the size our time grows, and the faults."""
    speeds, unit_times, faults = [], [], []
    for shape in program.shapes:
        runs = (measure(program.function(), program.arguments(shape), x, seconds) for x in devices)
        (ours, results), (theirs, expected) = runs
        speeds.append(theirs / ours)
        unit_times.append(ours / math.prod(shape))
        if not np.linalg.norm(results - expected) <= MOST_DIFFERENCE * (np.linalg.norm(expected) + 1):
            faults.append("differs")
    growth = unit_times[1] / unit_times[0]
    faults = faults[:1] + ["slow"] * (min(speeds) * MOST_SLOWDOWN < 1) + ["grows"] * (growth > MOST_GROWTH)
    return speeds, growth, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--platforms", nargs=2, default=["xb_cpu", "cpu"])
    parser.add_argument("--family", choices=FAMILIES, nargs="*", default=list(FAMILIES))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="*", help="run these alone")
    options = parser.parse_args()
    devices = [jax.devices(name)[0] for name in options.platforms]
    deadline = time.monotonic() + options.seconds
    seeds = options.seeds or itertools.count(options.first)
    all_speeds, findings = [], 0
    for seed, family in ((seed, family) for seed in seeds for family in options.family):
        program = generate(family, seed)
        speeds, growth, faults = examine(program, devices, seconds=0.005)
        if faults and growth < MOST_GROWTH * 1.5:  # It may be noise.
            speeds, growth, faults = examine(program, devices, seconds=0.1)
        all_speeds += speeds
        findings += bool(faults)
        print(f"{family} {seed}: speed {speeds[0]:.2f} and {speeds[1]:.2f}, growth {growth:.1f}", *faults)
        if faults:
            print(f"# {program.shapes}\n{program.text}\n", flush=True)
        if time.monotonic() > deadline:
            break
    mean, worst = statistics.geometric_mean(all_speeds), min(all_speeds)
    print(f"programs={len(all_speeds) // 2} speed={mean:.2f} worst={worst:.2f} findings={findings}")
    return int(findings > 0)


if __name__ == "__main__":
    sys.exit(main())
