"""A CPU program as it is emitted: the steps of its buffer plan, arranged in tables and bounded functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from codegen.ir import Function
from codegen.simd.schedule import KernelCode
from xla_backend.buffers.plan import Case, Compute, Copy, Slot, While


@dataclass(eq=False)
class Kernel:
    """A step that runs a kernel of ours, by a call unless it `is_inlined`."""

    step: Compute | Copy
    code: KernelCode
    slots: Sequence[Slot]
    work: float
    """About the vector instructions that it takes."""
    runs_once: bool
    takes_context: bool = False
    """Whether the context follows its slots. It may then end early, once the program is cancelled."""
    inlined_size: int | None = None
    """If it is worth inlining, about the instructions that this adds."""
    is_inlined: bool = False
    functions: Sequence[Function] = ()
    """The task of each sweep, once it is known to be called."""


Round = Sequence[Sequence[Kernel]]
"""Strands that may run at the same time. The kernels of each strand run in order.

Where there are several strands, each is one kernel of one sweep, or else has only sweeps of one task.
"""


@dataclass(eq=False)
class Table:
    """Kernels that are listed as data, and so cost next to no code."""

    rounds: list[Round]
    symbol_count: int = 0
    """How many functions and slots its caller has to find for it."""

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for strands in self.rounds for strand in strands for kernel in strand]


@dataclass(eq=False)
class Call:
    """A step that calls a custom target, or a computation that is a program of its own."""

    step: Compute
    closure: Slot | None = None
    """If it has very many slots, where the `Addresses` before it have left theirs."""


@dataclass(eq=False)
class Addresses:
    """Writes the addresses of some slots into a call's closure, from one position on."""

    closure: Slot
    first: int
    slots: Sequence[Slot]


@dataclass(eq=False)
class Loop:
    """A loop. After an odd number of trips its swapped carries lie in their spares, until `homecoming`."""

    step: While
    condition: list[Node]
    body: list[Node]
    homecoming: list[Node]
    is_quick: bool = False
    """Whether its trips are so quick that a call's time counts."""
    cached: Sequence[Slot] = ()
    """Small carries that lie in memory outside the loop, and move into registers while it runs."""


@dataclass(eq=False)
class Branch:
    """One choice of a binary search among a case's branches. A negative index counts as huge."""

    step: Case
    bound: int
    below: list[Node]
    """What runs if the index is below the bound."""
    others: list[Node]
    is_first: bool
    """Whether the search begins here."""


@dataclass(eq=False)
class Part:
    """Nodes that are a function of their own."""

    nodes: list[Node]


Node = Kernel | Table | Call | Addresses | Loop | Branch | Part


def blocks_of(node: Node) -> Sequence[list[Node]]:
    """The lists of nodes that lie directly in a node."""
    if isinstance(node, Loop):
        return node.condition, node.body, node.homecoming
    if isinstance(node, Branch):
        return node.below, node.others
    return (node.nodes,) if isinstance(node, Part) else ()


def nested(nodes: Sequence[Node], enters_parts: bool = True) -> Iterator[Node]:
    """The nodes and those within them, in order."""
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        yield node
        if enters_parts or not isinstance(node, Part):
            for block in reversed(blocks_of(node)):
                pending += reversed(block)


def moments(nodes: Sequence[Node]) -> Iterator[Sequence[Slot]]:
    """The slots that are in use at each time."""
    for node in nodes:
        if isinstance(node, Kernel):
            yield node.slots
        elif isinstance(node, Call):
            yield [*node.step.slots, node.closure] if node.closure else node.step.slots
        elif isinstance(node, Addresses):
            yield [node.closure]
        elif isinstance(node, Table):
            for strands in node.rounds:
                yield [slot for strand in strands for kernel in strand for slot in kernel.slots]
        elif isinstance(node, Loop):
            yield node.step.held_slots
            yield from moments(node.condition)
            yield [node.step.predicate]
            yield from moments(node.body)
            yield node.step.held_slots
        else:
            held = node.step.slots if isinstance(node, Branch) and node.is_first else ()
            yield held
            for block in blocks_of(node):
                yield from moments(block)
            yield held
