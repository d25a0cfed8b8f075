"""What runs in a worker process, which opens the device. Reproducers share these functions."""

from __future__ import annotations

import dataclasses
import faulthandler
import io
import pickle
import pkgutil
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from transfer import Shape
from xla_backend.backends.grid.compiler import KernelCompiler
from xla_backend.hlo.ir import Computation, Module
from xla_backend.runtime.call_registry import register_custom_call
from xla_backend.runtime.device import Device
from xla_backend.runtime.registry import get_devices, register_backend
from xla_backend.runtime.tolerances import Tolerances
from xla_backend.support.errors import UnsupportedError
from xla_backend.support.options import Options
from xla_backend.tools.kit import probes
from xla_backend.tools.kit.catalog.control_flow import CUSTOM_CALL_TARGET, custom_call_target
from xla_backend.tools.kit.verdicts import judge
from xla_backend.tools.testing.comparison import mismatch
from xla_backend.tools.testing.differential import Failure, changed_argument, run_on
from xla_backend.tools.testing.sample import Sample

UNSUPPORTED = "unsupported"
"""The kind of failure that is none: the backend declared the gap."""
RUN_ERROR = "error while running"

_devices: list[Device] = []
"""Those that this worker has opened."""


def _array(shape: Shape, data: bytes) -> np.ndarray:
    return np.frombuffer(data, shape.element_type.dtype).reshape(shape.dimensions).copy()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy's own pickling makes copies of dtypes, which the evaluator takes for foreign ones."""
        if isinstance(value, np.ndarray):
            return _array, (Shape.of(value), value.tobytes())
        return NotImplemented


def encode(message: Any) -> bytes:
    """A pickle whose arrays keep their very dtypes."""
    stream = io.BytesIO()
    _Pickler(stream).dump(message)
    return stream.getvalue()


def platform_name(platform: str) -> str:
    """The name under which a backend given as `module:ATTRIBUTE` is registered."""
    return "checked_" + re.sub(r"[^a-z0-9]", "_", platform.lower()) if ":" in platform else platform


def _tolerances_of(device: Device) -> Tolerances:
    """The errors that a device's compiler declares, in `tolerances` or in its capabilities."""
    compiler = device.compiler
    stated = compiler.tolerances(device.executor)
    if not isinstance(stated, Tolerances):
        raise TypeError(f"{type(compiler).__name__}.tolerances returned {stated!r}, not a Tolerances")
    if isinstance(compiler, KernelCompiler) and not compiler.capabilities(device.executor).keeps_subnormals:
        return dataclasses.replace(stated, keeps_subnormals=False)
    return stated


def open_devices(platform: str) -> list[Device]:
    """The platform's devices, once the tolerances that it states have been checked."""
    if ":" in platform:
        register_backend(platform_name(platform), pkgutil.resolve_name(platform))
    devices = get_devices(platform_name(platform))
    _tolerances_of(devices[0])
    return devices


def _failure_of(kind: str, error: BaseException) -> Failure:
    """A failure that gives an exception's message, and then its innermost frames."""
    frames = "".join(traceback.format_tb(error.__traceback__, -3))
    return Failure(kind, f"{type(error).__name__}: {error}\n{frames}".rstrip())


def run_probe(
    devices: Sequence[Device], function: Callable[..., None], settings: Sequence[Any]
) -> Failure | None:
    """Run a probe on each device, and return the first failure. A transfer may refuse a type."""
    for device in devices:
        where = f"{function.__name__}({', '.join(map(repr, settings))})"
        if len(devices) > 1:
            where += f" on device {device.executor.ordinal}"
        try:
            function(device, *settings)
        except probes.Broken as error:
            return Failure("broken contract", f"{where}: {error}")
        except Exception as error:
            is_gap = isinstance(error, UnsupportedError) and function.__name__ == probes.transfer.__name__
            failure = _failure_of(UNSUPPORTED if is_gap else RUN_ERROR, error)
            return Failure(failure.kind, f"{where}: {failure.detail}")
    return None


def _merged(samples: Sequence[Sample]) -> Module:
    if len(samples) == 1:
        return samples[0].module
    entries = [sample.module.entry for sample in samples]
    parameters = [parameter for entry in entries for parameter in entry.parameters]
    results = [result for entry in entries for result in entry.results]
    return Module(name="batch", entry=Computation(parameters, results))


def run_samples(
    devices: Sequence[Device], samples: Sequence[Sample], options: Options
) -> Failure | list[Failure | None]:
    """Run many small samples as one module: a verdict for each, or the failure of them all together."""
    device = devices[0]
    module = _merged(samples)
    register_custom_call(CUSTOM_CALL_TARGET, custom_call_target)
    try:
        for value in (*module.entry.parameters, *module.entry.results):
            device.transfers.choose_layout(value.shape)
        executable = device.compile(module, options)
    except UnsupportedError as error:
        return Failure(UNSUPPORTED, str(error))
    except Exception as error:  # Whatever a backend raises on a valid program is a finding.
        return _failure_of("error while compiling", error)
    arguments = [argument for sample in samples for argument in sample.arguments]
    try:
        results, kept = run_on(device, executable, arguments)
        again, _ = run_on(device, executable, arguments)
    except Exception as error:
        return _failure_of(RUN_ERROR, error)
    if failure := changed_argument(kept, arguments):
        return failure

    verdicts = []
    start = 0
    tolerances = _tolerances_of(device)
    for sample in samples:
        own = slice(start, start + len(sample.module.entry.results))
        start = own.stop
        change = next(filter(None, map(mismatch, again[own], results[own])), "")
        unrepeatable = Failure("unrepeatable", f"in a second run, {change}") if change else None
        verdicts.append(judge(sample, results[own], tolerances) or unrepeatable)
    return verdicts


def start_worker(platform: str) -> str | None:
    """Open the devices for later requests, or say why that failed."""
    faulthandler.enable()
    try:
        _devices[:] = open_devices(platform)
    except Exception as error:  # A missing driver may raise anything.
        return f"{type(error).__name__}: {error}"
    return None


def answer(request: bytes) -> bytes:
    """Call an encoded function on the devices and its arguments, and encode the result."""
    function, arguments = pickle.loads(request)
    return encode(function(_devices, *arguments))
