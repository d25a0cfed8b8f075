"""A worker process, which opens the device and runs what it is sent. Reproducers share its functions."""

from __future__ import annotations

import faulthandler
import io
import os
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from transfer import Shape
from xla_backend.runtime.device import Device
from xla_backend.runtime.registry import get_devices, register_backend
from xla_backend.support.errors import UnsupportedError
from xla_backend.tools.kit import probes
from xla_backend.tools.kit.trials import RUN_ERROR, UNSUPPORTED, failure_of, tolerances_of
from xla_backend.tools.testing.differential import Failure


def _array(shape: Shape, data: bytes) -> np.ndarray:
    return np.frombuffer(data, shape.element_type.dtype).reshape(shape.dimensions).copy()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy's own pickling makes copies of dtypes, which the evaluator takes for foreign ones."""
        return (
            (_array, (Shape.of(value), value.tobytes())) if isinstance(value, np.ndarray) else NotImplemented
        )


def encode(message: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(message)
    return stream.getvalue()


def platform_name(platform: str) -> str:
    """The name under which a backend given as `module:ATTRIBUTE` is registered."""
    return "checked_" + re.sub(r"[^a-z0-9]", "_", platform.lower()) if ":" in platform else platform


def open_devices(platform: str) -> list[Device]:
    if ":" in platform:
        register_backend(platform_name(platform), pkgutil.resolve_name(platform))
    devices = get_devices(platform_name(platform))
    tolerances_of(devices[0])
    return devices


def run_probe(
    devices: Sequence[Device], function: Callable[..., None], settings: Sequence[Any]
) -> Failure | None:
    """On each of the platform's devices. A transfer may refuse a type."""
    for device in devices:
        where = f"{function.__name__}({', '.join(map(repr, settings))})"
        where += f" on device {device.executor.ordinal}" * (len(devices) > 1)
        try:
            function(device, *settings)
        except probes.Broken as error:
            return Failure("broken contract", f"{where}: {error}")
        except Exception as error:
            is_gap = isinstance(error, UnsupportedError) and function.__name__ == probes.transfer.__name__
            failure = failure_of(UNSUPPORTED if is_gap else RUN_ERROR, error)
            return Failure(failure.kind, f"{where}: {failure.detail}")
    return None


def _serve(connection: Connection, platform: str) -> None:
    """Answers None once the device is open, or else why not; then each request with its function's result."""
    try:
        devices = open_devices(platform)
    except Exception as error:  # A missing driver may raise anything.
        connection.send_bytes(encode(f"{type(error).__name__}: {error}"))
        return
    connection.send_bytes(encode(None))
    while True:
        function, arguments, timeout = pickle.loads(connection.recv_bytes())
        # It needs no GIL, shows where each thread is stuck, and works even if the parent is gone.
        faulthandler.dump_traceback_later(timeout, exit=True)
        answer = function(devices, *arguments)
        faulthandler.cancel_dump_traceback_later()
        connection.send_bytes(encode(answer))


def main() -> None:
    faulthandler.enable()
    try:
        _serve(Connection(int(sys.argv[1])), sys.argv[2])
    except EOFError:
        os._exit(0)
