"""Prints a kernel module as LLVM IR, turning blocks into branches and variables into phi nodes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from codegen.ir.nodes import Block, Data, Function, KernelModule, Value, Variable
from codegen.ir.types import Type
from codegen.llvm import spelling
from codegen.llvm.instructions import InstructionEmitter
from codegen.llvm.spelling import type_name
from codegen.targets.target import Target


class Edge(NamedTuple):
    """A branch: the label of the block that it leaves, and what each variable holds there."""

    label: str
    variables: dict[Variable, str]


class FunctionEmitter(InstructionEmitter):
    """Prints one function, with its control flow."""

    def __init__(self, target: Target, is_quick: bool = False) -> None:
        super().__init__(target, is_quick)
        self.label = "entry"
        self.label_count = 0
        self.variables: dict[Variable, str] = {}
        self.exits: list[tuple[str, list[Edge]]] = []
        """For each open `forever`, the label after it and the branches to there."""
        self._origins: dict[Value, tuple[str, str, int]] = {}
        """For each vector that `_needs_padding`: its name, its block's label, and a line for its copy."""
        self._unpadded: dict[tuple[Value, str], str] = {}

    def function(self, function: Function, is_visible: bool, attributes: str = "") -> str:
        if function.body is None:
            return _declaration(function)
        result = type_name(function.result_type)
        self.names.update((parameter, f"%p{parameter.attribute}") for parameter in function.parameters)
        for local in function.locals:
            type, count = local.attribute
            vector = self.target.vector_bytes
            alignment = vector if 0 < vector <= count * type.element_bytes else 8
            self.names[local] = self.define(f"alloca [{count} x {type_name(type)}], align {alignment}")
        self.block(function.body)
        self.lines.append("ret void" if result == "void" else "unreachable")
        linkage = "" if is_visible else "internal "
        parameters = self.typed_list(function.parameters)
        attributes += " nounwind cold" if function.is_cold else " nounwind"
        if function.machine_code:
            attributes += f" naked noinline prologue {spelling.byte_array(function.machine_code)}"
        header = f"define {linkage}{result} @{function.name}({parameters}) {attributes.lstrip()} {{\nentry:"
        text = "\n  ".join([header, *self.lines]) + "\n}"
        # This object is in a cycle, and so lives until a collection.
        self.names.clear()
        self.lines.clear()
        return text

    def block(self, block: Block) -> None:
        emit_regular = type(self).emit_regular
        for value in block.instructions:
            name = _EMITTERS.get(value.op, emit_regular)(self, value)
            if name is None:
                continue
            lanes = value.type.lanes
            if lanes & (lanes - 1) and self._needs_padding(value.type):
                self._origins[value] = name, self.label, len(self.lines)
                self.lines.append("")
            else:
                self.names[value] = name

    # Vectors between blocks

    def _needs_padding(self, type: Type) -> bool:
        """Whether LLVM would scalarise it between blocks: it neither fits a register nor halves evenly."""
        if not type.lanes & (type.lanes - 1) or not self.target.vector_bytes:
            return False
        return type.kind == "bool" or type.lanes * type.element_bytes > self.target.vector_bytes

    def _carried_type(self, type: Type) -> Type:
        return type.with_lanes(1 << type.lanes.bit_length()) if self._needs_padding(type) else type

    def _spell(self, value: Value) -> str:
        if value not in self._origins:
            return super()._spell(value)
        name, label, line = self._origins[value]
        if label == self.label:
            return name
        key = value, self.label
        if key not in self._unpadded:
            carried = self._carried_type(value.type)
            self.lines[line] = f"%v{line} = {spelling.resize(name, value.type, carried)}"
            self._unpadded[key] = self.define(spelling.resize(f"%v{line}", carried, value.type))
        return self._unpadded[key]

    # Control flow and variables

    def _new_label(self) -> str:
        self.label_count += 1
        return f"b{self.label_count}"

    def _start(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def _branch(self, text: str) -> Edge:
        self.lines.append(f"br {text}")
        return Edge(self.label, dict(self.variables))

    def _phi(self, variable: Variable, edges: Iterable[Edge]) -> str:
        sources = ", ".join(f"[{variables[variable]}, %{label}]" for label, variables in edges)
        return f"phi {type_name(self._carried_type(variable.type))} {sources}"

    def _join(self, label: str, edges: list[Edge], before: Edge, assigned: Iterable[Variable]) -> None:
        self._start(label)
        self.variables = dict(before.variables)
        if len(edges) == 1:
            self.variables |= {variable: edges[0].variables[variable] for variable in assigned}
        elif edges:
            self.variables |= {variable: self.define(self._phi(variable, edges)) for variable in assigned}

    def _open_loop(self, label: str, assigned: Collection[Variable]) -> int:
        """Start a loop's block with lines for its phis, which `_close_loop` completes."""
        self._start(label)
        first_line = len(self.lines)
        self.variables.update({variable: self.define("") for variable in assigned})
        return first_line

    def _close_loop(self, first_line: int, assigned: Collection[Variable], edges: list[Edge]) -> None:
        for line, variable in enumerate(assigned, first_line):
            self.lines[line] += self._phi(variable, edges)

    def _resized(self, name: str, source: Type, result: Type) -> str:
        return name if source is result else self.define(spelling.resize(name, source, result))

    def emit_declare(self, value: Value) -> None:
        variable = value.attribute
        name = self.name(value.operands[0])
        self.variables[variable] = self._resized(name, variable.type, self._carried_type(variable.type))

    emit_set = emit_declare

    def emit_get(self, value: Value) -> str:
        return self._resized(self.variables[value.attribute], self._carried_type(value.type), value.type)

    def emit_loop(self, value: Value) -> None:
        body, counter = value.attribute
        start, stop, step = value.operands
        top, end = self._new_label(), self._new_label()
        if body.always_runs:
            entry = self._branch(f"label %{top}")
        else:
            runs = self.define(f"icmp slt {self.typed(start)}, {self.name(stop)}")
            entry = self._branch(f"i1 {runs}, label %{top}, label %{end}")
        first_line = self._open_loop(top, body.assigned)
        counter_line = len(self.lines)
        self.names[counter] = self.define("")
        self.block(body)
        type = type_name(counter.type)
        following = self.define(f"add {self.typed(counter)}, {self.name(step)}")
        again = self.define(f"icmp slt {type} {following}, {self.name(stop)}")
        latch = self._branch(f"i1 {again}, label %{top}, label %{end}")
        self._close_loop(first_line, body.assigned, [entry, latch])
        sources = f"[{self.name(start)}, %{entry.label}], [{following}, %{latch.label}]"
        self.lines[counter_line] += f"phi {type} {sources}"
        self._join(end, [latch] if body.always_runs else [entry, latch], entry, body.assigned)

    def emit_forever(self, value: Value) -> None:
        body = value.attribute
        top, end = self._new_label(), self._new_label()
        entry = self._branch(f"label %{top}")
        first_line = self._open_loop(top, body.assigned)
        self.exits.append((end, []))
        self.block(body)
        self._close_loop(first_line, body.assigned, [entry, self._branch(f"label %{top}")])
        self._join(end, self.exits.pop()[1], entry, body.assigned)

    def emit_break_if(self, value: Value) -> None:
        end, edges = self.exits[-1]
        following = self._new_label()
        edges.append(self._branch(f"{self.typed(value.operands[0])}, label %{end}, label %{following}"))
        self._start(following)

    def emit_if(self, value: Value) -> None:
        arms = [arm for arm in value.attribute if arm is not None]
        labels = [self._new_label() for _ in range(len(arms) + 1)]
        entry = self._branch(f"{self.typed(value.operands[0])}, label %{labels[0]}, label %{labels[1]}")
        edges = [entry] if len(arms) == 1 else []
        for arm, label in zip(arms, labels, strict=False):
            self._start(label)
            self.variables = dict(entry.variables)
            self.block(arm)
            edges.append(self._branch(f"label %{labels[-1]}"))
        self._join(labels[-1], edges, entry, {variable: None for arm in arms for variable in arm.assigned})

    def emit_return(self, value: Value) -> None:
        self.lines.append(f"ret {self.typed(value.operands[0])}" if value.operands else "ret void")
        self._start(self._new_label())


_EMITTERS: dict[str, Callable[[FunctionEmitter, Value], str | None]] = {
    name.removeprefix("emit_"): getattr(FunctionEmitter, name)
    for name in dir(FunctionEmitter)
    if name.startswith("emit_")
}


def _declaration(symbol: Function | Data) -> str:
    if isinstance(symbol, Data):
        return f"@{symbol.name} = external constant i8"
    parameters = ", ".join(map(type_name, symbol.parameter_types))
    return f"declare {type_name(symbol.result_type)} @{symbol.name}({parameters})"


def _definition(data: Data) -> str:
    return f"@{data.name} = private constant {spelling.byte_array(bytes(data.content))}, align 64"


def emit_llvm(module: KernelModule) -> str:
    """The module's text, with its data."""
    parts = [f'target triple = "{module.target.triple}"', *map(_definition, module.data)]
    parts += [FunctionEmitter(module.target).function(x, x.exported) for x in module.functions]
    return "\n\n".join(parts) + "\n"


class PrintedFunction(NamedTuple):
    """A function's text, and the symbols that this refers to."""

    function: Function
    text: str
    symbols: Sequence[Function | Data]


def print_function(function: Function, target: Target, is_quick: bool = False) -> PrintedFunction:
    """`is_quick` says that a quick `target_machine` will compile it."""
    emitter = FunctionEmitter(target, is_quick)
    return PrintedFunction(function, emitter.function(function, True), emitter.symbols)


def join_functions(printed: Sequence[PrintedFunction], target: Target) -> str:
    """A part of a module, to be linked with the other parts and with its data."""
    defined = {x.function for x in printed}
    used = {symbol: None for x in printed for symbol in x.symbols if symbol not in defined}
    return "\n".join(
        [f'target triple = "{target.triple}"', *map(_declaration, used), *(x.text for x in printed), ""]
    )


def emit_llvm_part(module: KernelModule, functions: Iterable[Function], is_quick: bool = False) -> str:
    return join_functions([print_function(x, module.target, is_quick) for x in functions], module.target)
