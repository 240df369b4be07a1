"""Lowers a Fourier transform of short rows to a `Rowwise` step, by mixed-radix decimation in time.

The routine's operands are the real and the imaginary parts, then the place of each element in
digit-reversed order, and then the roots of unity with their parts interleaved. So is its result.
"""

import math
from dataclasses import dataclass

from gpudsl.base.dtypes import I32
from gpudsl.compiler.lower.ops import RowRoutine, Rowwise
from gpudsl.graph.expressions import Expr, concatenate, iota, on_nodes
from gpudsl.graph.fourier import factors, positions, root_parts
from gpudsl.graph.graph import Graph, Step, is_call
from gpudsl.graph.rewrite import Rewriter
from gpudsl.passes.complex_numbers import PLANAR

_SHORTEST = 5  # The definition of a shorter transform unrolls, and fuses with anything.


@dataclass(frozen=True, slots=True)
class Butterflies(RowRoutine):
    """A stage for each of `radices` in turn. The first combines neighbours, and has no twiddles."""

    radices: tuple[int, ...]

    @property
    def length(self) -> int:
        """That of the transform."""
        return math.prod(self.radices)

    @property
    def name(self) -> str:
        return "fft"


def short_rows(graph: Graph, step: Step) -> tuple[int, int] | None:
    """If `step` is a transform that butterflies can do: how many rows it has, and their length."""
    if not is_call(step, PLANAR + "fft"):
        return None
    *batch, length = graph.steps[step.operands[0]].shape
    is_possible = length >= _SHORTEST and 0 not in batch and factors(length)
    return (math.prod(batch), length) if is_possible else None


def _radices(length: int, widest_first: int) -> tuple[int, ...]:
    primes = factors(length) or []
    first = min(primes.count(2), widest_first.bit_length() - 1)
    eights, rest = divmod(primes.count(2) - first, 3)
    last = [4, 4] if rest == 1 and eights else [1 << rest]
    twos = [1 << first, *last, *[8] * (eights + 1 - len(last))]
    return tuple(x for x in (*twos, *(prime for prime in primes if prime > 2)) if x > 1)


def lower_transform(widest_first: int, rewriter: Rewriter, step: Step) -> list[int]:
    """Replaces a transform of `short_rows`. `widest_first` is the most for the first radix."""
    *batch, length = rewriter.steps[step.operands[0]].shape
    dtype, radices = rewriter.steps[step.operands[0]].dtype, _radices(length, widest_first)

    def tables() -> list[Expr]:
        order = iota(length, I32).reshape(*radices[::-1]).permute(*range(len(radices))[::-1])
        roots = root_parts(positions(length, length)[:, None], length, dtype)
        return [order.reshape(length), concatenate(roots, 1).reshape(2 * length)]

    op, operands = Rowwise(Butterflies(radices), 2, len(batch), 2 * length), step.operands
    both = rewriter.add(
        op, [*operands, *rewriter.expand(on_nodes(tables))], (*batch, op.size), dtype
    )
    return rewriter.expand(on_nodes(lambda x: [x[..., ::2], x[..., 1::2]]), both)
