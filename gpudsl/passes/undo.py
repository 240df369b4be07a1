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
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import I64, DType, is_float
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Aliases, Graph, Shape, Step, TensorType
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import (
    Assemble,
    Call,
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


class Layout(NamedTuple):
    """The form of a tensor's undo record."""

    shape: Shape
    dtype: DType
    regions: tuple[Region, ...]

    @property
    def types(self) -> list[TensorType]:
        """Those of the record's arrays: for each region, any positions and then the elements."""
        found: list[TensorType] = []
        for _, shape, place in self.regions:
            found += [] if place else [(shape[:1], I64)]
            found.append((shape, self.dtype))
        return found

    @property
    def tensor_bytes(self) -> int:
        """The size of the tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size of the record."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.types)


class Update(NamedTuple):
    """An output that is an input with a few elements replaced.

    `positions` has the step that gives them, for each region that is not a slice.
    """

    input: int
    output: int
    layout: Layout
    positions: tuple[int, ...]


class Save(NamedTuple):
    """A graph with the inputs of another, and for each of its steps, the step there to blame."""

    graph: Graph
    origins: list[int]


def find_updates(graph: Graph) -> list[Update]:
    """The updates of large inputs for which an undo record is cheaper than a copy."""
    found: dict[int, Update] = {}
    for number, output in enumerate(graph.outputs):
        is_large = graph.steps[output].nbytes >= LEAST_BYTES
        if is_large and (update := _update_of(graph, number)) and _is_cheap(graph, update):
            found[update.input] = update
    return list(found.values())


def _update_of(graph: Graph, number: int) -> Update | None:
    steps, regions, positions = graph.steps, list[Region](), list[int]()
    op, operands, shape, dtype = result = steps[graph.outputs[number]]
    while not isinstance(op, Input):
        if isinstance(op, Scatter):
            regions.append(Region(shape, steps[operands[2]].shape, None))
            positions.append(operands[1])
        elif isinstance(op, Assemble) and steps[operands[0]].shape == shape:
            if set(op.places[0].steps) != {1}:
                return None
            parts = zip(operands[1:], op.places[1:], strict=True)
            regions += [Region(shape, steps[part].shape, place) for part, place in parts]
        elif op != Reshape() and not (op == Map("cast") and np.can_cast(result.dtype, dtype)):
            return None
        if regions and operands[0] in graph.outputs:  # That earlier version takes the buffer.
            return None
        op, operands, shape, dtype = steps[operands[0]]
    if op.packed or dtype != result.dtype or not regions or any(0 in x.shape for x in regions):
        return None
    return Update(op.index, number, Layout(shape, dtype, tuple(regions)), tuple(positions))


def _is_cheap(graph: Graph, update: Update) -> bool:
    """Whether the record is small, and its positions can be computed twice at little cost."""
    size, work = math.prod(update.layout.shape), 0
    cone = _subgraph(graph, _cone(graph, update.positions), ())
    for op, operands, shape, _ in cone.steps:
        if isinstance(op, Map | Gather | Scatter | Assemble):
            work += math.prod(shape)
        elif not isinstance(op, View | Result):
            work += sum(math.prod(cone.steps[x].shape) for x in operands)
    ops = [step.op for _, step, _ in cone.nested(calls=True)]
    if any(isinstance(op, Loop) or (isinstance(op, Run) and not _is_brief(op)) for op in ops):
        return False
    return work < size and update.layout.nbytes <= _MOST_SAVED * update.layout.tensor_bytes


def _is_brief(run: Run) -> bool:
    has_effects = any(isinstance(x, s.Extern | s.Print) for x in run.program.statements())
    return not (has_effects or run.program.may_go_on)


def _cone(graph: Graph, roots: Iterable[int]) -> list[int]:
    """The steps that `roots` are computed from, and they themselves, in order."""
    found = list(seen := set(roots))
    for position in found:
        new = set(graph.steps[position].operands) - seen
        found += new
        seen |= new
    return sorted(seen)


def _subgraph(graph: Graph, kept: Sequence[int], outputs: Iterable[int]) -> Graph:
    new = {old: position for position, old in enumerate(kept)}
    steps = (graph.steps[old] for old in kept)
    return Graph(
        tuple(step._replace(operands=tuple([new[x] for x in step.operands])) for step in steps),
        tuple(new[x] for x in outputs),
    )


def _handed_over(graph: Graph, updates: Sequence[Update]) -> list[int]:
    """The steps at which positions come from floats, which two plans might round differently."""
    steps, found = graph.steps, []
    pending = list(seen := {x for update in updates for x in update.positions})
    for position in pending:
        op, operands, _, _ = steps[position]
        if isinstance(op, Result | Call) or any(is_float(steps[x].dtype) for x in operands):
            found.append(position)
        else:
            pending += (new := set(operands) - seen)
            seen |= new
    return sorted(found)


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
    leaves = [k for k, step in enumerate(graph.steps) if isinstance(step.op, Input | Parameter)]
    origins = _cone(graph, [*leaves, *(x for update in updates for x in update.positions)])
    cone, new = (
        _subgraph(graph, origins, _handed_over(graph, updates)),
        {old: k for k, old in enumerate(origins)},
    )
    steps, outputs = list(cone.steps), list(cone.outputs)
    inputs = {step.op: position for position, step in enumerate(steps)}
    for number, output, (_, dtype, regions), positions in updates:
        rest = (new[x] for x in positions)
        for view, shape, place in regions if number in taken else ():
            at = [] if place else [next(rest)]
            steps.append(Step(Reshape(), (inputs[Input(number)],), view, dtype))
            steps.append(Step(place or Gather(0), (len(steps) - 1, *at), shape, dtype))
            outputs += [*at, len(steps) - 1]
            origins += [graph.outputs[output]] * 2
    return Save(Graph(tuple(steps), tuple(outputs)), origins)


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
