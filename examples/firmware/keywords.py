"""Runs an int8 keyword-spotting network on a Cortex-M4 and a Cortex-M55, and counts its instructions.

    python examples/firmware/keywords.py [OUTPUT_FOLDER]

It has the layers of MLPerf Tiny's DS-CNN, and TensorFlow Lite's integer arithmetic: zero points, 32-bit
biases, and for each channel a fixed-point multiplier and a shift. The weights are random, since no count
depends on them. The same code runs on NumPy, with a convolution of its own, to give the expected bits.
"""

from typing import NamedTuple

import board
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xla_backend as xb

SPECTROGRAM = (49, 10, 1)
CHANNELS = 64
WORDS = 12
POOLED_ROWS = 24
"""The reference's window is half the spectrogram, which leaves out the last of 25 rows."""
INPUT_ZERO = 83
RELU_ZERO = -128
LOGIT_ZERO = 14
LOGIT_SCALE = 1 / 16
LOOP_INSTRUCTIONS = 1_000_000
"""Of the loop in keywords_main.c."""


class Layer(NamedTuple):
    weights: np.ndarray
    bias: np.ndarray
    multiplier: np.ndarray
    shift: np.ndarray
    """A channel's scale is its multiplier over 2 ** (31 + shift)."""


def random_layer(generator, *shape):
    channels = shape[-1]
    weights = generator.integers(-127, 128, shape)
    scales = generator.uniform(0.8, 1.6, channels) / (60 * np.prod(shape[:-1]) ** 0.5)
    fractions, exponents = np.frexp(scales)
    bias = generator.normal(0, 10, channels) / scales
    return Layer(np.int8(weights), np.int32(bias), np.int32(fractions * 2**31), np.int32(-exponents))


def random_layers(generator):
    shapes = [(10, 4, 1, CHANNELS), *[(3, 3, 1, CHANNELS), (1, 1, CHANNELS, CHANNELS)] * 4, (CHANNELS, WORDS)]
    return [random_layer(generator, *shape) for shape in shapes]


def requantize(xp, sums, layer, zero):
    """Scale the sums, rounding twice as TensorFlow Lite does. With the lowest zero, clipping is a ReLU."""
    product = (sums + layer.bias).astype(np.int64) * layer.multiplier
    high = ((product + (1 << 30)) >> 31).astype(np.int32)
    mask = (1 << xp.asarray(layer.shift)) - 1
    rounds_up = (high & mask) > (mask >> 1) + (high < 0)
    return xp.clip((high >> layer.shift) + rounds_up + zero, -128, 127).astype(np.int8)


def softmax(xp, logits):
    """Probabilities in steps of 1/256 from -128, by a table of exponentials."""
    table = xp.asarray(np.int32(2**15 * np.exp(-LOGIT_SCALE * np.arange(256))))
    powers = table[logits.max() - logits.astype(np.int32)]
    total = powers.sum(dtype=np.int32)
    return xp.minimum((256 * powers + total // 2) // total - 128, 127).astype(np.int8)


def classify(xp, convolve, layers, spectrogram):
    first, *separable, dense = layers
    x = requantize(
        xp, convolve(spectrogram.astype(np.int32) - INPUT_ZERO, first.weights, 2), first, RELU_ZERO
    )
    for layer in separable:
        x = requantize(xp, convolve(x.astype(np.int32) - RELU_ZERO, layer.weights, 1), layer, RELU_ZERO)
    totals = x[:POOLED_ROWS].sum((0, 1), dtype=np.int32)
    count = POOLED_ROWS * x.shape[1]
    means = (xp.sign(totals) * ((abs(totals) + count // 2) // count)).astype(np.int8)
    sums = (means.astype(np.int32) - RELU_ZERO) @ xp.asarray(dense.weights).astype(np.int32)
    return softmax(xp, requantize(xp, sums, dense, LOGIT_ZERO))


def convolve_in_jax(x, weights, stride):
    # Converting with JAX, not NumPy, leaves the weights as int8 in the program.
    return lax.conv_general_dilated(
        x[None],
        jnp.asarray(weights).astype(np.int32),
        (stride, stride),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // weights.shape[2],
    )[0]


def convolve_in_numpy(x, weights, stride):
    padding = lax.padtype_to_pads(x.shape[:2], weights.shape[:2], (stride, stride), "SAME")
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [*padding, (0, 0)]), weights.shape[:2], (0, 1)
    )
    is_depthwise = x.shape[-1] > weights.shape[2]
    return np.einsum(
        "yxohw,hwio->yxo" if is_depthwise else "yxihw,hwio->yxo", windows[::stride, ::stride], weights
    )


def main(folder):
    generator = np.random.default_rng(0)
    layers = random_layers(generator)
    loudness = np.arange(1, 9).reshape(-1, 1, 1, 1) * 10
    spectrograms = np.int8(np.clip(generator.normal(INPUT_ZERO, loudness, (8, *SPECTROGRAM)), -128, 127))
    expected = np.array([classify(np, convolve_in_numpy, layers, x) for x in spectrograms])

    for chip in (board.CORTEX_M4, board.CORTEX_M55):
        options = xb.AotCompilationOptions(triple=chip.triple, name="keywords", ram_limit=24_000)
        with jax.enable_x64():
            firmware = xb.compile_ahead_of_time(
                lambda x: classify(jnp, convolve_in_jax, layers, x), spectrograms[0], options=options
            )
        firmware.write(folder / chip.cpu)
        data = spectrograms.tobytes()
        output, touched = board.run_on_board(chip, folder / chip.cpu, "keywords", data, firmware.stack_bytes)
        loop_ticks = int.from_bytes(output[:4], "little")
        runs = np.frombuffer(output[4:], [("ticks", "<u4"), ("probabilities", np.int8, WORDS)])
        tick = 1e9 / chip.clock_hertz
        print(f"{firmware}\npainted stack, with main's frame: {touched} bytes")
        print(f"a loop of {LOOP_INSTRUCTIONS} instructions counts as {loop_ticks * tick:.0f}")
        print(f"{chip.cpu}, instructions for each spectrogram: {runs['ticks'].max() * tick:.0f}")
        print(f"probabilities that differ from NumPy: {np.sum(runs['probabilities'] != expected)}\n")


if __name__ == "__main__":
    main(board.output_folder(__doc__, "build/keywords"))
