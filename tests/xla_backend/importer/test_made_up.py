"""Elided constants and bounded dimensions, which only `show` and `profile` may fill in."""

import numpy as np
import pytest

import xla_backend as xb
from tests.support.programs import run
from xla_backend.importer import import_module
from xla_backend.tools.cli import main

ELIDED_HLO = """HloModule m
ENTRY main {
  x = f32[64] parameter(0), metadata={op_name="constant({...})"}
  weights = f32[64]{0} constant({...}), metadata={op_name="weights"}
  others = (f32[64], s32[64]) constant({...})
  bias = f32[64] get-tuple-element(others), index=0
  product = f32[64] multiply(x, weights)
  ROOT y = f32[64] subtract(product, bias)
}"""


def elided(type):
    return f"""func.func @main() -> tensor<64x{type}> {{
      %0 = stablehlo.constant dense_resource<__elided__> : tensor<64x{type}>
      return %0 : tensor<64x{type}> }}"""


BOUNDED_HLO = """HloModule m
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
ENTRY main {
  x = f32[<=8] parameter(0)
  one = f32[] constant(1)
  %s
  ROOT sum = f32[] reduce(y, one), dimensions={0}, to_apply=add
}"""
SQUARES = BOUNDED_HLO % "y = f32[<=8] multiply(x, x)"
RESIZED = BOUNDED_HLO % "two = s32[] constant(2)\ny = f32[<=8] set-dimension-size(x, two), dimensions={0}"
BROADCAST = BOUNDED_HLO % "ones = f32[<=8] broadcast(one), dimensions={}\ny = f32[<=8] add(x, ones)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elided.mlir").write_text(elided("f32"))


@pytest.mark.parametrize("type", ["f32", "bf16", "f8E4M3FN", "complex<f32>", "i1", "i4", "ui64"])
def test_made_up_values_are_modest_and_varied(type):
    (values,) = run(import_module(elided(type), makes_up=True))
    magnitudes = abs(values.astype(np.complex64))
    assert 0.2 < magnitudes.mean() < 0.8 and magnitudes.min() < 0.2 and 0.8 < magnitudes.max() <= 1


def test_only_a_resource_that_is_missing_is_made_up():
    text = elided("i8").replace("__elided__", "weights")
    assert run(import_module(text, makes_up=True))[0].max() == 1
    text += '{-# dialect_resources: { builtin: { weights: "0x01000000' + "07" * 64 + '" } } #-}'
    assert run(import_module(text, makes_up=True))[0].tolist() == [7] * 64


def test_each_constant_of_hlo_gets_values_of_its_own(caplog):
    (result,) = run(import_module(ELIDED_HLO, makes_up=True), np.ones(64, np.float32))
    assert abs(result).min() > 1e-30 and 0.5 < abs(result).max() < 1
    assert "elided constants are made up, 2 in all" in caplog.text


@pytest.mark.parametrize("command", ["show --stage hlo", "show", "profile --runs 1"])
def test_show_and_profile_say_so_and_cache_nothing(command, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XLA_BACKEND_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("xla_backend.saved.cache._entry_name", lambda *_: pytest.fail("the cache was used"))
    assert main([*command.split(), "elided.mlir"]) == 0
    assert "elided constants are made up" in caplog.text


@pytest.mark.parametrize("command", ["run", "compile -o out", "aot -o out"])
def test_other_commands_refuse(command, tmp_path, capsys):
    assert main([*command.split(), "elided.mlir"]) == 1
    assert "constants elided" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_profile_says_that_it_makes_inputs_up(tmp_path, caplog):
    (tmp_path / "squares.hlo").write_text(SQUARES)
    assert main(["profile", "squares.hlo", "--runs", "1"]) == 0
    assert "each is its bound" in caplog.text and "inputs are made up" in caplog.text


@pytest.mark.parametrize(("text", "size"), [(RESIZED, 8), (BROADCAST, 5)], ids=["resized", "broadcast"])
def test_show_sizes_by_the_bound_and_run_refuses_what_it_cannot_size(text, size, tmp_path, capsys):
    (tmp_path / "bounded.hlo").write_text(text)
    assert main(["show", "bounded.hlo", "--stage", "hlo"]) == 0
    assert "f32[8] parameter(0)" in capsys.readouterr().out
    with pytest.raises(xb.UnsupportedError, match="bounded"):
        xb.compile(text, np.ones(size, np.float32))


def test_an_argument_has_any_size_up_to_its_bound():
    x, full = np.float32([1, 2, 3]), np.ones(8, np.float32)
    assert xb.compile(SQUARES, x)(x) == 15
    assert xb.compile(BROADCAST, full)(full) == 17
    with pytest.raises(xb.InvalidArgumentError, match=r"has the shape f32\[9\].*bounds<8>"):
        xb.compile(SQUARES, np.ones(9, np.float32))
