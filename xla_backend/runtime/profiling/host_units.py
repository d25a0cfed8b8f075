"""Kernels that keep one matrix unit of this machine as busy as it can be, with no access to memory."""

from __future__ import annotations

from codegen.ir import I8, I32, I64, POINTER, VOID, Builder, KernelModule, Value
from codegen.ir.types import make_type
from codegen.simd.products.register_tiles import unit_ready
from codegen.targets.target import Target
from codegen.targets.units import MatrixUnit

MEMORY_BYTES = 1 << 11
"""What a kernel needs. It reads its operands from the first half, and writes sums to the second."""
_SUMS_OFFSET = MEMORY_BYTES // 2
_TILE_PITCH = 64


def _in_vectors(memory: Value, unit: MatrixUnit, count: int) -> int:
    builder = memory.builder
    lanes = unit.rows * unit.columns
    type = make_type("float" if unit.sums.startswith("f") else "signed", int(unit.sums[1:]), lanes)
    _, text = unit.instructions[0]
    factor = builder.load(I32.with_lanes(lanes) if text else type, memory)
    # Each sum is its own left operand, so that no product is invariant. There are enough to hide the latency.
    chains = [builder.variable(number, type) for number in range(builder.target.vector_registers * 3 // 4)]
    with builder.loop(0, count // len(chains)):
        for chain in chains:
            sums = chain.value
            if text:
                chain.set(builder.spelled(text, type, sums=sums, lhs=sums.bitcast(I32), rhs=factor))
            else:
                chain.set(builder.multiply_add(sums, factor, factor))
    first, *others = (chain.value for chain in chains)
    builder.store(sum(others, first), builder.offset(memory, _SUMS_OFFSET))
    return count - count % len(chains)


def _in_tiles(memory: Value, unit: MatrixUnit, count: int) -> int:
    assert unit.tiles
    builder = memory.builder
    _, text = unit.instructions[0]
    *chains, lhs, rhs = (builder.constant(number, I8) for number in range(unit.tiles.registers))
    pitch = builder.constant(_TILE_PITCH, I64)
    with unit_ready(builder, unit):
        for tile in (*chains, lhs, rhs):
            builder.spelled(unit.tiles.load, VOID, tile=tile, address=memory, pitch=pitch)
        with builder.loop(0, count // len(chains)):
            for sums in chains:
                builder.spelled(text, VOID, sums=sums, lhs=lhs, rhs=rhs)
    return count - count % len(chains)


def busy_task(unit: MatrixUnit, target: Target, count: int) -> tuple[Builder, int]:
    """A task of up to `count` instructions, whose closure is the memory, and the operations that it does."""
    builder = Builder(KernelModule(target), "keep_busy", [POINTER, I64, I64], exported=True)
    issued = (_in_tiles if unit.tiles else _in_vectors)(builder.parameters[0], unit, count)
    return builder, 2 * unit.rows * unit.columns * unit.terms * issued
