"""What a pass is, and the two traversals that most passes inherit."""

from __future__ import annotations

import dataclasses
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from typing import ClassVar

from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.hlo.opcodes import CONTROL_FLOW
from xla_backend.hlo.rewrite import rewrite


@functools.cache
def _hyphenated(class_name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "-", class_name).lower()


class HloPass(ABC):
    """A function from module to module. One with options is a frozen dataclass, and they are its fields."""

    @property
    def name(self) -> str:
        return _hyphenated(type(self).__name__)

    @abstractmethod
    def run(self, module: Module) -> Module:
        """Return the transformed module, or `module` itself if nothing changed."""


def with_entry(module: Module, entry: Computation) -> Module:
    return module if entry is module.entry else dataclasses.replace(module, entry=entry)


class ComputationPass(HloPass):
    """A pass that transforms computations one at a time."""

    @abstractmethod
    def run_on(self, computation: Computation) -> Computation:
        """Transform one computation, whose nested computations are already done."""

    def enters(self, instruction: Instruction) -> bool:
        """Whether the pass applies to this instruction's computations: by default, to those on arrays."""
        return instruction.opcode in CONTROL_FLOW

    def run(self, module: Module) -> Module:
        def nested(instruction: Instruction) -> Iterable[Computation]:
            computations = instruction.computations
            return map(visit, computations) if self.enters(instruction) else computations

        @functools.cache
        def visit(computation: Computation) -> Computation:
            outer = [x for x in computation.instructions if x.computations and self.enters(x)]
            if [inner for x in outer for inner in x.computations if visit(inner) is not inner]:
                computation = rewrite(computation, lambda _: None, nested)
            return self.run_on(computation)

        entry = visit(module.entry)
        visit.cache_clear()  # It refers to itself, and would keep the old graph until a collection.
        return with_entry(module, entry)


class RewritePass(HloPass):
    """A pass that replaces instructions one at a time, in every computation, until none applies."""

    opcodes: ClassVar[Container[str] | None] = None
    """If given, `rewrite` sees only these, and computations that have none of them are skipped."""

    @abstractmethod
    def rewrite(self, instruction: Instruction) -> Instruction | None:
        """Return a replacement of the same shape, or None to keep the instruction."""

    def run(self, module: Module) -> Module:
        opcodes = self.opcodes
        done: dict[Computation, Computation] = {}

        def filtered(instruction: Instruction) -> Instruction | None:
            return self.rewrite(instruction) if instruction.opcode in (opcodes or ()) else None

        rule = self.rewrite if opcodes is None else filtered

        def visit(computation: Computation) -> Computation:
            if computation not in done:
                result = computation
                if opcodes is None or computation.has_any(opcodes):
                    result = rewrite(computation, rule, lambda x: map(visit, x.computations))
                done[computation] = done[result] = result
            return done[computation]

        entry = visit(module.entry)
        done.clear()  # As above.
        return with_entry(module, entry)


@dataclasses.dataclass(frozen=True)
class OnlyWith(HloPass):
    """Runs another pass, but spends no time on it for a program with none of the `opcodes`."""

    opcodes: Container[str]
    inner: HloPass

    @property
    def name(self) -> str:
        return self.inner.name

    def run(self, module: Module) -> Module:
        return self.inner.run(module) if module.entry.has_any(self.opcodes) else module
