"""A device on the LLVM road that has its own memory, address spaces, groups, barriers and shuffles.

The host's processor runs its kernels, with a fiber for each work item: see fibers.c.
"""

import ctypes
import functools
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

import xla_backend as xb
from codegen.llvm.jit import LoadedCode
from codegen.targets.host import host_target
from stream_executor import StreamExecutor

_ARGUMENT_COUNT = 16
_POISON = 0xFF
"""New memory is NaN to a kernel that reads it too early."""
_launch_lock = threading.Lock()


@functools.cache
def runtime():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fibers.c"), Path(folder, "fibers.so")
        subprocess.run(["gcc", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


class FiberExecutor(StreamExecutor):
    """A handle is an object that only this executor can turn into bytes."""

    def __init__(self, ordinal):
        super().__init__(ordinal)
        self.blocks = {}

    def allocate_raw(self, size):
        handle = object()
        self.blocks[handle] = np.full(size, _POISON, np.uint8)
        return handle

    def free_raw(self, handle):
        del self.blocks[handle]

    def copy_to_device(self, destination, source):
        self.blocks[destination.handle][: source.size] = source

    def copy_to_host(self, destination, source):
        destination[:] = self.blocks[source.handle][: source.size]


class FiberExecutable(xb.KernelExecutable):
    def __init__(self, program, executor, object_code):
        super().__init__(program, executor)
        self.runtime = runtime()
        self.library = LoadedCode([object_code], [kernel.name for kernel in program.kernels])

    def launch(self, kernel, arguments):
        addresses = [self.executor.blocks[memory.handle].ctypes.data for memory in arguments]
        function = ctypes.c_void_p(self.library.address(kernel.name))
        table = (ctypes.c_void_p * _ARGUMENT_COUNT)(*addresses)
        with _launch_lock:
            if self.runtime.fiber_launch(function, table, kernel.group_count, kernel.group_size):
                raise RuntimeError(f"only some items of {kernel.name} came to a barrier or a shuffle")

    def synchronize(self):
        """Launches block."""


class FiberCompiler(xb.LlvmCompiler):
    def capabilities(self, executor):
        return xb.Capabilities(
            max_group_size=64,
            subgroup_size=8,
            parallel_items=1024,
            shared_memory_bytes=12 << 10,
            max_kernel_arguments=_ARGUMENT_COUNT,
        )

    def llvm_target(self, executor):
        host = host_target()
        return xb.LlvmTarget(
            triple=host.triple,
            cpu=host.cpu,
            features=host.features,
            global_space=1,
            shared_space=3,
            declarations="""
                @fiber_item = external global i32
                @fiber_group = external global i32
                declare void @fiber_barrier() convergent
                declare i32 @fiber_shuffle(i32, i32) convergent
            """,
            item_id="load i32, ptr @fiber_item",
            group_id="load i32, ptr @fiber_group",
            barrier="call void @fiber_barrier()",
            subgroup_shuffle="call i32 @fiber_shuffle(i32 {value}, i32 {lane})",
        )

    def build(self, program, executor):
        return FiberExecutable(program, executor, self.object_code(program.source, executor))


BACKEND = xb.Backend(executor=FiberExecutor, compiler=FiberCompiler, executable=FiberExecutable)
