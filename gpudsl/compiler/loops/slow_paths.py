"""Slow paths: bulky code that few vectors need, such as the exact reduction of a huge angle.

On a CPU each is outlined: a kernel has one cold subroutine for it, however many times it is used,
and that loops over the lanes however far they are unrolled. A GPU's compiler is given it inline.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

from gpudsl.base.dtypes import DType
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Builder, Term

SlowPath: TypeAlias = Callable[..., Sequence[Term]]


def corrected(
    results: Sequence[Term],
    is_needed: Term,
    slow_path: SlowPath,
    *operands: Term,
    is_vectorised: bool = True,
) -> list[Term]:
    """`results`, or `slow_path(*results, *operands)` if the one-lane bool `is_needed` holds.

    `slow_path` is a pure, lane-wise function at the top of a module. Unless it `is_vectorised`, it
    is given one lane at a time.
    """
    b, lanes = is_needed.builder, results[0].lanes
    state, terms = list(map(Accumulator, results)), [*results, *operands]
    with b.when(is_needed):
        if b.vector_bytes is None:
            new = slow_path(*map(b.pin, terms))  # Pinned, or the builder would hoist the work.
        else:
            dtypes = tuple(x.dtype for x in terms)
            width = b.vector_bytes // max(x.itemsize for x in dtypes) if is_vectorised else 1
            width = min(width, lanes & -lanes)
            arrays = tuple(b.private(x, lanes, key=("slow path", k)) for k, x in enumerate(dtypes))
            places = [b.access(array, b.literal(0)) for array in arrays]
            for place, term in zip(places, terms, strict=True):
                b.store(place, term.splat(lanes))
            b.emit(ir.Call(_subroutine(slow_path, dtypes, lanes, width), arrays))
            new = [b.load(places[k], x.dtype, lanes) for k, x in enumerate(results)]
        for accumulator, value in zip(state, new, strict=True):
            accumulator.set(value)
    return [accumulator.get() for accumulator in state]


@cache
def _subroutine(
    slow_path: SlowPath, dtypes: tuple[DType, ...], lanes: int, width: int
) -> ir.Subroutine:
    """Applies `slow_path` to arrays of `lanes`, `width` at a time. Results overwrite the first."""
    b = Builder()
    with b.loop(0, lanes, width) as first:
        places = [b.access(ir.Buffer(k), first) for k in range(len(dtypes))]
        terms = [b.load(place, dtype, width) for place, dtype in zip(places, dtypes, strict=True)]
        for place, result in zip(places, slow_path(*terms), strict=False):
            b.store(place, result)
    name = ".".join(map(str, (slow_path.__name__.strip("_"), *dtypes, lanes, width)))
    return ir.Subroutine(name, b.finish(1, name).body)
