"""Objects and headers as a C programmer meets them."""

import ctypes
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.aot.machines import MACHINES, STRICT, run_tool, tool
from tests.support.aot.models import case, convolve, normal
from xla_backend.aot.build import build

M4 = "thumbv7em-none-eabihf"


def aot(function, *examples, **options):
    return xb.compile_ahead_of_time(function, *examples, options=xb.AotCompilationOptions(**options))


def symbols(folder, built, *options):
    (path,) = [path for path in built.write(folder) if path.suffix == ".o"]
    return sorted(run_tool("llvm-nm", "--format=just-symbols", *options, path).decode().split())


def linked(folder, source, *builds):
    """A shared library of the objects and some C, which must also be valid C++."""
    files = [path for built in builds for path in built.write(folder) if path.suffix in (".o", ".c")]
    (folder / "use.c").write_text(source)
    run_tool("g++", "-std=c++11", *STRICT[1:], "-Wextra", "-fsyntax-only", "-x", "c++", "use.c", cwd=folder)
    options = ["-shared", "-fPIC", "-pthread", "-Wl,--fatal-warnings", "-Wl,-z,defs", "-Wl,-z,text"]
    run_tool("gcc", *STRICT, "-Wextra", "-c", "-fPIC", "use.c", cwd=folder)
    run_tool("gcc", *options, "use.o", *files, "-lm", "-o", "use.so", cwd=folder)
    return ctypes.CDLL(str(folder / "use.so"))


def call(function, *arrays):
    assert function(*[ctypes.c_void_p(array.ctypes.data) for array in arrays]) == 0


def workspace(size):
    storage = np.empty(size + 64, np.uint8)
    return storage[-storage.ctypes.data % 64 :]


@pytest.mark.parametrize("triple", ["host", "c"])
def test_two_models_link_into_one_program_and_take_named_arguments(triple, tmp_path):
    def affine(params, unused, int):
        return {"y": int @ params["w"] + params["b"], "is */ odd": (int[0] > 0, int[:0])}

    x, params = normal(3, 20), {"w": normal(20, 30), "b": normal(30)}
    first = aot(jax.jit(affine), params, np.int8(0), x, name="first", triple=triple)
    second = aot(lambda x: jnp.tanh(x @ normal(30, 40)), x @ params["w"], name="second", triple=triple)
    header = " ".join(first.files["first.h"].decode().split())
    assert (
        "first_call( const float *params_b, const float *params_w, const int8_t *unused, const float *int_, "
        "uint8_t *result_is_odd_0, float *result_is_odd_1, float *result_y, void *workspace)"
    ) in header
    source = """
        #include "first.h"
        #include "second.h"
        typedef char has_shapes[FIRST_ARG1_DIM0 == 20 && SECOND_RESULT0_BYTES == 480 ? 1 : -1];
        int both(const float *b, const float *w, const float *x, float *z, void *workspace) {
            float y[FIRST_RESULT2_COUNT];
            uint8_t signs[FIRST_RESULT0_COUNT];
            return first_call(b, w, 0, x, signs, 0, y, workspace) || second_call(y, z, workspace);
        }
    """
    z, scratch = np.empty((3, 40), np.float32), workspace(first.workspace_bytes + second.workspace_bytes)
    call(linked(tmp_path, source, first, second).both, params["b"], params["w"], x, z, scratch)
    np.testing.assert_allclose(z, np.tanh((x @ params["w"] + params["b"]) @ normal(30, 40)), atol=1e-5)


@pytest.mark.parametrize("triple", ["host", "c"])
def test_a_threaded_build_takes_the_callers_parallel_for(triple, tmp_path):
    x, w = normal(300, 200), normal(200, 260)
    built = aot(lambda x: jnp.tanh(x @ w), x, threads=4, triple=triple)
    source = """
        #include <pthread.h>
        #include "model.h"
        enum { THREADS = 3 };
        typedef struct { model_task task; void *closure; intptr_t count, worker; } Share;
        static unsigned char workspace[MODEL_WORKSPACE_BYTES_FOR(THREADS)] __attribute__((aligned(64)));
        static void *work(void *data) {
            Share *share = (Share *)data;
            for (intptr_t i = share->worker; i < share->count; i += THREADS)
                share->task(share->closure, i, share->worker);
            return 0;
        }
        static void parallel_for(void *pool, model_task task, void *closure, intptr_t count) {
            pthread_t threads[THREADS];
            Share shares[THREADS];
            for (intptr_t worker = 0; worker < THREADS; worker++) {
                Share share = {task, closure, count, worker};
                shares[worker] = share;
                pthread_create(&threads[worker], 0, work, &shares[worker]);
            }
            for (int worker = 0; worker < THREADS; worker++) pthread_join(threads[worker], 0);
            *(int64_t *)pool += count;
        }
        int run(const void *x, void *y, void *tasks) {
            return model_run_parallel(&x, &y, workspace, parallel_for, tasks);
        }
        int run_alone(const float *x, float *y) { return model_call(x, y, workspace); }
    """
    library, tasks = linked(tmp_path, source, built), np.zeros(1, np.int64)
    threaded, alone = np.empty((2, 300, 260), np.float32)
    call(library.run, x, threaded, tasks)
    call(library.run_alone, x, alone)
    assert tasks[0] >= 4
    np.testing.assert_array_equal(threaded, alone)
    np.testing.assert_allclose(alone, np.tanh(x @ w), atol=1e-5)


