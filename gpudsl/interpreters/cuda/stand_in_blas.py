"""A stand-in for cuBLAS, which is closed and so has no kernel text to simulate.

It multiplies with NumPy. What it tests is the call: it takes raw addresses and column-major
matrices as cuBLAS does, and checks leading dimensions and bounds.
"""
# ruff: noqa: N802, N803

import ctypes

import numpy as np

from gpudsl.base.casting import Array

_INVALID_VALUE = 7
_INT_LIMIT = 1 << 31


class CUBLASError(RuntimeError):
    def __init__(self, status: int, text: str = "") -> None:
        super().__init__(text or f"cuBLAS error {status}")
        self.status = status


class _Gemm:
    """`?gemmStridedBatched` for one dtype."""

    def __init__(self, dtype: type[np.generic], live: dict[int, range]) -> None:
        self._dtype, self._live = np.dtype(dtype), live

    def __call__(
        self,
        handle: int,
        transa: int,
        transb: int,
        m: int,
        n: int,
        k: int,
        alpha: int,
        A: int,
        lda: int,
        strideA: int,
        B: int,
        ldb: int,
        strideB: int,
        beta: int,
        C: int,
        ldc: int,
        strideC: int,
        batchCount: int,
    ) -> None:
        if not all(0 <= x < _INT_LIMIT for x in (m, n, k, lda, ldb, ldc, batchCount)):
            raise CUBLASError(_INVALID_VALUE, "a size is negative or does not fit an int")
        a = self._matrices("A", A, (batchCount, m, k), transa, lda, strideA)
        b = self._matrices("B", B, (batchCount, k, n), transb, ldb, strideB)
        c = self._matrices("C", C, (batchCount, m, n), Cublas.CUBLAS_OP_N, ldc, strideC)
        if batchCount > 1 and not strideC:
            raise CUBLASError(_INVALID_VALUE, "the matrices of C overlap")
        scale, keep = (self._view(address, 1)[0] for address in (alpha, beta))
        with np.errstate(all="ignore"):
            product = scale * (a @ b)
            c[...] = product + keep * c if keep else product  # C is not read when beta is 0.

    def _view(self, address: int, count: int) -> Array:
        raw = (ctypes.c_char * (count * self._dtype.itemsize)).from_address(address)
        return np.frombuffer(memoryview(raw), self._dtype)

    def _matrices(
        self, name: str, address: int, shape: tuple[int, ...], op: int, leading: int, stride: int
    ) -> Array:
        """`op(X)`, of this shape, for the column-major `X` at `address`."""
        size = self._dtype.itemsize
        steps = (stride, leading, 1) if op else (stride, 1, leading)
        least = max(1, shape[2 if op else 1])
        if leading < least:
            raise CUBLASError(_INVALID_VALUE, f"ld{name.lower()} is {leading}, and under {least}")
        if 0 in shape:
            return np.empty(shape, self._dtype)
        count = 1 + sum((extent - 1) * step for extent, step in zip(shape, steps, strict=True))
        inside = any(
            address in allocation and address + count * size <= allocation.stop
            for allocation in self._live.copy().values()
        )
        if not inside or stride < 0 or address % size:
            raise CUBLASError(_INVALID_VALUE, f"{name} is out of bounds or not aligned")
        strides = [step * size for step in steps]
        return np.lib.stride_tricks.as_strided(self._view(address, count), shape, strides)


class Cublas:
    """`cupy.cuda.cublas`, over the allocations whose addresses are in `live`."""

    CUBLASError = CUBLASError
    CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_DEFAULT_MATH = 0, 1, 0

    def __init__(self, live: dict[int, range]) -> None:
        self.sgemmStridedBatched = _Gemm(np.float32, live)
        self.dgemmStridedBatched = _Gemm(np.float64, live)

    def create(self) -> int:
        return 1

    def setMathMode(self, handle: int, mode: int) -> None:
        pass
