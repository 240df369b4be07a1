"""Attributes a kernel to the user's source: the lines and the scope that built its steps."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from gpudsl.base.location import scope_of
from gpudsl.graph.graph import Graph, Path, bodies_of
from gpudsl.graph.node import Line, line_at
from gpudsl.graph.primitives import Constant, Control, Input, Parameter, View
from gpudsl.reports.cost import step_flops


def lines_of(steps: Sequence[Path], graph: Graph, lines: Sequence[Line]) -> tuple[str, ...]:
    """The user's lines that built `steps`. Views and leaves count only if there is nothing else."""
    work = [x for x in steps if not isinstance(graph.step_at(x).op, View | Input | Constant)]
    found = dict.fromkeys(line_at(lines, path) for path in work or steps)
    return tuple(str(line) for line in found if line)


def main_scope(steps: Sequence[Path], graph: Graph, lines: Sequence[Line]) -> str:
    """The scope that has most of the work of `steps`, which fusion may have taken from several."""
    scopes = {path: scope_of(line_at(lines, path)) for path in steps if _is_built(graph, path)}
    if len(distinct := set(scopes.values())) <= 1:
        return distinct.pop() if distinct else ""
    costs = Counter[str]()
    for path in sorted(scopes, reverse=True):  # The last step settles a tie.
        owner = bodies_of(graph.step_at(path[:-2]).op)[path[-2]] if path[1:] else graph
        step = owner.steps[path[-1]]
        is_control = isinstance(step.op, Control)  # The steps of its bodies count for themselves.
        costs[scopes[path]] += 0 if is_control else step_flops(owner, step, by_cost=True)
    return max(costs, key=costs.__getitem__)


def common_scope(graph: Graph, lines: Sequence[Line]) -> str:
    """The innermost scope that holds all the work of `graph`."""
    paths = (path for path, _, _ in graph.nested() if _is_built(graph, path))
    scopes = {scope_of(line_at(lines, path)) for path in paths}
    levels = map(set, zip(*(scope.split("/") for scope in scopes), strict=False))
    return "/".join(names.pop() for names in takewhile(lambda names: len(names) == 1, levels))


def _is_built(graph: Graph, path: Path) -> bool:
    """Whether a step is an operation. The line of a leaf is only where its value came from."""
    return not isinstance(graph.step_at(path).op, Input | Parameter | Constant)
