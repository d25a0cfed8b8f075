"""From LLVM IR to PTX and machine code. It needs no GPU and no driver."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from codegen.llvm.ptx import architecture_suffix, emit_ptx, split_kernels
from stream_executor.cuda.driver import OLDEST_ARCHITECTURE, CudaError
from stream_executor.cuda.library import not_loadable
from stream_executor.host.system import available_threads

_CACHED_PARTS = 256
_MOST_THREADS = 16
_TEGRA = frozenset({87, 88, 101, 110})
"""These architectures share machine code neither with other GPUs nor with one another."""


class Binary(NamedTuple):
    """Some kernels, in the two forms that the driver loads."""

    names: list[str]
    ptx: bytes
    machine_code: bytes


@functools.cache
def _linker() -> Any:
    from cuda.bindings import nvjitlink  # Lazy, to keep start-up short.

    try:
        nvjitlink.version()
    except Exception as error:  # Releases of cuda-bindings differ in what they raise.
        raise not_loadable("nvJitLink", error) from None
    return nvjitlink


def _new_job(architecture: int, suffix: str = "") -> int | None:
    """Start a job of the linker, or return None for an architecture that it does not know."""
    linker = _linker()
    options = [f"-arch=sm_{architecture}{suffix}", "-no-cache"]
    try:
        return linker.create(len(options), options)
    except linker.nvJitLinkError:
        return None


@functools.cache
def nearest_architecture(gpu: int) -> int:
    """The architecture to assemble for: the GPU's, or an earlier one if the GPU is newer than the linker."""
    for architecture in range(gpu, OLDEST_ARCHITECTURE - 1, -1):
        if (job := _new_job(architecture)) is not None:
            _linker().destroy(job)
            return architecture
    return gpu


def needs_ptx(built_for: int, gpu: int) -> bool:
    """Whether machine code is of no use to a GPU that is no older, so that the driver must compile PTX."""
    if built_for in _TEGRA or gpu in _TEGRA:
        return built_for != gpu
    return built_for // 10 != gpu // 10


def _machine_code(ptx: bytes, architecture: int, suffix: str) -> bytes:
    linker = _linker()
    job = _new_job(architecture, suffix)
    if job is None:
        release = ".".join(map(str, linker.version()))
        raise CudaError(
            f"nvJitLink {release} does not know sm_{architecture}: check it, or upgrade nvidia-nvjitlink"
        )
    try:
        linker.add_data(job, linker.InputType.PTX, ptx, len(ptx), "kernels")
        linker.complete(job)
        code = bytearray(linker.get_linked_cubin_size(job))
        linker.get_linked_cubin(job, code)
        return bytes(code)
    except linker.nvJitLinkError as error:
        log = bytearray(linker.get_error_log_size(job))
        linker.get_error_log(job, log)
        raise CudaError(f"nvJitLink reports {error}: {log.decode(errors='replace')}") from None
    finally:
        linker.destroy(job)


@functools.lru_cache(_CACHED_PARTS)
def _compile(source: str, architecture: int) -> tuple[bytes, bytes]:
    ptx = emit_ptx(source, architecture)
    return ptx, _machine_code(ptx, architecture, architecture_suffix(source))


def assemble(source: str, architecture: int) -> list[Binary]:
    """Compile the kernels of an LLVM module, in parts that threads make at the same time."""
    parts = split_kernels(source, min(available_threads(), _MOST_THREADS))
    if len(parts) <= 1:
        return [Binary(names, *_compile(text, architecture)) for names, text in parts]
    _linker()
    with ThreadPoolExecutor(len(parts)) as threads:
        jobs = [(names, threads.submit(_compile, text, architecture)) for names, text in parts]
    return [Binary(names, *job.result()) for names, job in jobs]
