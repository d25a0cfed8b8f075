"""Graphs that give one element of an array from its index. They are blind to loops and vector widths."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from codegen.ir import BOOL, I32, U8, Builder, Type, Value
from codegen.tensor.index import Axis, Index, Place


@dataclass(eq=False)
class Buffer:
    """Memory that a kernel reads or writes, as `size` elements of one type."""

    type: Type
    size: int
    is_stable: bool = True
    """Whether each element keeps its value for as long as the kernel may read it."""

    def holds(self, offset: Index) -> bool:
        """Whether the offset is inside the buffer, whatever the values of its axes."""
        return offset.low >= 0 and offset.high < self.size


class Expression:
    """A node of the graph, which gives one scalar from its operands' values and from its indices."""

    __slots__ = ("cost", "indices", "operands", "type")

    def __init__(
        self, type: Type, operands: Sequence[Expression] = (), indices: Sequence[Index] = (), cost: int = 1
    ) -> None:
        self.type = type
        self.operands = operands
        self.indices = indices
        self.cost = cost
        """About how many instructions the node takes."""


class Placeholder(Expression):
    """A value that the schedule supplies, either as it evaluates or once, through `define`."""

    __slots__ = ()

    def define(self, expression: Expression) -> None:
        self.operands = (expression,)


class Apply(Expression):
    """`function(builder, values)` of the operands' values, which are any mix of scalars and vectors."""

    __slots__ = ("function",)

    def __init__(
        self,
        type: Type,
        function: Callable[[Builder, Sequence[Value]], Value],
        operands: Sequence[Expression] = (),
        cost: int = 1,
    ) -> None:
        super().__init__(type, operands, (), cost)
        self.function = function


class Elementwise(Apply):
    """An op of the program, under its `opcode`. A pairwise fold may have a quicker form of it."""

    __slots__ = ("opcode",)

    def __init__(
        self,
        opcode: str,
        type: Type,
        function: Callable[[Builder, Sequence[Value]], Value],
        operands: Sequence[Expression],
        cost: int,
    ) -> None:
        super().__init__(type, function, operands, cost)
        self.opcode = opcode


class Read(Expression):
    """An element of a buffer. An offset outside the buffer touches no memory and gives any value."""

    __slots__ = ("buffer", "offset")

    def __init__(self, buffer: Buffer, offset: Index) -> None:
        super().__init__(buffer.type, (), (offset,))
        self.buffer = buffer
        self.offset = offset

    def at(self, place: Place) -> Read:
        return Read(self.buffer, self.offset.substitute(place))


class PackedRead(Read):
    """An element of a right operand that was packed beforehand, as [panel, cell, column, term in the cell].

    Terms past the last are zeros, and the last panel has all its columns.
    """

    __slots__ = ("column", "dimensions", "start", "term")

    def __init__(
        self, read: Read, start: Index, term: Index, column: Index, dimensions: Sequence[int]
    ) -> None:
        super().__init__(read.buffer, read.offset)
        self.start = start
        """Where the matrix begins in the buffer."""
        self.term = term
        self.column = column
        self.dimensions = dimensions


def scratch_for(type: Type, size: int) -> Buffer:
    """A buffer that a kernel writes values of a type to and reads them back from, with `read_as`."""
    return Buffer(U8 if type is BOOL else type, size, is_stable=False)


def zero(type: Type) -> Expression:
    return Apply(type, lambda builder, _: builder.constant(0, type), cost=0)


def read_as(type: Type, buffer: Buffer, offset: Index) -> Expression:
    """A read that turns the bytes that hold booleans back into booleans."""
    read = Read(buffer, offset)
    return Apply(BOOL, lambda _, values: values[0].ne(0), [read]) if type is BOOL else read


class Position(Expression):
    """An index as a signed integer, of 32 bits where those hold it."""

    __slots__ = ()

    def __init__(self, index: Index) -> None:
        super().__init__(I32, (), (index,))


class Choose(Expression):
    """`inside` where no condition is negative, else `outside`. Schedules cut loops to decide it early."""

    __slots__ = ()

    def __init__(self, conditions: Sequence[Index], inside: Expression, outside: Expression) -> None:
        super().__init__(inside.type, (inside, outside), conditions)


Step = tuple[Expression, Sequence[Index], Sequence[Expression]]
"""A node, with the indices and operands that remain of it at some place."""


def specialize(
    roots: Iterable[Expression], at: Place, given: Mapping[Expression, object] | None = None
) -> list[Step]:
    """The nodes needed for the roots once `at` is substituted, operands first, but for those `given`.

    A choice that is decided keeps no condition and one operand.
    """
    steps: list[Step] = []
    seen = set(given or ())
    stack: list[Expression | Step] = [*reversed(list(roots))]
    while stack:
        node = stack.pop()
        if isinstance(node, tuple):
            steps.append(node)
            continue
        if node in seen:
            continue
        seen.add(node)
        indices = node.indices
        operands = node.operands
        sources: Sequence[Expression] = ()
        if indices:
            indices = [index.substitute(at) for index in indices] if at else indices
            if isinstance(node, Choose):
                if any(condition.high < 0 for condition in indices):
                    indices = []
                    operands = operands[1:]
                elif not (indices := [condition for condition in indices if condition.low < 0]):
                    operands = operands[:1]
            for index in indices:
                if index.has_source:
                    sources = [*sources, *index.sources().values()]
        if sources or not seen.issuperset(operands):
            stack.append((node, indices, operands))
            stack += operands[::-1]
            stack += sources
        else:
            steps.append((node, indices, operands))
    return steps


def substituted(root: Expression, at: Place) -> Expression:
    """A copy of the expression with `at` substituted, so that one kernel can use it at several places."""
    copies: dict[Expression, Expression] = {}
    computed: dict[Axis, Index] = {}
    for node, indices, operands in specialize([root], at):
        for axis, source in (pair for index in indices for pair in index.sources().items()):
            computed.setdefault(axis, Axis(axis.extent, copies[source]).index)
        indices = [index.substitute(computed) for index in indices]
        operands = [copies[operand] for operand in operands]
        if isinstance(node, Apply):
            copies[node] = Apply(node.type, node.function, operands, node.cost)
        elif isinstance(node, Read):
            copies[node] = Read(node.buffer, indices[0])
        elif isinstance(node, Position):
            copies[node] = Position(indices[0])
        else:
            copies[node] = Choose(indices, *operands) if indices else operands[0]
    return copies[root]
