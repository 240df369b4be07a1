"""Splits a reduction that would leave most of the device idle. A second stage adds the pieces."""

from gpudsl.compiler.lower.prepare import Terms
from gpudsl.compiler.schedule.gpu.context import CodegenTarget
from gpudsl.compiler.schedule.gpu.costs import RESIDENT
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT

_TERMS_EACH = 32  # A thread is given at least this many, so that a piece is worth combining.
_COLUMN_TEAM, _COLUMNS_EACH = 8, 4  # As the general emitter goes down columns.
_PRODUCT_TILE, _SHORTEST_PRODUCT = 64 * 64, 512


def choose_piece(terms: Terms, target: CodegenTarget) -> int | None:
    """How many positions of the first reduced axis to fold apart, or None for all at once."""
    units, length, rows = target.profile.units, terms.length, terms.rows
    if terms.claimed:
        pieces = units // -(-rows // _PRODUCT_TILE)
        if pieces < 2 or length < 4 * _SHORTEST_PRODUCT:
            return LONGEST_PRODUCT
        return min(_power_of_two(max(length // pieces, _SHORTEST_PRODUCT)), LONGEST_PRODUCT)
    grain = terms.facts.grain
    if terms.runs_along_rows if grain is None else grain in terms.axes:
        team, threads = target.threads, rows * target.threads
    else:  # With few columns, a block has room for longer teams.
        tasks = -(-rows // _COLUMNS_EACH)
        team = max(_COLUMN_TEAM, target.threads // min(tasks, terms.step.shape[-1]))
        threads = tasks * team
    pieces = min(2 * units * RESIDENT // threads, length // (team * _TERMS_EACH))
    return None if pieces < 4 else _power_of_two(length // pieces // terms.inner)


def _power_of_two(least: int) -> int:
    """Pieces of such a length are whole vectors."""
    return 1 << max(0, least - 1).bit_length()
