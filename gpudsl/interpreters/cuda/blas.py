"""Hands a row-major batch of products to cuBLAS, which is column-major."""

from typing import Any

import numpy as np

from gpudsl.compiler.schedule.gpu.library import Matrices
from gpudsl.interpreters.gpu.driver import LibraryCall, Span
from gpudsl.interpreters.gpu.loading import Locking

# cupy does not export this cublasMath_t. It rules out TF32 even where the environment asks for it.
PEDANTIC_MATH = 2


class Blas(Locking):
    """cuBLAS with a private handle, so that `CUPY_TF32` or other code cannot set its math mode.

    With one stream, and atomics off as they are by default, cuBLAS repeats its results exactly.
    """

    def __init__(self, cublas: Any) -> None:
        super().__init__()
        self._cublas = cublas
        self._handle: int | None = None

    def multiply(self, call: LibraryCall) -> None:
        """Queues the product on the current stream of the current device."""
        cublas, gemm = self._cublas, call.gemm
        dtype = np.dtype(gemm.dtype)
        # Double-precision tensor cores are exact, and pedantic mode would give them up.
        routine, mode = {
            "float32": (cublas.sgemmStridedBatched, PEDANTIC_MATH),
            "float64": (cublas.dgemmStridedBatched, cublas.CUBLAS_DEFAULT_MATH),
        }[dtype.name]

        def operation(matrices: Matrices) -> Any:
            return cublas.CUBLAS_OP_T if matrices.transposed else cublas.CUBLAS_OP_N

        def operand(span: Span, matrices: Matrices, rows: int, columns: int) -> tuple[int, ...]:
            lines, width = (columns, rows) if matrices.transposed else (rows, columns)
            address = span.memory.data.ptr + span.start + matrices.start * dtype.itemsize
            # The leading dimension of one row means nothing, but cuBLAS checks it.
            return address, matrices.pitch if lines > 1 else max(width, 1), matrices.batch_stride

        alpha, beta = np.array(1, dtype), np.array(gemm.accumulate, dtype)
        with self._lock:
            if self._handle is None:
                self._handle = cublas.create()
            cublas.setMathMode(self._handle, mode)
            # Read as column-major, each matrix is its own transpose, and (L R)' = R' L'.
            routine(
                self._handle,
                operation(gemm.right),
                operation(gemm.left),
                gemm.columns,
                gemm.rows,
                gemm.terms,
                alpha.ctypes.data,
                *operand(call.right, gemm.right, gemm.terms, gemm.columns),
                *operand(call.left, gemm.left, gemm.rows, gemm.terms),
                beta.ctypes.data,
                *operand(call.result, gemm.result, gemm.rows, gemm.columns),
                gemm.batch,
            )
