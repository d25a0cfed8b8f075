"""The four classes of the acme platform. The docstrings of their bases give each method's contract."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import stream_executor
import transfer
import xla_backend as xb
from stream_executor import DeviceMemory

from . import driver

# A GPU runs a kernel once for each group. This device has a single core, so a loop does that.
_LAUNCHER = """
define void @launch_{kernel.name}({pointers}) {{
entry:
  br label %test
test:
  %group = phi i32 [0, %entry], [%next, %run]
  %remains = icmp ult i32 %group, {kernel.group_count}
  br i1 %remains, label %run, label %done
run:
  store i32 %group, ptr @group
  call void @{kernel.name}({pointers})
  %next = add i32 %group, 1
  br label %test
done:
  ret void
}}
"""


def _launcher(kernel: xb.Kernel) -> str:
    pointers = ", ".join(f"ptr %p{number}" for number in range(kernel.argument_count))
    return _LAUNCHER.format(kernel=kernel, pointers=pointers)


class AcmeExecutor(stream_executor.StreamExecutor):
    """The device's memory. These methods may block: a stream calls them on a thread of its own."""

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.device = driver.Device()

    def allocate_raw(self, size: int) -> int:
        return self.device.allocate(size)

    def free_raw(self, handle: int) -> None:
        self.device.free(handle)

    def copy_to_device(self, destination: DeviceMemory, source: np.ndarray) -> None:
        self.device.write(destination.handle, source)

    def copy_to_host(self, destination: np.ndarray, source: DeviceMemory) -> None:
        self.device.read(source.handle, destination)


class AcmeTransferManager(transfer.TransferManager):
    def choose_layout(self, shape: transfer.Shape) -> transfer.Layout:
        """Generated kernels need dense, row-major arrays. Tiles and padding are for library calls."""
        return transfer.Layout()


class AcmeExecutable(xb.KernelExecutable):
    """The base class runs a program's loops and branches, and keeps its constants and temporaries."""

    executor: AcmeExecutor

    def __init__(self, program: xb.KernelProgram, executor: AcmeExecutor, object_code: bytes) -> None:
        super().__init__(program, executor)
        self._code = driver.Code(object_code, [f"launch_{kernel.name}" for kernel in program.kernels])

    def launch(self, kernel: xb.Kernel, arguments: Sequence[DeviceMemory]) -> None:
        self.executor.device.run(self._code, f"launch_{kernel.name}", [x.handle for x in arguments])

    def synchronize(self) -> None:
        """Nothing is left to wait for, since this device's launches block."""


class AcmeCompiler(xb.LlvmCompiler):
    """The base class optimises, fuses and schedules a program, and prints its kernels as LLVM IR."""

    def capabilities(self, executor: Any) -> xb.Capabilities:
        return xb.Capabilities(max_group_size=1, parallel_items=1)

    def llvm_target(self, executor: Any) -> xb.LlvmTarget:
        return xb.LlvmTarget(
            triple=driver.TRIPLE,
            cpu=driver.CPU,
            features=driver.FEATURES,
            declarations="@group = internal global i32 0",
            group_id="load i32, ptr @group",
        )

    def build(self, program: xb.KernelProgram, executor: Any) -> xb.Executable:
        source = program.source + "".join(map(_launcher, program.kernels))
        object_code = self.object_code(source, executor)
        if self.llvm_target(executor).triple != driver.TRIPLE:
            raise xb.UnsupportedError(f"the driver runs only code for {driver.TRIPLE}")
        return AcmeExecutable(program, executor, object_code)


BACKEND = xb.Backend(
    executor=AcmeExecutor,
    compiler=AcmeCompiler,
    executable=AcmeExecutable,
    transfer_manager=AcmeTransferManager,
)
