"""The IR: a module holds computations, and a computation is a graph of instructions.

Instructions are immutable, so a pass builds new ones in place of those it changes. Arrays are dense and
row-major. `ops` makes instructions and documents each opcode's attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transfer.element_type import ElementType
from transfer.shape import Shape
from xla_backend.hlo.attributes import Attributes
from xla_backend.support.errors import InvalidArgumentError

_NO_ATTRIBUTES = Attributes()
_allocate = object.__new__


class Instruction:
    """One op on its operands, which also stands for the value that it computes.

    An op with several results has a tuple shape, read through `get_tuple_element`. Instructions compare by
    identity and never change, except that the importer and `rewrite` give a new one its source line.
    """

    __slots__ = ("attributes", "computations", "has_side_effect", "location", "opcode", "operands", "shape")

    def __init__(
        self,
        opcode: str,
        shape: Shape,
        operands: Iterable[Instruction] = (),
        attributes: Mapping[str, Any] | None = None,
        computations: Sequence[Computation] = (),
        location: str = "",
    ) -> None:
        self.opcode = opcode
        self.shape = shape
        self.operands = tuple(operands)
        if type(attributes) is not Attributes:
            attributes = Attributes(attributes) if attributes else _NO_ATTRIBUTES
        self.attributes = attributes
        self.computations = tuple(computations)
        self.location = location
        """The user's source line as `file:line`, or empty. `locations.scope_of` gives its named scope."""
        self.has_side_effect: bool = attributes.get("has_side_effect", False)
        for computation in self.computations:
            if computation.effects:
                self.has_side_effect = True

    @property
    def element_type(self) -> ElementType:
        return self.shape.element_type

    @property
    def dimensions(self) -> tuple[int, ...]:
        return self.shape.dimensions

    @property
    def rank(self) -> int:
        return len(self.shape.dimensions)

    @property
    def name(self) -> str:
        """Internal. The target of a call, or else the opcode."""
        return self.attributes.get("call_target_name", self.opcode)

    @property
    def result_shapes(self) -> tuple[Shape, ...]:
        """Internal. The shape of each result, whether or not they form a tuple."""
        return self.shape.tuple_shapes if self.shape.is_tuple else (self.shape,)

    @property
    def result_dimensions(self) -> tuple[int, ...]:
        """Internal. The dimensions of the first result."""
        return self.result_shapes[0].dimensions

    def with_operands(
        self, operands: Iterable[Instruction], computations: Sequence[Computation] | None = None
    ) -> Instruction:
        """Internal. The same op, of the same shape, on other operands."""
        if computations is not None and computations is not self.computations:
            return Instruction(
                self.opcode, self.shape, operands, self.attributes, computations, self.location
            )
        # Passes make most of their instructions here, and this is twice as fast as the constructor.
        new = _allocate(Instruction)
        new.opcode = self.opcode
        new.shape = self.shape
        new.operands = tuple(operands)
        new.attributes = self.attributes
        new.computations = self.computations
        new.location = self.location
        new.has_side_effect = self.has_side_effect
        return new

    def changed(
        self,
        shape: Shape | None = None,
        operands: Iterable[Instruction] | None = None,
        computations: Sequence[Computation] | None = None,
        location: str | None = None,
        **attributes: Any,
    ) -> Instruction:
        """Internal. An unchecked copy, in which whatever is not given stays, each attribute included."""
        return Instruction(
            self.opcode,
            shape or self.shape,
            self.operands if operands is None else operands,
            self.attributes | attributes if attributes else self.attributes,
            self.computations if computations is None else computations,
            self.location if location is None else location,
        )

    def replace(
        self,
        *,
        opcode: str | None = None,
        operands: Iterable[Instruction] | None = None,
        shape: Shape | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> Instruction:
        """For a backend's passes: a new, checked instruction with this one's source line.

        What is not given stays, except that another opcode starts without attributes or computations.
        """
        from xla_backend.hlo.verifier import verify_instruction  # Few compiles need to load it.

        is_same_op = opcode in (None, self.opcode)
        if attributes is None:
            attributes = self.attributes if is_same_op else {}
        new = Instruction(
            opcode or self.opcode,
            shape or self.shape,
            self.operands if operands is None else operands,
            Attributes(attributes),
            self.computations if is_same_op else (),
            self.location,
        )
        verify_instruction(new, InvalidArgumentError)
        return new

    def __repr__(self) -> str:
        """Names the op, its types and its source line, for error messages."""
        operands = ", ".join(repr(operand.shape) for operand in self.operands)
        where = f" at {self.location}" if self.location else ""
        return f"{self.opcode}({operands}) -> {self.shape}{where}"


def map_arrays(shape: Shape, function: Callable[[Shape], Shape]) -> Shape:
    """The function's result for an array's shape, or for each array of a tuple."""
    return Shape.tuple_of(map(function, shape.tuple_shapes)) if shape.is_tuple else function(shape)


def post_order(roots: Iterable[Instruction], known: Container[Instruction] = ()) -> Iterator[Instruction]:
    """Yield what the roots depend on, operands first, without entering `known` instructions."""
    seen: set[Instruction] = set()
    for root in roots:
        if root in seen or root in known:
            continue
        seen.add(root)
        stack = [(root, iter(root.operands))]
        while stack:
            for operand in stack[-1][1]:
                if operand not in seen and operand not in known:
                    seen.add(operand)
                    stack.append((operand, iter(operand.operands)))
                    break
            else:
                yield stack.pop()[0]


def _with_operands_first(roots: Iterable[Instruction]) -> list[Instruction]:
    """What `post_order` yields, but quick for roots that are mostly in order already."""
    order = []
    seen: set[Instruction] = set()
    for root in roots:
        if root in seen:
            continue
        if seen.issuperset(root.operands):
            seen.add(root)
            order.append(root)
        else:
            missing = list(post_order([root], seen))
            seen.update(missing)
            order += missing
    return order


class Computation:
    """A function over arrays: a program's entry, a loop's body, a reducer or a fusion.

    It is closed, and reads nothing but its parameters. `instructions` holds those and then every live
    instruction, operands first, following `order` where that lists them. An instruction with a side effect is
    live if `order` lists it, and `effects` holds these. Dead code never exists.
    """

    __slots__ = ("_opcodes", "effects", "instructions", "parameters", "results")

    def __init__(
        self,
        parameters: Iterable[Instruction],
        results: Iterable[Instruction],
        order: Iterable[Instruction] = (),
    ) -> None:
        self.parameters = tuple(parameters)
        self.results = tuple(results)
        candidates = _with_operands_first([*self.parameters, *order, *self.results])
        self.effects = [instruction for instruction in candidates if instruction.has_side_effect]
        live = {*self.parameters, *self.results, *self.effects}
        for instruction in reversed(candidates):
            if instruction in live:
                live.update(instruction.operands)
        self.instructions = (
            candidates if len(live) == len(candidates) else [x for x in candidates if x in live]
        )
        self._opcodes: frozenset[str] | None = None

    @property
    def opcodes(self) -> frozenset[str]:
        """Internal. The opcodes of its instructions, and of those of nested computations."""
        if self._opcodes is None:
            opcodes = {instruction.opcode for instruction in self.instructions}
            for nested in [nested for x in self.instructions if x.computations for nested in x.computations]:
                opcodes |= nested.opcodes
            self._opcodes = frozenset(opcodes)
        return self._opcodes

    def has_any(self, opcodes: Container[str]) -> bool:
        """Internal. Whether one of these is among its `opcodes`."""
        return any(map(opcodes.__contains__, self.opcodes))

    def users(self) -> dict[Instruction, list[Instruction]]:
        """Each instruction's distinct users, in order. Being a result does not count."""
        users: dict[Instruction, list[Instruction]] = {instruction: [] for instruction in self.instructions}
        for instruction in self.instructions:
            for operand in instruction.operands:
                known = users[operand]
                if not known or known[-1] is not instruction:
                    known.append(instruction)
        return users

    def walk(self, _called: set[Computation] | None = None) -> Iterator[Instruction]:
        """Every instruction, those of nested computations included. A callee comes at its first call only."""
        called = set() if _called is None else _called
        for instruction in self.instructions:
            yield instruction
            for computation in instruction.computations:
                if instruction.opcode == "call":
                    if computation in called:
                        continue
                    called.add(computation)
                yield from computation.walk(called)

    def distinct_computations(self) -> Iterator[Computation]:
        """This one and all that are nested in it, each once however many instructions use it."""
        pending = [self]
        seen = {self}
        while pending:
            computation = pending.pop()
            yield computation
            for instruction in computation.instructions:
                for nested in instruction.computations:
                    if nested not in seen:
                        seen.add(nested)
                        pending.append(nested)


@dataclass(frozen=True, kw_only=True)
class Module:
    """A whole program. Its parameters and results are arrays and tokens, never tuples."""

    name: str
    entry: Computation
    aliases: Mapping[int, int] = field(default_factory=dict)
    """Result number to the number of the donated parameter, of equal byte size, whose memory it takes."""
    donated_parameters: frozenset[int] = frozenset()
    """Every parameter that the caller gives up, whether or not a result takes its memory."""
    parameter_memory_kinds: Mapping[int, str] = field(default_factory=dict)
    result_memory_kinds: Mapping[int, str] = field(default_factory=dict)
    """The memory kinds that the program asks for, by number, where it names one."""
    parameter_layouts: Mapping[int, str] = field(default_factory=dict)
    result_layouts: Mapping[int, str] = field(default_factory=dict)
    """Likewise the layouts that are not plain row-major. `entry_layouts` gives them effect."""
    parameter_shardings: tuple[bytes, ...] = ()
    result_shardings: tuple[bytes, ...] = ()
    """If the arrays are shards, how each whole one is spread over the devices, as XLA's `OpSharding`."""
    inspected_shardings: tuple[tuple[bytes, bytes], ...] = ()
    """The same for each value that the program asks about, after the key of its question."""


@dataclass(frozen=True)
class ArrayAttribute:
    """A flat array among a custom call's attributes, in a hashable form."""

    element_type: ElementType
    data: bytes
