"""Grid kernels for NVIDIA GPUs: how LLVM IR spells them, and from that to PTX."""

from __future__ import annotations

import dataclasses
import re

from codegen.llvm.grid_target import LlvmTarget
from codegen.llvm.machine_code import ObjectJob, balanced_parts
from codegen.targets.grid import LaunchOverlap, QuickMath
from codegen.targets.target import Target

_PTX_ARCHITECTURES = (80, 86, 89, 90)
"""Those that we ask of LLVM, which aborts on one that PTX 8.0 lacks. A later GPU takes their PTX too."""
_SMALLEST_PART = 8000
"""The fewest characters of LLVM IR that repay the fixed cost of a part."""
_DEFINITION = re.compile(r"^(?:define|declare) [^@\n]*@([\w.]+)|\A@([\w.]+) = private", re.MULTILINE)
_MENTION = re.compile(r"@([\w.]+)")

_NVPTX = LlvmTarget(
    triple="nvptx64-nvidia-cuda",
    features="+ptx80",
    calling_convention="ptx_kernel",
    attributes='"nvvm.reqntid"="{group_size}"',
    global_space=1,
    shared_space=3,
    item_id="call i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
    group_id="call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()",
    barrier="call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)",
    subgroup_shuffle="call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 {value}, i32 {lane}, i32 31)",
)


_ASSEMBLY = 'call void asm sideeffect "{};", "{}~{{memory}}"({})'
_OVERLAP = LaunchOverlap(
    admit=_ASSEMBLY.format("griddepcontrol.launch_dependents", "", ""),
    wait=_ASSEMBLY.format("griddepcontrol.wait", "", ""),
    prefetch="%global = addrspacecast ptr %address to ptr addrspace(1)\n  "
    + _ASSEMBLY.format(
        "cp.async.bulk.prefetch.L2.global [$0], $1", "l,r,", "ptr addrspace(1) %global, i32 %bytes"
    ),
)
_OLDEST_OVERLAPPING = 90
_APPROXIMATION = '%result = call float asm "{}.approx.ftz.f32 $0, $1;", "=f,f"(float %operand)'
QUICK_MATH = QuickMath(exp2=_APPROXIMATION.format("ex2"), reciprocal=_APPROXIMATION.format("rcp"))


def ptx_overlap(architecture: int) -> LaunchOverlap | None:
    """NVIDIA's programmatic dependent launch, if the architecture has it."""
    return _OVERLAP if architecture >= _OLDEST_OVERLAPPING else None


def architecture_suffix(source: str) -> str:
    """An `a` if LLVM IR or PTX has instructions that only one architecture has, and no later one."""
    return "a" if "wgmma.mma_async" in source else ""


def ptx_spelling(architecture: int) -> LlvmTarget:
    """How to spell kernels for an architecture, given as the number in a name such as sm_90."""
    nearest = max(known for known in _PTX_ARCHITECTURES if known <= architecture)
    return dataclasses.replace(_NVPTX, cpu=f"sm_{nearest}")


def ptx_target(architecture: int, index_bits: int = 64) -> Target:
    words = ptx_spelling(architecture)
    return Target(
        triple=words.triple,
        cpu=words.cpu,
        features=words.features,
        index_bits=index_bits,
        has_fma=True,
        has_rounding=True,
        has_half_conversion=True,
        has_bfloat_rounding=True,
    )


def split_kernels(source: str, most_parts: int) -> list[tuple[list[str], str]]:
    """Cut what `emit_grid_llvm` printed into modules of like size. Each comes with its kernels' names."""
    header, *blocks = source.split("\n\n")
    defined = {match[1] or match[2]: block for block in blocks if (match := _DEFINITION.search(block))}
    kernels = [name for name, block in defined.items() if f"define {_NVPTX.calling_convention} " in block]
    count = min(most_parts, 1 + len(source) // _SMALLEST_PART)
    shares = balanced_parts(kernels, count, lambda name: len(defined[name]))

    def module(names: list[str]) -> str:
        needed = list(names)
        for name in needed:
            needed += sorted((set(_MENTION.findall(defined[name])) & defined.keys()).difference(needed))
        return "\n\n".join([header, *(defined[name] for name in needed)])

    return [(names, module(names)) for names in shares]


def emit_ptx(source: str, architecture: int) -> bytes:
    """Compile LLVM IR to PTX. Threads may run this at the same time."""
    target = ptx_target(architecture)
    target = dataclasses.replace(target, cpu=target.cpu + architecture_suffix(source))
    job = ObjectJob(source, target, promote_locals=True)
    job.run(as_text=True)
    return job.result()
