"""Chooses among the GPU's kernels for convolutions. None of them stores windows or padding."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.hardware import TINY, CodegenTarget, PastLimitError
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.lower.contractions import hoist_reshape
from gpudsl.compiler.lower.facts import half_operands, widened_halves
from gpudsl.compiler.schedule.convolution import (
    Geometry,
    can_contract,
    contract,
    find_convolution,
    flat_operands,
    geometry_of,
)
from gpudsl.compiler.schedule.gpu.direct_convolution import DirectConvolution
from gpudsl.compiler.schedule.gpu.folded_batch import FoldedProduct, is_pointwise
from gpudsl.compiler.schedule.gpu.implicit_gemm import ImplicitGemm, TransposedGemm
from gpudsl.compiler.schedule.gpu.matmul import TiledProduct
from gpudsl.compiler.schedule.gpu.matrix_units import SimdgroupMatrices, TensorCores, ThreadTiles
from gpudsl.compiler.schedule.gpu.split_reductions import split_k
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step, is_call
from gpudsl.graph.primitives import Reduce
from gpudsl.graph.rewrite import Rewriter

# With no more filters in a group, or fewer terms, most of the smallest tile would be padding.
_MOST_DIRECT_FILTERS, _FEWEST_TILED_TERMS = 8, 16
# A prologue runs for each window that an element is in. Fusion lets it repeat the work of a trip
# through scratch, and a trip through a GPU's memory, which is the alternative, costs 5 times that.
# Halves are cheaper to store, and are converted around each operation.
_PROLOGUE_WEIGHT, _HALF_PROLOGUE_WEIGHT = 1 / 5, 1 / 2
# With fewer sums for each multiprocessor, most of the device is idle. One thread, or one tile, then
# takes no more terms than this, since a general reduction or a split product would share them out.
_FEWEST_SUMS, _MOST_IDLE_DIRECT_TERMS, _MOST_IDLE_TILED_TERMS = 128, 256, 4096


def specialists(target: CodegenTarget) -> list[Specialist[Routine]]:
    """The specialist for `convolution` and `transposed_convolution`."""
    claims, lower = partial(_claims, target=target), partial(_lower, target=target)
    emit, unchecked = partial(_emit, target=target), partial(_terms_on_tensor_cores, target=target)
    return [Specialist(claims, lower, emit, unchecked_terms=unchecked)]


def _terms_on_tensor_cores(steps: Sequence[Step], step: Step, target: CodegenTarget) -> int:
    if target.spec.matrix_unit != "mma" or not half_operands(steps, step):
        return 0
    geometry = geometry_of(steps, step)
    return min(geometry.channels * geometry.taps, TensorCores.run)


def _claims(graph: Graph, step: Step, target: CodegenTarget) -> bool:
    """With only a few windows in all, a product of a matrix and vectors does better."""
    if not (is_call(step, "convolution") or is_call(step, "transposed_convolution")):
        return False
    geometry = _split(step, geometry_of(graph.steps, step), target)
    windows = geometry.batch * math.prod(step.shape[3:])
    if windows * geometry.groups * geometry.outputs < _FEWEST_SUMS * target.spec.units:
        most = _MOST_IDLE_TILED_TERMS if _is_tiled(geometry) else _MOST_IDLE_DIRECT_TERMS
        if geometry.channels * geometry.taps > most:
            return False
    return windows > TINY and can_contract(graph, step, geometry)


def _is_tiled(geometry: Geometry) -> bool:
    terms = geometry.channels * (1 if geometry.transposed else geometry.taps)
    return geometry.outputs > _MOST_DIRECT_FILTERS and terms >= _FEWEST_TILED_TERMS


def _split(step: Step, geometry: Geometry, target: CodegenTarget) -> Geometry:
    """Split-K, for long sums with too few results to fill the device. Each chunk is a group."""
    channels, terms = geometry.channels, geometry.channels * geometry.taps
    if geometry.groups > 1 or not terms:
        return geometry
    most = min(terms // split_k(math.prod(step.shape), terms, target), channels)
    chunks = next((n for n in range(most, 1, -1) if channels % n == 0), 1)
    return geometry._replace(groups=chunks, channels=channels // chunks)


def _lower(rewriter: Rewriter, step: Step, target: CodegenTarget) -> int:
    steps, (images, _) = rewriter.steps, rewriter.source.steps[rewriter.position].operands
    geometry = _split(step, geometry_of(steps, step), target)
    batch, groups, outputs, channels, sweeps, _ = geometry
    shape = batch, groups, channels, math.prod(sweep.length for sweep in sweeps)
    x, w = hoist_reshape(rewriter, images, shape), step.operands[1]
    if is_split := groups > step.shape[1]:
        window = steps[w].shape[3:]  # Flattening it after the transpose would store the filters.
        each = (channels, *window) if geometry.transposed else (channels * math.prod(window),)
        w = rewriter.reshape(w, (outputs, groups, *each))
        (w,) = rewriter.expand(lambda w: [node.transpose(w, (1, 0, *range(2, len(w.shape))))], w)
    uses = geometry.taps * geometry.slots / math.prod(sweep.stride for sweep in sweeps)
    weight = _PROLOGUE_WEIGHT if widened_halves(steps, x) is None else _HALF_PROLOGUE_WEIGHT
    operands = flat_operands(rewriter, x, w, geometry)
    each_group = step._replace(shape=(batch, groups, *step.shape[2:]))
    sums = contract(rewriter, each_group, operands, geometry, repeats=max(2, uses * weight))
    return rewriter.add(Reduce("sum", (1,)), [sums], step.shape, step.dtype) if is_split else sums


def _emit(kernel: Kernel, target: CodegenTarget) -> Routine | None:
    found = find_convolution(kernel)
    if found is None:
        return None
    mixin = FoldedProduct if is_pointwise(kernel, found) else ImplicitGemm
    for unit in _units(found.geometry, target):
        emitter = _mixed(TransposedGemm if found.geometry.transposed else mixin, unit)
        with suppress(PastLimitError):  # The direct kernel needs no shared memory.
            if routine := emitter.emit(kernel, target):
                return routine
    return DirectConvolution(kernel, target, found).finish("convolution")


def _units(geometry: Geometry, target: CodegenTarget) -> Iterator[type[TiledProduct]]:
    """The matrix units to try, best first."""
    if not _is_tiled(geometry):
        return
    if target.spec.matrix_unit:
        yield TensorCores if target.spec.matrix_unit == "mma" else SimdgroupMatrices
    yield ThreadTiles


@cache
def _mixed(mixin: type[FoldedProduct], unit: type[TiledProduct]) -> type[FoldedProduct]:
    return type(mixin.__name__ + unit.__name__, (mixin, unit), {})
