"""Runs many small samples as one module, and judges each. This runs where the backend does."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Sequence

from xla_backend.backends.grid.compiler import KernelCompiler
from xla_backend.hlo.ir import Computation, Module
from xla_backend.runtime.call_registry import register_custom_call
from xla_backend.runtime.device import Device
from xla_backend.runtime.tolerances import Tolerances
from xla_backend.support.errors import UnsupportedError
from xla_backend.support.options import Options
from xla_backend.tools.kit.catalog.control_flow import CUSTOM_CALL_TARGET, custom_call_target
from xla_backend.tools.kit.verdicts import Trial, judge
from xla_backend.tools.testing.comparison import mismatch
from xla_backend.tools.testing.differential import Failure, changed_argument, run_on

UNSUPPORTED = "unsupported"
"""The kind of failure that is none: the backend declared the gap."""
RUN_ERROR = "error while running"


def tolerances_of(device: Device) -> Tolerances:
    """The errors that a device's compiler declares, in `tolerances` or in its capabilities."""
    compiler = device.compiler
    stated = compiler.tolerances(device.executor)
    if not isinstance(stated, Tolerances):
        raise TypeError(f"{type(compiler).__name__}.tolerances returned {stated!r}, not a Tolerances")
    if isinstance(compiler, KernelCompiler) and not compiler.capabilities(device.executor).keeps_subnormals:
        return dataclasses.replace(stated, keeps_subnormals=False)
    return stated


def failure_of(kind: str, error: BaseException) -> Failure:
    """A failure that gives an exception's message, and then its innermost frames."""
    frames = "".join(traceback.format_tb(error.__traceback__, -3))
    return Failure(kind, f"{type(error).__name__}: {error}\n{frames}".rstrip())


def _merged(trials: Sequence[Trial]) -> Module:
    if len(trials) == 1:
        return trials[0].sample.module
    entries = [trial.sample.module.entry for trial in trials]
    parameters = [parameter for entry in entries for parameter in entry.parameters]
    results = [result for entry in entries for result in entry.results]
    return Module(name="batch", entry=Computation(parameters, results))


def run_trials(
    devices: Sequence[Device], trials: Sequence[Trial], options: Options
) -> Failure | list[Failure | None]:
    """A verdict for each trial, or the failure of them all together."""
    device = devices[0]
    module = _merged(trials)
    register_custom_call(CUSTOM_CALL_TARGET, custom_call_target)
    try:
        for value in (*module.entry.parameters, *module.entry.results):
            device.transfers.choose_layout(value.shape)
        executable = device.compile(module, options)
    except UnsupportedError as error:
        return Failure(UNSUPPORTED, str(error))
    except Exception as error:  # Whatever a backend raises on a valid program is a finding.
        return failure_of("error while compiling", error)
    arguments = [argument for trial in trials for argument in trial.sample.arguments]
    try:
        results, kept = run_on(device, executable, arguments)
        again, _ = run_on(device, executable, arguments)
    except Exception as error:
        return failure_of(RUN_ERROR, error)
    if failure := changed_argument(kept, arguments):
        return failure

    verdicts = []
    start = 0
    tolerances = tolerances_of(device)
    for trial in trials:
        own = slice(start, start + len(trial.sample.module.entry.results))
        start = own.stop
        change = next(filter(None, map(mismatch, again[own], results[own])), "")
        unrepeatable = Failure("unrepeatable", f"in a second run, {change}") if change else None
        verdicts.append(judge(trial, results[own], tolerances) or unrepeatable)
    return verdicts
