"""The steps of which `fuzz_sharding` makes programs.

A step takes an array of small whole numbers in f32 and gives another, so the order of a sum does not matter.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

STEPS = {}
_WIDEST_MATRIX = 12
_ORDERED_TYPES = (np.float32, np.float32, jnp.bfloat16, jnp.float8_e4m3fn, np.int8, np.uint16, jnp.int4, bool)


@dataclass(frozen=True)
class Draw:
    """A step's source of choices, with one axis of its array chosen already."""

    source: random.Random
    axis: int
    size: int
    rank: int
    place: Callable
    """It may give an array another sharding."""

    def pick(self, *choices):
        return self.source.choice(choices)

    def weights(self, *shape):
        numbers = np.random.default_rng(self.source.randrange(99)).integers(-2, 3, shape)
        return self.place(numbers.astype(np.float32))

    def along(self, value, otherwise):
        """A list with `value` for the axis, and `otherwise` for the others."""
        return [value if axis == self.axis else otherwise for axis in range(self.rank)]

    def indices(self, array, count):
        """Places on the axis that depend on the data."""
        return self.place((jnp.resize(array, count).astype(int) + jnp.arange(count)) % self.size)

    def wild_indices(self, array, count):
        """Some are out of bounds."""
        return (self.indices(array, count) * 2 - 3).astype(self.pick(np.int32, np.int32, np.int8, np.uint32))

    def at(self, array, index):
        return array.at[(slice(None),) * self.axis + (index,)]

    def padding(self):
        """Some keep the size, and only move the elements."""
        return self.pick((0, 0), (1, 1), (0, 2), (1, -1), (-1, 1))


def step(function):
    STEPS[function.__name__] = function
    return function


def in_any_type(function, array, draw, is_ordered=False):
    """For a function that only moves or picks elements."""
    type = draw.pick(*_ORDERED_TYPES, *() if is_ordered else [np.complex64])
    return jnp.real(function((array % 8).astype(type))).astype(np.float32)


def movement(function):
    """A step that takes an array of any type."""
    STEPS[function.__name__] = lambda array, draw: in_any_type(
        lambda typed: draw.place(function(draw.place(typed), draw)), array, draw
    )
    return function


def _rounded(array):
    """The factor keeps simple fractions away from a tie."""
    return jnp.round(array * 3.137)


def _rows(array):
    return array.reshape(-1, array.shape[-1])


def _stack(array):
    """Matrices of numbers below three."""
    return array.reshape(len(jnp.atleast_2d(array)), -1, array.shape[-1]) % 3


# Movement


@movement
def reshard(array, draw):
    return draw.place(draw.place(array))


@movement
def reshape(array, draw):
    rest, sizes = array.size, []
    for _ in range(draw.pick(1, 2)):
        sizes.append(draw.pick(*[size for size in range(1, rest + 1) if rest % size == 0]))
        rest //= sizes[-1]
    return array.reshape(*sizes, rest)


@movement
def transpose(array, draw):
    return array.transpose(draw.source.sample(range(array.ndim), array.ndim))


@step
def broadcast(array, draw):
    return jnp.broadcast_to(array, (2, *array.shape)) if array.ndim < 3 else array.sum(0)


