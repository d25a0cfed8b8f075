"""The arrays that commands read and write. Internal.

NumPy saves bfloat16 and other types that it does not know as plain bytes, which are called raw here.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from transfer import Shape
from transfer.element_type import BF16
from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.files import write_file

Array = np.ndarray[Any, Any]


def _read_file(path: Path) -> list[Array]:
    with path.open("rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        if not is_archive:
            return [np.lib.format.read_array(file, allow_pickle=False)]
        with zipfile.ZipFile(file) as archive:
            return [np.lib.format.read_array(archive.open(x), allow_pickle=False) for x in archive.infolist()]


def read_arrays(paths: Sequence[Path]) -> list[Array]:
    """A .npz file gives all its arrays, in the order in which they were saved. Nothing is unpickled."""
    arrays = []
    for path in paths:
        try:
            arrays += _read_file(path)
        except Exception as error:  # Damage surfaces as the errors of zipfile, zlib, tokenize and others.
            raise InvalidArgumentError(f"cannot read {path} as a .npy or .npz file: {error}") from None
    # Only one such type has two bytes.
    return [x.view(BF16.dtype) if _is_raw(x) and x.itemsize == BF16.byte_size else x for x in arrays]


def write_arrays(path: str, results: Sequence[Array]) -> None:
    # NumPy writes a header for float8_e5m2 that it cannot read back, so such types all go raw.
    arrays = [array if array.dtype.isbuiltin == 1 else array.view(f"V{array.itemsize}") for array in results]
    archive = io.BytesIO()
    np.savez(archive, *arrays)
    write_file(path, archive.getbuffer())


def _is_raw(array: Array) -> bool:
    return array.dtype.type is np.void and array.dtype.names is None


def as_examples(inputs: list[Array]) -> list[Array]:
    """Raw arrays say too little to size a module."""
    return [] if any(map(_is_raw, inputs)) else inputs


def as_arguments(inputs: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    """Raw arrays take their parameter's type."""
    if len(inputs) != len(shapes):
        raise InvalidArgumentError(f"give one --input for each of {list(shapes)}, not {len(inputs)}")
    dtypes = [shape.element_type.dtype for shape in shapes]
    return [
        x.view(dtype) if _is_raw(x) and dtype.isbuiltin != 1 and dtype.itemsize == x.itemsize else x
        for x, dtype in zip(inputs, dtypes, strict=True)
    ]
