"""Finds the outputs of a graph that are updates of its inputs, and what it takes to undo them.

    %1 = CheckIndex %i           save:     return %1, Gather %x %1
    %2 = Scatter %x %1 %v   ->   update:   the same graph, with %2 in the buffer of %x
    return %2                    restore:  Scatter %x positions elements

What `save` gives is an *undo record*. It depends on where the updates go and not on their values,
so it is small, and is complete before anything is overwritten.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import I64, DType, is_float
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Aliases, Graph, Shape, Step, TensorType, may_fail
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import (
    Assemble,
    Branch,
    Call,
    CheckIndex,
    Control,
    Gather,
    Input,
    Loop,
    Map,
    Parameter,
    Reshape,
    Result,
    Run,
    Scatter,
    Slice,
    View,
)
from gpudsl.passes import exported

LEAST_BYTES = 256 << 10  # Copying less takes no longer than the launch that saves a record.
_MOST_SAVED = 1 / 4  # Of a tensor's bytes. A larger record is little cheaper than a copy.


@dataclass(frozen=True, eq=False)
class InPlaceGraph(Graph):
    """A graph in which each output of `aliases` may be made by overwriting its input."""

    aliases: Aliases

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, InPlaceGraph):
            return False
        return (self.aliases, self.steps, self.outputs) == (
            other.aliases,
            other.steps,
            other.outputs,
        )

    def __hash__(self) -> int:
        return super().__hash__()


def aliases_of(graph: Graph) -> Aliases:
    """The inputs that `graph` may overwrite, each with the output that would take its buffer."""
    return graph.aliases if isinstance(graph, InPlaceGraph) else ()


class Region(NamedTuple):
    """The elements that one update replaces, with the tensor seen as `view`.

    They have the shape `shape`. They are the slice `place`, or with none, rows at some positions.
    """

    view: Shape
    shape: Shape
    place: Slice | None

    def ranges(self) -> list[range]:
        """The positions of the slice, on each axis."""
        assert self.place is not None
        axes = zip(self.place.starts, self.place.steps, self.shape, strict=True)
        return [range(start, start + step * size, step) for start, step, size in axes]


@dataclass(frozen=True)
class Layout:
    """The form of a tensor's undo record."""

    shape: Shape
    dtype: DType
    regions: tuple[Region, ...]

    @cached_property
    def types(self) -> list[TensorType]:
        """Those of the record's arrays: for each region, any positions and then the elements."""
        found: list[TensorType] = []
        for _, shape, place in self.regions:
            found += [] if place else [(shape[:1], I64)]
            found.append((shape, self.dtype))
        return found

    @cached_property
    def tensor_bytes(self) -> int:
        """The size of the tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def nbytes(self) -> int:
        """The size of the record."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.types)


class Update(NamedTuple):
    """An output that is an input with a few elements replaced.

    `positions` has the step that gives them, for each region that is not a slice. Those from
    within loops and branches are among the steps that are `added` after the graph's own, for this
    update and the earlier ones. Each of these comes with the step that it stands for.
    """

    input: int
    output: int
    layout: Layout
    positions: tuple[int, ...]
    added: tuple[tuple[Step, int], ...]


class Save(NamedTuple):
    """A graph with some `inputs` of another, and for each of its steps, the step there to blame.

    If it can fail only by a check of a scalar, `scalar_checks` has each such scalar's number and
    its check. `arrays` has the number of the output for each array that is saved, since updates
    at the same positions share those.
    """

    graph: Graph
    origins: list[int]
    inputs: list[int]
    arrays: list[int]
    scalar_checks: list[tuple[int, CheckIndex]] | None


class _Chain(NamedTuple):
    """Some updates, and the step that they start from.

    `owners` has the loop or the branch that each added step stands for.
    """

    source: int
    regions: list[Region]
    positions: list[int]
    owners: Sequence[int] = ()


def find_updates(graph: Graph) -> list[Update]:
    """The updates of large inputs for which an undo record is cheaper than a copy."""
    found: dict[int, Update] = {}
    added: tuple[tuple[Step, int], ...] = ()
    for number, output in enumerate(graph.outputs):
        if graph.steps[output].nbytes < LEAST_BYTES:
            continue
        steps = [*graph.steps, *(step for step, _ in added)]
        first = len(steps)
        if not (chain := _chain(graph, steps, output)) or not chain.regions:
            continue
        op, _, shape, dtype = steps[chain.source]
        assert isinstance(op, Input)
        layout = Layout(shape, dtype, tuple(chain.regions))
        if not op.packed and _is_cheap(steps, layout, chain.positions):
            added += tuple(zip(steps[first:], chain.owners, strict=True))
            found[op.index] = Update(op.index, number, layout, tuple(chain.positions), added)
    return list(found.values())


