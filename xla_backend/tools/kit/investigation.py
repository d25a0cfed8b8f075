"""Runs a batch of cases on one worker, finds those at fault, and makes each as small as it still fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from transfer import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.ir import Computation
from xla_backend.support.options import Options
from xla_backend.tools.kit.cases import KitCase
from xla_backend.tools.kit.serving import UNSUPPORTED, run_probe, run_samples
from xla_backend.tools.kit.worker import HANG, LOSSES, Worker
from xla_backend.tools.testing.differential import Failure
from xla_backend.tools.testing.sample import Sample
from xla_backend.tools.testing.shrinking import shrink

_LIMITS = (1, 2, 3, 5, 9, 17, 65, 257)
_SHRINK_SECONDS = 20


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of one case."""

    case: KitCase
    was_run: bool = True
    failure: Failure | None = None
    samples: Sequence[Sample] = ()
    """The smallest samples that fail in that way, when run as one module."""
    settings: Sequence[Any] = ()
    """For a probe, its smallest settings that do."""

    @property
    def is_unsupported(self) -> bool:
        return self.failure is not None and self.failure.kind == UNSUPPORTED

    @property
    def has_failed(self) -> bool:
        return self.failure is not None and not self.is_unsupported

    @property
    def has_lost_worker(self) -> bool:
        return self.failure is not None and self.failure.kind in LOSSES


def _one_element(sample: Sample, place: int) -> Sample:
    """An elementwise op's sample for the element at this flat index alone."""
    (op,) = sample.module.entry.results
    arguments = [np.array(argument.ravel()[place : place + 1]) for argument in sample.arguments]
    parameters = [ops.parameter(Shape.of(argument)) for argument in arguments]
    result = op.replace(operands=parameters, shape=Shape(op.element_type, (1,)))
    return Sample(dataclasses.replace(sample.module, entry=Computation(parameters, [result])), arguments)


def _smaller_samples(case: KitCase, sample: Sample, failure: Failure) -> Iterator[Sample]:
    """Smaller forms of an op's sample, the smallest first."""
    assert case.build is not None
    if case.row in opcodes.ELEMENTWISE and failure.place is not None:
        yield _one_element(sample, failure.place)
    yield from map(case.build, _LIMITS)


class Investigator:
    """Settles batches of cases with one worker."""

    def __init__(self, worker: Worker, options: Options, abandoned: set[str]) -> None:
        """All investigators share `abandoned`: the cells that have failed, and rows that lost a worker."""
        self._worker = worker
        self._options = options
        self._abandoned = abandoned

    def settle(self, cases: Sequence[KitCase]) -> list[Outcome]:
        """The outcome of each case in a batch, which is one probe or else samples."""
        if cases[0].probe is not None:
            return [self._noted(self._probe(cases[0]))]
        return self._settle({case: case.build() for case in cases if case.build})

    def _is_abandoned(self, case: KitCase) -> bool:
        return bool(self._abandoned & {case.name, case.row})

    def _noted(self, outcome: Outcome) -> Outcome:
        """Abandon a cell at its first failure, and a whole row at a crash or hang, which cost much."""
        if outcome.has_failed:
            self._abandoned.add(outcome.case.row if outcome.has_lost_worker else outcome.case.name)
        return outcome

    def _probe(self, case: KitCase) -> Outcome:
        assert case.probe is not None
        if self._is_abandoned(case):
            return Outcome(case=case, was_run=False)
        for setting in case.probe.settings:
            settings = [setting, case.type.name] if case.type else [setting]
            if failure := self._worker.call(run_probe, case.probe.function, settings):
                return Outcome(case=case, failure=failure, settings=settings)
        return Outcome(case=case)

    def _settle(self, samples: dict[KitCase, Sample]) -> list[Outcome]:
        """Run the samples as one module, and then again in groups wherever that failed."""
        skipped = [Outcome(case=case, was_run=False) for case in samples if self._is_abandoned(case)]
        samples = {case: sample for case, sample in samples.items() if case not in [x.case for x in skipped]}
        if not samples:
            return skipped
        cases = list(samples)
        answer = self._worker.call(run_samples, list(samples.values()), self._options)
        if len(cases) == 1:
            failure = answer if isinstance(answer, Failure) else answer[0]
            return [*skipped, self._noted(self._conclude(cases[0], samples[cases[0]], failure))]
        if isinstance(answer, Failure):
            # Halving would wait for a hang once at each level.
            step = 1 if answer.kind == HANG else (len(cases) + 1) // 2
            groups = [cases[start : start + step] for start in range(0, len(cases), step)]
            failure = answer
            outcomes = []
        else:
            groups = [[case] for case, verdict in zip(cases, answer, strict=True) if verdict]
            failure = next(filter(None, answer), None)
            outcomes = [Outcome(case=case) for case in cases if [case] not in groups]
        suspects = [x for group in groups for x in self._settle({case: samples[case] for case in group})]
        is_explained = any(x.has_failed or not x.was_run for x in suspects)
        if failure is not None and failure.kind != UNSUPPORTED and not is_explained:
            together = self._together(samples, failure)
            suspects = [x for x in [*outcomes, *suspects] if x.case is not together.case]
            return [*skipped, *suspects, self._noted(together)]
        return [*skipped, *outcomes, *suspects]

    def _repeat(self, samples: Sequence[Sample], failure: Failure) -> Failure | None:
        """How these fail, if it is in the same way."""
        answer = self._worker.call(run_samples, samples, self._options)
        verdicts = [answer] if isinstance(answer, Failure) else answer
        return next((x for x in verdicts if x is not None and x.kind == failure.kind), None)

    def _together(self, samples: dict[KitCase, Sample], failure: Failure) -> Outcome:
        """The outcome of ops that fail only in company: those that it takes, as small as they can be."""
        for case in list(samples) if failure.kind != HANG else []:
            rest = {other: sample for other, sample in samples.items() if other is not case}
            if rest and (again := self._repeat(list(rest.values()), failure)):
                samples, failure = rest, again
        for limit in _LIMITS if failure.kind != HANG else ():
            smaller = {case: case.build(limit) for case in samples if case.build}
            if again := self._repeat(list(smaller.values()), failure):
                samples, failure = smaller, again
                break
        names = ", ".join(dict.fromkeys(case.name for case in samples))
        failure = Failure(failure.kind, f"not alone, but in one module of {names}: {failure.detail}")
        return Outcome(case=next(iter(samples)), failure=failure, samples=list(samples.values()))

    def _conclude(self, case: KitCase, sample: Sample, failure: Failure | None) -> Outcome:
        """The outcome of a case that has run alone, with its sample shrunk if it failed."""
        if failure is None or failure.kind == UNSUPPORTED:
            return Outcome(case=case, failure=failure)
        smallest = Outcome(case=case, failure=failure, samples=[sample])

        def fails(smaller: Sample) -> bool:
            nonlocal smallest
            if again := self._repeat([smaller], failure):
                smallest = Outcome(case=case, failure=again, samples=[smaller])
            return again is not None

        if case.part == "ops":
            any(map(fails, _smaller_samples(case, sample, failure)))  # It stops at the first.
        elif failure.kind != HANG:  # Each step of a hang's shrinking would cost a timeout.
            shrink(sample, fails, _SHRINK_SECONDS)
        return smallest
