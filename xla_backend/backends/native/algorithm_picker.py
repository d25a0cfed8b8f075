"""Picks each convolution call's algorithm for a CPU: by the heuristic, or on request by timing.

Only timing needs the DNN library, so only that imports it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from codegen.simd.convolution.algorithms import rank_algorithms, unit_of
from codegen.targets.target import Target
from codegen.targets.units import WIDE, UnitUse
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo.ir import Instruction
from xla_backend.lowering import types
from xla_backend.lowering.convolution import geometry_of
from xla_backend.lowering.products import formats_of, keeps_subnormals
from xla_backend.passes.base import RewritePass
from xla_backend.support.files import private_folder, write_privately

if TYPE_CHECKING:
    from stream_executor.dnn import Operation


@functools.cache
def _fastest(operation: Operation, excluded: tuple[str, ...], folder: Path | None) -> str:
    """Times the algorithms here: once in a process, and with a folder once for all that share it."""
    from stream_executor.dnn import Handle

    with Handle() as handle:
        key = repr((operation, excluded, handle.version, handle.newest_device))
        name = f"convolution-{hashlib.sha256(key.encode()).hexdigest()}"
        if folder:
            with contextlib.suppress(OSError, UnicodeError), private_folder(folder) as private:
                with open(name, opener=functools.partial(os.open, dir_fd=private)) as file:
                    return handle.choose_algorithm(operation, file.read(), excluded_notes=excluded).algorithm
        fastest = handle.find_algorithms(operation, excluded_notes=excluded)[0].algorithm
    if folder:
        with contextlib.suppress(OSError), private_folder(folder) as private:
            write_privately(private, name, fastest.encode())
    return fastest


def unit_of_call(call: Instruction, target: Target) -> UnitUse:
    """The unit on which a convolution call would run as a matrix product."""
    sums = types.register_type(calls.result_type(call))
    return unit_of(geometry_of(call), sums, formats_of(call), keeps_subnormals(call), target)


@dataclass(frozen=True)
class AlgorithmPicker(RewritePass):
    """Gives an algorithm to each convolution call that has none."""

    target: Target
    allows_winograd: bool = False
    """Even then, a convolution that asks for more than the default precision does without."""
    is_timed: bool = False
    """Whether to time the candidates on this machine. Integers and matrix units go by the heuristic."""
    cache_dir: Path | str | None = None

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if instruction.opcode != "convolution_call" or instruction.attributes.convolution.algorithm:
            return None
        config = instruction.attributes.convolution
        element_type = calls.result_type(instruction)
        excluded = [] if self.allows_winograd and config.precision == "DEFAULT" else ["winograd"]
        type = types.register_type(element_type)
        geometry = geometry_of(instruction)
        use = unit_of_call(instruction, self.target)
        if self.is_timed and element_type.is_float and use.formats == WIDE:
            from xla_backend.backends.dnn_operations import operation_of

            folder = Path(self.cache_dir) if self.cache_dir else None
            fastest = _fastest(operation_of(instruction), tuple(excluded), folder)
            return calls.changed(instruction, algorithm=fastest)
        data = "x" if instruction.name == calls.BACKWARD_INPUT else "y"
        is_channels_last = config.order(data)[1] == len(config.x_order) - 1
        if self.target.saves_memory and instruction.operands[1].opcode not in ("constant", "parameter"):
            # It would decode the whole filter into the workspace.
            excluded.append("direct")
        ranked = rank_algorithms(geometry, type, use, is_channels_last, self.target)
        return calls.changed(instruction, algorithm=next(x for x in ranked if x not in excluded))
