"""Trains a digit classifier in JAX, and runs it in a C program and in firmware for a Cortex-M4.

    JAX_PLATFORMS=xb_cpu python examples/firmware/digits.py [OUTPUT_FOLDER]

The digits are drawn here, as seven-segment strokes that are bent, moved and blurred at random.
"""

import board
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xla_backend as xb

SIDE = 20
CORNERS = np.array([(x, y) for y in (4, 9.5, 15) for x in (6.5, 12.5)])
SEGMENTS = np.array([(0, 1), (1, 3), (3, 5), (4, 5), (2, 4), (0, 2), (2, 3)])
LIT = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]


def draw(generator, count):
    labels = generator.integers(10, size=count)
    corners = CORNERS + generator.normal(0, 0.6, (count, 6, 2)) + generator.uniform(-2, 2, (count, 1, 2))
    start, end = ((corners[..., 0] + 1j * corners[..., 1])[:, SEGMENTS[:, n], None] for n in (0, 1))
    pixels = (np.arange(SIDE) + 1j * np.arange(SIDE)[:, None]).ravel()
    along = np.clip(((pixels - start) / (end - start)).real, 0, 1)
    ink = np.exp(-np.square(np.abs(pixels - start - along * (end - start))))
    is_lit = np.array([[segment in lit for segment in "abcdefg"] for lit in LIT])[labels]
    images = (ink * is_lit[..., None]).max(1) + generator.normal(0, 0.1, (count, SIDE * SIDE))
    return (np.clip(images, 0, 1) * 255).astype(np.uint8).reshape(count, SIDE, SIDE), labels


def logits(layers, images):
    x = images[..., None].astype(jnp.float32) / 255
    for weights, bias in layers[:-1]:
        x = lax.conv_general_dilated(x, weights, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x = jax.nn.relu(x + bias)
    weights, bias = layers[-1]
    return x.reshape(len(x), -1) @ weights + bias


@jax.jit
def train_step(layers, velocity, images, labels):
    def loss(layers):
        return -(jax.nn.log_softmax(logits(layers, images)) * jax.nn.one_hot(labels, 10)).sum(1).mean()

    velocity = jax.tree.map(lambda old, gradient: 0.9 * old + gradient, velocity, jax.grad(loss)(layers))
    return jax.tree.map(lambda x, step: x - 0.03 * step, layers, velocity), velocity


def train(generator):
    layers = [
        (np.float32(generator.normal(0, np.prod(shape[:-1]) ** -0.5, shape)), np.zeros(shape[-1], np.float32))
        for shape in [(5, 5, 1, 8), (3, 3, 8, 16), (400, 10)]
    ]
    velocity = jax.tree.map(np.zeros_like, layers)
    images, labels = draw(generator, 3000)
    for batch in generator.integers(len(images), size=(500, 32)):
        layers, velocity = train_step(layers, velocity, images[batch], labels[batch])
    return jax.tree.map(np.asarray, layers)


def quantize(weights):
    scales = np.abs(weights).reshape(-1, weights.shape[-1]).max(0) / 127
    return np.round(weights / scales).astype(np.int8), scales


def main(folder):
    generator = np.random.default_rng(0)
    quantized = [(*quantize(weights), bias) for weights, bias in train(generator)]

    def classify(image):
        # Converting with JAX, not NumPy, leaves the weights as int8 in the program.
        layers = [
            (jnp.asarray(codes).astype(jnp.float32) * scales, bias) for codes, scales, bias in quantized
        ]
        return jax.nn.softmax(logits(layers, image[None])[0])

    images, labels = draw(generator, 200)
    expected = np.asarray(jax.jit(jax.vmap(classify))(images))

    def report(where, output):
        probabilities = np.frombuffer(output, "<f4").reshape(expected.shape)
        accuracy = 100 * np.mean(probabilities.argmax(1) == labels)
        difference = np.abs(probabilities - expected).max()
        print(f"{where}: accuracy {accuracy:.1f}%, difference from JAX {difference:.1e}\n")

    host = xb.compile_ahead_of_time(classify, images[0], options=xb.AotCompilationOptions(name="digits"))
    host.write(folder / "host")
    report("host", board.run_on_host(folder / "host", "digits", images.tobytes()))

    options = xb.AotCompilationOptions(
        triple=board.CORTEX_M4.triple, name="digits", optimize_size=True, ram_limit=board.RAM_BYTES
    )
    firmware = xb.compile_ahead_of_time(classify, images[0], options=options)
    firmware.write(folder / "m4")
    output, touched = board.run_on_board(
        board.CORTEX_M4, folder / "m4", "digits", images.tobytes(), firmware.stack_bytes
    )
    print(f"{firmware}\npainted stack, with main's frame: {touched} bytes")
    report("Cortex-M4", output)


if __name__ == "__main__":
    main(board.output_folder(__doc__, "build/digits"))
