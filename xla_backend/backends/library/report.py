"""Tells users which ops do not run on their device, and what that makes it transfer."""

from __future__ import annotations

import collections
import logging
from collections.abc import Iterator, Sequence

from xla_backend.backends.library.placement import CPU, working_ops
from xla_backend.backends.library.steps import Part, Steering, StepBlock, Transfer
from xla_backend.hlo import opcodes
from xla_backend.hlo.ir import Instruction
from xla_backend.support.errors import UnsupportedError

_logger = logging.getLogger("xla_backend")


def _describe(op: Instruction) -> str:
    return f"{op.name!r}, a {op!r}" if op.opcode == "custom_call" else repr(op)


def refuse(platform: str, lacking: Sequence[Instruction], has_fallback: bool) -> None:
    """Raise an error if one of the ops that the device lacks has nowhere else to run."""
    for op in lacking:
        if opcodes.is_own(op.opcode):
            raise UnsupportedError(f"platform {platform} does not support its own op {op!r}")
    if lacking and not has_fallback:
        others = ", ".join(sorted({op.name for op in lacking} - {lacking[0].name}))
        raise UnsupportedError(
            f"platform {platform} cannot run {_describe(lacking[0])}"
            + (f" (other such ops here: {others})" if others else "")
            + ": set XLA_BACKEND_CPU_FALLBACK=1 to run such ops on the cpu backend"
        )


def _lines(step: Part | Transfer | Steering) -> Iterator[str]:
    if isinstance(step, Steering):
        yield f"the host steers {step.op!r}"
    elif isinstance(step, Part):
        yield from (f"on {step.side.name}: {_describe(op)}" for op in working_ops(step.ops))
    else:
        for value, _ in step.outputs:
            maker = value.operands[0] if value.opcode == "get_tuple_element" else value
            where = f" at {maker.location}" if maker.location else ""
            if value.shape.byte_size:
                yield f"transfer to {step.side.name}: {value.shape} from {maker.name}{where}"


def _cpu_ops(block: StepBlock) -> list[Instruction]:
    parts = [step for _, step in block.walk() if isinstance(step, Part) and step.side.name == CPU]
    return [op for part in parts for op in working_ops(part.ops)]


def _summary(name: str, platform: str, block: StepBlock) -> str:
    steps = [step for _, step in block.walk()]
    parts = collections.Counter(step.side.name for step in steps if isinstance(step, Part))
    sizes = [x.shape.byte_size for step in steps if isinstance(step, Transfer) for x, _ in step.outputs]
    return (
        f"{name}: parts on {platform} {parts[platform]}, parts on cpu {parts[CPU]}, "
        f"ops on cpu {len(_cpu_ops(block))}, transfers {sum(map(bool, sizes))} ({sum(sizes)} bytes)"
    )


def describe(name: str, platform: str, block: StepBlock) -> str:
    """Every op and transfer in order, as comments. What is in a loop counts once."""
    lines = ["  " * depth + line for depth, step in block.walk() for line in _lines(step)]
    return "".join(f"// {line}\n" for line in [_summary(name, platform, block), *lines])


def log(name: str, platform: str, block: StepBlock) -> None:
    """One warning for a program that uses the cpu, and each of its ops there and transfers as information."""
    if not (on_cpu := _cpu_ops(block)):
        return
    names = ", ".join(sorted({op.name for op in on_cpu}))
    _logger.warning("%s; the cpu runs %s", _summary(name, platform, block), names)
    if not _logger.isEnabledFor(logging.INFO):
        return
    for _, step in block.walk():
        if isinstance(step, Transfer) or (isinstance(step, Part) and step.side.name == CPU):
            for line in _lines(step):
                _logger.info("%s: %s", name, line)
