"""Compare a platform with the evaluator on random programs, and with f64 on long reductions and scans.

python -m xla_backend.tools.fuzz --platform cpu --seconds 60 --seed 0
python -m xla_backend.tools.fuzz --platform cpu --seed 1234 --count 1    repeats one failure
python -m xla_backend.tools.fuzz --platform cpu --twins 1000000         nearly equal layers, large arrays
"""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from xla_backend.hlo.printer import print_module
from xla_backend.runtime.device import Device
from xla_backend.support.errors import Error
from xla_backend.tools.kit.worker import LOSSES, Worker
from xla_backend.tools.testing.differential import Checker, Failure
from xla_backend.tools.testing.random_programs import Sample, generate, generate_long_fold, generate_twins
from xla_backend.tools.testing.shrinking import shrink

_SECONDS_UNTIL_HUNG = 120
_SEEDS_PER_LONG_FOLD = 10

Maker = Callable[[int], Sample]
"""Gives a seed's program."""


def _usual_program(seed: int) -> Sample:
    return (generate_long_fold if seed % _SEEDS_PER_LONG_FOLD == _SEEDS_PER_LONG_FOLD - 1 else generate)(seed)


def investigate(
    checker: Checker, seed: int, shrink_seconds: float = 20, make: Maker = _usual_program
) -> Failure | None:
    """The seed's failure, if it has one, with the shrunken program and the pass at fault in its detail."""
    program = make(seed)
    failure = checker.check(program)
    if failure is None:
        return None
    found = [failure]

    def fails(candidate: Sample) -> bool:
        other = checker.check(candidate)
        if other is None or other.kind != failure.kind:
            return False
        found.append(other)
        return True

    if program.exact is None:  # The others have one op.
        program = shrink(program, fails, shrink_seconds)
    lines = [found[-1].detail]
    if failure.kind == "wrong result":
        lines.append(f"first changed by: {checker.blame(program)}")
    lines.append(print_module(program.module))
    for number, argument in enumerate(program.arguments):
        lines.append(
            f"argument {number} = {np.array2string(argument.ravel(), threshold=12, max_line_width=200)}"
        )
    return Failure(failure.kind, "\n".join(lines))


_checker = functools.cache(Checker)


def _investigate_in_worker(
    devices: Sequence[Device], seed: int, shrink_seconds: float, make: Maker
) -> Failure | None:
    return investigate(_checker(devices[0].platform), seed, shrink_seconds, make)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--platform", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed; the others count up")
    parser.add_argument("--seconds", type=float, default=60, help="start no program after this long")
    parser.add_argument("--count", type=int, help="run at most this many programs")
    parser.add_argument("--shrink-seconds", type=float, default=20, help="the time to spend on each failure")
    parser.add_argument("--twins", type=int, metavar="ELEMENTS", help="repeat layers on arrays this large")
    options = parser.parse_args(arguments)
    make: Maker = _usual_program
    if options.twins is not None:
        make = functools.partial(generate_twins, element_count=options.twins)
    worker = Worker(options.platform, _SECONDS_UNTIL_HUNG + options.shrink_seconds)
    try:
        worker.start()
    except Error as error:
        parser.error(str(error))

    deadline, count = time.monotonic() + options.seconds, 0
    failures: dict[str, list[int]] = collections.defaultdict(list)
    for seed in itertools.islice(itertools.count(options.seed), options.count):
        count += 1
        if failure := worker.call(_investigate_in_worker, seed, options.shrink_seconds, make):
            failures[failure.kind].append(seed)
            print(f"seed {seed}: {failure.kind}\n{failure.detail}\n", flush=True)
            if failure.kind in LOSSES:
                print(print_module(make(seed).module), flush=True)
        if time.monotonic() > deadline:
            break
    worker.stop()
    for kind, seeds in failures.items():
        print(f"{kind}: seeds {' '.join(map(str, seeds))}")
    print(f"{count} programs, {sum(map(len, failures.values()))} failed")
    return int(bool(failures))


if __name__ == "__main__":
    # The worker finds a function by its module's name, which `__main__` is not.
    from xla_backend.tools import fuzz

    sys.exit(fuzz.main())
