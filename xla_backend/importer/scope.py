"""The walk over MLIR's functions and blocks, and the view of one op that a rule gets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from jaxlib.mlir import ir

from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.importer.bindings import functions_of, items, only_block, read_enum, read_integers
from xla_backend.importer.chlo import NeedsChloExpansion
from xla_backend.importer.types import LocationCache, read_shape
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

Value: TypeAlias = "Instruction | tuple[Value, ...]"
"""What an MLIR value stands for. MLIR's tuples exist only as Python's."""
Rule = Callable[["Op"], "Instruction | Sequence[Value]"]
"""Returns the op's results, or one instruction, which has a tuple shape if it stands for several."""

_TERMINATORS = frozenset({"func.return", "stablehlo.return", "sdy.return"})


def flatten(values: Iterable[Value]) -> list[Instruction]:
    return [leaf for x in values for leaf in (flatten(x) if isinstance(x, tuple) else (x,))]


def flatten_shapes(shapes: Iterable[Shape]) -> list[Shape]:
    return [leaf for x in shapes for leaf in (flatten_shapes(x.tuple_shapes) if x.is_tuple else (x,))]


def unflatten(leaves: Iterable[Instruction], shapes: Iterable[Shape]) -> list[Value]:
    """Group arrays into the nested tuples that the shapes have."""
    leaves = iter(leaves)
    return [tuple(unflatten(leaves, x.tuple_shapes)) if x.is_tuple else next(leaves) for x in shapes]


def checked(rule: Rule) -> Rule:
    """Wrap the rule of an op whose constraints MLIR does not check in full, to verify what it builds."""

    def apply(op: Op) -> Instruction | Sequence[Value]:
        from xla_backend.hlo.verifier import verify_instruction  # Few modules need it.

        values = rule(op)
        roots = [values] if isinstance(values, Instruction) else flatten(values)
        for instruction in post_order(roots, set(flatten(op.operands))):
            verify_instruction(instruction, InvalidArgumentError)
        return values

    return apply


def known_value(instruction: Instruction) -> np.ndarray | None:
    """The instruction's value, if it follows from constants alone."""
    if instruction.opcode == "constant":
        return instruction.attributes.value
    if any(x.opcode in ("parameter", "custom_call") or x.has_side_effect for x in post_order([instruction])):
        return None
    from xla_backend.hlo.evaluator import evaluate_constant  # Few modules need it.

    return evaluate_constant(instruction)


class Importer:
    """Imports the functions of one MLIR module, and holds what they share."""

    def __init__(self, module: ir.Module, rules: Mapping[str, Rule], devices: tuple[int, int]) -> None:
        self.module = module
        self.rules = rules
        self.devices = devices
        """The replicas and partitions that will run the program."""
        self.device_count = devices[0] * devices[1]
        self.shape_of = functools.cache(read_shape)
        self.locations = LocationCache()
        self.decoded: dict[tuple[Callable[[Any], Any], ir.Attribute], Any] = {}
        self.functions = functions_of(module)
        self.declared_device_count = 1
        """How many devices the module says that it is for."""
        for name in ("mhlo.num_replicas", "mhlo.num_partitions"):
            if name in module.operation.attributes:
                self.declared_device_count *= getattr(module.operation.attributes[name], "value", 1)
        self.located_error: Exception = InvalidArgumentError()
        """The last error that was given its op's name, which the ops around that one leave alone."""
        self.depth = 0
        """How many functions are being imported, each inside the one before."""
        self._computations: dict[str, Computation | None] = {}

    def function(self, name: str) -> Computation:
        """A function as a computation on flattened arguments. Each is imported once."""
        if name not in self._computations:
            if name not in self.functions:
                raise InvalidArgumentError(f"the module has no function @{name}")
            self._computations[name] = None
            block = only_block(self.functions[name].regions[0])
            scope = ValueScope(self)
            self.depth += 1
            results = scope.run(block, scope.declare(block))
            self.depth -= 1
            self._computations[name] = Computation(scope.parameters, flatten(results), scope.order)
        computation = self._computations[name]
        if computation is None:
            raise UnsupportedError(f"the function @{name} is recursive")
        return computation


def _located(error: Exception, where: str) -> Exception:
    if isinstance(error, InvalidArgumentError | UnsupportedError):
        return type(error)(f"{where}: {error}")
    return InvalidArgumentError(f"{where}: its operands or attributes are not valid ({error!r})")


