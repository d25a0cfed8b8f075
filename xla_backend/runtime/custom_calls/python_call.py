"""Targets written in Python."""

from __future__ import annotations

import ctypes
import functools
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from codegen.ir import I32, POINTER, VOID
from codegen.ir.record import Record
from codegen.simd.context import CONTEXT
from stream_executor.host import system
from transfer.element_type import TOKEN
from transfer.shape import Shape
from xla_backend.hlo.ir import ArrayAttribute, Instruction
from xla_backend.runtime.custom_calls import native
from xla_backend.runtime.custom_calls.bound_call import BoundCall
from xla_backend.support.errors import ExecutionError

_SITE = Record(enter=POINTER, call=POINTER, prefix=POINTER)
"""The trampoline's data. `call` is the `weakref.ref` of a `PythonCall`."""

_ADDRESSES = ctypes.POINTER(ctypes.c_void_p)
_ENTER = ctypes.CFUNCTYPE(
    None, ctypes.py_object, _ADDRESSES, _ADDRESSES, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int32)
)


class PythonCall(BoundCall):
    """Calls `body(*arrays)`, which returns an array, a sequence of arrays or None. It sees no tokens."""

    def __init__(self, instruction: Instruction, body: Callable[..., Any]) -> None:
        super().__init__(instruction)
        self._body = body
        self._reference = weakref.ref(self)
        enter = ctypes.cast(_enter, ctypes.c_void_p)
        self.data = self.keep(_SITE.structure(enter, id(self._reference), self.failure_prefix()))

    @staticmethod
    @functools.cache
    def function() -> int:
        """The function that calls Python. A call counts as failed unless Python stores that it succeeded.

        Ctrl-C can strike anywhere, and ctypes swallows a callback's exception and returns garbage.
        """
        builder = native.start_trampoline()
        site, operands, results, context = builder.parameters
        status = builder.local(I32, 1)
        builder.store(builder.constant(1, I32), status)
        CONTEXT.store(context, "error", 0)
        arguments = _SITE.load(site, "call"), operands, results, context, status
        builder.call_indirect(_SITE.load(site, "enter"), VOID, *arguments)
        with builder.if_(builder.load(I32, status).ne(0) & CONTEXT.load(context, "error").eq(0)):
            prefix = _SITE.load(site, "prefix")
            native.report(context, prefix, native.text(builder, "Python was interrupted"))
        builder.return_(builder.load(I32, status))
        return native.load_for_good(builder.module).address("call")

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return [np.array(result, order="C") for result in self._run(arrays)]
        except Exception as error:
            raise ExecutionError(self._explain(error)) from error

    def _run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        # The body gets copies: it may keep or change them, and the program reuses the memory.
        operands = zip(arrays, self.operand_shapes, self.operand_axes, strict=True)
        returned = self._body(
            *[np.array(array).transpose(axes) for array, shape, axes in operands if not _is_token(shape)]
        )
        if not isinstance(returned, tuple | list):
            returned = [] if returned is None else [returned]
        expected_count = sum(not _is_token(shape) for shape in self.result_shapes)
        if len(returned) != expected_count:
            raise TypeError(f"it returned {len(returned)} arrays, and the program expects {expected_count}")
        values = iter(returned)
        return [
            np.empty(0, TOKEN.dtype)
            if _is_token(shape)
            else _as_stored(np.asarray(next(values)), shape, axes)
            for shape, axes in zip(self.result_shapes, self.result_axes, strict=True)
        ]

    def _explain(self, error: BaseException) -> str:
        summary = "".join(traceback.format_exception_only(error))
        return f"{self.description} failed: {summary}\n{''.join(traceback.format_exception(error))}"

    def run_on_memory(self, operands: Any, results: Any, context: int) -> bool:
        """Serve a call from compiled code, and say whether it succeeded."""
        try:
            arrays = self._run([_view(operands[i], shape) for i, shape in enumerate(self.operand_shapes)])
            for number, shape in enumerate(self.result_shapes):
                _view(results[number], shape)[...] = arrays[number]
        except BaseException as error:
            message = self._explain(error).encode(errors="replace").replace(b"\0", b"\\0")
            CONTEXT.structure.from_address(context).error = system.function("strdup")(message)
            return False
        return True


def bind_function(function: Callable[..., Any], instruction: Instruction) -> PythonCall:
    """Bind a function that takes the call's attributes as keywords."""
    keywords = _python_value(instruction.attributes.config)
    if not keywords and instruction.attributes.backend_config:
        keywords["backend_config"] = instruction.attributes.backend_config
    return PythonCall(instruction, functools.partial(function, **keywords))


def _python_value(attribute: Any) -> Any:
    if isinstance(attribute, tuple):
        return {name: _python_value(value) for name, value in attribute}
    if isinstance(attribute, ArrayAttribute):
        return np.frombuffer(attribute.data, attribute.element_type.dtype)
    return attribute.decode(errors="surrogateescape") if isinstance(attribute, bytes) else attribute


def _is_token(shape: Shape) -> bool:
    return shape.element_type is TOKEN


def _as_stored(array: np.ndarray, shape: Shape, axes: Sequence[int]) -> np.ndarray:
    """A target's result with its axes in the order of memory."""
    dimensions = tuple(shape.dimensions[axis] for axis in axes)
    dtype = shape.element_type.dtype
    if array.shape != dimensions or array.dtype != dtype:
        raise TypeError(
            f"it returned {array.dtype}{list(array.shape)} "
            f"where the program expects {dtype}{list(dimensions)}"
        )
    return array.transpose([axes.index(axis) for axis in range(shape.rank)])


def _view(address: int, shape: Shape) -> np.ndarray:
    memory: Any = (ctypes.c_char * shape.byte_size).from_address(address) if shape.byte_size else bytearray()
    return np.frombuffer(memory, shape.element_type.dtype).reshape(shape.dimensions)


@_ENTER
def _enter(reference: Any, operands: Any, results: Any, context: int, status: Any) -> None:
    if reference().run_on_memory(operands, results, context):
        status[0] = 0
