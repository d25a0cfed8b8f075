"""The four classes that make the simulated accelerator the JAX platform `xb_tiled`."""

import ctypes
import itertools

import xla_backend as xb
from stream_executor import StreamExecutor
from tiled_backend import driver
from tiled_backend.commands import command_for, fuse_bias, result_shape
from transfer import Layout, TransferManager

_TILES = Layout(tile=(8, 128))


class TiledExecutor(StreamExecutor):
    """Handles are the driver's integers."""

    @classmethod
    def device_count(cls):
        return driver.device_count()

    def allocate_raw(self, size):
        handle = ctypes.c_int32()
        driver.allocate(self.ordinal, min(size, 2**64 - 1), handle)  # ctypes would wrap a larger size.
        return handle.value

    def free_raw(self, handle):
        driver.free(handle)

    def copy_to_device(self, destination, source):
        driver.write(destination.handle, source.ctypes.data, destination.size)

    def copy_to_host(self, destination, source):
        driver.read(destination.ctypes.data, source.handle, source.size)

    def copy_on_device(self, destination, source):
        driver.copy(destination.handle, source.handle, source.size)


class TiledTransfers(TransferManager):
    """Arrays are tiled on their way in and untiled on their way out, and nowhere else."""

    def choose_layout(self, shape):
        return _TILES


def _maker(value):
    """A reduction's one result is in a tuple."""
    return value.operands[0] if value.opcode == "get_tuple_element" else value


def _matrix(buffer, is_transposed):
    rows, columns = (1, 1, *buffer.shape.dimensions)[-2:]
    return driver.Matrix(buffer.memory.handle, is_transposed, rows, columns)


class TiledExecutable(xb.Executable):
    """One call of the driver for each op."""

    def __init__(self, module):
        super().__init__(module)
        self._commands = {op: command for op in module.entry.instructions if (command := command_for(op))}
        temporaries = map(result_shape, self._commands.keys() - set(map(_maker, module.entry.results)))
        self.workspace_bytes = sum(map(_TILES.byte_size, temporaries))

    def execute(self, stream, arguments, results):
        stream.enqueue(lambda: self._call_driver(stream.executor, [*arguments, *results]))

    def _call_driver(self, executor, given):
        entry = self.module.entry
        buffers = dict(zip(map(_maker, [*entry.parameters, *entry.results]), given, strict=True))
        for op, command in self._commands.items():
            if op not in buffers:
                buffers[op] = TiledTransfers().allocate(executor, result_shape(op))
            used = [buffers[_maker(value)] for value in (op, *op.operands)]
            matrices = list(map(_matrix, used, itertools.chain(command.transposed, itertools.repeat(False))))
            driver.run(command.op, (driver.Matrix * len(matrices))(*matrices), len(matrices))


class TiledCompiler(xb.LibraryCompiler):
    def passes(self, executor):
        return [fuse_bias]

    def supports(self, instruction, executor):
        return command_for(instruction) is not None

    def build(self, module, executor):
        return TiledExecutable(module)


BACKEND = xb.Backend(
    executor=TiledExecutor,
    compiler=TiledCompiler,
    executable=TiledExecutable,
    transfer_manager=TiledTransfers,
)
