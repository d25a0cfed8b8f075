"""The commands that take a program: `run`, `show`, `profile`, `compile` and `aot`."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from transfer import Shape
from xla_backend.aot.options import AotCompilationOptions
from xla_backend.frontend.api import LoadedExecutable, compile_for, load, load_file
from xla_backend.frontend.programs import read_program
from xla_backend.hlo.printer import print_module
from xla_backend.runtime.registry import absent_device, get_devices
from xla_backend.saved import executables
from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.options import Options, given_or_default
from xla_backend.tools.array_files import as_arguments, as_examples, read_arrays, write_arrays
from xla_backend.tools.profiler import profile_runs, profiled

_logger = logging.getLogger("xla_backend")


def _executable(
    arguments: argparse.Namespace,
    inputs: list[np.ndarray],
    options: Options | None = None,
    makes_up: bool = False,
) -> LoadedExecutable:
    """The file, loaded or compiled. Even a saved function takes and returns its module's flat arrays here."""
    options = given_or_default(options)
    if executables.is_saved(arguments.file):
        return load_file(arguments.file, arguments.platform, options, is_flat=True)
    device = get_devices(arguments.platform or "cpu")[0]
    return compile_for(device, arguments.file, as_examples(inputs), options, makes_up)


def _protect(files: Sequence[Path], output: str | None) -> None:
    """Refuse an output that would overwrite one of these files, which the command reads."""
    for file in files:
        if output is not None and os.path.isfile(output) and file.is_file() and file.samefile(output):
            raise InvalidArgumentError(f"the output would overwrite {file}, which is read: name another")


def _compile(arguments: argparse.Namespace) -> None:
    path = arguments.file
    is_saved = executables.is_saved(path)
    # An output may bring a file of its own kind up to date.
    _protect(arguments.input if is_saved else [path, *arguments.input], arguments.output)
    if arguments.arch is not None:
        if is_saved:
            raise InvalidArgumentError(f"--arch takes StableHLO or HLO, and {path} is a saved executable")
        device = absent_device(arguments.platform or "cpu", arguments.arch)
        executable = compile_for(device, path, as_examples(read_arrays(arguments.input)), None)
    elif is_saved:
        executable = load(path, platform=arguments.platform)
    else:
        executable = _executable(arguments, read_arrays(arguments.input))
    executable.save(arguments.output)


def _aot(arguments: argparse.Namespace) -> None:
    from xla_backend.aot.build import compile_ahead_of_time  # The other commands do without it.

    examples = as_examples(read_arrays(arguments.input))
    options = AotCompilationOptions(
        triple=arguments.target,
        cpu=arguments.cpu,
        features=arguments.features,
        name=arguments.name,
        threads=arguments.threads,
        optimize_size=arguments.optimize_size,
        ram_limit=arguments.ram_limit,
        extras=arguments.extra,
    )
    by_stem = {path.stem: path for path in arguments.files}
    if len(by_stem) < len(arguments.files):
        raise InvalidArgumentError("the files' stems name the functions, so they must differ")
    if examples and len(by_stem) > 1:
        raise InvalidArgumentError("--input sizes one file: size each with the command `compile` first")
    subject = by_stem if len(by_stem) > 1 else arguments.files[0]
    result = compile_ahead_of_time(subject, *examples, options=options)
    result.write(arguments.output)
    print(result)


def _random_input(shape: Shape) -> np.ndarray:
    """Floats in [0, 1), and zeros of other types, which may be indices or trip counts."""
    values = np.random.default_rng(0).random(shape.dimensions, np.float32) * shape.element_type.is_float
    return np.asarray(values).astype(shape.element_type.dtype)


def _profile(arguments: argparse.Namespace) -> None:
    _protect([arguments.file, *arguments.input], arguments.trace)
    inputs = read_arrays(arguments.input)
    options = profiled(None)
    executable = _executable(arguments, inputs, options, makes_up=True)
    if executable.argument_shapes and not inputs:
        _logger.warning("the inputs are made up: floats from 0 to 1, and otherwise zeros")
        inputs = list(map(_random_input, executable.argument_shapes))
    inputs = as_arguments(inputs, executable.argument_shapes)
    profile = profile_runs(executable, inputs, options, arguments.runs)
    print(profile)
    if arguments.trace is not None:
        profile.write_trace(arguments.trace)


def _run(arguments: argparse.Namespace) -> None:
    _protect([arguments.file], arguments.output)
    inputs = read_arrays(arguments.input)
    executable = _executable(arguments, inputs)
    outputs = executable(*as_arguments(inputs, executable.argument_shapes))
    results = outputs if isinstance(outputs, tuple) else (outputs,)
    if arguments.output is not None:
        write_arrays(arguments.output, results)
        return
    for number, result in enumerate(results):
        print(f"result {number}: {Shape.of(result)}\n{result}")


def _show(arguments: argparse.Namespace) -> None:
    inputs = read_arrays(arguments.input)
    if arguments.stage == "hlo":
        program = read_program(arguments.file, as_examples(inputs), arguments.platform or "cpu")
        print(print_module(dataclasses.replace(program.source, makes_up=True).read()))
    else:
        print(_executable(arguments, inputs, makes_up=True).text(arguments.stage))


COMMANDS = {"aot": _aot, "compile": _compile, "profile": _profile, "run": _run, "show": _show}
