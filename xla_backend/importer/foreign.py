"""Recognises files and MLIR dialects that are not ours, to tell the user what they are and what to do."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from jaxlib.mlir import ir

from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

_CONVERT = "convert it to StableHLO"
_FROM_ONNX = f"{_CONVERT}, as onnx-mlir can, or export StableHLO from the framework that made it"
_FROM_TENSORFLOW = (
    "have TensorFlow write its HLO, with `experimental_get_compiler_ir` of a `tf.function(jit_compile=True)`"
)
_FROM_PYTORCH = "export the model as StableHLO, as torch-mlir and torch_xla can"
_FROM_ORIGINAL = "export StableHLO or HLO from the model that it was made from"
_FOR_WEIGHTS = "load the weights in the function that uses them, and compile or export that"

_FORMATS = {
    rb"\x08[\x03-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]": ("an ONNX model", _FROM_ONNX),
    rb"....ORTM": ("a model of ONNX Runtime", _FROM_ORIGINAL),
    rb"....TFL3": ("a TFLite model", _FROM_ORIGINAL),
    rb"....ET\d\d": ("an ExecuTorch program", _FROM_PYTORCH),
    rb"\x08\x01\x12": ("a TensorFlow SavedModel", _FROM_TENSORFLOW),
    rb"\n.{1,5}\n.[\w./-]+\x12.(?:Placeholder|Const|NoOp|VarHandleOp)\W": (
        "a TensorFlow graph",
        _FROM_TENSORFLOW,
    ),
    rb"PK\x03\x04": (
        "a zip archive, such as a model of PyTorch or Keras, a module that IREE compiled, or arrays",
        "export StableHLO or HLO from the model, or unpack the archive if it holds that",
    ),
    rb"\x80[\x02-\x05]": ("a Python pickle", "load it yourself, and compile or export its function"),
    rb"\x89HDF": ("an HDF5 file, such as a Keras model", _FOR_WEIGHTS),
    rb'....\0\0\0\0\{"': ("a safetensors file, which holds only weights", _FOR_WEIGHTS),
    rb"GGUF": ("a GGUF file, which holds only weights", _FOR_WEIGHTS),
    rb"\x93NUMPY": ("a NumPy array", "give it as an input of the program"),
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ": ("a compressed file", "decompress it"),
    rb"version https://git-lfs": ("a pointer of Git LFS", "fetch the file itself with `git lfs pull`"),
}
"""By how a file starts: what it is, and what to do."""

_DIALECTS = {
    "util flow stream hal vm": (
        "IREE",
        "use the StableHLO from before IREE's import, with its weights as constants or arguments",
    ),
    "onnx krnl": ("ONNX-MLIR", _CONVERT),
    "torch torch_c": ("torch-mlir", "have it write StableHLO"),
    "tf tf_executor tf_saved_model tf_type": ("TensorFlow", _FROM_TENSORFLOW),
    "tfl": ("TFLite", _FROM_ORIGINAL),
    "tosa linalg affine": ("another of MLIR's compilers", _FROM_ORIGINAL),
}
"""By dialects' names: whose they are, and what to do."""

_MISSING_DIALECT = re.compile(r"""(?i)dialect .(\w+)' (?:not found|is unknown)|[!#]"(\w+)"<""")
_MISSING_GENERIC_OP = "operation being parsed with an unregistered dialect"
_GENERIC_OP = re.compile(r'"(\w+)\.[\w.]+"\s*\(')


def refuse_other_formats(content: bytes) -> None:
    """Raise an error with advice if the file starts as one of a known, other format does."""
    for start, (kind, remedy) in _FORMATS.items():
        if re.match(start, content, re.DOTALL):
            raise InvalidArgumentError(f"the file is no StableHLO or HLO, but {kind}: {remedy}")


@contextlib.contextmanager
def naming_dialects(source: str | bytes) -> Iterator[None]:
    """If MLIR fails on a dialect of another project, say whose it is."""
    try:
        yield
    except ir.MLIRError as error:
        missing = [match[1] or match[2] for match in _MISSING_DIALECT.finditer(str(error))]
        if isinstance(source, str) and _MISSING_GENERIC_OP in str(error):  # Then MLIR does not name it.
            missing += _GENERIC_OP.findall(source)
        for dialect in missing:
            for names, (owner, remedy) in _DIALECTS.items():
                if dialect in names.split():
                    raise UnsupportedError(
                        f"the module has the dialect `{dialect}` of {owner}, which is no StableHLO: {remedy}"
                    ) from None
        raise
