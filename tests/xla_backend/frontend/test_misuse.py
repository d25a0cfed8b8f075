"""Wrong arguments get an error of ours that names the cause, and no output harms what was there."""

import dataclasses
import os
import stat
from pathlib import Path

import jax
import numpy as np
import pytest

import xla_backend as xb
from xla_backend.backends import interpreter
from xla_backend.tools.cli import main

X = np.arange(4, dtype=np.float32)
ANY_LENGTH = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
NEGATE = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.negate %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def negate():
    return xb.compile(NEGATE)


MISTAKES = [
    (lambda: xb.compile(NEGATE, options={}), "options must be an xla_backend.Options"),
    (lambda: xb.load("a.xbx", options=xb.AotCompilationOptions()), "options must be"),
    (lambda: xb.profile(NEGATE, X, options={"threads": 1}), "options must be"),
    (lambda: xb.compile_ahead_of_time(NEGATE, options={}), "options must be"),
    (lambda: xb.Options(winograd="0"), "winograd must be True or False"),
    (lambda: xb.Options(threads=True), "threads must be a whole number"),
    (lambda: xb.Options(cache_dir=5), "cache_dir must be a path"),
    (lambda: xb.Options(dump_dir=""), "dump_dir must be a path"),
    (lambda: xb.AotCompilationOptions(optimize_size="no"), "optimize_size must be True or False"),
    (lambda: xb.AotCompilationOptions(name="stdint"), "would hide C's own"),
    (lambda: xb.AotCompilationOptions(name="n" * 300), "at most 200 characters"),
    (lambda: xb.compile(NEGATE, platform=["cpu"]), "platform must be a name"),
    (lambda: xb.compile(Path("a\0b")), "must be a path"),
    (lambda: xb.compile(jax.jit(abs).trace(X)), "cannot compile a Traced"),
    (lambda: xb.compile(jax.export.export(jax.jit(abs))(ANY_LENGTH), ANY_LENGTH), "gives the sizes"),
    (lambda: xb.load(None), "must be a path"),
    (lambda: xb.profile(NEGATE, X, runs=1.5), "runs must be a whole number"),
    (lambda: xb.register_backend(None, None), "a platform's name"),
    (lambda: xb.register_custom_call("abs", abs, platform="xb_cpu"), "without JAX's prefix"),
    (lambda: xb.Tolerances(keeps_subnormals="no"), "keeps_subnormals must be True or False"),
    (lambda: xb.check(None), "platform must be a name"),
    (lambda: xb.check("cpu", timeout=None), "timeout must be"),
    (lambda: xb.check("cpu", only=None), "only must be a list of names"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(xb.InvalidArgumentError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("role", "member", "value", "message"),
    [
        ("compiler", "run_hlo_passes", lambda *_: None, "what Odd.run_hlo_passes returns must be a module"),
        ("compiler", "run_backend", lambda *_: None, "what Odd builds must be an Executable, not None"),
        ("executor", "device_count", 2, "Odd.device_count must be a class method"),
    ],
)
def test_a_backends_slip_is_named(role, member, value, message):
    odd = type("Odd", (getattr(interpreter.BACKEND, role),), {member: value})
    with pytest.raises(xb.InvalidArgumentError, match=message):
        xb.register_backend(f"odd_{member}", dataclasses.replace(interpreter.BACKEND, **{role: odd}))
        xb.compile(NEGATE, platform=f"odd_{member}")


def test_options_take_numpys_integers_and_paths():
    assert xb.Options(threads=np.int64(2), cache_dir="a") == xb.Options(threads=2, cache_dir=Path("a"))
    options = xb.AotCompilationOptions(triple=Path("chip.toml"), ram_limit=np.int32(9))
    assert repr(options) == repr(xb.AotCompilationOptions(triple="chip.toml", ram_limit=9))


@pytest.mark.parametrize("is_exported", [False, True])
def test_an_argument_that_gives_only_its_shape_or_type_is_still_checked(is_exported, tmp_path):
    function = jax.jit(lambda like, tree: (tree["x"] * len(like)).astype(like.dtype))
    examples = X, {"x": X}
    source = jax.export.export(function)(*examples) if is_exported else function
    xb.compile(source, *examples, platform="interpreter").save(tmp_path / "saved")
    executable = xb.load(tmp_path / "saved")
    assert executable(X.astype(np.float64), {"x": X}).tolist() == [0, 4, 8, 12]
    for like in (X[:2], X.astype(np.int32)):
        with pytest.raises(xb.InvalidArgumentError, match="argument 0 must be an array of float32"):
            executable(like, {"x": X})
    with pytest.raises(xb.InvalidArgumentError, match=r"argument 1\['x'\] of .* not f32\[2\]"):
        executable(X, {"x": X[:2]})


def test_unused_keys_and_scalars_fit_as_in_jax():
    arguments = jax.random.key(0), 1.0, 2, X
    executable = xb.compile(jax.jit(lambda *given: -given[3]), *arguments, platform="interpreter")
    assert executable(*arguments).tolist() == [0, -1, -2, -3]


def test_static_arguments_are_left_out_of_calls():
    function = jax.jit(lambda first, x, last: x * first + last, static_argnums=(0, -1))
    with pytest.raises(xb.InvalidArgumentError, match="static arguments are left out"):
        xb.compile(function, 2, X, 3, platform="interpreter")(2, X, 3)
    named = jax.jit(lambda x, mode: x * len(mode), static_argnames="mode")
    for profile in (xb.profile(function, 2, X, 3, runs=2), xb.profile(named, X, "abc", runs=2)):
        assert [kernel.calls for kernel in profile.kernels] == [2]


def test_an_export_with_keyword_arguments_is_explained():
    exported = jax.export.export(jax.jit(lambda x, scale: x * scale))(X, scale=2.0)
    with pytest.raises(xb.UnsupportedError, match=r"keyword arguments .*'scale'"):
        xb.compile(exported, X, 2.0)


def test_a_long_name_in_any_script_makes_a_file_name():
    text = f'module @"{"模" * 100}" {{{NEGATE}}}'
    xb.compile(text, platform="interpreter", options=xb.Options(dump_dir="dumps"))
    assert list(Path("dumps").glob("*/000.input.hlo"))


@pytest.mark.parametrize("path", [None, "", "a\0b", "folder/", "no/such.xbx"])
def test_a_bad_output_writes_nothing(path, negate):
    with pytest.raises(xb.InvalidArgumentError, match=r"the output must be|cannot write"):
        negate.save(path)
    assert os.listdir() == []


def test_an_output_keeps_its_link_and_its_permissions(negate):
    Path("real.xbx").touch(0o600)
    Path("link.xbx").symlink_to("real.xbx")
    negate.save("link.xbx")
    assert Path("link.xbx").is_symlink() and stat.S_IMODE(os.stat("real.xbx").st_mode) == 0o600
    assert xb.load("real.xbx")(X).tolist() == [0, -1, -2, -3]


def test_a_pipe_is_written_to_and_not_replaced(negate):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        negate.save("pipe")
        assert xb.compile(pipe.read(), platform="interpreter")(X).tolist() == [0, -1, -2, -3]
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("command", ["run --output", "compile -o", "profile --trace"])
def test_a_command_harms_neither_its_module_nor_an_old_output(command, monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    Path("negate.mlir").write_text(NEGATE)
    Path("old").write_text("old")
    np.save("x.npy", X)
    name, flag = command.split()
    start = [name, "negate.mlir", "--input", "x.npy", flag]
    assert main([*start, "./negate.mlir"]) == 1
    assert "would overwrite negate.mlir" in capsys.readouterr().err
    monkeypatch.setattr(os, "fsync", fail)
    assert main([*start, "old"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert (Path("negate.mlir").read_text(), Path("old").read_text()) == (NEGATE, "old")
    assert sorted(os.listdir()) == ["negate.mlir", "old", "x.npy"]
