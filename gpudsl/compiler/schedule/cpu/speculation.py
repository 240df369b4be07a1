"""Speculative reads on a CPU: a vector is loaded whole unless it reaches outside its buffer."""

from gpudsl.base.dtypes import I64, U64, DType
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import EmitterContext


def speculative_read(context: EmitterContext, value_id: int, op: k.Read, dtype: DType) -> Term:
    """Loads the lanes that lie within the buffer."""
    b, vector, key = context.builder, context.vector, ("speculative", value_id)
    assert op.size is not None
    memory, first = context.buffer_pointer(op.buffer), context.position(op.offset, key)
    last_element = b.size(("last", op.buffer), op.size - 1)

    def clamped(offset: Term) -> Term:
        inside = offset.bitcast(U64).apply("min", last_element.bitcast(U64)).bitcast(I64)
        return b.load(b.access(memory, inside), dtype, 1)

    if vector is None or not (stride := op.offset.stride(vector.axis)):
        return clamped(first)
    step, count = (
        context.lane_stride(stride),
        b.literal(vector.lanes) if vector.count is None else vector.count,
    )
    ends = first, first + step * (count - 1)
    if step.known is None:
        low, high = ends[0].apply("min", ends[1]), ends[0].apply("max", ends[1])
    else:
        low, high = ends if stride > 0 else ends[::-1]
    # One unsigned comparison tests both ends. What it compares with is the same for each vector.
    room = last_element + 1 - (abs(step) * (count - 1))
    is_inside = low.bitcast(U64) < room.apply("max", 0).bitcast(U64)
    result = Accumulator(context.zero(dtype).splat(vector.lanes))
    with b.when(is_inside):
        result.set(b.load(b.access(memory, first, step, vector.count), dtype, vector.lanes))
    with b.when(is_inside ^ 1), b.when((b.pin(high) >= 0) & (b.pin(low) <= last_element)):
        lanes = b.private(dtype, vector.lanes)
        with b.loop(0, count) as lane:
            b.store(b.access(lanes, lane), clamped(first + step * lane))
        result.set(b.load(b.access(lanes, b.literal(0)), dtype, vector.lanes))
    return result.get()
