"""Brings up to date the text that StableHLO printed until early 2024, which only its bytecode outlived."""

from __future__ import annotations

import re

from xla_backend.support.limits import QUOTED_STRING

COMPLAINT = "dense array attribute"
"""What MLIR says of such text."""

_NOW_ARRAYS = """
    base_dilations broadcast_dimensions broadcast_sizes dimensions edge_padding_high edge_padding_low
    fft_length interior_padding known_expanding_dimensions known_nonexpanding_dimensions lhs_dilation
    limit_indices permutation rhs_dilation slice_sizes start_indices strides window_dilations
    window_dimensions window_reversal window_strides
"""
_STRING_OR_ATTRIBUTE = re.compile(
    f"{QUOTED_STRING.decode()}|"
    rf"(?<![\w.])(?P<name>{'|'.join(_NOW_ARRAYS.split())}) = dense<(?P<elements>[^<>]*+)> : "
    r"tensor<(?P<count>\d{1,3})x(?P<type>i64|i1)>"
)


def _as_array(match: re.Match[str]) -> str:
    if match["name"] is None:
        return match[0]
    elements = match["elements"]
    elements = elements[1:-1] if elements.startswith("[") else ", ".join([elements] * int(match["count"]))
    return f"{match['name']} = array<{match['type']}{elements and ': '}{elements}>"


def upgraded(text: str) -> str:
    """Lists of dimensions were tensors, as `dense<1> : tensor<2xi64>`, and are now `array<i64: 1, 1>`."""
    return _STRING_OR_ATTRIBUTE.sub(_as_array, text)
