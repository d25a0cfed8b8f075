"""The outcomes of a call in a child, and what happens to children at Ctrl-C, a fork and an exit."""

import os
import pickle
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import child_jobs
from tests.support.process import run_python
from xla_backend.importer.isolation import parse_elsewhere
from xla_backend.support import child_process
from xla_backend.support.child_process import ChildCrashed, ChildPool, ChildProcess, ChildTimedOut
from xla_backend.support.errors import InvalidArgumentError

PRELUDE = """
import os, signal, sys, threading, time
from tests.support import child_jobs
from xla_backend.support.child_process import ChildPool, ChildProcess
pool = ChildPool(ChildProcess)
def pid():
    with pool.borrowed() as child:
        return child.call(os.getpid)
"""


@pytest.fixture
def child():
    with ChildProcess() as child:
        yield child


def output_of(program):
    finished = run_python("-c", PRELUDE + program)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout.split()


def exists(pid):
    """A zombie counts."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_results_and_exceptions_come_back_from_one_process(child):
    pid = child.call(os.getpid)
    large = os.urandom(5 << 20)
    assert child.call(bytes, large) == large
    with pytest.raises(ValueError, match="invalid literal"):
        child.call(int, "x")
    assert child.call(os.getpid) == pid != os.getpid()


def test_each_call_has_its_own_log_and_cannot_touch_the_channel(child):
    for text in ("a long first line", "second"):
        assert child.call(child_jobs.chatter, text) == ""
        assert child.log == f"{text}\n\ufffd on descriptor 2\n"


@pytest.mark.parametrize(
    ("call", "status", "log"),
    [
        ((child_jobs.say_and_abort,), -signal.SIGABRT, "last words"),
        ((os._exit, 0), 0, ""),
        ((int, "x"), 1, "ValueError: invalid literal"),
        ((threading.Lock,), 1, "cannot pickle"),
    ],
)
def test_a_crash_has_a_status_and_a_log(child, call, status, log):
    with pytest.raises(ChildCrashed) as crash:
        child.call(*call, raises=(KeyError,), timeout=100)
    assert crash.value.status == status and log in crash.value.log
    assert not child.is_running


def test_a_child_that_never_starts_is_a_crash(monkeypatch):
    monkeypatch.setattr(child_process, "_MAIN", "raise SystemExit('no start')")
    with pytest.raises(ChildCrashed, match="no start"):
        ChildProcess().call(len, bytes(5 << 20))


def test_a_timeout_shows_where_the_child_hung(child):
    assert child.call(abs, -1, timeout=100) == 1
    with pytest.raises(ChildTimedOut, match=r"child_jobs\.py.* in hang"):
        child.call(child_jobs.hang, timeout=0.2)


def test_a_timeout_does_not_depend_on_the_child(child, monkeypatch):
    pid = child.call(os.getpid)
    monkeypatch.setattr(child_process, "_GRACE_SECONDS", 0)
    with pytest.raises(ChildTimedOut):
        child.call(child_jobs.hang_without_timer, timeout=0.2)
    assert not exists(pid)


def test_another_thread_may_end_a_call(child):
    threading.Timer(0.2, child.kill).start()
    with pytest.raises(ChildCrashed) as crash:
        child.call(child_jobs.hang)
    assert crash.value.status == -signal.SIGKILL


def test_a_session_ends_with_its_leader(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with open(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as fifo:
        with ChildProcess(leads_session=True) as child:
            child.call(child_jobs.start_sleeper, tmp_path / "fifo")
            assert fifo.read() is None
        assert select.select([fifo], [], [], 30)[0] and fifo.read() == b""


def test_a_child_may_skip_site(child):
    with ChildProcess(skips_site=True) as lean:
        assert child.call(child_jobs.has_site) and not lean.call(child_jobs.has_site)


def test_a_default_timeout_for_sockets_does_not_apply():
    socket.setdefaulttimeout(1e-6)
    try:
        with ChildProcess() as child:
            assert [child.call(abs, -number) for number in range(3)] == [0, 1, 2]
    finally:
        socket.setdefaulttimeout(None)


def test_a_pool_gives_each_thread_a_child_and_replaces_the_dead():
    pool, meeting = ChildPool(ChildProcess), threading.Barrier(2)

    def borrow(_):
        with pool.borrowed() as child:
            meeting.wait(60)
            return child.call(os.getpid), child

    with ThreadPoolExecutor(2) as threads:
        first = dict(threads.map(borrow, range(2)))
        assert len(first) == 2 and dict(threads.map(borrow, range(2))) == first
    for pid in first:
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with pool.borrowed() as child, child:
        assert child.call(os.getpid) not in first
    assert not any(map(exists, first))


def test_ctrl_c_spares_an_idle_child_and_stops_a_busy_one():
    program = """
os.setpgid(0, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
idle, busy = ChildProcess(), ChildProcess()
threading.Timer(0.02, os.killpg, (0, signal.SIGINT)).start()
try:
    busy.call(child_jobs.hang)
except KeyboardInterrupt:
    print(idle.call(abs, -1), busy.is_running)
"""
    assert output_of(program) == ["1", "False"]


def test_a_fork_neither_uses_nor_ends_its_parents_children():
    program = """
ours = pid()
if os.fork() == 0:
    sys.exit(pid() == ours)
print(os.wait()[1], pid() == ours)
"""
    assert output_of(program) == ["0", "True"]


def test_no_child_outlives_an_exit():
    busy = "child = ChildProcess(leads_session=True)\nprint(pid(), child.call(os.getpid))"
    pids = output_of(busy)
    assert len(pids) == 2 and not any(exists(int(pid)) for pid in pids)


def test_closed_standard_streams_do_no_harm():
    program = """
output = os.dup(1)
os.closerange(0, 3)
child = ChildProcess()
child.call(child_jobs.chatter, "heard")
os.write(output, child.log.split()[0].encode())
os._exit(0)
"""
    assert output_of(program) == ["heard"]


def test_a_module_that_is_a_pickle_is_not_unpickled(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InvalidArgumentError, match="malformed module"):
        parse_elsewhere(pickle.dumps(MakesFolder()))
    assert not list(tmp_path.iterdir())
