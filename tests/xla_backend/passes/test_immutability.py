"""Passes build new instructions, and change none that exists."""

import ast
from pathlib import Path

import pytest

import xla_backend
from tests.support.cpu import TARGETS
from xla_backend.backends.native.pipeline import cpu_passes
from xla_backend.hlo.printer import print_module
from xla_backend.tools.testing.random_programs import generate

ROOT = Path(xla_backend.__file__).parent


@pytest.mark.parametrize("seed", range(20))
def test_no_pass_changes_an_earlier_module(seed):
    modules = [generate(seed).module]
    texts = [print_module(modules[0])]
    for step in cpu_passes(TARGETS["small caches"]):
        modules.append(step.run(modules[-1]))
        texts.append(print_module(modules[-1]))
    assert list(map(print_module, modules)) == texts


def test_only_rewrite_gives_an_instruction_its_source_line():
    files = [
        path for folder in ("backends", "hlo", "lowering", "passes") for path in (ROOT / folder).rglob("*.py")
    ]
    writers = {
        path.name
        for path in files
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "location" and isinstance(node.ctx, ast.Store)
    }
    assert writers == {"ir.py", "rewrite.py"}
