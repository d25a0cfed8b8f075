from transfer import Shape
from transfer.element_type import F32, S32, U8
from xla_backend.backends.kernel_cache import KernelCache
from xla_backend.buffers.plan import Compute, Copy, Slot
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Instruction


def copy_of(shape):
    return Copy(Slot("temporary", shape), Slot("temporary", shape))


def call_of(opcode, size):
    x = ops.parameter(Shape(F32, (size,)))
    body = Computation([x], [ops.elementwise(opcode, x)])
    fusion = Instruction("fusion", Shape.tuple_of([x.shape]), [ops.parameter(x.shape)], None, [body])
    return Compute(fusion, [], [])


def test_steps_share_a_kernel_only_if_they_do_the_same():
    cache = KernelCache(lambda _: object())
    steps = [call_of("negate", 4), call_of("abs", 4), call_of("negate", 5), copy_of(Shape(F32, (4,)))]
    assert len({cache[step] for step in steps}) == len(steps)
    assert cache[call_of("negate", 4)] is cache[steps[0]]


def test_copies_share_by_the_shape_as_which_they_are_copied():
    first, second = copy_of(Shape(F32, (2, 3))), copy_of(Shape(S32, (6,)))
    typed = KernelCache(lambda _: object())
    untyped = KernelCache(lambda _: object(), copied_as=lambda shape: Shape(U8, (shape.byte_size,)))
    assert typed[first] is not typed[second]
    assert untyped[first] is untyped[second]
