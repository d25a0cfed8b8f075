"""Parses MLIR's text and bytecode, allowing for the forms that they had in older versions of JAX."""

from __future__ import annotations

import re

from jaxlib.mlir import ir

from xla_backend.importer.bindings import MESSAGE_LIMIT, bytecode_of
from xla_backend.importer.text import QUOTED_STRING
from xla_backend.support.errors import UnsupportedError

_MHLO_OP = re.compile(r'= (?:mhlo\.|"mhlo\.\w+"\()')
_PRODUCER = re.compile(rb"ML\xefR.(MLIR[\w.]{1,20})\0", re.DOTALL)
_NOW_ARRAYS = """
    base_dilations broadcast_dimensions broadcast_sizes dimensions edge_padding_high edge_padding_low
    fft_length interior_padding known_expanding_dimensions known_nonexpanding_dimensions lhs_dilation
    limit_indices permutation rhs_dilation slice_sizes start_indices strides window_dilations
    window_dimensions window_reversal window_strides
"""
_STRING_OR_ATTRIBUTE = re.compile(
    f"{QUOTED_STRING}|"
    rf"(?<![\w.])(?P<name>{'|'.join(_NOW_ARRAYS.split())}) = dense<(?P<elements>[^<>]*+)> : "
    r"tensor<(?P<count>\d{1,3})x(?P<type>i64|i1)>"
)


def _as_array(match: re.Match[str]) -> str:
    if match["name"] is None:
        return match[0]
    elements = match["elements"]
    elements = elements[1:-1] if elements.startswith("[") else ", ".join([elements] * int(match["count"]))
    return f"{match['name']} = array<{match['type']}{elements and ': '}{elements}>"


def with_arrays(text: str) -> str:
    """Respell lists of dimensions: until early 2024, `array<i64: 1, 1>` was `dense<1> : tensor<2xi64>`."""
    return _STRING_OR_ATTRIBUTE.sub(_as_array, text)


def parse_text(text: str) -> ir.Module:
    try:
        return ir.Module.parse(text)
    except ir.MLIRError as error:
        if "dense array attribute" not in str(error):
            raise
    return ir.Module.parse(with_arrays(text))


def _producer(bytecode: bytes) -> str:
    match = _PRODUCER.match(bytecode)
    return match[1].decode() if match else ""


def parse_bytecode(bytecode: bytes) -> ir.Module:
    """Parse plain bytecode. If that fails and another MLIR wrote it, the error says so."""
    try:
        return ir.Module.parse(bytecode)
    except ir.MLIRError as error:
        theirs = _producer(bytecode)
        ours = _producer(bytecode_of(ir.Module.create(ir.Location.unknown())))
        if theirs in ("", ours):
            raise
        raise UnsupportedError(
            f"the module is plain bytecode of {theirs}, which this jaxlib's {ours} cannot read. Unlike a "
            "portable artifact, it is not meant to outlast its jaxlib: with that one, print it as text or "
            f"save it with jax.export. MLIR says: {str(error)[:MESSAGE_LIMIT]}"
        ) from None


def is_early_artifact(module: ir.Module) -> bool:
    """Whether what seemed plain bytecode is a portable artifact. The first ones named MLIR as producer."""
    return any(x.operation.name.startswith("vhlo.") for x in module.body.operations)


def may_hold_mhlo(source: str | bytes) -> bool:
    """Whether text or bytecode may have ops of MHLO, the dialect that JAX wrote before StableHLO."""
    return bool(_MHLO_OP.search(source)) if isinstance(source, str) else b"mhlo\0" in source
