"""Replaces every complex array by two real ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.arrays import Array, stack
from xla_backend.hlo.ir import Computation, Instruction, Module, post_order
from xla_backend.hlo.rewrite import append_new
from xla_backend.passes.expanders import complex_math
from xla_backend.support.errors import UnsupportedError

Pieces = list[Instruction]
"""What stands for one value: its real and imaginary parts if it is a complex array, otherwise itself."""

_COMBINING = frozenset({"cumulative", "reduce", "reduce_window", "scatter"})
_VARIADIC = _COMBINING | opcodes.CONTROL_FLOW | {"optimization_barrier", "sort"}


def decompose_complex(module: Module, keep: Callable[[Instruction], bool]) -> Module:
    """The module with complex types only in the entry's signature, at custom calls and at kept ops."""
    return dataclasses.replace(module, entry=_Decomposition(keep, {}).of_entry(module.entry))


def _piece_shapes(shape: Shape) -> list[Shape]:
    if shape.is_tuple:
        return [piece for element in shape.tuple_shapes for piece in _piece_shapes(element)]
    if shape.element_type.is_complex:
        return [Shape(shape.element_type.real_type, shape.dimensions)] * 2
    return [shape]


def _is_complex(shape: Shape) -> bool:
    return shape.element_type.is_complex or any(map(_is_complex, shape.tuple_shapes))


def _grouped(pieces: Iterable[Instruction], shapes: Iterable[Shape]) -> list[Pieces]:
    remaining = iter(pieces)
    return [[next(remaining) for _ in _piece_shapes(shape)] for shape in shapes]


def _split(whole: Instruction, shape: Shape) -> Pieces:
    """The parts of the bytes of `whole`, read as a complex shape."""
    pairs = Array(ops.reinterpret(whole, Shape(shape.element_type.real_type, (*shape.dimensions, 2))))
    return [pairs[..., 0].instruction, pairs[..., 1].instruction]


def _interleaved(pieces: Pieces) -> Instruction:
    """A real array with the bytes of the value."""
    return pieces[0] if len(pieces) == 1 else stack(list(map(Array, pieces)), -1).instruction


def _part_of_combiner(body: Computation, part: int) -> Computation | None:
    """What a decomposed body of one complex input does to one part, if it does not read the other."""
    own, result = body.parameters[part::2], body.results[part]
    reads_other = any(x.opcode == "parameter" and x not in own for x in post_order([result]))
    return None if reads_other else Computation(own, [result])


def _is_zero(value: Instruction) -> bool:
    while value.opcode in ("broadcast_in_dim", "reshape", "transpose"):
        value = value.operands[0]
    return value.opcode == "constant" and not value.attributes.value.any()


def _product(instruction: Instruction, lhs: Pieces, rhs: Pieces, ends: Sequence[Instruction] = ()) -> Pieces:
    """A dot or convolution. An operand that is real, or was converted from real, halves the work."""
    shapes = _piece_shapes(instruction.shape)
    lhs, rhs = (pieces[:1] if _is_zero(pieces[-1]) else pieces for pieces in (lhs, rhs))
    terms = {
        (i, j): Array(instruction.changed(shapes[0], [x, y, *ends]))
        for i, x in enumerate(lhs)
        for j, y in enumerate(rhs)
    }
    if len(terms) == 4:
        parts = [terms[0, 0] - terms[1, 1], terms[0, 1] + terms[1, 0]]
    else:
        parts = [*terms.values(), Array(ops.full(shapes[0], 0))]
    return [part.instruction for part in parts[: len(shapes)]]


def _elementwise(instruction: Instruction, operands: Sequence[Pieces]) -> Pieces:
    shapes = _piece_shapes(instruction.shape)
    if instruction.opcode == "complex":
        return [operands[0][0], operands[1][0]]
    if instruction.opcode in ("convert", "real", "imag"):
        parts = [*operands[0], ops.full(shapes[0], 0)]
        chosen = parts[1:2] if instruction.opcode == "imag" else parts[: len(shapes)]
        return [ops.convert(part, shapes[0].element_type) for part in chosen]
    values = [(Array(real), Array(imag)) for real, imag in operands]
    result: complex_math.Parts | Array
    if instruction.opcode == "compare":
        direction = instruction.attributes.comparison_direction
        result = complex_math.compare(values[0], direction, values[1], instruction.attributes.total_order)
    elif instruction.opcode in complex_math.FUNCTIONS:
        result = complex_math.FUNCTIONS[instruction.opcode](*values)
    else:
        raise UnsupportedError(f"{instruction!r} is not defined for complex numbers")
    return [result.instruction] if isinstance(result, Array) else [part.instruction for part in result]


