"""Times ResNet-18 beside ONNX Runtime, on the same cores. It needs the `benchmarks` extra.

python benchmarks/resnet_onnxruntime.py [--batch N] [--threads N]

Both get the same channels-first graph with constant, random f32 weights. They take turns, with a
pause in which the other's workers stop spinning.
"""

import argparse

import jax
import numpy as np
import onnxruntime
from jax import lax
from onnx import TensorProto, helper, numpy_helper
from race import race

import xla_backend as xb
from stream_executor.host.system import available_threads


class JaxOps:
    @staticmethod
    def convolve(x, w, bias, stride):
        padding = [(w.shape[-1] // 2,) * 2] * 2
        return lax.conv_general_dilated(x, w, (stride, stride), padding) + bias[:, None, None]

    @staticmethod
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2)

    @staticmethod
    def head(x, w):
        return x.mean((2, 3)) @ w

    relu, add = staticmethod(jax.nn.relu), staticmethod(lax.add)


class OnnxOps:
    """Values are names in the graph being built."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def _node(self, op, *operands, **attributes):
        names = []
        for operand in operands:
            if isinstance(operand, np.ndarray):
                self.constants.append(numpy_helper.from_array(operand, f"constant{len(self.constants)}"))
            names.append(operand if isinstance(operand, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(op, names, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def convolve(self, x, w, bias, stride):
        return self._node("Conv", x, w, bias, strides=[stride] * 2, pads=[w.shape[-1] // 2] * 4)

    def pool(self, x):
        return self._node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def head(self, x, w):
        return self._node("MatMul", self._node("Flatten", self._node("GlobalAveragePool", x)), w)

    def relu(self, x):
        return self._node("Relu", x)

    def add(self, x, y):
        return self._node("Add", x, y)


def resnet(ops, x):
    generator = np.random.default_rng(0)

    def weight(*shape):
        return generator.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)

    def convolve(x, inputs, outputs, size, stride=1):
        return ops.convolve(x, weight(outputs, inputs, size, size), weight(outputs), stride)

    x, inputs = ops.pool(ops.relu(convolve(x, 3, 64, 7, 2))), 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        y = ops.relu(convolve(x, inputs, width, 3, width // inputs))
        shortcut = x if width == inputs else convolve(x, inputs, width, 1, 2)
        x, inputs = ops.relu(ops.add(convolve(y, width, width, 3), shortcut)), width
    return ops.head(x, weight(512, 1000))


def on_onnxruntime(images, threads):
    ops = OnnxOps()
    values = {"images": images.shape, resnet(ops, "images"): (len(images), 1000)}
    source, result = (
        helper.make_tensor_value_info(x, TensorProto.FLOAT, shape) for x, shape in values.items()
    )
    graph = helper.make_graph(ops.nodes, "resnet", [source], [result], ops.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


def on_ours(images, threads, winograd):
    options = xb.Options(threads=threads, winograd=winograd)
    return xb.compile(lambda x: resnet(JaxOps, x), images, options=options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=available_threads())
    arguments = parser.parse_args()
    images = np.random.default_rng(1).standard_normal((arguments.batch, 3, 224, 224), np.float32)
    runners = {
        f"onnxruntime {onnxruntime.__version__}": on_onnxruntime(images, arguments.threads),
        "xla-backend": on_ours(images, arguments.threads, winograd=False),
        "xla-backend, winograd": on_ours(images, arguments.threads, winograd=True),
    }
    race(runners, images)


if __name__ == "__main__":
    main()
