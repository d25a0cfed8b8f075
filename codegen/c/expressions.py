"""Prints types, constants and the pure ops as C99 expressions that have no undefined behaviour.

Beyond the standard, the code relies on what every current compiler defines: IEEE 754 arithmetic, conversions
to signed types that wrap, and right shifts that keep the sign.
"""

from __future__ import annotations

import math

from codegen.ir.nodes import Data, Function, Value, Variable
from codegen.ir.types import POINTER, U8, Type, make_type

_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS = {**_WRAPPING, "divide": "/", "remainder": "%"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

_MATH_FUNCTIONS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "truncate": "trunc",
    "round_even": "rint",
    "fma": "fma",
    "copy_sign": "copysign",
}

_HELPERS = {
    "minimum": "return x != x || x < y || (x == y && signbit(x)) ? x : y;",
    "maximum": "return x != x || x > y || (x == y && signbit(y)) ? x : y;",
    "population_count": """\
{result} count = 0;
for ({unsigned} rest = x; rest; rest &= rest - 1) count++;
return count;""",
    "count_leading_zeros": """\
{result} count = {bits};
for ({unsigned} rest = x; rest; rest >>= 1) count--;
return count;""",
}
"""The bodies of functions of x and y, for the ops that C99 has no spelling of."""


class ExpressionPrinter:
    """Prints expressions. The method `print_OP` gives that of the op `OP`; `_regular` covers the rest."""

    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.variables: dict[Variable, str] = {}
        self.helpers: dict[str, str] = {}
        """The definitions of the helper functions in use, by name."""
        self.symbols: list[Function | Data] = []
        """What the printed code refers to, with repeats."""

    def type_name(self, type: Type) -> str:
        if type.lanes != 1:
            raise TypeError(f"C has no vector type {type}; build the module for a target without vectors")
        if type.is_integer:
            return f"{'u' if type.kind == 'unsigned' else ''}int{type.bits}_t"
        if type.is_float:
            return "float" if type.bits == 32 else "double"
        if type.kind == "bool":
            return self.type_name(U8)
        return "void *" if type.kind == "pointer" else "void"

    def byte_size(self, type: Type) -> int:
        """The size of a scalar. For a pointer, that is enough room on any machine."""
        return type.element_bytes or 8

    def number(self, value: float, type: Type) -> str:
        """A constant that needs no parentheses around it."""
        name = self.type_name(type)
        if type.is_float and math.isfinite(value):
            mantissa, exponent = value.hex().split("p")
            return f"({mantissa.rstrip('0')}p{exponent}{'f' if type.bits == 32 else ''})"
        if type.is_float:
            sign = "-" if math.copysign(1, value) < 0 else ""
            return f"({sign}({name}){'NAN' if math.isnan(value) else 'INFINITY'})"
        if type.kind == "pointer":
            return f"((void *)(uintptr_t){value}u)"
        if type.kind == "signed" and value == -(1 << 63):
            return f"(({name}){value + 1} - 1)"
        return f"(({name}){value}{'u' if type.kind == 'unsigned' else ''})"

    def math_function(self, op: str, type: Type) -> str:
        if op not in _MATH_FUNCTIONS:
            raise TypeError(f"the op {op} cannot be printed as C")
        return _MATH_FUNCTIONS[op] + ("f" if type.bits == 32 else "")

    def symbol(self, symbol: Function | Data) -> str:
        self.symbols.append(symbol)
        return symbol.name

    def name(self, value: Value) -> str:
        if value in self.names:
            return self.names[value]
        if value.op in ("constant", "constant_vector"):
            return self.number(value.attribute, value.type)
        if value.op == "address":
            return f"((void *)(uintptr_t){self.symbol(value.attribute)})"
        raise TypeError(f"{value} is used outside the block or function that made it")

    def operands(self, value: Value) -> list[str]:
        return [self.name(operand) for operand in value.operands]

    def expression(self, value: Value) -> str:
        return getattr(self, f"print_{value.op}", self._regular)(value)

    def cast(self, text: str, type: Type) -> str:
        return f"({self.type_name(type)})({text})"

    def wrapping(self, value: Value) -> str:
        """The integer in an unsigned type that is not promoted to a signed one."""
        unsigned = make_type("unsigned", max(32, value.type.bits))
        return f"({self.type_name(unsigned)}){self.name(value)}"

    def _regular(self, value: Value) -> str:
        op, type = value.op, value.type
        if op in _WRAPPING and not type.is_float:
            text = f" {_WRAPPING[op]} ".join(map(self.wrapping, value.operands))
            return self.cast(f"({text}) & 1" if type.kind == "bool" else text, type)
        operands = self.operands(value)
        if op in _OPERATORS:
            return f" {_OPERATORS[op]} ".join(operands)
        if op in ("minimum", "maximum") and not type.is_float:
            holds = self._comparison("lt" if op == "minimum" else "gt", *value.operands)
            return f"{holds} ? {operands[0]} : {operands[1]}"
        function = self._helper(value) if op in _HELPERS else self.math_function(op, type)
        return f"{function}({', '.join(operands)})"

    def _helper(self, value: Value) -> str:
        """The name of the function that computes an op of `_HELPERS`, which is defined on first use."""
        name = f"kernel_{value.op}_{value.type}"
        if name not in self.helpers:
            result = self.type_name(value.type)
            unsigned = self.type_name(value.type.with_kind("unsigned"))
            body = _HELPERS[value.op].format(result=result, unsigned=unsigned, bits=value.type.bits)
            parameters = [f"{result} {letter}" for letter in "xy"[: len(value.operands)]]
            lines = [f"static {result} {name}({', '.join(parameters)}) {{", *body.splitlines()]
            self.helpers[name] = "\n    ".join(lines) + "\n}"
        return name

    def _comparison(self, relation: str, left: Value, right: Value) -> str:
        if left is right and not left.type.is_float:
            # Compilers warn when an integer is compared with itself.
            return f"((void){self.name(left)}, {int(relation in ('eq', 'le', 'ge'))})"
        return f"{self.name(left)} {_RELATIONS[relation]} {self.name(right)}"

    def print_compare(self, value: Value) -> str:
        return self._comparison(value.attribute, *value.operands)

    def print_select(self, value: Value) -> str:
        return "{} ? {} : {}".format(*self.operands(value))

    def print_negate(self, value: Value) -> str:
        return f"-{self.name(value.operands[0])}"

    def print_abs(self, value: Value) -> str:
        if value.type.is_float:
            return self._regular(value)
        (x,) = value.operands
        return f"{self.name(x)} < 0 ? {self.cast(f'0 - {self.wrapping(x)}', value.type)} : {self.name(x)}"

    def _shift_count(self, value: Value) -> str:
        count = value.operands[1]
        mask = value.type.bits - 1
        return str(count.attribute & mask) if count.op == "constant" else f"({self.name(count)} & {mask})"

    def print_shift_left(self, value: Value) -> str:
        return self.cast(f"{self.wrapping(value.operands[0])} << {self._shift_count(value)}", value.type)

    def print_shift_right(self, value: Value) -> str:
        return f"{self.name(value.operands[0])} >> {self._shift_count(value)}"

    def print_convert(self, value: Value) -> str:
        (source,) = value.operands
        type = value.type
        x = self.name(source)
        if "pointer" in (source.type.kind, type.kind):
            return self.cast(f"(uintptr_t){x}", type)
        if source.type.is_float and type.is_integer:
            is_signed = type.kind == "signed"
            limit = self.number(2.0 ** (type.bits - is_signed), source.type)
            # What truncates to the lowest integer from just below it gets the same result.
            lowest = f"-{limit}" if is_signed else "0"
            return self.cast(f"{x} >= {lowest} && {x} < {limit} ? {x} : {lowest}", type)
        return self.cast(x, type)

    def print_bitcast(self, value: Value) -> str:
        (source,) = value.operands
        members = f"{self.type_name(source.type)} from; {self.type_name(value.type)} to;"
        return f"((union {{ {members} }}){{{self.name(source)}}}).to"

    def print_offset(self, value: Value) -> str:
        """The address is computed in integers, because it may leave its array."""
        pointer, count = self.operands(value)
        size = "sizeof(void *)" if value.attribute is POINTER else self.byte_size(value.attribute)
        return f"(void *)((uintptr_t){pointer} + (uintptr_t){count} * {size})"

    def print_get(self, value: Value) -> str:
        return self.variables[value.attribute]

    def print_call(self, value: Value) -> str:
        return f"{self.symbol(value.attribute)}({', '.join(self.operands(value))})"

    def print_call_indirect(self, value: Value) -> str:
        address, *arguments = self.operands(value)
        parameters = ", ".join(self.type_name(operand.type) for operand in value.operands[1:])
        signature = f"{self.type_name(value.type)} (*)({parameters or 'void'})"
        return f"(({signature})(uintptr_t){address})({', '.join(arguments)})"
