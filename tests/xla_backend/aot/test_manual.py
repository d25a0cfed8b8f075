"""The examples in docs/aot.md work."""

import re
from pathlib import Path

import xla_backend as xb
from tests.support.aot.machines import run_tool
from tests.support.repository import ROOT

MANUAL = ROOT / "docs" / "aot.md"


def blocks(language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", MANUAL.read_text(), re.DOTALL))


def test_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks("python"), names)

    Path("chip.toml").write_text(blocks("toml"))
    options = xb.AotCompilationOptions(triple="chip.toml")
    built = xb.compile_ahead_of_time(names["classify"], names["image"], options=options)
    assert (built.triple, built.support_routines) == ("riscv32-acme-none-elf", ())

    run_tool("gcc", "-Wall", "-Werror", "-fsyntax-only", "-Iout", "-xc", "-", input=blocks("c").encode())
