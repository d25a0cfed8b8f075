"""Files and dialects of other projects: what we take of them, and what we say of the rest."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest
from jaxlib.mlir import ir

import xla_backend as xb
from xla_backend.importer import parsing
from xla_backend.importer.bindings import bytecode_of
from xla_backend.support.protobuf import integer_field, message_field

WEIGHTS = np.random.default_rng(0).bytes(1000) + b"(" * 2000


def archive():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as file:
        file.writestr("model/data.pkl", WEIGHTS)
    return stream.getvalue()


def bytecode(text):
    with parsing.make_context() as context:
        context.allow_unregistered_dialects = True
        return bytecode_of(ir.Module.parse(text))


FILES = {
    "an ONNX model: convert": integer_field(1, 8) + message_field(2, b"pytorch") + message_field(7, WEIGHTS),
    "a TFLite model: export": b"\x1c\0\0\0TFL3" + WEIGHTS + b"ML\xefR",
    "SavedModel": integer_field(1, 1) + message_field(2, WEIGHTS),
    "a TensorFlow graph": message_field(
        1, message_field(1, b"input") + message_field(2, b"Placeholder") + message_field(5, WEIGHTS)
    ),
    "zip archive": archive(),
    "pickle": pickle.dumps(WEIGHTS),
    "safetensors": (7).to_bytes(8, "little") + b'{"w":1}' + WEIGHTS,
    "decompress it": gzip.compress(WEIGHTS),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "it is not text": b"\x7fELF\x02\x01" + WEIGHTS,
}


@pytest.mark.parametrize("message", FILES)
def test_another_kind_of_file_is_named(message, tmp_path):
    (tmp_path / "model").write_bytes(FILES[message])
    with pytest.raises(xb.InvalidArgumentError, match=message):
        xb.compile(tmp_path / "model")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("util.global private @w = dense<1.0> : tensor<f32>", "`util` of IREE.*: use the StableHLO"),
        ("module attributes {a.b = #util.byte_pattern<1>} {}", "`util` of IREE"),
        (bytecode('"util.global"() : () -> ()'), "`util` of IREE"),
        ("func.func private @main(!torch.vtensor<[2],f32>)", "`torch` of torch-mlir"),
        ('%0 = "tf.Const"() : () -> tensor<f32>', "`tf` of TensorFlow"),
        ("acme.dense", "not supported.*acme"),
    ],
    ids=["op", "attribute", "bytecode", "type", "generic op", "unheard of"],
)
def test_another_dialect_is_named(source, message):
    with pytest.raises(xb.UnsupportedError, match=f"(?s){message}"):
        xb.compile(source if isinstance(source, bytes) else source + "\n")


ARITH = """
func.func @main(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<2xbf16>) {
  %unused = arith.constant 1 : index
  %pair = arith.constant dense<[1.5, -2.0]> : tensor<2xbf16>
  %y = stablehlo.negate %x : tensor<?xf32>
  return %y, %pair : tensor<?xf32>, tensor<2xbf16>
}"""


@pytest.mark.parametrize("form", [str, bytecode])
def test_constants_of_the_arith_dialect(form, tmp_path):
    x = np.float32([1, 2, 3])
    xb.compile(form(ARITH), x, platform="interpreter").save(tmp_path / "saved.xbx")
    results = xb.load(tmp_path / "saved.xbx")(x)
    assert [result.tolist() for result in results] == [[-1, -2, -3], [1.5, -2]]
