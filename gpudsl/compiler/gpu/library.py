"""The specialist that hands a large product to the vendor's BLAS."""

from typing import NamedTuple

from gpudsl.graph.dtypes import DType


class Matrices(NamedTuple):
    """Where a batch of matrices lies in a buffer, counted in elements.

    Element `[b, i, j]` is at `start + b * batch_stride + i * pitch + j`. In one that is
    `transposed`, `i` and `j` change places.
    """

    start: int
    batch_stride: int
    pitch: int
    transposed: bool


class Gemm(NamedTuple):
    """`result[b] = left[b] @ right[b]`, or `+=` with `accumulate`. `result` is not transposed."""

    dtype: DType
    batch: int
    rows: int
    columns: int
    terms: int
    left: Matrices
    right: Matrices
    result: Matrices
    accumulate: bool