def test_functions_share_weights_and_update_state_in_place_or_apart(tmp_path):
    tool("ld")
    w, x = normal(40, 40), normal(40)
    step = jax.jit(lambda x, state: (state - x, jnp.tanh(state @ w.copy()) + x), donate_argnums=1)
    built = aot({"init": (lambda x: x @ w, x), "step": (step, x, x)}, extras=["library"])
    assert built.weight_bytes == w.nbytes
    assert b"#define MODEL_STEP_RESULT1_MAY_BE_ARG 1\n" in built.files["model.h"]
    built.write(tmp_path)
    library, scratch = ctypes.CDLL(str(tmp_path / "libmodel.so")), workspace(built.workspace_bytes)

    def run(function, *groups):
        call(function, *[np.array([x.ctypes.data for x in group], np.uintp) for group in groups], scratch)

    state, output, apart = np.empty((3, 40), np.float32)
    run(library.model_init_run, [x], [state])
    before = state.copy()
    run(library.model_step_run, [x, state], [output, apart])
    np.testing.assert_array_equal(state, before)
    run(library.model_step_run, [x, state], [output, state])
    np.testing.assert_array_equal(state, apart)
    np.testing.assert_allclose([output, state], [x @ w - x, np.tanh(x @ w @ w) + x], atol=1e-5)


@pytest.mark.parametrize(
    ("triple", "format", "library", "routines"),
    [
        ("aarch64-linux-gnu", "elf64-littleaarch64", "libmodel.so", ()),
        ("arm64-apple-macos", "Mach-O arm64", "libmodel.dylib", ()),
        ("x86_64-windows-msvc", "COFF-x86-64", "model.dll", ("_fltused",)),
    ],
)
def test_each_format_has_only_code_and_constants(triple, format, library, routines, tmp_path):
    function, name = case("transformer")[0], "model_transformer_run"
    built = build([function], xb.AotCompilationOptions(triple=triple))
    assert built.support_routines == routines
    assert symbols(tmp_path, built, "--undefined-only") == list(routines)
    exported = symbols(tmp_path, built, "--defined-only", "--extern-only")
    # COFF names each literal after its value, for the linker to merge.
    assert [x for x in exported if "@" not in x] == ["_" * ("apple" in triple) + name]
    assert f"Format: {format}" in run_tool("llvm-readobj", tmp_path / "model.o").decode()
    kinds = re.findall(r"^\w+ (\w) [^.]", run_tool("llvm-nm", tmp_path / "model.o").decode(), re.MULTILINE)
    assert set(kinds) <= set("TtRrsa")
    assert b"__DATA" not in built.files["model.o"]
    panels = normal(16, 48).reshape(16, -1, 4).transpose(1, 0, 2)  # As a matrix unit reads the weights.
    assert panels.tobytes() in built.files["model.o"]
    assert 2000 < built.code_bytes < len(built.files["model.o"]) - built.weight_bytes
    tool("ld.lld")
    assert b"model_run" in aot(jnp.exp, normal(9), triple=triple, extras=["library"]).files[library]


def test_assembly_and_llvm_hold_the_weights_and_make_the_same_program(tmp_path):
    x, w = normal(30), normal(30, 20)
    aot(lambda x: x @ w, x, triple="x86_64-linux-gnu", extras=["asm", "llvm"]).write(tmp_path)
    for source in ("model.s", "model.ll"):
        run_tool("clang", "--target=x86_64-unknown-linux-gnu", "-c", source, "-o", "again.o", cwd=tmp_path)
        image = (tmp_path / "again.o").read_bytes()
        assert w.tobytes() in image and b"model_run" in image


