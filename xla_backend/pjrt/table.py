"""The function table that jaxlib calls, which all our platforms share.

It is filled in two stages, because every JAX process pays for the first: what starts a client, and then
everything about arrays and executables, when the first of those is made. A slot is served by native code,
by a Python handler, or from the prepared answers of an `ApiObject`.
"""

from __future__ import annotations

import ctypes
import functools
import pkgutil
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from codegen.ir import Builder, Value
from codegen.ir.record import Record
from stream_executor.host.native import fill, once
from xla_backend.pjrt import api
from xla_backend.pjrt.api import SUBJECT, Code
from xla_backend.pjrt.arena import Arena, int32, words
from xla_backend.pjrt.native import basics
from xla_backend.pjrt.native.library import NativeLibrary
from xla_backend.pjrt.native.records import FRAME, LAUNCH, OBJECT
from xla_backend.pjrt.native.trampoline import call_python, define_trampoline
from xla_backend.runtime.jax_internals.versions import stablehlo_version
from xla_backend.support.errors import ExecutionError, InvalidArgumentError, UnsupportedError

_HANDLERS = {
    "Client_Create": ("client_calls:create", api.CLIENT_CREATE),
    "Client_LookupDevice": ("client_calls:lookup_device", api.LOOKUP_DEVICE),
    "Client_LookupAddressableDevice": ("client_calls:lookup_own_device", api.LOOKUP_DEVICE),
    "Client_DefaultDeviceAssignment": ("client_calls:default_assignment", api.DEFAULT_ASSIGNMENT),
    "Device_MemoryStats": ("client_calls:memory_stats", api.DEVICE_MEMORY_STATS),
    "Client_BufferFromHostBuffer": ("buffer_calls:from_host", api.FROM_HOST),
    "Buffer_CopyToMemory": ("buffer_calls:copy_to_memory", api.COPY),
    "Buffer_CopyToDevice": ("buffer_calls:copy_to_device", api.COPY),
    "Buffer_UnsafePointer": ("interchange:buffer_address", SUBJECT),
    "Client_CreateViewOfDeviceBuffer": ("interchange:borrow", api.BORROW),
    "Device_ForeignStream": ("interchange:foreign_stream", api.FOREIGN_STREAM),
    "LoadedExecutable_Execute": ("executable_calls:execute", api.EXECUTE),
    "Executable_OptimizedProgram": ("executable_calls:program_text", api.OPTIMIZED_PROGRAM),
    "Executable_GetCostAnalysis": ("executable_calls:cost_analysis", api.COST_ANALYSIS),
    "Executable_GetCompiledMemoryStats": ("executable_calls:memory_analysis", SUBJECT),
    "Client_Compile": ("compile_calls:compile_program", api.COMPILE),
    "Executable_Serialize": ("compile_calls:serialize", api.SERIALIZE),
    "Executable_DeserializeAndLoad": ("compile_calls:deserialize", api.DESERIALIZE),
    "TopologyDescription_Fingerprint": ("compile_calls:topology_fingerprint", SUBJECT),
    "abandon_execution": ("executable_calls:abandon_execution", api.EXECUTE),
    "launch_on_threads": ("ensemble:launch_on_threads", LAUNCH),
    "start_queue": ("long_calls:start_queue", OBJECT),
}
"""The slots that Python serves, and some calls of our own, each with its handler and its arguments' record.

A handler is imported at its first call. It takes the arguments, and whether an earlier attempt was
interrupted at some unknown point. jaxlib survives an error from each of these.
"""
HANDLER_NUMBERS = {name: number for number, name in enumerate(_HANDLERS)}

_NOTHING_TO_DO = ("Plugin_Initialize", "Client_Destroy", "Error_ForEachPayload", "Layout_Destroy")
_MOST_ANSWERS = 18
"""How many getters one `ApiObject` may have."""
_PYTHON_OBJECT = OBJECT.structure.python_object.offset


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
def _handler(number: int) -> tuple[Callable[[Any, bool], None], Any]:
    name, record = list(_HANDLERS.values())[number]
    return pkgutil.resolve_name(f"{__package__}.{name}"), record.structure