class ValueScope:
    """A computation under construction, with the instruction that each of MLIR's values has become."""

    def __init__(self, importer: Importer, parent: ValueScope | None = None) -> None:
        self.importer = importer
        self.parent = parent
        self.parameters: list[Instruction] = []
        self.captures: dict[Instruction, Instruction] = {}
        """Each instruction of the parent that is read here, and the parameter that stands for it."""
        self.order: list[Instruction] = []
        """The instructions in the program's order, which those with side effects must keep."""
        self._values: dict[ir.Value, Value] = {}

    def parameter(self, shape: Shape) -> Instruction:
        self.parameters.append(ops.parameter(shape))
        return self.parameters[-1]

    def declare(self, block: ir.Block) -> list[Value]:
        """New parameters for a block's arguments."""
        shapes = [self.importer.shape_of(argument.type) for argument in items(block.arguments)]
        return unflatten(map(self.parameter, flatten_shapes(shapes)), shapes)

    def capture(self, outer: Value) -> Value:
        """A value of the parent as seen from here: a copy if it is a constant, else a parameter."""
        if isinstance(outer, tuple):
            return tuple(map(self.capture, outer))
        if outer.opcode == "constant" or (
            outer.opcode == "broadcast_in_dim" and outer.operands[0].opcode == "constant"
        ):
            return outer.with_operands(flatten(map(self.capture, outer.operands)))
        if outer not in self.captures:
            self.captures[outer] = ops.parameter(outer.shape)
        return self.captures[outer]

    def lookup(self, value: ir.Value) -> Value:
        found = self._values.get(value)
        if found is None:
            assert self.parent is not None
            found = self._values[value] = self.capture(self.parent.lookup(value))
        return found

    def run(self, block: ir.Block, arguments: Sequence[Value]) -> list[Value]:
        """Import a block's ops into this scope and return what its terminator returns."""
        self._values.update(zip(items(block.arguments), arguments, strict=True))
        for operation in block.operations:
            name = operation.operation.name
            operands = [self.lookup(value) for value in items(operation.operands)]
            if name in _TERMINATORS:
                return operands
            try:
                self._import(name, operation, operands)
            except (UnsupportedError, AttributeError, LookupError, TypeError, ValueError) as error:
                if error is not self.importer.located_error:
                    self.importer.located_error = _located(error, self._describe(operation))
                raise self.importer.located_error from None
        raise InvalidArgumentError("a block does not end in a return")

    def _describe(self, operation: ir.OpView) -> str:
        operands = ", ".join(str(value.type) for value in operation.operands)
        results = ", ".join(str(value.type) for value in operation.results)
        location = self.importer.locations[operation.location]
        return f"{operation.operation.name}({operands}) -> ({results}){location and ' at '}{location}"

    def _import(self, name: str, operation: ir.OpView, operands: list[Any]) -> None:
        """Apply the op's rule, check its results, and give the new instructions the op's source line."""
        importer = self.importer
        rule = importer.rules.get(name)
        if rule is None:
            if name.startswith("chlo."):
                raise NeedsChloExpansion(self._describe(operation))
            raise UnsupportedError("this op is not supported")
        results = items(operation.results)
        shapes = [importer.shape_of(result.type) for result in results]
        start = len(self.order)
        values = rule(Op(self, operation, operands, shapes))
        if isinstance(values, Instruction):
            values = self.unpack(values) if values.shape.is_tuple else (values,)
        if len(values) != len(results):
            raise InvalidArgumentError(f"it should have {len(values)} results")
        for result, value, shape in zip(results, values, shapes, strict=True):
            self._values[result] = value
            if isinstance(value, Instruction):
                if value.shape != shape:
                    raise InvalidArgumentError(f"its operands give a result of shape {value.shape}")
                self.order.append(value)
        location = importer.locations[operation.location]
        pending = self.order[start:] if location else []
        given = set(operands)
        while pending:
            instruction = pending.pop()
            if not instruction.location and instruction.opcode != "parameter" and instruction not in given:
                instruction.location = location
                pending += instruction.operands

    def unpack(self, instruction: Instruction) -> list[Instruction]:
        """The results of an op with a tuple shape, which is kept for its effects even if none is read."""
        self.order.append(instruction)
        return ops.unpack(instruction)


@dataclass(slots=True, eq=False)
class Op:
    """One MLIR op, with its operands imported and its attributes at hand."""

    scope: ValueScope
    mlir: ir.OpView
    operands: list[Instruction]
    """Python tuples too, for the few ops that take MLIR's tuples."""
    shapes: list[Shape]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def attribute(self, name: str) -> Any:
        """MLIR's attribute, or None."""
        attributes = self.mlir.attributes
        return attributes[name] if name in attributes else None  # noqa: SIM401

    def decode(self, name: str, decoder: Callable[[Any], Any], default: Any = None) -> Any:
        """An attribute through `decoder`, which runs once for each distinct attribute."""
        attribute = self.attribute(name)
        if attribute is None:
            return default
        cache = self.scope.importer.decoded
        key = (decoder, attribute)
        decoded = cache.get(key)
        if decoded is None:
            decoded = cache[key] = decoder(attribute)
        return decoded

    def value(self, name: str, default: Any = None) -> Any:
        """The value of an attribute that is a number, a flag, a string or a symbol's name."""
        attribute = self.attribute(name)
        return default if attribute is None else attribute.value

    def integers(self, name: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        return self.decode(name, read_integers) or default

    def enum(self, name: str, default: str = "") -> str:
        return self.decode(name, read_enum, default)

    def known_integers(self, position: int) -> tuple[int, ...]:
        """The elements of an operand that has to be a compile-time constant."""
        value = known_value(self.operands[position])
        if value is None:
            raise UnsupportedError(f"operand {position} must be known at compile time")
        return tuple(map(int, value.ravel()))

    def block(self, region: int = 0) -> ir.Block:
        return only_block(self.mlir.regions[region])
