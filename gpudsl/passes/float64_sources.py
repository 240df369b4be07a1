"""Finds where float64 comes from in a graph, and where it widens narrower floats.

    %2: float64[n] = where %mask 0.0 -1e9      the source: Python floats alone
    %3: float64[n] = cast %scores              a widening, blamed on %2
    %4: float64[n] = add %3 %2

It is a forward data-flow analysis, in which each float64 step takes the source of its operands.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, F64, is_float
from gpudsl.base.float64_causes import CAUSES, Cause
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Path, Step

_RANKS = {cause: rank for rank, cause in enumerate(CAUSES)}
_CAST, _WHERE = p.Map("cast"), p.Map("where")


class Source(NamedTuple):
    """Why a value is float64, and the step that brought that in."""

    cause: Cause
    path: Path


class Promotion(NamedTuple):
    """A widening of narrower floats: what they met, and the first step that used them so."""

    source: Source
    user: Path


class Float64Sources:
    """The analysis of a graph, with its loops and branches.

    Attributes:
        sources: For each live float64 step, and each kernel that works in float64.
        promotions: For each step that widens float32 or half floats, in order. A packed input is
            float64 already, and so has none.
    """

    def __init__(self, graph: Graph) -> None:
        self.sources: dict[Path, Source] = {}
        self.promotions: dict[Path, Promotion] = {}
        self._visit(graph, (), None)

    def _visit(self, graph: Graph, prefix: Path, given: Sequence[Source | None] | None) -> None:
        """`given` has the source of each input of a body."""
        casts: dict[int, Path] = {}  # The widening casts, and the views of each.
        ranges = set[int]()  # The steps that depend on no argument.
        for position, step in enumerate(graph.steps):
            if not graph.use_counts[position]:
                continue
            path, (op, operands, _, dtype) = (*prefix, position), step
            if not isinstance(op, p.Input | p.Parameter) and ranges.issuperset(operands):
                ranges.add(position)
            found = [self.sources.get((*prefix, x)) for x in operands]
            if isinstance(op, p.View) and operands[0] in casts:
                casts[position] = casts[operands[0]]
            elif widened := [casts[x] for x in operands if x in casts]:
                met = _first(y for x, y in zip(operands, found, strict=True) if x not in casts)
                self._meet(widened, met, step, path)
            if isinstance(op, p.Control):
                self._enter(op, path, found)
            elif isinstance(op, p.Run) and F64 in op.program.dtypes:
                self._compute(graph, step, path, _first(found) or Source("kernel", path))
            elif dtype != F64:
                continue
            elif op == _CAST and _is_narrow_float(graph.steps[operands[0]]):
                casts[position] = path
                self.promotions[path] = Promotion(Source("cast", path), path)
                self.sources[path] = Source("earlier" if step.shape else "scalar", path)
            elif isinstance(op, p.Input) and given is not None:
                self.sources[path] = given[op.index] or Source("array", path)
            elif isinstance(op, p.Result):
                self.sources[path] = self._result(graph, step, path) or Source("default", path)
            elif op == _CAST or not any(found):
                cause = _new_cause(graph, step, is_range=position in ranges)
                self._compute(graph, step, path, Source(cause, path))
            else:
                self.sources[path] = _derived(step, path, found)

    def _meet(self, casts: Sequence[Path], met: Source | None, user: Step, path: Path) -> None:
        """Records what `casts` are combined with by the step `user`, unless it is not the first."""
        for cast in casts:
            if cast not in self.promotions or self.promotions[cast].user != cast:
                continue
            if user.dtype == BOOL and isinstance(user.op, p.Map) and met and met.cause == "scalar":
                del self.promotions[cast]  # A comparison with a scalar leaves nothing wide.
            else:
                met = None if isinstance(user.op, p.Control) else met  # Its operands do not mix.
                self.promotions[cast] = Promotion(met or Source("cast", cast), path)

    def _compute(self, graph: Graph, step: Step, path: Path, source: Source) -> None:
        """Records a step that works in float64, and may widen its operands with no cast."""
        if any(_is_narrow_float(graph.steps[x]) for x in step.operands):
            self.promotions[path], source = Promotion(source, path), Source("earlier", path)
        self.sources[path] = source

    def _enter(self, op: p.Control, path: Path, found: Sequence[Source | None]) -> None:
        carried = len(op.body.outputs) if isinstance(op, p.Loop) else 0
        given = [
            Source("carry", x.path) if x and k < carried and x.cause != "earlier" else x
            for k, x in enumerate(found)
        ]
        for number, body in enumerate(op.bodies):
            self._visit(body, (*path, number), given)

    def _result(self, graph: Graph, step: Step, path: Path) -> Source | None:
        assert isinstance(step.op, p.Result)
        op, operands, _, _ = graph.steps[step.operands[0]]
        owner = *path[:-1], step.operands[0]
        if isinstance(op, p.Control):
            ends = [(*owner, k, body.outputs[step.op.index]) for k, body in enumerate(op.bodies)]
        else:
            ends = [owner, *((*path[:-1], x) for x in operands)]
        return _first(map(self.sources.get, ends))


def _is_narrow_float(step: Step) -> bool:
    is_packed = isinstance(step.op, p.Input) and step.op.packed
    return is_float(step.dtype) and step.dtype != F64 and not is_packed


def _first(sources: Iterable[Source | None]) -> Source | None:
    return min(filter(None, sources), key=lambda x: _RANKS[x.cause], default=None)


def _new_cause(graph: Graph, step: Step, *, is_range: bool) -> Cause:
    """That of a float64 step with no float64 operand. `is_range` if it depends on no argument."""
    if isinstance(step.op, p.Input):
        return "array"
    if isinstance(step.op, p.Parameter) or (is_range and not step.shape):
        return "scalar"
    operands = [graph.steps[x] for x in step.operands]
    if any(is_float(x.dtype) for x in operands):
        return "cast" if any(map(_is_narrow_float, operands)) else "array"
    return "default" if is_range else "integers"


def _derived(step: Step, path: Path, operands: Sequence[Source | None]) -> Source:
    """The source of a step with float64 operands. A tensor that is made of scalars is a new one."""
    found = _first(operands)
    assert found
    if found.cause == "scalar" and step.shape:
        return Source("where" if step.op == _WHERE else "default", path)
    return found
