"""A sequence of passes, which is itself a pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xla_backend.hlo.ir import Module
from xla_backend.passes.base import HloPass
from xla_backend.support.compile_times import stage
from xla_backend.support.errors import InternalError


@dataclass(frozen=True)
class Pipeline(HloPass):
    """Runs passes in order, and times each."""

    passes: Sequence[HloPass]
    verify: bool = False
    """Check the input and each pass's output, and blame the pass that broke the module."""
    after_pass: Callable[[str, Module], None] | None = None
    """Called with each pass's name and output, changed or not, before that output is checked."""

    def run(self, module: Module) -> Module:
        if self.verify:
            _check(module, None, "before the first pass")
        for step in self.passes:
            with stage(step.name):
                before = module
                module = step.run(module)
            if self.after_pass is not None:
                self.after_pass(step.name, module)
            if self.verify and module is not before:
                _check(module, before, f"after the pass {step.name}")
        return module


def _signature(module: Module) -> object:
    return [x.shape for x in module.entry.parameters], [x.shape for x in module.entry.results]


def _check(module: Module, before: Module | None, when: str) -> None:
    from xla_backend.hlo.verifier import verify  # Few compiles need to load it.

    try:
        verify(module)
    except InternalError as error:
        raise InternalError(f"{when}: {error}") from None
    if before is not None and _signature(before) != _signature(module):
        raise InternalError(f"{when}: the signature went from {_signature(before)} to {_signature(module)}")
