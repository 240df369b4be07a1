"""The `blas` specialist: turns a large matmul into GEMM calls for the vendor's library."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gpudsl.base.dtypes import F16, F32, F64, DType, is_half
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.indices import ZERO, is_flat, offset_of, through_view
from gpudsl.compiler.hardware import CodegenTarget, DeviceSpec
from gpudsl.compiler.lower.contractions import contract
from gpudsl.compiler.lower.facts import ROUNDS, WIDENS, half_operands, is_expanded
from gpudsl.compiler.lower.library_calls import Job
from gpudsl.compiler.lower.ops import Contraction
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.matmul import (
    LONGEST_PRODUCT,
    claims_matmul,
    find_product,
    terms_up_to,
)
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Attributes, Broadcast, Reshape, Slice, Transpose
from gpudsl.graph.rewrite import Rewriter

# The library may add a call's terms serially, so a longer inner axis is split to bound the error.
TERMS_IN_A_CALL = 4096
# A result that is rounded to a half type cannot be added to. Tensor cores add 16 terms at once, so
# the error of this many is still under a quarter of that rounding.
_TERMS_IN_A_ROUNDED_CALL = 16384

# Below these, the launches and memory traffic of the unfused work around it outweigh its speed.
_SHORTEST_SIDE, _LEAST_WORK = 64, 512**3
# With fewer terms, tensor cores finish a product in less time than it takes to store its result.
# So the `mma` kernel is as fast, and saves the epilogue's trip through memory.
_FEWEST_HALF_TERMS = 256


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
    """`result[b] = left[b] @ right[b]`, or `+=` with `accumulate`. `result` is not transposed.

    Halves are summed in float32. The result has the operands' `dtype`, or float32 if it `widens`.
    """

    dtype: DType
    batch: int
    rows: int
    columns: int
    terms: int
    left: Matrices
    right: Matrices
    result: Matrices
    accumulate: bool
    widens: bool = False


class LibraryRoutine(NamedTuple):
    """A kernel as library calls. `buffers` are its numbers for two operands and the result."""

    calls: tuple[Gemm | Job, ...]
    buffers: tuple[int, int, int]
    emitter: str = "blas"

    def __str__(self) -> str:
        return "\n".join(map(str, self.calls))


def specialists(target: CodegenTarget) -> list[Specialist[LibraryRoutine]]:
    """The `blas` specialist, if the device has such a library."""
    if not target.spec.blas:
        return []
    claims, lower = partial(_claims, target.spec), partial(_lower, target.spec)
    emit, run = partial(_emit, target.spec), partial(terms_up_to, TERMS_IN_A_CALL)
    return [Specialist(claims, lower, emit, unchecked_terms=run)]


def _takes_half(spec: DeviceSpec, dtype: DType) -> bool:
    return spec.half_blas and is_half(dtype) and (dtype == F16 or spec.matrix_unit == "mma")


def _reads_halves(spec: DeviceSpec, steps: Sequence[Step], step: Step) -> bool:
    """Whether the library would itself widen the operands of a product."""
    halves = half_operands(steps, step)
    return bool(halves) and _takes_half(spec, steps[halves[0]].dtype)


def _claims(spec: DeviceSpec, graph: Graph, step: Step) -> bool:
    """Whether this is a product that the library can do, and faster than a fused kernel."""
    steps = graph.steps
    if not claims_matmul(graph, step):
        return False
    terms, widens = steps[step.operands[0]].shape[-1], _reads_halves(spec, steps, step)
    if spec.matrix_unit == "mma" and (halves := half_operands(steps, step)):
        is_packed = any(is_expanded(steps, x) for x in halves)
        if is_packed or not widens or terms < _FEWEST_HALF_TERMS:
            return False
    return _is_large(step.dtype, step.shape, terms) and all(
        _is_addressable(steps, x, widens) for x in step.operands
    )


def _is_addressable(steps: Sequence[Step], operand: int, widens: bool) -> bool:
    """Whether an operand's views leave it one evenly spaced batch of matrices in its buffer."""
    step = steps[operand]
    axes = [Axis(size, None) for size in step.shape]
    *batch, down, across = range(len(axes))
    index = tuple(Affine.of(n) if size > 1 else ZERO for n, size in enumerate(step.shape))
    while step.operands:
        source = steps[step.operands[0]]
        is_view = isinstance(step.op, Broadcast | Transpose | Slice)
        if isinstance(step.op, Reshape) or (is_view and not is_flat(index, step.shape)):
            index = through_view(step, source.shape, index, axes)
        elif is_view or not (widens and step.dtype == F32):
            break
        step = source
    offset, batch = offset_of(index, step.shape), [x for x in batch if axes[x].extent > 1]
    for outer, inner in itertools.pairwise(batch):
        if offset.stride(outer) != offset.stride(inner) * axes[inner].extent:
            return False
    return _matrices(axes, offset, batch[-1:], down, across) is not None


