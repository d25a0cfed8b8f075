"""Has jaxlib translate XLA's own forms of a module to MLIR: HLO text, and protos in binary or text form."""

from __future__ import annotations

from jaxlib import _hlo, _jax
from jaxlib.mlir import ir

from xla_backend.importer import hlo_proto, proto_schema, text_proto
from xla_backend.support.protobuf import read_message

_MESSAGES_BY_FIRST_FIELD = {
    "hlo": ".xla.HloSnapshot",
    "hlo_module": ".xla.HloProto",
    "name": ".xla.HloModuleProto",
}


def _binary_proto(text: str, type_name: str) -> bytes:
    schema = proto_schema.xla_schema()
    # This snapshot starts as a dump does. Its other fields hold the inputs, which are passed over.
    for name in schema.messages[".xla.HloUnoptimizedSnapshot"]:
        schema.messages[".xla.HloProto"].setdefault(name, None)
    return text_proto.as_binary(text, type_name, schema)


def _module_proto(source: str | bytes) -> bytes:
    if isinstance(source, str):
        first_field = text_proto.first_field(source)
        if first_field not in _MESSAGES_BY_FIRST_FIELD:
            return _hlo.hlo_module_from_text(source).as_serialized_hlo_module_proto()
        source = _binary_proto(source, _MESSAGES_BY_FIRST_FIELD[first_field])
    # A module's first field is its name, which does not start as a message does.
    while (first := read_message(source, 1)).startswith(b"\n"):
        source = first
    return source


def translate(source: str | bytes) -> ir.Module:
    """The module in StableHLO, with MHLO for the ops that it lacks. A malformed one may abort the process."""
    proto = _module_proto(source)
    module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo_proto.fit_for_translation(proto)))
    hlo_proto.copy_donations(proto, module)
    return module
