"""The calls of the library DUCC with which JAX did FFTs on CPUs until early 2024, as `fft` ops.

A call's first operand is a FlatBuffers table that describes the transform. JAX always transformed the last
axes, and scaled as `fft` does.
"""

from __future__ import annotations

import functools
import struct

from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.importer.scope import Op, Rule, checked
from xla_backend.support.errors import InvalidArgumentError


def _number(data: bytes, code: str, position: int) -> int:
    if not 0 <= position <= len(data) - struct.calcsize(code):
        raise InvalidArgumentError("its descriptor is malformed")
    return struct.unpack_from(f"<{code}", data, position)[0]


def _field(data: bytes, number: int) -> int | None:
    """Where a field of the table is, or None if it is zero and was left out."""
    table = _number(data, "I", 0)
    offsets, entry = table - _number(data, "i", table), 4 + 2 * number
    offset = _number(data, "H", offsets + entry) if entry < _number(data, "H", offsets) else 0
    return table + offset if offset else None


def _transform(op: Op, axes_field: int) -> Instruction:
    descriptor, operand = bytes(op.known_integers(0)), op.operands[1]
    axes, forward = _field(descriptor, axes_field), _field(descriptor, axes_field + 1)
    if axes is None:
        raise InvalidArgumentError("its descriptor names no axes")
    axis_count = _number(descriptor, "I", axes + _number(descriptor, "I", axes))
    if not op.shape.element_type.is_complex:
        return ops.fft(operand, "IRFFT", op.shape.dimensions[-axis_count:])
    is_forward = forward is not None and _number(descriptor, "B", forward)
    kind = "RFFT" if not operand.element_type.is_complex else "FFT" if is_forward else "IFFT"
    return ops.fft(operand, kind, operand.dimensions[-axis_count:])


TARGETS: dict[str, Rule] = {
    "ducc_fft": checked(functools.partial(_transform, axes_field=5)),
    "dynamic_ducc_fft": checked(functools.partial(_transform, axes_field=3)),
}
