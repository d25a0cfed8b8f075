"""Builds one function of the kernel IR.

builder = Builder(module, "double", [POINTER, I64], exported=True)
data, count = builder.parameters
with builder.loop(0, count) as i:
    builder.store(builder.load(F32, data, i) * 2, data, i)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from codegen.ir import mxcsr
from codegen.ir.arithmetic import ArithmeticBuilder, known
from codegen.ir.nodes import Block, Data, Function, KernelModule, Operand, Value, Variable
from codegen.ir.types import BOOL, POINTER, U8, VOID, Type


def _distance(start: Value, stop: Value) -> int | None:
    """`stop - start`, if both are constants or `stop` is `start` plus a constant."""
    if start.op == stop.op == "constant":
        return known(stop) - known(start)
    return known(stop.operands[1]) if stop.op == "add" and stop.operands[0] is start else None


class Builder(ArithmeticBuilder):
    """Adds a function to the module, and fills it. Only an exported function keeps its name exactly."""

    def __init__(
        self,
        module: KernelModule,
        name: str,
        parameter_types: Sequence[Type],
        result_type: Type = VOID,
        exported: bool = False,
    ) -> None:
        super().__init__(module)
        self.parameters = [
            Value(self, self.root, "parameter", type, (), number)
            for number, type in enumerate(parameter_types)
        ]
        self.is_flushing = False
        """Whether the code being built runs with subnormals flushed."""
        name = name if exported else f"{name}_{len(module.functions)}"
        self.function = Function(
            name, tuple(parameter_types), result_type, exported, self.root, self.parameters
        )
        module.functions.append(self.function)

    def index(self, operand: Value | int) -> Value:
        """An integer in the type of addresses and loop counters."""
        if isinstance(operand, Value):
            return operand if operand.type is self.index_type else self.convert(operand, self.index_type)
        return self.constant(operand, self.index_type)

    # Control flow

    def variable(self, initial: Operand, type: Type | None = None) -> Variable:
        if type is None:
            type = initial.type if isinstance(initial, Value) else self.index_type
        variable = Variable(self, self.block, type)
        self.emit("declare", VOID, (self.coerce(initial, type),), variable)
        return variable

    @contextmanager
    def _nested(self, is_loop: bool) -> Iterator[Block]:
        outer = self.block
        self.block = block = Block(outer, is_loop)
        yield block
        self.block = outer
        for key in block.shared:
            del self._shared[key]
        block.shared = []

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: int = 1, runs: bool = False
    ) -> Iterator[Value]:
        """Count from `start` while below `stop`. A loop of exactly one known trip is just its body.

        With `runs` the caller promises at least one trip, which saves a test.
        """
        first, limit = self.index(start), self.index(stop)
        span = _distance(first, limit)
        if span is not None and 0 < span <= step:
            yield first
            return
        with self._nested(is_loop=True) as body:
            counter = Value(self, body, "counter", self.index_type, (), None)
            yield counter
        body.always_runs = runs or (span is not None and span > 0)
        self.emit("loop", VOID, (first, limit, self.index(step)), (body, counter))

    @contextmanager
    def forever(self) -> Iterator[None]:
        """Repeat until `break_if` or `return_` leaves."""
        with self._nested(is_loop=True) as body:
            yield
        self.emit("forever", VOID, (), body)

    def break_if(self, condition: Value) -> None:
        """Leave the innermost `forever`, through any counted loops and branches."""
        self.emit("break_if", VOID, (condition,))

    @contextmanager
    def if_(self, condition: Value) -> Iterator[None]:
        with self._nested(is_loop=False) as then:
            yield
        self.emit("if", VOID, (self.coerce(condition, BOOL),), [then, None])

    @contextmanager
    def else_(self) -> Iterator[None]:
        """The other arm of the `if_` that just ended."""
        branch = self.block.instructions[-1]
        if branch.op != "if":
            raise TypeError("else_ must directly follow if_")
        with self._nested(is_loop=False) as branch.attribute[1]:
            yield

    @contextmanager
    def flushing_subnormals(self, is_allowed: bool = True) -> Iterator[None]:
        """If that `is_allowed`, the code built inside may take subnormals for zeros, and on x86-64 does.

        Build only the multiplications and sums of a product inside, or calls of functions that hold nothing
        else: an elementwise op there would lose its subnormals, as only the terms of a pairwise fold may.
        Loads, stores, shuffles and work on integers are safe. The code must not return or break out. The
        pool's threads keep their own mode.

        Arithmetic stays on the side where it was built. Values and variables may cross in both directions,
        and the mode is put back as it was. Entering and leaving take about 10 ns, or less when nested.
        """
        if not is_allowed or self.target.architecture != "x86_64":
            yield
            return
        # LLVM orders arithmetic freely within a basic block, so each switch gets a branch of its own.
        mode = mxcsr.read(self)
        must_switch = (mode & mxcsr.FLUSHING).ne(mxcsr.FLUSHING)
        with self.if_(must_switch):
            mxcsr.write(mode | mxcsr.FLUSHING)
        was_flushing = self.is_flushing
        self.is_flushing = True
        with self._nested(is_loop=False) as body:
            yield
        self.is_flushing = was_flushing
        self.block.instructions += body.instructions
        with self.if_(must_switch):
            mxcsr.write(mode)

    def return_(self, value: Operand | None = None) -> None:
        self.emit("return", VOID, () if value is None else (self.coerce(value, self.function.result_type),))

    def call(self, function: Function, *arguments: Operand) -> Value:
        pairs = zip(arguments, function.parameter_types, strict=True)
        return self.emit("call", function.result_type, tuple(self.coerce(*pair) for pair in pairs), function)

    def call_indirect(self, address: Value, result_type: Type, *arguments: Value) -> Value:
        return self.emit("call_indirect", result_type, (address, *arguments))

    def call_outlined(self, body: Callable[..., Value], *arguments: Value, is_cold: bool = False) -> Value:
        """`body(*arguments)`, built once per module and argument types as a function of its own.

        For long or rarely run code that would bloat each of its callers.
        """
        key = body, tuple(argument.type for argument in arguments)
        if key not in self.module.shared:
            builder = Builder(self.module, body.__name__.strip("_"), key[1])
            result = body(*builder.parameters)
            builder.function.result_type = result.type
            builder.function.is_cold = is_cold
            builder.return_(result)
            self.module.shared[key] = builder.function
        return self.call(self.module.shared[key], *arguments)

    # Memory. Offsets count elements of the accessed scalar type, and need only that type's alignment.

    def address_of(self, symbol: Function | Data) -> Value:
        return self._leaf("address", POINTER, symbol, symbol)

    def local(self, type: Type, count: int) -> Value:
        """An uninitialised stack array of `count` scalars, aligned for vectors if it holds one."""
        value = Value(self, self.root, "local", POINTER, (), (type, count))
        self.function.locals.append(value)
        return value

    def offset(self, pointer: Value, count: Value | int, type: Type = U8) -> Value:
        """The address `count` scalars of `type` past `pointer`."""
        if count.__class__ is int and not count:
            return pointer
        count = self.index(count)
        if count.op == "constant" and not count.attribute:
            return pointer
        if count.op == "add" and count.operands[1].op == "constant":
            # The constant goes last, where it becomes a displacement that nearby accesses share.
            variable_part, count = count.operands
            pointer = self.offset(pointer, variable_part, type)
        return self.pure("offset", POINTER, (pointer, count), type.scalar)

    def fence(self) -> Value:
        """A point in the program, after which a caller knows some memory not to change: see `load`."""
        return Value(self, self.block, "fence", VOID, (), None)

    def load(
        self,
        type: Type,
        pointer: Value,
        offset: Value | int = 0,
        mask: Value | None = None,
        since: Value | None = None,
    ) -> Value:
        """Read consecutive elements. Lanes outside `mask` read no memory and are zero.

        `since` is a fence after which this memory stays as it is, so equal loads are shared and leave loops.
        """
        op = "load"
        operands: tuple[Value, ...] = (self.offset(pointer, offset, type),)
        if mask is not None and not known(mask):
            op = "masked_load"
            operands += (self.splat(mask, type.lanes),)
        return self.emit(op, type, operands) if since is None else self.pure(op, type, (*operands, since))

    def store(self, value: Value, pointer: Value, offset: Value | int = 0) -> None:
        self.emit("store", VOID, (self.offset(pointer, offset, value.type), value))

    def gather(self, type: Type, pointer: Value, offsets: Value, since: Value | None = None) -> Value:
        """Read one element per lane of the signed `offsets`, all of which must be valid."""
        if offsets.type.lanes == 1:
            return self.load(type.scalar, pointer, offsets, since=since)
        type = type.with_lanes(offsets.type.lanes)
        if since is None:
            return self.emit("gather", type, (pointer, offsets))
        return self.pure("gather", type, (pointer, offsets, since))

    def copy(self, destination: Value, source: Value, byte_count: Value | int) -> None:
        """Copy between ranges that do not overlap. It may call the C library, so only the runtime uses it."""
        self.emit("copy", VOID, (destination, source, self.index(byte_count)))

    def prefetch(self, pointer: Value, offset: Value | int, type: Type, level: int = 1) -> None:
        """Hint that the address, which need not be valid, is read soon from this level of the caches."""
        self.emit("prefetch", VOID, (self.offset(pointer, offset, type),), level)

    # Atomics, all sequentially consistent

    def atomic_load(self, type: Type, pointer: Value) -> Value:
        return self.emit("atomic_load", type, (pointer,))

    def atomic_store(self, value: Value, pointer: Value) -> None:
        self.emit("atomic_store", VOID, (pointer, value))

    def atomic_update(self, op: str, pointer: Value, value: Value) -> Value:
        """Apply add, and, or, or exchange; returns the old value."""
        return self.emit("atomic_update", value.type, (pointer, value), op)

    def compare_exchange(self, pointer: Value, expected: Value, desired: Value) -> Value:
        """Store `desired` if the memory holds `expected`; returns whether it did."""
        return self.emit("compare_exchange", BOOL, (pointer, expected, desired))

    def pause(self) -> None:
        """Hint that this thread is spinning."""
        self.emit("pause", VOID)
