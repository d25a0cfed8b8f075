"""Factorisations and triangular systems through cuSOLVER and cuBLAS."""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p, create_string_buffer
from dataclasses import dataclass
from typing import Any

import numpy as np

from codegen import ir
from codegen.ir import I64
from codegen.ir.grid import GridBuilder
from codegen.llvm.ptx import ptx_target
from codegen.tensor.integers import ceil_divide
from stream_executor.cuda.driver import Context
from stream_executor.cuda.kernels import LoadedKernel, compile_kernels
from stream_executor.cuda.library import NvidiaLibrary, created

_LETTERS = {"float32": "S", "float64": "D", "complex64": "C", "complex128": "Z"}
_COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd", "syevj": "heevj"}
_BLAS_WORKSPACE_BYTES = 4 << 20
"""Without one, cuBLAS allocates memory of its own, which a graph's loops cannot hold."""
_LARGEST_UNAIDED_MATRIX = 512
"""Up to this size, cuSOLVER only launches work."""
_MOST_EIGENPROBLEMS, _MOST_EIGENPROBLEM_BYTES = 1024, 1 << 28
"""What one call of the batched syevd takes. It refuses far longer stacks, and its workspace is large."""
_GROUP_SIZE = 256

# The numbers of cublas_api.h and cusolver_common.h.
_LOWER, _WITH_VECTORS = 0, 1
_OPERATIONS = {"NO_TRANSPOSE": 0, "TRANSPOSE": 1, "ADJOINT": 2}
_DATA_TYPES = {"float32": 0, "float64": 1, "complex64": 4, "complex128": 5}


@dataclass(frozen=True, kw_only=True)
class Routine:
    """One of LAPACK's routines, on a stack of dense, column-major matrices, which it overwrites.

    | name  | Further operands | Further results       |
    | potrf |                  | info                  |
    | getrf |                  | pivots, info          |
    | geqrf |                  | taus, info            |
    | orgqr | taus             | info                  |
    | syevd |                  | eigenvalues, info     |
    | syevj |                  | eigenvalues, info     |
    | trsm  | the triangles    |                       |
    """

    name: str
    type: str
    """NumPy's name."""
    batch: int
    rows: int
    columns: int
    is_batched: bool = False
    """Whether one call takes the whole stack: syevj must, and potrf, syevd, trsm and a square getrf can."""
    reflectors: int = 0
    left_side: bool = True
    lower: bool = True
    unit_diagonal: bool = False
    transpose_a: str = "NO_TRANSPOSE"

    @property
    def waits(self) -> bool:
        """Whether the library may wait for the GPU, or compute on the host."""
        if self.name in ("geqrf", "orgqr") or (self.name, self.is_batched) in (
            ("getrf", False),
            ("syevd", True),
        ):
            return max(self.rows, self.columns) > _LARGEST_UNAIDED_MATRIX
        return self.name == "syevd"

    @property
    def suits_graphs(self) -> bool:
        """Whether any graph can hold it. Some allocate memory, which no loop of a graph may."""
        return not self.waits and self.name not in ("geqrf", "orgqr", "syevd")


def _name(pattern: str, routine: str, type: str) -> str:
    is_complex = type.startswith("complex")
    return pattern.format(_LETTERS[type] + (_COMPLEX_NAMES.get(routine, routine) if is_complex else routine))


def _for_all_types(signatures: Mapping[tuple[str, str], str]) -> dict[str, str]:
    return {_name(*key, type): letters for key, letters in signatures.items() for type in _LETTERS}


_SOLVE, _SIZE, _SOLVE_ALL = "cusolverDn{}", "cusolverDn{}_bufferSize", "cusolverDn{}Batched"
_SIZE_ALL = "cusolverDn{}Batched_bufferSize"
_BLAS, _BLAS_ALL = "cublas{}_v2", "cublas{}Batched"


