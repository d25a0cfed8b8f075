"""Describes the processor that this process runs on."""

from __future__ import annotations

import contextlib
import functools
import re
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm

from codegen.targets.cpu_units import units_with
from codegen.targets.target import Target

_ARM_FLAGS = {"asimddp": "+dotprod", "i8mm": "+i8mm", "bf16": "+bf16"}
"""LLVM's features, by Linux's names."""


def _cache_bytes() -> dict[int, int]:
    """Data cache sizes by level, where the system tells."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
        except OSError:
            continue
        if kind != "Instruction" and re.fullmatch(r"[1-9]\d*K", size):
            sizes[int(level)] = int(size[:-1]) << 10
    return sizes


def arm_features(cpuinfo: str) -> list[str]:
    """The matrix units' features that every core in Linux's `/proc/cpuinfo` has. LLVM does not look."""
    cores = [line.split() for line in re.findall(r"^Features\s*:(.*)", cpuinfo, re.MULTILINE)]
    return [name for flag, name in _ARM_FLAGS.items() if cores and all(flag in core for core in cores)]


def describe_cpu(triple: str, cpu: str, features: str) -> Target:
    """The target for a 64-bit CPU whose `features` are all spelled out."""
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    plain = Target(triple=triple, cpu=cpu, features=features)
    if triple.startswith(("aarch64", "arm64")):
        return replace(
            plain,
            vector_bytes=16,
            vector_registers=32,
            has_fma=True,
            has_rounding=True,
            has_half_conversion=True,
            matrix_units=units_with(plain.architecture, 16, enabled),
        )
    if not triple.startswith("x86_64"):
        return plain
    has_avx512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= enabled
    vector_bytes = 64 if has_avx512 else 32 if "avx2" in enabled else 16
    return replace(
        plain,
        vector_bytes=vector_bytes,
        vector_registers=32 if has_avx512 else 16,
        has_fma="fma" in enabled,
        has_rounding="sse4.1" in enabled,
        has_half_conversion="f16c" in enabled,
        has_exponent_instructions=has_avx512,
        matrix_units=units_with(plain.architecture, vector_bytes, enabled),
        permuted_bits=(32, 64) if has_avx512 else (32,) if "avx2" in enabled else (),
        has_slow_gather=cpu.startswith("znver"),
    )


@functools.cache
def host_target() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    triple = llvm.get_process_triple()
    if triple.startswith("aarch64") and "linux" in triple:
        with contextlib.suppress(OSError):
            features = ",".join([features, *arm_features(Path("/proc/cpuinfo").read_text())])
    target = describe_cpu(triple, llvm.get_host_cpu_name(), features)
    caches = _cache_bytes()
    return replace(target, l1_bytes=caches.get(1, target.l1_bytes), l2_bytes=caches.get(2, target.l2_bytes))
