"""The function table that jaxlib calls, which all our platforms share.

It is filled in two stages, because every JAX process pays for the first: what starts a client, and then
everything about arrays and executables, when the first of those is made.
"""

from __future__ import annotations

import ctypes
import functools
import pkgutil
from collections.abc import Callable, Mapping

from codegen.ir import Builder, Value
from stream_executor.host.native import once
from xla_backend.pjrt import api
from xla_backend.pjrt.answers import QUESTIONS, Arena, int32, words
from xla_backend.pjrt.api import Code
from xla_backend.pjrt.native import basics
from xla_backend.pjrt.native.library import NativeLibrary
from xla_backend.pjrt.native.records import FRAME
from xla_backend.pjrt.native.trampoline import call_python, define_trampoline
from xla_backend.runtime.jax_internals.registration import stablehlo_version
from xla_backend.support.errors import ExecutionError, InvalidArgumentError, UnsupportedError

_HANDLERS = {
    "Client_Create": "client_calls:create",
    "Client_LookupDevice": "client_calls:lookup_device",
    "Client_LookupAddressableDevice": "client_calls:lookup_own_device",
    "Client_DefaultDeviceAssignment": "client_calls:default_assignment",
    "Device_MemoryStats": "client_calls:memory_stats",
    "Client_BufferFromHostBuffer": "buffer_calls:from_host",
    "Buffer_CopyToMemory": "buffer_calls:copy_to_memory",
    "Buffer_CopyToDevice": "buffer_calls:copy_to_device",
    "Client_Compile": "executable_calls:compile_program",
    "LoadedExecutable_Execute": "executable_calls:execute",
    "Executable_OptimizedProgram": "executable_calls:program_text",
    "Executable_GetCostAnalysis": "executable_calls:cost_analysis",
    "Executable_GetCompiledMemoryStats": "executable_calls:memory_analysis",
    "Executable_Serialize": "serialization_calls:serialize",
    "Executable_DeserializeAndLoad": "serialization_calls:deserialize",
    "TopologyDescription_Fingerprint": "serialization_calls:topology_fingerprint",
    "abandon_execution": "executable_calls:abandon_execution",
    "launch_on_threads": "ensemble:launch_on_threads",
}
"""The slots that Python serves, and two calls of our own. A handler takes the arguments' address, and whether
an earlier attempt was interrupted at some unknown point. jaxlib survives an error from each of these."""
HANDLER_NUMBERS = {name: number for number, name in enumerate(_HANDLERS)}

_NOTHING_TO_DO = ("Plugin_Initialize", "Client_Destroy", "Error_ForEachPayload", "Layout_Destroy")


class Interrupted(Exception):
    """Ctrl-C ended a call that cannot be repeated."""


_CODES = {
    Interrupted: Code.CANCELLED,
    InvalidArgumentError: Code.INVALID_ARGUMENT,
    UnsupportedError: Code.UNIMPLEMENTED,
    MemoryError: Code.RESOURCE_EXHAUSTED,
    RecursionError: Code.RESOURCE_EXHAUSTED,
}


@functools.cache
def _handler(number: int) -> Callable[[int, bool], None]:
    return pkgutil.resolve_name(f"{__package__}.{list(_HANDLERS.values())[number]}")


def _dispatch(address: int) -> None:
    frame = FRAME.structure.from_address(address)
    try:
        _handler(frame.handler)(frame.arguments, frame.attempt > 0)
    except Exception as error:
        frame.error = api_table().new_error(error)


def _describe(error: BaseException) -> tuple[Code, str]:
    import traceback

    for type, code in _CODES.items():
        if isinstance(error, type):
            return code, str(error) or type.__name__
    if isinstance(error, ExecutionError):
        return Code.INTERNAL, str(error)
    # Only the text crosses the API, and nobody could find the cause of such an error without this.
    return (
        Code.INTERNAL,
        f"{error.__class__.__name__}: {error}\n\n{''.join(traceback.format_exception(error))}",
    )


def _forward(handler: int, builder: Builder, arguments: Value) -> Value:
    return call_python(arguments, handler)


class ApiTable(Arena):
    def __init__(self) -> None:
        super().__init__()
        self._slots: dict[str, int] = {}
        """The address of each slot."""
        extension = 0
        for type, names in api.EXTENSIONS.items():
            extension = self._lay_out(int32(type, 0) + words(extension), names)
        version = words(24, 0) + int32(*api.VERSION)
        self.address = self._lay_out(words(extension) + version, api.SLOTS)

        library = NativeLibrary()
        basics.define_errors(library)
        basics.define_layouts(library)
        attributes = self.named_values({"stablehlo_current_version": stablehlo_version()})
        basics.define_plugin_attributes(library, *attributes)
        define_trampoline(library, _dispatch)
        for name, number in HANDLER_NUMBERS.items():
            library.entry(name, functools.partial(_forward, number))
        for number in range(max(map(len, QUESTIONS.values()))):
            basics.define_answer(library, number)
        library.load({})

        self.symbols = library.addresses
        self._new_error = library.function("new_error")
        self.fill(dict.fromkeys(self._slots, self.symbols["unimplemented"]))
        self.fill(dict.fromkeys(_NOTHING_TO_DO, self.symbols["do_nothing"]))
        for names in QUESTIONS.values():
            self.fill({name: self.symbols[f"answer_{number}"] for number, name in enumerate(names)})
        self.fill(self.symbols)

    def _lay_out(self, header: bytes, names: list[str]) -> int:
        """A structure of its own size, the header, and a slot for each name."""
        first = 8 + len(header)
        address = self.keep(words(first + 8 * len(names)) + header + bytes(8 * len(names)))
        self._slots.update({name: address + first + 8 * number for number, name in enumerate(names)})
        return address

    def fill(self, functions: Mapping[str, int]) -> None:
        """Put each function that is named after a slot in that slot."""
        for name in functions.keys() & self._slots.keys():
            ctypes.c_void_p.from_address(self._slots[name]).value = functions[name]

    def new_error(self, error: BaseException) -> int:
        code, message = _describe(error)
        data = message.encode(errors="replace")
        return self._new_error(code, data, len(data))

    def capsule(self) -> object:
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        return signature(("PyCapsule_New", ctypes.pythonapi))(self.address, self.keep(b"pjrt_c_api"), None)


@once
def api_table() -> ApiTable:
    return ApiTable()
