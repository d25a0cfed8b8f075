"""Checks of a device's memory, streams, events and transfers against their classes' contracts.

A probe takes a device and one setting, and raises `Broken` with what it saw. Its source is copied into
its reproducer, so each reads as a whole.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stream_executor import Event, Stream
from transfer import Literal, Shape
from transfer.element_type import ELEMENT_TYPES
from xla_backend.runtime.device import Device
from xla_backend.tools.testing.comparison import mismatch
from xla_backend.tools.testing.random_programs.dice import Dice

_SIZES = (1, 3, 16, 255, 256, 257, 4099, (1 << 20) + 5, (1 << 24) + 1)
_DIMENSIONS = ((), (0,), (1,), (7,), (3, 0, 2), (2, 3), (9, 131), (131, 9), (2, 3, 5, 7))
_DELAYS = (0.2,)
"""In seconds: long enough that whatever does not wait for slow work overtakes it."""


class Broken(Exception):
    """The device broke a contract."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """A check of the runtime, with the settings to call it with."""

    part: str
    function: Callable[..., None]
    settings: Sequence[Any]
    """Tried in order, so that the first to fail is the smallest."""


PROBES: list[Probe] = []


def _probe(part: str, settings: Sequence[Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        PROBES.append(Probe(part=part, function=function, settings=settings))
        return function

    return register


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Broken(complaint)


def require_same(actual: np.ndarray, expected: np.ndarray, complaint: str) -> None:
    if difference := mismatch(actual, expected):
        raise Broken(f"{complaint}: {difference}")


def pattern(size: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([size, seed]).integers(0, 256, size, np.uint8)


def written(device: Device, data: np.ndarray) -> Any:
    """New device memory that holds the data."""
    memory = device.executor.allocate(data.size)
    device.executor.copy_to_device(memory, data)
    return memory


def read(device: Device, memory: Any, filler: int = 0) -> np.ndarray:
    data = np.full(memory.size, filler, np.uint8)
    device.executor.copy_to_host(data, memory)
    return data


def new_stream(device: Device) -> Stream:
    return device.executor.stream_class(device.executor)


def error_of(stream: Stream, submit: Callable[[], object]) -> BaseException | None:
    """What is raised at once, or else carried by the next event."""
    try:
        submit()
    except Exception as error:
        stream.record_event()
        return error
    event = stream.record_event()
    try:
        event.wait()
    except Exception as error:
        return error
    return None


# Memory


@_probe("memory", _SIZES)
def copy_to_host(device: Device, size: int) -> None:
    memory = written(device, pattern(size))
    require_same(read(device, memory, 0), read(device, memory, 255), "copy_to_host left bytes unwritten")
    guarded = np.full(size + 64, 7, np.uint8)
    device.executor.copy_to_host(guarded[:size], memory)
    require(np.all(guarded[size:] == 7), "copy_to_host wrote past the end of its destination")


@_probe("memory", _SIZES)
def copy_to_device(device: Device, size: int) -> None:
    memory = device.executor.allocate(size)
    for data in (pattern(size), ~pattern(size)):
        source = data.copy()
        device.executor.copy_to_device(memory, source)
        require_same(read(device, memory), data, "after copy_to_device, copy_to_host gave other bytes")
        source += 1
        require_same(read(device, memory), data, "copy_to_device kept a reference to its source")


@_probe("memory", _SIZES)
def copy_on_device(device: Device, size: int) -> None:
    data = pattern(size)
    source, destination = written(device, data), written(device, ~data)
    device.executor.copy_on_device(destination, source)
    require_same(read(device, source), data, "copy_on_device changed its source")
    device.executor.copy_to_device(source, ~data)
    require_same(read(device, destination), data, "copy_on_device did not copy every byte")


@_probe("memory", (1, 257, 4099))
def separate_allocations(device: Device, size: int) -> None:
    live = {seed: written(device, pattern(size, seed)) for seed in range(8)}
    for seed in range(8, 16):
        device.executor.free_raw(device.executor.allocate_raw(256 * seed))
        live[seed] = written(device, pattern(size, seed))
    for seed, memory in live.items():
        require_same(read(device, memory), pattern(size, seed), "one allocation was changed through another")


@_probe("memory", (1 << 60,))
def exhausted_memory(device: Device, size: int) -> None:
    try:
        device.executor.allocate_raw(size)
    except MemoryError:
        require_same(read(device, written(device, pattern(16))), pattern(16), "the device did not recover")
    else:
        raise Broken("allocate_raw did not raise MemoryError")


@_probe("memory", (65537,))
def copies_from_threads(device: Device, size: int) -> None:
    def round_trip(seed: int) -> None:
        data = pattern(size, seed)
        require_same(read(device, written(device, data)), data, "concurrent copies disturbed one another")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(round_trip, range(64)))


# Streams


@_probe("streams", (2, 200))
def order_of_work(device: Device, count: int) -> None:
    stream = new_stream(device)
    ran = []

    def work(number: int) -> None:
        time.sleep(0.05 if number == 0 else 0)
        ran.append(number)

    finished = threading.Event()
    for number in range(count):
        stream.enqueue(partial(work, number))
    stream.enqueue(finished.set)
    stream.record_event().wait()
    finished.wait()
    require(ran == list(range(count)), f"enqueued work ran in the order {ran[:20]}")


@_probe("streams", (1, 4099, (1 << 22) + 1))
def order_of_copies(device: Device, size: int) -> None:
    stream = new_stream(device)
    old = pattern(size)
    new = ~pattern(size)
    seen = []
    first = written(device, old)
    second = written(device, old)
    destination = old.copy()
    finished = Event()
    stream.enqueue(lambda: time.sleep(0.05))
    stream.enqueue(lambda: seen.append(read(device, first)))
    stream.copy_to_device(first, new)
    stream.copy_on_device(second, first)
    stream.copy_to_host(destination, second)
    stream.enqueue(lambda: seen.append(destination.copy()))
    stream.enqueue(finished.complete)
    stream.record_event().wait()
    finished.wait()
    require_same(seen[0], old, "a copy overtook the work before it")
    require_same(seen[1], new, "the stream's three copies had not all happened before the work after them")


@_probe("streams", _DELAYS)
def wait_for(device: Device, delay: float) -> None:
    stream = new_stream(device)
    awaited = Event()
    seen = Event()
    threading.Timer(delay, awaited.complete).start()
    stream.wait_for(awaited)
    stream.enqueue(lambda: seen.complete(None if awaited.is_ready else Broken("wait_for held no work back")))
    stream.record_event().wait()
    seen.wait()


# Events


@_probe("events", _DELAYS)
def event_follows_work(device: Device, delay: float) -> None:
    stream = new_stream(device)
    ended = threading.Event()
    stream.enqueue(lambda: time.sleep(delay))
    stream.enqueue(ended.set)
    stream.record_event().wait()
    require(ended.is_set(), "record_event's event was ready before the work enqueued ahead of it had ended")


@_probe("events", ((1 << 24) + 1,))
def event_follows_copies(device: Device, size: int) -> None:
    stream = new_stream(device)
    data = pattern(size)
    memory = written(device, ~data)
    destination = ~data
    stream.copy_to_device(memory, data)
    stream.copy_to_host(destination, memory)
    stream.record_event().wait()
    require_same(destination[::-1].copy(), data[::-1], "the event was ready before the copies had ended")


@_probe("events", ("planted",))
def event_carries_error(device: Device, message: str) -> None:
    def fail() -> None:
        raise RuntimeError(message)

    stream = new_stream(device)
    failed = Event()
    require(message in str(error_of(stream, lambda: stream.enqueue(fail))), "the error of some work was lost")
    require(not error_of(stream, lambda: stream.enqueue(lambda: None)), "an error outlived its event")
    failed.complete(RuntimeError(message))
    require(message in str(error_of(stream, lambda: stream.wait_for(failed))), "wait_for lost an error")


# Transfers, for each type


@_probe("transfers", _DIMENSIONS)
def transfer(device: Device, dimensions: tuple[int, ...], type_name: str) -> None:
    array = Dice(0).array(Shape(ELEMENT_TYPES[type_name], dimensions))
    source = np.array(array, order="F")
    on_device = device.put(Literal.of(source))
    source[...] = np.ones((), source.dtype)
    require_same(np.array(device.read(on_device).value), array, "an array changed on its way there and back")
    require_same(np.array(device.read(device.copy(on_device)).value), array, "a copy of an array differs")
    first, (second,) = device.read(device.put(Literal.of((source, (array,))))).value
    require_same(np.array(first), source, "an element of a tuple changed")
    require_same(np.array(second), array, "an element of a nested tuple changed")
