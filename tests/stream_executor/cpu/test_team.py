import ctypes
import threading
import time

from codegen.ir import POINTER, Builder, KernelModule
from codegen.llvm.jit import load_module
from codegen.simd.context import CONTEXT, Status
from codegen.targets.host import host_target
from stream_executor.collectives import Collective
from stream_executor.cpu.team import JOB, MEMBER, blame, shared_team, team_symbols
from stream_executor.cpu.team_collectives import TeamSite
from stream_executor.host.launch import PROGRAM

ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)
PATIENCE_SECONDS = 20


def launch(*members, timeout_seconds):
    """Runs each function, which takes a context, as a member's program. Returns the status and the error."""
    entries = [ENTRY(lambda *arguments, member=member: member(arguments[-1])) for member in members]
    programs = (PROGRAM.structure * len(entries))(*[(ctypes.cast(x, ctypes.c_void_p),) for x in entries])
    job = JOB.structure(
        team=shared_team(len(entries)), programs=ctypes.addressof(programs), timeout_seconds=timeout_seconds
    )
    launch_team = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(team_symbols()["launch_team"])
    return launch_team(ctypes.addressof(job)), job.error and ctypes.string_at(job.error).decode()


def meet(context):
    """An empty collective of two members."""
    site = TeamSite([((0, 1), Collective(kind="all_gather"))] * 2, 0, 1, str, (0, 0))
    arrays = ctypes.pointer(ctypes.c_void_p())
    has_failed = ENTRY(site.function)(site.data, arrays, arrays, context)
    return Status.CUSTOM_CALL_FAILED if has_failed else Status.OK


def test_blame_wakes_the_others_before_the_culprit_ends():
    """A culprit waits for those who still read its arrays, so it cannot leave waking them until its end."""
    builder = Builder(KernelModule(host_target()), "blame", [POINTER], exported=True)
    blame(*builder.parameters)
    blame_member = load_module(builder.module).function(builder.function)
    sleepers, has_left, was_woken = [], threading.Event(), []

    def wait(context):
        sleepers.append(MEMBER.structure.from_address(CONTEXT.structure.from_address(context).member))
        status = meet(context)
        has_left.set()
        return status

    def fail(context):
        while not (sleepers and sleepers[0].is_asleep):
            time.sleep(0.001)
        time.sleep(0.02)
        blame_member(CONTEXT.structure.from_address(context).member)
        was_woken.append(has_left.wait(PATIENCE_SECONDS))
        return Status.CUSTOM_CALL_FAILED

    assert launch(wait, fail, timeout_seconds=10 * PATIENCE_SECONDS) == (Status.CUSTOM_CALL_FAILED, None)
    assert was_woken == [True]


def test_a_member_that_is_late_but_within_the_timeout_is_waited_for():
    def late(context):
        time.sleep(0.1)
        return meet(context)

    assert launch(meet, late, timeout_seconds=PATIENCE_SECONDS) == (Status.OK, None)
