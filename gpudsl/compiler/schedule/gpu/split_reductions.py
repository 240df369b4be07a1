"""Splits a reduction that would leave most of the device idle. A second kernel adds the chunks."""

from gpudsl.base.integers import ceil_div, next_power_of_two
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.lower.reductions import Terms
from gpudsl.compiler.schedule.gpu.costs import RESIDENT

_TERMS_EACH = 32  # A thread is given at least this many, so that a chunk is worth combining.
_COLUMN_TEAM, _COLUMNS_EACH = 8, 4  # As the general emitter goes down columns.
_PRODUCT_TILE, _SHORTEST_PRODUCT = 64 * 64, 512


def split_k(results: int, length: int, target: CodegenTarget) -> int:
    """The terms in each chunk of a matrix product, whose results each have `length` terms."""
    chunks = target.spec.units // ceil_div(results, _PRODUCT_TILE)
    if chunks < 2 or length < 4 * _SHORTEST_PRODUCT:
        return length
    return next_power_of_two(max(length // chunks, _SHORTEST_PRODUCT))


def choose_chunk(terms: Terms, target: CodegenTarget) -> int | None:
    """How many positions of the first reduced axis go in a chunk, or None for no split."""
    length, rows, axis = terms.length, terms.rows, terms.facts.contiguous_axis
    if terms.runs_along_rows if axis is None else axis in terms.axes:
        team, threads = target.threads, rows * target.threads
    else:  # With few columns, a block has room for longer teams.
        tasks = ceil_div(rows, _COLUMNS_EACH)
        team = max(_COLUMN_TEAM, target.threads // min(tasks, terms.step.shape[-1]))
        threads = tasks * team
    chunks = min(2 * target.spec.units * RESIDENT // threads, length // (team * _TERMS_EACH))
    # Chunks of such a length are whole vectors.
    return None if chunks < 4 else next_power_of_two(length // chunks // terms.inner)