@movement
def cut(array, draw):
    start = draw.pick(0, 0, draw.size // 2)
    stop = draw.pick(draw.size, start + (draw.size + 1) // 2)
    return lax.slice_in_dim(array, start, stop, draw.pick(1, 2, 3), draw.axis)


@movement
def pad(array, draw):
    """An interior padding that is cut off again keeps the size."""
    widths = draw.pick((*draw.padding(), draw.pick(0, 0, 1)), (1 - draw.size, 0, 1))
    return lax.pad(array, np.array(3).astype(array.dtype), draw.along(widths, (0, 0, 0)))


@movement
def concatenate(array, draw):
    parts = [array, jnp.flip(array), cut(array, draw), lax.slice_in_dim(array, 0, 0, axis=draw.axis)]
    return lax.concatenate([draw.place(x) for x in draw.source.sample(parts, draw.pick(2, 3))], draw.axis)


@movement
def flip_or_roll(array, draw):
    return jnp.flip(array, draw.axis) if draw.pick(True, False) else jnp.roll(array, 1, draw.axis)


@step
def dynamic_slice(array, draw):
    size = draw.pick(draw.size, max(draw.size // 2, 1), 1)
    start = draw.pick(draw.wild_indices(array, 1)[0], 1)
    return lax.dynamic_slice_in_dim(array, start, size, draw.axis)


@step
def dynamic_update(array, draw):
    start = draw.pick(draw.wild_indices(array, 1)[0], 1)
    return lax.dynamic_update_slice_in_dim(array, draw.place(cut(array, draw) + 1), start, draw.axis)


@step
def take(array, draw):
    indices = draw.wild_indices(array, draw.pick(4, 5, 6, draw.size))
    return draw.at(array, indices).get(**draw.pick({"mode": "clip"}, {"mode": "fill", "fill_value": 7}))


@step
def take_along(array, draw):
    places = array.astype(int) % draw.size

    def pick(values):
        return jnp.take_along_axis(values, places, draw.axis)

    return draw.pick(pick, jax.grad(lambda values: (pick(values) * array).sum()))(array) % 16


@step
def take_windows(array, draw):
    size = draw.pick(draw.size, max(draw.size // 2, 1))
    windows = jax.vmap(lambda start: lax.dynamic_slice_in_dim(array, start, size, draw.axis))
    return windows(draw.indices(array, 4)).sum(0) % 16


@step
def scatter(array, draw):
    places, mode = draw.at(array, draw.wild_indices(array, draw.size)), draw.pick("clip", "drop")
    if draw.pick(True, False, False):
        return places.multiply(draw.place(jnp.sign(array + 1)), mode=mode)
    combine = draw.pick(places.add, places.subtract, places.max, places.min)
    return combine(draw.place(array + 1), mode=mode) % 16


def _index_plan(array, draw):
    """Any dimensions are indexed, and each has a window of any size, which may vanish if that is 1."""
    axes = range(array.ndim)
    indexed = tuple(draw.source.sample(axes, draw.source.randint(1, array.ndim)))
    sizes = [draw.pick(1, size, (size + 1) // 2) for size in array.shape]
    dropped = tuple(axis for axis in axes if sizes[axis] == 1 and draw.pick(True, True, False))
    indices = draw.wild_indices(array, 4 * len(indexed)).reshape(4, -1) // draw.pick(1, 4)
    windows = tuple(range(1, 1 + array.ndim - len(dropped)))
    return draw.place(indices), (windows, dropped, indexed), sizes


@step
def general_gather_and_scatter(array, draw):
    indices, numbers, sizes = _index_plan(array, draw)
    pieces = lax.gather(array, indices, lax.GatherDimensionNumbers(*numbers), sizes, mode="clip")
    scatter = draw.pick(lax.scatter_add, lax.scatter_max)
    numbers, mode = lax.ScatterDimensionNumbers(*numbers), draw.pick("clip", "drop")
    return scatter(draw.place(array), indices, draw.place(pieces + 1), numbers, mode=mode) % 16


@step
def partial_windows(array, draw):
    """Along the other axes a gather or scatter covers only a part."""
    index = tuple(
        draw.indices(array, 4) if axis == draw.axis else slice(draw.pick(size, max(size // 2, 1)))
        for axis, size in enumerate(array.shape)
    )
    return draw.pick(array[index], array.at[index].add(array[index]) % 16)


@step
def set_one(array, draw):
    return draw.at(array, draw.indices(array, 1)[0]).set(2)


# Elements


@step
def constant(array, draw):
    return array + draw.weights(*array.shape)


@step
def iota(array, draw):
    return array + lax.broadcasted_iota(draw.pick(np.float32, np.int8, jnp.bfloat16), array.shape, draw.axis)


@step
def bitcast(array, draw):
    halves = lax.bitcast_convert_type(jnp.abs(array), jnp.uint16)
    return (halves.sum(-1) % 17).astype(array.dtype)


@step
def erf(array, draw):
    return _rounded(lax.erf(lax.optimization_barrier(array) / 5))


@step
def random_numbers(array, draw):
    return array + jax.random.randint(jax.random.key(3, impl="threefry2x32"), array.shape, 0, 5)


# Reductions and windows


@step
def reduce(array, draw):
    reduction = draw.pick(jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.any, jnp.all, jnp.prod)
    terms = array % 2 if reduction is jnp.prod else array % 32 - 20
    terms = terms.astype(draw.pick(np.float32, np.int32, np.int8))
    return (array + reduction(terms, draw.pick(draw.axis, None), keepdims=True)) % 16


@step
def reduce_from_a_start(array, draw):
    """A maximum of any type, which starts from any value, or a reduction that Shardy does not know."""
    axes = tuple(draw.source.sample(range(array.ndim), draw.source.randint(1, array.ndim)))
    combine = draw.pick(lax.max, lax.min, lambda x, y: lax.min(y, x))

    def extreme(terms):
        return lax.reduce(draw.place(terms), np.array(4).astype(terms.dtype), combine, axes)

    def whole_numbers(start, combine):
        return lax.reduce(draw.place(array.astype(int)), start, combine, axes)

    reduced = draw.pick(
        lambda: in_any_type(extreme, array, draw, is_ordered=True),
        lambda: whole_numbers(5, lax.add),
        lambda: whole_numbers(draw.pick(0, 3), draw.pick(lax.bitwise_xor, lax.bitwise_or)),
        lambda: lax.reduce_sum((array % 8).astype(draw.pick(jnp.bfloat16, np.float16, np.complex64)), axes),
    )()
    return (array + jnp.expand_dims(jnp.real(draw.place(reduced)).astype(np.float32), axes)) % 16


@step
def cumulative(array, draw):
    return draw.pick(lax.cumsum, lax.cummax)(array, draw.axis, reverse=draw.pick(True, False)) % 9


@step
def sort(array, draw):
    return draw.pick(jnp.sort, jnp.argsort)(array, axis=draw.axis).astype(array.dtype)


@step
def sort_by_keys(array, draw):
    return lax.sort((draw.place(array % 3), draw.place(array)), draw.axis, num_keys=1)[1]


@step
def top_k(array, draw):
    count = draw.pick(1, array.shape[-1], max(array.shape[-1] // 2, 1))
    return draw.pick(*lax.top_k(array + 0.5, count)).astype(array.dtype) // 1


@step
def approximate_top_k(array, draw):
    return lax.approx_max_k(array, draw.pick(1, draw.size), reduction_dimension=draw.axis)[0]


@step
def window(array, draw):
    sizes, strides = draw.along(draw.pick(1, 2, 3), 1), draw.along(draw.pick(1, 1, 2), 1)
    padding, dilation = draw.along(draw.padding(), (0, 0)), draw.along(draw.pick(1, 1, 2), 1)
    return lax.reduce_window(array, 0.0, lax.add, sizes, strides, padding, dilation) % 16


@step
def pool_gradient(array, draw):
    sizes, strides = draw.along(draw.pick(1, 2, 3), 1), draw.along(draw.pick(1, 2), 1)
    padding = draw.along(draw.pick((1, 1), (0, 2), (2, 0)), (0, 0))
    pool = jax.grad(lambda values: lax.reduce_window(values, -np.inf, lax.max, sizes, strides, padding).sum())
    return array + pool(array)


# Products and libraries


@step
def dot(array, draw):
    type = draw.pick(np.float32, np.int32, jnp.bfloat16, np.complex64)
    left, right = (array % 16).astype(type), draw.weights(draw.size, draw.pick(3, 4, 6, 8)).astype(type)
    return jnp.real(draw.place(jnp.tensordot(left, right, ([draw.axis], [0])))).astype(np.float32) % 11


@step
def batched_dot(array, draw):
    stack = _stack(array).astype(draw.pick(np.float32, np.int8, bool))
    formula = draw.pick("abc,abd->acd", "abc,dbc->ad", "abc,abc->b")
    return jnp.atleast_2d(jnp.einsum(formula, draw.place(stack), draw.place(stack))).astype(array.dtype) % 7


@step
def convolution(array, draw):
    image = _stack(array)
    groups = draw.pick(1, image.shape[1], math.gcd(2, image.shape[1]))
    kernel = draw.weights(groups * 2, image.shape[1] // groups, draw.pick(1, 2, min(image.shape[2], 8)))
    window = [draw.pick(1, 2)], [draw.padding()], [draw.pick(1, 1, 2)]

    def convolve(weights):
        return draw.place(lax.conv_general_dilated(image, weights, *window, feature_group_count=groups))

    return draw.pick(convolve, jax.grad(lambda weights: (convolve(weights) ** 2).sum()))(kernel) % 7


@step
def linear_algebra(array, draw):
    size = array.shape[-1]
    if size > _WIDEST_MATRIX:
        return array
    stack = _stack(draw.pick(array, _rows(array)[None]))
    matrices = jnp.squeeze(stack.mT @ stack + 4 * jnp.eye(size), 0 if len(stack) == 1 else ())
    lower = jnp.tril(matrices % 2, -1) + jnp.eye(size)
    solvers = [
        lambda: _rounded(jnp.linalg.cholesky(matrices)),
        lambda: _rounded(jnp.linalg.eigvalsh(matrices) / 10),
        lambda: _rounded(jnp.linalg.solve(matrices, lower) * 10),
        lambda: (
            lax.linalg.triangular_solve(lower, matrices, left_side=draw.pick(True, False), lower=True) % 5
        ),
    ]
    return draw.pick(*solvers)()


@step
def fft(array, draw):
    spectrum = (
        jnp.fft.rfft(array % 4, axis=draw.axis) if draw.pick(True, False) else jnp.fft.fft2(_rows(array) % 3)
    )
    return _rounded(spectrum.real / 10)


# Control flow


@step
def loop(array, draw):
    def trip(number, pair):
        total = draw.place(pair[0] + pair[1].sum(draw.axis, keepdims=True) + number)
        return draw.place(pair[1]), total % 5

    return sum(lax.fori_loop(0, 2, trip, (array, draw.place(array + 1))))


@step
def branch(array, draw):
    branches = [lambda: draw.place(jnp.flip(array, draw.axis)), lambda: draw.place(array + array.max())]
    return lax.switch(array.sum().astype(int) % 3, [*branches, lambda: array])


@step
def scan(array, draw):
    return lax.scan(lambda carry, row: ((carry + row) % 7, carry), array[0], array)[1]
