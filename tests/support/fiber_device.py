"""A device on the LLVM road that has its own memory, address spaces, groups, barriers and shuffles.

The host's processor runs its kernels, with a fiber for each work item: see fibers.c.
"""

import ctypes
import dataclasses
import functools
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

import xla_backend as xb
from codegen.llvm.jit import LoadedCode
from codegen.targets.grid import Atomics, QuickMath
from codegen.targets.host import host_target
from codegen.targets.tensor_cores import TENSOR_CORES, TF32_TENSOR_CORE
from codegen.targets.warpgroups import WARPGROUPS
from stream_executor import StreamExecutor
from transfer import TransferManager
from xla_backend.runtime.device import Device

_ARGUMENT_COUNT = 16
_POISON = 0xFF
"""New memory is NaN to a kernel that reads it too early."""
_FORMATS = "bf16", "f16", "s8", "u8", "tf32"
_launch_lock = threading.Lock()


@functools.cache
def runtime():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fibers.c"), Path(folder, "fibers.so")
        subprocess.run(["gcc", "-O1", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def launch_on_fibers(library, name, addresses, group_count, group_size, subgroup_size):
    function = ctypes.c_void_p(library.address(name))
    table = (ctypes.c_void_p * _ARGUMENT_COUNT)(*addresses)
    with _launch_lock:
        if runtime().fiber_launch(function, table, group_count, group_size, subgroup_size):
            raise RuntimeError(f"only some items of {name} came to a barrier or a shuffle")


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
    def __init__(self, program, executor, object_code, subgroup_size):
        super().__init__(program, executor)
        self.subgroup_size = subgroup_size
        self.runtime = runtime()
        self.library = LoadedCode([object_code], [kernel.name for kernel in program.kernels])

    def launch(self, kernel, arguments):
        addresses = [self.executor.blocks[memory.handle].ctypes.data for memory in arguments]
        launch_on_fibers(
            self.library, kernel.name, addresses, kernel.group_count, kernel.group_size, self.subgroup_size
        )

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
                @fiber_lhs = external global <4 x i32>
                @fiber_rhs = external global <2 x i32>
                @fiber_sums = external global <4 x i32>
                declare void @fiber_mma(i32, i32) convergent
                @fiber_wide_sums = external global <32 x float>
                declare void @fiber_wgmma(i32, i32, i32, ptr) convergent
                declare void @fiber_copy(ptr, ptr, i32)
                declare void @fiber_finish_copies()
                declare float @fiber_exp2(float)
                declare float @fiber_reciprocal(float)
                declare void @fiber_barrier() convergent
                declare i32 @fiber_shuffle(i32, i32) convergent
            """,
            item_id="load i32, ptr @fiber_item",
            group_id="load i32, ptr @fiber_group",
            barrier="call void @fiber_barrier()",
            subgroup_shuffle="call i32 @fiber_shuffle(i32 {value}, i32 {lane})",
        )

    def build(self, program, executor):
        object_code = self.object_code(program.source, executor)
        return FiberExecutable(program, executor, object_code, self.capabilities(executor).subgroup_size)


def _modelled(unit):
    """The unit with the model in fibers.c for its instruction."""

    def call(formats):
        left, right = map(_FORMATS.index, formats)
        sums = "<4 x float>" if unit.sums == "f32" else "<4 x i32>"
        return f"""store <4 x i32> %lhs, ptr @fiber_lhs
            store <2 x i32> %rhs, ptr @fiber_rhs
            store {sums} %sums, ptr @fiber_sums
            call void @fiber_mma(i32 {left}, i32 {right})
            %result = load {sums}, ptr @fiber_sums"""

    return unit._replace(instructions=tuple((formats, call(formats)) for formats, _ in unit.instructions))


def _modelled_wgmma(format, columns, is_transposed, adds):
    sums = f"<{columns // 2} x float>"
    return f"""store <4 x i32> %lhs, ptr @fiber_lhs
        store {sums} {"%sums" if adds else "zeroinitializer"}, ptr @fiber_wide_sums, align 16
        %start = getelementptr [16 x i8], ptr %tiles, i32 %place
        call void @fiber_wgmma(i32 {_FORMATS.index(format)}, i32 {columns}, i32 {is_transposed:d}, ptr %start)
        %result = load {sums}, ptr @fiber_wide_sums, align 16"""


_MODELLED_WARPGROUPS = WARPGROUPS._replace(
    multiply=_modelled_wgmma,
    begin="",
    commit="",
    waits=("", ""),
    settle=lambda count: f"%result = freeze <{count} x float> %sums",
    copy="""%target = getelementptr i8, ptr %tiles, i32 %offset
        call void @fiber_copy(ptr %target, ptr %source, i32 %is_read)""",
    finish_copies="call void @fiber_finish_copies()",
)


class TensorCoreCompiler(FiberCompiler):
    """Has the groups, the costs and the matrix units of an NVIDIA GPU, which fewer items keep busy."""

    def __init__(self, **changes):
        super().__init__()
        self.changes = changes

    def capabilities(self, executor):
        like_gpu = {
            "max_group_size": 256,
            "subgroup_size": 32,
            "parallel_items": 8192,
            "shared_memory_bytes": 48 << 10,
        }
        return dataclasses.replace(super().capabilities(executor), **like_gpu | self.changes)

    def tolerances(self, executor):
        return xb.Tolerances(product_bits=11)

    def schedule_target(self, executor):
        units = tuple(map(_modelled, [*TENSOR_CORES, TF32_TENSOR_CORE]))
        math = QuickMath(*(f"%result = call float @fiber_{x}(float %operand)" for x in QuickMath._fields))
        return dataclasses.replace(
            super().schedule_target(executor), matrix_units=units, quick_math=math, atomics=Atomics()
        )


class HopperCompiler(TensorCoreCompiler):
    """Also has the asynchronous unit."""

    def capabilities(self, executor):
        return dataclasses.replace(
            super().capabilities(executor), shared_memory_bytes=WARPGROUPS.shared_bytes
        )

    def schedule_target(self, executor):
        grid = super().schedule_target(executor)
        return dataclasses.replace(grid, shared_bytes=48 << 10, async_unit=_MODELLED_WARPGROUPS)


def device_with_warpgroups():
    return Device("fibers", FiberExecutor(0), HopperCompiler(), TransferManager())


def device_with_tensor_cores(**changes):
    return Device("fibers", FiberExecutor(0), TensorCoreCompiler(**changes), TransferManager())


BACKEND = xb.Backend(executor=FiberExecutor, compiler=FiberCompiler, executable=FiberExecutable)
