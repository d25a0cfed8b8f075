"""Our disk cache, and JAX's."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import xla_backend as xb
from tests.support.process import run_python
from xla_backend.runtime.source import Source
from xla_backend.saved import cache


def adding(number):
    return f"""func.func @main(%x: tensor<f32>) -> tensor<f32> {{
      %number = stablehlo.constant dense<{number}.0> : tensor<f32>
      %0 = stablehlo.add %x, %number : tensor<f32>
      return %0 : tensor<f32>
    }}"""


def wait_for_writes():
    for thread in threading.enumerate():
        if thread.name == "xla-backend cache" and thread.is_alive():
            thread.join()


@pytest.fixture
def is_hit(tmp_path, monkeypatch):
    """Compiles and checks a program that adds the number, and tells whether the cache served it."""
    reads, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda source: reads.append(source) or read(source))

    def compile_adding(number, **options):
        before = len(reads)
        executable = xb.compile(adding(number), options=xb.Options(**{"cache_dir": tmp_path, **options}))
        assert executable(0.5) == number + 0.5
        wait_for_writes()
        return len(reads) == before

    return compile_adding


def entries(folder):
    return sorted(folder.glob("user-*/*"), key=lambda path: path.stat().st_mtime_ns)


def test_only_the_same_program_and_options_hit(is_hit, tmp_path):
    assert [is_hit(1), is_hit(1), is_hit(2), is_hit(1), is_hit(2)] == [False, True, False, True, True]
    assert not is_hit(1, threads=5)
    assert not is_hit(1, winograd=True)
    assert not is_hit(1, cache_dir=None)
    assert not is_hit(1, dump_dir=tmp_path / "dump")
    assert {path.stat().st_mode & 0o777 for path in entries(tmp_path)} == {0o600}


def test_a_damaged_or_misplaced_entry_is_replaced(is_hit, tmp_path):
    is_hit(1)
    (first,) = entries(tmp_path)
    is_hit(2)
    (second,) = set(entries(tmp_path)) - {first}
    image = first.read_bytes()
    for content in (
        b"",
        image[:-70],
        image[:-70] + bytes(byte ^ 1 for byte in image[-70:]),
        second.read_bytes(),
    ):
        first.write_bytes(content)
        assert [is_hit(1), is_hit(1)] == [False, True]


def test_a_folder_that_others_can_reach_is_not_used(is_hit, tmp_path):
    is_hit(1)
    (folder,) = tmp_path.iterdir()
    folder.chmod(0o777)
    assert [is_hit(1), is_hit(2), len(entries(tmp_path))] == [False, False, 1]


@pytest.mark.parametrize("code", [28, 30], ids=["full", "read-only"])
def test_a_folder_that_cannot_be_written_still_serves(code, is_hit, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    is_hit(1)
    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert [is_hit(1), is_hit(2), is_hit(2), len(entries(tmp_path))] == [True, False, False, 1]


def test_a_file_in_place_of_the_folder_costs_only_time(is_hit, tmp_path):
    (tmp_path / "file").touch()
    assert not is_hit(1, cache_dir=tmp_path / "file")


def test_the_entries_used_longest_ago_make_room(is_hit, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 48_000)
    is_hit(0)
    abandoned = entries(tmp_path)[0].with_name(".00.part")
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    for number in range(1, 16):
        is_hit(number)
        assert is_hit(0)
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= cache.LIMIT_BYTES
    assert [is_hit(15), is_hit(1), abandoned.exists()] == [True, False, False]


def test_racing_writers_and_trimming_give_right_results(is_hit, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 24_000)
    with ThreadPoolExecutor(6) as threads:
        assert len(list(threads.map(is_hit, [number // 3 % 7 for number in range(60)]))) == 60


PROGRAM = """
import jax, numpy as np
from xla_backend.runtime.source import Source
reads, read = [], Source.read
Source.read = lambda source: reads.append(source) or read(source)
step = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda i, x: x * 2 + i, x), donate_argnums=0)
x = jax.device_put(np.float32([1, 2]))
print(step(x), x.is_deleted(), len(reads))
"""


@pytest.mark.parametrize("variable", ["XLA_BACKEND_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"])
def test_a_second_process_compiles_nothing(variable, tmp_path):
    settings = {variable: str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    runs = [run_python("-W", "error", "-c", PROGRAM, JAX_PLATFORMS="xb_cpu", **settings) for _ in range(2)]
    assert [run.stdout + run.stderr for run in runs] == ["[12. 20.] True 1\n", "[12. 20.] True 0\n"]


def test_jax_serializes_executables(device):
    x = jax.device_put(np.float32([[2, 1], [1, 3]]), device)
    compiled = jax.jit(lambda x: {"square": jnp.dot(x, x)}).lower(x).compile()
    stored = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
    loaded = serialize_executable.deserialize_and_load(*stored, backend=device.client)
    result = loaded(x)["square"]
    assert result.tolist() == [[5, 5], [5, 10]] and result.devices() == {device}
    assert loaded.cost_analysis() == compiled.cost_analysis()
    damaged = stored[0].replace(b'"producer"', b'"produced"')
    with pytest.raises(jax.errors.JaxRuntimeError, match="checksum"):
        serialize_executable.deserialize_and_load(damaged, *stored[1:], backend=device.client)
