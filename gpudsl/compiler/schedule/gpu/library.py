"""The `blas` specialist: turns a large matmul into GEMM calls for the vendor's library."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import F32, F64, DType
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.schedule.gpu.matrix_units import claims_halves
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.matmul import (
    LONGEST_PRODUCT,
    claims_matmul,
    find_product,
    lower_library_matmul,
)
from gpudsl.graph.graph import Graph, Step

# The library may add a call's terms serially, so a longer inner axis is split to bound the error.
TERMS_IN_A_CALL = 4096

# Below these, the launches and memory traffic of the unfused work around it outweigh its speed.
_SHORTEST_SIDE, _LEAST_WORK = 64, 512**3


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


class LibraryRoutine(NamedTuple):
    """A kernel as GEMM calls. `buffers` are the kernel's numbers for left, right and result."""

    calls: tuple[Gemm, ...]
    buffers: tuple[int, int, int]
    emitter: str = "blas"

    def __str__(self) -> str:
        return "\n".join(map(str, self.calls))


def specialists(target: CodegenTarget) -> list[Specialist[LibraryRoutine]]:
    """The `blas` specialist, if the device has such a library."""
    blas = Specialist(claims_large, lower_library_matmul, emit_library)
    return [blas._replace(unchecked_terms=TERMS_IN_A_CALL)] if target.spec.blas else []


def claims_large(graph: Graph, step: Step) -> bool:
    """Whether this is a product that the library would do faster than a fused kernel."""
    if not claims_matmul(graph, step) or claims_halves(graph, step):
        return False
    return _is_large(step.dtype, step.shape, graph.steps[step.operands[0]].shape[-1])


def _is_large(dtype: DType, shape: Sequence[int], terms: int) -> bool:
    return (
        dtype in (F32, F64)
        and min(*shape[-2:], terms) >= _SHORTEST_SIDE
        and terms <= LONGEST_PRODUCT
        and math.prod(shape) * terms >= _LEAST_WORK
    )


def emit_library(kernel: k.Kernel) -> LibraryRoutine | None:
    """The calls for a kernel that is one large product of matrices in buffers, or None."""
    product = find_product(kernel)
    if product is None or len(kernel.grid) > 3:
        return None
    if [write.value for write in kernel.writes] != [product.result]:
        return None
    value_id, _, _, row, column, inner = product
    shape, dtype = [kernel.axes[axis].extent for axis in kernel.grid], kernel.values[value_id].dtype
    terms, _, _, _, limit = kernel.axes[inner]
    a, b = (kernel.values[operand].op for operand in (product.left, product.right))
    if not (isinstance(a, k.Read) and isinstance(b, k.Read)):
        return None
    (write,) = kernel.writes
    left = _matrices(kernel, a.offset, row, inner)
    right = _matrices(kernel, b.offset, inner, column)
    result = _matrices(kernel, write.offset, row, column)
    if limit or not (left and right and result and _is_large(dtype, shape, terms)):
        return None
    if max(*shape, left.pitch, right.pitch) >= 2**31:  # The library's integers have 32 bits.
        return None
    calls = tuple(
        Gemm(
            dtype,
            math.prod(shape[:-2]),
            shape[-2],
            shape[-1],
            min(TERMS_IN_A_CALL, terms - first),
            left._replace(start=left.start + first * a.offset.stride(inner)),
            right._replace(start=right.start + first * b.offset.stride(inner)),
            result,
            accumulate=first > 0,
        )
        for first in range(0, terms, TERMS_IN_A_CALL)
    )
    return LibraryRoutine(calls, (a.buffer, b.buffer, write.buffer))


def _matrices(kernel: k.Kernel, offset: Affine, down: int, across: int) -> Matrices | None:
    """How BLAS can address the matrices at `offset`, or None if it cannot."""
    batch_stride = sum(map(offset.stride, kernel.grid[:-2]))
    for transposed, (line, adjacent) in [(False, (down, across)), (True, (across, down))]:
        pitch = offset.stride(line)
        if offset.stride(adjacent) == 1 and pitch >= kernel.axes[adjacent].extent:
            matrices = Matrices(offset.constant, batch_stride, pitch, transposed)
            return matrices if batch_stride >= 0 else None
    return None
