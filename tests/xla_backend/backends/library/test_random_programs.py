"""Random programs on devices that have a random half of the ops, which the evaluator runs."""

import dataclasses
import random

import pytest

import xla_backend as xb
from xla_backend.backends import interpreter
from xla_backend.tools.testing.comparison import is_approximate
from xla_backend.tools.testing.differential import Checker
from xla_backend.tools.testing.random_programs import generate


class HalfCompiler(xb.LibraryCompiler):
    seed = 0

    def supports(self, instruction, executor):
        """An approximate op must give the same bits wherever it stands, so those are all the cpu's."""
        is_chosen = random.Random(f"{self.seed}{instruction.opcode}").random() < 0.5
        return is_chosen and not (instruction.operands and is_approximate(instruction))

    def build(self, module, executor):
        entry = module.entry
        assert not {"case", "constant", "optimization_barrier", "while"} & {
            x.opcode for x in entry.instructions
        }
        assert len({*entry.parameters, *entry.results}) == len(entry.parameters) + len(entry.results)
        return interpreter.InterpreterExecutable(module)


BACKEND = dataclasses.replace(interpreter.BACKEND, compiler=HalfCompiler)


@pytest.mark.parametrize("seed", range(16))
def test_they_give_the_evaluators_results(seed, monkeypatch):
    xb.register_backend("half", BACKEND)
    monkeypatch.setenv("XLA_BACKEND_CPU_FALLBACK", "1")
    monkeypatch.setattr(HalfCompiler, "seed", seed)
    assert Checker("half").check(generate(seed)) is None
