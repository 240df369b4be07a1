"""Splits a reduction that would leave threads idle, or stride across its contiguous axis."""

from gpudsl.base.integers import ceil_div, next_power_of_two
from gpudsl.compiler.hardware import LARGE_BYTES, Limits
from gpudsl.compiler.lower.reductions import Terms

_SHORTEST_SPLIT = 256  # A shorter reduction is cheap to finish, whatever it took to get its terms.
_CHUNKS = 256  # What a reduction with few rows is cut into, when each chunk is still worth a task.
_LANES = 32  # How many neighbouring rows one thread takes together.

# Going down the columns of a large array reads this many rows side by side, which the hardware
# prefetchers can follow, and not one column from top to bottom, which they cannot. Of narrow
# rows it takes more, as one run of memory. If all are cached, fewer partial results matter more.
_ROWS_TOGETHER, _CACHED_ROWS_TOGETHER = 16, 32
_WIDE_ROW_BYTES, _UNCACHED_BYTES = 1 << 10, 1 << 20

_SMALL_PRODUCT, _PRODUCT_CHUNK = 128 * 128, 2048


def split_k(results: int, length: int) -> int:
    """The terms in each chunk of a matrix product, whose results each have `length` terms."""
    if results > _SMALL_PRODUCT or length < 2 * _PRODUCT_CHUNK:
        return length
    return _PRODUCT_CHUNK * ceil_div(length, _PRODUCT_CHUNK * _CHUNKS)


def choose_chunk(terms: Terms, limits: Limits) -> int | None:
    """How many positions of the first reduced axis go in a chunk, or None for no split."""
    step, length, rows = terms.step, terms.length, terms.rows
    work, axis = terms.facts.work, terms.facts.contiguous_axis
    if length < 4 * _ROWS_TOGETHER:
        return None
    row_bytes = 0 if axis is None or axis in terms.axes else step.shape[axis] * step.dtype.itemsize
    if row_bytes > _LANES * 4 and step.nbytes >= _UNCACHED_BYTES:
        together = _ROWS_TOGETHER * max(1, _WIDE_ROW_BYTES // row_bytes)
        together = max(together, _CACHED_ROWS_TOGETHER if step.nbytes <= LARGE_BYTES else 0)
        return 0 if terms.inner > 4 * together else max(1, together // terms.inner)
    if not terms.runs_along_rows:
        rows, work = ceil_div(rows, _LANES), (work + 1) * min(rows, _LANES)
    if rows >= limits.rows or length < _SHORTEST_SPLIT:
        return None
    work = min(work + 1, limits.serial_work // _SHORTEST_SPLIT)
    if length * work < limits.serial_work:
        return None
    size = max(length * rows // _CHUNKS, limits.serial_work // 4 // work)
    return next_power_of_two(size // terms.inner)  # A whole number of vectors.
