"""Runs a sample on a platform and on the evaluator, and says how they disagree.

An approximate op has no one right result, but it has one on a given platform, fused or not. So the
evaluator takes each such op's result from the platform, which runs the op alone, and checks it against
the op's bound. From there on every bit has to agree.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from transfer import Literal, Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator.interpreter import RULES, Interpreter
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.passes.base import HloPass
from xla_backend.passes.pipeline import Pipeline
from xla_backend.runtime.device import Device, DeviceArray
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.registry import get_devices
from xla_backend.support.options import Options
from xla_backend.tools.testing.comparison import drift, is_approximate, mismatch
from xla_backend.tools.testing.sample import Sample

_LEAVES = frozenset({"parameter", "constant", "iota", "broadcast_in_dim"})


@dataclass(frozen=True)
class Failure:
    """How a sample or a probe went wrong."""

    kind: str
    """The same for the same fault, so that shrinking does not wander to another."""
    detail: str
    place: int | None = None
    """The flat index of the first wrong element, where that is known."""


class _WrongAlone(Exception):
    """One op, run by itself, gave a wrong result. The arguments are those of its `Failure`."""


class Checker:
    """Checks samples on the first device of a platform."""

    def __init__(self, platform: str) -> None:
        self._device = get_devices(platform)[0]
        self._options = dataclasses.replace(Options.from_environment(), verify=True)
        self._compile_op = functools.lru_cache(256)(self._compile_one_op)

    def check(self, sample: Sample) -> Failure | None:
        module, arguments = sample.module, sample.arguments
        # A program of elementwise ops runs op by op on the platform, as JAX runs it without `jit`.
        is_elementwise = all(x.opcode in opcodes.ELEMENTWISE | _LEAVES for x in module.entry.instructions)
        try:
            expected = self.reference(module.entry, arguments, is_elementwise) if sample.exact is None else []
            results, kept = run_on(self._device, self._device.compile(module, self._options), arguments)
        except _WrongAlone as error:
            return Failure(*error.args)
        except Exception as error:  # Whatever a backend raises on a valid program is a finding.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return Failure(f"{type(error).__name__} in {frame.name}", traceback.format_exc(-4))
        if sample.exact is not None:
            if detail := drift(results[0], sample.exact):
                return Failure("drift", detail)
        elif detail := _first_mismatch(results, expected):
            return Failure("wrong result", detail)
        return changed_argument(kept, arguments)

    def reference(
        self, computation: Computation, arguments: Sequence[np.ndarray], op_by_op: bool = False
    ) -> list[np.ndarray]:
        """The results that the platform has to give, to the bit."""

        def apply(instruction: Instruction, *operands: np.ndarray) -> np.ndarray:
            expected = np.asarray(RULES[instruction.opcode](instruction, *operands))
            has_bound = is_approximate(instruction)
            if not has_bound and not op_by_op:
                return expected
            shapes = tuple(map(Shape.of, operands))
            attributes = tuple(instruction.attributes.items())
            executable = self._compile_op(instruction.opcode, instruction.shape, shapes, attributes)
            (actual,), _ = run_on(self._device, executable, operands)
            if detail := mismatch(actual, expected, operands if has_bound else ()):
                raise _WrongAlone(f"wrong {instruction.opcode}", f"{instruction!r} alone: {detail}")
            return actual

        interpreter = Interpreter(overrides=dict.fromkeys(opcodes.ELEMENTWISE, apply))
        with np.errstate(all="ignore"):
            return interpreter.run(computation, arguments)

    def blame(self, sample: Sample) -> str:
        """The name of the first pass after which the program has other results; else `run_backend`."""
        stages: list[tuple[str, Module]] = []

        def run_pipeline(passes: Sequence[HloPass], module: Module, options: Options) -> Module:
            return Pipeline(passes, after_pass=lambda *stage: stages.append(stage)).run(module)

        compiler: Any = copy.copy(self._device.compiler)
        compiler.run_pipeline = run_pipeline
        compiler.optimized_module(sample.module, self._device.executor, self._options)
        expected = self.reference(sample.module.entry, sample.arguments)
        previous = sample.module
        for name, module in stages:
            if module is previous:
                continue
            try:
                results = self.reference(module.entry, sample.arguments)
            except (NotImplementedError, _WrongAlone):
                return f"unknown: the output of {name} cannot be evaluated"
            if _first_mismatch(results, expected):
                return name
            previous = module
        return "run_backend"

    def _compile_one_op(
        self, opcode: str, shape: Shape, operand_shapes: tuple[Shape, ...], attributes: tuple[Any, ...]
    ) -> Executable:
        entry = ops.trace(
            lambda *inputs: Instruction(opcode, shape, inputs, dict(attributes)), operand_shapes
        )
        return self._device.compile(Module(name=opcode, entry=entry), self._options)


def run_on(
    device: Device, executable: Executable, arguments: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """The results, and what is left in the arguments that were not donated."""
    donated = executable.module.donated_parameters
    inputs = [device.put(Literal.of(np.array(argument))) for argument in arguments]
    outputs, done = device.run(executable, inputs, donated)
    done.wait()

    def read(array: DeviceArray) -> np.ndarray:
        return np.array(device.read(array).value)

    return list(map(read, outputs)), {i: read(x) for i, x in enumerate(inputs) if i not in donated}


def changed_argument(kept: Mapping[int, np.ndarray], arguments: Sequence[np.ndarray]) -> Failure | None:
    """The failure if a run changed an argument that was not donated. `kept` is from `run_on`."""
    for number, array in kept.items():
        if detail := mismatch(array, arguments[number]):
            return Failure("changed argument", f"argument {number}: {detail}")
    return None


def _first_mismatch(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str:
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if detail := mismatch(actual, wanted):
            return f"result {number}: {detail}"
    return ""
