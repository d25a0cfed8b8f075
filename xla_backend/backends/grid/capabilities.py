"""The description that a backend gives of a device that runs kernels."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.validation import as_count, as_switch, require

_LEAST = {
    "max_group_size": 1,
    "max_kernel_arguments": 16,
    "parallel_items": 1,
    "shared_memory_bytes": 1024,
    "subgroup_size": 1,
}
_SWITCHES = ("has_64_bit_integers", "has_cheap_barriers", "has_f64", "has_fma", "keeps_subnormals")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a device can do, beyond the f32 and the integers of 8, 16 and 32 bits that every one has.

    Complex and narrow types are built on those.
    """

    has_f64: bool = True
    """Without it, f64 is an error unless `Options.demote_f64` is set."""
    has_64_bit_integers: bool = True
    """Without them kernels compute on pairs of 32-bit halves. A device that has f64 must have them."""
    has_fma: bool = True
    """Whether a fused multiply-add is about as fast as a multiply."""
    has_cheap_barriers: bool = True
    """Without them, small steps and loops that share a kernel run on a single work item."""
    keeps_subnormals: bool = True
    """Whether f32 arithmetic does. Kernels are the same either way; checks expect zeros where it does not."""
    max_group_size: int = 256
    """The most work items in a group. With 1, kernels have no barriers."""
    shared_memory_bytes: int = 32 << 10
    """What one group may use."""
    max_kernel_arguments: int = 128
    subgroup_size: int = 1
    """How many consecutive work items can shuffle values among themselves: a power of two."""
    parallel_items: int = 1 << 17
    """About how many work items keep the device busy. It picks the tuning, and so how sums are split."""
    native_ops: frozenset[str] = frozenset()
    """The opcodes, and custom calls' targets, that go to `KernelExecutable.run_native` as they are."""

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            object.__setattr__(self, name, as_count(name, getattr(self, name), least))
        for name in _SWITCHES:
            object.__setattr__(self, name, as_switch(name, getattr(self, name)))
        require(self.subgroup_size.bit_count() == 1, "subgroup_size", "a power of two", self.subgroup_size)
        if self.has_f64 and not self.has_64_bit_integers:
            raise InvalidArgumentError("a device that has f64 must have 64-bit integers")
        names = self.native_ops
        is_collection = isinstance(names, Collection) and not isinstance(names, str)
        are_names = is_collection and all(isinstance(name, str) for name in names)
        require(are_names, "native_ops", "a set of names", names)
        object.__setattr__(self, "native_ops", frozenset(names))
