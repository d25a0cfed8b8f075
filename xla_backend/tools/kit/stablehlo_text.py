"""Prints a module of imported ops as StableHLO in MLIR's generic form, which any StableHLO tool reads."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from transfer import ElementType, Shape
from transfer.element_type import PRED
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator.numbers import bits_of, native
from xla_backend.hlo.ir import Computation, Instruction, Module, post_order
from xla_backend.importer.types import SPELLINGS
from xla_backend.passes.ragged_dot_expander import group_starts

_NAMES = {
    "erf": "chlo.erf",
    "ragged_dot": "chlo.ragged_dot",
    "top_k": "chlo.top_k",
    "reinterpret": "stablehlo.bitcast_convert",
    "call": "func.call",
}
_ENUMS = {
    "comparison_direction": "comparison_direction",
    "fft_type": "fft_type",
    "rng_algorithm": "rng_algorithm",
    "transpose_a": "transpose",
}
_RECORDS: dict[str, tuple[str, str, Callable[[str], bool]]] = {
    "convolution": ("dimension_numbers", "conv<raw ", lambda name: "_dimension" in name),
    "dot_general": ("dot_dimension_numbers", "dot<", lambda name: name != "precision"),
    "gather": ("dimension_numbers", "gather<", lambda name: name != "slice_sizes"),
    "scatter": ("scatter_dimension_numbers", "scatter<", lambda name: True),
}
"""By opcode, the attribute that holds a record of dimension numbers, how it opens, and what goes in it."""


def _type(shape: Shape) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape.dimensions)}{SPELLINGS[shape.element_type]}>"


def _types(shapes: Sequence[Shape]) -> str:
    return ", ".join(map(_type, shapes))


def _elements(array: np.ndarray) -> str:
    element_type = ElementType.from_dtype(array.dtype)
    if array.ndim:
        return f"[{', '.join(_elements(array[index, ...]) for index in range(len(array)))}]"
    if element_type.is_complex:
        return f"({_elements(np.asarray(array.real))}, {_elements(np.asarray(array.imag))})"
    number = native(array).item()
    if element_type.is_float and not np.isfinite(number):
        return f"0x{int(bits_of(array)):X}"
    if element_type.is_float:
        return np.format_float_scientific(number, trim="0")
    return str(number).lower() if element_type is PRED else str(number)


def _attribute(name: str, value: Any) -> str:
    if name in _ENUMS:
        return f"{name} = #stablehlo<{_ENUMS[name]} {value}>"
    if name == "precision":
        return f"precision_config = [#stablehlo<precision {value}>, #stablehlo<precision {value}>]"
    if name == "total_order":
        return "compare_type = #stablehlo<comparison_type TOTALORDER>" if value else ""
    if name == "padding":
        return f"padding = dense<{json.dumps(value) if value else ''}> : tensor<{len(value)}x2xi64>"
    if isinstance(value, np.ndarray):
        return f"{name} = dense<{_elements(value) if value.size else ''}> : {_type(Shape.of(value))}"
    if isinstance(value, tuple):
        return f"{name} = array<i64{': ' if value else ''}{', '.join(map(str, value))}>"
    if isinstance(value, bool | str):
        return f"{name} = {json.dumps(value)}"
    return f"{name} = {value} : {'i32' if name.endswith(('_bits', '_version')) else 'i64'}"


def _ragged_dot_attributes(op: Instruction) -> list[str]:
    batch = [*range(op.operands[2].rank - 1)]
    first = len(batch)
    has_ragged_rows = op.attributes.ragged == "rows"
    numbers = {
        "lhs_batching": batch,
        "rhs_batching": batch,
        "lhs_contracting": [first + 1],
        "rhs_contracting": [first + 1 if has_ragged_rows else first],
        "lhs_ragged": [first if has_ragged_rows else first + 1],
        "rhs_group": [first] if has_ragged_rows else [],
    }
    fields = ", ".join(f"{name}_dimensions = {axes}" for name, axes in numbers.items() if axes)
    precision = _attribute("precision", op.attributes.precision).replace("stablehlo", "chlo")
    return [f"ragged_dot_dimension_numbers = #chlo.ragged_dot<{fields}>", precision]


def _attributes(op: Instruction) -> list[str]:
    if op.opcode == "ragged_dot":
        return _ragged_dot_attributes(op)
    attributes = dict(op.attributes)
    made = []
    if op.opcode in _RECORDS:
        name, opening, belongs = _RECORDS[op.opcode]
        fields = [f"{key} = {json.dumps(attributes.pop(key))}" for key in op.attributes if belongs(key)]
        made.append(f"{name} = #stablehlo.{opening}{', '.join(fields)}>")
    elif op.opcode == "custom_call":
        attributes = {key: attributes[key] for key in ("call_target_name", "api_version")}
        made.append("backend_config = {}")
    elif op.opcode == "dynamic_slice":
        attributes["slice_sizes"] = op.dimensions
    elif op.opcode == "sort":
        attributes["is_stable"] = True
    return made + list(filter(None, itertools.starmap(_attribute, attributes.items())))


def _spelled_out(op: Instruction) -> list[Instruction]:
    """The ops to print for one. CHLO's `ragged_dot` takes the sizes of the groups, and ours their ends."""
    if op.opcode != "ragged_dot":
        return [op]
    lhs, rhs, ends = op.operands
    sizes = ops.elementwise("subtract", ends, group_starts(ends))
    return list(post_order([op.with_operands([lhs, rhs, sizes])], set(op.operands)))


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _Printer:
    """Collects the text of a module's functions."""

    def __init__(self) -> None:
        self.functions: list[str] = []
        self._numbers = itertools.count()

    def _parameters(self, computation: Computation, notes: Mapping[int, str]) -> tuple[list[str], str]:
        names = [f"%{next(self._numbers)}" for _ in computation.parameters]
        pairs = enumerate(zip(names, computation.parameters, strict=True))
        return names, ", ".join(f"{name}: {_type(x.shape)}{notes.get(i, '')}" for i, (name, x) in pairs)

    def function(self, title: str, computation: Computation, notes: Mapping[int, str]) -> None:
        names, parameters = self._parameters(computation, notes)
        results = _types([result.shape for result in computation.results])
        body = _indented(self._body(computation, names, "func.return"))
        self.functions.append("\n".join([f"func.func {title}({parameters}) -> ({results}) {{", *body, "}"]))

    def _body(self, computation: Computation, arguments: Sequence[str], ending: str) -> list[str]:
        names = dict(zip(computation.parameters, arguments, strict=True))
        lines = []
        for op in computation.instructions[len(arguments) :]:
            if op.opcode == "get_tuple_element":
                names[op] = f"{names[op.operands[0]]}#{op.attributes['index']}"
            else:
                for part in _spelled_out(op):
                    names[op] = names[part] = f"%{next(self._numbers)}"
                    lines += self._op(part, names[part], [names[operand] for operand in part.operands])
        results, shapes = [names[x] for x in computation.results], [x.shape for x in computation.results]
        return [*lines, f'"{ending}"({", ".join(results)}) : ({_types(shapes)}) -> ()']

    def _region(self, op: Instruction, computation: Computation, operands: Sequence[str]) -> list[str]:
        if op.opcode == "case":  # StableHLO's branches take nothing, and see the values around them.
            return _indented(self._body(computation, operands[1:], "stablehlo.return"))
        if op.opcode == "while" and computation is op.computations[1]:  # Its invariants are carries.
            invariants = computation.parameters[len(computation.results) :]
            computation = Computation(computation.parameters, [*computation.results, *invariants])
        names, parameters = self._parameters(computation, {})
        return [f"^bb0({parameters}):", *_indented(self._body(computation, names, "stablehlo.return"))]

    def _op(self, op: Instruction, name: str, operands: Sequence[str]) -> list[str]:
        count = 1 if op.opcode == "case" else len(operands)
        inputs = [operand.shape for operand in op.operands[:count]]
        attributes = _attributes(op)
        outputs = inputs if op.opcode == "while" else op.shape.tuple_shapes or [op.shape]
        results = f"{name}:{len(outputs)}" if len(outputs) > 1 else name
        full_name = _NAMES.get(op.opcode, f"stablehlo.{op.opcode}")
        lines = [f'{results} = "{full_name}"({", ".join(operands[:count])})']
        if op.opcode == "call":
            callee = f"@function_{next(self._numbers)}"
            self.function(f"private {callee}", op.computations[0], {})
            attributes.append(f"callee = {callee}")
        elif op.computations:
            for number, computation in enumerate(op.computations):
                lines[-1] += ", {" if number else " ({"
                lines += [*self._region(op, computation, operands), "}"]
            lines[-1] += ")"
        lines[-1] += f" {{{', '.join(attributes)}}}" if attributes else ""
        lines[-1] += f" : ({_types(inputs)}) -> ({_types(outputs)})"
        return lines


def print_stablehlo(module: Module) -> str:
    """The module's text. Of a custom call it keeps only the target's name."""
    notes = {number: f" {{tf.aliasing_output = {result} : i32}}" for result, number in module.aliases.items()}
    printer = _Printer()
    printer.function("@main", module.entry, notes)
    return "\n".join(printer.functions)
