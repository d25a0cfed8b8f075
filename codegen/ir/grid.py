"""The ops of grid kernels, which run once for each work item of each group, in one dimension.

A kernel's parameters point to global memory. Its only vectors are those that it loads and stores, and
every access is aligned to its whole size.
"""

from __future__ import annotations

from typing import Literal

from codegen.ir.arithmetic import known
from codegen.ir.builder import Builder
from codegen.ir.nodes import KernelModule, Value
from codegen.ir.types import I32, POINTER, U32, VOID, Type

AddressSpace = Literal["global", "shared", "private", "constant"]

WIDEST_ACCESS = 16
"""The most bytes in one load or store. Parameters, locals and shared memory are aligned to it."""

_SPACES: dict[str, AddressSpace] = {"shared_memory": "shared", "local": "private", "address": "constant"}


def address_space(pointer: Value) -> AddressSpace:
    """Where a pointer points. One that passes through a variable or a call must be a global one."""
    while pointer.op == "offset":
        pointer = pointer.operands[0]
    return _SPACES.get(pointer.op, "global")


class GridBuilder(Builder):
    """Builds one grid kernel, whose parameters are all pointers."""

    def __init__(self, module: KernelModule, name: str, pointer_count: int, group_size: int) -> None:
        super().__init__(module, name, [POINTER] * pointer_count, exported=True)
        self.function.group_size = group_size
        self.item = self.index(self.emit("item_id", I32) if group_size > 1 else 0)
        """The work item's number in its group."""
        self.group = self.index(self.emit("group_id", I32))
        self._shared_memory = self.emit("shared_memory", POINTER)

    def convert(self, value: Value, type: Type) -> Value:
        """A narrow integer's signed field is taken out after widening, since GPUs shift only whole words."""
        is_field = value.op == "shift_right" and value.operands[0].op == "shift_left"
        if is_field and value.type.kind == "signed" and value.type.bits < 32 <= type.bits:
            (word, up), down = value.operands[0].operands, value.operands[1]
            if up.op == down.op == "constant":
                spare = 32 - value.type.bits
                value = self.convert(word, I32) << known(up) + spare >> known(down) + spare
        return super().convert(value, type)

    def shared_memory(self, start: int, byte_count: int) -> Value:
        """The address of some bytes of the uninitialised memory that a group's items have in common."""
        self.function.shared_bytes = max(self.function.shared_bytes, start + byte_count)
        return self.offset(self._shared_memory, start)

    def barrier(self) -> None:
        """Wait for the group's other items, which must all come here, and see all that they have written."""
        if self.function.group_size > 1:
            self.emit("barrier", VOID)

    def subgroup_shuffle(self, value: Value, lane: Value) -> Value:
        """The scalar as another item of the subgroup has it. All its items must come here.

        A subgroup is an aligned run of items, and `lane` counts from its first.
        """
        type = value.type
        if type.bits == 64:
            bits = value.bitcast(type.with_kind("unsigned"))
            low, high = (self.subgroup_shuffle(x.convert(U32), lane) for x in (bits, bits >> 32))
            return (low.convert(bits.type) | (high.convert(bits.type) << 32)).bitcast(type)
        word = value.bitcast(U32) if type.is_float else value.convert(U32)
        moved = self.emit("subgroup_shuffle", U32, (word, lane.convert(I32)))
        return moved.bitcast(type) if type.is_float else moved.convert(type)
