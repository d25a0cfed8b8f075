"""Compiles a program so that it times its kernels, runs it, and reports."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from xla_backend.frontend.api import LoadedExecutable, compile, reporting_failures
from xla_backend.frontend.programs import without_static
from xla_backend.runtime.profiling.profile import Profile
from xla_backend.runtime.profiling.reports import profile_of
from xla_backend.support.options import Options, given_or_default
from xla_backend.support.validation import as_count


class _ProfiledOptions(Options):
    """The user's options, with the switch on that users cannot set."""

    is_profiled = True


def profiled(options: Options | None) -> Options:
    """The options, for an executable that times its kernels and writes no report."""
    return _ProfiledOptions(**vars(dataclasses.replace(given_or_default(options), profile_dir=None)))


def profile(
    function_or_module: Any,
    /,
    *arguments: Any,
    platform: str = "cpu",
    options: Options | None = None,
    runs: int = 10,
) -> Profile:
    """Compile a program as `compile` does, run it once to warm up and then `runs` times, and report those."""
    options = profiled(options)
    loaded = compile(function_or_module, *arguments, platform=platform, options=options)
    return profile_runs(loaded, without_static(function_or_module, arguments), options, runs)


def profile_runs(loaded: LoadedExecutable, arguments: Sequence[Any], options: Options, runs: int) -> Profile:
    """Run an executable that was compiled with `profiled` options, and report all runs but a warm-up."""
    runs = as_count("runs", runs)
    device, executable = loaded._device, loaded._executable
    literals = loaded._literals(arguments)
    with reporting_failures(executable, device):
        inputs = list(map(device.put, literals))
        for run in range(1 + runs):
            _, done = device.run(executable, inputs, ())
            done.wait()
            if run == 0:
                executable.timings(reset=True)
    return profile_of(device, executable, options)
