import ctypes
import signal

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.c import C_TARGET
from codegen.llvm.emitter import emit_llvm
from codegen.llvm.machine_code import ObjectJob
from tests.support.c_compiler import CLibrary, needs_gcc
from tests.support.cpu import TARGETS, check, optimize
from tests.support.elf import undefined_symbols
from tests.support.fuzz_guard_pages import check_guarded, target_of
from tests.support.hosts import HOSTS
from tests.support.process import run_python
from tests.support.programs import module_of, run
from tests.support.repository import ROOT
from xla_backend.backends.native.program import emit_program
from xla_backend.tools.testing.random_programs import generate
from xla_backend.tools.testing.random_programs.twins import generate_twins

X = np.linspace(-3, 3, 7 * 45, dtype=np.float32).reshape(7, 45)
KERNELS = {"fused": lambda x: jnp.tanh(x) * jnp.exp(x[::-1]) + 1, "reduction": lambda x: (x * x).sum(1)}


@needs_gcc
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_run_as_c(name, tmp_path):
    module = module_of(KERNELS[name], X)
    program = emit_program(optimize(module, C_TARGET), C_TARGET)
    (expected,) = run(module, X)
    result = np.zeros_like(expected)
    arguments, results = (ctypes.pointer(ctypes.c_void_p(array.ctypes.data)) for array in (X, result))
    assert program.workspace_bytes(1) == 0
    assert CLibrary(program.kernels, tmp_path).function(program.entry)(arguments, results, None, None) == 0
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_emit_for_aarch64_with_no_undefined_symbol(name):
    target = HOSTS["aarch64"]
    program = emit_program(optimize(module_of(KERNELS[name], X), target), target)
    job = ObjectJob(emit_llvm(program.kernels), target)
    job.run()
    assert not undefined_symbols(job.result())


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_stay_between_guard_pages(seed):
    check_guarded(generate(seed), target_of(seed))


@pytest.mark.parametrize("seed", range(30, 42))
def test_nearly_equal_layers_give_their_own_results(seed):
    check_guarded(generate_twins(seed, element_count=8192), TARGETS["small caches"])


STRAY_READ = """
import resource, sys
import numpy as np
from jax import lax
from codegen.ir import U8
from tests.support import guard_pages
from tests.support.cpu import execute, optimize
from tests.support.programs import module_of

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
kind, distance = sys.argv[1], int(sys.argv[2])
find = guard_pages._SplitSteps._locate

def find_and_read(emitter, slot):
    address = find(emitter, slot)
    if slot.kind == kind:
        emitter.builder.atomic_load(U8, emitter.builder.offset(address, distance))
    return address

guard_pages._SplitSteps._locate = find_and_read
x = np.arange(100, dtype=np.uint8)
module = optimize(module_of(lambda y: lax.optimization_barrier(y * x).sum(dtype=np.uint8), x))
print("compiled", flush=True)
execute(module, [x], workspace=guard_pages.SplitWorkspace)
"""


@pytest.mark.parametrize(("kind", "distance"), [("temporary", 100), ("constant", -1)])
def test_the_guard_pages_catch_a_read_that_is_one_byte_off(kind, distance):
    process = run_python("-c", STRAY_READ, kind, distance, PYTHONPATH=str(ROOT))
    assert (process.stdout, process.returncode) == ("compiled\n", -signal.SIGSEGV), process.stderr


@pytest.mark.parametrize("width", [6, 8])
def test_a_small_array_that_is_stored_backwards_in_a_loop(width):
    """LLVM makes invalid code of it, as it moves the array into registers."""

    def function(x):
        def step(_, total):
            return total + (lax.cummax(x ^ total, 0, reverse=True).ravel() * jnp.arange(x.size)).sum()

        return lax.fori_loop(0, 3, step, 0)

    check(function, np.arange(2 * width, dtype=np.int32).reshape(2, width))
