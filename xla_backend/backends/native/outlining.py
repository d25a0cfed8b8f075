"""Cuts a CPU program into functions of a bounded size, since LLVM's time grows faster than a function does.

The cuts are made from the inside out, so a loop that is small enough stays whole, and keeps its registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from xla_backend.backends.native.nodes import (
    Addresses,
    Call,
    Kernel,
    Loop,
    Node,
    Part,
    Table,
    blocks_of,
    nested,
)
from xla_backend.buffers.assignment import MOST_LOCAL_BYTES
from xla_backend.buffers.plan import Slot

# About the instructions that it takes to run a node, and to pass one pointer.
_NODE_SIZE = 8
_POINTER_SIZE = 2


class _Outliner:
    """Keeps the size of each node, by which it fills functions."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes: dict[Node, int] = {}

    def _size(self, nodes: list[Node]) -> int:
        return sum(self._sizes[node] for node in nodes)

    def _measure(self, node: Node) -> int:
        """The node's size, after its largest blocks have been outlined until the rest fit in a function."""
        if isinstance(node, Kernel) and node.is_inlined:
            return node.inlined_size or 0
        if isinstance(node, Kernel | Call | Addresses):
            return _NODE_SIZE + _POINTER_SIZE * len(_slots_named(node))
        if isinstance(node, Table):
            return 2 * _NODE_SIZE + _POINTER_SIZE * node.symbol_count
        blocks = blocks_of(node)
        for block in blocks:
            self.fit(block)
        for block in sorted(blocks, key=self._size, reverse=True):
            if sum(map(self._size, blocks)) > self._limit and block:
                block[:] = [self._part(block[:])]
        return _NODE_SIZE + sum(map(self._size, blocks))

    def _part(self, nodes: list[Node]) -> Part:
        part = Part(nodes)
        self._sizes[part] = _NODE_SIZE
        return part

    def fit(self, nodes: list[Node]) -> None:
        """Replace nodes that are too many for one function by parts of about equal size, and so on."""
        for node in nodes:
            self._sizes[node] = self._measure(node)
        while len(nodes) > 1 and (size := self._size(nodes)) > max(self._limit, 2 * _NODE_SIZE):
            share = max(size / -(-size // self._limit), 2 * _NODE_SIZE)
            runs: list[list[Node]] = []
            filled = share
            for node in nodes:
                if filled >= share:
                    runs.append([])
                    filled = 0
                runs[-1].append(node)
                filled += self._sizes[node]
            nodes[:] = map(self._part, runs)


def _slots_named(node: Node) -> Sequence[Slot]:
    """Those whose addresses the node's own code needs, or that must last as long as it runs."""
    if isinstance(node, Kernel | Addresses):
        return node.slots
    if isinstance(node, Call):
        return [node.closure] if node.closure else node.step.slots
    if isinstance(node, Table | Part):
        return []
    return [node.step.predicate, *node.step.results] if isinstance(node, Loop) else [node.step.index]


def _place_locals(nodes: list[Node]) -> None:
    """Leave on the stack only the slots that one function alone uses. The others become temporaries."""
    everything = list(nested(nodes))
    tabled = [kernel for node in everything if isinstance(node, Table) for kernel in node.kernels]
    passed = [node for node in everything if isinstance(node, Addresses)]
    evicted = {slot for x in tabled + passed for slot in x.slots if slot.kind == "local"}
    seen: set[Slot] = set()
    for function in (nodes, *(node.nodes for node in everything if isinstance(node, Part))):
        named = (slot for node in nested(function, enters_parts=False) for slot in _slots_named(node))
        room = MOST_LOCAL_BYTES
        for slot in dict.fromkeys(slot for slot in named if slot.kind == "local"):
            if slot in seen or slot.shape.byte_size > room:
                evicted.add(slot)
            elif slot not in evicted:
                room -= slot.shape.byte_size
            seen.add(slot)
    for loop in (node for node in everything if isinstance(node, Loop) and node.is_quick):
        carries = [slot for slot in loop.step.results if slot in evicted]
        is_whole = carries and not any(
            isinstance(x, Part | Table) for x in nested([loop], enters_parts=False)
        )
        if is_whole and sum(slot.shape.byte_size for slot in carries) <= MOST_LOCAL_BYTES:
            loop.cached = carries
    for slot in evicted:
        slot.kind = "temporary"


def outline(nodes: list[Node], function_size: int) -> None:
    """Change the nodes so that no function has many more instructions than that."""
    _Outliner(function_size).fit(nodes)
    _place_locals(nodes)
