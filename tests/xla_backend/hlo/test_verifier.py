import pytest

from transfer.element_type import F32, PRED, S32
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator.interpreter import RULES
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.hlo.op_checks import CHECKS
from xla_backend.hlo.verifier import verify, verify_instruction
from xla_backend.support.errors import InternalError
from xla_backend.tools.testing.random_programs import generate

MATRIX = Shape(F32, (2, 3))
NEVER = ops.trace(lambda x: ops.constant(False, PRED), [MATRIX])

BROKEN = {
    "operands' shapes differ": lambda x: Instruction("add", x.shape, [x, ops.transpose(x, [1, 0])]),
    "not defined on f32": lambda x: ops.elementwise("xor", x, x),
    "element counts differ": lambda x: ops.reshape(x, [5]),
    "outside the operand": lambda x: ops.slice_(x, [0, 2], [2, 4]),
    "does not broadcast": lambda x: ops.broadcast(x, [3, 2], [0, 1]),
    "paired dimensions": lambda x: ops.dot_general(x, x, ([0], [1])),
    "window is larger": lambda x: ops.dynamic_slice(x, [0, 0], [3, 3]),
    "its computation is": lambda x: ops.unpack(
        ops.reduce([x], [ops.constant(0, F32)], [0], ops.combiner("add", S32))
    ),
    "does not belong": lambda x: ops.unpack(ops.while_(NEVER, ops.trace(lambda _: x, [MATRIX]), [x])),
    "tuple enters or leaves": lambda x: ops.top_k(x, 1),
    "no finished computation": lambda x: Instruction("frobnicate", x.shape, [x]),
    "bad operands or attributes": lambda x: Instruction("transpose", x.shape, [x]),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_module_is_named(message):
    with pytest.raises(InternalError, match=rf"invalid \w+\(.*{message}"):
        verify(Module(name="broken", entry=ops.trace(BROKEN[message], [MATRIX])))


def test_an_alias_needs_equal_sizes():
    entry = ops.trace(lambda x: ops.slice_(x, [0, 0], [1, 3]), [MATRIX])
    with pytest.raises(InternalError, match="result 0 cannot alias parameter 0"):
        verify(Module(name="broken", entry=entry, aliases={0: 0}))


def test_every_op_of_random_programs_is_refused_with_another_rank():
    def raised(shape):
        if shape.is_tuple:
            return Shape.tuple_of(map(raised, shape.tuple_shapes))
        return Shape(shape.element_type, (*shape.dimensions, 2))

    free_shapes = {"parameter", "iota", "broadcast_in_dim", "reshape", "reinterpret"}
    for seed in range(150):
        module = generate(seed).module
        verify(module)
        for x in module.entry.walk():
            if x.opcode not in free_shapes:
                with pytest.raises(InternalError, match=x.opcode):
                    verify_instruction(
                        Instruction(x.opcode, raised(x.shape), x.operands, x.attributes, x.computations)
                    )


def test_whatever_verifies_can_be_evaluated():
    assert set(CHECKS) - set(RULES) - opcodes.CONTROL_FLOW <= {
        "parameter",
        "convolution_call",
        "fusion",
        *opcodes.OPAQUE_CALLS,
    }


def test_a_parameter_is_listed_once():
    x = ops.parameter(MATRIX)
    with pytest.raises(InternalError, match="twice"):
        verify(Module(name="broken", entry=Computation([x, x], [x])))
