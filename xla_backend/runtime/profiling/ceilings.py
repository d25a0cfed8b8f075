"""Measures the most that a device can do: arithmetic on each of its matrix units, and memory traffic."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from codegen.ir import F32
from codegen.llvm.jit import load_module
from codegen.simd.products.unit_choice import multiply_add
from codegen.targets.host import host_target
from codegen.targets.units import MatrixUnit
from stream_executor.cpu.executor import HostExecutor
from stream_executor.host.thread_pool import shared_thread_pool
from transfer import Literal, Shape, element_type
from transfer.element_type import BF16, F16, ElementType
from xla_backend.hlo import ir, ops
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.opcodes import PRODUCTS
from xla_backend.lowering.types import compute_type
from xla_backend.runtime.device import Device
from xla_backend.runtime.profiling import host_units
from xla_backend.runtime.timings import Site
from xla_backend.runtime.tolerances import Tolerances
from xla_backend.support.options import Options

_MULTIPLYING = PRODUCTS | {"pairwise_fold"}
_TASK_CYCLES = 2_000_000
_MATRIX_SIDES = (128, 512, 2048, 4096)
_SLOW_PRODUCT_SECONDS = 0.01
"""A device that takes this long is busy enough, and the next size could take it 64 times as long."""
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
    device: Device, threads: int | None, function: Callable[..., ir.Instruction], *shapes: Shape
) -> float:
    module = ir.Module(name="ceiling", entry=ops.trace(function, shapes))
    executable = device.compile(module, Options(threads=threads))
    arguments = [device.put(Literal.of(np.ones(x.dimensions, x.element_type.dtype))) for x in shapes]
    return _best_seconds(lambda: device.run(executable, arguments, ())[1].wait())


@functools.cache
def _host_flops(unit: MatrixUnit, threads: int | None = None) -> float:
    """The speed of a unit's instruction on registers, on every thread."""
    pool = shared_thread_pool(threads)
    builder, operations = host_units.busy_task(unit, host_target(), round(_TASK_CYCLES / unit.cycles))
    library = load_module(builder.module)
    # These bytes make a number below 1 in any float format, so sums neither overflow nor become subnormal.
    memory = np.full(host_units.MEMORY_BYTES, 0x3E, np.uint8)
    parallel_for = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(pool.parallel_for)
    task = library.address(builder.function.name)
    tasks = 8 * pool.thread_count
    seconds = _best_seconds(lambda: parallel_for(pool.address, task, memory.ctypes.data, tasks))
    return operations * tasks / seconds


class _ProductKind(NamedTuple):
    """What decides the unit that a device takes for a large product."""

    lhs: ElementType = element_type.F32
    rhs: ElementType = element_type.F32
    result: ElementType = element_type.F32
    precision: str = "DEFAULT"


@functools.cache
def _product_flops(device: Device, threads: int | None, kind: _ProductKind) -> float:
    """The speed of a large product."""
    # Libraries multiply bytes fastest, or only, if both operands lie along the terms.
    terms = [1], [1 if kind.rhs.bits <= 8 else 0]

    def multiply(lhs: ir.Instruction, rhs: ir.Instruction) -> ir.Instruction:
        return ops.dot_general(lhs, rhs, terms, ((), ()), kind.result, kind.precision)

    speeds = []
    for side in _MATRIX_SIDES:
        shapes = (Shape(type, (side, side)) for type in (kind.lhs, kind.rhs))
        seconds = _program_seconds(device, threads, multiply, *shapes)
        speeds.append(2 * side**3 / seconds)
        if seconds > _SLOW_PRODUCT_SECONDS:
            break
    return max(speeds)


def peak_flops(device: Device, threads: int | None = None) -> float:
    """The most f32 operations a second. Off the host, that is the speed of a large matrix product."""
    if isinstance(device.executor, HostExecutor):
        return _host_flops(multiply_add(F32, host_target()).unit, threads)
    return _product_flops(device, threads, _ProductKind())


class Ceiling(NamedTuple):
    """A matrix unit's name, and the most operations a second that it was measured to do."""

    name: str
    flops: float


def _library_ceiling(device: Device, threads: int | None, call: ir.Instruction) -> Ceiling | None:
    """A library does not say which unit it takes, so a call is rated by the types of its two factors."""
    if not call.attributes.flops or len(call.operands) < 2:
        return None
    lhs, rhs = (operand.element_type for operand in call.operands[:2])
    if lhs.is_integer and rhs.is_integer:
        result = element_type.S32
    elif lhs.is_float and rhs.is_float:
        result = lhs if lhs.bits >= 16 else element_type.BF16
    else:
        return None
    name = f"{lhs} library" if lhs is rhs else f"{lhs} by {rhs} library"
    return Ceiling(name, _product_flops(device, threads, _ProductKind(lhs, rhs, result)))


def _unit_ceiling(device: Device, threads: int | None, site: Site) -> Ceiling | None:
    """The ceiling of the unit that a site's products run on, if it has any."""
    step = site.instruction
    if step is None or step.opcode in ("case", "while"):
        return None
    if step.opcode == "native_call":
        return _library_ceiling(device, threads, step)
    products = [x for body in step.computations for x in body.walk() if x.opcode in _MULTIPLYING]
    if not products:
        return None
    product = max(products, key=flops_of)
    sums = product.result_shapes[0].element_type
    unit = site.unit or multiply_add(compute_type(sums), host_target()).unit
    if isinstance(device.executor, HostExecutor):
        return Ceiling(unit.name, _host_flops(unit, threads))
    if site.unit:
        types = [x.element_type for x in product.operands]
        if product.opcode == "pairwise_fold":
            types = [x for x in types if x in (BF16, F16)][:1] * 2
        kind = _ProductKind(types[0], types[1], sums)
    else:
        may_narrow = device.compiler.tolerances(device.executor).product_bits < Tolerances().product_bits
        kind = _ProductKind(sums, sums, sums, "HIGHEST" if may_narrow else "DEFAULT")
    return Ceiling(unit.name, _product_flops(device, threads, kind))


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


class Ceilings(NamedTuple):
    """All that a profile rates its kernels against."""

    flops: float
    bandwidth: float
    units: Sequence[Ceiling | None]
    """One for each site."""


def measure(device: Device, threads: int | None, sites: Sequence[Site]) -> Ceilings:
    """The ceilings for a program's sites. Each is measured once in a process."""
    units = [_unit_ceiling(device, threads, site) for site in sites]
    return Ceilings(peak_flops(device, threads), bandwidth(device, threads), units)
