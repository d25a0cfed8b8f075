"""Compiles, saves, loads and runs programs directly, with NumPy arrays in and out."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from transfer import Literal, Shape
from transfer.element_type import TOKEN
from xla_backend.frontend import stored_conventions
from xla_backend.frontend.convention import Convention
from xla_backend.frontend.programs import as_literal, read_program
from xla_backend.runtime.device import Device, check_count
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.registry import get_devices
from xla_backend.runtime.source import Source
from xla_backend.saved import container, executables, machine_code
from xla_backend.saved.cache import compile_cached
from xla_backend.support.errors import Error, ExecutionError, InvalidArgumentError, UnsupportedError
from xla_backend.support.files import write_file
from xla_backend.support.options import Options, given_or_default
from xla_backend.support.validation import as_path


@contextlib.contextmanager
def reporting_failures(executable: Executable, device: Device) -> Iterator[None]:
    """Turn whatever a driver raises while a program runs into an error of ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ExecutionError(f"{executable.module.name} failed on {device.platform}: {cause}") from error


class LoadedExecutable:
    """An executable on its device, as `compile` returns it. Any number of threads may call it at once."""

    def __init__(
        self, source: Source, convention: Convention, executable: Executable, device: Device
    ) -> None:
        self._source = source
        self._convention = convention
        self._executable = executable
        self._device = device

    @functools.cached_property
    def argument_shapes(self) -> tuple[Shape, ...]:
        """The shape of each of the module's parameters."""
        return tuple(parameter.shape for parameter in self._executable.module.entry.parameters)

    @functools.cached_property
    def _argument_names(self) -> list[str]:
        return self._convention.parameter_names(len(self.argument_shapes))

    def _literals(self, arguments: Sequence[Any]) -> list[Literal]:
        """A call's arguments as the module's flat arrays, checked against its parameters."""
        module = self._executable.module
        values = self._convention.flatten(arguments, self.argument_shapes)
        check_count(module, len(values))
        literals = []
        for name, value, shape in zip(self._argument_names, values, self.argument_shapes, strict=True):
            literal = as_literal(name, value, shape)
            if literal.shape != shape and shape.element_type is not TOKEN:
                raise InvalidArgumentError(f"{name} of {module.name} must be {shape}, not {literal.shape}")
            literals.append(literal)
        return literals

    def __call__(self, *arguments: Any) -> Any:
        """Run and wait. The arguments stay as they are, and the results are new arrays."""
        device = self._device
        literals = self._literals(arguments)
        with reporting_failures(self._executable, device):
            inputs = [device.put(literal) for literal in literals]
            results, done = device.run(self._executable, inputs, donated=range(len(inputs)))
            done.wait()
            arrays = [device.read(result).value for result in results]
        return self._convention.unflatten(arrays)

    def text(self, stage: str = "optimized") -> str:
        """The program for people to read: `optimized`, or on the cpu also `kernel`, `llvm` or `asm`."""
        return self._executable.text(stage)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `load` reads in any later release, on any machine."""
        from xla_backend.importer.parsing import portable_artifact  # Loading MLIR is slow.

        if machine_code.calls_python(self._executable):
            name = self._executable.module.name
            raise UnsupportedError(f"{name} cannot be saved, as it has a callback into Python")
        content = portable_artifact(self._source.joined(), self._source.is_trusted)
        portable = dataclasses.replace(self._source, content=content)
        saved = executables.container_of(portable, self._executable, self._device)
        saved.manifest["convention"] = stored_conventions.encode_convention(self._convention, saved.sections)
        write_file(path, container.pack(saved))


def compile(
    function_or_module: Any, /, *example_args: Any, platform: str = "cpu", options: Options | None = None
) -> LoadedExecutable:
    """Compile a JAX function, a `jax.export.Exported`, StableHLO or HLO as text or bytes, or such a file.

    The examples give the arguments' shapes, and a module needs them only if it has symbolic dimensions.
    Without `options` the environment's apply.
    """
    return compile_for(get_devices(platform)[0], function_or_module, example_args, options)


def compile_for(
    device: Device,
    function_or_module: Any,
    examples: Sequence[Any],
    options: Options | None,
    makes_up: bool = False,
) -> LoadedExecutable:
    """`compile`, for a device that may be absent. `import_module` explains `makes_up`."""
    options = given_or_default(options)
    program = read_program(function_or_module, examples, device.platform)
    source = dataclasses.replace(program.source, makes_up=makes_up)
    return LoadedExecutable(source, program.convention, compile_cached(source, device, options), device)


def load(
    path: str | os.PathLike[str], /, *, platform: str | None = None, options: Options | None = None
) -> LoadedExecutable:
    """Read a saved executable, by default for the platform that saved it.

    It is compiled again, with a warning in the log, unless its machine code is for this CPU and release.
    The file holds machine code, so load only what you would run.
    """
    return load_file(as_path("the file", path), platform, given_or_default(options))


def load_file(path: Path, platform: str | None, options: Options, is_flat: bool = False) -> LoadedExecutable:
    """`load`. With `is_flat` the function's pytrees are left out, so their classes need not be known."""
    saved = executables.read(path)
    with container.reading_manifest(str(path)):
        source = executables.source_of(saved)
        platform = platform or saved.manifest["platform"]
        stored = None if is_flat else saved.manifest["convention"]
        convention = stored_conventions.decode_convention(stored, saved.sections)
    device = get_devices(platform)[0]
    executable = executables.executable_of(saved, str(path), device, options)
    with container.reading_manifest(str(path)):
        stored_conventions.check_convention(convention, executable.module)
    return LoadedExecutable(source, convention, executable, device)
