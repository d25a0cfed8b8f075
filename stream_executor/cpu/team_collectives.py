"""The collectives of a team, whose members read one another's arrays where they lie.

A member writes only to its own destination. It signals its group when its source is ready, and again when
it has read all that it needs, and goes on once each of them has done the same.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from codegen.ir import F32, F64, I32, I64, POINTER, U32, U64, VOID, Builder, Function, KernelModule, Value
from codegen.ir.record import Record
from codegen.llvm.jit import LoadedCode, load_module
from codegen.simd.context import CONTEXT
from codegen.targets.host import host_target
from stream_executor.collectives import KINDS, SMALL_SUM_BYTES, Collective
from stream_executor.cpu.team import JOB, MEMBER, TEAM, blame, is_set, member_of, set_flag, wait_until, wake
from stream_executor.host import system
from stream_executor.host.native import fill, once, return_if
from stream_executor.meeting import ABSENT, MISMATCHED, TIMED_OUT

_SITE = Record(
    kind=I64,
    add=POINTER,
    source_bytes=I64,
    purpose=I64,
    places=POINTER,
    messages=POINTER,
    fallback=POINTER,
    fallback_data=POINTER,
)
"""The data of a `TeamSite`. It has a `_PLACE` for each device, and the address of a text for each cause."""
_PLACE = Record(rank=I64, size=I64, members=POINTER, sender=I64)
"""A device's place in its group, and the rank that sends to it in a permutation, or -1."""

_CAUSES = ("another device failed", MISMATCHED, ABSENT, TIMED_OUT)
"""Why a wait may fail. Natively each is its place here plus one, and 0 is success."""
_ADDED_TYPES = {"f4": F32, "f8": F64, "i4": U32, "u4": U32, "i8": U64, "u8": U64}
_SUM_PIECE_BYTES = 8 << 10
"""A partial sum of this size stays in the first cache."""


def _cause(text: str) -> int:
    return _CAUSES.index(text) + 1


def _has_culprit(team: Value) -> Value:
    return team.builder.atomic_load(POINTER, TEAM.address(team, "culprit")).ne(0)


def _signals(sender: Value, receiver: Value) -> Value:
    counters = sender.builder.offset(sender, MEMBER.byte_size)
    return sender.builder.offset(counters, MEMBER.load(receiver, "number"), I64)


def _build_wait(module: KernelModule) -> Function:
    """`wait(member, peer)` returns 0 once the peer has sent as many signals as it has got, or a cause."""
    builder = Builder(module, "wait", [POINTER, POINTER], I64)
    member, peer = builder.parameters
    team = MEMBER.load(member, "team")
    sent = builder.load(I64, _signals(member, peer))

    def has_answered() -> Value:
        return builder.atomic_load(I64, _signals(peer, member)) >= sent

    seconds = JOB.load(TEAM.load(team, "job"), "timeout_seconds")
    wait_until(member, lambda: has_answered() | is_set(peer, "has_ended") | _has_culprit(team), seconds)
    has_ended = is_set(peer, "has_ended")
    for condition, cause in ((has_answered(), 0), (_has_culprit(team), 1), (has_ended, _cause(ABSENT))):
        return_if(condition, cause)
    builder.return_(_cause(TIMED_OUT))
    return builder.function


def _peer(member: Value, place: Value, rank: Value | int) -> Value:
    number = member.builder.load(I64, _PLACE.load(place, "members"), rank)
    return member_of(MEMBER.load(member, "team"), number)


def _build_meet(module: KernelModule, wait: Function) -> Function:
    """`meet(member, place)` signals the group and waits for its signals. It returns 0 or a cause."""
    builder = Builder(module, "meet", [POINTER, POINTER], I64)
    member, place = builder.parameters
    with builder.loop(0, _PLACE.load(place, "size")) as rank:
        peer = _peer(member, place, rank)
        builder.atomic_update("add", _signals(member, peer), builder.index(1))
        wake(peer)
    with builder.loop(0, _PLACE.load(place, "size")) as rank:
        cause = builder.call(wait, member, _peer(member, place, rank))
        return_if(cause.ne(0), cause)
    builder.return_(0)
    return builder.function


