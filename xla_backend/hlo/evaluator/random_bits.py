"""`rng_bit_generator`, with the counters and the order of outputs that XLA uses.

The generators are those of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

from __future__ import annotations

import math

import numpy as np

from transfer.element_type import ELEMENT_TYPES
from xla_backend.hlo.evaluator.interpreter import Array, Arrays, rule
from xla_backend.hlo.evaluator.numbers import convert
from xla_backend.hlo.ir import Instruction

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _halves(words: Array) -> list[Array]:
    return [words.astype(np.uint32), (words >> 32).astype(np.uint32)]


def _threefry_2x32(key: Array, counters: Array) -> Array:
    """Two words for each counter."""
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
    x, y = (half + word for half, word in zip(_halves(counters), keys, strict=False))
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> (32 - rotation)) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return np.stack([x, y], -1)


def _threefry(state: Array, dimensions: tuple[int, ...], is_wide: bool) -> tuple[Array, Array]:
    def draw(count: int) -> tuple[Array, Array]:
        counters = state[1] + np.arange(count + 1, dtype=np.uint64)
        return np.concatenate([state[:1], counters[-1:], state[2:]]), _threefry_2x32(state[:1], counters[:-1])

    if is_wide:
        next_state, words = draw(math.prod(dimensions))
        return next_state, words.view(np.uint64)
    # A counter's two words are neighbours along the first even dimension, or else along the largest.
    sizes = list(dimensions or (1,))
    axis = next((axis for axis, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    before, size, after = math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
    half = (size + 1) // 2
    next_state, words = draw(before * half * after)
    paired = words.reshape(before, half, after, 2).swapaxes(2, 3).reshape(before, 2 * half, after)
    return next_state, paired[:, :size]


def _philox_4x32(key: Array, low: Array, high: Array) -> Array:
    """Four words for each 128-bit counter."""
    keys = _halves(key)
    x = _halves(low) + _halves(high)
    for _ in range(10):
        first = _halves(x[0].astype(np.uint64) * _PHILOX_MULTIPLIERS[0])
        second = _halves(x[2].astype(np.uint64) * _PHILOX_MULTIPLIERS[1])
        x = [second[1] ^ x[1] ^ keys[0], second[0], first[1] ^ x[3] ^ keys[1], first[0]]
        keys = [word + step for word, step in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
    return np.stack(x, -1)


def _philox(state: Array, dimensions: tuple[int, ...], is_wide: bool) -> tuple[Array, Array]:
    count = math.prod(dimensions)
    low = state[1] + np.arange(-(-count // (2 if is_wide else 4)) + 1, dtype=np.uint64)
    upper_half = state[2 if state.size > 2 else 0]  # A short state reuses the key.
    high = upper_half + (low < state[1]).astype(np.uint64)
    words = _philox_4x32(state[:1], low[:-1], high[:-1]).ravel()
    next_state = np.array([state[0], low[-1], high[-1]])[: state.size]
    return next_state, (words.view(np.uint64) if is_wide else words)[:count]


@rule("rng_bit_generator")
def rng_bit_generator(instruction: Instruction, initial_state: Array) -> Arrays:
    shape = instruction.shape.tuple_shapes[1]
    generate = _threefry if instruction.attributes.rng_algorithm == "THREE_FRY" else _philox
    width = shape.element_type.bits
    state, words = generate(initial_state.ravel().view(np.uint64), shape.dimensions, width == 64)
    output = convert(words, ELEMENT_TYPES[f"u{width}"]).view(shape.element_type.dtype)
    return [state.view(initial_state.dtype), output.reshape(shape.dimensions)]
