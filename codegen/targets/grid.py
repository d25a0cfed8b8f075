"""What code generation needs to know about a device that runs kernels on a grid of work items."""

from dataclasses import dataclass
from typing import NamedTuple

from codegen.targets.costs import GPU_COSTS, Costs
from codegen.targets.units import AsyncUnit, MatrixUnit


class LaunchOverlap(NamedTuple):
    """LLVM instructions by which a kernel starts before the one ahead of it has ended."""

    admit: str
    """Lets the next kernel start, once every group of this one has come here or ended."""
    wait: str
    """Waits until the kernel before has ended, and shows what it wrote."""
    prefetch: str
    """Brings `%bytes` at `%address` into a cache that all groups share. It may precede the wait."""


class QuickMath(NamedTuple):
    """LLVM instructions that make an f32 `%result` from an `%operand`, right but for the last two bits.

    They are exact at zero and the infinities, keep a NaN, and may take subnormals for zeros.
    """

    exp2: str
    reciprocal: str


class Atomics(NamedTuple):
    """LLVM instructions on an integer `{type}` at `%address`, in global or shared memory.

    They give its old value as `%result`, and need not order any other access.
    """

    update: str = '%result = atomicrmw {op} ptr %address, {type} %operand syncscope("device") monotonic'
    compare_exchange: str = (
        "%pair = cmpxchg ptr %address, {type} %expected, {type} %operand "
        'syncscope("device") monotonic monotonic\n'
        "  %result = extractvalue {{{type}, i1}} %pair, 0"
    )


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The machine that a grid schedule is made for. With the problem, it alone decides the order of a sum."""

    group_size: int
    """The work items in each group of a sweep, unless that asks for fewer; a power of two."""
    largest_group_size: int = 0
    """The most that the device allows, if that is more; a power of two."""
    shared_bytes: int
    """The memory that the items of a group have in common."""
    subgroup_size: int
    """How many neighbouring items can shuffle values; a power of two, and 1 if none can."""
    parallel_items: int
    """About how many work items keep the machine busy."""
    has_cheap_barriers: bool = True
    matrix_units: tuple[MatrixUnit, ...] = ()
    """Those that the items of a subgroup drive together."""
    async_unit: AsyncUnit | None = None
    quick_math: QuickMath | None = None
    atomics: Atomics | None = None
    overlap: LaunchOverlap | None = None
    costs: Costs = GPU_COSTS
