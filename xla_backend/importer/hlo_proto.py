"""Has jaxlib translate XLA's own forms of a module to MLIR: HLO text, and protos in binary or text form.

Each becomes an `HloModuleProto` first, in which we keep what jaxlib would lose or choke on.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from jaxlib import _hlo, _jax
from jaxlib.mlir import ir

from xla_backend.importer import text_proto
from xla_backend.importer.bindings import signature_attributes
from xla_backend.importer.types import DynamicShapeError, read_shape
from xla_backend.support.errors import UnsupportedError
from xla_backend.support.protobuf import (
    integer_field,
    map_messages,
    message_field,
    read_integer,
    read_integers,
    read_message,
    read_messages,
)

ACCURACY_KEY = "xb.result_accuracy"
"""The frontend attribute that takes an op's `result_accuracy`, as MLIR's text, through the translation."""

# The numbers of fields in xla/service/hlo.proto and xla/xla_data.proto.
_COMPUTATIONS, _PROGRAM_SHAPE, _ALIASES, _DONORS = 3, 4, 8, 18
_INSTRUCTIONS = 2
_OPCODE, _SHAPE, _FRONTEND_ATTRIBUTES, _RESULT_ACCURACY = 2, 3, 68, 91
_PARAMETERS, _RESULT = 1, 2
_ELEMENT_TYPE, _TUPLE_SHAPES = 2, 4
_ENTRIES = 1
_MAP_KEY, _MAP_VALUE = 1, 2
_ALIAS_RESULT_PATH, _ALIAS_PARAMETER, _ALIAS_PARAMETER_PATH = 1, 2, 3
_DONOR_PARAMETER, _DONOR_PARAMETER_PATH = 1, 2
_TOLERANCE = 2
_ATOL, _RTOL, _ULPS = 1, 2, 3
# And of element types.
_TUPLE, _TOKEN, _S1, _U1 = 13, 17, 30, 31

_WITHOUT_ACCURACY = re.compile(
    b"|".join(message_field(_OPCODE, x) for x in b"acos acosh asin asinh atanh cosh erf sinh".split())
)
"""Finds the opcodes that may ask for an accuracy in HLO, and not in MHLO."""

_MESSAGES_BY_FIRST_FIELD = {
    "hlo": ".xla.HloSnapshot",
    "hlo_module": ".xla.HloProto",
    "name": ".xla.HloModuleProto",
}

Path = tuple[int, ...]
"""The place of an array in nested tuples."""


def _leaves(shape: bytes, path: Path = ()) -> Iterator[tuple[Path, int]]:
    """The path and the element type of each array and token."""
    element_type = read_integer(shape, _ELEMENT_TYPE)
    if element_type != _TUPLE:
        yield path, element_type
    for index, element in enumerate(read_messages(shape, _TUPLE_SHAPES)):
        yield from _leaves(element, (*path, index))


def _holds(instruction: bytes, element_type: int) -> bool:
    """Whether the result has this element type. Searching the bytes first spares reading nearly all."""
    return integer_field(_ELEMENT_TYPE, element_type) in instruction and any(
        found == element_type for _, found in _leaves(read_message(instruction, _SHAPE))
    )


def _accuracy_text(tolerance: bytes) -> str:
    atol, rtol = (struct.unpack("<d", read_message(tolerance, x) or bytes(8))[0] for x in (_ATOL, _RTOL))
    limits = f"atol = {atol:.17e}, rtol = {rtol:.17e}, ulps = {read_integer(tolerance, _ULPS)}"
    return f"#stablehlo.result_accuracy<{limits}, mode = #stablehlo.result_accuracy_mode<TOLERANCE>>"


def _fit_instruction(instruction: bytes) -> bytes:
    """An instruction that survives the translation. An appended field overrides or joins the old one."""
    if _holds(instruction, _S1) or _holds(instruction, _U1):
        raise UnsupportedError("StableHLO has no ops on s1 and u1: use pred, or a wider integer")
    if _holds(instruction, _TOKEN) and read_message(instruction, _OPCODE) == b"copy":
        return instruction + message_field(_OPCODE, b"opt-barrier")  # MHLO's copy takes no token.
    accuracy = read_message(instruction, _RESULT_ACCURACY) if _WITHOUT_ACCURACY.search(instruction) else b""
    if tolerance := read_message(accuracy, _TOLERANCE):
        key = message_field(_MAP_KEY, ACCURACY_KEY.encode())
        value = message_field(_MAP_VALUE, _accuracy_text(tolerance).encode())
        return instruction + message_field(_FRONTEND_ATTRIBUTES, message_field(_ENTRIES, key + value))
    return instruction


def _array_numbers(leaves: list[tuple[Path, int]]) -> dict[Path, int]:
    """Each array's number once the translation has flattened tuples. A token has no memory to give."""
    return {path: number for number, (path, element_type) in enumerate(leaves) if element_type != _TOKEN}


