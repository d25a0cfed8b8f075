"""The kernel IR: typed values in SSA form, in nested blocks, with mutable variables for what loops carry.

`Builder` makes these nodes and states what each op means.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from codegen.ir.types import VOID, Type, make_type
from codegen.targets.target import Target

if TYPE_CHECKING:
    from codegen.ir.builder import Builder

T = TypeVar("T")


def _binary(op: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.binary(op, self, other)


def _reflected(op: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.binary(op, other, self)


def _comparison(relation: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.compare(relation, self, other)


class Value:
    """An instruction and its result. Operators build instructions, except `==`: use `eq` and `ne`.

    In any elementwise op, numbers take the other operand's type and scalars widen to its lanes.
    """

    __slots__ = ("attribute", "block", "builder", "op", "operands", "type")

    def __init__(
        self, builder: Builder, block: Block, op: str, type: Type, operands: tuple[Value, ...], attribute: Any
    ) -> None:
        self.builder = builder
        self.block = block
        self.op = op
        self.type = type
        self.operands = operands
        self.attribute = attribute

    def __repr__(self) -> str:
        return f"<{self.op}: {self.type}>"

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known while building; use Builder.if_ or select")

    __add__ = __radd__ = _binary("add")
    __sub__ = _binary("subtract")
    __rsub__ = _reflected("subtract")
    __mul__ = __rmul__ = _binary("multiply")
    __truediv__ = __floordiv__ = _binary("divide")
    __rtruediv__ = _reflected("divide")
    __mod__ = _binary("remainder")
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")
    __lshift__ = _binary("shift_left")
    __rlshift__ = _reflected("shift_left")
    __rshift__ = _binary("shift_right")
    __rrshift__ = _reflected("shift_right")
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")
    eq = _comparison("eq")
    ne = _comparison("ne")

    def __neg__(self) -> Value:
        return self.builder.unary("negate", self) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.builder.unary("abs", self)

    def convert(self, type: Type) -> Value:
        return self.builder.convert(self, type)

    def bitcast(self, type: Type) -> Value:
        return self.builder.bitcast(self, type)


Operand = Value | bool | int | float


class Variable:
    """A mutable value. Emitters turn it into SSA form, so it costs no memory access."""

    __slots__ = ("block", "builder", "type")

    def __init__(self, builder: Builder, block: Block, type: Type) -> None:
        self.builder = builder
        self.block = block
        self.type = type

    @property
    def value(self) -> Value:
        return self.builder.emit("get", self.type, (), self)

    def set(self, value: Operand) -> None:
        block = self.builder.block
        while block is not self.block and block.parent is not None:
            block.assigned[self] = None
            block = block.parent
        self.builder.emit("set", VOID, (self.builder.coerce(value, self.type),), self)


class Block:
    """A list of instructions. Its values are visible in the blocks nested in it, and nowhere else."""

    __slots__ = ("always_runs", "assigned", "depth", "instructions", "is_loop", "parent", "shared")

    def __init__(self, parent: Block | None = None, is_loop: bool = False) -> None:
        self.parent = parent
        self.is_loop = is_loop
        self.always_runs = False
        self.depth: int = parent.depth + 1 if parent else 0
        self.instructions: list[Value] = []
        self.assigned: dict[Variable, None] = {}
        """The outer variables that this block, or one nested in it, sets."""
        self.shared: list[Hashable] = []
        """The builder's keys for the pure values here, which it forgets when the block ends."""

    def walk(self) -> Iterator[Value]:
        """Every instruction here and in the nested blocks, in no particular order."""
        blocks = [self]
        while blocks:
            for value in blocks.pop().instructions:
                if value.op in _NESTING_OPS:
                    blocks += _nested_blocks(value)
                yield value


_NESTING_OPS = frozenset({"forever", "if", "loop"})


def _nested_blocks(value: Value) -> list[Block]:
    if value.op == "if":
        return [arm for arm in value.attribute if arm is not None]
    return [value.attribute[0] if value.op == "loop" else value.attribute]


@dataclass(eq=False)
class Function:
    """A function of a module, or with no body one that the linker supplies."""

    name: str
    parameter_types: tuple[Type, ...]
    result_type: Type = VOID
    exported: bool = False
    body: Block | None = None
    parameters: Sequence[Value] = ()
    locals: list[Value] = field(default_factory=list)
    """The `local` ops: stack arrays that live as long as the call."""
    size: int = 0
    """The number of its instructions."""
    is_cold: bool = False
    """Whether it runs so rarely and briefly that compiling it quickly matters more than its speed."""
    machine_code: bytes = b""
    """Instructions that are the whole function, if its body is empty."""
    group_size: int = 0
    """The work items in each group of a grid kernel; 0 for any other function."""
    shared_bytes: int = 0
    """The size of a grid kernel's shared memory."""
    shared_alignment: int = 1
    """What its address must be a multiple of, if of more than any access needs."""
    resident_groups: int = 1
    """At least so many of a grid kernel's groups should fit into the registers of one processor."""

    def discard_body(self) -> None:
        """Free the instructions of a finished function, which are in cycles and would await a collection."""
        blocks = [self.body] if self.body else []
        for block in blocks:
            for value in block.instructions:
                if value.op in _NESTING_OPS:
                    blocks += _nested_blocks(value)
            if block.instructions:
                block.instructions[0].builder.forget_values()
            block.instructions, block.shared, block.assigned = [], [], {}


@dataclass(eq=False)
class Data:
    """Read-only memory. `content` is any contiguous buffer whose items are as wide as the loads from it."""

    name: str
    content: Any


@dataclass(eq=False)
class KernelModule:
    """The functions and data that are compiled together for one target."""

    target: Target
    functions: list[Function] = field(default_factory=list)
    data: list[Data] = field(default_factory=list)
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """Functions and data that are made once and used from several places, by a key of the maker's choice."""

    @property
    def index_type(self) -> Type:
        """The integer of offsets, which is as wide as an address unless the target says otherwise."""
        return make_type("signed", self.target.index_bits or self.target.pointer_bits)

    def once(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, run on first use only, so that kernels share a subroutine or a table."""
        key = make, arguments
        if key not in self.shared:
            self.shared[key] = make(self, *arguments)
        return self.shared[key]

    def external(self, name: str, parameter_types: Sequence[Type], result_type: Type = VOID) -> Function:
        """Declare a function that the process or the linker supplies."""
        if ("external", name) not in self.shared:
            self.functions.append(Function(name, tuple(parameter_types), result_type))
            self.shared["external", name] = self.functions[-1]
        return self.shared["external", name]

    def add_data(self, content: Any) -> Data:
        self.data.append(Data(f"data{len(self.data)}", content))
        return self.data[-1]
