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

_MALFORMED = "its descriptor is malformed"


def _read_descriptor(data: bytes, axes_field: int) -> tuple[int, bool]:
    """How many axes are transformed, and whether forwards, which the next field says."""
    import flatbuffers  # Few modules need it.

    axes_slot = 4 + 2 * axes_field
    try:
        table = flatbuffers.Table(data, flatbuffers.encode.Get(flatbuffers.packer.uoffset, data, 0))
        if not (axes := table.Offset(axes_slot)):
            raise InvalidArgumentError("its descriptor names no axes")
        return table.VectorLen(axes), table.GetSlot(axes_slot + 2, False, flatbuffers.number_types.BoolFlags)
    except (TypeError, struct.error):  # An offset leads before the data, or beyond it.
        raise InvalidArgumentError(_MALFORMED) from None


def _transform(op: Op, axes_field: int) -> Instruction:
    axis_count, is_forward = _read_descriptor(bytes(op.known_integers(0)), axes_field)
    operand = op.operands[1]
    if not 0 < axis_count <= operand.rank:
        raise InvalidArgumentError(_MALFORMED)
    if not op.shape.element_type.is_complex:
        return ops.fft(operand, "IRFFT", op.shape.dimensions[-axis_count:])
    kind = "RFFT" if not operand.element_type.is_complex else "FFT" if is_forward else "IFFT"
    return ops.fft(operand, kind, operand.dimensions[-axis_count:])


TARGETS: dict[str, Rule] = {
    "ducc_fft": checked(functools.partial(_transform, axes_field=5)),
    "dynamic_ducc_fft": checked(functools.partial(_transform, axes_field=3)),
}
