"""Ways to walk, read and change MLIR's IR that its Python bindings lack, or that are slow there."""

from __future__ import annotations

import contextlib
import functools
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _stablehlo
from jaxlib.mlir.passmanager import PassManager

from xla_backend.importer.types import LocationCache
from xla_backend.support.errors import Error, InvalidArgumentError, UnsupportedError

MESSAGE_LIMIT = 2000
"""The most characters of MLIR's diagnostics that one of our errors quotes."""
_UNKNOWN_NAME = re.compile(
    r"custom op '\w+\.[\w.]+' is unknown|unregistered (operation|dialect)"
    r"|(?i:dialect) .\w+' (not found|is unknown)"
)


def items(sequence: Any) -> list[Any]:
    """The elements of one of MLIR's lists. Iterating ends in a C++ exception, which is slow."""
    count = len(sequence)
    if count < 3:
        return [] if count == 0 else [sequence[0]] if count == 1 else [sequence[0], sequence[1]]
    return [sequence[index] for index in range(count)]


def read_integers(attribute: ir.Attribute) -> tuple[int, ...]:
    return tuple(map(int, items(attribute)))


def pairs_of(flat: Sequence[int]) -> tuple[tuple[int, int], ...]:
    return tuple(zip(flat[::2], flat[1::2], strict=True))


def read_enum(attribute: ir.Attribute) -> str:
    """The case of an attribute that prints as `#stablehlo<kind CASE>` or `#stablehlo.kind<CASE>`."""
    return str(attribute).replace("<", " ").split()[-1].rstrip(">")


def functions_of(module: ir.Module) -> dict[str, ir.OpView]:
    operations = (x for x in module.body.operations if x.operation.name == "func.func")
    return {function.attributes["sym_name"].value: function for function in operations}


def entry_function(module: ir.Module) -> ir.OpView:
    """The function `main`, or else the only public one."""
    functions = functions_of(module)
    if "main" in functions:
        return functions["main"]
    public = [x for x in functions.values() if "private" not in str(x.sym_visibility)]
    if len(public) != 1:
        raise InvalidArgumentError("the module has neither a function @main nor just one public function")
    return public[0]


def signature_attributes(function: ir.OpView, kind: str) -> list[ir.DictAttr]:
    """The attributes of each argument or each result, as `kind` is `arg_attrs` or `res_attrs`."""
    if kind in function.attributes:
        return items(function.attributes[kind])
    return [ir.DictAttr.get({})] * len(function.type.inputs if kind == "arg_attrs" else function.type.results)


def values_of(entries: Sequence[Any], key: str) -> dict[int, Any]:
    """One attribute's values, by the number of each argument or result that has it. A bare one is True."""
    return {number: getattr(x[key], "value", True) for number, x in enumerate(entries) if key in x}


def only_block(region: ir.Region) -> ir.Block:
    if len(region.blocks) != 1:
        raise UnsupportedError(f"a function or region has {len(region.blocks)} blocks, not one")
    return region.blocks[0]


def operations_of(module: ir.Module, *names: str) -> list[ir.Operation]:
    """The module's ops, however deeply nested: all of them, or those with one of these names."""
    operations = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if not names or operation.name in names:
            operations.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return operations


def replace_results(operation: ir.Operation, values: Sequence[ir.Value]) -> None:
    """Erase an op, and have its users read these values."""
    for result, value in zip(operation.results, values, strict=True):
        result.replace_all_uses_with(value)
    operation.erase()


def replace_op(operation: ir.Operation, name: str, attributes: dict[str, ir.Attribute]) -> None:
    """Put in an op's place another, with the same operands and result types."""
    types = [result.type for result in operation.results]
    with ir.InsertionPoint(operation), operation.location:
        replacement = ir.Operation.create(name, types, list(operation.operands), attributes)
    replace_results(operation, replacement.results)


def pass_through(result: ir.Value, name: str, attributes: dict[str, ir.Attribute]) -> None:
    """Have the users of an op's result read it through a new op, which keeps its type."""
    with ir.InsertionPoint.after(result.owner.operation), result.location:
        added = ir.Operation.create(name, [result.type], [result], attributes)
    result.replace_all_uses_except(added.result, added)


def bytecode_of(module: ir.Module) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


@contextlib.contextmanager
def reporting(summary: str, error_type: type[Exception] = InvalidArgumentError) -> Iterator[None]:
    """Turn a failure inside jaxlib into one of our errors, with MLIR's diagnostics in its message."""
    messages: list[str] = []

    def collect(diagnostic: Any) -> bool:
        messages.append(diagnostic.message)
        return True

    handler = ir.Context.current.attach_diagnostic_handler(collect)
    try:
        yield
    except Error:
        raise
    except (ir.MLIRError, ValueError, RuntimeError) as error:
        detail = "\n".join([str(error), *messages])[:MESSAGE_LIMIT]
        if _UNKNOWN_NAME.search(detail):
            raise UnsupportedError(f"the module uses an op or type that is not supported: {detail}") from None
        raise error_type(f"{summary}: {detail}") from None
    finally:
        handler.detach()


_register_passes_once = functools.cache(_stablehlo.register_stablehlo_passes)


def run_passes(module: ir.Module, pipeline: str, failure: str) -> None:
    """Run MLIR's passes in place. `failure` begins the error's message."""
    _register_passes_once()
    try:
        PassManager.parse(f"builtin.module({pipeline})").run(module.operation)
    except ir.MLIRError as error:
        lines = LocationCache()
        causes = [f"{x.message} at {lines[x.location] or 'an unknown line'}" for x in error.error_diagnostics]
        raise UnsupportedError(f"{failure}: {'; '.join(causes)[:MESSAGE_LIMIT]}") from None