def _dispatch(address: int) -> None:
    frame = FRAME.structure.from_address(address)
    try:
        handler, structure = _handler(frame.handler)
        handler(structure.from_address(frame.arguments), frame.attempt > 0)
    except Exception as error:
        frame.error = api_table().new_error(error)


def _describe(error: BaseException) -> tuple[Code, str]:
    for type, code in _CODES.items():
        if isinstance(error, type):
            return code, str(error) or type.__name__
    if isinstance(error, ExecutionError):
        return Code.INTERNAL, str(error)
    # Only the text crosses the API, and nobody could find the cause of such an error without this.
    trace = "".join(traceback.format_exception(error))
    return Code.INTERNAL, f"{error.__class__.__name__}: {error}\n\n{trace}"


def _forward(handler: int, builder: Builder, arguments: Value) -> Value:
    return call_python(arguments, handler)


class ApiTable(Arena):
    """The `PJRT_Api` at `address`, and its extensions. `symbols` has the first stage's functions."""

    def __init__(self) -> None:
        super().__init__()
        self._slots: dict[str, int] = {}
        """The address of each slot."""
        extension = 0
        for type, names in api.EXTENSIONS.items():
            extension = self._lay_out(int32(type, 0) + words(extension), names)
        version = words(24, 0) + int32(*api.VERSION)
        self.address = self._lay_out(words(extension) + version, api.SLOTS)

        library = NativeLibrary(is_cold=True)
        basics.define_errors(library)
        basics.define_layouts(library)
        attributes, count = self.named_values({"stablehlo_current_version": stablehlo_version()})
        library.entry("Plugin_Attributes", lambda _, x: fill(SUBJECT, x, subject=attributes, answer=count))
        define_trampoline(library, _dispatch)
        for name, number in HANDLER_NUMBERS.items():
            library.entry(name, functools.partial(_forward, number))
        for number in range(_MOST_ANSWERS):
            basics.define_answer(library, number)

        self.symbols = library.load({})
        self.do_nothing = self.symbols["do_nothing"]
        """It also serves as the deleter of answers that need no freeing."""
        self._new_error = library.function("new_error")
        self.fill(dict.fromkeys(self._slots, self.symbols["unimplemented"]))
        self.fill(dict.fromkeys(_NOTHING_TO_DO, self.do_nothing))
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


@once
def api_table() -> ApiTable:
    return ApiTable()


@functools.cache
def _serve_answers(slots: tuple[str, ...]) -> None:
    """Have each slot give the answer whose number is its place in the list."""
    table = api_table()
    table.fill({slot: table.symbols[f"answer_{number}"] for number, slot in enumerate(slots)})


class ApiObject(Arena):
    """The Python side of the opaque pointer `address`, whose getters answer natively from prepared bytes.

    jaxlib aborts the process if a getter fails, so none may depend on Python being able to run.
    """

    def __init__(self, record: Record = OBJECT) -> None:
        super().__init__()
        self.record = record.structure(python_object=id(self))
        self.address = ctypes.addressof(self.record)

    def set_answers(self, **answers: bytes | tuple[int, ...]) -> None:
        """Give each slot its answer: the bytes or words of its arguments after the pointer to this object.

        All objects that answer one slot must list the same slots in the same order.
        """
        contents = [answer if isinstance(answer, bytes) else words(*answer) for answer in answers.values()]
        address = self.keep(b"".join(contents))
        index = []
        for content in contents:
            index += [address, len(content)]
            address += len(content)
        self.record.answers = self.keep(words(*index))
        _serve_answers(tuple(answers))


def object_at(address: int) -> Any:
    """The `ApiObject` behind a pointer."""
    return ctypes.py_object.from_address(address + _PYTHON_OBJECT).value
