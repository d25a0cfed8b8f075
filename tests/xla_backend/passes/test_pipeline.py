import dataclasses

import pytest

from transfer.element_type import F32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.passes.base import HloPass, RewritePass
from xla_backend.passes.pipeline import Pipeline
from xla_backend.support.errors import InternalError

MODULE = Module(name="negation", entry=ops.trace(lambda x: ops.elementwise("negate", x), [Shape(F32)]))


@dataclasses.dataclass(frozen=True)
class OpcodeSwap(RewritePass):
    old: str
    new: str

    def rewrite(self, instruction):
        if instruction.opcode == self.old:
            return Instruction(self.new, instruction.shape, instruction.operands)


class ResultLoss(HloPass):
    def run(self, module):
        return dataclasses.replace(module, entry=ops.trace(lambda x: [], [Shape(F32)]))


def test_passes_run_in_order_and_each_is_reported():
    seen = []
    passes = [OpcodeSwap("negate", "abs"), OpcodeSwap("abs", "ceil"), OpcodeSwap("abs", "floor")]
    pipeline = Pipeline(passes, after_pass=lambda name, x: seen.append((name, x.entry.results[0].opcode)))
    pipeline.run(MODULE)
    assert seen == [("opcode-swap", "abs"), ("opcode-swap", "ceil"), ("opcode-swap", "ceil")]


def test_an_unchanged_module_is_returned_itself():
    assert Pipeline([OpcodeSwap("abs", "ceil")], verify=True).run(MODULE) is MODULE


@pytest.mark.parametrize(
    "faulty, message",
    [(OpcodeSwap("negate", "not"), "opcode-swap: invalid not"), (ResultLoss(), "result-loss: the signature")],
)
def test_the_pass_that_breaks_a_module_is_named(faulty, message):
    with pytest.raises(InternalError, match=f"after the pass {message}"):
        Pipeline([faulty], verify=True).run(MODULE)
