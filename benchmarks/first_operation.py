"""Times the first operation of a process on two platforms, start-up included, as a user meets it.

python benchmarks/first_operation.py xb_cpu cpu

Each sample is a new process with no compile cache, and the platforms take turns. Our platforms get ready
while JAX is imported, which makes that import slower, so the table has the time with it and without it.
"""

import argparse
import json
import os
import subprocess
import sys
from statistics import median

PROGRAM = """
import json, os, sys, time
start = time.perf_counter()
import jax, numpy as np
imported = time.perf_counter()
if "JAX_PLATFORMS" not in os.environ:
    jax.config.update("jax_platforms", sys.argv[1])
x = jax.device_put(np.ones(8, np.float32))
result = np.asarray(jax.jit(lambda x, y: x * y + 1)(x, x))
done = time.perf_counter()
assert (result == 2).all()
print(json.dumps([imported - start, done - imported, done - start]))
"""
UNSET = ("JAX_PLATFORMS", "JAX_COMPILATION_CACHE_DIR", "XLA_BACKEND_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")


def sample(platform, chooses_in_code):
    environment = {name: value for name, value in os.environ.items() if name not in UNSET}
    if not chooses_in_code:
        environment["JAX_PLATFORMS"] = platform
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, platform], env=environment))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("platform")
    parser.add_argument("baseline")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--in-code", action="store_true", help="choose by jax.config, after the import")
    arguments = parser.parse_args()
    platforms = arguments.platform, arguments.baseline
    # The first round writes the bytecode caches, as an install does.
    _, *rounds = ([sample(x, arguments.in_code) for x in platforms] for _ in range(arguments.rounds + 1))
    ours, theirs = ([median(x) for x in zip(*side, strict=True)] for side in zip(*rounds, strict=True))
    print(f"{'median seconds':20}{'import jax':>12}{'first op':>12}{'together':>12}")
    ratios = [x / y for x, y in zip(ours, theirs, strict=True)]
    for name, row in zip((*platforms, "times as long"), (ours, theirs, ratios), strict=True):
        print(f"{name:20}" + "".join(f"{value:12.3f}" for value in row))