def _lower(spec: DeviceSpec, rewriter: Rewriter, step: Step) -> int:
    attributes: Attributes = ()
    if _reads_halves(spec, rewriter.steps, step):
        may_round = rewriter.steps[step.operands[0]].shape[-1] <= _TERMS_IN_A_ROUNDED_CALL
        attributes = (WIDENS, ROUNDS) if may_round else (WIDENS,)
    return contract(rewriter, step, Contraction(attributes=attributes, isolated=True))


def _is_large(dtype: DType, shape: Sequence[int], terms: int) -> bool:
    return (
        dtype in (F32, F64)
        and min(*shape[-2:], terms) >= _SHORTEST_SIDE
        and terms <= LONGEST_PRODUCT
        and math.prod(shape) * terms >= _LEAST_WORK
    )


def _emit(spec: DeviceSpec, kernel: k.Kernel) -> LibraryRoutine | None:
    """The calls for a kernel that is one large product of matrices in buffers, or None."""
    product, values = find_product(kernel), kernel.values
    if product is None or len(kernel.grid) > 3 or len(kernel.writes) != 1:
        return None

    def uncast(value_id: int) -> int:
        op, operands, _ = values[value_id]
        return operands[0] if op == k.Apply("cast") else value_id

    value_id, _, _, row, column, inner = product
    (write,), sums = kernel.writes, values[value_id].dtype
    (a, _, dtype), (b, _, other) = (values[uncast(x)] for x in (product.left, product.right))
    if not (isinstance(a, k.Read) and isinstance(b, k.Read) and uncast(write.value) == value_id):
        return None
    written, shape = values[write.value].dtype, [kernel.axes[axis].extent for axis in kernel.grid]
    is_taken = dtype == sums or (sums == F32 and _takes_half(spec, dtype))
    if not is_taken or dtype != other or written not in (dtype, sums):
        return None
    terms, _, _, _, limit = kernel.axes[inner]
    if written != sums and terms > _TERMS_IN_A_ROUNDED_CALL:
        return None
    batch = kernel.grid[:-2]
    left = _matrices(kernel.axes, a.offset, batch, row, inner)
    right = _matrices(kernel.axes, b.offset, batch, inner, column)
    result = _matrices(kernel.axes, write.offset, batch, row, column)
    if limit or not (left and right and result and _is_large(sums, shape, terms)):
        return None
    if max(*shape, left.pitch, right.pitch) >= 2**31:  # The library's integers have 32 bits.
        return None
    run = TERMS_IN_A_CALL if written == sums else terms
    calls = tuple(
        Gemm(
            dtype,
            math.prod(shape[:-2]),
            shape[-2],
            shape[-1],
            min(run, terms - first),
            left._replace(start=left.start + first * a.offset.stride(inner)),
            right._replace(start=right.start + first * b.offset.stride(inner)),
            result,
            accumulate=first > 0,
            widens=written != dtype,
        )
        for first in range(0, terms, run)
    )
    return LibraryRoutine(calls, (a.buffer, b.buffer, write.buffer))


def _matrices(
    axes: Sequence[Axis], offset: Affine, batch: Sequence[int], down: int, across: int
) -> Matrices | None:
    """How BLAS can address the matrices at `offset`, or None if it cannot."""
    batch_stride = sum(map(offset.stride, batch))
    for transposed, (line, adjacent) in [(False, (down, across)), (True, (across, down))]:
        pitch = offset.stride(line)
        if offset.stride(adjacent) == 1 and pitch >= axes[adjacent].extent:
            matrices = Matrices(offset.constant, batch_stride, pitch, transposed)
            return matrices if batch_stride >= 0 else None
    return None
