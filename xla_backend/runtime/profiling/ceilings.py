"""Measures the most arithmetic and the most memory traffic that a device can do."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable

import numpy as np

from codegen.ir import F32, I64, POINTER, Builder, KernelModule
from codegen.llvm.jit import load_module
from codegen.targets.host import host_target
from stream_executor.cpu.executor import HostExecutor
from stream_executor.host.thread_pool import shared_thread_pool
from transfer import Literal, Shape, element_type
from xla_backend.hlo import ir, ops
from xla_backend.runtime.device import Device
from xla_backend.support.options import Options

_STEPS, _CHAINS = 200_000, 12
_MATRIX_SIDES = (128, 512, 2048)
_SLOW_PRODUCT_SECONDS = 0.01
"""A device that takes this long is busy enough, and the next size would take it 64 times as long."""
_MOST_RUNS, _MOST_SECONDS = 6, 1.0
_TRAFFIC_PER_RUN = 1 << 27
LARGE_ARRAY_BYTES = 1 << 28
"""The size of an array that no cache holds."""


def _best_seconds(run: Callable[[], object]) -> float:
    """The shortest time of a few runs. The first may include compiling, so there are at least two."""
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times[1:]) < _MOST_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _program_seconds(
    device: Device, threads: int | None, function: Callable[..., ir.Instruction], shape: Shape
) -> float:
    module = ir.Module(name="ceiling", entry=ops.trace(function, [shape]))
    executable = device.compile(module, Options(threads=threads))
    argument = device.put(Literal.of(np.ones(shape.dimensions, np.float32)))
    return _best_seconds(lambda: device.run(executable, [argument], ())[1].wait())


def _host_flops(threads: int | None) -> float:
    """The speed of independent multiply-adds in registers, on every thread."""
    target = host_target()
    pool = shared_thread_pool(threads)
    builder = Builder(KernelModule(target), "multiply_adds", [POINTER, I64, I64], exported=True)
    memory = builder.parameters[0]
    type = F32.with_lanes(target.lanes(4))
    factor = builder.load(type, memory)
    chains = [builder.variable(chain, type) for chain in range(_CHAINS)]
    with builder.loop(0, _STEPS):
        for chain in chains:
            chain.set(builder.multiply_add(factor, chain.value, factor))
    builder.store(sum((chain.value for chain in chains), factor), memory, type.lanes)
    library = load_module(builder.module)
    numbers = np.full(2 * type.lanes, 0.5, np.float32)
    parallel_for = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(pool.parallel_for)
    task = library.address(builder.function.name)
    tasks = 8 * pool.thread_count
    seconds = _best_seconds(lambda: parallel_for(pool.address, task, numbers.ctypes.data, tasks))
    return 2 * type.lanes * _CHAINS * _STEPS * tasks / seconds


@functools.cache
def peak_flops(device: Device, threads: int | None = None) -> float:
    """The most f32 operations a second. Off the host, that is the speed of a large matrix product."""
    if isinstance(device.executor, HostExecutor):
        return _host_flops(threads)
    speeds = []
    for side in _MATRIX_SIDES:
        shape = Shape(element_type.F32, (side, side))
        seconds = _program_seconds(device, threads, lambda x: ops.dot_general(x, x, ([1], [0])), shape)
        speeds.append(2 * side**3 / seconds)
        if seconds > _SLOW_PRODUCT_SECONDS:
            break
    return max(speeds)


@functools.cache
def bandwidth(device: Device, threads: int | None = None, array_bytes: int = LARGE_ARRAY_BYTES) -> float:
    """The bytes a second, read plus written, of updating an array of this size again and again."""
    trips = max(4, _TRAFFIC_PER_RUN // array_bytes)

    def updates(array: ir.Instruction) -> ir.Instruction:
        shapes = [Shape(element_type.S32), array.shape]
        condition = ops.trace(lambda trip, _: ops.compare(trip, "LT", trips), shapes)
        body = ops.trace(lambda *carries: [ops.elementwise("add", x, 1) for x in carries], shapes)
        loop = ops.while_(condition, body, [ops.constant(0, element_type.S32), array])
        return ops.get_tuple_element(loop, 1)

    seconds = _program_seconds(device, threads, updates, Shape(element_type.F32, (array_bytes // 4,)))
    return 2 * array_bytes * (trips + 1) / seconds
