"""The compiler of a device that has only some ops. Passes and the partitioner load when first used."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence

from stream_executor import StreamExecutor
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.runtime.compiler import Compiler
from xla_backend.runtime.executable import Executable
from xla_backend.support.options import Options


class LibraryCompiler(Compiler):
    """Cuts a module into parts that the device can run. The host drives loops and branches.

    Any other op is an `UnsupportedError`, or with `Options.cpu_fallback` runs on the cpu backend.
    """

    @abstractmethod
    def supports(self, instruction: Instruction, executor: StreamExecutor) -> bool:
        """Whether the device can run this op, whatever computes its operands.

        It is not asked about parameters, constants, `get_tuple_element`, barriers, loops or branches.
        """

    @abstractmethod
    def build(self, module: Module, executor: StreamExecutor) -> Executable:
        """Compile one part, which has only parameters, supported ops and their `get_tuple_element`s.

        Constants arrive as arguments. The results are distinct, none is a parameter, and nothing is aliased.
        """

    def passes(self, executor: StreamExecutor) -> Sequence[Callable[[Instruction], Instruction | None]]:
        """The device's own passes, which follow simplification. `supports` must accept its own ops."""
        return ()

    def run_hlo_passes(self, module: Module, executor: StreamExecutor, options: Options) -> Module:
        from xla_backend.backends.library.pipeline import library_passes

        return self.run_pipeline(library_passes(self.passes(executor)), module, options)

    def run_backend(self, module: Module, executor: StreamExecutor, options: Options) -> Executable:
        from xla_backend.backends.library.executable import partition

        return partition(module, self, executor, options)
