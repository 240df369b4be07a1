"""Lowers attention for a GPU, and splits the keys of a few queries over it (flash-decoding).

    attention(s, v)    ->    parts = PartialAttention(s, v)    a softmax for each chunk of keys
                             sum(share(parts) * mean(parts))   a reduction over the chunks

A reduction has a fixed order, so the result does not depend on which block runs first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpudsl.base.dtypes import is_half
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.lower.contractions import contract
from gpudsl.compiler.lower.facts import behind_views
from gpudsl.compiler.lower.ops import Contraction
from gpudsl.compiler.schedule.attention import Attention, attending
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step, TensorType
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Map, View
from gpudsl.graph.rewrite import Rewriter

SHORTEST_CHUNK = 128  # Every chunk is a multiple of this, and so of every kernel's tile of keys.
_MOST_CHUNKS = 256  # One block merges that many quickly, and they fill any device's memory pipes.
_BLOCKS_PER_UNIT = 4  # Enough loads in flight to hide the latency of memory.
MOST_SPLIT_ROWS = 64  # One tile of queries.
_KEYS_PER_QUERY = 16  # At least, in a chunk. Its result is then small beside what it reads.
_TAIL = 4  # Columns for the largest score and the total weight, padded to keep rows aligned.
_NARROWED = "narrowed", True


@dataclass(frozen=True, slots=True)
class PartialAttention(Contraction):
    """For each chunk of keys and each query: its mean, its largest score and its total weight."""

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        (*leading, width), dtype = Contraction.result_type(self, operands)
        return (*leading, width + _TAIL), dtype


def lower_attention(spec: DeviceSpec, rewriter: Rewriter, step: Step) -> int:
    """The rule for a claimed attention."""
    op, steps, (scores, values) = attending(step), rewriter.steps, step.operands
    if _is_only_narrowed(rewriter.source, rewriter.position):
        op = replace(op, attributes=(*op.attributes, _NARROWED))
    chunk = _choose_chunk(spec, step, steps[values].shape[-2], steps[behind_views(steps, values)])
    if chunk is None:
        return contract(rewriter, step, op)
    split = PartialAttention(op.label, op.attributes, chunk, chain=op.chain, has_rows=op.has_rows)
    shape, dtype = split.result_type([steps[scores].type, steps[values].type])
    parts = rewriter.add(split, step.operands, shape, dtype)
    guarded = bool(dict(op.attributes)["guarded"])
    return rewriter.expand(partial(_merge, guarded=guarded), parts)[0]


def _choose_chunk(spec: DeviceSpec, result: Step, keys: int, values: Step) -> int | None:
    """The keys in each chunk, or None for no split. `values` are those before any broadcast."""
    *batch, rows, width = result.shape
    queries = math.prod(batch) * rows
    # Heads that share their keys and values may share a block too.
    heads = max(1, min(math.prod(batch), math.prod(values.shape) // (keys * width)))
    chunks = max(1, min(_BLOCKS_PER_UNIT * spec.units // heads, _MOST_CHUNKS))
    least = max(ceil_div(keys, chunks), _KEYS_PER_QUERY * queries // heads)
    chunk = min(ceil_div(least, SHORTEST_CHUNK) * SHORTEST_CHUNK, LONGEST_PRODUCT)
    # Two chunks are not worth a launch, but a lone query's kernel needs their axis.
    most_unsplit = chunk if queries == 1 else min(2 * chunk, LONGEST_PRODUCT)
    return chunk if rows <= MOST_SPLIT_ROWS and keys > most_unsplit else None


def _is_only_narrowed(graph: Graph, position: int) -> bool:
    """Whether every use of a step rounds it to a half type."""
    same = {position}
    for user, (op, operands, _, dtype) in enumerate(graph.steps[position + 1 :], position + 1):
        if same.isdisjoint(operands) or (op == Map("cast") and is_half(dtype)):
            continue
        if not isinstance(op, View):
            return False
        same.add(user)
    return same.isdisjoint(graph.outputs)


def _merge(parts: Node, *, guarded: bool) -> list[Node]:
    *leading, columns = parts.shape
    width, every = columns - _TAIL, list(map(range, leading))
    means, maxima, totals = (
        node.take_ranges(parts, [*every, own])
        for own in (range(width), range(width, width + 1), range(width + 1, width + 2))
    )
    top = node.reduce("max", maxima, (0,))
    exponents = apply("where", apply("equal", maxima, top), 0, apply("subtract", maxima, top))
    weights = apply("multiply", totals, apply("exp", exponents))
    total = node.reduce("sum", weights, (0,))
    divisor = apply("maximum", total, 0.5)  # The total is 0, or at least 1.
    if not guarded:
        fails = apply("bitwise_or", apply("equal", top, math.inf), apply("equal", total, 0))
        divisor = apply("where", fails, node.constant(parts.dtype.type(np.nan)), divisor)
    merged = node.reduce("sum", apply("multiply", means, apply("divide", weights, divisor)), (0,))
    return [node.reshape(merged, merged.shape[1:])]


def is_partial(kernel: k.Kernel, attn: Attention) -> bool:
    """Whether each row of the result is followed by its largest score and its total weight."""
    return isinstance(attn.contraction(kernel), PartialAttention)


def is_narrowed(kernel: k.Kernel, attn: Attention) -> bool:
    """Whether the result is only ever used after rounding to a half type."""
    return _NARROWED in attn.contraction(kernel).attributes


def without_tail(kernel: k.Kernel, attn: Attention) -> k.Kernel:
    """The kernel with only the columns that the values have."""
    axes = list(kernel.axes)
    if is_partial(kernel, attn):
        axes[attn.column] = axes[attn.column]._replace(extent=axes[attn.column].extent - _TAIL)
    return kernel._replace(axes=tuple(axes))
