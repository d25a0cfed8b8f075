"""The kernels behind the steps of a buffer plan: their problems, their sharing, and their profiling sites."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from codegen.targets.costs.passes import PassCosts
from codegen.targets.units import MatrixUnit
from codegen.tensor.expression import Buffer
from codegen.tensor.problems import Problem, RowChain
from transfer.shape import Shape
from xla_backend.buffers.plan import Compute, Copy, Step
from xla_backend.hlo import traits
from xla_backend.hlo.ir import Instruction
from xla_backend.lowering.fusion import FusionLowering, copy_problem
from xla_backend.runtime.timings import Site

KernelSubject = Instruction | Shape
"""What a kernel does: it computes an instruction, or copies an array of a shape."""
_Made = TypeVar("_Made")
_Problem = TypeVar("_Problem", bound="Problem | RowChain", covariant=True)


@dataclass(frozen=True, eq=False)
class StepProblem(Generic[_Problem]):
    """The problem that a step's kernel solves."""

    problem: _Problem
    positions: Mapping[Buffer, int]
    """Which of the step's `slots` each of the problem's buffers is."""

    @property
    def name(self) -> str:
        return type(self.problem).__name__.lower()


def lower(subject: KernelSubject, costs: PassCosts) -> StepProblem[Problem]:
    """The problem of a fusion or a copy. Its `positions` are in order, with one buffer for each slot."""
    if isinstance(subject, Shape):
        problem, buffers = copy_problem(subject)
    else:
        lowering = FusionLowering(subject, costs)
        problem, buffers = lowering.problem, lowering.operands + lowering.results
    return StepProblem(problem, {buffer: position for position, buffer in enumerate(buffers)})


class KernelCache(Generic[_Made]):
    """Calls `make` once for all the steps that one kernel can serve.

    `copied_as` gives the shape as which an array is copied, so that arrays of several shapes may share one.
    """

    def __init__(
        self, make: Callable[[KernelSubject], _Made], copied_as: Callable[[Shape], Shape] = lambda x: x
    ) -> None:
        self._make = make
        self._copied_as = copied_as
        self._known: dict[Hashable, _Made] = {}

    def __getitem__(self, step: Compute | Copy) -> _Made:
        subject = self._copied_as(step.source.shape) if isinstance(step, Copy) else step.instruction
        if subject not in self._known:
            key = subject if isinstance(subject, Shape) else _key(subject)
            if key not in self._known:
                self._known[key] = self._make(subject)
            self._known[subject] = self._known[key]  # A key is costly to work out again.
        return self._known[subject]


def _key(instruction: Instruction) -> Hashable:
    """Equal where one kernel serves both. A tiled call's body does not give its operands' sizes."""
    return traits.attribute_key(instruction), *(operand.shape for operand in instruction.operands)


def add_site(
    sites: list[Site], step: Step, parent: int | None, is_timed: bool = True, unit: MatrixUnit | None = None
) -> int:
    """Describe the step for the profiler, and return the number of its site."""
    if isinstance(step, Copy):
        size = step.source.shape.byte_size
        sites.append(Site(instruction=None, copied_bytes=size, parent=parent, is_timed=is_timed))
    else:
        sites.append(Site(instruction=step.instruction, parent=parent, is_timed=is_timed, unit=unit))
    return len(sites) - 1
