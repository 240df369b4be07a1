"""Outlines the residual blocks that a deep network repeats, so that each is compiled once.

    x1 = x0 + f(x0, w0)          x1 = BlockCall(body) x0 w0          body: x + f(x, w)
    x2 = x1 + f(x1, w1)    ->    x2 = BlockCall(body) x1 w1

The graph is cut along its critical path, at each value that a skip connection carries past a
product. Fusion would store such a value anyway, so the cuts cost nothing at run time. A *block* is
all that lies between two cuts. Its body has its own copy of the views, masks, indices and
dequantisation that it uses, so that they still fuse. The linker expands each call, and the plan has
a launch for every kernel of every block.

A block stays in place if it can fail by its data, or if later work needs an inner value that is
large or leads to a product, as a gradient does. A check that depends on no cut is made outside.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, is_float
from gpudsl.compiler.hardware import LARGE_BYTES
from gpudsl.compiler.lower.facts import behind_reshapes, is_update
from gpudsl.compiler.lower.ops import BlockCall, BlockResult
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Step, is_multi_result, may_fail

_FEWEST_REPEATS = 3
# For each step of the graph. If every block copied one long chain, the work would be quadratic.
_MOST_VISITS = 16
_PRODUCTS = frozenset({"matmul", "convolution", "transposed_convolution"})
_VIEWS = frozenset({p.Reshape, p.Broadcast, p.Transpose, p.Slice, p.Window})
_LEAVES = frozenset({p.Constant, p.Parameter, p.Iota})
_FUSING = _VIEWS | _LEAVES | {p.Map, p.Assemble, p.Gather, p.CheckIndex}
_MERGED = _FUSING | {p.Input}
_FREE_MAPS = "cast", "where"  # Fusion repeats these at each use, however many there are.
_ASIDE = -1  # The stage of a step that depends on no cut.
_SEVERAL = -2  # As the block that a step serves.


class _Block(NamedTuple):
    """A body, and the step of the graph for each of its steps and for each of its inputs."""

    steps: tuple[Step, ...]
    sources: list[int]
    operands: list[int]


def outline_repeated_blocks(graph: Graph, lower: Callable[[Graph], Graph]) -> Graph:
    """`graph` with a call for each block that it repeats. `lower` is given each distinct body."""
    cuts = _cuts(graph) if p.Call in graph.op_types else []
    if len(cuts) <= _FEWEST_REPEATS:
        return graph
    stages = _Stages(graph, cuts)
    blocks = {n: block for n in range(len(cuts) - 1) if (block := stages.block(n))}
    bodies: dict[Graph, Graph] = {}
    found = {}
    for number, results in stages.results(blocks).items():
        block = blocks[number]
        body = Graph(block.steps, tuple(map(block.sources.index, results)))
        found[number] = bodies.setdefault(body, body)
    counts = Counter(map(id, found.values()))
    lowered = {id(x): lower(x) for x in bodies if counts[id(x)] >= _FEWEST_REPEATS}
    calls = {
        n: (blocks[n], x.outputs, lowered[id(x)]) for n, x in found.items() if id(x) in lowered
    }
    return stages.with_calls(calls) if calls else graph


def _is_product(op: object) -> bool:
    return type(op) is p.Call and op.name in _PRODUCTS


def _cuts(graph: Graph) -> list[int]:
    """The steps of the critical path that an addition takes up again after a later product."""
    steps, ranks = graph.steps, list[int]()
    level = len(steps)  # A rank counts the products on the longest path, and then its steps.
    for op, operands, _, _ in steps:
        rank = max(map(ranks.__getitem__, operands)) if operands else 0
        ranks.append(rank + (level if _is_product(op) else 1))
    position = max(graph.outputs, key=ranks.__getitem__, default=None)
    cuts: list[int] = []
    joins: dict[int, int] = {}  # For each value that skips a product, the step that takes it up.
    while position is not None:
        op, operands, _, dtype = steps[position]
        if position in joins and is_float(dtype):
            cuts += [position] if cuts else [joins[position], position]
        own = ranks[position] // level
        if type(op) is p.Map:
            joins |= {x: position for x in operands if ranks[x] // level < own}
        unit = level if type(op) is p.Call else 1  # Or a long dequantisation would lead astray.
        position = max(operands, key=lambda x: ranks[x] // unit, default=None)
    return cuts[::-1]


class _Stages:
    """What each step has to do with the cuts.

    Attributes:
        stage: For each step, the number of the last cut that it depends on, or `_ASIDE`.
        first: For each step, the first one with the same value. It merges only those aside.
        shared: Of those, the ones that serve more than one block.
        feeds: Whether a step is, or leads to, a product or a check.
    """

    def __init__(self, graph: Graph, cuts: Sequence[int]) -> None:
        self.graph, self.cuts, steps = graph, cuts, graph.steps
        self._visits_left = _MOST_VISITS * len(steps)
        self.stage: list[int] = []
        self.first: list[int] = []
        passed_on: list[int] = []
        self._numbers = numbers = {x: n for n, x in enumerate(cuts)}
        values: dict[object, int] = {}
        for position, (op, operands, shape, dtype) in enumerate(steps):
            stage = max(map(passed_on.__getitem__, operands)) if operands else _ASIDE
            self.stage.append(stage)
            passed_on.append(numbers.get(position, stage))
            if stage == _ASIDE and type(op) in _MERGED and position not in numbers:
                key = op, shape, dtype, *[self.first[x] for x in operands]
                position = values.setdefault(key, position)
            self.first.append(position)
        self.feeds = [False] * len(steps)
        serves: dict[int, int] = {}
        for position in reversed(range(len(steps))):
            op, operands, _, _ = steps[position]
            if self.feeds[position] or _is_product(op) or may_fail(op):
                self.feeds[position] = True
                for operand in operands:
                    self.feeds[operand] = True
            stage, first = self.stage[position], self.first[position]
            if (block := serves.get(first) if stage == _ASIDE else stage) is not None:
                for x in [self.first[x] for x in operands if self.stage[x] == _ASIDE]:
                    if serves.setdefault(x, block) != block:
                        serves[x] = _SEVERAL
        self.shared = {x for x, block in serves.items() if block == _SEVERAL}

    def block(self, number: int) -> _Block | None:
        """The steps from one cut to the next, in an order that depends only on their structure."""
        steps, (start, end) = self.graph.steps, self.cuts[number : number + 2]
        stage, first, cuts = self.stage, self.first, self._numbers
        if stage[end] != number:
            return None
        body, sources = [Step(p.Input(0), (), *steps[start].type)], [start]
        places, inputs, stack = {start: 0}, {start: 0}, [end]
        while stack:
            position, self._visits_left = stack[-1], self._visits_left - 1
            if self._visits_left < 0:
                return None
            if position in places:
                stack.pop()
                continue
            op, operands, shape, dtype = step = steps[position]
            if stage[position] == number:
                if may_fail(op):
                    return None
            elif position in cuts or not self._is_copied(position):
                if type(op) in _FUSING and position not in cuts and step.nbytes > body[0].nbytes:
                    return None  # Whether to store so large a value is for fusion to decide.
                if first[position] not in inputs:
                    inputs[first[position]] = len(body)
                    body.append(Step(p.Input(len(inputs) - 1), (), shape, dtype))
                    sources.append(position)
                places[position] = inputs[first[position]]
                continue
            if missing := [x for x in operands if x not in places]:
                stack += reversed(missing)
            else:
                places[position] = len(body)
                body.append(Step(op, tuple(map(places.__getitem__, operands)), shape, dtype))
                sources.append(position)
        # A large stream of which the products make only a summary need never be stored twice.
        largest = max([x.nbytes for x in body if _is_product(x.op)], default=0)
        if body[0].nbytes > max(LARGE_BYTES, largest):
            return None
        return _Block(tuple(body), sources, list(inputs))

    def _is_copied(self, position: int) -> bool:
        """Whether a body computes a step from outside its block, and does not take it stored."""
        op, _, shape, dtype = self.graph.steps[position]
        if type(op) in _VIEWS or type(op) in _LEAVES:
            return True
        if self.stage[position] != _ASIDE or type(op) not in _FUSING:
            return False
        is_free = not (shape and is_float(dtype)) or (type(op) is p.Map and op.name in _FREE_MAPS)
        return is_free or self.first[position] not in self.shared

    def _may_be_stored(self, position: int) -> bool:
        """Whether an inner value is an update, which is stored anyway, or no larger than a cut."""
        steps, cut = self.graph.steps, self.cuts[self.stage[position]]
        is_small = steps[position].nbytes <= steps[cut].nbytes
        is_stored = is_update(steps, steps[behind_reshapes(steps, position)])
        return (is_small or is_stored) and not is_multi_result(steps[position].op)

    def _members(self, number: int, block: _Block) -> list[int]:
        return [x for x in block.sources if self.stage[x] == number]

    def results(self, blocks: dict[int, _Block]) -> dict[int, list[int]]:
        """The values that leave each block, for those blocks whose values may."""
        graph, ends = self.graph, set(self.cuts)
        owner = {x: n for n, block in blocks.items() for x in self._members(n, block)}
        leaving = {x for x in graph.outputs if x in owner}
        refused = set()
        for user, (_, operands, _, _) in enumerate(graph.steps):
            for x in operands:
                if x in owner and owner[x] != owner.get(user) and x not in ends:
                    leaving.add(x)
                    if self.feeds[user] or not self._may_be_stored(x):
                        refused.add(owner[x])
        return {
            n: [x for x in reversed(self._members(n, block)) if x in leaving or x in ends]
            for n, block in blocks.items()
            if n not in refused
        }

    def with_calls(self, calls: dict[int, tuple[_Block, tuple[int, ...], Graph]]) -> Graph:
        """The graph with these blocks as calls. Each has its results and its lowered body."""
        graph, steps, first = self.graph, self.graph.steps, self.first
        origins = graph.origins or [{(position,)} for position in range(len(steps))]
        ends = {self.cuts[number + 1]: call for number, call in calls.items()}
        # Where each step can be computed. One that needs a block's inner value waits for its end.
        turn = {
            x: self.cuts[number + 1]
            for number, (block, _, _) in calls.items()
            for x in self._members(number, block)
        }
        inside, live = set(turn), {first[x] for x in graph.outputs}
        for position in reversed(range(len(steps))):
            if position in ends:
                live.update(ends[position][0].operands)
            elif position not in inside and (position in live or may_fail(steps[position].op)):
                live.update([first[x] for x in (position, *steps[position].operands)])
        kept = sorted(live - inside)
        for position in kept:
            turn[position] = max([position, *(turn[first[x]] for x in steps[position].operands)])

        new_steps, new_origins, new = list[Step](), [], dict[int, int]()

        def add(step: Step, source: int) -> int:
            new_steps.append(step._replace(operands=tuple([new[first[x]] for x in step.operands])))
            new_origins.append(origins[source])
            return len(new_steps) - 1

        for position in sorted([*ends, *kept], key=turn.__getitem__):
            if position not in ends:
                new[position] = add(steps[position], position)
                continue
            block, outputs, body = ends[position]
            call = BlockCall(body, [origins[x] for x in block.sources])
            new[position] = owner = add(Step(call, tuple(block.operands), (), BOOL), position)
            for index, source in enumerate(block.sources[x] for x in outputs):
                result = BlockResult(index, steps[source].type)
                new_steps.append(Step(result, (owner,), *result.type))
                new_origins.append(origins[source])
                new[source] = len(new_steps) - 1
        outputs = tuple([new[first[x]] for x in graph.outputs])
        return Graph(tuple(new_steps), outputs, origins=new_origins)
