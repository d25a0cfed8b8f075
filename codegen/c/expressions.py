"""Prints the pure ops as C expressions that have no undefined behaviour."""

from __future__ import annotations

from string import Template

from codegen.c.dialect import Dialect
from codegen.ir.nodes import Data, Function, Value, Variable
from codegen.ir.types import U32, Type, make_type

_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS = {**_WRAPPING, "divide": "/", "remainder": "%"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

_HELPERS = {
    "minimum": "return x != x || x < y || (x == y && signbit(x)) ? x : y;",
    "maximum": "return x != x || x > y || (x == y && signbit(y)) ? x : y;",
    "population_count": """\
$result count = 0;
for ($unsigned rest = x; rest; rest &= rest - 1) count++;
return count;""",
    "count_leading_zeros": """\
$result count = $bits;
for ($unsigned rest = x; rest; rest >>= 1) count--;
return count;""",
    "half_to_float": """\
union { $u32 bits; float number; } y = {($u32)(x & 0x7fff) << 13};
if ((x & 0x7c00) == 0x7c00) y.bits |= 0x7f800000; else y.number *= 0x1p112f;
return x & 0x8000 ? -y.number : y.number;""",
    "float_to_half": """\
union { float number; $u32 bits; } y = {x};
$u32 sign = y.bits >> 16 & 0x8000;
y.bits &= 0x7fffffff;
if (x != x) return sign | 0x7e00;
if (y.number >= 65520.0f) return sign | 0x7c00;
if (y.number >= 0x1p-14f) return sign | (y.bits - 0x38000000 + 0xfff + (y.bits >> 13 & 1)) >> 13;
y.number += 0.5f; /* Its last bit is worth one subnormal step. */
return sign | (y.bits & 0x7ff);""",
}
"""The bodies of functions of x and y, for the ops that C99 has no spelling of."""


class ExpressionPrinter:
    """Prints expressions. The method `print_OP` gives that of the op `OP`; `_regular` covers the rest."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.names: dict[Value, str] = {}
        self.variables: dict[Variable, str] = {}
        self.helpers: dict[str, str] = {}
        """The definitions of the helper functions in use, by name."""
        self.symbols: list[Function | Data] = []
        """What the printed code refers to, with repeats."""

    def symbol(self, symbol: Function | Data) -> str:
        self.symbols.append(symbol)
        return symbol.name

    def name(self, value: Value) -> str:
        if value in self.names:
            return self.names[value]
        if value.op in ("constant", "constant_vector"):
            return self.dialect.number(value.attribute, value.type)
        if value.op == "address":
            return f"((void *)(uintptr_t){self.symbol(value.attribute)})"
        raise TypeError(f"{value} is used outside the block or function that made it")

    def operands(self, value: Value) -> list[str]:
        return [self.name(operand) for operand in value.operands]

    def expression(self, value: Value) -> str:
        return getattr(self, f"print_{value.op}", self._regular)(value)

    def cast(self, text: str, type: Type) -> str:
        return f"({self.dialect.type_name(type)})({text})"

    def wrapping(self, value: Value) -> str:
        """The integer in an unsigned type that is not promoted to a signed one."""
        unsigned = make_type("unsigned", max(32, value.type.bits))
        return f"({self.dialect.type_name(unsigned)}){self.name(value)}"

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
        function = self._helper(value) if op in _HELPERS else self.dialect.math_function(op, type)
        return f"{function}({', '.join(operands)})"

    def _helper(self, value: Value) -> str:
        """The name of the function that computes an op of `_HELPERS`, which is defined on first use."""
        name = f"kernel_{value.op}_{value.type}"
        type_name = self.dialect.type_name
        if name not in self.helpers:
            result = type_name(value.type)
            unsigned = type_name(value.type.with_kind("unsigned"))
            body = Template(_HELPERS[value.op]).substitute(
                result=result, unsigned=unsigned, bits=value.type.bits, u32=type_name(U32)
            )
            parameters = [f"{type_name(x.type)} {'xy'[n]}" for n, x in enumerate(value.operands)]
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
            limit = self.dialect.number(2.0 ** (type.bits - is_signed), source.type)
            # What truncates to the lowest integer from just below it gets the same result.
            lowest = f"-{limit}" if is_signed else "0"
            return self.cast(f"{x} >= {lowest} && {x} < {limit} ? {x} : {lowest}", type)
        return self.cast(x, type)

    def print_bitcast(self, value: Value) -> str:
        (source,) = value.operands
        return self.dialect.bitcast(self.name(source), source.type, value.type)

    def print_offset(self, value: Value) -> str:
        pointer, count = self.operands(value)
        return self.dialect.offset(pointer, count, value.attribute)

    def print_get(self, value: Value) -> str:
        return self.variables[value.attribute]

    def print_call(self, value: Value) -> str:
        return f"{self.symbol(value.attribute)}({', '.join(self.operands(value))})"

    def print_call_indirect(self, value: Value) -> str:
        address, *arguments = self.operands(value)
        parameters = ", ".join(self.dialect.type_name(operand.type) for operand in value.operands[1:])
        signature = f"{self.dialect.type_name(value.type)} (*)({parameters or 'void'})"
        return f"(({signature})(uintptr_t){address})({', '.join(arguments)})"

    def _atomic(self, value: Value) -> str:
        op = value.attribute or value.op.removeprefix("atomic_")
        pointer, *operands = self.operands(value)
        return self.dialect.atomic(op, value.operands[-1].type if operands else value.type, pointer, operands)

    print_atomic_load = print_atomic_store = print_atomic_update = print_compare_exchange = _atomic
