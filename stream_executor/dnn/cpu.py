"""The DNN library of CPUs: the compiler's kernel generators, compiled for each operation at its first run."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from codegen.ir import I32, POINTER, VOID, Builder, KernelModule
from codegen.llvm.jit import LoadedCode, load_module
from codegen.simd.context import CONTEXT, Status
from codegen.simd.convolution.algorithms import rank_algorithms, unit_of
from codegen.simd.schedule import KernelCode, schedule
from codegen.simd.sweeps import SimdSchedule, in_sequence
from stream_executor.cpu.executor import HostExecutor
from stream_executor.dnn.buffers import sum_type
from stream_executor.dnn.descriptors import KINDS, Operation
from stream_executor.dnn.errors import require
from stream_executor.dnn.problems import (
    Statement,
    formats_of,
    geometry_of,
    keeps_subnormals,
    scalars_of,
)
from stream_executor.dnn.support import AlgorithmResult, DnnSupport
from stream_executor.host.launch import PROGRAM, launcher
from stream_executor.host.processor import usable_target
from stream_executor.host.thread_pool import shared_thread_pool
from stream_executor.memory import DeviceMemory
from stream_executor.stream import Stream

_CACHED_KERNELS = 256
_WORKSPACE_ALIGNMENT = 64


class HostDnnSupport(DnnSupport):
    """Ranks, compiles and launches the CPU's kernels, and keeps the latest of them."""

    version = (1, 0, 0)
    operation_kinds = frozenset(KINDS)

    def __init__(self, thread_count: int | None = None) -> None:
        self._pool = shared_thread_pool(thread_count)
        self._target = dataclasses.replace(usable_target(), thread_count=self._pool.thread_count)
        self._ranked = functools.lru_cache(_CACHED_KERNELS)(self._rank)
        self._compiled = functools.lru_cache(_CACHED_KERNELS)(self._compile)

    @property
    def newest_device(self) -> str:
        """LLVM's name for the processor at hand, for which all kernels are generated."""
        return self._target.cpu

    def _code(self, statement: Statement) -> KernelCode:
        buffers = [*statement.buffers.values(), statement.scalars]
        steps = (schedule(problem, self._target) for problem in statement.problems)
        scheduled = in_sequence(SimdSchedule(shared=statement.intermediates), *steps)
        return KernelCode("dnn", scheduled, buffers, KernelModule(self._target))

    def _describe(self, operation: Operation, algorithm: str) -> AlgorithmResult:
        betas = (False,) if operation.attention else (False, True)
        codes = [self._code(Statement(operation, algorithm, has_beta, self._target)) for has_beta in betas]
        return AlgorithmResult(
            algorithm=algorithm,
            workspace_bytes=max(x.shared_bytes + x.private_bytes * self._pool.thread_count for x in codes),
            notes=frozenset({algorithm} & {"winograd"}),
        )

    def _rank(self, operation: Operation) -> Sequence[AlgorithmResult]:
        names = ["direct"]
        if operation.convolution:
            data = operation.tensors["x" if operation.destination == "x" else "y"]
            type = sum_type(operation.tensors["w"].dtype)
            geometry = geometry_of(operation)
            use = unit_of(geometry, type, formats_of(operation), keeps_subnormals(operation), self._target)
            names = rank_algorithms(geometry, type, use, data.strides[1] == 1, self._target)
        return tuple(self._describe(operation, name) for name in names)

    def algorithms(self, operation: Operation) -> Sequence[AlgorithmResult]:
        return self._ranked(operation)

    def _compile(self, operation: Operation, algorithm: str, has_beta: bool) -> tuple[LoadedCode, list[str]]:
        """The code and its buffers' names. The entry takes those buffers, the scalars and the workspace."""
        statement = Statement(operation, algorithm, has_beta, self._target)
        code = self._code(statement)
        builder = Builder(code.module, "entry", [POINTER] * 4, I32, exported=True)
        arguments, _, _, context = builder.parameters
        parallel_for, pool = (CONTEXT.load(context, name) for name in ("parallel_for", "pool"))
        for sweep in code.sweeps:
            if sweep.task_count == 1:
                builder.call(code.task(sweep), arguments, 0, 0)
            else:
                task, count = builder.address_of(code.task(sweep)), builder.index(sweep.task_count)
                builder.call_indirect(parallel_for, VOID, pool, task, arguments, count)
        builder.return_(Status.OK)
        return load_module(code.module), list(statement.buffers)

    def run(
        self,
        stream: Stream,
        operation: Operation,
        algorithm: str,
        *,
        memories: Mapping[str, DeviceMemory],
        alpha: float,
        beta: float,
        workspace: DeviceMemory,
    ) -> None:
        for name, memory in {**memories, "workspace": workspace}.items():
            require(not memory.size or isinstance(memory.handle, int), name, "it is not this device's memory")
        require((workspace.handle or 0) % _WORKSPACE_ALIGNMENT == 0, "workspace", "it is not aligned to 64")
        scalars = scalars_of(operation, alpha, beta)
        library, names = self._compiled(operation, algorithm, bool(scalars[1] != 0))

        def launch() -> None:
            addresses = [memories[name].handle for name in names]
            arguments = np.array([*addresses, scalars.ctypes.data, workspace.handle or 0], np.uintp)
            error = ctypes.c_void_p()
            program = PROGRAM.structure(
                entry=library.address("entry"), parallel_for=self._pool.parallel_for, pool=self._pool.address
            )
            launcher().launch(ctypes.addressof(program), arguments.ctypes.data, None, ctypes.addressof(error))

        stream.enqueue(launch)


host_dnn_support = functools.cache(HostDnnSupport)
"""The process's library. All host devices share their kernels, as they do their threads."""


class HostDnnExecutor(HostExecutor):
    """The CPU with this library, which is the device of a `Handle` that is given no stream."""

    device_kind = "host"

    def dnn_support(self) -> HostDnnSupport:
        return host_dnn_support()
