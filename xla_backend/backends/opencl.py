"""The opencl backend. It uses only public names, so it is also an example of a backend.

One that lives outside this package imports them from `xla_backend` itself.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

from stream_executor import DeviceMemory
from stream_executor.opencl.executor import OpenClExecutor, cl
from xla_backend.backends.grid.capabilities import Capabilities
from xla_backend.backends.grid.compiler import KernelCompiler
from xla_backend.backends.grid.executable import KernelExecutable
from xla_backend.backends.grid.program import Kernel, KernelProgram
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.registry import Backend
from xla_backend.runtime.tolerances import Tolerances
from xla_backend.support.errors import InternalError, UnsupportedError
from xla_backend.support.options import Options

_ITEMS_PER_UNIT = 1024
_ITEMS_ON_CPU = 4096
"""Fixed, so that results do not depend on the number of cores."""
_GROUP_SIZE_ON_CPU = 64
"""A CPU's driver saves every item's variables at each barrier. With 256, products are five times slower."""
_MOST_SHARED_BYTES = 48 << 10
_RESERVED_SHARED_BYTES = 256
"""Drivers keep a little local memory for themselves."""


def _rounds_correctly(device: cl.Device) -> bool:
    return bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


class _GroupTooLargeError(UnsupportedError):
    """A built kernel runs only in smaller groups than its device does, as when it needs many registers."""

    def __init__(self, kernel: Kernel, limit: int) -> None:
        super().__init__(
            f"the kernel {kernel.name} has groups of {kernel.group_size}, but at most {limit} fit"
        )
        self.limit = limit


class OpenClExecutable(KernelExecutable):
    """Launches the kernels of a program that the driver has built."""

    executor: OpenClExecutor

    def __init__(self, program: KernelProgram, executor: OpenClExecutor, built: Any) -> None:
        super().__init__(program, executor)
        self._kernels = {kernel: cl.Kernel(built, kernel.name) for kernel in program.kernels}
        for kernel, loaded in self._kernels.items():
            limit = loaded.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, executor.device)
            if limit < kernel.group_size:
                raise _GroupTooLargeError(kernel, limit)

    def launch(self, kernel: Kernel, arguments: Sequence[DeviceMemory]) -> None:
        items = kernel.group_count * kernel.group_size
        self.executor.launch(self._kernels[kernel], items, kernel.group_size, arguments)

    def synchronize(self) -> None:
        self.executor.synchronize()


class OpenClCompiler(KernelCompiler):
    """Asks the driver what the device can do, and has it build the source."""

    _group_limit: int | None = None
    """In a copy that compiles one program again, the groups that its kernels turned out to allow."""

    def capabilities(self, executor: Any) -> Capabilities:
        device = executor.device
        extensions = device.extensions.split()
        is_cpu = bool(device.type & cl.device_type.CPU)
        largest_group = min(self._group_limit or device.max_work_group_size, device.max_work_item_sizes[0])
        # Other drivers choose a subgroup's size and members anew for each kernel.
        subgroup_size = device.warp_size_nv if "cl_nv_device_attribute_query" in extensions else 1
        shared_bytes = min(device.local_mem_size, _MOST_SHARED_BYTES) - _RESERVED_SHARED_BYTES
        return Capabilities(
            has_f64="cl_khr_fp64" in extensions,
            has_64_bit_integers=device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
            has_fma=bool(device.single_fp_config & cl.device_fp_config.FMA),
            # On a CPU they are slow, and PoCL can crash on one in a loop that is left from its middle.
            has_cheap_barriers=not is_cpu,
            keeps_subnormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
            max_group_size=min(largest_group, _GROUP_SIZE_ON_CPU) if is_cpu else largest_group,
            shared_memory_bytes=max(shared_bytes, 1024),
            max_kernel_arguments=device.max_parameter_size * 8 // device.address_bits,
            subgroup_size=subgroup_size if subgroup_size <= largest_group else 1,
            parallel_items=_ITEMS_ON_CPU if is_cpu else _ITEMS_PER_UNIT * device.max_compute_units,
        )

    def tolerances(self, executor: Any) -> Tolerances:
        """OpenCL's own bounds hold where the driver cannot be asked to round correctly."""
        return Tolerances(ulps={} if _rounds_correctly(executor.device) else {"divide": 3, "sqrt": 3})

    def run_backend(self, module: Any, executor: Any, options: Options) -> Executable:
        """Compile, and if a kernel turns out too large for its groups, again with smaller ones."""
        try:
            return super().run_backend(module, executor, options)
        except _GroupTooLargeError as error:
            smaller = copy.copy(self)
            smaller._group_limit = error.limit
            if not 0 < smaller.capabilities(executor).max_group_size <= error.limit:
                raise
        return smaller.run_backend(module, executor, options)

    def build(self, program: KernelProgram, executor: Any) -> Executable:
        if not program.kernels:
            return OpenClExecutable(program, executor, None)
        options = ["-w"]
        if _rounds_correctly(executor.device):
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        try:
            with warnings.catch_warnings():
                # Some drivers leave remarks in the log of every build.
                warnings.simplefilter("ignore", cl.CompilerWarning)
                built = cl.Program(executor.context, program.source).build(options)
        except cl.Error as error:
            raise InternalError(f"the OpenCL driver cannot build {program.module.name}: {error}") from None
        return OpenClExecutable(program, executor, built)


BACKEND = Backend(executor=OpenClExecutor, compiler=OpenClCompiler, executable=OpenClExecutable)
