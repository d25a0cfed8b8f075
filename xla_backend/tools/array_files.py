"""The .npy and .npz files that commands read and write.

NumPy saves bfloat16 and other types that it does not know as plain bytes, which are called raw here.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from transfer import Shape
from transfer.element_type import BF16
from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.files import write_file


def _read_file(path: Path) -> list[np.ndarray]:
    with path.open("rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        if not is_archive:
            return [np.lib.format.read_array(file, allow_pickle=False)]
        with zipfile.ZipFile(file) as archive:
            return [np.lib.format.read_array(archive.open(x), allow_pickle=False) for x in archive.infolist()]


def read_arrays(paths: Sequence[Path]) -> list[np.ndarray]:
    """The files' arrays, with those of an archive in the order of their saving. Nothing is unpickled."""
    arrays = []
    for path in paths:
        try:
            arrays += _read_file(path)
        except Exception as error:  # Damage surfaces as the errors of zipfile, zlib, tokenize and others.
            raise InvalidArgumentError(f"cannot read {path} as a .npy or .npz file: {error}") from None
    # Only one such type has two bytes.
    return [x.view(BF16.dtype) if _is_raw(x) and x.itemsize == BF16.byte_size else x for x in arrays]


def write_arrays(path: str, results: Sequence[np.ndarray]) -> None:
    # NumPy writes a header for float8_e5m2 that it cannot read back, so such types all go raw.
    arrays = [array if array.dtype.isbuiltin == 1 else array.view(f"V{array.itemsize}") for array in results]
    archive = io.BytesIO()
    np.savez(archive, *arrays)
    write_file(path, archive.getbuffer())


def _is_raw(array: np.ndarray) -> bool:
    return array.dtype.type is np.void and array.dtype.names is None


def as_examples(inputs: list[np.ndarray]) -> list[np.ndarray]:
    """The inputs as examples that size a module, or none if any is raw, and so says too little."""
    return [] if any(map(_is_raw, inputs)) else inputs


def as_arguments(inputs: Sequence[np.ndarray], shapes: Sequence[Shape]) -> list[np.ndarray]:
    """The inputs as arguments for parameters of these shapes, whose types the raw ones take."""
    if len(inputs) != len(shapes):
        raise InvalidArgumentError(f"give one --input for each of {list(shapes)}, not {len(inputs)}")
    dtypes = [shape.element_type.dtype for shape in shapes]
    return [
        x.view(dtype) if _is_raw(x) and dtype.isbuiltin != 1 and dtype.itemsize == x.itemsize else x
        for x, dtype in zip(inputs, dtypes, strict=True)
    ]
