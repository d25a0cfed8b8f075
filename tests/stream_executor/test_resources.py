import os

import pytest

from stream_executor.host.resources import available_memory, available_threads


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_quotas_limit_the_threads(tmp_path, files, limit):
    write(tmp_path, files)
    assert available_threads(tmp_path) == (limit or len(os.sched_getaffinity(0)))


def test_affinity_limits_the_threads(tmp_path):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert available_threads(tmp_path) == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("files", "kibibytes"),
    [
        ({}, 1024),
        ({"memory.max": "max"}, 1024),
        ({"memory.max": "102400"}, 124),
        ({"memory/memory.limit_in_bytes": "9223372036854771712"}, 1024),
        ({"memory/memory.limit_in_bytes": "102400"}, 124),
    ],
)
def test_a_container_limits_the_memory(tmp_path, files, kibibytes):
    write(tmp_path, {"meminfo": "MemTotal:  1000 kB\nMemFree:  7 kB\nSwapTotal:  24 kB", **files})
    assert available_memory(tmp_path, tmp_path / "meminfo") == 1024 * kibibytes


def test_a_system_that_does_not_tell_its_memory_sets_no_limit(tmp_path):
    assert available_memory(tmp_path, tmp_path / "meminfo") > 1 << 50
