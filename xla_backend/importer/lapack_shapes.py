"""Checks the shapes of a call of LAPACK. jaxlib's handlers trust them, and would write beyond an array."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transfer.shape import Shape
from xla_backend.support.errors import InvalidArgumentError

_TARGET = re.compile(r"lapack_[sdcz](\w+)_ffi")
_NAMESAKES = {"gesvd": "gesdd", "heevd": "syevd", "hetrd": "sytrd", "ungqr": "orgqr", "unmqr": "ormqr"}

_SIGNATURES = {
    "gees": "nn -> nn nn n n . .",
    "gees complex": "nn -> nn nn n . .",
    "geev": "nn -> n n nn nn .",
    "geev complex": "nn -> n nn nn .",
    "gehrd": "nn -> nn j .",
    "geqp3": "mn n -> mn n k",
    "geqrf": "mn -> mn k",
    "gesdd": "mn -> mn k mm nn .",
    "gesdd S": "mn -> mn k mk kn .",
    "gesdd N": "mn -> mn k mu vn .",
    "getrf": "mn -> mn k .",
    "gtsv": "n n n nc -> n n n nc .",
    "orgqr": "mn r -> mn",
    "ormqr": "mn r mc -> mc",
    "ormqr R": "mn r cm -> cm",
    "potrf": "nn -> nn .",
    "syevd": "nn -> nn n .",
    "sytrd": "nn -> nn n j j .",
    "trsm": "mm mn -> mn",
    "trsm R": "nn mn -> mn",
}
"""The arrays of each routine, or variant of one. Each has a letter for each dimension after the batch,
or a dot for none. `k` is the lesser of `m` and `n`, `j` is one less than `n`, and `r` is at most `n`."""


def _variant(config: Mapping[str, Any]) -> str:
    if "left" in config:
        return "L" if config["left"] else "R"
    return chr(config.get("side", config.get("mode", 0)))


def _fits(signature: str, shapes: Sequence[Shape]) -> bool:
    words = [word.strip(".") for word in signature.split() if word != "->"]
    batch = shapes[0].dimensions[: -len(words[0])]
    sizes: dict[str, int] = {}
    for word, shape in zip(words, shapes, strict=True):
        sizes = dict(zip(word, shape.dimensions[len(batch) :], strict=False)) | sizes
        if shape.dimensions != (*batch, *(sizes.get(letter) for letter in word)):
            return False
    n = sizes["n"]
    derived = {"j": max(n - 1, 0), "k": min(sizes.get("m", n), n)}
    return sizes.get("r", 0) <= n and all(sizes.get(x, size) == size for x, size in derived.items())


def check_lapack_shapes(
    target: str, config: Mapping[str, Any], operands: Sequence[Shape], results: Sequence[Shape]
) -> None:
    """Refuse a call of a LAPACK routine whose arrays do not fit it. Any other target passes."""
    match = _TARGET.fullmatch(target)
    routine = _NAMESAKES.get(match[1], match[1]) if match else ""
    if routine not in _SIGNATURES:
        return
    kind = "complex" if operands and operands[0].element_type.is_complex else "real"
    keys = f"{routine} {kind}", f"{routine} {_variant(config)}", routine
    signature = next(_SIGNATURES[key] for key in keys if key in _SIGNATURES)
    counts = [len(side.split()) for side in signature.split("->")]
    if counts != [len(operands), len(results)] or not _fits(signature, [*operands, *results]):
        raise InvalidArgumentError(
            f"after their batch dimensions, the arrays of {target} must have the sizes '{signature}', where "
            "k is min(m, n), j is n - 1, r is at most n, and a dot is a scalar"
        )
