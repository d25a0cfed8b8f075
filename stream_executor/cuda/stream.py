"""A CUDA stream, with a thread for the work that belongs on the host."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from stream_executor.cuda.driver import ContextExecutor, Status, check, cu, new_event, new_stream
from stream_executor.cuda.staging import LARGEST_DIRECT_COPY, Staging
from stream_executor.cuda.watcher import NO_FOLLOWER, Mark, Watcher
from stream_executor.event import Event
from stream_executor.memory import DeviceMemory
from stream_executor.stream import Bytes, Follower, ThreadStream, Uploader

_POLLING_SECONDS = 50e-6
"""Work that ends this soon on an idle GPU is waited for, which costs less than waking the thread."""


def _order(*, earlier: Any, later: Any) -> None:
    """Inside the context: hold one queue's later work back until the work now in another has ended."""
    marker = new_event()
    try:
        check(cu.cuEventRecord(marker, earlier))
        check(cu.cuStreamWaitEvent(later, marker, 0))
    finally:
        cu.cuEventDestroy(marker)


class CudaStream(ThreadStream):
    """A GPU's queue. Callers put work into it themselves, unless work on the host has to come first."""

    default_foreign_stream = cu.CU_STREAM_LEGACY

    def __init__(self, executor: ContextExecutor) -> None:
        super().__init__(executor)
        self._context = executor.context
        with self._context:
            self.handle = new_stream()
        self._staging = Staging(self._context)
        self._lock = threading.RLock()
        self._backlog = 0
        """The tasks on the thread that later launches must not overtake."""
        self._watcher = Watcher(self._context, self.handle)
        executor.releasers.append(self._watcher.release_passed)
        self._latest = Mark(self._watcher, 0, [])
        self._workspace: Callable[[], DeviceMemory | None] = lambda: None
        self._held: list[object] = []
        """What the launches since the last event or wait use."""

    def synchronize(self) -> None:
        with self._lock:
            held, self._held = self._held, []
        with self._context:
            check(cu.cuStreamSynchronize(self.handle))
        held.clear()

    def hold(self, used: object) -> None:
        """Inside a launch: keep something alive until the GPU has got this far."""
        self._held.append(used)

    # Work

    def _submit(self, task: Callable[[], object]) -> None:
        def counted() -> None:
            try:
                task()
            finally:
                with self._lock:
                    self._backlog -= 1

        with self._lock:
            self._backlog += 1
        super()._submit(counted)

    def enqueue(self, work: Callable[[], object]) -> None:
        def in_turn() -> None:
            self.synchronize()
            work()

        super().enqueue(in_turn)

    def _must_use_thread(self) -> bool:
        """Whether the caller's work has to wait for tasks on the thread, or be skipped after a failure."""
        batch = getattr(self._callers, "batch", None)
        return bool(self._backlog or (batch and batch.error))

    def try_launch(self, launch: Callable[[], object]) -> bool:
        """Do as `launch` does if that can happen at once, and return whether it could."""
        with self._lock:
            if self._must_use_thread():
                return False
            with self._context:
                launch()
            return True

    def launch(self, launch: Callable[[], object]) -> None:
        """Call a function that puts work into the GPU's queue: in its turn, alone, and inside the context."""

        def later() -> None:
            with self._lock, self._context:
                launch()

        if not self.try_launch(launch):
            super().enqueue(later)

    def launch_followed(
        self, after: Sequence[Event], launch: Callable[[], object], used: object, follower: Follower
    ) -> Event | None:
        """As `try_launch`, and then give the end of the work, at which the follower is called too."""
        for event in after:
            if not (self._has_in_queue(event) or (event.is_ready and event.error is None)):
                return None
        with self._lock:
            if self._must_use_thread():
                return None
            self._held.append(used)
            with self._context:
                launch()
                return self._mark(follower)

    def reserve_workspace(self, size: int) -> DeviceMemory:
        """Memory for a later `launch`. Launches run in order, so all that are pending share it."""
        memory = self._workspace()
        if memory is None or memory.size < size:
            memory = self.executor.allocate(size)
            self._workspace = weakref.ref(memory)
        return memory

    def workspace(self, size: int) -> DeviceMemory:
        """Inside a launch: the reserved memory, which then lasts until the GPU has got this far."""
        memory = self.reserve_workspace(size)
        self.hold(memory)
        return memory

    def upload(self, destination: DeviceMemory, source: Bytes) -> None:
        """Inside a launch: copy to the device. `source` has been read on return."""
        self._staging.upload(self.handle, destination.handle, source, self.hold)

    def copy_to_device(self, destination: DeviceMemory, source: Bytes) -> None:
        self.launch(lambda: self.upload(destination, source))

    def uploader(self, byte_count: int) -> Uploader | None:
        def upload(destination: DeviceMemory, data: bytes, follower: Follower) -> Event | None:
            def launch() -> None:
                check(cu.cuMemcpyHtoDAsync(destination.handle, data, byte_count, self.handle))

            return self.launch_followed((), launch, (destination, data), follower)

        return upload if 0 < byte_count <= LARGEST_DIRECT_COPY else None

    def copy_to_host(self, destination: Bytes, source: DeviceMemory) -> None:
        """On an idle stream the caller makes the copy, for which it would wait anyway."""

        def download() -> None:
            self._staging.download(self.handle, destination, source.handle)

        with self._context:
            is_idle = not cu.cuStreamQuery(self.handle)[0]
        if not (is_idle and self.try_launch(download)):
            super().copy_to_host(destination, source)

    def copy_on_device(self, destination: DeviceMemory, source: DeviceMemory) -> None:
        self.launch(
            lambda: check(cu.cuMemcpyDtoDAsync(destination.handle, source.handle, source.size, self.handle))
        )

    # Events

    def _has_in_queue(self, event: Event) -> bool:
        return isinstance(event, Mark) and event.watcher is self._watcher

    def wait_for(self, event: Event) -> None:
        if not self._has_in_queue(event):
            super().wait_for(event)

    def follow_foreign(self, foreign_stream: int) -> None:
        with self._context:
            _order(earlier=cu.CUstream(foreign_stream), later=self.handle)

    def precede_foreign(self, event: Event, foreign_stream: int) -> None:
        if event.is_ready or not self._has_in_queue(event):
            event.wait()
            return
        with self._context:
            _order(earlier=self.handle, later=cu.CUstream(foreign_stream))

    def record_event(self) -> Event:
        with self._lock:
            if not (self._must_use_thread() or self.is_current_thread()):
                return self._record_on_device()
        super().enqueue(self.synchronize)
        self._submit(self._drain)
        return super().record_event()

    def _drain(self) -> None:
        """Wait for any kernels of work that failed halfway, since the next event releases their memory."""
        with contextlib.suppress(Exception):
            self.synchronize()

    def _ends_soon(self) -> bool:
        deadline = time.perf_counter() + _POLLING_SECONDS
        while (status := cu.cuStreamQuery(self.handle)[0]) == Status.CUDA_ERROR_NOT_READY:
            if time.perf_counter() > deadline:
                return False
        check((status,))
        return True

    def _record_on_device(self) -> Event:
        with self._context:
            if self._latest.is_ready and self._latest.error is None and self._ends_soon():
                self._held.clear()
                return self._latest
            return self._mark(NO_FOLLOWER)

    def _mark(self, follower: Follower) -> Event:
        self._latest = self._watcher.mark(self._held.copy(), follower)
        self._held.clear()
        return self._latest
