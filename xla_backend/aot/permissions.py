"""Lets an object use a matrix unit for which it must ask the operating system, and do without if refused."""

from __future__ import annotations

import dataclasses

from codegen.ir import I32, I64, Builder, Function, KernelModule
from codegen.targets.target import Target
from xla_backend.backends.native.program import NativeProgram

_REQUEST_AMX = bytes.fromhex(
    "b89e000000"  # mov eax, SYS_arch_prctl
    "bf23100000"  # mov edi, ARCH_REQ_XCOMP_PERM
    "be12000000"  # mov esi, XFEATURE_XTILEDATA
    "0f05"  # syscall
    "c3"  # ret
)
_REQUESTS = {("amx", "linux"): _REQUEST_AMX}
"""By permission and system, a function that returns 0 if it is granted.

It is machine code, since llvmlite assembles only for the processor that it runs on.
"""


def _system(target: Target) -> str:
    return target.triple.split("-")[2]


def with_obtainable_units(target: Target) -> Target:
    """The target without the units for which an object cannot ask its system."""
    units = (
        x for x in target.matrix_units if not x.tiles or (x.tiles.permission, _system(target)) in _REQUESTS
    )
    return dataclasses.replace(target, matrix_units=tuple(units))


def after_refusal(target: Target) -> Target:
    """The target without the units that need permission."""
    return dataclasses.replace(target, matrix_units=tuple(x for x in target.matrix_units if not x.tiles))


def needs_permission(program: NativeProgram) -> bool:
    return bool(program.unit and program.unit.tiles)


def _request(module: KernelModule, permission: str) -> Function:
    builder = Builder(module, "ask_permission", [], I64)
    builder.function.machine_code = _REQUESTS[permission, _system(module.target)]
    return builder.function


def asking_first(permitted: NativeProgram, refused: NativeProgram) -> NativeProgram:
    """A program that runs one of two from the same module. It asks at each call, as it can keep no answer."""
    assert permitted.unit and permitted.unit.tiles
    module = permitted.kernels
    builder = Builder(module, "choose", permitted.entry.parameter_types, I32)
    with builder.if_(builder.call(module.once(_request, permitted.unit.tiles.permission)).eq(0)):
        builder.return_(builder.call(permitted.entry, *builder.parameters))
    builder.return_(builder.call(refused.entry, *builder.parameters))
    return dataclasses.replace(
        permitted,
        entry=builder.function,
        shared_bytes=max(permitted.shared_bytes, refused.shared_bytes),
        private_bytes=max(permitted.private_bytes, refused.private_bytes),
    )
