"""A quick run of random programs on each platform, and proof that the runner finds planted faults."""

import dataclasses

import numpy as np
import pytest

from codegen.targets.costs import CPU_COSTS
from xla_backend.backends import interpreter
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator import grouping
from xla_backend.hlo.op_checks import CHECKS
from xla_backend.hlo.printer import print_module
from xla_backend.importer.rules import RULES
from xla_backend.passes.base import RewritePass
from xla_backend.passes.expanders.expansion import Expansion
from xla_backend.runtime import registry
from xla_backend.tools.fuzz import investigate, main
from xla_backend.tools.testing.comparison import mismatch
from xla_backend.tools.testing.differential import Checker
from xla_backend.tools.testing.random_programs import generate
from xla_backend.tools.testing.random_programs.long_folds import generate_long_fold


@pytest.mark.parametrize("first_seed", [0, 20, 40])
def test_random_programs_agree_with_the_evaluator(platform, first_seed):
    checker = Checker(platform)
    for seed in range(first_seed, first_seed + 20):
        failure = investigate(checker, seed, shrink_seconds=2)
        assert failure is None, f"seed {seed}: {failure.kind}\n{failure.detail}"


def test_a_seed_gives_one_program():
    first, second = generate(7), generate(7)
    assert print_module(first.module) == print_module(second.module) != print_module(generate(8).module)
    assert [x.tobytes() for x in first.arguments] == [x.tobytes() for x in second.arguments]


def test_the_generator_reaches_every_exactly_specified_op():
    seen = {x.opcode for seed in range(700) for x in generate(seed).module.entry.walk()}
    imported = {name.removeprefix("stablehlo.") for name in RULES} & set(CHECKS)
    assert imported - seen == {"cholesky", "custom_call", "fft", "triangular_solve"}
    assert {"cumulative", "reinterpret", "top_k"} <= seen


class ForgetfulReverse(RewritePass):
    def rewrite(self, instruction):
        return instruction.operands[0] if instruction.opcode == "reverse" else None


class SloppyTanh(RewritePass):
    def rewrite(self, instruction):
        return (
            ops.elementwise("clamp", -1, *instruction.operands, 1)
            if instruction.opcode == "tanh" and not instruction.element_type.is_complex
            else None
        )


def _checker_with(name, passes):
    class Compiler(interpreter.InterpreterCompiler):
        def run_hlo_passes(self, module, executor, options):
            return self.run_pipeline(passes, module, options)

    registry.register_backend(name, dataclasses.replace(interpreter.BACKEND, compiler=Compiler))
    return Checker(name)


def _first_failure(checker, make=generate):
    return next(filter(None, (investigate(checker, seed, make=make) for seed in range(300))))


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    """Keeps the faulty platforms from other tests."""
    for table in ("_backends", "_devices"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))


def test_a_wrong_pass_is_found_shrunk_and_named():
    failure = _first_failure(_checker_with("forgetful", [Expansion(CPU_COSTS.passes), ForgetfulReverse()]))
    assert failure.kind == "wrong result" and "first changed by: forgetful-reverse" in failure.detail
    assert " reverse(" in failure.detail and failure.detail.count(" = ") <= 4


def test_an_inaccurate_function_is_found():
    assert _first_failure(_checker_with("sloppy", [SloppyTanh()])).kind == "wrong tanh"


def test_a_running_total_is_found(monkeypatch):
    monkeypatch.setattr("xla_backend.lowering.fusion.grouping_of", lambda _: grouping.Grouping.NONE)
    assert _first_failure(Checker("cpu"), generate_long_fold).kind == "drift"


def test_comparison_sees_bits_but_not_those_of_nans():
    one = np.float32([1])
    assert mismatch(np.float32([-0.0]), np.float32([0.0])) and mismatch(np.nextafter(one, 2), one)
    assert not mismatch(np.float32([-np.nan]), np.float32([np.nan]))
    assert not mismatch(np.nextafter(one, 2), one, [one]) and mismatch(one * 1.000001, one, [one])


@pytest.mark.parametrize("kind", [[], ["--twins", "100"]])
def test_the_command_line(capsys, kind):
    assert main(["--platform", "interpreter", "--seed", "5", "--count", "3", *kind]) == 0
    assert capsys.readouterr().out == "3 programs, 0 failed\n"
