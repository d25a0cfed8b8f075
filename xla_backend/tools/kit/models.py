"""Small models, in which ops meet: fusion, layouts between ops, loops, temporaries and donation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transfer.element_type import BF16, F32, U32, ElementType
from xla_backend.frontend.programs import read_program
from xla_backend.tools.testing.sample import Sample


def _dense(layers: Any, x: Any) -> Any:
    for weights, bias in layers[:-1]:
        x = jnp.maximum(x @ weights + bias, 0)
    return x @ layers[-1][0] + layers[-1][1]


def _training_step(layers: Any, x: Any, y: Any) -> Any:
    """One step on a smooth loss: a rounding error can move a kink, and with it a whole gradient."""

    def loss(layers: Any) -> Any:
        (first, first_bias), (second, second_bias) = layers
        return jnp.mean(jnp.square(jnp.tanh(x @ first + first_bias) @ second + second_bias - y))

    value, gradients = jax.value_and_grad(loss)(layers)
    return value, jax.tree.map(lambda old, gradient: old - 8 * gradient, layers, gradients)


def _convolve(images: Any, kernel: Any, stride: int) -> Any:
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel, (stride, stride), "SAME", dimension_numbers=numbers)


def _convnet(images: Any, first: Any, bias: Any, second: Any) -> Any:
    features = jax.nn.relu(_convolve(images, first, 1) + bias)
    pooled = jax.lax.reduce_window(features, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return _convolve(pooled, second, 2).mean((1, 2))


def _convolution_gradients(images: Any, kernel: Any) -> Any:
    return jax.grad(lambda *x: jnp.tanh(_convolve(x[0], x[1], 2)).sum(), (0, 1))(images, kernel)


def _attention(x: Any, projections: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    normal = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    queries, keys, values = jnp.einsum("btd,pdhe->pbhte", normal / 2, projections)
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), queries @ keys.mT / 4, -jnp.inf)
    return x + (jax.nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape)


def _recurrence(inputs: Any, weights: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        state = jnp.tanh(state @ weights / 2 + x)
        return state, state

    return jax.lax.scan(step, jnp.zeros_like(inputs[0]), inputs)


def _embedding(table: Any, noise: Any) -> Any:
    tokens = jnp.argsort(noise) % len(table)
    return jax.value_and_grad(lambda table: -jax.nn.log_softmax(table[tokens])[:, 0].mean())(table)


def _random_numbers(noise: Any) -> Any:
    seed = jax.lax.bitcast_convert_type(noise, jnp.uint32)
    first, second = jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"))
    return jax.random.bits(first, (9, 131), jnp.uint32), jax.random.uniform(second, (131,), jnp.float32)


def _elementwise_chain(x: Any, y: Any, z: Any) -> Any:
    """Each op must round by itself, however they are fused."""
    return x * y + z, (x + y) - y, x * z - y * z


@dataclass(frozen=True, kw_only=True)
class Model:
    """A JAX function, and how to make its arguments."""

    function: Callable[..., Any]
    dimensions: Any
    """The arguments' dimensions, as tuples in nested lists."""
    types: tuple[ElementType, ...] = (F32,)
    """Its columns in the table. They are also the arguments' types, but random bits come from floats."""
    is_approximate: bool = True
    donated: tuple[int, ...] = ()

    def sample(self, element_type: ElementType, platform: str) -> Sample:
        random = np.random.default_rng(0)
        dtype = (element_type if element_type.is_float else F32).dtype
        arguments = jax.tree.map(
            lambda sizes: np.asarray(random.standard_normal(sizes) / 4).astype(dtype),
            self.dimensions,
            is_leaf=lambda x: isinstance(x, tuple),
        )
        jitted = jax.jit(self.function, keep_unused=True, donate_argnums=self.donated)
        module = read_program(jitted, arguments, platform).source.read()
        return Sample(module, jax.tree.leaves(arguments), is_approximate=self.is_approximate)


_LAYERS = [[(20, 33), (33,)], [(33, 10), (10,)]]
MODELS = {
    "elementwise_chain": Model(
        function=_elementwise_chain, dimensions=[(9, 131)] * 3, types=(F32, BF16), is_approximate=False
    ),
    "mlp": Model(function=_dense, dimensions=[_LAYERS, (19, 20)], types=(F32, BF16)),
    "training_step": Model(function=_training_step, dimensions=[_LAYERS, (19, 20), (19, 10)], donated=(0,)),
    "convnet": Model(function=_convnet, dimensions=[(2, 12, 12, 3), (3, 3, 3, 8), (8,), (3, 3, 8, 5)]),
    "convolution_gradients": Model(function=_convolution_gradients, dimensions=[(2, 9, 9, 3), (3, 3, 3, 4)]),
    "attention": Model(function=_attention, dimensions=[(2, 17, 32), (3, 32, 2, 16)]),
    "recurrence": Model(function=_recurrence, dimensions=[(11, 3, 16), (16, 16)]),
    "embedding": Model(function=_embedding, dimensions=[(23, 17), (70,)]),
    "random_numbers": Model(function=_random_numbers, dimensions=[(2,)], types=(U32,), is_approximate=False),
}