def _have_one_size(first: ir.Type, second: ir.Type) -> bool:
    """Whether two arrays take as many bytes here. XLA packs narrow elements and allocates for bounds."""
    try:
        return read_shape(first).byte_size == read_shape(second).byte_size
    except DynamicShapeError:
        return False


def _copy_donations(proto: bytes, module: ir.Module) -> None:
    """Give `input_output_alias` and `buffer_donor` to the entry's arguments, as JAX would spell them."""
    aliases, donors = (read_messages(read_message(proto, x), _ENTRIES) for x in (_ALIASES, _DONORS))
    if not aliases and not donors:
        return
    signature = read_message(proto, _PROGRAM_SHAPE)
    shapes = enumerate(read_messages(signature, _PARAMETERS))
    arguments = _array_numbers([leaf for number, shape in shapes for leaf in _leaves(shape, (number,))])
    results = _array_numbers(list(_leaves(read_message(signature, _RESULT))))

    def argument_of(entry: bytes, parameter_field: int, path_field: int) -> int | None:
        return arguments.get((read_integer(entry, parameter_field), *read_integers(entry, path_field)))

    main = ir.SymbolTable(module.operation)["main"]
    takers: dict[int | None, int | None] = {}
    for donor in donors:
        takers[argument_of(donor, _DONOR_PARAMETER, _DONOR_PARAMETER_PATH)] = None
    for alias in aliases:
        result = results.get(tuple(read_integers(alias, _ALIAS_RESULT_PATH)))
        takers[argument_of(alias, _ALIAS_PARAMETER, _ALIAS_PARAMETER_PATH)] = result
    attributes = [{x.name: x.attr for x in entry} for entry in signature_attributes(main, "arg_attrs")]
    for argument, result in takers.items():
        if argument is None:
            continue
        if result is not None and _have_one_size(main.type.inputs[argument], main.type.results[result]):
            number = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), result)
            attributes[argument]["tf.aliasing_output"] = number
        else:
            attributes[argument]["jax.buffer_donor"] = ir.BoolAttr.get(True)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def _module_proto(source: str | bytes) -> bytes:
    if isinstance(source, str):
        first_field = text_proto.first_field(source)
        if first_field not in _MESSAGES_BY_FIRST_FIELD:
            return _hlo.hlo_module_from_text(source).as_serialized_hlo_module_proto()
        source = text_proto.as_binary(source, _MESSAGES_BY_FIRST_FIELD[first_field])
    # A module's first field is its name, which does not start as a message does.
    while (first := read_message(source, 1)).startswith(b"\n"):
        source = first
    return source


def translate(source: str | bytes) -> ir.Module:
    """The module in StableHLO, with MHLO for the ops that it lacks. A malformed one may abort the process."""
    proto = _module_proto(source)
    fitted = map_messages(proto, _COMPUTATIONS, lambda x: map_messages(x, _INSTRUCTIONS, _fit_instruction))
    module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(fitted))
    _copy_donations(proto, module)
    return module
