"""The rules for all targets of custom calls that only older versions of JAX named."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NoReturn

from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.importer.older_jax import lapack_calls
from xla_backend.importer.scope import Op, Rule, Value, checked
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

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


def _ducc_fft(op: Op, axes_field: int) -> Instruction:
    """A call of the library DUCC, with which JAX did FFTs on CPUs until early 2024.

    Its first operand is a FlatBuffers table that describes the transform. JAX always transformed the last
    axes, and scaled as `fft` does.
    """
    axis_count, is_forward = _read_descriptor(bytes(op.known_integers(0)), axes_field)
    operand = op.operands[1]
    if not 0 < axis_count <= operand.rank:
        raise InvalidArgumentError(_MALFORMED)
    if not op.shape.element_type.is_complex:
        return ops.fft(operand, "IRFFT", op.shape.dimensions[-axis_count:])
    kind = "RFFT" if not operand.element_type.is_complex else "FFT" if is_forward else "IFFT"
    return ops.fft(operand, kind, operand.dimensions[-axis_count:])


def _enter_or_leave_shards(op: Op) -> Sequence[Value]:
    """How `shard_map` was lowered before Shardy."""
    if [operand.shape for operand in op.operands] != op.shapes:
        raise UnsupportedError("it is for several devices: lower the function again, and run it through JAX")
    return op.operands


def _refuse_callback(op: Op) -> NoReturn:
    raise InvalidArgumentError("it calls a Python function of the process that lowered the module")


TARGETS: dict[str, Rule] = {
    **lapack_calls.TARGETS,
    "SPMDFullToShardShape": _enter_or_leave_shards,
    "SPMDShardToFullShape": _enter_or_leave_shards,
    "ducc_fft": checked(lambda op: _ducc_fft(op, axes_field=5)),
    "dynamic_ducc_fft": checked(lambda op: _ducc_fft(op, axes_field=3)),
    "mhlo.tan": checked(lambda op: ops.elementwise("tan", *op.operands)),
    "xla_python_cpu_callback": _refuse_callback,
    "xla_python_gpu_callback": _refuse_callback,
}
