"""Modules share the objects of equal functions, each under its own names and with its own data."""

import numpy as np
import pytest

from codegen.ir import I64, Builder, KernelModule
from codegen.llvm import object_cache, parallel_compiler
from codegen.llvm.jit import load_module
from codegen.llvm.machine_code import emit_object
from codegen.targets.host import host_target

STEPS = 60


@pytest.fixture
def compiled(monkeypatch):
    """The texts that LLVM is given, from an empty cache on."""
    texts = []
    monkeypatch.setattr(object_cache, "CACHE", object_cache.ObjectCache())
    monkeypatch.setattr(parallel_compiler, "emit_object", lambda *x: texts.append(x[0]) or emit_object(*x))
    return texts


def mix(x, term):
    for step in range(STEPS):
        x = (x ^ step) + term
    return x


def run(term, factor, padding):
    """Call a large function that reads `term` from data, after `padding` other functions and data."""
    module = KernelModule(host_target())
    for _ in range(padding):
        module.add_data(np.array([-1]))
        Builder(module, "unused", [])
    large = Builder(module, "large", [I64], I64)
    data = large.address_of(module.add_data(np.array([term], np.int64)))
    large.return_(mix(large.parameters[0], large.load(I64, data)))
    main = Builder(module, "main", [I64], I64, exported=True)
    main.return_(main.call(large.function, *main.parameters) * factor)
    assert load_module(module).function(main.function)(5) == mix(5, term) * factor


def test_an_equal_module_is_not_compiled_again_and_reads_its_own_data(compiled):
    for term in (3, 4, 5):
        run(term, factor=2, padding=0)
    compiled.clear()
    run(6, factor=2, padding=0)
    assert not compiled


def test_a_recurring_function_is_shared_whatever_its_number(compiled):
    for number in range(2, 12):
        run(term=number, factor=number, padding=number)
    assert sum(text.count("xor") > STEPS / 2 for text in compiled) == 2


def test_the_cache_drops_what_was_used_longest_ago():
    cache = object_cache.ObjectCache()
    for number in range(2000):
        cache.update({number: b"small"})
        assert cache.get(0) == b"small"
    assert cache.get(1) is None and cache.get(1999) == b"small"
    cache.update({"huge": bytes(5 << 20)})
    assert cache.get("huge") is None
