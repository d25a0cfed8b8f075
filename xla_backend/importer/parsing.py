"""Source text or bytes to an MLIR module, and the MLIR passes that we run on it."""

from __future__ import annotations

import atexit
import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo

from xla_backend.importer import foreign, hlo_source
from xla_backend.importer.older_jax import dense_attributes
from xla_backend.importer.types import LocationCache
from xla_backend.support import limits
from xla_backend.support.errors import Error, InvalidArgumentError, UnsupportedError

_BYTECODE_MAGIC = b"ML\xefR"
_PORTABLE_PRODUCER = b"StableHLO_v"
_PRODUCER = re.compile(_BYTECODE_MAGIC + rb".(MLIR[\w.]{1,20})\0", re.DOTALL)
_MHLO_DIALECT = b"mhlo\0"
_MHLO_OP = re.compile(rb'= (?:mhlo\.|"mhlo\.\w+"\()')
_ARITH_DIALECT = b"arith\0"
_ELIDED_HLO = rb"constant\(\{\.\.\.\}\)"
_ELIDED_CONSTANT = re.compile(_ELIDED_HLO + rb"|dense_resource<__elided__>")
_STRING_OR_ELIDED_HLO = re.compile(b"(%s)|%s" % (limits.QUOTED_STRING, _ELIDED_HLO))
_UNKNOWN_NAME = re.compile(
    r"custom op '\w+\.[\w.]+' is unknown|unregistered (operation|dialect)"
    r"|(?i:dialect) .\w+' (not found|is unknown)"
)
_MESSAGE_LIMIT = 2000
_CONTEXT_LIFETIME_BYTES = 1 << 20

_KEPT_CHLO = {"chlo.erf": "mhlo.erf", "chlo.top_k": "mhlo.topk"}
"""The CHLO ops that we have ourselves, and the custom calls that hide them from MLIR's expansion."""
CHLO_TARGETS = {
    f"mhlo.{name}": f"chlo.{name}" for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh")
}
"""The custom calls that stand for other CHLO ops in a portable artifact."""
ELIDED_TARGET = "xb.elided_constant"
"""The custom call that stands for an elided constant of HLO, whose values XLA's reader would make up."""

_idle_contexts: list[tuple[ir.Context, int]] = []
atexit.register(_idle_contexts.clear)


def make_context() -> ir.Context:
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    context.dialects["func"]  # Looking a dialect up loads it.
    for register in (_stablehlo.register_dialect, _chlo.register_dialect, _sdy.register_dialect):
        register(context)
    _mlirHlo.register_mhlo_dialect(context)
    return context


@contextlib.contextmanager
def borrowed_context(source_size: int) -> Iterator[None]:
    """Enter a context that no other thread is using.

    Making one takes longer than reading a small module, so contexts are used again. A context never
    frees a constant, so each retires once it has read a fixed amount.
    """
    try:
        context, size_read = _idle_contexts.pop()
    except IndexError:
        context, size_read = make_context(), 0
    with context, ir.Location.unknown():
        yield
    if size_read + source_size < _CONTEXT_LIFETIME_BYTES:
        _idle_contexts.append((context, size_read + source_size))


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
        detail = "\n".join([str(error), *messages])[:_MESSAGE_LIMIT]
        if _UNKNOWN_NAME.search(detail):
            raise UnsupportedError(f"the module uses an op or type that is not supported: {detail}") from None
        raise error_type(f"{summary}: {detail}") from None
    finally:
        handler.detach()


