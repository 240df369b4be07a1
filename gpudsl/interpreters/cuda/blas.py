"""Hands a row-major batch of products to cuBLAS, which is column-major."""

from typing import Any

import numpy as np

from gpudsl.base.dtypes import F32, DType, is_half
from gpudsl.compiler.schedule.gpu.library import Matrices
from gpudsl.interpreters.gpu.driver import LibraryCall, Span
from gpudsl.interpreters.gpu.loading import Locking

# cupy does not export this cublasMath_t. It rules out TF32 even where the environment asks for it.
PEDANTIC_MATH = 2
# Nor this one. Without it, cuBLAS may add the partial sums of a split product in the result's type.
NO_REDUCED_PRECISION = 16
DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}  # cudaDataType_t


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
        sums = F32 if is_half(dtype) else dtype
        written = sums if gemm.widens else dtype
        # Double-precision tensor cores are exact, and pedantic mode would give them up.
        routine, mode = {
            "float32": (cublas.sgemmStridedBatched, PEDANTIC_MATH),
            "float64": (cublas.dgemmStridedBatched, cublas.CUBLAS_DEFAULT_MATH),
        }.get(dtype.name, (cublas.gemmStridedBatchedEx, NO_REDUCED_PRECISION))
        how = [cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT] if is_half(dtype) else []

        def operation(matrices: Matrices) -> Any:
            return cublas.CUBLAS_OP_T if matrices.transposed else cublas.CUBLAS_OP_N

        def operand(span: Span, matrices: Matrices, kind: DType, *shape: int) -> tuple[int, ...]:
            lines, width = shape[::-1] if matrices.transposed else shape
            address = span.memory.data.ptr + span.start + matrices.start * kind.itemsize
            code = [DATA_TYPES[kind.name]] if is_half(dtype) else []
            # The leading dimension of one row means nothing, but cuBLAS checks it.
            pitch = matrices.pitch if lines > 1 else max(width, 1)
            return address, *code, pitch, matrices.batch_stride

        alpha, beta = np.array(1, sums), np.array(gemm.accumulate, sums)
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
                *operand(call.right, gemm.right, dtype, gemm.terms, gemm.columns),
                *operand(call.left, gemm.left, dtype, gemm.rows, gemm.terms),
                beta.ctypes.data,
                *operand(call.result, gemm.result, written, gemm.rows, gemm.columns),
                gemm.batch,
                *how,
            )
