"""Recognises XLA's own forms of a module, and has jaxlib translate them to MLIR."""

from __future__ import annotations

import re

from jaxlib.mlir import ir

from xla_backend.importer import hlo_proto
from xla_backend.support.protobuf import read_message

_TEXT = re.compile(rb"(?:\s|//[^\n]*\n|/\*.*?\*/)*+(?:HloModule|ENTRY)\b", re.DOTALL)
_MODULE_PROTO = re.compile(rb"\n[\x01-\x7f][\w.-]+\x12")
"""Its name, and then that of its entry."""
_DUMP_PROTO = re.compile(rb"\n[\x80-\xff]{1,4}[\x01-\x7f]\n")
"""Its first field is the module, or in a snapshot the dump."""
_MESSAGES_BY_FIRST_FIELD = {
    b"hlo": ".xla.HloSnapshot",
    b"hlo_module": ".xla.HloProto",
    b"name": ".xla.HloModuleProto",
}
_TEXT_PROTO = re.compile(rb"(?:\s|#[^\n]*\n)*+(%s)\s*[:{<]" % b"|".join(_MESSAGES_BY_FIRST_FIELD))


def is_proto(source: bytes) -> bool:
    """In the binary form."""
    return bool(_MODULE_PROTO.match(source) or _DUMP_PROTO.match(source))


def is_hlo(source: bytes) -> bool:
    return bool(_TEXT.match(source) or _TEXT_PROTO.match(source)) or is_proto(source)


def _binary_proto(text: bytes, type_name: str) -> bytes:
    from xla_backend.importer import proto_schema, text_proto

    schema = proto_schema.xla_schema()
    # This snapshot starts as a dump does. Its other fields hold the inputs, which are passed over.
    for name in schema.messages[".xla.HloUnoptimizedSnapshot"]:
        schema.messages[".xla.HloProto"].setdefault(name, None)
    return text_proto.as_binary(text, type_name, schema)


def _module_proto(source: bytes) -> bytes:
    from jaxlib import _hlo

    if match := _TEXT_PROTO.match(source):
        source = _binary_proto(source, _MESSAGES_BY_FIRST_FIELD[match[1]])
    elif not is_proto(source):
        return _hlo.hlo_module_from_text(source.decode()).as_serialized_hlo_module_proto()
    # A module's first field is its name, which does not start as a message does.
    while (first := read_message(source, 1)).startswith(b"\n"):
        source = first
    return source


def translate(source: bytes) -> ir.Module:
    """To StableHLO, with MHLO for the ops that it lacks. On a malformed module this may abort the process."""
    from jaxlib import _jax

    proto = _module_proto(source)
    module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo_proto.fit_for_translation(proto)))
    hlo_proto.copy_donations(proto, module)
    return module