class _Cusolver(NvidiaLibrary):
    name = "cusolver"
    out_of_memory = (2,)
    signatures = {
        "cusolverDnCreate": "p",
        "cusolverDnCreateParams": "p",
        "cusolverDnCreateSyevjInfo": "p",
        "cusolverDnSetStream": "pp",
        "cusolverDnXsyevBatched": "ppiiliplipiplplpl",
        "cusolverDnXsyevBatched_bufferSize": "ppiiliplipippl",
    } | _for_all_types(
        {
            (_SIZE, "geqrf"): "piipip",
            (_SIZE, "getrf"): "piipip",
            (_SIZE, "orgqr"): "piiipipp",
            (_SIZE, "potrf"): "piipip",
            (_SIZE, "syevd"): "piiipipp",
            (_SIZE_ALL, "syevj"): "piiipipppi",
            (_SOLVE, "geqrf"): "piipippip",
            (_SOLVE, "getrf"): "piipippp",
            (_SOLVE, "orgqr"): "piiipippip",
            (_SOLVE, "potrf"): "piipipip",
            (_SOLVE, "syevd"): "piiipippip",
            (_SOLVE_ALL, "potrf"): "piipipi",
            (_SOLVE_ALL, "syevj"): "piiipippippi",
        }
    )


class _Cublas(NvidiaLibrary):
    name = "cublas"
    status_text = "cublasGetStatusName"
    out_of_memory = (3,)
    signatures = {
        "cublasCreate_v2": "p",
        "cublasSetStream_v2": "pp",
        "cublasSetWorkspace_v2": "ppl",
    } | _for_all_types(
        {
            (_BLAS, "trsm"): "piiiiiippipi",
            (_BLAS_ALL, "getrf"): "pipippi",
            (_BLAS_ALL, "trsm"): "piiiiiippipii",
        }
    )


class _RoutinePlan(ABC):
    """Launches a `Routine` through one of the two libraries."""

    workspace_bytes: int
    uses_cublas = False

    def __init__(self, solver: Solver, routine: Routine) -> None:
        self._solver = solver
        self._routine = routine
        self._library, self._handle = solver.cublas if self.uses_cublas else solver.cusolver
        self._dtype = np.dtype(routine.type)
        self._matrix_bytes = routine.rows * routine.columns * self._dtype.itemsize

    @abstractmethod
    def launch(self, stream: Any, addresses: Sequence[int], workspace: int) -> None:
        """Call it inside the context, with the addresses of the matrices, other operands and all results."""

    def _function(self, pattern: str) -> Any:
        return getattr(self._library, _name(pattern, self._routine.name, self._routine.type))

    def _each(self, *stacks: tuple[int, int]) -> Iterator[list[int]]:
        """For each matrix, its part of some arrays, which are given by their addresses and strides."""
        for number in range(self._routine.batch):
            yield [address + number * stride for address, stride in stacks]

    def _list_matrices(self, stream: Any, places: int, first: int, stride: int) -> int:
        """Fill `places` with an address for each matrix, and return it."""
        count = self._routine.batch
        self._solver.lister.launch(stream, ceil_divide(count, _GROUP_SIZE), [places, first, stride, count])
        return places


class _Factorisation(_RoutinePlan):
    """A call of cuSOLVER for each matrix."""

    def __init__(self, solver: Solver, routine: Routine) -> None:
        super().__init__(solver, routine)
        rows, columns = routine.rows, routine.columns
        itemsize = self._dtype.itemsize
        self._sizes, self._vector_bytes = {
            "geqrf": ((rows, columns), min(rows, columns) * itemsize),
            "getrf": ((rows, columns), min(rows, columns) * 4),
            "orgqr": ((rows, columns, routine.reflectors), routine.reflectors * itemsize),
            "potrf": ((_LOWER, rows), 0),
            "syevd": ((_WITH_VECTORS, _LOWER, rows), rows * np.finfo(self._dtype).dtype.itemsize),
        }[routine.name]
        vector = [None] if routine.name in ("orgqr", "syevd") else []
        count = c_int()
        with solver.lock:
            self._function(_SIZE)(self._handle, *self._sizes, None, rows, *vector, byref(count))
        self._workspace_elements = count.value
        self.workspace_bytes = count.value * itemsize

    def launch(self, stream: Any, addresses: Sequence[int], workspace: int) -> None:
        name = self._routine.name
        vectors = addresses[1 if name == "orgqr" else -2]
        stacks = (addresses[0], self._matrix_bytes), (vectors, self._vector_bytes), (addresses[-1], 4)
        scratch = workspace, self._workspace_elements
        with self._solver.lock:
            self._library.cusolverDnSetStream(self._handle, int(stream))
            for matrix, vector, info in self._each(*stacks):
                rest = {"getrf": (workspace, vector), "potrf": scratch}.get(name, (vector, *scratch))
                self._function(_SOLVE)(self._handle, *self._sizes, matrix, self._routine.rows, *rest, info)


