"""Saved executables, and the commands that make and take them."""

import collections
import dataclasses
import logging
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_backend as xb
from tests.support.aot.models import normal
from tests.support.process import run_python
from xla_backend.runtime.source import Source
from xla_backend.saved import container, executables
from xla_backend.tools import cli

FORMAT_1 = Path(__file__).with_name("format_1.xbx")
"""Never to be written again. It holds `network`, exported for any batch and two platforms."""
WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3) / 8
NEGATE = """func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %0 = stablehlo.negate %x : tensor<?xf32>
  return %0 : tensor<?xf32>
}"""


def network(params, unused, key):
    y = params["x"] @ WEIGHTS + params["shifts"][0]
    return {"y": y, "rest": [jax.lax.erf(y), None, jax.random.fold_in(key, 1)]}


def arguments():
    return (
        {"x": np.float32([[1, -2, 3, -1], [0, 1, 0, -1]]), "shifts": (np.float32(0.5),)},
        7,
        jax.random.key(5),
    )


def check(executable):
    results, expected = executable(*arguments()), network(*arguments())
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    np.testing.assert_array_equal(results["y"], [[0.875, 1, 1.125], [-0.25, -0.25, -0.25]])
    np.testing.assert_allclose(results["rest"][0], expected["rest"][0], rtol=1e-6)
    assert results["rest"][2] == expected["rest"][2]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "network.xbx"
    xb.compile(jax.jit(network), *arguments()).save(path)
    return path


def rewritten(path, folder, change):
    content = executables.read(path)
    change(content.manifest)
    (folder / "changed.xbx").write_bytes(container.pack(content))
    return folder / "changed.xbx"


def test_the_same_machine_loads_without_compiling(path, monkeypatch, caplog, tmp_path):
    with monkeypatch.context() as patch:
        patch.delattr(Source, "read")
        executable = xb.load(path)
        check(executable)
    assert not caplog.records
    assert "erf(" in executable.text()
    executable.save(tmp_path / "again.xbx")
    check(xb.load(tmp_path / "again.xbx"))


@pytest.mark.parametrize("key", ["cpu", "features", "release", "build"])
def test_another_machine_or_release_compiles_again_and_says_so(key, path, caplog, tmp_path):
    def change(manifest):
        manifest["machine_code"]["fingerprint"][key] = "other"
        manifest["machine_code"]["content"] = "in a form that this release never knew"

    check(xb.load(rewritten(path, tmp_path, change)))
    ((_, level, message),) = caplog.record_tuples
    assert level == logging.WARNING and "changed.xbx again" in message and key in message


def test_format_1_always_loads(platform):
    check(xb.load(FORMAT_1, platform=platform))


def test_a_file_from_before_accuracy_was_checked_loads_and_can_be_saved_again(platform, tmp_path):
    """It asks `exp` for an absolute error of 1e-5, which a new compile refuses."""
    xb.load(FORMAT_1.with_name("format_1_accuracy.xbx"), platform=platform).save(tmp_path / "again.xbx")
    x = np.float32([0, 1, 2])
    np.testing.assert_allclose(
        xb.load(tmp_path / "again.xbx", platform="interpreter")(x), np.exp(x), rtol=1e-6
    )


def test_a_platform_without_machine_code_saves_the_module(tmp_path):
    xb.compile(NEGATE, normal(3), platform="interpreter").save(tmp_path / "negate.xbx")
    np.testing.assert_array_equal(xb.load(tmp_path / "negate.xbx")(normal(3)), -normal(3))


def test_library_calls_loops_and_donation_survive(tmp_path, caplog):
    def solve(a, b):
        return jax.lax.fori_loop(0, 3, lambda _, x: jnp.linalg.solve(a, x), b), jnp.linalg.eigvalsh(a)

    a, b = normal(20, 20) @ normal(20, 20).T + np.eye(20, dtype=np.float32), normal(20)
    executable = xb.compile(jax.jit(solve, donate_argnums=1), a, b)
    executable.save(tmp_path / "solve.xbx")
    loaded = xb.load(tmp_path / "solve.xbx", options=xb.Options(threads=3))
    np.testing.assert_array_equal(loaded(a, b), executable(a, b))
    assert not caplog.records


def test_the_module_and_the_machine_code_share_their_weights(tmp_path):
    first, second, x = normal(100, 200), normal(200, 100), normal(100)
    xb.compile(lambda x: (x @ first @ second, x @ first[:, :50]), x).save(tmp_path / "model.xbx")
    image = (tmp_path / "model.xbx").read_bytes()
    assert image.count(first.tobytes()) == image.count(second.tobytes()) == 1
    for platform in ("cpu", "interpreter"):
        result, _ = xb.load(tmp_path / "model.xbx", platform=platform)(x)
        np.testing.assert_allclose(result, x @ first @ second, atol=1e-5)


def test_every_truncation_and_alteration_is_found(path):
    image = path.read_bytes()
    for place in [*range(130), *range(130, len(image), 61), len(image) - 1]:
        altered = image[:place] + bytes([image[place] ^ 4]) + image[place + 1 :]
        for damaged in (image[:place], altered, image + image[: place + 1]):
            with pytest.raises(xb.InvalidArgumentError, match=r"truncated|damaged|not a saved executable"):
                container.unpack(memoryview(damaged), "it")


