"""Lets the kernels of a module share their subroutines and tables."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from codegen.ir import KernelModule

_Made = TypeVar("_Made")


def once_per_module(make: Callable[..., _Made]) -> Callable[..., _Made]:
    """Cache `make(module, *arguments)` in the module."""

    def get(module: KernelModule, *arguments: Hashable) -> _Made:
        key = make, arguments
        if key not in module.shared:
            module.shared[key] = make(module, *arguments)
        return module.shared[key]

    return get