class _BatchedCholesky(_RoutinePlan):
    """One call for the whole stack. The workspace holds the list of its matrices."""

    def __init__(self, solver: Solver, routine: Routine) -> None:
        super().__init__(solver, routine)
        self.workspace_bytes = 8 * routine.batch

    def launch(self, stream: Any, addresses: Sequence[int], workspace: int) -> None:
        size, batch = self._routine.rows, self._routine.batch
        matrices = self._list_matrices(stream, workspace, addresses[0], self._matrix_bytes)
        with self._solver.lock:
            self._library.cusolverDnSetStream(self._handle, int(stream))
            self._function(_SOLVE_ALL)(self._handle, _LOWER, size, matrices, size, addresses[-1], batch)


class _BatchedJacobi(_RoutinePlan):
    """One call for a stack's eigenvalues. By default it sorts them, and iterates to the type's precision."""

    def __init__(self, solver: Solver, routine: Routine) -> None:
        super().__init__(solver, routine)
        settings = created(self._library.cusolverDnCreateSyevjInfo)
        solver.context.release_with(self, self._library.raw.cusolverDnDestroySyevjInfo, settings)
        self._first = self._handle, _WITH_VECTORS, _LOWER, routine.rows
        self._last = settings, routine.batch
        count = c_int()
        with solver.lock:
            self._function(_SIZE_ALL)(*self._first, None, routine.rows, None, byref(count), *self._last)
        self._workspace_elements = count.value
        self.workspace_bytes = count.value * self._dtype.itemsize

    def launch(self, stream: Any, addresses: Sequence[int], workspace: int) -> None:
        _, matrices, values, info = addresses
        arrays = matrices, self._routine.rows, values, workspace, self._workspace_elements, info
        with self._solver.lock:
            self._library.cusolverDnSetStream(self._handle, int(stream))
            self._function(_SOLVE_ALL)(*self._first, *arrays, *self._last)


