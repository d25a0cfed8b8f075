"""`check`: spreads the cases over workers, part by part."""

from __future__ import annotations

import collections
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from stream_executor.host.system import available_threads
from xla_backend.support.options import Options
from xla_backend.support.validation import as_count, as_path, require
from xla_backend.tools.kit.cases import PARTS, KitCase, select
from xla_backend.tools.kit.investigation import Investigator, Outcome
from xla_backend.tools.kit.report import CheckReport, headline
from xla_backend.tools.kit.reproducers import write_reproducer
from xla_backend.tools.kit.serving import platform_name
from xla_backend.tools.kit.worker import CannotStart, Worker

_BATCH_SIZE = 40
_MOST_JOBS = 8
_MOST_LOSSES = 10
"""After so many crashes and hangs, the rest would only say the same, slowly."""
_LONGEST_TIMEOUT = 1e6
_LOG_SECONDS = 5


class _Progress:
    """Shows failures at once, and counts: on a terminal in one line, elsewhere every few seconds."""

    def __init__(self, cases: Sequence[KitCase]) -> None:
        self._totals = collections.Counter(case.part for case in cases)
        self._counts: collections.Counter[str] = collections.Counter()
        self._start = self._last = time.monotonic()

    def __call__(self, outcomes: Sequence[Outcome]) -> None:
        part = outcomes[0].case.part
        now = time.monotonic()
        is_terminal = sys.stderr.isatty()
        erase = "\r\x1b[K" if is_terminal else ""
        self._counts[part] += len(outcomes)
        for outcome in outcomes:
            if outcome.has_failed:
                print(f"{erase}{headline(outcome)}", file=sys.stderr)
        has_ended = self._counts[part] == self._totals[part]
        if is_terminal or has_ended or now - self._last > _LOG_SECONDS:
            self._last = now
            line = f"{erase}{part}: {self._counts[part]}/{self._totals[part]} at {now - self._start:.0f} s"
            print(line, end="" if is_terminal and not has_ended else "\n", file=sys.stderr, flush=True)


class _Run:
    """One check in progress, whose workers take batches from a common queue."""

    def __init__(self, workers: Sequence[Worker], options: Options, observe: Callable[..., None]) -> None:
        self.outcomes: list[Outcome] = []
        self.reason_to_stop = ""
        self._workers = list(workers)
        self._options = options
        self._observe = observe
        self._abandoned: set[str] = set()
        self._lock = threading.Lock()

    def run_part(self, part: str, cases: Sequence[KitCase]) -> None:
        failed = [outcome.case for outcome in self.outcomes if outcome.has_failed]
        untransferable = {case.type for case in failed if case.part == "transfers"}
        if part in ("transfers", "ops", "models") and any(case.type is None for case in failed):
            self.reason_to_stop = "transfers, ops and models need sound memory, streams and events"
        cases = [case for case in cases if case.type not in untransferable]
        size = _BATCH_SIZE if part == "ops" else 1
        batches = collections.deque(cases[start : start + size] for start in range(0, len(cases), size))
        while batches and not self.reason_to_stop:
            # Probes are quick, and some rely on timing.
            workers = self._workers[: len(batches) if part in ("ops", "models") else 1]
            pool = ThreadPoolExecutor(len(workers))
            try:
                list(pool.map(lambda worker: self._drain(worker, batches), workers))
            finally:
                pool.shutdown(wait=False)

    def _drain(self, worker: Worker, batches: collections.deque[list[KitCase]]) -> None:
        investigator = Investigator(worker, self._options, self._abandoned)
        while True:
            with self._lock:
                if not batches or self.reason_to_stop:
                    return
                batch = batches.popleft()
            try:
                outcomes = investigator.settle(batch)
            except CannotStart as error:
                # Some devices open in only one process at a time, which the other workers may have.
                with self._lock:
                    batches.appendleft(batch)
                    self._workers.remove(worker)
                    self.reason_to_stop = self.reason_to_stop if self._workers else str(error)
                return
            with self._lock:
                self.outcomes += outcomes
                self._observe(outcomes)
                if sum(outcome.has_lost_worker for outcome in self.outcomes) >= _MOST_LOSSES:
                    self.reason_to_stop = f"the backend crashed or hung {_MOST_LOSSES} times"


def check(
    platform: str,
    *,
    only: Collection[str] = (),
    types: Collection[str] = (),
    jobs: int | None = None,
    timeout: float = 120,
    reproducers: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> CheckReport:
    """Test a platform's runtime, then each op and type against the evaluator, then small models.

    The backend runs in `jobs` other processes, so `platform` is built in, installed, or `module:ATTRIBUTE`.
    `timeout` is the seconds after which one compile and its runs count as a hang.
    """
    require(isinstance(platform, str), "the platform", "a name, or module:ATTRIBUTE", platform)
    jobs = min(available_threads(), _MOST_JOBS) if jobs is None else as_count("jobs", jobs)
    is_timeout = isinstance(timeout, int | float) and 0 < timeout <= _LONGEST_TIMEOUT
    require(is_timeout, "the timeout", f"from 0 to {_LONGEST_TIMEOUT:.0f} s", timeout)
    folder = None if reproducers is None else as_path("reproducers", reproducers)
    # Demoted f64 is outside the contract, so it stays a gap.
    options = dataclasses.replace(Options.from_environment(), demote_f64=False, profile_dir=None)
    cases = select(platform_name(platform), only, types)
    show = _Progress(cases)
    notes: dict[KitCase, str] = {}

    def observe(outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.has_failed and folder is not None:
                try:
                    path = write_reproducer(folder, outcome, platform, options, float(timeout))
                    notes[outcome.case] = f"reproducer: {path}"
                except OSError as error:
                    notes[outcome.case] = f"no reproducer: {error}"
        if progress:
            show(outcomes)

    workers = [Worker(platform, timeout) for _ in range(jobs)]
    run = _Run(workers, options, observe)
    try:
        workers[0].start()
        for part in PARTS:
            if chosen := [case for case in cases if case.part == part]:
                run.run_part(part, chosen)
    except BaseException:
        run.reason_to_stop = "interrupted"
        for worker in workers:
            worker.close()
        raise
    for worker in workers:
        worker.stop()
    return CheckReport(platform, cases, run.outcomes, notes, run.reason_to_stop)
