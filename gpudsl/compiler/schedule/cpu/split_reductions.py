"""Splits a reduction that would leave threads idle, or walk memory against its grain."""

from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.prepare import Terms
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT

_SHORTEST_SPLIT = 256  # A shorter reduction is cheap to finish, whatever it took to get its terms.
_PIECES = 256  # What a starved reduction is cut into, when each piece is still worth a task.
_LANES = 32  # How many neighbouring rows one thread takes together.

# Going down the columns of a large array reads this many rows side by side, which the hardware
# prefetchers can follow, and not one column from top to bottom, which they cannot. Of narrow
# rows it takes more, as one run of memory.
_ROWS_TOGETHER = 16
_WIDE_ROW_BYTES, _UNCACHED_BYTES = 1 << 10, 1 << 20

_SMALL_PRODUCT, _PRODUCT_PIECE = 128 * 128, 2048


def choose_piece(terms: Terms, limits: Limits) -> int | None:
    """How many positions of the first reduced axis to fold apart, or None for all at once."""
    step, length, rows, (work, _, _, grain) = terms.step, terms.length, terms.rows, terms.facts
    if terms.claimed:
        if rows <= _SMALL_PRODUCT and length >= 2 * _PRODUCT_PIECE:
            return min(_PRODUCT_PIECE * -(-length // (_PRODUCT_PIECE * _PIECES)), LONGEST_PRODUCT)
        return LONGEST_PRODUCT
    if length < 4 * _ROWS_TOGETHER:
        return None
    kept = 0 if grain is None or grain in terms.axes else step.shape[grain] * step.dtype.itemsize
    if kept > _LANES * 4 and step.nbytes >= _UNCACHED_BYTES:
        together = _ROWS_TOGETHER * max(1, _WIDE_ROW_BYTES // kept)
        return 0 if terms.inner > 4 * together else max(1, together // terms.inner)
    if not terms.runs_along_rows:
        rows, work = -(-rows // _LANES), (work + 1) * min(rows, _LANES)
    if rows >= limits.rows or length < _SHORTEST_SPLIT:
        return None
    work = min(work + 1, limits.serial_work // _SHORTEST_SPLIT)
    if length * work < limits.serial_work:
        return None
    each = max(length * rows // _PIECES, limits.serial_work // 4 // work)
    return 1 << max(0, each // terms.inner - 1).bit_length()  # A whole number of vectors.
