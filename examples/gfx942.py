"""Compiles a program's kernels for AMD's gfx942 (MI300), and links them into a code object.

    python examples/gfx942.py model.mlir model.hsaco

It needs LLVM's linker, ld.lld, of version 19 or later. The kernels have NEVER RUN on an AMD GPU, and there is
no driver here: a whole backend would add HIP's memory calls, and a `KernelExecutable` that launches them.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import xla_backend as xb
from stream_executor import StreamExecutor

NO_DRIVER = "gfx942 has no driver here, so it only compiles"
TARGET = xb.LlvmTarget(
    triple="amdgcn-amd-amdhsa",
    cpu="gfx942",
    optimize=True,  # Only the optimiser works out which address space each access is in.
    calling_convention="amdgpu_kernel",
    attributes='"amdgpu-flat-work-group-size"="{group_size},{group_size}"',
    global_space=1,
    shared_space=3,
    private_space=5,
    group_id="call i32 @llvm.amdgcn.workgroup.id.x()",
    item_id="call i32 @llvm.amdgcn.workitem.id.x()",
    barrier="""
        fence syncscope("workgroup") release
        call void @llvm.amdgcn.s.barrier()
        fence syncscope("workgroup") acquire
    """,
    subgroup_shuffle="""
        shl i32 {lane}, 2
        call i32 @llvm.amdgcn.ds.bpermute(i32 {previous}, i32 {value})
    """,
)


class Gfx942Compiler(xb.LlvmCompiler):
    def capabilities(self, executor):
        return xb.Capabilities(subgroup_size=64, shared_memory_bytes=64 << 10)

    def llvm_target(self, executor):
        return TARGET

    def build(self, program, executor):
        return Listing(program)


class Listing(xb.Executable):
    """A program that can be read, but not run."""

    def __init__(self, program):
        super().__init__(program.module)
        self.source = program.source

    def text(self, stage):
        return self.source if stage == "kernel" else super().text(stage)

    def execute(self, stream, arguments, results):
        raise xb.UnsupportedError(NO_DRIVER)


class AbsentDevice(StreamExecutor):
    """Compiling needs an executor, but never touches its memory."""

    def allocate_raw(self, *_):
        raise xb.UnsupportedError(NO_DRIVER)

    free_raw = copy_to_device = copy_to_host = allocate_raw


BACKEND = xb.Backend(executor=AbsentDevice, compiler=Gfx942Compiler, executable=Listing)


def find_linker():
    names = ["ld.lld", *(f"ld.lld-{version}" for version in range(30, 18, -1))]
    return next(filter(None, map(shutil.which, names)), None)


def write_code_object(output, function_or_module, *example_args):
    """Write the shared object that `hipModuleLoad` takes, and return its LLVM IR."""
    linker = find_linker()
    if linker is None:
        raise xb.UnsupportedError("ld.lld is not installed")
    xb.register_backend("gfx942", BACKEND)
    source = xb.compile(function_or_module, *example_args, platform="gfx942").text("kernel")
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        Path(file.name).write_bytes(Gfx942Compiler().object_code(source, None))
        subprocess.run([linker, "-shared", "--no-undefined", file.name, "-o", output], check=True)
    return source


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path, help="StableHLO or HLO")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    try:
        write_code_object(arguments.output, arguments.program)
    except (xb.Error, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