class _Decomposition:
    """The state of decomposing one computation."""

    def __init__(self, keep: Callable[[Instruction], bool], bodies: dict[Computation, Computation]) -> None:
        self.keep = keep
        self.bodies = bodies
        """The decomposed form of each nested computation, for the whole module."""
        self.pieces: dict[Instruction, Pieces] = {}
        self.elements: dict[Instruction, list[Pieces]] = {}
        """The pieces of each element of a tuple that was decomposed."""
        self.wholes: dict[Instruction, Instruction] = {}
        """Complex arrays that exist undivided as well."""

    def of_entry(self, entry: Computation) -> Computation:
        for parameter in entry.parameters:
            self.pieces[parameter] = self._divided(parameter, parameter)
        order = self._run(entry)
        return Computation(entry.parameters, [self._whole(result) for result in entry.results], order)

    def _of_body(self, body: Computation) -> Computation:
        """A nested computation, in which each complex parameter and result becomes two."""
        if body not in self.bodies:
            inner = _Decomposition(self.keep, self.bodies)
            for parameter in body.parameters:
                inner.pieces[parameter] = [ops.parameter(shape) for shape in _piece_shapes(parameter.shape)]
            order = inner._run(body)
            self.bodies[body] = Computation(inner._flat(body.parameters), inner._flat(body.results), order)
        return self.bodies[body]

    def _run(self, computation: Computation) -> Iterable[Instruction]:
        order: dict[Instruction, None] = {}
        for instruction in computation.instructions[len(computation.parameters) :]:
            self.pieces[instruction] = self._decompose(instruction)
            append_new(order, self.pieces[instruction], instruction.location)
        return order

    def _flat(self, values: Iterable[Instruction]) -> Pieces:
        return [piece for value in values for piece in self.pieces[value]]

    def _divided(self, original: Instruction, whole: Instruction) -> Pieces:
        if not whole.element_type.is_complex:
            return [whole]
        self.wholes[original] = whole
        return _split(whole, whole.shape)

    def _whole(self, value: Instruction) -> Instruction:
        if not value.element_type.is_complex:
            return self.pieces[value][0]
        if value not in self.wholes:
            self.wholes[value] = ops.reinterpret(_interleaved(self.pieces[value]), value.shape)
        return self.wholes[value]

    def _decompose(self, instruction: Instruction) -> Pieces:
        opcode, shape = instruction.opcode, instruction.shape
        operands = [self.pieces[operand] for operand in instruction.operands]
        if opcode == "get_tuple_element" and instruction.operands[0] in self.elements:
            return self.elements[instruction.operands[0]][instruction.attributes.index]
        if opcode in opcodes.OPAQUE_CALLS or opcode == "get_tuple_element" or self.keep(instruction):
            wholes = [self._whole(operand) for operand in instruction.operands]
            bodies = [_Decomposition(self.keep, self.bodies).of_entry(x) for x in instruction.computations]
            return self._divided(instruction, instruction.with_operands(wholes, bodies))
        if opcode in _VARIADIC:
            return self._variadic(instruction)
        if not (_is_complex(shape) or opcode in ("real", "imag") or any(len(x) > 1 for x in operands)):
            return [instruction.with_operands(self._flat(instruction.operands))]
        part_shape = _piece_shapes(shape)[0]
        if opcode in opcodes.MOVEMENT or opcode == "select":
            return [instruction.changed(part_shape, [x[part] for x in operands]) for part in (0, -1)]
        if opcode in ("reinterpret", "bitcast_convert"):
            source = _interleaved(*operands)
            return _split(source, shape) if _is_complex(shape) else [ops.reinterpret(source, shape)]
        if opcode in opcodes.ELEMENTWISE:
            return _elementwise(instruction, operands)
        if opcode in opcodes.PRODUCTS:
            return _product(instruction, *operands)
        if opcode == "constant":
            value = instruction.attributes.value
            return [ops.constant(value.real), ops.constant(value.imag)]
        if opcode == "iota":
            return [instruction.changed(part_shape, ()), ops.full(part_shape, 0)]
        raise UnsupportedError(f"{instruction!r} is not defined for complex numbers")

    def _variadic(self, instruction: Instruction) -> Pieces:
        """The ops that replace one that takes any number of arrays, and so can take both parts."""
        opcode = instruction.opcode
        shapes = _piece_shapes(instruction.shape)
        bodies = [self._of_body(body) for body in instruction.computations]
        if opcode == "sort":
            bodies = [_paired_comparator(bodies[0], instruction.shape.tuple_shapes)]
        if opcode in _COMBINING and len(shapes) == 2 and len(instruction.shape.tuple_shapes) == 1:
            # Two plain sums or overwrites are faster than one variadic op.
            real, imag = (_part_of_combiner(bodies[0], part) for part in (0, 1))
            if real and imag:
                operands = [self.pieces[operand] for operand in instruction.operands]
                shape = Shape.tuple_of(shapes[:1])
                halves = [
                    instruction.changed(shape, [x[part] for x in operands], [body])
                    for part, body in ((0, real), (-1, imag))
                ]
                self.elements[instruction] = [[ops.get_tuple_element(half, 0) for half in halves]]
                return halves
        new = instruction.changed(Shape.tuple_of(shapes), self._flat(instruction.operands), bodies)
        self.elements[instruction] = _grouped(ops.unpack(new), instruction.shape.tuple_shapes)
        return [new]


def _paired_comparator(comparator: Computation, inputs: Sequence[Shape]) -> Computation:
    """The comparator with the two sides of each part as neighbours, which is how `sort` passes them."""
    sides = _grouped(comparator.parameters, [shape for shape in inputs for _ in range(2)])
    pairs = map(zip, sides[::2], sides[1::2])
    parameters = [parameter for parts in pairs for pair in parts for parameter in pair]
    return Computation(parameters, comparator.results, comparator.instructions)
