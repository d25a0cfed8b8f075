"""A kernel module as an object file that holds its own data, for any target."""

from __future__ import annotations

import hashlib
import struct

import numpy as np

from codegen.ir.nodes import Data, KernelModule
from codegen.llvm import spelling
from codegen.llvm.emitter import FunctionEmitter
from codegen.targets.table import TargetDescription, TargetError
from codegen.targets.target import Target
from xla_backend.backends.cross_compiler import REPORTS_FRAME, LlvmOutput, cross_compile, module_header

# LLVM sees larger data as the marker, the data's number and zeros, which are overwritten in its output.
_LARGEST_PRINTED_DATA = 256
_MARKER = hashlib.sha256(b"data goes here").digest()[:24]
_NUMBER = struct.Struct("<Q")


def _target_bytes(data: Data, target: Target) -> memoryview:
    """The data in the target's byte order."""
    view = memoryview(data.content)
    order = ">" if target.byte_order == "big" else "<"
    items = np.frombuffer(view, f"=u{view.itemsize}").astype(f"{order}u{view.itemsize}", copy=False)
    return items.view(np.uint8).data


def _definition(data: Data, target: Target, placeholder: int | None) -> str:
    size = memoryview(data.content).nbytes
    alignment = memoryview(data.content).itemsize if target.saves_memory else 64
    if placeholder is None:
        content = spelling.byte_array(bytes(_target_bytes(data, target)))
        return f"@{data.name} = internal constant {content}, align {alignment}"
    marker = _MARKER + _NUMBER.pack(placeholder)
    head, tail = f"[{len(marker)} x i8]", f"[{size - len(marker)} x i8]"
    # Being externally initialised keeps LLVM from believing the zeros.
    return (
        f"@{data.name} = internal externally_initialized constant <{{{head}, {tail}}}> "
        f"<{{{spelling.byte_array(marker)}, {tail} zeroinitializer}}>, align {alignment}"
    )


def freestanding_llvm(
    module: KernelModule, description: TargetDescription, placeholders: dict[Data, int] | None = None
) -> str:
    """The module as LLVM IR, which is complete unless some of the data has placeholders."""
    target = module.target
    attributes = "noredzone optsize minsize" if target.saves_code else "noredzone"
    if placeholders is not None:
        attributes += f" {REPORTS_FRAME}"
    parts = [module_header(description)]
    parts += [_definition(data, target, (placeholders or {}).get(data)) for data in module.data]
    parts += [FunctionEmitter(target).function(x, x.exported, attributes) for x in module.functions]
    return "\n\n".join(parts) + "\n"


def freestanding_object(module: KernelModule, description: TargetDescription) -> LlvmOutput:
    """Compile the module, and write its large data into the object."""
    large = [data for data in module.data if memoryview(data.content).nbytes > _LARGEST_PRINTED_DATA]
    text = freestanding_llvm(module, description, {data: number for number, data in enumerate(large)})
    output = cross_compile(description, text, "obj")
    image = memoryview(output.content)
    filled, pieces = [], []
    end = 0
    while (start := output.content.find(_MARKER, end)) >= 0:
        filled.append(_NUMBER.unpack_from(image, start + len(_MARKER))[0])
        content = _target_bytes(large[filled[-1]], module.target)
        pieces += [image[end:start], content]
        end = start + content.nbytes
    if sorted(filled) != list(range(len(large))):
        raise TargetError(f"the objects of {description.triple} do not hold their data as plain bytes")
    return LlvmOutput(b"".join([*pieces, image[end:]]), output.frame_bytes)
