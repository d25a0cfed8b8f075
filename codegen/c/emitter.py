"""Prints a kernel module as C99: its statements, functions and data.

Another language of the family, such as OpenCL C, is a subclass. The ops that only the runtime uses (atomics,
`pause` and `copy`) and those of optional instructions such as `half_to_float` are refused.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from codegen.c.expressions import ExpressionPrinter
from codegen.ir.nodes import Block, Data, Function, KernelModule, Value, Variable
from codegen.ir.types import Type

_PRELUDE = """\
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#if FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2 || defined(__FAST_MATH__)
#error "each floating-point operation must round to its own type"
#endif
#if UINTPTR_MAX < UINT{pointer_bits}_MAX
#error "this code was generated for {pointer_bits}-bit pointers"
#endif

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
/* Kernels declare the library functions that they call, with integers of either signedness. */
#pragma GCC diagnostic ignored "-Wbuiltin-declaration-mismatch"
#else
#pragma STDC FP_CONTRACT OFF
#endif

void *memcpy(void *, const void *, size_t);"""

_ITEMS_PER_LINE = 12

_ASSIGNMENTS = frozenset({"declare", "set"})
_EFFECTS_WITH_RESULTS = frozenset(
    {"call", "call_indirect", "atomic_load", "atomic_update", "compare_exchange"}
)


def _has_effect(value: Value) -> bool:
    """Whether the instruction must stay even if nothing uses it."""
    if value.type.kind == "void":
        return value.op not in _ASSIGNMENTS
    return value.op in _EFFECTS_WITH_RESULTS


def _needed_values(body: Block) -> set[Value]:
    """The values and the assignments that some effect depends on. C compilers warn about the rest."""
    assignments: dict[Variable, list[Value]] = defaultdict(list)
    pending: list[Value] = []
    for value in body.walk():
        if value.op in _ASSIGNMENTS:
            assignments[value.attribute].append(value)
        elif _has_effect(value):
            pending += value.operands
    needed = set()
    while pending:
        value = pending.pop()
        if value not in needed:
            needed.add(value)
            pending += assignments.pop(value.attribute, ()) if value.op == "get" else value.operands
    return needed


class Emitter(ExpressionPrinter):
    """Prints statements. The method `emit_OP` prints the op `OP`; any other op is one expression."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.depth = 0
        self.numbers = itertools.count()
        self.needed: set[Value] = set()
        self.exits: list[str | None] = []
        """For each open `forever`, the label after it, once something jumps there."""

    def module(self, module: KernelModule, prelude: str) -> str:
        """The exported functions and all that they reach."""
        self.symbols += [function for function in module.functions if function.exported]
        texts: dict[Function | Data, str] = {}
        while self.symbols:
            symbol = self.symbols.pop()
            if symbol not in texts:
                texts[symbol] = self.data(symbol) if isinstance(symbol, Data) else self.function(symbol)
        functions = [function for function in module.functions if function in texts]
        parts = [
            prelude,
            *self.helpers.values(),
            *(texts[data] for data in module.data if data in texts),
            "\n".join(f"{self.signature(function)};" for function in functions),
            *(texts[function] for function in functions),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def data(self, data: Data) -> str:
        """The definition of constant data, as whole items, which suit either byte order."""
        view = memoryview(data.content)
        items = list(map(hex, np.frombuffer(view, f"u{view.itemsize}").tolist()))
        starts = range(0, len(items), _ITEMS_PER_LINE)
        rows = ",\n    ".join(",".join(items[start : start + _ITEMS_PER_LINE]) for start in starts)
        return f"static const uint{8 * view.itemsize}_t {data.name}[] = {{\n    {rows}\n}};"

    def local(self, name: str, type: Type, count: int) -> str:
        return f"uint64_t {name}[{max(1, math.ceil(count * self.byte_size(type) / 8))}];"

    def signature(self, function: Function) -> str:
        if not (function.name.isascii() and function.name.isidentifier()):
            raise ValueError(f"the function name {function.name!r} is not a C identifier")
        parameters = [self._declaration(type, f"p{i}") for i, type in enumerate(function.parameter_types)]
        linkage = "" if function.exported or function.body is None else "static "
        declarator = f"{function.name}({', '.join(parameters) or 'void'})"
        return linkage + self._declaration(function.result_type, declarator)

    def function(self, function: Function) -> str:
        if function.body is None:
            return ""
        self.lines = []
        self.numbers = itertools.count()
        self.needed = _needed_values(function.body)
        self.names = {parameter: f"p{parameter.attribute}" for parameter in function.parameters}
        with self._braces(self.signature(function)):
            for local in filter(self.needed.__contains__, function.locals):
                name = self._new_name("local")
                self._line(self.local(name, *local.attribute))
                self.names[local] = f"((void *){name})"
            self.block(function.body)
            if function.result_type.kind != "void" and not self.lines[-1].lstrip().startswith("return"):
                self._line("return 0; /* Never reached. */")
        return "\n".join(self.lines)

    def block(self, block: Block) -> None:
        for value in block.instructions:
            if value in self.needed or _has_effect(value):
                getattr(self, f"emit_{value.op}", self._emit_expression)(value)

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def _braces(self, header: str) -> Iterator[None]:
        self._line(f"{header} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self._line("}")

    def _new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self.numbers)}"

    def _declaration(self, type: Type, name: str) -> str:
        type_name = self.type_name(type)
        return type_name + name if type_name.endswith("*") else f"{type_name} {name}"

    def _define(self, value: Value) -> str:
        """The declaration of a new name for the value."""
        self.names[value] = self._new_name("v")
        return self._declaration(value.type, self.names[value])

    def _emit_expression(self, value: Value) -> None:
        target = f"{self._define(value)} = " if value in self.needed else "(void)"
        self._line(f"{target}{self.expression(value)};")

    # Control flow

    def emit_declare(self, value: Value) -> None:
        variable = value.attribute
        self.variables[variable] = name = self._new_name("variable")
        self._line(f"{self._declaration(variable.type, name)} = {self.name(value.operands[0])};")

    def emit_set(self, value: Value) -> None:
        self._line(f"{self.variables[value.attribute]} = {self.name(value.operands[0])};")

    def emit_loop(self, value: Value) -> None:
        body, counter = value.attribute
        start, stop, step = self.operands(value)
        declaration = self._define(counter)
        i = self.name(counter)
        following = self.cast(f"{self.wrapping(counter)} + {step}", counter.type)
        with self._braces(f"for ({declaration} = {start}; {i} < {stop}; {i} = {following})"):
            self.block(body)

    def emit_forever(self, value: Value) -> None:
        self.exits.append(None)
        with self._braces("for (;;)"):
            self.block(value.attribute)
        if label := self.exits.pop():
            self._line(f"{label}:;")

    def emit_break_if(self, value: Value) -> None:
        self.exits[-1] = self.exits[-1] or self._new_name("done")
        self._line(f"if ({self.name(value.operands[0])}) goto {self.exits[-1]};")

    def emit_if(self, value: Value) -> None:
        headers = f"if ({self.name(value.operands[0])})", "else"
        for header, arm in zip(headers, value.attribute, strict=True):
            if arm is not None:
                with self._braces(header):
                    self.block(arm)

    def emit_return(self, value: Value) -> None:
        self._line(" ".join(["return", *self.operands(value)]) + ";")

    # Memory is only read and written as bytes, so no access breaks the aliasing rules.

    def emit_load(self, value: Value) -> None:
        declaration = self._define(value)
        load = f"memcpy(&{self.name(value)}, {self.name(value.operands[0])}, sizeof {self.name(value)});"
        if value.op == "masked_load":
            self._line(f"{declaration} = 0; if ({self.name(value.operands[1])}) {{ {load} }}")
        else:
            self._line(f"{declaration}; {load}")

    emit_masked_load = emit_load

    def emit_store(self, value: Value) -> None:
        pointer, stored = self.operands(value)
        type = self.type_name(value.operands[1].type)
        self._line(f"memcpy({pointer}, &({type}){{{stored}}}, sizeof({type}));")

    def emit_prefetch(self, value: Value) -> None:
        self._line(f"(void){self.name(value.operands[0])}; /* Read soon. */")


def emit_c(module: KernelModule) -> str:
    """One C99 translation unit. Every value must be a scalar.

    It suits either byte order if the module does, and pointers wider than the target's if the module keeps
    them only in arrays of pointers.
    """
    return Emitter().module(module, _PRELUDE.format(pointer_bits=module.target.pointer_bits))
