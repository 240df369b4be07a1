"""The GPU's attention specialists: which attentions they take, and which kernel each one gets."""

import math
from functools import partial

from gpudsl.base.dtypes import F32, F64
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.schedule.attention import Attention, attention_specialists
from gpudsl.compiler.schedule.attention_pattern import Heads
from gpudsl.compiler.schedule.gpu.attention.decoding import Decoding
from gpudsl.compiler.schedule.gpu.attention.lowering import (
    MOST_SPLIT_ROWS,
    SHORTEST_CHUNK,
    lower_attention,
    without_tail,
)
from gpudsl.compiler.schedule.gpu.attention.simdgroups import SimdgroupMatrices
from gpudsl.compiler.schedule.gpu.attention.tensor_cores import TensorCores
from gpudsl.compiler.schedule.gpu.attention.thread_tiles import SHARED_BYTES, SIDE, ThreadTiles
from gpudsl.compiler.schedule.gpu.general import emit_general
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT
from gpudsl.graph.graph import Step

_FEWEST_KEYS = 64  # For few queries. With fewer, most of a block would be idle.


class _Heads(Heads):
    """Also takes under `fewest_rows` queries, and any number of keys that will be split."""

    def fit(self, result: Step, keys: int) -> bool:
        if result.shape[-2] >= self.fewest_rows:
            return super().fit(result, keys)
        # A kernel needs an axis besides its columns. That of the chunks will do.
        fewest = _FEWEST_KEYS if math.prod(result.shape[:-1]) > 1 else 2 * SHORTEST_CHUNK
        is_narrow = result.shape[-1] * result.dtype.itemsize <= self.widest_bytes
        return result.dtype in (F32, F64) and is_narrow and keys >= fewest

    def admit(self, result: Step, keys: int, depth: int) -> bool:
        is_split = (
            self.fewest_rows <= result.shape[-2] <= MOST_SPLIT_ROWS and keys > LONGEST_PRODUCT
        )
        in_chunks = is_split and super().admit(result, LONGEST_PRODUCT, depth)
        return in_chunks or super().admit(result, keys, depth)


def emit_attention(kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
    """The routine for a kernel built around an attention, or None for any other."""
    if (found := Attention.find(kernel)) is None:
        return None
    kernel, attn = found.with_rows(without_tail(kernel, found))
    emitters = TensorCores, SimdgroupMatrices, Decoding, ThreadTiles
    emitter = next(x for x in emitters if x.accepts(kernel, target, attn))
    return emitter(kernel, target, attn).routine()


def _emit_one_row(kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
    """The routine for stored scores of a single query, which are no product to tile."""
    products = (op.contraction for op, _, _ in kernel.values if isinstance(op, k.Fold))
    is_one_row = any(op and op.chain == "producer" and not op.has_rows for op in products)
    return emit_general(kernel, target) if is_one_row else None


def specialists(target: CodegenTarget) -> list[Specialist[ir.Routine]]:
    """The attention specialists of a device, if it has room for any head."""
    if target.spec.most_threads < SIDE**2 or target.spec.shared_bytes < SHARED_BYTES:
        return []
    heads = _Heads(widest_bytes=1 << 10, fewest_rows=SIDE)
    attend, score = attention_specialists(heads, partial(emit_attention, target=target))
    return [
        attend._replace(lower=partial(lower_attention, target.spec)),
        score._replace(emit=partial(_emit_one_row, target=target)),
    ]
