"""Cache folders that really are read-only, full, odd, shared or open to others."""

import os
import stat

import pytest

from tests.support.process import run_python
from tests.support.repository import ROOT
from tests.xla_backend.saved.test_cache import entries, is_hit  # noqa: F401

# ruff: noqa: F811

PRELUDE = """
import ctypes, os, resource, sys, warnings
from pathlib import Path
import xla_backend as xb
from tests.xla_backend.saved.test_cache import adding, entries, wait_for_writes
from xla_backend.saved import cache
from xla_backend.runtime.source import Source

root, reads, read = Path(sys.argv[1]), [], Source.read
Source.read = lambda source: reads.append(source) or read(source)

def is_hit(number, folder=root):
    before = len(reads)
    assert xb.compile(adding(number), options=xb.Options(cache_dir=folder))(0.5) == number + 0.5
    wait_for_writes()
    return len(reads) == before

is_hit(1)
"""

READ_ONLY = """
(folder,) = root.iterdir()
for path, mode in ((*entries(root), 0o400), (folder, 0o500), (root, 0o500)):
    path.chmod(mode)
# Without its capabilities, even the superuser is bound by permissions.
CAPABILITY_VERSION = 0x20080522
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()) == 0
try:
    (folder / "probe").touch()
except PermissionError:
    print([is_hit(1), is_hit(2), is_hit(2), is_hit(1, root / "new")], len(entries(root)))
"""

FULL = """
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
hits = [is_hit(1), is_hit(2), is_hit(2)]
count = len(entries(root))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
print([*hits, is_hit(2), is_hit(2)], count)
"""

RACING = """
cache.LIMIT_BYTES, children = 24_000, []
cache._room.clear()
for first in range(4):
    with warnings.catch_warnings(action="ignore"):
        children.append(os.fork())
    if not children[-1]:
        hits = [is_hit((first + step // 3) % 7) for step in range(30)]
        os._exit(0 if any(hits) and not all(hits) else 1)
print([os.waitpid(child, 0)[1] for child in children], {path.suffix for path in entries(root)})
"""

SITUATIONS = {
    "read-only": (READ_ONLY, "[True, False, False, False] 1"),
    "full": (FULL, "[True, False, False, False, True] 1"),
    "racing processes": (RACING, "[0, 0, 0, 0] {'.xbc'}"),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_troubled_folder_costs_only_time(situation, tmp_path):
    script, expected = SITUATIONS[situation]
    process = run_python("-c", PRELUDE + script, tmp_path, PYTHONPATH=str(ROOT))
    assert (process.stdout.strip(), process.stderr) == (expected, "")


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to(path)])
def test_an_entry_that_is_no_file_costs_only_time(make, is_hit, tmp_path):
    is_hit(1)
    (entry,) = entries(tmp_path)
    entry.unlink()
    make(entry)
    assert not is_hit(1)
    assert [is_hit(2), is_hit(2), len(entries(tmp_path))] == [False, True, 2]


def test_the_folder_is_private_whatever_the_umask(is_hit, tmp_path):
    umask = os.umask(0)
    try:
        is_hit(1)
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o600]


def test_a_folder_that_another_user_made_under_our_name_is_not_used(is_hit, tmp_path, monkeypatch):
    is_hit(1)
    (folder,), user = tmp_path.iterdir(), os.geteuid() + 1
    folder.rename(tmp_path / f"user-{user}")
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert [is_hit(1), is_hit(2), len(entries(tmp_path))] == [False, False, 1]


def test_a_link_in_place_of_the_folder_is_not_followed(is_hit, tmp_path):
    is_hit(1)
    (folder,) = tmp_path.iterdir()
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    assert [is_hit(1), is_hit(2), len(entries(tmp_path))] == [False, False, 1]
