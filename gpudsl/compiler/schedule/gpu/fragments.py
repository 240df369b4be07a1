"""The operands of `mma.sync`: swizzled tiles of halves, `ldmatrix`, and the layout of the sums.

One instruction multiplies 16 x 16 halves by 16 x 8, and adds 16 x 8 float32 sums. Thread `4g + t`
of a warp is member `t` of group `g`. It holds these pairs, in this order:

    left    rows g and g + 8 at terms 2t and 2t + 1, and then the same rows 8 terms on
    right   column g at terms 2t and 2t + 1, and then 8 terms on
    sums    rows g and g + 8, at columns 2t and 2t + 1

So the halves of two sums that lie side by side are, once rounded, the four pairs of a left operand.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import F32, U32, DType
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term, stack

ROWS, COLUMNS, TERMS = 16, 8, 16  # Of one instruction.
CHUNK = 8  # The halves in 16 bytes: what `cp.async` moves, and a row of an `ldmatrix` matrix.
_CHUNKS_ACROSS_BANKS = 8
# After so many lines, or columns, a swizzle repeats.
SWIZZLED_LINES, SWIZZLED_COLUMNS = _CHUNKS_ACROSS_BANKS, _CHUNKS_ACROSS_BANKS * CHUNK


class SwizzledTile(NamedTuple):
    """Halves in shared memory from `start` on, in lines of `width`, a multiple of `CHUNK`.

    The chunks of each line are permuted, so that the same chunk of eight consecutive lines lies in
    eight different sets of banks. It takes no padding. With `k_inner` a line runs along the terms
    of the product, and otherwise along its rows or its columns.
    """

    memory: ir.Shared
    dtype: DType
    width: int
    k_inner: bool
    start: Term | int = 0

    def access(self, line: Term, column: Term, first_line: Term | int = 0) -> ir.Access:
        """Up to a chunk of line `first_line + line`, where `first_line` is a multiple of 8."""
        offset = line * self.width + swizzle(line, column, self.width)
        offset = offset + self.start + first_line * self.width
        return line.builder.access(self.memory, offset)._replace(aligned=True)


def swizzle(line: Term, column: Term, width: int) -> Term:
    """Where a column lies within a line of a `SwizzledTile`. It repeats every eight lines."""
    period = math.gcd(width // CHUNK, _CHUNKS_ACROSS_BANKS)
    turn = line >> (_CHUNKS_ACROSS_BANKS // period).bit_length() - 1
    return column ^ (turn & period - 1) * CHUNK


def load_left(tile: SwizzledTile, thread: Term, row: Term | int, term: Term | int) -> list[Term]:
    """The four pairs of the left operand that starts at `row` and `term`, multiples of 16."""
    return _load(tile, thread, (row, thread & 8), (term, (thread >> 1) & 8))


def load_rights(
    tile: SwizzledTile, thread: Term, column: Term | int, term: Term | int
) -> tuple[list[Term], list[Term]]:
    """The two pairs of each of two right operands: from `column`, and from `column + 8`."""
    pairs = _load(tile, thread, (column, (thread >> 1) & 8), (term, thread & 8))
    return pairs[:2], pairs[2:]


def _load(
    tile: SwizzledTile,
    thread: Term,
    position: tuple[Term | int, Term],
    term: tuple[Term | int, Term],
) -> list[Term]:
    """One `ldmatrix`. Each axis has the warp's origin, and the offset of this thread's matrix."""
    b = thread.builder
    (first_line, line), (first, column) = (position, term) if tile.k_inner else (term, position)
    access = tile.access(line + (thread & 7), column + first, first_line)
    halves = b.register(tile.dtype, 8)
    b.emit(ir.LoadFragments(halves.register, access, transposed=not tile.k_inner))
    return [halves.extract(lane, 2) for lane in range(0, 8, 2)]


def mma(left: Sequence[Term], right: Sequence[Term], sums: Term) -> Term:
    """`left @ right + sums`, for the whole warp. The products are exact."""
    return sums.builder.let("mma", (*left, *right, sums), F32, 4)


def sums_origin(thread: Term) -> tuple[Term, Term]:
    """The row and the column of the first of this thread's sums."""
    return (thread >> 2) & 7, (thread & 3) * 2


def gather_columns(thread: Term, pairs: Sequence[Term]) -> tuple[Term, Term]:
    """Exchanges one row of 1, 2 or 4 adjacent sums within a group, for wider stores.

    Gives this thread's first column, and its `2 * len(pairs)` adjacent sums from there.
    """
    runs, column = list(pairs), (thread & 3) * 2
    for bit in (1, 2)[: len(pairs).bit_length() - 1]:
        is_upper, merged = (thread & bit) != 0, []
        for first, second in zip(runs[::2], runs[1::2], strict=True):
            sent = is_upper.select(first, second).bitcast(U32)
            received = sent.apply("shuffle", bit).bitcast(F32)
            low, high = is_upper.select(received, first), is_upper.select(second, received)
            merged.append(stack([low, high]))
        runs, column = merged, column + (thread & bit) * (COLUMNS - 2)
    return column, runs[0]
