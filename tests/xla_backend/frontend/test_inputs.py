"""Modules and arrays in the forms in which people have them."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import _jax

import xla_backend as xb
from tests.support.process import run_python
from xla_backend.importer import import_module
from xla_backend.support import limits
from xla_backend.tools.cli import main

X = np.float32([[1, 2, 3], [4, 5, 6]])
WEIGHTS = np.arange(60, dtype=np.float32).reshape(3, 20)
EXPECTED = 2 * X @ WEIGHTS


@jax.jit
def function(x):
    return (x + x) @ WEIGHTS


LOWERED = function.lower(X)
TEXT = LOWERED.as_text()


def portable(version):
    return _jax.mlir.serialize_portable_artifact(TEXT, version)


FORMS = {
    "CRLF": lambda: TEXT.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda: TEXT.encode("utf-8-sig"),
    "UTF-16": lambda: TEXT.replace("\n", "\r\n").encode("utf-16"),
    "locations": lambda: LOWERED.as_text(debug_info=True).encode(),
    "another entry": lambda: TEXT.replace("@main", "@predict").encode(),
    "oldest portable artifact": lambda: portable("0.9.0"),
    "portable artifact 1.0": lambda: portable("1.0.0"),
    "export": lambda: bytes(jax.export.export(function, platforms=["tpu", "cpu"])(X).serialize()),
    "HLO proto": lambda: LOWERED.compiler_ir("hlo").as_serialized_hlo_module_proto(),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def run_command(*arguments):
    assert main(["run", *map(str, arguments), "--output", "out.npz"]) == 0
    with np.load("out.npz") as saved:
        return saved["arr_0"]


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_module_gives_the_clean_ones_result(form, tmp_path):
    path = tmp_path / "a {model}, é.bin"
    path.write_bytes(FORMS[form]())
    np.testing.assert_array_equal(run_command(path, "--input", "x.npy"), EXPECTED)


def test_a_string_is_a_path_or_a_module(tmp_path):
    (tmp_path / "{1}").write_text(TEXT)
    for source in ("{1}", "\ufeff" + TEXT):
        np.testing.assert_array_equal(xb.compile(source)(X), EXPECTED)


def test_a_module_on_standard_input():
    command = [sys.executable, "-m", "xla_backend", "run", "-", "--input", "x.npy", "--output", "out.npz"]
    subprocess.run(command, input=portable("1.0.0"), check=True)
    np.testing.assert_array_equal(np.load("out.npz")["arr_0"], EXPECTED)


def test_xlas_dumps(tmp_path, capsys):
    program = "import jax, numpy as np; jax.jit(lambda x: x + np.arange(99.0) ** 2)(np.float32(1))"
    flags = "--xla_dump_to=. --xla_dump_hlo_as_text --xla_dump_hlo_as_proto"
    assert run_python("-c", program, JAX_PLATFORMS="cpu", XLA_FLAGS=flags).returncode == 0
    (proto,), (text,) = (tmp_path.glob(f"*lambda*before_optimizations.{x}") for x in ("hlo.pb", "txt"))
    np.testing.assert_array_equal(xb.compile(proto)(2.0), 2 + np.arange(99) ** 2)
    assert main(["run", str(text)]) == 1
    assert "constants elided" in capsys.readouterr().err


def test_xlas_snapshot_in_text_form(tmp_path):
    program = "import jax, numpy as np; jax.jit(lambda x: x + np.arange(99.0) / 7)(np.float32(1))"
    flags = "--xla_dump_to=. --xla_dump_hlo_as_text --xla_dump_hlo_unoptimized_snapshots"
    assert run_python("-c", program, JAX_PLATFORMS="cpu", XLA_FLAGS=flags).returncode == 0
    (snapshot,) = tmp_path.glob("*lambda*snapshot.txt")
    np.testing.assert_array_equal(xb.compile(snapshot)(2.0), 2 + np.float32(np.arange(99) / 7))


def test_stablehlo_with_elided_constants_is_refused():
    elided = LOWERED.compiler_ir().operation.get_asm(large_elements_limit=4)
    with pytest.raises(xb.InvalidArgumentError, match="constants elided"):
        xb.compile(elided)
    np.testing.assert_array_equal(xb.compile("// constant({...})\n" + TEXT)(X), EXPECTED)


class Foreign:
    """Like a tensor of PyTorch, it has DLPack and a dtype of its own kind."""

    dtype = "no NumPy type"

    def __init__(self, array):
        self.shape = array.shape
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


ARRAYS = {
    "column-major": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "strided": lambda x: x[::-1].repeat(2, 1)[::-1, ::2],
    "unaligned and read-only": unaligned,
    "DLPack": lambda x: Foreign(np.asfortranarray(x)),
    "JAX": jnp.asarray,
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_any_array_is_an_example_and_an_argument(kind, platform):
    array = ARRAYS[kind](X)
    for program in (function, TEXT):
        np.testing.assert_array_equal(xb.compile(program, array, platform=platform)(array), EXPECTED)


def test_dlpack_in_a_pytree_with_a_type_that_numpy_lacks():
    tree = {"x": Foreign(jnp.asarray(X, jnp.bfloat16))}
    result = xb.compile(lambda tree: -tree["x"], tree)(tree)
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, (-X).tolist())


def test_an_archive_gives_its_arrays_in_order(tmp_path):
    (tmp_path / "subtract").write_text(jax.jit(jnp.subtract).lower(X, X).as_text())
    np.savez_compressed("both.npz", z=np.asfortranarray(3 * X), a=X.astype(">f4"))
    np.testing.assert_array_equal(run_command("subtract", "--input", "both.npz"), 2 * X)


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "pickle.npy", "cut.npz"])
def test_nothing_is_unpickled(name, tmp_path, capsys):
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", np.array([{}]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(X))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "objects.npz").read_bytes()[:90])
    (tmp_path / "module").write_text(TEXT)
    assert main(["run", "module", "--input", name]) == 1
    assert f"cannot read {name}" in capsys.readouterr().err


def nested_branches(depth):
    body = "%r0 = stablehlo.add %x, %x : tensor<i32>"
    for level in range(1, depth + 1):
        inner = f"{body}\nstablehlo.return %r{level - 1} : tensor<i32>"
        other = "stablehlo.return %x : tensor<i32>"
        body = f'%r{level} = "stablehlo.case"(%x) ({{{other}}}, {{{inner}}}) : (tensor<i32>) -> tensor<i32>'
    return f"func.func @main(%x: tensor<i32>) -> tensor<i32> {{\n{body}\nreturn %r{depth} : tensor<i32>}}"


def test_the_deepest_nesting_runs(platform):
    assert xb.compile(nested_branches(limits.DEEPEST_NESTING), platform=platform)(21) == 42


@pytest.mark.parametrize(
    "text",
    [
        nested_branches(limits.DEEPEST_NESTING + 1),
        nested_branches(limits.DEEPEST_BRACKETS // 2 - 2),
        "module {" * 100_000,
        "func.func private @f(" + "tuple<" * 100_000,
        "module attributes {a.b = " + "[" * 100_000,
    ],
    ids=["regions", "regions that MLIR still reads", "modules", "types", "attributes"],
)
def test_deeper_nesting_is_refused(text):
    with pytest.raises(xb.UnsupportedError, match="nest too deeply"):
        import_module(text)


def test_calls_that_double_at_each_level_are_refused():
    signature, call = "(%x: tensor<f32>) -> tensor<f32>", ": (tensor<f32>) -> tensor<f32>"
    functions = [f"func.func private @f0{signature} {{ return %x : tensor<f32> }}"]
    for level in range(1, 41):
        calls = f"%y = call @f{level - 1}(%x) {call}\n%z = call @f{level - 1}(%y) {call}"
        name = "@main" if level == 40 else f"private @f{level}"
        functions.append(f"func.func {name}{signature} {{ {calls}\nreturn %z : tensor<f32> }}")
    with pytest.raises(xb.UnsupportedError, match="once its calls are inlined"):
        xb.compile("\n".join(functions))


def test_a_huge_file_is_refused_unread(tmp_path):
    with open("huge", "wb") as file:
        file.truncate(limits.MOST_FILE_BYTES + 1)
    with pytest.raises(xb.UnsupportedError, match="too large for a module"):
        xb.compile("huge")


def test_a_terabyte_is_out_of_memory_and_the_next_call_works(platform):
    executable = xb.compile(lambda x: jnp.broadcast_to(x, (1 << 19, 1 << 19)), 1.0, platform=platform)
    with pytest.raises(xb.ExecutionError, match=r"(?i)memory|allocate"):
        executable(1.0)
    np.testing.assert_array_equal(xb.compile(TEXT, platform=platform)(X), EXPECTED)
