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
import time
from collections.abc import Callable, Sequence

import numpy as np

from xla_backend.hlo.printer import print_module
from xla_backend.runtime.device import Device
from xla_backend.support.errors import Error
from xla_backend.tools.kit.worker import LOSSES, Worker
from xla_backend.tools.testing.differential import Checker, Failure
from xla_backend.tools.testing.random_programs import generate
from xla_backend.tools.testing.random_programs.long_folds import generate_long_fold
from xla_backend.tools.testing.random_programs.twins import generate_twins
from xla_backend.tools.testing.sample import Sample
from xla_backend.tools.testing.shrinking import shrink

_SECONDS_UNTIL_HUNG = 120
_SEEDS_PER_LONG_FOLD = 10

Maker = Callable[[int], Sample]
"""Gives a seed's sample."""


def _usual_sample(seed: int) -> Sample:
    return generate(seed) if (seed + 1) % _SEEDS_PER_LONG_FOLD else generate_long_fold(seed)


def investigate(
    checker: Checker, seed: int, shrink_seconds: float = 20, make: Maker = _usual_sample
) -> Failure | None:
    """The seed's failure, if it has one, with the shrunken program and the pass at fault in its detail."""
    sample = make(seed)
    failure = checker.check(sample)
    if failure is None:
        return None
    found = [failure]

    def fails(candidate: Sample) -> bool:
        other = checker.check(candidate)
        if other is None or other.kind != failure.kind:
            return False
        found.append(other)
        return True

    if sample.exact is None:  # The others have one op.
        sample = shrink(sample, fails, shrink_seconds)
    lines = [found[-1].detail]
    if failure.kind == "wrong result":
        lines.append(f"first changed by: {checker.blame(sample)}")
    lines.append(print_module(sample.module))
    for number, argument in enumerate(sample.arguments):
        values = np.array2string(argument.ravel(), threshold=12, max_line_width=200)
        lines.append(f"argument {number} = {values}")
    return Failure(failure.kind, "\n".join(lines))


_checker = functools.cache(Checker)


def _investigate_in_worker(
    devices: Sequence[Device], seed: int, shrink_seconds: float, make: Maker
) -> Failure | None:
    return investigate(_checker(devices[0].platform), seed, shrink_seconds, make)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--platform", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed; the others count up")
    parser.add_argument("--seconds", type=float, default=60, help="start no program after this long")
    parser.add_argument("--count", type=int, help="run at most this many programs")
    parser.add_argument("--shrink-seconds", type=float, default=20, help="the time to spend on each failure")
    parser.add_argument("--twins", type=int, metavar="ELEMENTS", help="repeat layers on arrays this large")
    options = parser.parse_args(arguments)
    make: Maker = _usual_sample
    if options.twins is not None:
        make = functools.partial(generate_twins, element_count=options.twins)
    worker = Worker(options.platform, _SECONDS_UNTIL_HUNG + options.shrink_seconds)
    try:
        worker.start()
    except Error as error:
        parser.error(str(error))

    deadline = time.monotonic() + options.seconds
    count = 0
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
    return 1 if failures else 0
