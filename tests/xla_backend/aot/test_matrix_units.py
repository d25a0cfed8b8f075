"""Objects use the matrix units of their CPU. The real instructions run, under an emulator or here."""

import dataclasses

import numpy as np
import pytest

from codegen.targets.table import find_target
from tests.support.aot.machines import MACHINES, tool
from tests.support.cpu import HOST
from tests.support.narrow_products import (
    BFLOATS,
    BYTES,
    multiply,
    operands,
    random_convolution,
    random_product,
)
from tests.support.programs import run
from xla_backend.aot.build import build
from xla_backend.aot.functions import AotFunction
from xla_backend.aot.probe import probe_target
from xla_backend.frontend.programs import read_program


def on_newer_arm(cpu):
    return dataclasses.replace(
        MACHINES["aarch64"].with_options(cpu=cpu), emulator=("qemu-aarch64", "-cpu", "max")
    )


def checked_assembly(machine, cases, folder):
    """That of an object with a function for each `(function, *arguments)`."""
    calls = [
        (AotFunction.of_program(f"model_{number}", read_program(function, arguments, "cpu")), arguments)
        for number, (function, *arguments) in enumerate(cases)
    ]
    options = dataclasses.replace(machine.options, extras=[*machine.options.extras, "asm"])
    built = build([function for function, _ in calls], options)
    for (function, arguments), results in zip(calls, machine.run(built, calls, folder), strict=True):
        for result, expected in zip(results, run(function.module, *arguments), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
    assert not built.support_routines
    return built.files[f"{options.name}.s"].decode()


def cases_of(mixes):
    plain = [(multiply, *operands(types)) for types in mixes]
    return [*plain, random_product(1, mixes[0]), random_convolution(2, mixes[-1])]


@pytest.mark.parametrize(
    ("machine", "mixes", "mnemonics"),
    [
        (on_newer_arm("neoverse-n1"), BYTES, ["sdot", "udot"]),
        (on_newer_arm("neoverse-v1"), BYTES + BFLOATS, ["\tsmmla", "ummla", "usmmla", "bfmmla"]),
        (MACHINES["avx2"], BYTES, ["vpmaddwd"]),
        (MACHINES["wasm32"], BYTES, ["i32x4.dot_i16x8_s"]),
    ],
    ids=["sdot", "mmla", "pmaddwd", "wasm"],
)
def test_every_mix_of_operands_is_exact(machine, mixes, mnemonics, tmp_path):
    tool("wasm-ld")
    assembly = checked_assembly(machine, cases_of(mixes), tmp_path)
    assert all(mnemonic in assembly for mnemonic in mnemonics)


def test_an_object_asks_linux_for_amx_and_does_without_if_refused(tmp_path):
    """It runs on this machine, which grants AMX only if it has it."""
    has_avx512 = HOST.architecture == "x86_64" and HOST.vector_bytes == 64
    machine = MACHINES["x86-64"].with_options(cpu="x86-64-v4", features="+amx-tile,+amx-int8,+amx-bf16")
    x, w = operands(BYTES[0], 64, 128, 64)
    cases = [(lambda x: multiply(x, w), x)]
    if has_avx512:
        assembly = checked_assembly(dataclasses.replace(machine, emulator=("env", "PATH=.")), cases, tmp_path)
    else:
        options = dataclasses.replace(machine.options, extras=["asm"])
        function = AotFunction.of_program("model", read_program(cases[0][0], [x], "cpu"))
        assembly = build([function], options).files["model.s"].decode()
    assert "tdpbssd" in assembly
    assert "vpmaddwd" in assembly


def test_an_object_for_a_system_that_it_cannot_ask_has_no_amx():
    function = AotFunction.of_program("model", read_program(multiply, operands(BYTES[0], 64, 128, 64), "cpu"))
    machine = MACHINES["x86-64"].with_options(
        triple="x86_64-windows-msvc", cpu="sapphirerapids", extras=["asm"]
    )
    assembly = build([function], machine.options).files["model.s"].decode()
    assert "vpdpbusd" in assembly
    assert "tdpbssd" not in assembly


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "expected"),
    [
        ("x86_64-linux", "haswell", "", "avx2-pmaddwd"),
        ("x86_64-linux", "alderlake", "", "avx-vnni avx-vnni-16 avx2-pmaddwd"),
        ("x86_64-linux", "znver4", "", "avx512-bf16 avx512-vnni avx512-vnni-16 avx512-pmaddwd"),
        ("x86_64-linux", "sapphirerapids", "-amx-bf16", "amx-int8 avx512-vnni avx512-vnni-16 avx512-pmaddwd"),
        ("aarch64-linux", "generic", "", ""),
        ("aarch64-linux", "neoverse-v1", "-bf16", "smmla sdot"),
        ("thumbv6m-none-eabi", "cortex-m0", "", ""),
        ("thumbv7m-none-eabi", "cortex-m3", "", ""),
        ("thumbv8m.main-none-eabihf", "cortex-m33", "", "smlad-8 smlad-16"),
        ("thumbv8m.main-none-eabihf", "cortex-m33", "-dsp", ""),
    ],
)
def test_units_follow_from_the_cpu_and_its_features(triple, cpu, features, expected):
    target = probe_target(dataclasses.replace(find_target(triple), cpu=cpu, features=features))
    assert [unit.name for unit in target.matrix_units] == expected.split()
