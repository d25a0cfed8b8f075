"""Runs CPU programs with each buffer against a page that faults: once on its left, and once on its right.

Arguments that are not donated, and constants, are read-only as well.
"""

import ctypes
import functools
import mmap
from unittest import mock

import numpy as np

from codegen.ir import POINTER
from codegen.llvm.jit import LoadedCode
from codegen.llvm.parallel_compiler import ParallelCompiler
from codegen.simd.context import CONTEXT
from codegen.simd.schedule import KernelCode
from codegen.tensor.integers import round_up
from codegen.tensor.scope import Scope
from stream_executor.host.thread_pool import shared_thread_pool
from xla_backend.backends.native import program as cpu_program
from xla_backend.backends.native.steps import NativeStepEmitter

_PATTERN = 0xA5
_NO_ACCESS = 0
_mprotect = ctypes.CDLL(None).mprotect


def _protect(pages, access):
    assert _mprotect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size), access) == 0


class _Fenced:
    """Memory between two pages that fault, and against one of them."""

    def __init__(self, byte_count, is_at_end):
        span = round_up(byte_count, mmap.PAGESIZE)
        pages = np.frombuffer(mmap.mmap(-1, span + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
        for fence in (pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]):
            _protect(fence, _NO_ACCESS)
        self.inside = pages[mmap.PAGESIZE : -mmap.PAGESIZE]
        self.inside[:] = _PATTERN
        start = span - byte_count if is_at_end else 0
        self.address = pages.ctypes.data + mmap.PAGESIZE + start
        self.bytes = self.inside[start : start + byte_count]
        self.slack = self.inside[:start] if is_at_end else self.inside[byte_count:]


class _Fences:
    """The memory of one run."""

    def __init__(self, is_at_end):
        self._is_at_end, self._memories = is_at_end, []

    def allocate(self, byte_count):
        self._memories.append(_Fenced(byte_count, self._is_at_end))
        return self._memories[-1]

    def copy_of(self, content, is_writable=False):
        source = np.frombuffer(content, np.uint8)
        memory = self.allocate(source.size)
        memory.bytes[:] = source
        if source.size and not is_writable:
            _protect(memory.inside, mmap.PROT_READ)
        return memory

    def table(self, memories):
        """The address of a list of their addresses."""
        return self.copy_of(np.array([memory.address for memory in memories], np.uintp)).address

    def are_intact(self):
        return all((memory.slack == _PATTERN).all() for memory in self._memories)


class WholeWorkspace:
    """The program as it really runs, whose workspace is one buffer."""

    def __init__(self, target):
        self.target = target

    def emit(self, module):
        return cpu_program.emit_program(module, self.target)

    def allocate(self, program, fences):
        return fences.allocate(round_up(program.workspace_bytes(self.target.thread_count), 64)).address


class SplitWorkspace(WholeWorkspace):
    """Each temporary, each loop's stack array and each piece of a kernel's scratch is a buffer of its own.

    In place of the workspace the program gets a table, with an address for each piece and worker. Whatever
    would point into one worker's part of the workspace points at that worker's first address.
    """

    def __init__(self, target):
        super().__init__(target)
        self._pieces = {}
        """The number and size of each."""

    def address(self, table, piece, byte_count):
        number, _ = self._pieces.setdefault(piece, (len(self._pieces), byte_count))
        return table.builder.load(POINTER, table, number * self.target.thread_count)

    def emit(self, module):
        steps, kernels = (functools.partial(type, self) for type in (_SplitSteps, _SplitKernel))
        with mock.patch.multiple(cpu_program, NativeStepEmitter=steps, KernelCode=kernels):
            return super().emit(module)

    def allocate(self, program, fences):
        workers = range(self.target.thread_count)
        return fences.table([fences.allocate(size) for _, size in self._pieces.values() for _ in workers])


class _SplitSteps(NativeStepEmitter):
    def __init__(self, split, *arguments):
        super().__init__(*arguments)
        self.split, self.arena_bytes = split, 0

    def _locate(self, slot):
        if slot.kind in ("temporary", "local"):
            return self.split.address(self.workspace, slot, slot.shape.byte_size)
        return super()._locate(slot)

    def _place(self, table, slot):
        return table.symbol(slot)


class _SplitKernel(KernelCode):
    def __init__(self, split, *arguments):
        super().__init__(*arguments)
        self.split, self.private_bytes = split, 0

    def _scope(self, builder, pointers, worker):
        addresses = dict(zip(self.buffers, pointers, strict=False))
        for buffer in (*self._shared, *self._private):
            table = builder.offset(pointers[-1], worker if buffer in self._private else 0, POINTER)
            if self.name == "tiles":  # Its scratch is the workspace of its body.
                addresses[buffer] = table
            else:
                addresses[buffer] = self.split.address(table, buffer, buffer.size * buffer.type.element_bytes)
        return Scope(builder, addresses)


def _run(module, arguments, workspace, program, objects, fences):
    constants = {data.name: fences.copy_of(data.content).address for data in program.kernels.data}
    entry = LoadedCode(objects, [program.entry.name], symbols=constants).function(program.entry)
    inputs = [
        fences.copy_of(np.ravel(argument).view(np.uint8), is_writable=number in module.aliases.values())
        for number, argument in enumerate(arguments)
    ]
    assert [x.bytes.size for x in inputs] == [x.shape.byte_size for x in module.entry.parameters]
    results = [
        inputs[module.aliases[number]] if number in module.aliases else fences.allocate(x.shape.byte_size)
        for number, x in enumerate(module.entry.results)
    ]
    pool, cancel = shared_thread_pool(workspace.target.thread_count), ctypes.c_int32()
    context = CONTEXT.structure(
        parallel_for=pool.parallel_for, pool=pool.address, cancel=ctypes.addressof(cancel)
    )
    memory = fences.table(inputs), fences.table(results), workspace.allocate(program, fences)
    assert entry(*memory, ctypes.addressof(context)) == 0
    assert fences.are_intact()
    pairs = zip(results, module.entry.results, strict=True)
    return [memory.bytes.copy().view(x.element_type.dtype).reshape(x.dimensions) for memory, x in pairs]


def run_guarded(module, arguments, workspace):
    """The results of an optimised module. An access outside a buffer ends the process."""
    program = workspace.emit(module)
    with ParallelCompiler(program.kernels) as compiler:
        objects = compiler.finish(program.promote_locals)
    first, second = (
        _run(module, arguments, workspace, program, objects, _Fences(is_at_end))
        for is_at_end in (False, True)
    )
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
    return first
