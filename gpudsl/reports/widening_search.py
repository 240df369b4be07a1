"""Finds the lines at which float32 or half work widens to float64, for `explain`."""

import math
import re
from collections.abc import Sequence

from gpudsl.base.dtypes import F64
from gpudsl.base.text import source_at
from gpudsl.graph.graph import Graph, Path
from gpudsl.graph.node import Line, line_at
from gpudsl.graph.primitives import Map
from gpudsl.passes.float64_analysis import has_float64
from gpudsl.passes.float64_sources import Float64Sources, Promotion
from gpudsl.reports.widening import Widening

# `x.astype(float64) * 2` has the graph of `x * np.float64(2)`. Only the text tells them apart.
_ASKS_FOR_FLOAT64 = re.compile(r"""(astype\(|dtype=)[\w.'"]*(float64|double|\bfloat\b)""")


def widenings_in(graph: Graph, lines: Sequence[Line]) -> tuple[Widening, ...]:
    """One for each line, in order. Scalars cost nothing, and so have none."""
    if not any(map(has_float64, graph.steps)):
        return ()
    narrowings: dict[tuple[object, ...], Path] = {}
    for path, (op, operands, shape, _), owner in graph.nested():
        if op == Map("cast") and owner.steps[operands[0]].dtype == F64:
            narrowings.setdefault((line_at(lines, path), shape), path)
    found: dict[str | None, Widening] = {}
    for path, promotion in Float64Sources(graph).promotions.items():
        where, step = _line(lines, path), graph.step_at(path)
        # In a gradient, the transpose of a cast to float32 only goes back to work that was wide.
        is_transposed = narrowings.get((where, step.shape), path) < path
        if _size(graph, path) <= 1 or (is_transposed and _line(lines, promotion.user) != where):
            continue
        if where not in found or found[where].cause == "earlier":
            new = _described(where, promotion, lines)
            found[where] = found.get(where, new) if new.cause == "earlier" else new
    return tuple(found.values())


def _described(where: str | None, promotion: Promotion, lines: Sequence[Line]) -> Widening:
    (cause, origin), user = promotion
    is_explicit = cause == "scalar" and _ASKS_FOR_FLOAT64.search(source_at(where or ""))
    if is_explicit or _line(lines, user) != where:  # Promotion casts on the line of its operation.
        return Widening(where, "cast", where)
    return Widening(where, cause, _line(lines, origin))


def _size(graph: Graph, path: Path) -> int:
    """The elements of a step, or of its largest operand."""
    step = graph.step_at(path)
    operands = (graph.step_at((*path[:-1], x)) for x in step.operands)
    return max(math.prod(x.shape) for x in (step, *operands))


def _line(lines: Sequence[Line], path: Path) -> str | None:
    return str(line) if (line := line_at(lines, path)) else None
