"""The base class of compilers, which turn HLO into an executable.

Passes and the printer are imported at their first use, so that starting JAX does not load them.
"""

from __future__ import annotations

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stream_executor import StreamExecutor
from transfer import TransferManager
from xla_backend.hlo.ir import Module
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.tolerances import Tolerances
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError
from xla_backend.support.files import file_stem
from xla_backend.support.options import Options
from xla_backend.support.validation import require

if TYPE_CHECKING:
    from xla_backend.passes.base import HloPass

_dump_numbers = itertools.count()


class Compiler(ABC):
    """Turns a module into an `Executable` for a device, in two steps: passes, and then code generation.

    One instance serves a platform, from any thread. Its methods block, and run nothing on the device.
    Raise `UnsupportedError`, naming the instruction, for whatever the device cannot do.
    """

    platform: str = "cpu"
    """Internal. The name under which it is registered, once that platform has started."""
    transfers: TransferManager = TransferManager()
    """Internal. That platform's transfer manager, which chooses the arrays' layouts."""
    code_records: Sequence[type] = ()
    """Internal. The classes that make up its executables' `machine_code`, and that `restore` may be given."""
    knows_ragged_dot: bool = False
    """Internal. Whether its passes take the op `ragged_dot`. Other compilers get a masked `dot_general`."""

    @abstractmethod
    def run_hlo_passes(self, module: Module, executor: StreamExecutor, options: Options) -> Module:
        """Optimise the module for the device, keeping the shapes of its parameters and results."""

    @abstractmethod
    def run_backend(self, module: Module, executor: StreamExecutor, options: Options) -> Executable:
        """Generate code for a module that `run_hlo_passes` returned."""

    def compile(self, module: Module, executor: StreamExecutor, options: Options) -> Executable:
        """Run both steps."""
        name = type(self).__name__
        optimized = self.optimized_module(module, executor, options)
        require(isinstance(optimized, Module), f"what {name}.run_hlo_passes returns", "a module", optimized)
        built = self.run_backend(optimized, executor, options)
        require(isinstance(built, Executable), f"what {name} builds", "an Executable", built)
        return built

    def optimized_module(self, module: Module, executor: StreamExecutor, options: Options) -> Module:
        """Internal. Run the passes, after removing what no backend should see, such as `result_accuracy`."""
        from xla_backend.passes.ragged_dot_expander import RaggedDotExpander
        from xla_backend.passes.result_accuracy import ResultAccuracy, asks_for_accuracy

        if asks_for_accuracy(module):
            accuracy = ResultAccuracy(self.widens_for_accuracy(executor), self.tolerances(executor).ulps)
            module = accuracy.run(module)
        if not self.knows_ragged_dot:
            module = RaggedDotExpander().run(module)
        return self.run_hlo_passes(module, executor, options)

    def widens_for_accuracy(self, executor: StreamExecutor) -> bool:
        """Internal. Whether a function of f32 may be computed in f64 where a program asks for accuracy."""
        return True

    def tolerances(self, executor: StreamExecutor) -> Tolerances:
        """Where the device departs from the numerical contract, for `check` and for `result_accuracy`."""
        return Tolerances()

    def describe_device(self, executor: StreamExecutor) -> dict[str, str]:
        """Internal. What must be the same on another device for it to use this one's `machine_code`."""
        return {}

    def describe_code(self, code: Any) -> dict[str, str]:
        """Internal. The entries of `describe_device` for which one `machine_code` has values of its own."""
        return {}

    def as_usable(self, description: dict[str, str], executor: StreamExecutor) -> dict[str, str]:
        """Internal. A stored description, with this device's values wherever it can adapt."""
        return description

    def absent_device(self, architecture: str) -> StreamExecutor:
        """Internal. A stand-in for a device that need not be here, good only for compiling and saving."""
        raise UnsupportedError(f"the platform {self.platform} compiles only for this machine's own device")

    def restore(self, signature: Module, code: Any, executor: StreamExecutor, options: Options) -> Executable:
        """Internal. The executable whose `machine_code` this is."""
        raise UnsupportedError(f"{type(self).__name__} cannot restore machine code")

    @staticmethod
    def run_pipeline(passes: Sequence[HloPass], module: Module, options: Options) -> Module:
        """Internal. Run passes in order, verifying and dumping between them as the options say."""
        from xla_backend.passes.pipeline import Pipeline

        dump = None if options.dump_dir is None else _Dumper(Path(options.dump_dir), module)
        return Pipeline(passes, verify=options.verify, after_pass=dump).run(module)


class _Dumper:
    """Writes a module, and then each changed form of it, to numbered files in a folder of its own."""

    def __init__(self, root: Path, module: Module) -> None:
        self._folder = root / f"{os.getpid()}.{next(_dump_numbers):04}.{file_stem(module.name)}"
        self._steps = itertools.count()
        self._last: Module | None = None
        self("input", module)

    def __call__(self, name: str, module: Module) -> None:
        from xla_backend.hlo.printer import print_module

        if module is self._last:
            return
        self._last = module
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{next(self._steps):03}.{name}.hlo").write_text(print_module(module), "utf-8")
        except OSError as error:
            raise InvalidArgumentError(f"cannot write to the dump folder: {error}") from None
