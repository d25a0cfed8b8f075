import time
from concurrent.futures import ThreadPoolExecutor

from stream_executor.host.native import once


def test_threads_that_race_load_once_for_each_argument():
    calls = []

    @once
    def load(number):
        calls.append(number)
        time.sleep(0.02)
        return [number]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(load, [1, 2] * 3))
    assert sorted(calls) == [1, 2]
    assert all(result is load(number) for result, number in zip(results, [1, 2] * 3, strict=True))
