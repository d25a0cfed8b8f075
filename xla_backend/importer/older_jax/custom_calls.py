"""The rules for all targets of custom calls that only older versions of JAX named."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from xla_backend.hlo import ops
from xla_backend.importer.older_jax import ducc_calls, lapack_calls
from xla_backend.importer.scope import Op, Rule, Value, checked
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError


def _enter_or_leave_shards(op: Op) -> Sequence[Value]:
    """How `shard_map` was lowered before Shardy."""
    if [operand.shape for operand in op.operands] != op.shapes:
        raise UnsupportedError("it is for several devices: lower the function again, and run it through JAX")
    return op.operands


def _refuse_callback(op: Op) -> NoReturn:
    raise InvalidArgumentError("it calls a Python function of the process that lowered the module")


TARGETS: dict[str, Rule] = {
    **ducc_calls.TARGETS,
    **lapack_calls.TARGETS,
    "SPMDFullToShardShape": _enter_or_leave_shards,
    "SPMDShardToFullShape": _enter_or_leave_shards,
    "mhlo.tan": checked(lambda op: ops.elementwise("tan", *op.operands)),
    "xla_python_cpu_callback": _refuse_callback,
    "xla_python_gpu_callback": _refuse_callback,
}