def _build_give_up(module: KernelModule) -> Function:
    """`give_up(site, member, context, cause)` fails, once no member reads the arrays that are then freed."""
    builder = Builder(module, "give_up", [POINTER, POINTER, POINTER, I64], I32)
    site, member, context, cause = builder.parameters
    team = MEMBER.load(member, "team")
    message = builder.load(POINTER, _SITE.load(site, "messages"), cause - 1)
    CONTEXT.store(context, "error", system.call(builder, "strdup", message))
    blame(member)
    set_flag(member, "is_reading", 0)
    with builder.loop(0, TEAM.load(team, "size")) as number, builder.forever():
        builder.break_if(~is_set(member_of(team, number), "is_reading"))
        system.call(builder, "sched_yield")
    builder.return_(1)
    return builder.function


def _build_add(module: KernelModule, name: str) -> None:
    """`add_NAME(result, left, right, byte_count)` adds two arrays of one of the `_ADDED_TYPES`."""
    type = _ADDED_TYPES[name]
    builder = Builder(module, f"add_{name}", [POINTER, POINTER, POINTER, I64], exported=True)
    result, left, right, byte_count = builder.parameters
    count = byte_count // type.element_bytes
    lanes = module.target.lanes(type.element_bytes)
    whole = count - count % lanes
    for start, stop, step in ((0, whole, lanes), (whole, count, 1)):
        with builder.loop(start, stop, step) as index:
            terms = [builder.load(type.with_lanes(step), x, index) for x in (left, right)]
            builder.store(terms[0] + terms[1], result, index)


