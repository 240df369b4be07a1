"""Hands a row-major batch of products to cuBLAS, which is column-major."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gpudsl.base.dtypes import F32, DType, is_half
from gpudsl.compiler.schedule.gpu.library import Gemm, Matrices
from gpudsl.interpreters.gpu.driver import Region

# cupy does not export this cublasMath_t. It rules out TF32 even where the environment asks for it.
PEDANTIC_MATH = 2
# Nor this one. Without it, cuBLAS may add the partial sums of a split product in the result's type.
NO_REDUCED_PRECISION = 16
DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}  # cudaDataType_t


class Blas:
    """cuBLAS with a private handle, so that `CUPY_TF32` or other code cannot set its math mode.

    It serves one stream. With a handle, and so a workspace, for each stream, and with atomics off
    as they are by default, cuBLAS repeats its results exactly.
    """

    def __init__(self, cublas: Any) -> None:
        self.cublas = cublas

    @cached_property
    def handle(self) -> int:
        """It belongs to the context that is current when it is first used."""
        return int(self.cublas.create())


class Product:
    """One call of cuBLAS, with all but its addresses worked out. `regions` has its three arrays.

    It cannot be part of a CUDA graph: cupy refuses to call cuBLAS while a stream is captured.
    """

    def __init__(self, blas: Blas, gemm: Gemm, regions: Sequence[Region]) -> None:
        self._blas, cublas, dtype = blas, blas.cublas, np.dtype(gemm.dtype)
        sums = F32 if is_half(dtype) else dtype
        # Double-precision tensor cores are exact, and pedantic mode would give them up.
        self._routine, self._mode = {
            "float32": (cublas.sgemmStridedBatched, PEDANTIC_MATH),
            "float64": (cublas.dgemmStridedBatched, cublas.CUBLAS_DEFAULT_MATH),
        }.get(dtype.name, (cublas.gemmStridedBatchedEx, NO_REDUCED_PRECISION))
        self._scalars = alpha, beta = np.array(1, sums), np.array(gemm.accumulate, sums)
        self._addresses: list[tuple[int, int, int]] = []  # Which argument, a place, and an offset.

        def operand(region: Region, matrices: Matrices, kind: DType, *shape: int) -> None:
            lines, width = shape[::-1] if matrices.transposed else shape
            offset = region.start + matrices.start * kind.itemsize
            self._addresses.append((len(arguments), region.place, offset))
            code = [DATA_TYPES[kind.name]] if is_half(dtype) else []
            # The leading dimension of one row means nothing, but cuBLAS checks it.
            pitch = matrices.pitch if lines > 1 else max(width, 1)
            arguments.extend([0, *code, pitch, matrices.batch_stride])

        # Read as column-major, each matrix is its own transpose, and (L R)' = R' L'.
        self._arguments = arguments = [
            cublas.CUBLAS_OP_T if x.transposed else cublas.CUBLAS_OP_N
            for x in (gemm.right, gemm.left)
        ]
        left, right, result = regions
        arguments += [gemm.columns, gemm.rows, gemm.terms, alpha.ctypes.data]
        operand(right, gemm.right, dtype, gemm.terms, gemm.columns)
        operand(left, gemm.left, dtype, gemm.rows, gemm.terms)
        arguments.append(beta.ctypes.data)
        operand(result, gemm.result, sums if gemm.widens else dtype, gemm.rows, gemm.columns)
        arguments.append(gemm.batch)
        if is_half(dtype):
            arguments += [cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT]

    def launch(self, words: Sequence[int]) -> None:
        """Queues it on cupy's current stream. `words` starts with the address of each place."""
        arguments, handle = self._arguments, self._blas.handle
        for position, place, offset in self._addresses:
            arguments[position] = words[place] + offset
        self._blas.cublas.setMathMode(handle, self._mode)
        self._routine(handle, *arguments)
