"""Two processes under `jax.distributed`, joined by MPI."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.process import run_python
from tests.support.ranks import LOCAL_ONLY, run_ranks
from tests.support.repository import ROOT

EXAMPLE = ROOT / "examples" / "data_parallel.py"
RANKS = Path(__file__).with_name("ranks.py")


def losses(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", process.stdout)]


def test_the_example_learns_on_two_processes_as_on_one():
    alone = losses(run_python(EXAMPLE, JAX_PLATFORMS="xb_cpu"))
    assert len(alone) == 6 and alone[-1] < alone[0] / 2
    np.testing.assert_allclose(losses(run_ranks(2, EXAMPLE, JAX_PLATFORMS="xb_cpu")), alone, rtol=1e-4)


def test_global_arrays_and_errors_with_two_devices_in_each_process():
    process = run_ranks(
        2, RANKS, "features", JAX_PLATFORMS="xb_cpu,xb_interpreter", XLA_BACKEND_CPU_DEVICES="2"
    )
    assert (process.returncode, process.stdout.count("passed")) == (0, 2), process.stdout + process.stderr


@pytest.mark.parametrize(
    "scenario, message",
    [
        ("killed", "signal 9"),
        ("exits", "process 1 has exited"),
        ("raises", "process 1 has exited"),
        ("stalls", "did not reach it within XLA_BACKEND_COLLECTIVE_TIMEOUT"),
    ],
)
def test_losing_one_rank_ends_the_other(scenario, message):
    """Each platform has a link of its own, and leaving one must not hold up the news on another."""
    process = run_ranks(2, RANKS, scenario, JAX_PLATFORMS="xb_cpu,xb_interpreter")
    output = process.stdout + process.stderr
    assert process.returncode != 0 and "running" in output and message in output, output
    assert "survived" not in output and "TIMED OUT" not in output.upper(), output


def test_a_rank_that_stalls_in_the_middle_of_a_message_is_an_error():
    """As between machines, a receiver may not fetch the rest from the sender's memory."""
    process = run_ranks(2, RANKS.with_name("stalled_sender.py"), MPIR_CVAR_CH4_CMA_ENABLE="0")
    assert process.returncode != 0 and "within XLA_BACKEND_COLLECTIVE_TIMEOUT" in process.stderr, (
        process.stderr
    )


def test_messages_longer_than_mpi_can_count():
    process = run_ranks(2, RANKS.with_name("long_messages.py"))
    assert (process.returncode, process.stdout.count("passed")) == (0, 2), process.stdout + process.stderr


def test_processes_that_mpiexec_did_not_start_are_told_so():
    process = run_python("-c", "from stream_executor.mpi import Link; Link(0, 2, [], 1)", **LOCAL_ONLY)
    assert "JAX has 2 processes and MPI has 1: start them with `mpiexec -n 2`" in process.stderr