def test_quantised_weights_stay_in_flash_in_their_own_type():
    generator = np.random.default_rng(0)
    shapes = [(3, 3, 32, 32), (128, 64), (3, 64, 64), (20, 64)]
    filters, dense, stacked, small = (generator.integers(-127, 127, x, dtype=np.int8) for x in shapes)
    exact = normal(3, 3, 32, 32)

    def decoded(codes):
        return jnp.asarray(codes).astype(np.float32) * normal(codes.shape[-1])

    def network(x):
        x = convolve(convolve(x, decoded(filters)), exact).reshape(2, 128) @ decoded(dense)
        x = lax.scan(lambda x, codes: (jnp.tanh(x @ decoded(codes)), None), x, stacked)[0]
        return lax.fori_loop(0, 4, lambda _, x: x @ decoded(small).T @ decoded(small), x)

    built = aot(network, normal(2, 2, 2, 32), triple=M4)
    given = sum(array.nbytes for array in (filters, dense, stacked, small, exact))
    assert given <= built.weight_bytes < given + 4096
    assert built.workspace_bytes < 7000
    assert all(codes.tobytes() in built.files["model.o"] for codes in (filters, dense, stacked, small))


def every_function(x, n):
    unary = [jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.sin, jnp.tan, jnp.tanh, jnp.sqrt, jnp.cbrt, lax.erf]
    unary += [jnp.floor, jnp.round, lax.round, jnp.sort, lambda x: x.astype(np.float16)]
    binary = [jnp.power, jnp.arctan2, jnp.fmod, jnp.maximum]
    return [f(x) for f in unary], [f(x, x[::-1]) for f in binary], x.astype(n.dtype) // n, n.astype(x.dtype)


def test_an_f32_program_calls_nothing_on_a_cortex_m4():
    def program(key, x, n):
        return every_function(x + jax.random.normal(key, x.shape), n)

    built = aot(program, jax.random.key(0), normal(40), np.int32(3), triple=M4)
    assert built.support_routines == ()


@pytest.mark.parametrize("triple", [M4, "thumbv6m-none-eabi", "hexagon", "armv7", "riscv32", "wasm32"])
def test_no_target_needs_a_math_library(triple, tmp_path):
    with jax.enable_x64():
        wide, narrow = (np.ones(9), np.int64(3)), (normal(9), np.int32(3))
        functions = {"wide": (every_function, *wide), "narrow": (every_function, *narrow)}
        built = aot(functions, triple=triple, optimize_size=True)
    assert all(name.startswith("__") for name in built.support_routines), built.support_routines
    assert [*built.support_routines] == [
        name for name in symbols(tmp_path, built, "--undefined-only") if name != "__stack_pointer"
    ]


def test_the_stack_figure_is_what_painting_finds(tmp_path):
    function, arguments, _ = case("kalman")
    built = build([function], MACHINES["cortex-m4"].options)
    MACHINES["cortex-m4"].run(built, [(function, arguments)], tmp_path)
    painted = int.from_bytes((tmp_path / "stack.bin").read_bytes(), "little")
    # The driver's own frame adds a few words.
    assert built.stack_bytes > 100 and built.stack_bytes <= painted <= built.stack_bytes + 32


