"""The platform as users meet it: through JAX, saved files and the command line."""

import ctypes
import dataclasses
import textwrap
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xla_backend as xb
from tests.support.library_cases import CONVOLUTIONS, operands
from tests.support.process import run_python
from tests.support.programs import module_of, text_of
from tests.xla_backend.pjrt import interruptions
from transfer import Literal

PRELUDE = "import jax, jax.numpy as jnp, numpy as np, pytest\n"
RESIDUAL, SHAPES, _ = CONVOLUTIONS["residual"]
STRICT = xb.Options(forward_compat_disable=True)


def run_jax(script, **variables):
    finished = run_python(
        "-c", PRELUDE + textwrap.dedent(script), **{"JAX_PLATFORMS": "xb_cuda", **variables}
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("size", [1, 65536, 65537, (4 << 20) + 1, (80 << 20) + 3])
def test_transfers_of_every_size(cuda, size):
    data = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    given = data.copy()
    array = cuda.put(Literal.of(given))
    given[:] = 0
    assert np.array_equal(cuda.read(cuda.copy(array)).value, data)


@pytest.mark.parametrize("size", [64, 65536, 1 << 20])
def test_pinned_memory_may_change_once_its_upload_is_enqueued(cuda, size):
    from stream_executor.cuda.driver import check, cu

    def busy(x):
        return jax.lax.fori_loop(0, 2000, lambda _, x: x[::-1] + 1, x)

    x = np.zeros(1 << 20, np.int32)
    executable, argument = cuda.compile(module_of(busy, x), xb.Options()), cuda.put(Literal.of(x))
    with cuda.executor.context:
        address = int(check(cu.cuMemHostAlloc(size, 0)))
    pinned = np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
    pinned[:] = 1
    cuda.run(executable, [argument])
    array = cuda.put(Literal.of(pinned))
    pinned[:] = 2
    actual = cuda.read(array).value
    with cuda.executor.context:
        check(cu.cuMemFreeHost(address))
    assert (actual == 1).all()


def test_a_convolution_outlives_the_thread_that_compiled_it():
    arguments = operands([(3, 13, 12, 16), *SHAPES[1:]])
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(xb.compile, RESIDUAL, *arguments, platform="cuda").result()
    for executable in (compiled, xb.compile(RESIDUAL, *arguments, platform="cuda")):
        assert_array_equal(executable(*arguments), RESIDUAL(*arguments))


def test_a_gpu_that_is_newer_than_the_assembler():
    output = run_jax("""
        import logging, sys
        from stream_executor.cuda import assembler

        logging.getLogger("xla_backend").addHandler(logging.StreamHandler(sys.stdout))
        new_job = assembler._new_job
        assembler._new_job = lambda architecture, *_: new_job(80) if architecture == 80 else None
        loop = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: x[::-1] + 1, x))
        print(loop(jnp.arange(1 << 20), 3)[-1])
    """)
    assert output == "3\n"


def test_memory_runs_out_and_the_next_call_works():
    run_jax("""
        device = jax.devices()[0]
        result = lambda x: jnp.full((1 << 20, 1 << 18), x)
        temporary = lambda x: result(x).cumsum(1).max(0)[0]
        for huge in (result, temporary):
            with pytest.raises(Exception, match="RESOURCE_EXHAUSTED.*out of memory.*smaller batches"):
                jax.jit(huge)(1.0).block_until_ready()
        x = jnp.arange(1 << 20) + 1
        assert x[-1] == 1 << 20
        assert 4 << 20 <= device.memory_stats()["bytes_in_use"] < 16 << 20
    """)


def test_arrays_of_more_than_four_billion_elements():
    run_jax("""
        x = jax.jit(lambda: (jnp.arange(5 << 10)[:, None] % 3 + jnp.zeros(1 << 20, int)).astype(jnp.int8))()
        sums = jax.jit(lambda x: x[::-1].sum(1, dtype=int))(x)
        assert (np.asarray(sums) == np.arange(5 << 10)[::-1] % 3 << 20).all()
    """)


def test_callbacks_donation_and_failures():
    output = run_jax("""
        def step(x):
            jax.debug.print("sum {}", x.sum())
            doubled = jax.pure_callback(lambda x: np.asarray(jnp.asarray(x) * 2), x, x)
            return doubled @ jnp.eye(300) + np.linalg.eigvals(np.eye(2)).real[0]

        x, increment = jnp.ones((200, 300)), jax.jit(lambda x: x + 1, donate_argnums=0)
        for _ in range(3):
            x = increment(jax.jit(step)(x))
        assert (np.asarray(x) == 22).all()
        failing = jax.jit(lambda x: jax.pure_callback(lambda x: 1 / 0, x, x))
        with pytest.raises(Exception, match="division by zero"):
            increment(failing(x)).block_until_ready()
        for _ in range(500):
            x = increment(x)
        assert (np.asarray(x) == 522).all()
    """)
    assert output.split() == ["sum", "60000.0", "sum", "240000.0", "sum", "600000.0"]


def test_a_caller_that_keeps_every_result_gets_each_its_own():
    run_jax("""
        x = jnp.arange(1 << 17)[::-1]
        results = [jnp.sort(x + number) for number in range(50)]
        assert all((np.asarray(y) == np.arange(1 << 17) + number).all() for number, y in enumerate(results))
    """)


def test_the_override_turns_tf32_off():
    script = """
        x = jnp.full((256, 256), 1 + 2**-20)
        print(bool((x @ jnp.eye(256) == x).all()))
    """
    assert [run_jax(script, NVIDIA_TF32_OVERRIDE=x) for x in ("0", "1")] == ["True\n", "False\n"]


@pytest.mark.parametrize("other", ["torch", "jax_cuda13_plugin"])
def test_it_shares_a_process(other):
    pytest.importorskip(other)
    theirs = (
        "torch.ones(99, 99, device='cuda')"
        if other == "torch"
        else "jnp.ones((99, 99), device=jax.devices('cuda')[0])"
    )
    script = f"""
        import {other}
        for _ in range(2):
            theirs, ours = {theirs}, jnp.ones((200, 200))
            assert ours.device in jax.devices("xb_cuda")
            assert (float((theirs @ theirs)[0, 0]), float((ours @ ours)[0, 0])) == (99, 200)
    """
    platforms = "xb_cuda" if other == "torch" else "xb_cuda,cuda"
    run_jax(script, JAX_PLATFORMS=platforms, XLA_PYTHON_CLIENT_PREALLOCATE="false")


def test_a_hidden_gpu_is_an_error_that_says_so():
    finished = run_python("-c", PRELUDE + "jax.devices()", JAX_PLATFORMS="xb_cuda", CUDA_VISIBLE_DEVICES="")
    assert "no NVIDIA GPU is visible" in finished.stderr


def test_code_saved_without_a_gpu_runs_on_a_newer_one(cuda, tmp_path, caplog):
    def program(x, w, bias):
        y = RESIDUAL(x, w, bias).reshape(-1, 16)
        return (y @ y.T % 7).cumsum(1)

    arguments, source, path = operands(SHAPES), tmp_path / "program.mlir", tmp_path / "program.xbx"
    source.write_text(text_of(program, *arguments))
    command = "compile", source, "--platform", "cuda", "--arch", "sm_80", "-o", path
    assert run_python("-m", "xla_backend", *command, CUDA_VISIBLE_DEVICES="").returncode == 0
    loaded = xb.load(path)
    assert ".target sm_80" in loaded.text("asm") and not caplog.text
    assert_array_equal(np.squeeze(loaded(*arguments)), program(*arguments))
    if cuda.executor.architecture >= 90:
        with pytest.raises(xb.UnsupportedError, match=r"sm_80.*XLA_BACKEND_FORWARD_COMPAT_DISABLE"):
            xb.load(path, options=STRICT)


def test_a_stored_engine_is_kept_or_replaced(tmp_path, caplog):
    arguments, path = operands(SHAPES), tmp_path / "program.xbx"
    compiled = xb.compile(RESIDUAL, *arguments, platform="cuda")
    compiled.save(path)
    assert_array_equal(xb.load(path, options=STRICT)(*arguments), RESIDUAL(*arguments))
    code = compiled._executable.code
    compiled._executable.code = dataclasses.replace(
        code, algorithms=dict.fromkeys(code.algorithms, "cudnn:9999:")
    )
    compiled.save(path)
    assert not caplog.text
    assert_array_equal(xb.load(path)(*arguments), RESIDUAL(*arguments))
    assert "cudnn:9999: does not fit" in caplog.text
    with pytest.raises(xb.UnsupportedError, match="does not fit"):
        xb.load(path, options=STRICT)


def test_a_program_that_cannot_be_recorded_still_runs(monkeypatch, caplog):
    from stream_executor.cuda.driver import CudaError

    def refuse(*_):
        raise CudaError("refused")

    def program(x, trips):
        return jax.lax.fori_loop(0, trips, lambda _, x: x[::-1] + 1, x)

    monkeypatch.setattr("stream_executor.cuda.graphs._Instance", refuse)
    arguments = np.arange(1 << 20, dtype=np.int32), np.int32(3)
    compiled = xb.compile(program, *arguments, platform="cuda")
    for _ in range(5):
        assert_array_equal(compiled(*arguments), arguments[0][::-1] + 3)
    assert caplog.text.count("runs without a CUDA graph: refused") == 3


def test_the_profile_lists_kernels_and_library_calls():
    x = np.ones((512, 512), np.float32)
    profile = str(xb.profile(lambda x: (x @ x).sum(0), x, platform="cuda"))
    assert "cublas" in profile and "reduce" in profile


def test_nccl_gives_up_on_a_member_that_never_joins():
    """The second member attends the meeting, but never calls NCCL."""
    script = """
        import threading
        from stream_executor import Collective
        from stream_executor.cuda import CudaExecutor
        from stream_executor.meeting import CollectiveError, Meeting, Seat, seated

        executor, meeting = CudaExecutor(0), Meeting({0: 0, 1: 0}, timeout=3)
        source, destination, seat = executor.allocate(8), executor.allocate(8), Seat(meeting, 0)
        total = Collective(kind="all_reduce", dtype=np.dtype(np.float32))
        attend = lambda: [meeting.exchange(1, [0, 1], 0, [np.zeros(1, np.uint8)] * 2) for _ in range(2)]
        threading.Thread(target=attend).start()
        with seated(seat), pytest.raises(CollectiveError, match="XLA_BACKEND_COLLECTIVE_TIMEOUT"):
            executor.collectives(seat.group([0, 1])).run(total, destination, source)
        data = np.float32([3, 4])
        executor.copy_to_device(source, data.view(np.uint8))
        executor.collectives(seat.group([0])).run(total, destination, source)
        data[:] = 0
        executor.copy_to_host(data.view(np.uint8), destination)
        print(data.tolist())
    """
    assert "[3.0, 4.0]" in run_jax(script, NCCL_SOCKET_IFNAME="lo")


def test_a_call_that_finds_no_room_takes_no_donation():
    program = """
import jax
from tests.support.donation import check_donation_without_room
for lack in ("result", "workspace"):
    check_donation_without_room(jax.devices()[0], lack)
"""
    process = run_python("-c", program, JAX_PLATFORMS="xb_cuda")
    assert process.returncode == 0, process.stderr


def test_no_signal_costs_the_donated_arrays():
    process = run_python(interruptions.__file__, JAX_PLATFORMS="xb_cuda")
    assert process.stdout.split() == [x.__name__ for x in interruptions.SITUATIONS], process.stderr
