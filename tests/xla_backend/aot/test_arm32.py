"""The matrix units and the integer vectors of 32-bit Arm, under QEMU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from codegen.targets.table import find_target
from tests.support.aot.machines import MACHINES
from tests.support.quantized_layers import quantized_layer
from xla_backend.aot.build import build
from xla_backend.aot.functions import AotFunction
from xla_backend.aot.probe import probe_target
from xla_backend.frontend.programs import read_program
from xla_backend.hlo.evaluator import evaluate


def check(machine, programs, folder):
    """Build functions with their arguments into one object, and compare its bits with the evaluator's."""
    calls = [
        (AotFunction.of_program(f"model_{name}", read_program(function, arguments, "cpu")), arguments)
        for name, (function, *arguments) in programs.items()
    ]
    built = build([function for function, _ in calls], machine.options)
    for (function, arguments), results in zip(calls, machine.run(built, calls, folder), strict=True):
        for result, wanted in zip(results, evaluate(function.module.entry, arguments), strict=True):
            np.testing.assert_array_equal(result, wanted, err_msg=function.prefix, strict=True)
    return built


@pytest.mark.parametrize(
    ("triple", "units"),
    [
        ("thumbv7m-none-eabi", set()),
        ("thumbv7em-none-eabi", {"smlad"}),
        ("armv7-linux-gnueabihf", {"smlad"}),
        ("thumbv8.1m.main-none-eabihf", {"helium", "smlad"}),
    ],
)
def test_units_and_vectors_are_found(triple, units):
    target = probe_target(find_target(triple))
    assert {unit.name.partition("-")[0] for unit in target.matrix_units} == units
    assert (target.vector_bytes, target.integer_vector_bytes) == (0, 16 * ("helium" in units))


@pytest.mark.parametrize(("name", "first"), [("cortex-m4", 100), ("cortex-m55", 110), ("armv7-neon", 120)])
def test_random_layers(name, first, tmp_path):
    check(MACHINES[name], {seed: quantized_layer(seed) for seed in range(first, first + 6)}, tmp_path)


@pytest.mark.parametrize(
    ("name", "instructions"),
    [("cortex-m4", {"smlad", "sxtb16", "uxtb16"}), ("cortex-m55", {"vmlava.s8", "vmlava.u8", "vmlava.s16"})],
)
def test_every_mix_of_bytes_is_exact_at_the_extremes(name, instructions, tmp_path):
    def products(signed, unsigned):
        operands = [(x, y) for x in (signed, unsigned) for y in (signed, unsigned)]
        return [jnp.einsum("mk,nk->mn", x, y, preferred_element_type=np.int32) for x, y in operands]

    signed = np.random.default_rng(0).choice(np.int8([-128, -1, 0, 127]), (7, 67))
    signed[:2] = [[-128], [-1]]
    machine = MACHINES[name].with_options(extras=["asm"])
    built = check(machine, {"bytes": (products, signed, signed.view(np.uint8))}, tmp_path)
    assert instructions <= set(built.files["model.s"].decode().split())


def fixed_point(x, y, shift):
    """Ways to write a rounding multiplication, and other work in 64 bits that ends in 32."""
    product = x.astype(np.int64) * y
    count = shift.astype(np.int64)
    wide = [
        (product + (1 << 30)) >> 31,
        lax.div(product + jnp.where(product >= 0, 1 << 30, 1 - (1 << 30)), np.int64(1 << 31)),
        jnp.clip((product + (1 << count - 1)) >> count, -(2**31), 2**31 - 1),
        x.astype(np.uint32).astype(np.uint64) * y.astype(np.uint32) >> 32,
        (abs(product) * product - x) >> 40,
        x.astype(np.int64) * np.int64(2**31 - 1 - np.arange(x.shape[1])) >> 31,
        x.astype(np.int64) * np.int64(2**31 + np.arange(x.shape[1])) >> 31,
    ]
    return [value.astype(np.int32) for value in wide]


@pytest.mark.parametrize("name", ["cortex-m55", "armv7-neon"])
def test_fixed_point_arithmetic_in_vectors(name, tmp_path):
    numbers = np.int32(
        [0, 1, -1, 2**15, -(2**15), 2**30, 2**31 - 1, -(2**31), 123456789, -987654321, 3 << 14]
    )
    x, y = np.meshgrid(numbers, numbers)
    shift = np.arange(x.size, dtype=np.int32).reshape(x.shape) % 70 - 2
    with jax.enable_x64():
        built = check(
            MACHINES[name].with_options(extras=["llvm"]), {"q": (fixed_point, x, y, shift)}, tmp_path
        )
    assert b"<4 x i32>" in built.files["model.ll"]


@pytest.mark.parametrize("name", ["cortex-m55", "armv7-neon"])
def test_floats_stay_scalar_beside_integer_vectors(name):
    def layer(x, w):
        sums = jnp.matmul(x, w, preferred_element_type=np.int32)
        return jnp.tanh(sums * np.float32(1e-3)) @ w.astype(np.float32), (x // w).T

    codes = np.zeros((32, 32), np.int8)
    options = MACHINES[name].with_options(extras=["llvm"]).options
    text = xb.compile_ahead_of_time(layer, codes, codes, options=options).files["model.ll"].decode()
    arithmetic = re.findall(r"= (?:f\w+|call|[su]itofp) .*", text)
    assert re.search(r"<\d+ x i8>", text) and not any(re.search(r"x (float|double)>", x) for x in arithmetic)


def test_shuffled_bytes_are_widened_on_helium(tmp_path):
    def widened(x):
        return jnp.concatenate([x[:, ::-1], x[:, :2]], 1).astype(np.int32) * 37, x.T.astype(np.int16) - 128

    codes = np.random.default_rng(0).integers(-128, 128, (40, 3), np.int8)
    check(MACHINES["cortex-m55"], {"bytes": (widened, codes), "layer": quantized_layer(6089)}, tmp_path)


def test_short_vectors_are_divided_with_no_support_routine(tmp_path):
    def quotients(x):
        return [(part // (part + 3), part % 7) for part in (x[:, :2], x[:, :3].astype(np.uint8), x.T)]

    numbers = np.random.default_rng(0).integers(-9, 9, (34, 6), np.int32)
    assert not check(MACHINES["cortex-m55"], {"divide": (quotients, numbers)}, tmp_path).support_routines


def test_gathers_and_signs_of_half_floats_on_helium(tmp_path):
    def picked(table, x):
        return table[x.T.astype(np.int32) & 63], x[::3, ::5].T

    def signs(x):
        return jnp.sign(x), lax.round(x), lax.round(x.astype(np.float32) * 3)

    codes = np.random.default_rng(0).integers(-128, 128, (15, 33), np.int8)
    halves = np.float16([0, -0.0, 0.5, -0.5, -2.5, 1e-7, -np.inf, np.nan, 65504])
    programs = {"picked": (picked, codes.ravel()[:64], codes), "signs": (signs, halves)}
    built = check(MACHINES["cortex-m55"].with_options(extras=["llvm"]), programs, tmp_path)
    assert b" x i8>" in built.files["model.ll"]


def test_a_program_on_whose_vectors_llvm_aborts_is_built_without_them(tmp_path):
    codes = np.arange(256, dtype=np.uint8)
    remainders = (lambda table, x: table.at[x % 255].get(mode="clip"), np.tile(codes[::-1], 2), codes)
    built = check(MACHINES["cortex-m55"].with_options(extras=["llvm"]), {"remainders": remainders}, tmp_path)
    assert b" x i8>" not in built.files["model.ll"]
