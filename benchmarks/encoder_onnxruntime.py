"""Times an int8 encoder of MiniLM's size, built ahead of time, beside ONNX Runtime's int8.

python benchmarks/encoder_onnxruntime.py [--batch N] [--tokens N] [--threads N]

Both have random int8 weights, and quantise each layer's input to uint8 by its range. ONNX Runtime gets its
own fused operators and its own quantiser. They take turns. It needs the `benchmarks` extra and a linker.
"""

import argparse
import ctypes
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from race import race

import xla_backend as xb
from stream_executor.host.system import available_threads
from stream_executor.host.thread_pool import shared_thread_pool

WIDTH, HEADS, HIDDEN, DEPTH, EPSILON = 384, 12, 1536, 6, 1e-12
SHAPES = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
generator = np.random.default_rng(0)


def normal(*shape, scale=0.1):
    return generator.standard_normal(shape, np.float32) * np.float32(scale)


LAYERS = [
    {
        "dense": [(normal(*shape, scale=shape[0] ** -0.5), normal(shape[1])) for shape in SHAPES],
        "norms": [(1 + normal(WIDTH), normal(WIDTH)) for _ in range(2)],
    }
    for _ in range(DEPTH)
]


def dense(x, weights, bias):
    weight_scale = np.abs(weights).max() / 127
    codes = np.round(weights / weight_scale).astype(np.int8)
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    scale = (high - low) / 255
    zero_point = jnp.round(-low / scale)
    quantised = jnp.clip(jnp.round(x * (1 / scale)) + zero_point, 0, 255).astype(np.uint8)
    sums = (quantised.astype(np.int32) - zero_point.astype(np.int32)) @ jnp.asarray(codes).astype(np.int32)
    return sums.astype(np.float32) * (scale * weight_scale) + bias


def normalised(x, gain, bias):
    x -= x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * gain + bias


def encoder(x):
    for layer in LAYERS:
        heads, merge, up, down = layer["dense"]
        q, k, v = (a.reshape(*x.shape[:2], HEADS, -1) for a in jnp.split(dense(x, *heads), 3, -1))
        mixed = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
        x = normalised(x + dense(mixed, *merge), *layer["norms"][0])
        x = normalised(x + dense(jax.nn.gelu(dense(x, *up), approximate=False), *down), *layer["norms"][1])
    return x


def on_ours(tokens, threads, folder):
    options = xb.AotCompilationOptions(name="encoder", threads=threads, extras=["library"])
    built = xb.compile_ahead_of_time(encoder, tokens, options=options)
    built.write(folder)
    library = ctypes.CDLL(str(next(folder.glob("*encoder.so"))))
    storage = np.empty(built.workspace_bytes * threads + 64, np.uint8)
    workspace = storage[-storage.ctypes.data % 64 :]
    pool = shared_thread_pool(threads)
    entry = library.encoder_run_parallel if threads > 1 else library.encoder_run
    threading = [pool.parallel_for, pool.address] if threads > 1 else []

    def run(tokens):
        result = np.empty_like(tokens)
        tables = [ctypes.byref(ctypes.c_void_p(x.ctypes.data)) for x in (tokens, result)]
        assert entry(*tables, *map(ctypes.c_void_p, [workspace.ctypes.data, *threading])) == 0
        return result

    return run


def on_onnxruntime(tokens, threads, folder):
    nodes, constants = [], []

    def node(op, *operands, **attributes):
        names = []
        for operand in operands:
            if isinstance(operand, np.ndarray):
                constants.append(numpy_helper.from_array(operand, f"constant{len(constants)}"))
            names.append(operand if isinstance(operand, str) else constants[-1].name)
        domain = "" if op == "MatMul" else "com.microsoft"
        nodes.append(helper.make_node(op, names, [f"value{len(nodes)}"], domain=domain, **attributes))
        return nodes[-1].output[0]

    def add_and_normalise(x, y, weights, bias, norm):
        return node("SkipLayerNormalization", node("MatMul", y, weights), x, *norm, bias, epsilon=EPSILON)

    x = "tokens"
    for layer in LAYERS:
        heads, merge, up, down = layer["dense"]
        x = add_and_normalise(x, node("Attention", x, *heads, num_heads=HEADS), *merge, layer["norms"][0])
        x = add_and_normalise(x, node("BiasGelu", node("MatMul", x, up[0]), up[1]), *down, layer["norms"][1])
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, tokens.shape)] for name in ("tokens", x)]
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "encoder", *ends, constants)
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=8), folder / "float.onnx")
    defaults = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", extra_options=defaults)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "int8.onnx", options, ["CPUExecutionProvider"])
    return lambda tokens: session.run(None, {"tokens": tokens})[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=available_threads())
    arguments = parser.parse_args()
    tokens = normal(arguments.batch, arguments.tokens, WIDTH, scale=1)
    with tempfile.TemporaryDirectory() as folder:
        runners = {
            f"onnxruntime {onnxruntime.__version__}": on_onnxruntime(tokens, arguments.threads, Path(folder)),
            "xla-backend": on_ours(tokens, arguments.threads, Path(folder)),
        }
    race(runners, tokens)


if __name__ == "__main__":
    main()