def _chain(graph: Graph, steps: list[Step], result: int) -> _Chain | None:
    """The updates that make an input of `graph` into its step `result`, if that is all it is.

    `steps` are those of `graph`, followed by any that give positions from its loops and branches.
    """
    regions, positions, source = list[Region](), list[int](), result
    owners, first = list[int](), len(steps)
    while not isinstance((step := steps[source]).op, Input):
        op, operands, shape, dtype = step
        if isinstance(op, Scatter):
            regions.append(Region(shape, steps[operands[2]].shape, None))
            positions.append(operands[1])
        elif isinstance(op, Assemble) and steps[operands[0]].shape == shape:
            if set(op.places[0].steps) != {1}:
                return None
            parts = zip(operands[1:], op.places[1:], strict=True)
            regions += [Region(shape, steps[part].shape, place) for part, place in parts]
        elif isinstance(op, Result):
            if (inner := _through_control(steps, steps[operands[0]], op.index)) is None:
                return None
            owners += operands * (len(steps) - first - len(owners))
            operands = (inner.source,)
            regions += inner.regions
            positions += inner.positions
        elif op != Reshape() and not (
            op == Map("cast") and np.can_cast(steps[result].dtype, dtype)
        ):
            return None
        if regions and operands[0] in graph.outputs:  # That earlier version takes the buffer.
            return None
        source = operands[0]
    if step.dtype != steps[result].dtype or any(0 in x.shape for x in regions):
        return None
    return _Chain(source, regions, positions, owners)


def _through_control(outer: list[Step], step: Step, number: int) -> _Chain | None:
    """The updates that make an operand of a loop or a branch into its `number`th result."""
    op = step.op
    if not isinstance(op, Control):
        return None
    sides, regions, sources = list[tuple[list[Step], list[int]]](), list[Region](), set[object]()
    for body in op.bodies:
        steps = list(body.steps)
        if (chain := _chain(body, steps, body.outputs[number])) is None:
            return None
        roots = chain.positions
        if isinstance(op, Loop) and roots:
            roots = exported.with_carries(op, steps, roots)
        if _from_floats(steps, roots, len(body.steps)):  # No plan can hand them to another.
            return None
        sides.append((steps, chain.positions))
        regions += chain.regions
        sources.add(steps[chain.source].op)
    source = sources.pop()
    assert isinstance(source, Input)
    if sources or (isinstance(op, Loop) and source.index != number):
        return None
    if all(region.place for region in regions):
        positions = []
    elif isinstance(op, Loop):
        if not op.trips:
            return None
        positions = exported.from_loop(outer, step, *sides[0])
        regions = [
            x if x.place else x._replace(shape=(op.trips * x.shape[0], *x.shape[1:]))
            for x in regions
        ]
    else:
        positions = exported.from_branch(outer, step, sides)
    return _Chain(step.operands[source.index], regions, positions)


def _is_cheap(steps: Sequence[Step], layout: Layout, positions: Sequence[int]) -> bool:
    """Whether the record is small, and its positions can be computed twice at little cost."""
    work = _work(_subgraph(steps, exported.cone(steps, positions), ()))
    return work < math.prod(layout.shape) and layout.nbytes <= _MOST_SAVED * layout.tensor_bytes


def _work(graph: Graph, passes: int = 1) -> float:
    """About how many elements so many `passes` of a graph visit. Infinite if that is not known."""
    work = 0.0
    for op, operands, shape, _ in graph.steps:
        if isinstance(op, Loop):
            work += math.inf if op.trips is None else _work(op.body, passes * op.trips)
        elif isinstance(op, Branch):
            work += max(_work(body, passes) for body in op.bodies)
        elif isinstance(op, Scatter):  # It copies its base in the first pass only.
            work += math.prod(shape) + (passes - 1) * math.prod(graph.steps[operands[2]].shape)
        elif isinstance(op, Map | Gather | Assemble):
            work += passes * math.prod(shape)
        elif not isinstance(op, View | Result):
            work += passes * sum(math.prod(graph.steps[x].shape) for x in operands)
        inside = [x.op for _, x, _ in op.body.nested(calls=True)] if isinstance(op, Call) else []
        if any(isinstance(x, Loop) for x in inside):
            return math.inf
        if any(isinstance(x, Run) and not _is_brief(x) for x in (op, *inside)):
            return math.inf
    return work


def _is_brief(run: Run) -> bool:
    has_effects = any(isinstance(x, s.Extern | s.Print) for x in run.program.statements())
    return not (has_effects or run.program.may_go_on)


def _subgraph(every: Sequence[Step], kept: Sequence[int], outputs: Iterable[int]) -> Graph:
    new = {old: position for position, old in enumerate(kept)}
    steps = (every[old] for old in kept)
    return Graph(
        tuple(step._replace(operands=tuple([new[x] for x in step.operands])) for step in steps),
        tuple(new[x] for x in outputs),
    )


def _from_floats(steps: Sequence[Step], positions: Iterable[int], own: int) -> list[int]:
    """The steps at which positions come from floats, which two plans might round differently.

    The steps after the first `own` are those that `_chain` added, and they do no such arithmetic.
    """
    found, pending = [], list(seen := set(positions))
    for position in pending:
        op, operands, _, _ = steps[position]
        is_float_work = any(is_float(steps[x].dtype) for x in operands)
        if position < own and (isinstance(op, Result | Call) or is_float_work):
            found.append(position)
        else:
            pending += (new := set(operands) - seen)
            seen |= new
    return sorted(found)


