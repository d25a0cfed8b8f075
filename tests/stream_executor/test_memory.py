import ctypes
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from stream_executor.host.heap import HostHeap
from stream_executor.memory import PoolingAllocator

MEGABYTE = 1 << 20
UNLIMITED = 1 << 60


class Driver:
    def __init__(self, limit):
        self.limit, self.sizes, self.handles = limit, {}, itertools.count()

    def allocate(self, size):
        if sum(self.sizes.values()) + size > self.limit:
            raise MemoryError
        handle = next(self.handles)
        self.sizes[handle] = size
        return handle


def test_equal_blocks_come_back_in_the_order_in_which_they_were_made():
    handles = iter(range(4))
    pool = PoolingAllocator(lambda _: next(handles), lambda _: None)
    memories = [pool.allocate(100) for _ in range(4)]
    for position in (2, 0, 1, 0):
        del memories[position]
    memories = [pool.allocate(100) for _ in range(4)]
    assert [memory.handle for memory in memories] == [0, 1, 2, 3]


def test_the_pool_reuses_only_what_nothing_refers_to():
    driver = Driver(MEGABYTE)
    pool = PoolingAllocator(driver.allocate, driver.sizes.pop)
    first, second = pool.allocate(1000), pool.allocate(1000)
    handle = first.handle
    assert second.handle != handle
    del first
    assert pool.allocate(990).handle == handle
    assert pool.allocate(0).handle is None
    assert len(driver.sizes) == 2


def test_the_pool_holds_no_more_than_its_peak_and_fails_only_when_full():
    driver, generator, live = Driver(64 * 1024), random.Random(0), []
    pool = PoolingAllocator(driver.allocate, driver.sizes.pop)
    for _ in range(2000):
        size = 256 * generator.randint(1, 40)
        if sum(memory.size for memory in live) + size <= driver.limit:
            live.append(pool.allocate(size))
        else:
            with pytest.raises(MemoryError):
                pool.allocate(size)
        if generator.random() < 0.45:
            live.pop(generator.randrange(len(live)))
        stats = pool.stats()
        assert stats.bytes_in_use == sum(memory.size for memory in live)
        assert (
            stats.bytes_in_use + stats.cached_bytes == sum(driver.sizes.values()) <= stats.peak_bytes_in_use
        )
        assert len({memory.handle for memory in live}) == len(live)


def test_heap_blocks_are_aligned_and_never_overlap_between_threads():
    heap = HostHeap(UNLIMITED, 8 * MEGABYTE)

    def work(seed):
        generator, live = random.Random(seed), []
        for number in range(600):
            size, fill = int(2 ** generator.uniform(0, 21.5)) - 1, (4 * number + seed) % 256
            address = heap.allocate(size)
            assert address % 64 == 0
            ctypes.memset(address, fill, size)
            live.append((address, size, fill))
            while len(live) > (6 if number < 599 else 0):
                address, size, fill = live.pop(generator.randrange(len(live)))
                assert ctypes.string_at(address, size).count(fill) == size
                heap.free(address)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    stats = heap.stats()
    assert (stats.bytes_in_use, stats.allocation_count) == (0, 2400)
    assert 0 < stats.cached_bytes <= 8 * MEGABYTE


def test_the_heap_reuses_blocks_and_staggers_them():
    heap = HostHeap(UNLIMITED, 1024 * MEGABYTE)
    blocks = [heap.allocate(4 * MEGABYTE) for _ in range(8)]
    assert len({block % 4096 for block in blocks}) == 8
    for block in blocks:
        heap.free(block)
    assert {heap.allocate(4 * MEGABYTE - 100) for _ in range(8)} == set(blocks)


def test_the_heap_gives_memory_back_rather_than_pass_its_peak():
    heap = HostHeap(UNLIMITED, 1024 * MEGABYTE)
    for megabytes in (64, 80, 96, 112, 128):
        block = heap.allocate(megabytes * MEGABYTE)
        assert heap.stats().cached_bytes == 0
        heap.free(block)
    heap.free(heap.allocate(2048 * MEGABYTE))
    assert heap.stats().cached_bytes == 0


def test_the_heap_refuses_what_cannot_fit():
    heap = HostHeap(UNLIMITED, MEGABYTE)
    assert [heap.allocate(size) for size in (1 << 59, (1 << 64) - 1)] == [None, None]
    assert heap.stats().bytes_in_use == 0


def test_the_heap_refuses_blocks_that_fit_only_one_at_a_time():
    heap = HostHeap(10 * MEGABYTE, 10 * MEGABYTE)
    blocks = [heap.allocate(3 * MEGABYTE) for _ in range(4)]
    assert list(map(bool, blocks)) == [True, True, True, False]
    assert heap.allocate((1 << 64) - MEGABYTE) is None
    heap.free(blocks[0])
    assert heap.allocate(4 * MEGABYTE)
