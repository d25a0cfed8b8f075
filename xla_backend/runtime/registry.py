"""The backends that this process knows, and the devices of those that have started."""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from stream_executor import Platform, Stream, StreamExecutor
from transfer import TransferManager
from xla_backend.runtime.compiler import Compiler
from xla_backend.runtime.device import Device
from xla_backend.runtime.executable import Executable
from xla_backend.support.errors import Error, InvalidArgumentError, UnsupportedError
from xla_backend.support.validation import require

ENTRY_POINT_GROUP = "xla_backend.backends"
_BUILT_IN = {
    "cpu": "xla_backend.backends.cpu:BACKEND",
    "interpreter": "xla_backend.backends.interpreter:BACKEND",
    "opencl": "xla_backend.backends.opencl:BACKEND",
    "cuda": "xla_backend.backends.cuda.backend:BACKEND",
}


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The four classes of a platform. Only `executor` is given an argument, its device's number."""

    executor: type[StreamExecutor]
    compiler: type[Compiler]
    executable: type[Executable]
    transfer_manager: type[TransferManager] = TransferManager

    def __post_init__(self) -> None:
        _check_class("executor", self.executor, StreamExecutor)
        count = self.executor.device_count
        require(callable(count), f"{self.executor.__name__}.device_count", "a class method", count)
        _check_class("stream_class", self.executor.stream_class, Stream)
        _check_class("compiler", self.compiler, Compiler)
        _check_class("executable", self.executable, Executable)
        _check_class("transfer_manager", self.transfer_manager, TransferManager)


def _check_class(role: str, given: object, base: type) -> None:
    if not (isinstance(given, type) and issubclass(given, base)):
        raise InvalidArgumentError(f"a backend's {role} must be a subclass of {base.__name__}, not {given!r}")
    if inspect.isabstract(given):
        missing = ", ".join(sorted(vars(given)["__abstractmethods__"]))
        raise InvalidArgumentError(f"{given.__name__} does not implement {missing}")


_lock = threading.RLock()
_backends: dict[str, Backend] = {}
_devices: dict[str, list[Device]] = {}


def register_backend(name: str, backend: Backend) -> None:
    """Add a platform. JAX knows it as `xb_NAME` if this comes before JAX first uses a device."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise InvalidArgumentError(f"a platform's name has lower-case letters, digits and _, unlike {name!r}")
    if not isinstance(backend, Backend):
        raise InvalidArgumentError(f"platform {name} must be given as a Backend, not {backend!r}")
    with _lock:
        if name in _BUILT_IN or _backends.setdefault(name, backend) is not backend:
            raise InvalidArgumentError(f"there is a platform named {name} already")


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def _installed() -> dict[str, str]:
    """Where the backends of installed packages are, by their platforms' names."""
    from importlib.metadata import entry_points  # It is slow to load.

    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def platform_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *sorted(_installed()), *_backends]))


def get_backend(name: str) -> Backend:
    """A platform's backend, whose package is imported now if it is not yet."""
    with _lock:
        if name in _BUILT_IN:
            return pkgutil.resolve_name(_BUILT_IN[name])
        if name not in _backends:
            place = _installed().get(name)
            if place is None:
                raise InvalidArgumentError(
                    f"unknown platform {name!r}; there are {', '.join(platform_names())}"
                )
            register_backend(name, pkgutil.resolve_name(place))
        return _backends[name]


def _new_compiler(name: str) -> Compiler:
    backend = get_backend(name)
    compiler = backend.compiler()
    compiler.platform = name
    compiler.transfers = backend.transfer_manager()
    return compiler


def absent_device(name: str, architecture: str) -> Device:
    """A platform's device of this architecture, for which programs can be compiled and saved but not run."""
    with _starting(name):
        compiler = _new_compiler(name)
    return Device(name, compiler.absent_device(architecture), compiler, compiler.transfers)


@contextlib.contextmanager
def _starting(name: str) -> Iterator[None]:
    """Report a built-in platform's missing package, driver or device as an error with no traceback."""
    try:
        yield
    except (ImportError, RuntimeError) as error:
        if isinstance(error, Error) or not is_built_in(name):
            raise
        raise UnsupportedError(f"platform {name} cannot start: {error}") from None


def get_devices(name: str) -> list[Device]:
    """A platform's devices. The first call starts the platform."""
    require(isinstance(name, str), "the platform", "a name such as 'cpu'", name)
    with _lock, _starting(name):
        if name not in _devices:
            platform = Platform(name, get_backend(name).executor)
            if platform.device_count < 1:
                raise InvalidArgumentError(f"platform {name} has no device")
            compiler = _new_compiler(name)
            executors = map(platform.executor, range(platform.device_count))
            _devices[name] = [Device(name, executor, compiler, compiler.transfers) for executor in executors]
        return _devices[name]
