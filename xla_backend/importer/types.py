"""MLIR's types and locations as ours."""

from __future__ import annotations

import re

from jaxlib.mlir import ir

from transfer.element_type import C64, C128, ELEMENT_TYPES, PRED, S64, ElementType, Kind
from transfer.shape import TOKEN_SHAPE, Shape
from xla_backend.hlo.locations import as_called, in_scope
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

_LARGEST_BYTE_SIZE = 2**62


class DynamicShapeError(UnsupportedError):
    """A type has a dimension of unknown size."""


def _spelling(element_type: ElementType) -> str:
    """MLIR's name for an element type."""
    if element_type.name == "s1":
        return "si1"  # `i1` is the predicate.
    if element_type.is_integer:
        return f"{'ui' if element_type.kind is Kind.UNSIGNED else 'i'}{element_type.bits}"
    special = {PRED: "i1", C64: "complex<f32>", C128: "complex<f64>"}
    prefix, _, rest = element_type.name.partition("e")
    return special.get(element_type) or (f"{prefix}E{rest.upper()}" if rest else prefix)


SPELLINGS = {x: _spelling(x) for x in ELEMENT_TYPES.values() if x.bits}
_BY_SPELLING = {spelling: x for x, spelling in SPELLINGS.items()} | {"index": S64}


def read_element_type(mlir_type: ir.Type) -> ElementType:
    try:
        return _BY_SPELLING[str(mlir_type)]
    except KeyError:
        raise UnsupportedError(f"the element type {mlir_type} is not supported") from None


def read_shape(mlir_type: ir.Type) -> Shape:
    if isinstance(mlir_type, ir.RankedTensorType):
        if not mlir_type.has_static_shape:
            raise DynamicShapeError(f"the size of {mlir_type} is not known at compile time")
        if mlir_type.encoding is not None and "sparse" in str(mlir_type.encoding):
            raise UnsupportedError(f"the sparse type {mlir_type} is not supported")
        shape = Shape(read_element_type(mlir_type.element_type), tuple(mlir_type.shape))
        if shape.byte_size > _LARGEST_BYTE_SIZE:
            raise InvalidArgumentError(f"{mlir_type} is too large to address")
        return shape
    if isinstance(mlir_type, ir.TupleType):
        return Shape.tuple_of(read_shape(mlir_type.get_type(index)) for index in range(mlir_type.num_types))
    if str(mlir_type) == "!stablehlo.token":
        return TOKEN_SHAPE
    if future := re.fullmatch(r"!stablehlo\.future<(tensor<[^,]*>)>", str(mlir_type)):
        return read_shape(ir.Type.parse(future[1]))  # Whatever is started is done at once.
    raise UnsupportedError(f"the type {mlir_type} is not supported")


class LocationCache(dict[ir.Location, str]):
    """The innermost `file:line` of each location, in its scope. JAX leaves its own frames out of them.

    Each step into a location makes an object, which is slow, so this takes as few as it can.
    """

    def __init__(self) -> None:
        self._frames: dict[ir.Location, str] = {}
        """The first line of each callee that is part of a traceback, and none for an op that JAX inlined."""

    def __missing__(self, location: ir.Location) -> str:
        line = self[location] = self._read(location)
        return line

    def _frame(self, callee: ir.Location) -> str:
        frame = self._frames.get(callee)
        if frame is None:
            kind = type(callee)
            place = callee.child_loc if kind is ir.NameLoc else callee
            frame = self._read(place) if type(place) is ir.FileLineColLoc else ""
            frame = self._frames[callee] = self._frame(callee.callee) if kind is ir.CallSiteLoc else frame
        return frame

    def _read(self, location: ir.Location) -> str:
        kind = type(location)
        if kind is ir.NameLoc:
            line = self._read(location.child_loc)
            scope = location.name_str.rpartition("/")[0]  # JAX names an op by its scopes and itself.
            return in_scope(line, scope) if scope else line
        if kind is ir.CallSiteLoc:
            callee = location.callee
            # Further frames may be many, and have no scope.
            return self._frame(callee) or as_called(self[callee], self[location.caller])
        if kind is ir.FileLineColLoc:
            filename = location.filename
            return f"{'<module>' if filename == '-' else filename}:{location.start_line}"
        if kind is ir.FusedLoc:
            return next(filter(None, map(self.__getitem__, location.locations)), "")
        return ""
