"""The kernels that run attention on CUDA: on a model of the GPU, and through NVIDIA's assembler."""

import dataclasses
import functools

import pytest

pytest.importorskip("cuda.bindings")

from codegen.llvm.grid import emit_grid_llvm
from codegen.llvm.jit import LoadedCode
from codegen.llvm.ptx import ptx_spelling, ptx_target
from stream_executor import dnn
from stream_executor.cuda.assembler import assemble
from stream_executor.cuda.dnn.own_kernels import FALLBACK, GridStatement
from stream_executor.cuda.kernels import GRID
from stream_executor.stream import InlineStream
from tests.support.c_compiler import needs_gcc
from tests.support.dnn_attention import CASES, AttentionCase, bf16, check_hidden_blocks_are_skipped
from tests.support.fiber_device import FiberExecutor, TensorCoreCompiler, launch_on_fibers, runtime


class FiberSupport(dnn.DnnSupport):
    """Launches the GPU's statement on fibers."""

    version, newest_device = (1, 0, 0), "fibers"
    operation_kinds = frozenset({"attention_forward", "attention_backward"})

    def __init__(self, executor):
        self.compiler = TensorCoreCompiler(parallel_items=GRID.parallel_items)
        grid = self.compiler.schedule_target(executor)
        grid = dataclasses.replace(grid, matrix_units=grid.matrix_units[: len(GRID.matrix_units)])  # No TF32.
        self.statement = functools.cache(lambda operation: GridStatement(operation, False, grid))

    def algorithms(self, operation):
        workspace_bytes = self.statement(operation).workspace_bytes
        return [dnn.AlgorithmResult(algorithm=FALLBACK, workspace_bytes=workspace_bytes)]

    def run(self, stream, operation, algorithm, *, memories, alpha, beta, workspace):
        compiler, executor, statement = self.compiler, stream.executor, self.statement(operation)
        code = statement.code(compiler.kernel_target(executor, 64))
        runtime()  # The kernels link against it.
        object_code = compiler.object_code(compiler.print_kernels(code, executor), executor)
        library = LoadedCode([object_code], list(statement.sweeps))
        arguments = [*(memories[name] for name in statement.buffers), workspace]
        addresses = [executor.blocks[memory.handle].ctypes.data for memory in arguments]
        for kernel in code.functions:
            group_count = statement.sweeps[kernel.name].group_count
            launch_on_fibers(
                library, kernel.name, addresses, group_count, kernel.group_size, GRID.subgroup_size
            )


def fiber_handle():
    executor = FiberExecutor(0)
    executor.dnn_support = lambda: FiberSupport(executor)
    return dnn.Handle(InlineStream(executor))


@needs_gcc
@pytest.mark.parametrize("name", CASES)
def test_attention_and_its_gradients(name):
    CASES[name].check(fiber_handle())


@needs_gcc
def test_hidden_blocks_are_skipped():
    check_hidden_blocks_are_skipped(fiber_handle())


def test_attention_assembles_for_tensor_cores():
    for operation in AttentionCase(dtype=bf16, queries=20, mask="causal", kv_lengths=(9,)).operations():
        code = GridStatement(operation, False, GRID).code(ptx_target(80))
        binaries = assemble(emit_grid_llvm(code, ptx_spelling(80)), 80)
        assert all(binary.machine_code for binary in binaries)
        assert any(b"mma.sync" in binary.ptx for binary in binaries)
