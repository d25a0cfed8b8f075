"""Serves the custom calls that stand for collectives: natively in a team, and otherwise at a meeting."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from stream_executor import Collective, Collectives, StreamExecutor
from stream_executor.collectives import run_on_host
from stream_executor.meeting import CollectiveError, MeetingGroup, current_seat
from transfer import ShapedBuffer
from xla_backend.hlo.attributes import CollectiveDescription
from xla_backend.hlo.collective_calls import DEVICE_NUMBER
from xla_backend.hlo.ir import Instruction
from xla_backend.runtime.custom_calls.bound_call import BoundCall
from xla_backend.runtime.custom_calls.python_call import PythonCall
from xla_backend.support.errors import ExecutionError

if TYPE_CHECKING:
    from stream_executor.cpu.team_collectives import TeamSite

_opened: dict[tuple[StreamExecutor, tuple[int, ...]], Collectives] = {}
"""What each device has opened, by its executor and the ids of its group."""


def _parts(description: CollectiveDescription, dtype: np.dtype) -> list[tuple[Sequence[int], Collective]]:
    """For each device, its group and what that does."""
    kind, groups, senders = description
    parts = {}
    for group in groups:
        sources = [senders[device] for device in group] if senders else []
        collective = Collective(
            kind=kind,
            dtype=dtype if kind in ("all_reduce", "reduce_scatter") else None,
            senders=tuple(None if source is None else group.index(source) for source in sources),
        )
        parts.update(dict.fromkeys(group, (group, collective)))
    return [parts[device] for device in range(len(parts))]


class _QuietCall(PythonCall):
    """The way from native code to a meeting. It reports a failed collective without a traceback."""

    def _explain(self, error: BaseException) -> str:
        return str(error) if isinstance(error, ExecutionError) else super()._explain(error)


class CollectiveCall(BoundCall):
    """One collective of a program, for all of the devices that run it."""

    def __init__(self, instruction: Instruction, description: CollectiveDescription) -> None:
        super().__init__(instruction)
        self._kind = description.kind
        self._parts = _parts(description, self.result_shapes[0].element_type.dtype)
        facts = repr((description, self.operand_shapes)).encode()
        self._purpose = int.from_bytes(hashlib.sha256(facts).digest()[:7])

    def _explain(self, cause: str) -> str:
        where = f" at {self.instruction.location}" if self.instruction.location else ""
        return f"the {self._kind} of {', '.join(map(repr, self.operand_shapes))}{where} failed: {cause}"

    @functools.cached_property
    def _site(self) -> TeamSite:
        from stream_executor.cpu.team_collectives import TeamSite  # Lazy, as only CPUs need it.

        self._fallback = _QuietCall(self.instruction, lambda *arrays: self(arrays))
        source_bytes = sum(shape.byte_size for shape in self.operand_shapes)
        fallback = self._fallback.function(), self._fallback.data
        return TeamSite(self._parts, source_bytes, self._purpose, self._explain, fallback)

    def function(self) -> int:
        return self._site.function

    @property
    def data(self) -> int:  # type: ignore[override]
        return self._site.data

    @contextlib.contextmanager
    def _attending(self) -> Iterator[tuple[MeetingGroup, Collective]]:
        seat = current_seat()
        seat.purpose = self._purpose
        numbers, collective = self._parts[seat.number]
        try:
            yield seat.group(numbers), collective
        except CollectiveError as error:
            raise ExecutionError(self._explain(str(error))) from None

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._kind == DEVICE_NUMBER:
            return [np.array(current_seat().number, np.uint32)]
        (shape,) = self.result_shapes
        source = np.array(arrays[0], order="C").reshape(-1).view(np.uint8)
        with self._attending() as (group, collective):
            data = run_on_host(collective, group, source)
        return [data.view(shape.element_type.dtype).reshape(shape.dimensions)]

    def run_on_device(
        self,
        executor: StreamExecutor,
        operands: Sequence[ShapedBuffer],
        results: Sequence[ShapedBuffer],
        synchronize: Callable[[], None],
    ) -> bool:
        if self._kind == DEVICE_NUMBER:
            return False
        with self._attending() as (group, collective):
            # A device's own library would wait for ever for a member that has failed or gone elsewhere.
            group.meet()
            if (executor, group.devices) not in _opened:
                opened = executor.collectives(group)
                group.meet()  # Either all keep theirs, or all make another next time.
                _opened[executor, group.devices] = opened
            collectives = _opened[executor, group.devices]
            if not collectives.follows_launches:
                synchronize()
            collectives.run(collective, results[0].memory, operands[0].memory)
        return True
