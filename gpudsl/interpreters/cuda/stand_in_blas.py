"""A stand-in for cuBLAS, which is closed and so has no kernel text to simulate.

It multiplies with NumPy. What it tests is the call: it takes raw addresses and column-major
matrices as cuBLAS does, and checks leading dimensions and bounds. Each product may write its
handle's workspace, so two streams that share a handle race.
"""
# ruff: noqa: N802, N803

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import F16, F32, F64, DType, as_dtype
from gpudsl.interpreters.cuda.stand_in_objects import host_bytes
from gpudsl.interpreters.cuda.stand_in_races import History
from gpudsl.interpreters.cuda.stand_in_streams import Queue

_INVALID_VALUE, _NOT_SUPPORTED = 7, 15
_INT_LIMIT = 1 << 31


class CUBLASError(RuntimeError):
    def __init__(self, status: int, text: str = "") -> None:
        super().__init__(text or f"cuBLAS error {status}")
        self.status = status


class _Operand(NamedTuple):
    address: int
    dtype: DType
    leading: int
    stride: int


class Cublas:
    """`cupy.cuda.cublas`, over the allocations in `live`. cupy calls it on the current stream."""

    CUBLASError = CUBLASError
    CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_DEFAULT_MATH = 0, 1, 0
    CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT = 68, -1

    def __init__(self, live: dict[int, range], current_stream: Callable[[], Queue]) -> None:
        self._live, self._current_stream = live, current_stream
        self._workspaces: list[History] = []  # By handle.
        self.sgemmStridedBatched = partial(self._of_one_type, F32)
        self.dgemmStridedBatched = partial(self._of_one_type, F64)

    def create(self) -> int:
        self._workspaces.append(workspace := History("the workspace of a cuBLAS handle"))
        return self._workspaces.index(workspace)

    def setMathMode(self, handle: int, mode: int) -> None:
        pass

    # fmt: off
    def _of_one_type(
        self, dtype: DType, handle: int, transa: int, transb: int, m: int, n: int, k: int,
        alpha: int, A: int, lda: int, strideA: int, B: int, ldb: int, strideB: int,
        beta: int, C: int, ldc: int, strideC: int, batchCount: int,
    ) -> None:
        a, b = _Operand(A, dtype, lda, strideA), _Operand(B, dtype, ldb, strideB)
        c = _Operand(C, dtype, ldc, strideC)
        sizes = batchCount, m, n, k
        self._multiply(handle, dtype, (transa, transb), sizes, (alpha, beta), (a, b, c))

    def gemmStridedBatchedEx(
        self, handle: int, transa: int, transb: int, m: int, n: int, k: int,
        alpha: int, A: int, Atype: int, lda: int, strideA: int,
        B: int, Btype: int, ldb: int, strideB: int,
        beta: int, C: int, Ctype: int, ldc: int, strideC: int,
        batchCount: int, computeType: int, algo: int,
    ) -> None:
        types = {0: F32, 2: F16, 14: as_dtype("bfloat16")}
        is_known = Atype in types and computeType == self.CUBLAS_COMPUTE_32F
        if not is_known or Btype != Atype or Ctype not in (0, Atype):
            raise CUBLASError(_NOT_SUPPORTED)
        a, b = _Operand(A, types[Atype], lda, strideA), _Operand(B, types[Btype], ldb, strideB)
        c = _Operand(C, types[Ctype], ldc, strideC)
        sizes = batchCount, m, n, k
        self._multiply(handle, F32, (transa, transb), sizes, (alpha, beta), (a, b, c))
    # fmt: on

    def _multiply(
        self,
        handle: int,
        sums: DType,
        operations: tuple[int, int],
        sizes: tuple[int, int, int, int],
        scalars: tuple[int, int],
        operands: tuple[_Operand, _Operand, _Operand],
    ) -> None:
        batch, m, n, k = sizes
        if not all(0 <= x < _INT_LIMIT for x in (*sizes, *(x.leading for x in operands))):
            raise CUBLASError(_INVALID_VALUE, "a size is negative or does not fit an int")
        shapes = (batch, m, k), (batch, k, n), (batch, m, n)
        a, b, c = map(self._matrices, "ABC", operands, shapes, (*operations, self.CUBLAS_OP_N))
        if batch > 1 and not operands[2].stride:
            raise CUBLASError(_INVALID_VALUE, "the matrices of C overlap")
        scale, keep = (host_bytes(address, sums.itemsize).view(sums)[0] for address in scalars)

        def multiply() -> None:
            with np.errstate(all="ignore"):
                product = scale * (a.astype(sums) @ b.astype(sums))
                c[...] = product + keep * c if keep else product  # C is not read when beta is 0.

        *factors, result = (x.address for x in operands)
        queue, what = self._current_stream(), f"a cuBLAS product of {m} by {n} by {k}"
        with queue._device._lock:
            operation = queue._submit(what, multiply, reads=factors, writes=[result])
            self._workspaces[handle].access(operation, is_write=True)

    def _matrices(self, name: str, operand: _Operand, shape: tuple[int, ...], op: int) -> Array:
        """`op(X)`, of this shape, for the column-major `X`."""
        address, dtype, leading, stride = operand
        steps = (stride, leading, 1) if op else (stride, 1, leading)
        least, size = max(1, shape[2 if op else 1]), dtype.itemsize
        if leading < least:
            raise CUBLASError(_INVALID_VALUE, f"ld{name.lower()} is {leading}, and under {least}")
        if 0 in shape:
            return np.empty(shape, dtype)
        count = 1 + sum((extent - 1) * step for extent, step in zip(shape, steps, strict=True))
        inside = any(
            address in allocation and address + count * size <= allocation.stop
            for allocation in self._live.copy().values()
        )
        if not inside or stride < 0 or address % size:
            raise CUBLASError(_INVALID_VALUE, f"{name} is out of bounds or not aligned")
        strides = [step * size for step in steps]
        return np.ndarray(shape, dtype, host_bytes(address, count * size), strides=strides)
