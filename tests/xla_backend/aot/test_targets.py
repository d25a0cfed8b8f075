import dataclasses

import pytest

from codegen.targets.table import TargetError, built_in_targets, find_target
from xla_backend.aot.probe import probe_target

SPELLINGS = {
    "aarch64-linux-gnu": "aarch64-unknown-linux-gnu",
    "aarch64-linux-android24": "aarch64-unknown-linux-android24",
    "arm64-apple-macos": "aarch64-apple-macos",
    "arm64-apple-macosx14.1": "aarch64-apple-macos14.1",
    "arm64-apple-darwin23.1.0": "aarch64-apple-macos",
    "arm-linux-gnueabihf": "armv7-unknown-linux-gnueabihf",
    "thumbv7em-none-eabihf": "thumbv7em-unknown-none-eabihf",
    "thumbv7em-none-eabi": "thumbv7em-unknown-none-eabi",
    "riscv32imac-unknown-none-elf": "riscv32-unknown-none-elf",
    "wasm32": "wasm32-unknown-unknown",
    "x86_64-alpine-linux-musl": "x86_64-unknown-linux-gnu",
    "x86_64-w64-mingw32": "x86_64-pc-windows-gnu",
    "x86_64-windows": "x86_64-pc-windows-msvc",
    **{target.triple: target.triple for target in built_in_targets()},
}


def test_triples_are_normalised():
    assert {typed: find_target(typed).triple for typed in SPELLINGS} == SPELLINGS


@pytest.mark.parametrize(
    "name",
    ["", "unknown", "armv7-linux-gnueabi", "aarch64-none-elf", "riscv64-unknown-elf", "x86_64-linux-gnux32"],
)
def test_a_triple_with_another_abi_or_system_is_not_guessed_at(name):
    with pytest.raises(TargetError, match="unknown target"):
        find_target(name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('triple = "a-b-c-d"\nvector_byte = 16', "unknown key 'vector_byte'; did you mean vector_bytes"),
        ('triple = "a-b-c-d"\npointer_bits = 16', r"pointer_bits must be one of \(32, 64\)"),
        ('triple = "a-b-c-d"\nfirmware = "yes"', "firmware must be of the type bool"),
        ('cpu = "x"', "needs a triple"),
        ("triple =", "cannot use the target file"),
        ('triple = "a-b-c-d"', "LLVM cannot compile for a-b-c-d"),
        ('triple = "a-b-c-d"\nllc = "./missing"', "cannot run .*missing"),
    ],
)
def test_a_bad_target_file_is_explained(text, message, tmp_path):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(TargetError, match=message):
        probe_target(find_target(str(tmp_path / "chip.toml")))


@pytest.mark.parametrize(
    ("triple", "cpu", "vector_bytes", "fused_widths"),
    [
        ("x86_64", "x86-64", 16, []),
        ("x86_64", "haswell", 32, [32, 64]),
        ("x86_64", "skylake-avx512", 64, [32, 64]),
        ("aarch64", "generic", 16, [32, 64]),
        ("riscv64", "generic-rv64", 0, [32, 64]),
        ("riscv64", "sifive-x280", 16, [32, 64]),
        ("s390x", "z13", 0, [32, 64]),
        ("thumbv7em", "cortex-m4", 0, [32]),
        ("thumbv7em", "cortex-m7", 0, [32, 64]),
        ("thumbv6m", "cortex-m0", 0, []),
    ],
)
def test_a_cpu_implies_its_instructions(triple, cpu, vector_bytes, fused_widths):
    target = probe_target(dataclasses.replace(find_target(triple), cpu=cpu))
    assert target.vector_bytes == vector_bytes
    assert [bits for bits in (32, 64) if target.offers("fma", bits)] == fused_widths