def _checked_text(data: bytes, allows_elided: bool) -> bytes:
    """In UTF-8, without a byte-order mark."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    foreign.refuse_binary(data)
    syntax = limits.without_strings(data)
    limits.check_brackets(syntax)
    if not _ELIDED_CONSTANT.search(syntax):
        return data
    if not allows_elided:
        raise InvalidArgumentError(
            "the module was printed with its large constants elided, so their values are lost: dump it with "
            "--xla_dump_large_constants or --xla_dump_hlo_as_proto, or print it without eliding"
        )
    call = f'custom-call(), custom_call_target="{ELIDED_TARGET}"'.encode()
    return _STRING_OR_ELIDED_HLO.sub(lambda match: match[1] or call, data)


def parse(source: str | bytes, is_trusted: bool, allows_elided: bool = False) -> ir.Module:
    """The verified module, in the current context."""
    data = source.encode(errors="replace") if isinstance(source, str) else source
    is_bytecode = data.startswith(_BYTECODE_MAGIC)
    if not is_bytecode and not hlo_source.is_proto(data):
        data = _checked_text(data, allows_elided)
    if hlo_source.is_hlo(data) or (is_bytecode and not is_trusted):
        from xla_backend.importer.isolation import parse_elsewhere

        data = parse_elsewhere(data)
    return parse_here(data)


def parse_here(source: bytes) -> ir.Module:
    with reporting("malformed module"), foreign.naming_dialects(source):
        module, has_mhlo = _parse_any_form(source)
        if (_ARITH_DIALECT if source.startswith(_BYTECODE_MAGIC) else b"arith.constant") in source:
            _replace_arith_constants(module)
        if has_mhlo:
            from xla_backend.importer.mhlo import as_stablehlo

            module = as_stablehlo(module)
        return module


def _parse_any_form(source: bytes) -> tuple[ir.Module, bool]:
    """The module, and whether it may have ops of MHLO."""
    if hlo_source.is_hlo(source):
        return hlo_source.translate(source), True
    if not source.startswith(_BYTECODE_MAGIC):
        return _parse_text(source.decode()), bool(_MHLO_OP.search(source))
    if _PORTABLE_PRODUCER in source[:32]:
        return _parse_portable(source), False
    module = _parse_bytecode(source)
    # The first portable artifacts named MLIR as their producer.
    if any(x.operation.name.startswith("vhlo.") for x in module.body.operations):
        return _parse_portable(source), False
    return module, _MHLO_DIALECT in source


def _replace_arith_constants(module: ir.Module) -> None:
    """Other front ends write them, and leave behind unused ones of scalar types."""
    for constant in [x for x in operations_of(module) if x.name == "arith.constant"]:
        if isinstance(constant.result.type, ir.RankedTensorType):
            replace_op(constant, "stablehlo.constant", {"value": constant.attributes["value"]})
        elif not list(constant.result.uses):
            constant.erase()


def _parse_portable(artifact: bytes) -> ir.Module:
    module = _stablehlo.deserialize_portable_artifact(ir.Context.current, artifact)
    module.operation.verify()
    return module


def _parse_text(text: str) -> ir.Module:
    try:
        return ir.Module.parse(text)
    except ir.MLIRError as error:
        if dense_attributes.COMPLAINT not in str(error):
            raise
    return ir.Module.parse(dense_attributes.upgraded(text))


def _producer(bytecode: bytes) -> str:
    match = _PRODUCER.match(bytecode)
    return match[1].decode() if match else ""


def _parse_bytecode(bytecode: bytes) -> ir.Module:
    try:
        return ir.Module.parse(bytecode)
    except ir.MLIRError as error:
        theirs, ours = _producer(bytecode), _producer(bytecode_of(ir.Module.create(ir.Location.unknown())))
        if theirs in ("", ours):
            raise
        raise UnsupportedError(
            f"the module is plain bytecode of {theirs}, which this jaxlib's {ours} cannot read. Unlike a "
            "portable artifact, it is not meant to outlast its jaxlib: with that one, print it as text or "
            f"save it with jax.export. MLIR says: {str(error)[:_MESSAGE_LIMIT]}"
        ) from None


def bytecode_of(module: ir.Module) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


@functools.cache
def _register_passes() -> None:
    _stablehlo.register_stablehlo_passes()


def run_passes(module: ir.Module, pipeline: str, failure: str) -> None:
    """Run MLIR's passes in place. `failure` begins the error's message."""
    from jaxlib.mlir.passmanager import PassManager

    _register_passes()
    try:
        PassManager.parse(f"builtin.module({pipeline})").run(module.operation)
    except ir.MLIRError as error:
        lines = LocationCache()
        causes = [f"{x.message} at {lines[x.location] or 'an unknown line'}" for x in error.error_diagnostics]
        raise UnsupportedError(f"{failure}: {'; '.join(causes)[:_MESSAGE_LIMIT]}") from None


def operations_of(module: ir.Module) -> list[ir.Operation]:
    """All of them, however deeply nested."""
    operations = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        operations.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return operations


def accuracy_of(operation: ir.Operation | ir.OpView) -> ir.Attribute | None:
    """The `result_accuracy` of an op or a composite."""
    attributes = operation.attributes
    if "composite_attributes" in attributes and "result_accuracy" in attributes["composite_attributes"]:
        attributes = attributes["composite_attributes"]
    return attributes["result_accuracy"] if "result_accuracy" in attributes else None  # noqa: SIM401


def hide_kept_ops(module: ir.Module) -> None:
    """Turn the CHLO ops that we have ourselves, and their composites, into custom calls."""
    for operation in operations_of(module):
        is_composite = operation.name == "stablehlo.composite" and accuracy_of(operation) is None
        target = _KEPT_CHLO.get(operation.attributes["name"].value if is_composite else operation.name)
        if target is not None:
            replace_op(operation, "stablehlo.custom_call", {"call_target_name": ir.StringAttr.get(target)})


def replace_op(operation: ir.Operation, name: str, attributes: dict[str, ir.Attribute]) -> None:
    """Put in its place another op, with the same operands and result types."""
    replacement = ir.Operation.create(
        name,
        results=[result.type for result in operation.results],
        operands=list(operation.operands),
        attributes=attributes,
        loc=operation.location,
        ip=ir.InsertionPoint(operation),
    )
    for old, new in zip(operation.results, replacement.results, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()


def expand_chlo(module: ir.Module) -> None:
    """Rewrite CHLO ops as StableHLO, in place."""
    for call in [x for x in operations_of(module) if x.name == "stablehlo.custom_call"]:
        if (name := CHLO_TARGETS.get(call.attributes["call_target_name"].value)) is not None:
            replace_op(call, name, {})
    hide_kept_ops(module)
    run_passes(module, "func.func(chlo-legalize-to-stablehlo)", "a CHLO op has no expansion")
