"""What runs in a worker process, which opens the device. Reproducers share these functions."""

from __future__ import annotations

import faulthandler
import io
import pickle
import pkgutil
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from transfer import Shape
from xla_backend.runtime.device import Device
from xla_backend.runtime.registry import get_devices, register_backend
from xla_backend.support.errors import UnsupportedError
from xla_backend.tools.kit import probes
from xla_backend.tools.kit.trials import RUN_ERROR, UNSUPPORTED, failure_of, tolerances_of
from xla_backend.tools.testing.differential import Failure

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


def open_devices(platform: str) -> list[Device]:
    """The platform's devices, once the tolerances that it states have been checked."""
    if ":" in platform:
        register_backend(platform_name(platform), pkgutil.resolve_name(platform))
    devices = get_devices(platform_name(platform))
    tolerances_of(devices[0])
    return devices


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
            failure = failure_of(UNSUPPORTED if is_gap else RUN_ERROR, error)
            return Failure(failure.kind, f"{where}: {failure.detail}")
    return None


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