def _added(updates: Sequence[Update]) -> tuple[tuple[Step, int], ...]:
    return max((update.added for update in updates), key=len, default=())


def _extended(graph: Graph, updates: Sequence[Update]) -> list[Step]:
    return [*graph.steps, *(step for step, _ in _added(updates))]


def _handed_over(graph: Graph, updates: Sequence[Update]) -> list[int]:
    positions = (x for update in updates for x in update.positions)
    return _from_floats(_extended(graph, updates), positions, len(graph.steps))


def overwriting(graph: Graph, updates: Sequence[Update]) -> InPlaceGraph:
    """`graph`, free to make `updates` in place. Its steps keep their numbers.

    It takes the first outputs of `saving` as more inputs, so that both have the same positions.
    """
    steps = list(graph.steps)
    first = 1 + max(step.op.index for step in steps if isinstance(step.op, Input))
    for number, position in enumerate(_handed_over(graph, updates), first):
        steps[position] = steps[position]._replace(op=Input(number), operands=())
    return InPlaceGraph(tuple(steps), graph.outputs, tuple((x.input, x.output) for x in updates))


def saving(graph: Graph, updates: Sequence[Update], taken: Collection[int]) -> Save:
    """Computes the extra inputs of `overwriting`, and then the record of each input in `taken`."""
    leaves = {x.op: k for k, x in enumerate(graph.steps) if isinstance(x.op, (Input, Parameter))}
    roots = [k for op, k in leaves.items() if isinstance(op, Parameter) or op.index in taken]
    every = _extended(graph, updates)
    kept = exported.cone(every, [*roots, *(x for update in updates for x in update.positions)])
    blamed = [*range(len(graph.steps)), *(owner for _, owner in _added(updates))]
    places: dict[Step, int] = {}  # Equal steps are merged, since each layer of a model has its own.
    origins: list[int] = []

    def add(step: Step, origin: int) -> int:
        if (place := places.setdefault(step, len(origins))) == len(origins):
            origins.append(origin)
        return place

    new, inputs = dict[int, int](), dict[int, int]()
    for old in kept:
        op, operands, shape, dtype = every[old]
        if isinstance(op, Input):
            op = Input(inputs.setdefault(op.index, len(inputs)), op.packed)
        new[old] = add(Step(op, tuple([new[x] for x in operands]), shape, dtype), blamed[old])
    saved = [new[x] for x in _handed_over(graph, updates)]
    for number, output, layout, positions, _ in updates:
        rest, origin, dtype = (new[x] for x in positions), graph.outputs[output], layout.dtype
        for view, shape, place in layout.regions if number in taken else ():
            at = [] if place else [next(rest)]
            whole = add(Step(Reshape(), (new[leaves[Input(number)]],), view, dtype), origin)
            saved += [*at, add(Step(place or Gather(0), (whole, *at), shape, dtype), origin)]
    steps, outputs = tuple(places), {x: k for k, x in enumerate(dict.fromkeys(saved))}
    arrays = [outputs[x] for x in saved]
    return Save(Graph(steps, tuple(outputs)), origins, list(inputs), arrays, _scalar_checks(steps))


def _scalar_checks(steps: Sequence[Step]) -> list[tuple[int, CheckIndex]] | None:
    found = []
    for op, operands, _, _ in steps:
        if isinstance(op, CheckIndex):
            source = steps[operands[0]]
            while isinstance(source.op, View):
                source = steps[source.operands[0]]
            if not isinstance(source.op, Parameter):
                return None
            found.append((source.op.index, op))
        elif may_fail(op):
            return None
    return found


@lru_cache(256)
def restoring(layout: Layout) -> tuple[InPlaceGraph, Graph]:
    """Two graphs of a tensor and a record: one applies the record, and the other saves its inverse.

    The second gives just the elements of each region, since the positions stay the same.
    """

    def apply(x: Node, *record: Node) -> list[Node]:
        arrays = iter(record)
        for region in layout.regions:
            x = node.reshape(x, region.view)
            if region.place:
                whole = list(map(range, x.shape))
                x = node.assemble(x.shape, [(x, whole), (next(arrays), region.ranges())])
            else:
                x = node.scatter("set", x, next(arrays), next(arrays))
        return [node.reshape(x, layout.shape)]

    def read(x: Node, *record: Node) -> list[Node]:
        arrays, found = iter(record), []
        for region in layout.regions:
            view = node.reshape(x, region.view)
            if region.place:
                found.append(node.take_ranges(view, region.ranges()))
            else:
                found.append(node.gather(view, next(arrays), 0))
            next(arrays)
        return found

    like = [Placeholder(*kind) for kind in [(layout.shape, layout.dtype), *layout.types]]
    applying = define(apply, *like)
    return InPlaceGraph(applying.steps, applying.outputs, ((0, 0),)), define(read, *like)


def copying(layout: Layout) -> Graph:
    """The graph that copies a tensor."""
    return Graph((Step(Input(0), (), layout.shape, layout.dtype),), (0,))
