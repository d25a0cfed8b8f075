"""Finds a user's module that hides one of our top-level packages. It imports none of them."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path

PACKAGES = ("codegen", "stream_executor", "transfer", "xla_backend")


@functools.cache
def check_package_names() -> None:
    for name in PACKAGES:
        spec = importlib.util.find_spec(name)
        ours = Path(__file__).resolve().parents[2] / name / "__init__.py"
        if spec is not None and spec.origin is not None and Path(spec.origin).resolve() != ours:
            raise ImportError(
                f"{spec.origin} hides the package {name!r}, which xla-backend needs: rename it", name=name
            )
