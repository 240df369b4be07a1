"""Bitonic sorting networks over vectors of integers, as loops around a few small butterflies."""

from collections.abc import Callable, Iterator, Sequence

from gpudsl.base.dtypes import DType
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term

_STAGES = 3  # Of a network, between a load and a store of each vector.
RADIX = 1 << _STAGES  # The vectors that are in registers together.


def sort_columns(
    tile: Callable[[Term], ir.Access], dtype: DType, lanes: int, height: Term, levels: Term
) -> None:
    """Sorts each lane down the first `height` vectors of a matrix, whose rows `tile` gives.

    It has `2 ** levels` rows, and at least `RADIX`. Those past `height` hold the largest integer.
    """
    b = height.builder

    def apply(network: Callable[[list[Term]], list[Term]], rows: Sequence[Term]) -> None:
        vectors = network([b.load(tile(row), dtype, lanes) for row in rows])
        for row, vector in zip(rows, vectors, strict=True):
            b.store(tile(row), vector)

    def butterflies(shift: Term, *, mirrored: bool) -> None:
        """The stages that compare rows from `RADIX // 2 << shift` down to `1 << shift` apart."""
        stride = b.literal(1) << shift
        with b.loop(0, (((height - 1) >> _STAGES) | (stride - 1)) + 1) as number:
            low = ((number & -stride) << _STAGES) | (number & (stride - 1))
            high = low ^ (stride - 1) if mirrored else low
            rows = [(low if 2 * n < RADIX else high) + stride * n for n in range(RADIX)]
            apply(_merged if mirrored else _butterfly, rows)

    with b.loop(0, height, RADIX) as first:
        apply(_sorted, [first + n for n in range(RADIX)])
    with b.loop(_STAGES + 1, levels + 1) as level:
        butterflies(level - _STAGES, mirrored=True)
        with b.loop(_STAGES, level, _STAGES) as done:  # To repeat a stage changes nothing.
            butterflies((level - done - _STAGES).apply("max", 0), mirrored=False)


def sort_bitonic(vectors: list[Term]) -> list[Term]:
    """Sorts a bitonic sequence that is laid end to end in an even number of vectors."""
    vectors, result = _butterfly(vectors), list[Term]()
    for x, y in zip(vectors[::2], vectors[1::2], strict=True):
        pair = _interleaved(x, y)
        for _ in range(x.lanes.bit_length() - 1):  # Stone's perfect shuffle.
            pair = _interleaved(*_ordered(*pair))
        result += pair
    return result


def _interleaved(x: Term, y: Term) -> tuple[Term, Term]:
    order = [lane + side for lane in range(x.lanes) for side in (0, x.lanes)]
    return x.permute(y, order[: x.lanes]), x.permute(y, order[x.lanes :])


def _ordered(x: Term, y: Term) -> tuple[Term, Term]:
    return x.apply("min", y), x.apply("max", y)


def _butterfly(xs: list[Term]) -> list[Term]:
    """Sorts each lane, which is bitonic."""
    if not (half := len(xs) // 2):
        return xs
    low, high = zip(*map(_ordered, xs[:half], xs[half:]), strict=True)
    return _butterfly([*low]) + _butterfly([*high])


def _merged(xs: list[Term]) -> list[Term]:
    """Sorts each lane, whose two halves are sorted."""
    return _butterfly(xs[: len(xs) // 2] + xs[len(xs) // 2 :][::-1])


def _sorted(xs: list[Term]) -> list[Term]:
    """Sorts each lane."""
    xs = xs.copy()
    for i, j in _odd_even_merge_sort(len(xs)):
        xs[i], xs[j] = _ordered(xs[i], xs[j])
    return xs


def _odd_even_merge_sort(count: int) -> Iterator[tuple[int, int]]:
    """The comparators of Batcher's network, for a power of two."""
    for level in range(count.bit_length() - 1):
        for distance in (1 << bit for bit in range(level, -1, -1)):
            for i in range(count - distance):
                is_lower = bool(i & distance) == (distance < 1 << level)
                if is_lower and i >> level + 1 == i + distance >> level + 1:
                    yield i, i + distance
