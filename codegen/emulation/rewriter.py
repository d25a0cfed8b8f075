"""Copies a module of grid kernels, with each 64-bit integer as two words, the low one first in memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from codegen.emulation import pairs
from codegen.emulation.pairs import Pair
from codegen.ir import U32, Builder, Function, KernelModule, Type, Value, Variable
from codegen.ir.nodes import Block


def _is_wide(type: Type) -> bool:
    return type.is_integer and type.bits == 64


class _FunctionRewriter:
    """Copies one function. A wide scalar becomes a `Pair`, and a vector of them a list of pairs."""

    def __init__(self, function: Function, module: KernelModule) -> None:
        if any(map(_is_wide, (*function.parameter_types, function.result_type))):
            raise TypeError(f"{function.name} passes a 64-bit integer, which cannot be emulated")
        self.builder = builder = Builder(module, "", function.parameter_types)
        builder.function = module.functions[-1] = dataclasses.replace(
            function, body=builder.root, parameters=builder.parameters, locals=[], size=0
        )
        self.values: dict[Value, Any] = dict(zip(function.parameters, builder.parameters, strict=True))
        self.values |= {local: builder.local(*local.attribute) for local in function.locals}
        self.variables: dict[Variable, Sequence[Variable]] = {}
        self.functions: dict[Function, Function] = {}

    def value(self, old: Value) -> Any:
        if old in self.values:
            return self.values[old]
        if old.op == "address":
            return self.builder.address_of(old.attribute)
        if not _is_wide(old.type):
            return self.builder.constant(old.attribute, old.type)
        pair = pairs.constant(self.builder, old.attribute)
        return pair if old.type.lanes == 1 else [pair] * old.type.lanes

    def block(self, block: Block) -> None:
        for old in block.instructions:
            operands = [self.value(operand) for operand in old.operands if operand.op != "fence"]
            if copy := getattr(self, f"copy_{old.op}", None):
                self.values[old] = copy(old, *operands)
            elif any(_is_wide(x.type) for x in (old, *old.operands)):
                self.values[old] = self._wide(old, *operands)
            else:
                attribute = self.functions[old.attribute] if old.op == "call" else old.attribute
                self.values[old] = self.builder.emit(old.op, old.type, tuple(operands), attribute)

    # Control flow and variables. The method `copy_OP` copies the op `OP`.

    def copy_loop(self, old: Value, start: Value, stop: Value, step: Value) -> None:
        body, counter = old.attribute
        with self.builder.loop(start, stop, step.attribute) as self.values[counter]:
            self.block(body)

    def copy_forever(self, old: Value) -> None:
        with self.builder.forever():
            self.block(old.attribute)

    def copy_if(self, old: Value, condition: Value) -> None:
        with self.builder.if_(condition):
            self.block(old.attribute[0])
        if old.attribute[1] is not None:
            with self.builder.else_():
                self.block(old.attribute[1])

    def copy_declare(self, old: Value, initial: Value | Pair) -> None:
        self.variables[old.attribute] = list(map(self.builder.variable, _words(initial)))

    def copy_set(self, old: Value, new: Value | Pair) -> None:
        for variable, word in zip(self.variables[old.attribute], _words(new), strict=True):
            variable.set(word)

    def copy_get(self, old: Value) -> Value | Pair:
        words = [variable.value for variable in self.variables[old.attribute]]
        return Pair(*words) if _is_wide(old.type) else words[0]

    # Ops on wide integers

    def _wide(self, old: Value, *operands: Any) -> Any:
        op = old.op
        builder = self.builder
        if op in pairs.OPS:
            return pairs.OPS[op](*operands, old.type.kind == "signed")
        if op == "compare":
            left, right = operands
            return pairs.compare(old.attribute, left, right, old.operands[0].type.kind == "signed")
        if op == "convert":
            return _convert(operands[0], old.operands[0].type, old.type)
        if op == "load":
            words = builder.load(U32.with_lanes(2 * old.type.lanes), operands[0])
            halves = [builder.extract(words, lane) for lane in range(words.type.lanes)]
            loaded = list(map(Pair, halves[::2], halves[1::2]))
            return loaded if old.type.lanes > 1 else loaded[0]
        if op == "store":
            stored = operands[1] if isinstance(operands[1], list) else [operands[1]]
            return builder.store(builder.pack([word for pair in stored for word in pair]), operands[0])
        return _LANE_OPS[op](old, *operands)


_LANE_OPS: dict[str, Any] = {
    "extract": lambda _, vector, lane: vector[lane.attribute],
    "insert": lambda _, vector, lane, pair: [*vector[: lane.attribute], pair, *vector[lane.attribute + 1 :]],
    "splat": lambda old, pair: [pair] * old.type.lanes,
}


def _words(value: Value | Pair) -> Sequence[Value]:
    return value if isinstance(value, Pair) else [value]


def _convert(value: Any, source: Type, result: Type) -> Value | Pair:
    if not _is_wide(source):
        return pairs.from_float(value) if source.is_float else pairs.extend(value)
    if _is_wide(result):
        return value
    return pairs.to_float(value, source.kind == "signed") if result.is_float else value.low.convert(result)


def emulate_64_bit_integers(module: KernelModule) -> KernelModule:
    """A copy without 64-bit integers. The module's index type must have 32 bits, and it must have no f64."""
    result = KernelModule(module.target, data=module.data)
    rewriters = {function: _FunctionRewriter(function, result) for function in module.functions}
    functions = {function: rewriter.builder.function for function, rewriter in rewriters.items()}
    for function, rewriter in rewriters.items():
        assert function.body is not None
        rewriter.functions = functions
        rewriter.block(function.body)
    return result
