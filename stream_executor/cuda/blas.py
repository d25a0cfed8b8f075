"""Matrix products through cuBLASLt."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_uint32, c_void_p, sizeof
from dataclasses import dataclass
from typing import Any

import numpy as np

from stream_executor.cuda.driver import ALIGNMENT, INSTALL_HINT, Context, CudaError
from stream_executor.cuda.library import NvidiaLibrary, allows_tf32, created

OLDEST_FP8_ARCHITECTURE = 89
_OLDEST_VERSION = 130000
_MOST_WORKSPACE_BYTES = 32 << 20
_CACHED_PLANS = 1024

# The numbers of cublasLt.h, cublas_api.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}
_DATA_TYPES |= {"float8_e4m3fn": 28, "float8_e5m2": 29}
_COMPUTE_TYPES = {"float32": 68, "float64": 70, "int32": 72}
_COMPUTE_TF32 = 77
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER, _SCALE_POINTER = 3, 4, 7, 8, 17
_NO_EPILOGUE, _BIAS_EPILOGUE = 1, 4
_ACTIVATION_EPILOGUES = {"identity": 0, "gelu": 32}
_WORKSPACE_LIMIT, _REDUCTION_SCHEMES = 1, 3
_REDUCE_IN_COMPUTE_TYPE = 2
"""Of the ways to join the parts of a split sum, the one that neither rounds early nor depends on timing."""


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """How an operand lies in memory, in elements."""

    is_transposed: bool
    """Whether its columns are contiguous, rather than its rows."""
    pitch: int
    """From one such row or column to the next."""
    batch_stride: int


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """`activation(scale * lhs @ rhs + bias)`, dense and row-major. The bias has an element per column."""

    batch: int
    rows: int
    columns: int
    depth: int
    lhs: Matrix
    rhs: Matrix
    lhs_type: str
    rhs_type: str
    result_type: str
    """NumPy's names."""
    may_use_tf32: bool
    has_scale: bool = False
    """Only a product of FP8 may have one. It is an f32 in the GPU's memory."""
    has_bias: bool = False
    activation: str = "identity"
    """Or gelu, in its tanh form."""


class Blas(NvidiaLibrary):
    """The library on one GPU. Any thread may use it."""

    name = "cublasLt"
    status_text = "cublasLtGetStatusName"
    out_of_memory = (3,)
    signatures = {  # noqa: RUF012
        "cublasLtCreate": "p",
        "cublasLtMatmul": "pppppppppppppplp",
        "cublasLtMatmulAlgoGetHeuristic": "pppppppipp",
        "cublasLtMatmulDescCreate": "pii",
        "cublasLtMatmulDescSetAttribute": "pipl",
        "cublasLtMatmulPreferenceCreate": "p",
        "cublasLtMatmulPreferenceSetAttribute": "pipl",
        "cublasLtMatrixLayoutCreate": "pilll",
        "cublasLtMatrixLayoutSetAttribute": "pipl",
    }

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        version = self.number("cublasLtGetVersion")
        if version < _OLDEST_VERSION:
            raise CudaError(f"cuBLASLt {version // 10000} is loaded, and 13 is needed: {INSTALL_HINT}")
        with context:
            self.handle = created(self.cublasLtCreate)
        self.plan = functools.lru_cache(_CACHED_PLANS)(functools.partial(GemmPlan, self))


class _HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algorithm", ctypes.c_uint64 * 8),
        ("workspace_bytes", ctypes.c_size_t),
        ("status", c_int),
        ("waves", ctypes.c_float),
        ("reserved", c_int * 4),
    )


class _Descriptor:
    """One of the library's objects, whose functions all start with `kind`."""

    def __init__(self, blas: Blas, kind: str, *arguments: int) -> None:
        self.handle = created(getattr(blas, f"{kind}Create"), *arguments)
        blas.context.release_with(self, blas.raw[f"{kind}Destroy"], self.handle)
        self._set = getattr(blas, f"{kind}SetAttribute")

    def set(self, attribute: int, value: Any) -> None:
        self._set(self.handle, attribute, byref(value), sizeof(value))


