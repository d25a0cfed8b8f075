"""What a check runs, and how a user selects a part of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from transfer.element_type import F32, ElementType
from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.validation import require
from xla_backend.tools.kit.catalog import VARIANTS
from xla_backend.tools.kit.probes import PROBES, Probe
from xla_backend.tools.testing.random_programs.dice import ALL_TYPES
from xla_backend.tools.testing.sample import Sample

RUNTIME_PARTS = ("memory", "streams", "events", "transfers")
PARTS = (*RUNTIME_PARTS, "ops", "models")


@dataclass(frozen=True, eq=False)
class KitCase:
    """One thing to check: a probe of the runtime, or a sample of an op or a model."""

    part: str
    row: str
    """A probe's or model's name, or an opcode."""
    type: ElementType | None = None
    variant: str = ""
    probe: Probe | None = None
    build: Callable[..., Sample] | None = None
    """Makes the sample. For an op it also takes a limit on the dimensions."""

    @property
    def name(self) -> str:
        """The name of its cell in the table, which it shares with the op's other variants."""
        return f"{self.row} {self.type}" if self.type else self.row


def _probes() -> Iterator[KitCase]:
    for probe in PROBES:
        for element_type in ALL_TYPES if probe.part == "transfers" else [None]:
            yield KitCase(probe.part, probe.function.__name__, element_type, probe=probe)


def _ops() -> Iterator[KitCase]:
    """The ops' cases by type, the most telling first. A type that the device lacks spoils few batches."""
    for element_type in sorted(ALL_TYPES, key=lambda x: (x is not F32, x.bits < 16)):
        for variant in VARIANTS:
            if variant.accepts(element_type):
                build = functools.partial(variant.sample, element_type)
                yield KitCase("ops", variant.opcode, element_type, variant=variant.name, build=build)


def _models(platform: str) -> Iterator[KitCase]:
    from xla_backend.tools.kit.models import MODELS  # It imports JAX, which is slow.

    for name, model in MODELS.items():
        for element_type in model.types:
            build = functools.partial(model.sample, element_type, platform)
            yield KitCase("models", name, element_type, build=build)


def _known(given: Collection[str], known: Collection[str], what: str) -> set[str]:
    for name in given:
        if name not in known:
            raise InvalidArgumentError(f"{name!r} is no {what}; there are {', '.join(known)}")
    return set(given)


def select(platform: str, only: Collection[str], types: Collection[str]) -> list[KitCase]:
    """The cases of these parts or rows, on these types. An empty selection takes everything."""
    for argument, given in (("only", only), ("types", types)):
        is_list = isinstance(given, Collection) and not isinstance(given, str)
        require(is_list and all(isinstance(x, str) for x in given), argument, "a list of names", given)
    cases = [*_probes(), *_ops()]
    if not only or not set(only) <= {"runtime", *PARTS[:-1], *(case.row for case in cases)}:
        cases += _models(platform)
    rows = dict.fromkeys(["runtime", *PARTS, *sorted(case.row for case in cases)])
    names = _known(only, rows, "part, op or model")
    if "runtime" in names:
        names.update(RUNTIME_PARTS)
    type_names = _known(types, [x.name for x in ALL_TYPES], "type")

    def has_chosen_types(case: KitCase) -> bool:
        target = case.variant.removeprefix("to ") if case.row == "convert" else str(case.type)
        return case.type is None or not type_names or {case.type.name, target} <= type_names

    cases = [x for x in cases if (not names or names & {x.part, x.row}) and has_chosen_types(x)]
    if not cases:
        raise InvalidArgumentError(f"nothing among {', '.join(only)} is checked on {', '.join(types)}")
    return cases
