"""Times functions in turns, with a pause in which the last one's workers stop spinning."""

import statistics
import time

import numpy as np


def race(runners, argument):
    """Print each one's time, and how far its result is from the first one's."""
    reference = next(iter(runners.values()))(argument)
    times = {name: [] for name in runners}
    for _ in range(4):
        for name, runner in runners.items():
            time.sleep(0.2)
            deadline = time.perf_counter() + 0.3
            while (start := time.perf_counter()) < deadline:
                runner(argument)
                times[name].append(1e3 * (time.perf_counter() - start))
    for name, runner in runners.items():
        difference = np.abs(runner(argument) - reference).max() / np.abs(reference).max()
        best, median = min(times[name]), statistics.median(times[name])
        print(f"{name:24} best {best:7.2f} ms  median {median:7.2f} ms  difference {difference:.1e}")
