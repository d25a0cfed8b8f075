"""Checks random programs on an emulated machine against the evaluator, bit for bit.

python -m tests.support.aot.sample s390x --start 0 --count 200
"""

import argparse
import sys

from tests.support.aot.emulated_platform import register
from tests.support.aot.machines import MACHINES
from xla_backend.tools.testing.differential import Checker
from xla_backend.tools.testing.random_programs import generate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machine", choices=MACHINES)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--optimize-size", action="store_true")
    arguments = parser.parse_args()
    checker, failures = Checker(register(arguments.machine, optimize_size=arguments.optimize_size)), 0
    for seed in range(arguments.start, arguments.start + arguments.count):
        if failure := checker.check(generate(seed)):
            failures += 1
            print(f"seed {seed}: {failure.kind}\n{failure.detail}", flush=True)
    print(f"{arguments.machine}: {arguments.count - failures} of {arguments.count} passed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