class _BatchedEigenproblems(_RoutinePlan):
    """syevd, with one call for each part of a stack."""

    def __init__(self, solver: Solver, routine: Routine) -> None:
        super().__init__(solver, routine)
        self._settings = created(self._library.cusolverDnCreateParams)
        solver.context.release_with(self, self._library.raw.cusolverDnDestroyParams, self._settings)
        self._real_dtype = np.finfo(self._dtype).dtype
        most = max(min(_MOST_EIGENPROBLEMS, _MOST_EIGENPROBLEM_BYTES // self._matrix_bytes), 1)
        self._parts = {first: min(most, routine.batch - first) for first in range(0, routine.batch, most)}
        """The number of each part's first matrix, and how many it has."""
        device_bytes, host_bytes = zip(*map(self._workspaces, set(self._parts.values())), strict=True)
        self.workspace_bytes = max(device_bytes)
        self._host_workspace = create_string_buffer(max(host_bytes))

    def _arguments(self, matrices: int | None, values: int | None) -> tuple[Any, ...]:
        size, type = self._routine.rows, _DATA_TYPES[self._routine.type]
        arrays = type, matrices, size, _DATA_TYPES[self._real_dtype.name], values
        return self._handle, self._settings, _WITH_VECTORS, _LOWER, size, *arrays, type

    def _workspaces(self, count: int) -> list[int]:
        """The bytes that so many matrices need on the device, and on the host."""
        sizes = c_size_t(), c_size_t()
        with self._solver.lock:
            arguments = self._arguments(None, None)
            self._library.cusolverDnXsyevBatched_bufferSize(*arguments, *map(byref, sizes), count)
        return [size.value for size in sizes]

    def launch(self, stream: Any, addresses: Sequence[int], workspace: int) -> None:
        _, matrices, values, info = addresses
        vector_bytes = self._routine.rows * self._real_dtype.itemsize
        scratch = workspace, self.workspace_bytes, self._host_workspace, len(self._host_workspace)
        with self._solver.lock:
            self._library.cusolverDnSetStream(self._handle, int(stream))
            for first, count in self._parts.items():
                arguments = self._arguments(
                    matrices + first * self._matrix_bytes, values + first * vector_bytes
                )
                self._library.cusolverDnXsyevBatched(*arguments, *scratch, info + 4 * first, count)


class _BlasPlan(_RoutinePlan):
    """A solve or a batched LU. The workspace holds cuBLAS's own, and then two lists of matrices."""

    uses_cublas = True

    def __init__(self, solver: Solver, routine: Routine) -> None:
        super().__init__(solver, routine)
        self.workspace_bytes = _BLAS_WORKSPACE_BYTES + 16 * routine.batch

    def launch(self, stream: Any, addresses: Sequence[int], workspace: int) -> None:
        with self._solver.lock:
            self._library.cublasSetStream_v2(self._handle, int(stream))
            self._library.cublasSetWorkspace_v2(self._handle, workspace, _BLAS_WORKSPACE_BYTES)
            call = self._solve if self._routine.name == "trsm" else self._factor
            call(stream, addresses, workspace + _BLAS_WORKSPACE_BYTES)

    def _factor(self, stream: Any, addresses: Sequence[int], places: int) -> None:
        size = self._routine.rows
        matrices = self._list_matrices(stream, places, addresses[0], self._matrix_bytes)
        self._function(_BLAS_ALL)(self._handle, size, matrices, size, *addresses[-2:], self._routine.batch)

    def _solve(self, stream: Any, addresses: Sequence[int], places: int) -> None:
        routine = self._routine
        one = np.ones(1, self._dtype)
        size = routine.rows if routine.left_side else routine.columns
        stacks = (addresses[1], size * size * self._dtype.itemsize), (addresses[0], self._matrix_bytes)
        solve = functools.partial(
            self._function(_BLAS_ALL if routine.is_batched else _BLAS),
            *(self._handle, not routine.left_side, not routine.lower, _OPERATIONS[routine.transpose_a]),
            *(routine.unit_diagonal, routine.rows, routine.columns, one.ctypes.data),
        )
        if routine.is_batched:
            triangles = self._list_matrices(stream, places, *stacks[0])
            matrices = self._list_matrices(stream, places + 8 * routine.batch, *stacks[1])
            solve(triangles, size, matrices, routine.rows, routine.batch)
            return
        for triangle, matrix in self._each(*stacks):
            solve(triangle, size, matrix, routine.rows)


_BATCHED_PLANS: dict[str, Callable[[Solver, Routine], _RoutinePlan]] = {
    "getrf": _BlasPlan,
    "potrf": _BatchedCholesky,
    "syevd": _BatchedEigenproblems,
    "syevj": _BatchedJacobi,
    "trsm": _BlasPlan,
}


class Solver:
    """The libraries on one GPU, each loaded by the first plan that needs it. Any thread may use it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.lock = threading.Lock()

    @functools.cached_property
    def cusolver(self) -> tuple[NvidiaLibrary, c_void_p]:
        library = _Cusolver()
        return library, created(library.cusolverDnCreate)

    @functools.cached_property
    def cublas(self) -> tuple[NvidiaLibrary, c_void_p]:
        library = _Cublas()
        return library, created(library.cublasCreate_v2)

    @functools.cached_property
    def lister(self) -> LoadedKernel:
        """The kernel that writes evenly spaced addresses, which is how the batched routines take a stack."""
        code = ir.KernelModule(ptx_target(self.context.architecture, 64))
        builder = GridBuilder(code, "list_matrices", 4, _GROUP_SIZE)
        places, *numbers = builder.parameters
        first, stride, count = (number.convert(I64) for number in numbers)
        place = builder.group.convert(I64) * _GROUP_SIZE + builder.item.convert(I64)
        with builder.if_(place < count):
            builder.store(first + place * stride, places, place)
        return compile_kernels(code, self.context)["list_matrices"]

    def plan(self, routine: Routine) -> _RoutinePlan:
        single = _BlasPlan if routine.name == "trsm" else _Factorisation
        with self.context:
            return (_BATCHED_PLANS[routine.name] if routine.is_batched else single)(self, routine)
