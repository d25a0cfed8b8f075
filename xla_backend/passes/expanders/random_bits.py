"""`rng_bit_generator`, with the bits that XLA gives on a CPU.

The generators are Threefry-2x32-20 and Philox-4x32-10, from Salmon et al., "Parallel random numbers: as
easy as 1, 2, 3". The state is a 64-bit key and then a counter.
"""

from __future__ import annotations

import math

from codegen.tensor.integers import ceil_divide
from transfer.element_type import ELEMENT_TYPES, U32, U64
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, concatenate, iota, stack
from xla_backend.hlo.ir import Instruction
from xla_backend.support.errors import UnsupportedError

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def expand(instruction: Instruction) -> Instruction:
    state_shape, shape = instruction.shape.tuple_shapes
    element_type = shape.element_type
    unsigned = ELEMENT_TYPES.get(f"u{element_type.bits}")
    if unsigned is None or element_type.is_complex:
        raise UnsupportedError(f"{instruction!r}: the result must have an integer or floating-point type")
    if state_shape.byte_size not in (16, 24):
        raise UnsupportedError(f"{instruction!r}: the state must hold two or three 64-bit words")
    state = Array(ops.reinterpret(instruction.operands[0], Shape(U64, (state_shape.byte_size // 8,))))
    generate = _threefry_bits if instruction.attributes.rng_algorithm == "THREE_FRY" else _philox_bits
    state, bits = generate(state, shape.dimensions, unsigned is U64)
    result = ops.bitcast_convert(bits.astype(unsigned).instruction, element_type)
    return ops.make_tuple([ops.reinterpret(state.instruction, state_shape), result])


def _halves(value: Array) -> list[Array]:
    return [value.astype(U32), (value >> 32).astype(U32)]


def _joined(low: Array, high: Array) -> Array:
    return low.astype(U64) | (high.astype(U64) << 32)


def _threefry(key: Array, counter: Array) -> tuple[Array, Array]:
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
    x, y = _halves(counter)
    x, y = x + keys[0], y + keys[1]
    for group in range(1, 6):
        for distance in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << distance) | (y >> (32 - distance))) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return x, y


def _threefry_bits(state: Array, shape: tuple[int, ...], is_wide: bool) -> tuple[Array, Array]:
    """The next state and the bits. Narrow words pair up along the first even dimension, else the longest."""
    sizes = shape or (1,)
    axis = next((axis for axis, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    outer, pairs, inner = math.prod(sizes[:axis]), (sizes[axis] + 1) // 2, math.prod(sizes[axis + 1 :])
    count = math.prod(sizes) if is_wide else outer * pairs * inner
    words = _threefry(state[0], state[1] + iota([count], 0, U64))
    if is_wide:
        bits = _joined(*words)
    else:
        bits = stack([word.reshape(outer, pairs, inner) for word in words], 2)
        bits = bits.reshape(outer, 2 * pairs, inner)[:, : sizes[axis]]
    return concatenate([state[:1], state[1:2] + count, state[2:]], 0), bits.reshape(*shape)


def _philox(key: Array, words: list[Array]) -> list[Array]:
    keys = _halves(key)
    for _ in range(10):
        low_0, high_0 = _halves(words[0].astype(U64) * _PHILOX_MULTIPLIERS[0])
        low_1, high_1 = _halves(words[2].astype(U64) * _PHILOX_MULTIPLIERS[1])
        words = [high_1 ^ words[1] ^ keys[0], low_1, high_0 ^ words[3] ^ keys[1], low_0]
        keys = [word + step for word, step in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
    return words


def _philox_bits(state: Array, shape: tuple[int, ...], is_wide: bool) -> tuple[Array, Array]:
    """The next state and the bits. In a state of two words, the key is also the counter's upper 64 bits."""
    (size,) = state.shape

    def counter_plus(offset: Array | int) -> list[Array]:
        low = state[1] + offset
        return [low, state[2 % size] + (low < state[1]).astype(U64)]

    count = math.prod(shape)
    per_block = 2 if is_wide else 4
    blocks = ceil_divide(count, per_block)
    low, high = counter_plus(iota([blocks], 0, U64))
    words = _philox(state[0], _halves(low) + _halves(high))
    if is_wide:
        words = [_joined(*words[:2]), _joined(*words[2:])]
    bits = stack(words, 1).reshape(blocks * per_block)[:count]
    return stack([state[0], *counter_plus(blocks)][:size], 0), bits.reshape(*shape)