class _Call:
    """Builds the entry, which has the signature of a custom call, with a method for each kind."""

    def __init__(self, module: KernelModule) -> None:
        self._meet = _build_meet(module, _build_wait(module))
        self._give_up = _build_give_up(module)
        self.builder = builder = Builder(module, "collective", [POINTER] * 4, I32, exported=True)
        self.site, operands, results, self.context = builder.parameters
        self.member = CONTEXT.load(self.context, "member")
        with builder.if_(self.member.eq(0)):
            function, data = (_SITE.load(self.site, name) for name in ("fallback", "fallback_data"))
            builder.return_(builder.call_indirect(function, I32, data, operands, results, self.context))
        number = MEMBER.load(self.member, "number")
        kind = _SITE.load(self.site, "kind")
        self.destination = builder.load(POINTER, results)
        with builder.if_(kind < 0):
            builder.store(number.convert(U32), self.destination)
            builder.return_(0)
        self.place = builder.offset(_SITE.load(self.site, "places"), number * _PLACE.byte_size)
        self.rank, self.size = (_PLACE.load(self.place, name) for name in ("rank", "size"))
        self.byte_count = _SITE.load(self.site, "source_bytes")
        self._arrive(builder.load(POINTER, operands))
        for code, name in enumerate(KINDS):
            with builder.if_(kind.eq(code)):
                getattr(self, name)()
        set_flag(self.member, "is_reading", 0)
        self.meet()
        builder.return_(0)

    def _fail_if(self, condition: Value, cause: Value | int) -> None:
        with self.builder.if_(condition):
            status = self.builder.call(self._give_up, self.site, self.member, self.context, cause)
            self.builder.return_(status)

    def meet(self) -> None:
        cause = self.builder.call(self._meet, self.member, self.place)
        self._fail_if(cause.ne(0), cause)

    def _arrive(self, source: Value) -> None:
        builder = self.builder
        purpose = _SITE.load(self.site, "purpose")
        fill(MEMBER, self.member, purpose=purpose, source=source, destination=self.destination)
        self.meet()
        set_flag(self.member, "is_reading", 1)
        self._fail_if(_has_culprit(MEMBER.load(self.member, "team")), 1)
        with builder.loop(0, self.size) as rank:
            self._fail_if(self.field(rank, "purpose").ne(purpose), _cause(MISMATCHED))

    def field(self, rank: Value | int, name: str) -> Value:
        return MEMBER.load(_peer(self.member, self.place, rank), name)

    def _sum(self, result: Value, start: Value, byte_count: Value) -> None:
        """Sum a range of the sources, in the order of the members."""
        builder = self.builder
        add = _SITE.load(self.site, "add")
        with builder.loop(0, byte_count, _SUM_PIECE_BYTES) as offset:
            piece = builder.offset(result, offset)
            size = builder.minimum(byte_count - offset, _SUM_PIECE_BYTES)
            partial = builder.variable(builder.offset(self.field(0, "source"), start + offset))
            with builder.if_(self.size.eq(1)):
                builder.copy(piece, partial.value, size)
            with builder.loop(1, self.size) as rank:
                term = builder.offset(self.field(rank, "source"), start + offset)
                builder.call_indirect(add, VOID, piece, partial.value, term, size)
                partial.set(piece)

    def _gather(self, start: Value | int, byte_count: Value) -> None:
        builder = self.builder
        with builder.loop(0, self.size) as rank:
            source = builder.offset(self.field(rank, "source"), start)
            builder.copy(builder.offset(self.destination, rank * byte_count), source, byte_count)

    def all_gather(self) -> None:
        self._gather(0, self.byte_count)

    def all_to_all(self) -> None:
        block = self.byte_count // self.size
        self._gather(self.rank * block, block)

    def reduce_scatter(self) -> None:
        block = self.byte_count // self.size
        self._sum(self.destination, self.rank * block, block)

    def _share(self, rank: Value) -> tuple[Value, Value]:
        """The start and size of what one member sums, in whole cache lines."""
        most = (self.byte_count // self.size // 64 + 1) * 64
        start, stop = (self.builder.minimum(x * most, self.byte_count) for x in (rank, rank + 1))
        return start, stop - start

    def all_reduce(self) -> None:
        builder = self.builder
        with builder.if_((self.byte_count <= SMALL_SUM_BYTES) | (self.size <= 2)):
            self._sum(self.destination, builder.index(0), self.byte_count)
        with builder.else_():
            start, size = self._share(self.rank)
            self._sum(builder.offset(self.destination, start), start, size)
            self.meet()
            with builder.loop(0, self.size) as rank, builder.if_(rank.ne(self.rank)):
                start, size = self._share(rank)
                source = builder.offset(self.field(rank, "destination"), start)
                builder.copy(builder.offset(self.destination, start), source, size)

    def permute(self) -> None:
        builder = self.builder
        sender = _PLACE.load(self.place, "sender")
        with builder.if_(sender < 0):
            system.call(builder, "memset", self.destination, 0, self.byte_count)
        with builder.else_():
            builder.copy(self.destination, self.field(sender, "source"), self.byte_count)


@once
def _library() -> LoadedCode:
    module = KernelModule(host_target())
    for name in _ADDED_TYPES:
        _build_add(module, name)
    _Call(module)
    return load_module(module)


class TeamSite:
    """One collective of a program, as a custom call: a `function` and its `data`.

    Outside a team it calls the `fallback`, which is another such pair. Without `parts` it gives the
    member's number. Otherwise they have each device's group, and what that does.
    """

    def __init__(
        self,
        parts: Sequence[tuple[Sequence[int], Collective]],
        source_bytes: int,
        purpose: int,
        explain: Callable[[str], str],
        fallback: tuple[int, int],
    ) -> None:
        self._groups = {tuple(group): np.array(group, np.int64) for group, _ in parts}
        self._places = np.array([self._place(x, *part) for x, part in enumerate(parts)], np.int64)
        texts = [explain(cause).encode(errors="replace") for cause in _CAUSES]
        self._messages = (ctypes.c_char_p * len(texts))(*texts)
        dtype = parts[0][1].dtype if parts else None
        self._record = _SITE.structure(
            KINDS.index(parts[0][1].kind) if parts else -1,
            None if dtype is None else _library().address(f"add_{dtype.kind}{dtype.itemsize}"),
            source_bytes,
            purpose,
            self._places.ctypes.data,
            ctypes.addressof(self._messages),
            *fallback,
        )
        self.function = _library().address("collective")
        self.data = ctypes.addressof(self._record)

    def _place(self, device: int, group: Sequence[int], collective: Collective) -> list[int]:
        rank = group.index(device)
        sender = collective.senders[rank] if collective.senders else None
        return [rank, len(group), self._groups[tuple(group)].ctypes.data, -1 if sender is None else sender]
