"""What a check found, as lists and as text."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Mapping, Sequence

from xla_backend.tools.kit.cases import PARTS, KitCase
from xla_backend.tools.kit.investigation import Outcome
from xla_backend.tools.testing.random_programs.dice import ALL_TYPES

_LEGEND = ". passed   - unsupported   ~ passed, but some uses unsupported   F failed   ? not run"
_WIDEST_TABLE = 110


def headline(outcome: Outcome) -> str:
    """A failure in one line."""
    assert outcome.failure is not None
    variant = f" ({outcome.case.variant})" if outcome.case.variant else ""
    summary = outcome.failure.detail.partition("\n")[0]
    return f"FAILED {outcome.case.name}{variant}: {outcome.failure.kind}: {summary}"


def _mark(outcomes: Sequence[Outcome]) -> str:
    """The character for a cell of the table."""
    if any(outcome.has_failed for outcome in outcomes):
        return "F"
    if not all(outcome.was_run for outcome in outcomes):
        return "?"
    gaps = [outcome.is_unsupported for outcome in outcomes]
    return "-" if all(gaps) else "~" if any(gaps) else "."


class CheckReport:
    """What `check` returns. Its lists hold names such as `add f32`, `mlp f32` and `copy_to_host`."""

    def __init__(
        self,
        platform: str,
        cases: Sequence[KitCase],
        outcomes: Sequence[Outcome],
        notes: Mapping[KitCase, str],
        reason_to_stop: str,
    ) -> None:
        by_case = {outcome.case: outcome for outcome in outcomes}
        self._cells: dict[str, list[Outcome]] = collections.defaultdict(list)
        for case in sorted(cases, key=lambda x: (PARTS.index(x.part), x.row if x.part == "ops" else "")):
            self._cells[case.name].append(by_case.get(case) or Outcome(case=case, was_run=False))
        self._marks = {name: _mark(cell) for name, cell in self._cells.items()}
        self._platform = platform
        self._notes = notes
        self._reason_to_stop = reason_to_stop

    def _marked(self, marks: str) -> list[str]:
        return [name for name, mark in self._marks.items() if mark in marks]

    @property
    def failures(self) -> list[str]:
        """The cases that failed. If the check was cut short without any, those that it left out."""
        return self._marked("F") or self._marked("?")

    @property
    def passed(self) -> list[str]:
        """The cases that were right wherever the backend took them."""
        return self._marked(".~")

    @property
    def unsupported(self) -> list[str]:
        """The cases that the backend refused in some or all of their uses."""
        return self._marked("-~")

    def _table(self) -> list[str]:
        cases = [cell[0].case for cell in self._cells.values()]
        rows = dict.fromkeys((case.part, case.row) for case in cases)
        names = [x.name for x in ALL_TYPES if any(case.type is x for case in cases)]
        width = max(len(row) for _, row in rows) + 3
        header = [" ".join(names)]
        if width + len(header[0]) > _WIDEST_TABLE:  # Then the names are written downwards.
            height = max(map(len, names))
            header = ["  ".join(name.rjust(height)[line] for name in names) for line in range(height)]
        columns = {name: len(name) + 1 if len(header) == 1 else 3 for name in names}

        lines = []
        last_part = ""
        has_header = False
        for part, row in rows:
            if row not in self._marks and not has_header:
                lines += [" " * width + line for line in header]
                has_header = True
            if part != last_part:
                lines.append(part)
            marks = (self._marks.get(f"{row} {name}", " ").ljust(size) for name, size in columns.items())
            lines.append(f"  {row}".ljust(width) + (self._marks.get(row) or "".join(marks)))
            last_part = part
        return [line.rstrip() for line in lines]

    def __str__(self) -> str:
        lines = [*self._table(), "", _LEGEND, ""]
        for outcome in (x for cell in self._cells.values() for x in cell if x.has_failed):
            assert outcome.failure is not None
            details = [*outcome.failure.detail.splitlines()[1:], self._notes.get(outcome.case, "")]
            lines += [headline(outcome), *(textwrap.indent(line, "    ") for line in details if line)]
        if self._reason_to_stop:
            lines.append(f"Stopped early: {self._reason_to_stop}")
        counts = {"passed": ".~", "unsupported": "-", "failed": "F", "not run": "?"}
        totals = ", ".join(f"{len(self._marked(marks))} {word}" for word, marks in counts.items())
        return "\n".join([*lines, f"{self._platform}: {totals}"])

    __repr__ = __str__
