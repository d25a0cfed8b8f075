"""Gives custom calls the stack that they get under XLA. OpenBLAS, for one, needs several megabytes.

A thread's stack follows `ulimit -s`, except that glibc takes `unlimited` to mean 2 MB.
"""

from __future__ import annotations

import ctypes

from codegen.ir import I32, I64, POINTER, Builder, Function, Value
from stream_executor.host.native import call_c, once, pointer

_STACK_BYTES = 8 << 20
_ENOUGH_BYTES = _STACK_BYTES - (1 << 20)
"""The main thread's stack is a little less than its limit."""
_ATTRIBUTE_WORDS = 16
"""More than any system's `pthread_attr_t` takes."""
_UNKNOWN, _LARGE, _SMALL = range(3)


@once
def enlarge_new_stacks() -> None:
    """Make every thread that starts from now on large enough, be it ours, Python's or a library's."""
    libc, attributes, size = ctypes.CDLL(None), (ctypes.c_int64 * _ATTRIBUTE_WORDS)(), ctypes.c_size_t()
    libc.pthread_getattr_default_np(attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    if size.value < _STACK_BYTES:
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
        libc.pthread_setattr_default_np(attributes)
    libc.pthread_attr_destroy(attributes)


@once
def _size_key() -> int:
    """Under it each thread remembers how large its stack is, as asking can mean reading a file."""
    key = ctypes.c_uint()
    ctypes.CDLL(None).pthread_key_create(ctypes.byref(key), None)
    return key.value


def _has_small_stack(builder: Builder) -> Value:
    key = builder.constant(_size_key(), I32)
    verdict = builder.variable(call_c(builder, "pthread_getspecific", POINTER, key).convert(I64))
    with builder.if_(verdict.value.eq(_UNKNOWN)):
        attributes, size = builder.local(I64, _ATTRIBUTE_WORDS), builder.local(I64, 1)
        verdict.set(_LARGE)
        thread = call_c(builder, "pthread_self", POINTER)
        with builder.if_(call_c(builder, "pthread_getattr_np", I32, thread, attributes).eq(0)):
            call_c(builder, "pthread_attr_getstacksize", I32, attributes, size)
            call_c(builder, "pthread_attr_destroy", I32, attributes)
            with builder.if_(builder.load(I64, size) < _ENOUGH_BYTES):
                verdict.set(_SMALL)
        call_c(builder, "pthread_setspecific", I32, key, verdict.value.convert(POINTER))
    return verdict.value.eq(_SMALL)


def call_with_large_stack(builder: Builder, function: Function, *arguments: Value) -> Value:
    """Builds a call of a function from pointers to an i32. A thread whose stack is too small, such as one
    that a user started earlier, waits for a new thread to make the call."""
    enlarge_new_stacks()
    worker = Builder(builder.module, "on_new_thread", [POINTER], POINTER)
    (frame,) = worker.parameters
    passed = [worker.load(POINTER, frame, number) for number in range(len(arguments))]
    worker.store(worker.call(function, *passed), frame)
    worker.return_(0)

    result, is_done = builder.variable(0, I32), builder.variable(0)
    with builder.if_(_has_small_stack(builder)):
        frame = builder.local(POINTER, len(arguments))
        thread = builder.local(POINTER, 1)
        null = pointer(builder, 0)
        for number, argument in enumerate(arguments):
            builder.store(argument, frame, number)
        start = builder.address_of(worker.function)
        with builder.if_(call_c(builder, "pthread_create", I32, thread, null, start, frame).eq(0)):
            call_c(builder, "pthread_join", I32, builder.load(POINTER, thread), null)
            result.set(builder.load(I32, frame))
            is_done.set(1)
    with builder.if_(is_done.value.eq(0)):
        result.set(builder.call(function, *arguments))
    return result.value