class GemmPlan:
    """Launches a `Gemm`. The library is column-major, so it computes the transpose from swapped operands."""

    def __init__(self, blas: Blas, gemm: Gemm) -> None:
        self._blas = blas
        self._gemm = gemm
        self._lock = threading.Lock()
        sum_type = gemm.result_type if gemm.result_type in _COMPUTE_TYPES else "float32"
        is_narrowed = gemm.lhs_type == "float32" and gemm.may_use_tf32 and allows_tf32()
        compute_type = _COMPUTE_TF32 if is_narrowed else _COMPUTE_TYPES[sum_type]
        self._one, self._zero = map(np.ctypeslib.as_ctypes_type(np.dtype(sum_type)), (1, 0))
        self._product = product = _Descriptor(blas, "cublasLtMatmulDesc", compute_type, _DATA_TYPES[sum_type])
        product.set(_TRANSPOSE_A, c_int(gemm.rhs.is_transposed))
        product.set(_TRANSPOSE_B, c_int(gemm.lhs.is_transposed))
        epilogue = _ACTIVATION_EPILOGUES[gemm.activation] | (_BIAS_EPILOGUE if gemm.has_bias else 0)
        product.set(_EPILOGUE, c_uint32(epilogue or _NO_EPILOGUE))
        self._pointers = [_SCALE_POINTER] * gemm.has_scale + [_BIAS_POINTER] * gemm.has_bias
        for attribute in self._pointers:
            product.set(attribute, c_void_p(ALIGNMENT))  # The heuristic looks at its alignment.
        result = Matrix(is_transposed=False, pitch=gemm.columns, batch_stride=gemm.rows * gemm.columns)
        self._layouts = [
            self._layout(gemm.rhs, gemm.depth, gemm.columns, gemm.rhs_type),
            self._layout(gemm.lhs, gemm.rows, gemm.depth, gemm.lhs_type),
            self._layout(result, gemm.rows, gemm.columns, gemm.result_type),
        ]
        self._choice = self._choose()
        self.workspace_bytes: int = self._choice.workspace_bytes

    def _layout(self, matrix: Matrix, rows: int, columns: int, type: str) -> _Descriptor:
        extents = (rows, columns) if matrix.is_transposed else (columns, rows)
        layout = _Descriptor(self._blas, "cublasLtMatrixLayout", _DATA_TYPES[type], *extents, matrix.pitch)
        if self._gemm.batch > 1:
            layout.set(_BATCH_COUNT, c_int(self._gemm.batch))
            layout.set(_BATCH_STRIDE, c_int64(matrix.batch_stride))
        return layout

    def _choose(self) -> _HeuristicResult:
        blas = self._blas
        choice, count = _HeuristicResult(), c_int()
        preference = _Descriptor(blas, "cublasLtMatmulPreference")
        preference.set(_WORKSPACE_LIMIT, c_int64(_MOST_WORKSPACE_BYTES))
        preference.set(_REDUCTION_SCHEMES, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        descriptors = [x.handle for x in (self._product, *self._layouts, self._layouts[-1], preference)]
        with blas.context:
            blas.cublasLtMatmulAlgoGetHeuristic(blas.handle, *descriptors, 1, byref(choice), byref(count))
        if not count.value:
            raise CudaError(f"cuBLASLt has no algorithm for {self._gemm}")
        return choice

    def launch(self, stream: Any, addresses: Sequence[int], workspace: int) -> None:
        """Call it inside the context. The addresses are aligned: lhs, rhs, any scale and bias, result."""
        lhs, rhs, *extras, result = addresses
        first, second, third = [layout.handle for layout in self._layouts]
        with self._lock:
            for attribute, address in zip(self._pointers, extras, strict=True):
                self._product.set(attribute, c_void_p(address))
            self._blas.cublasLtMatmul(
                *(self._blas.handle, self._product.handle),
                *(byref(self._one), rhs, first, lhs, second),
                *(byref(self._zero), result, third, result, third),
                *(byref(self._choice), workspace, self.workspace_bytes, int(stream)),
            )