def test_a_file_of_many_chunks_is_checked_throughout(tmp_path):
    section = np.random.default_rng(0).bytes(13 << 20)
    image = container.pack(container.Container({"kind": "executable"}, [memoryview(section)]))
    (tmp_path / "large").write_bytes(image)
    assert bytes(executables.read(tmp_path / "large").sections[0]) == section
    image[-100] ^= 1
    with pytest.raises(xb.InvalidArgumentError, match="checksum"):
        container.unpack(image, "it")


def test_bad_files_are_explained(path, tmp_path, monkeypatch):
    (tmp_path / "short.xbx").write_bytes(path.read_bytes()[:-1])
    files = {
        tmp_path / "short.xbx": "short.xbx is truncated",
        tmp_path / "absent.xbx": "cannot read",
        tmp_path: "cannot read",
        Path(__file__): "not a saved executable",
        rewritten(path, tmp_path, lambda manifest: manifest.pop("module")): "malformed manifest",
    }
    for file, message in files.items():
        with pytest.raises(xb.InvalidArgumentError, match=message):
            xb.load(file)
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 2)
        later = rewritten(path, tmp_path, lambda _: None)
    with pytest.raises(xb.UnsupportedError, match=r"format 2.*upgrade"):
        xb.load(later)


def frames_left():
    try:
        return 1 + frames_left()
    except RecursionError:
        return 0


@pytest.mark.parametrize("keys", [["a", 1], [None, "a"], [0, None]])
def test_keys_without_an_order_are_refused_and_cost_no_recursion_depth(keys, path, tmp_path):
    inner = {"node": "dict", "keys": keys, "children": ["leaf", "leaf"]}
    tree = {"node": "list", "children": [inner]}
    damaged = rewritten(path, tmp_path, lambda manifest: manifest["convention"].update(results=tree))
    before = frames_left()
    with pytest.raises(xb.InvalidArgumentError, match="malformed manifest"):
        xb.load(damaged)
    assert frames_left() == before


def test_a_failed_save_keeps_the_old_file(path, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "model.xbx").write_text("old")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(xb.InvalidArgumentError, match="No space left"):
        xb.load(path).save(tmp_path / "model.xbx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_callback_cannot_be_saved(tmp_path):
    executable = xb.compile(lambda x: jax.pure_callback(np.sin, x, x), normal(3))
    with pytest.raises(xb.UnsupportedError, match="callback"):
        executable.save(tmp_path / "model.xbx")


def test_classes_are_saved_once_they_are_registered(tmp_path):
    Pair = collections.namedtuple("Pair", "first second")

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        item: np.ndarray

    executable = xb.compile(lambda pair: Box(pair.first - pair.second), Pair(1.0, 2.0))
    with pytest.raises(xb.UnsupportedError, match=r"Pair, first call jax\.export\.register_namedtuple"):
        executable.save(tmp_path / "model.xbx")
    jax.export.register_namedtuple_serialization(Pair, serialized_name="tests.Pair")
    jax.export.register_pytree_node_serialization(
        Box, serialized_name="tests.Box", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: ()
    )
    executable.save(tmp_path / "model.xbx")
    assert xb.load(tmp_path / "model.xbx")(Pair(5.0, 2.0)) == Box(3)


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("negate.mlir").write_text(NEGATE)
    np.save("x.npy", np.float32([1, -2]))

    def run(command, status=0):
        assert cli.main(command.split()) == status
        return "".join(capsys.readouterr())

    run("compile negate.mlir --input x.npy -o negate.xbx")
    assert "[-1.  2.]" in run("run negate.xbx --input x.npy")
    run(f"compile {FORMAT_1} -o network.xbx")
    check(xb.load("network.xbx"))

    assert "workspace" in run("aot negate.xbx network.xbx --target wasm32 --name both --extra asm -o out")
    assert sorted(file.name for file in Path("out").iterdir()) == ["both.h", "both.o", "both.s"]
    assert "int both_network_run(" in Path("out/both.h").read_text()
    assert "largest buffers" in run("aot negate.xbx --target c --ram-limit 8 -o nothing", status=1)
    assert not Path("nothing").exists()

    assert "thumbv7em-unknown-none-eabihf" in run("targets")
    assert " cortex-a53 " in run("targets arm64-linux")
    assert "did you mean" in run("targets wasm", status=1)


def test_hoisted_64_bit_constants_are_saved_whole_once_those_types_are_off(tmp_path):
    script = """
import sys, jax, numpy as np, xla_backend as xb

constant = np.arange(300.0) + 1e-9
with jax.enable_x64():
    executable = xb.compile(lambda x: x + constant, np.ones(300))
executable.save(sys.argv[1])
np.testing.assert_array_equal(xb.load(sys.argv[1])(np.zeros(300)), constant)
"""
    finished = run_python("-c", script, tmp_path / "sum.xbx", JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS="1")
    assert finished.returncode == 0, finished.stderr
