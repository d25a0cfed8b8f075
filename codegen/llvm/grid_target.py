"""How LLVM IR spells a grid kernel for one kind of device."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LlvmTarget:
    """All that differs between the LLVM IR of two devices. Devices are little-endian.

    An intrinsic is one or more instructions, a line each and without `%name =`. Where it gives a value,
    that is its last instruction's, and each may use the one before as `{previous}`.
    """

    triple: str
    cpu: str = "generic"
    features: str = ""
    """LLVM's features, as `+a,-b`."""
    optimize: bool = False
    """Whether LLVM's optimiser runs before instructions are selected."""

    calling_convention: str = "ccc"
    attributes: str = ""
    """The attributes of each kernel, which may mention its `{group_size}`."""

    global_space: int = 0
    """The address space of arguments and constants. Each space must cast to the generic one, 0."""
    shared_space: int = 0
    """The address space of the variable in which a group's items share values."""
    private_space: int = 0
    """The address space of `alloca`."""

    group_id: str
    """Gives the group's number as an i32."""
    item_id: str = ""
    """Gives the item's number in its group as an i32. Groups of one item need neither this nor a barrier."""
    barrier: str = ""
    """Waits for the group's other items, and shows their writes to shared and global memory."""
    subgroup_shuffle: str = ""
    """Gives the i32 `{value}` as the subgroup's item `{lane}`, an i32, has it."""
    declarations: str = ""
    """Starts every module: what the intrinsics refer to, apart from LLVM's own functions."""
