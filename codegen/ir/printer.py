"""Prints the kernel IR for people to read."""

from __future__ import annotations

from collections.abc import Iterator

from codegen.ir.nodes import Block, Data, Function, KernelModule, Value, Variable


class _Printer:
    """Prints one function, numbering its values and variables as it meets them."""

    def __init__(self) -> None:
        self._numbers: dict[Value | Variable, int] = {}

    def name(self, thing: object) -> str:
        if isinstance(thing, Function | Data):
            return f"@{thing.name}"
        if isinstance(thing, Value) and thing.op in ("constant", "constant_vector", "address"):
            return self.name(thing.attribute)
        if isinstance(thing, Value | Variable):
            number = self._numbers.setdefault(thing, len(self._numbers))
            return f"%{number}" if isinstance(thing, Value) else f"${number}"
        return str(thing)

    def instruction(self, value: Value) -> Iterator[str]:
        operands = [self.name(operand) for operand in value.operands if operand.op != "fence"]
        if value.op == "loop":
            yield f"for {self.name(value.attribute[1])} in range({', '.join(operands)}):"
            yield from self.block(value.attribute[0])
        elif value.op == "forever":
            yield "forever:"
            yield from self.block(value.attribute)
        elif value.op == "if":
            for heading, arm in zip((f"if {operands[0]}:", "else:"), value.attribute, strict=True):
                if arm is not None:
                    yield heading
                    yield from self.block(arm)
        else:
            result = "" if value.type.kind == "void" else f"{self.name(value)}: {value.type} = "
            attribute = "" if value.attribute is None else f"[{self.name(value.attribute)}]"
            yield f"{result}{value.op}{attribute}({', '.join(operands)})"

    def block(self, block: Block) -> Iterator[str]:
        return (f"  {line}" for value in block.instructions for line in self.instruction(value))

    def function(self, function: Function) -> Iterator[str]:
        if function.body is not None:
            parameters = ", ".join(f"{self.name(value)}: {value.type}" for value in function.parameters)
            yield f"function @{function.name}({parameters}) -> {function.result_type}:"
            yield from (f"  {line}" for local in function.locals for line in self.instruction(local))
            yield from self.block(function.body)
            yield ""


def print_kernels(module: KernelModule) -> str:
    return "\n".join(line for function in module.functions for line in _Printer().function(function))