def test_a_module_that_jax_lowered_for_its_own_cpu_needs_no_lapack(tmp_path):
    def factor(a):
        return jnp.linalg.solve(a, jnp.linalg.cholesky(a)) + jnp.linalg.eigvalsh(a) + abs(jnp.linalg.qr(a)[1])

    a = normal(12, 12) @ normal(12, 12).T + np.eye(12, dtype=np.float32)
    text = jax.jit(factor).lower(a).as_text()
    assert "lapack_spotrf" in text
    built, result = aot(text), np.empty_like(a)
    source = '#include "model.h"\nint run(float *a, float *b, void *c) { return model_call(a, b, c); }'
    call(linked(tmp_path, source, built).run, a, result, workspace(built.workspace_bytes))
    np.testing.assert_allclose(result, factor(a), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"triple": "aarch65-linux-gnu"},
            "unknown target 'aarch65-linux-gnu'; did you mean aarch64-linux-gnu",
        ),
        ({"triple": "x86_64", "cpu": "haswel"}, "no CPU 'haswel'; did you mean haswell"),
        ({"triple": "riscv64", "features": "+zvl128"}, "no feature 'zvl128'; did you mean zvl128b"),
        (
            {"triple": "x86_64", "cpu": "i386"},
            "cannot compile for x86_64-unknown-linux-gnu with the CPU i386",
        ),
        ({"triple": "wasm32", "cpu": "native"}, "this machine's"),
        ({"triple": "c", "cpu": "z14"}, "takes no CPU"),
        ({"features": "avx2"}, "features must be like"),
        ({"cpu": "help"}, "cpu must be"),
        ({"name": "3d"}, "no C identifier"),
        ({"name": "my-model"}, "no C identifier"),
        ({"name": "int"}, "no C identifier"),
        ({"threads": 0}, "threads must be"),
        ({"extras": "asm"}, "extras must be"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(xb.InvalidArgumentError, match=message):
        aot(jnp.exp, normal(4), **options)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('triple = "riscv32-acme-none-elf"\ncpu = "generic-rv32"', "has pointer_bits = 32, but"),
        ('triple = "s390x-acme-linux-gnu"\ncpu = "z14"', "has byte_order = 'big', but"),
        ('triple = "avr-acme-none"\npointer_bits = 32', "has pointer_bits = 16, but"),
        ('triple = "aarch64-acme-none"\nfeatures = "crc,lse"', "features must be like"),
        ('triple = "aarch64-acme-none"\ncpu = "help"', "cpu must be"),
    ],
)
def test_a_target_file_that_misdescribes_its_processor_is_refused(lines, message, tmp_path):
    (tmp_path / "CHIP.TOML").write_text(lines, "utf-8-sig")
    with pytest.raises(xb.InvalidArgumentError, match=message):
        aot(jnp.negative, normal(4), triple=tmp_path / "CHIP.TOML")


def test_arguments_may_be_named_like_macros(tmp_path):
    def function(SIZE_MAX, MODEL_ARG_COUNT, W_Q):
        return SIZE_MAX + MODEL_ARG_COUNT * W_Q

    x, result = normal(4), np.empty(4, np.float32)
    built = aot(function, x, x, x, triple="c")
    assert b"const float *W_Q," in built.files["model.h"]
    source = '#include "model.h"\nint run(float *x, float *y) { return model_call(x, x, x, y, 0); }'
    call(linked(tmp_path, source, built).run, x, result)
    np.testing.assert_array_equal(result, x + x * x)


def test_what_cannot_be_freestanding_is_named():
    with pytest.raises(xb.UnsupportedError, match=r"calls Python.*test_objects\.py:\d+"):
        aot(lambda x: jax.pure_callback(np.sin, x, x), normal(4))
    with pytest.raises(xb.UnsupportedError, match="calls Python"):
        aot(lambda x: jax.debug.print("{}", x, ordered=True), normal(4))
    with pytest.raises(xb.UnsupportedError, match="calls a library, as lapack_sgeev_ffi"):
        aot(jnp.linalg.eigvals, normal(4, 4))


def test_a_program_too_large_for_32_bits_is_refused_there_alone():
    large = jax.ShapeDtypeStruct((1 << 29,), np.float32)
    with pytest.raises(xb.UnsupportedError, match=r"(?s)too large for a 32-bit target.*f32\[536870912\]"):
        aot(jnp.exp, large, triple="wasm32")
    with pytest.raises(xb.UnsupportedError, match="too large for a 32-bit target"):
        aot(lambda x: (x[:, None] * x).sum(), normal(1 << 16), triple="wasm32")
    assert b"generated for 64-bit pointers" in aot(jnp.exp, large, triple="c").files["model.c"]


def test_a_ram_limit_names_the_largest_buffers():
    def network(x):
        return jnp.tanh(x @ normal(4, 500)) @ normal(500, 9)

    needed = aot(network, normal(10, 4), triple=M4).ram_bytes
    assert aot(network, normal(10, 4), triple=M4, ram_limit=needed).ram_bytes == needed
    largest = r"20000 bytes: a temporary f32\[10,500\] from .*test_objects.py:\d+\n  360 bytes: result"
    with pytest.raises(xb.InvalidArgumentError, match=rf"needs {needed} bytes of RAM.*:\n  {largest}"):
        aot(network, normal(10, 4), triple=M4, ram_limit=needed - 1)


def test_a_failed_write_leaves_nothing(tmp_path):
    (tmp_path / "model.h").mkdir()
    with pytest.raises(xb.InvalidArgumentError, match="cannot write"):
        aot(jnp.exp, normal(4), triple="c").write(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.h"]
