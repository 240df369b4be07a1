"""Traces the body of a loop until the dtypes of its carry settle, and builds the `Loop`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gpudsl.base.accumulators import is_narrow, warn_narrow
from gpudsl.base.dtypes import BOOL, F32, F64, I64, DType, is_float
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.base.location import caller
from gpudsl.graph import node
from gpudsl.graph.freeze import enclose
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node, Placeholder, Source
from gpudsl.graph.primitives import Constant, Loop
from gpudsl.tensor.operands import is_weak
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tracing import carries, nests
from gpudsl.tracing.carries import WEAK_FLOAT, WEAK_INT, Tree, Type, as_type, join_types, type_of
from gpudsl.tracing.placeholders import LoopArgument
from gpudsl.tracing.trace import call_traced


class StandIns(NamedTuple):
    """Placeholders for the final carry of a loop, and by path for what one of its passes emits."""

    carry: Any
    emitted: dict[str, Node]


class _Settled(NamedTuple):
    """The types that a carry reached, and those of what the body then emitted."""

    carry: dict[str, Type]
    emitted: dict[str, Type]


class TracedBody(NamedTuple):
    """A loop's body, traced for a carry of `types`. Each dict is keyed by the path of a leaf.

    Attributes:
        returned: The next carry.
        emitted: What each pass gives beside the carry, to be stacked.
        has_stand_ins: Whether a loop inside it was not built, so that it only shows types.
        stand_ins: If this loop is not to be built, what takes the place of its results.
    """

    name: str
    given: Tree
    types: dict[str, Type]
    initial: dict[str, Node]
    since: int
    counters: list[Node]
    arguments: dict[str, Node]
    returned: Tree
    emitted: Tree
    has_stand_ins: bool
    stand_ins: StandIns | None = None

    def tree(self, values: dict[str, Node]) -> Any:
        return self.given.with_data(_tensors(self.types, values))

    def returned_nodes(self) -> list[Node]:
        leaves = (*self.returned.data.values(), *self.emitted.data.values())
        return [x._node for x in leaves if isinstance(x, Tensor)]

    def emitted_types(self) -> dict[str, Type]:
        return {path: type_of(leaf) for path, leaf in self.emitted.data.items()}

    def results(self) -> dict[str, Node]:
        found = {}
        for path, wanted in self.types.items():
            leaf = self.returned.data[path]
            if (result := as_type(leaf, wanted.dtype)) is None:
                types = type_of(self.given.data[path]), type_of(leaf)
                message = self.given.mismatch(self.name, self.returned, path, *types)
                raise InvalidArgument(f"{message}: a carry keeps its dtype, so use astype")
            found[path] = result
        return found

    def build_loop(
        self, first: list[Node], again: list[Node], trips: int | None, hidden: Sequence[Node] = ()
    ) -> tuple[Any, list[Node]]:
        """Builds the loop. Gives its final carry, and the final values of `hidden`.

        `hidden` are the placeholders of more carried values, which the user's body does not see.
        `first` holds the continue flag, any counter and those values on entry, and `again` holds
        them after an iteration.
        """
        results = self.results()
        changed = [path for path, x in results.items() if x is not self.arguments[path]]
        for path in changed:
            argument = self.arguments[path]
            is_suspect = type_of(self.given.data[path]) == WEAK_INT and is_narrow(argument.dtype)
            if is_suspect and carries.grows(argument, results[path], self.since):
                warn_narrow(caller(), f"the carry{path} of {self.name}", argument.dtype)
        order = changed + [path for path in results if path not in changed]
        flag = node.leaf(Placeholder((), BOOL))
        (body,), captured, lines = enclose(
            [again + [results[path] for path in changed]],
            [flag, *self.counters, *hidden, *(self.arguments[path] for path in order)],
            self.since,
        )
        operands = [*first, *(self.initial[path] for path in order), *captured]
        last = node.control(Loop(body, trips), operands, lines)
        carry = self.initial | dict(zip(changed, last[len(first) :], strict=True))
        return self.tree(carry), last[len(first) - len(hidden) : len(first)]


_Tracer: TypeAlias = Callable[[dict[str, Type]], TracedBody]


def _tensors(types: dict[str, Type], values: dict[str, Node]) -> dict[str, AnyTensor]:
    return {path: Tensor(x, weak=types[path].weak) for path, x in values.items()}


def _emitting_nothing(body: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    return call_traced(body, *arguments), None


def trace_body(
    name: str,
    body: Callable[..., Any],
    init: object,
    counters: list[AnyTensor],
    invoke: Callable[..., tuple[Any, Any]] = _emitting_nothing,
) -> TracedBody:
    """Traces `body` with the dtypes that the Python numbers in `init` take. See nests.py.

    `invoke(body, *counters, carry)` makes one pass, and gives the next carry and what it emits.
    """
    given, outer = Tree(init, "the initial carry"), nests.current()
    site, first = outer.next_site(), {path: type_of(leaf) for path, leaf in given.data.items()}

    def trace_with(
        types: dict[str, Type], *, is_probe: bool = True, may_narrow: bool = True
    ) -> TracedBody:
        initial = _initial_values(name, given, types)
        since = node.next_serial()
        counter_nodes = [node.leaf(LoopArgument(x.shape, x.dtype)) for x in counters]
        arguments = {
            path: node.leaf(LoopArgument(x.shape, x.dtype, may_narrow=may_narrow))
            for path, x in initial.items()
        }
        pairs = zip(counter_nodes, counters, strict=True)
        counter_tensors: list[AnyTensor] = [Tensor(x, weak=is_weak(start)) for x, start in pairs]
        carry = given.with_data(_tensors(types, arguments))
        level = outer.within(site, is_probe=is_probe or outer.is_probe)
        try:
            with nests.entered(level):
                returned, emitted = invoke(_function(name, body), *counter_tensors, carry)
        except Exception:
            outer.has_stand_ins |= outer.is_probe and level.has_stand_ins
            if outer.is_probe or not level.has_stand_ins:
                raise
            # The body may have tried to run a stand-in. If not, the same error comes again.
            return trace_with(types, is_probe=False, may_narrow=may_narrow)
        named = [("counter", x) for x in counter_nodes]
        named += [(f"carry{path}", x) for path, x in arguments.items()]
        for label, x in named:
            assert isinstance(x.op, LoopArgument)
            x.op.description = f"{label}, {x.dtype}{list(x.shape)}, of the {name} at {x.where}"
        result = Tree(returned, "the result of the body")
        given.check_matches(name, result)
        parts = since, counter_nodes, arguments, result, Tree(emitted, "the y of the body")
        return TracedBody(name, given, types, initial, *parts, level.has_stand_ins)

    has_numbers = any(x.weak for x in first.values())
    traced = trace_with(first, is_probe=has_numbers)
    if has_numbers:
        evidence = getattr(body, "__code__", None), _evidence(traced)
        if (settled := site.settled.get(evidence)) is None:
            traced = _narrowed_floats(_widened(traced, trace_with), trace_with)
            settled = site.settled[evidence] = _Settled(traced.types, traced.emitted_types())
        types = settled.carry
        if outer.is_probe and types != traced.types:
            outer.has_stand_ins = True
            return traced._replace(stand_ins=_stand_ins(traced, settled))
        trace_fully = functools.partial(trace_with, is_probe=False)
        if types != traced.types or (traced.has_stand_ins and not outer.is_probe):
            traced = _widened(trace_fully(types), trace_fully)
        traced.results()
        sources = (x.op for x in traced.arguments.values())
        if any(isinstance(x, LoopArgument) and x.has_narrowed for x in sources):
            # The body narrowed a number that has stayed an int64. A strict trace raises the error.
            traced = trace_fully(traced.types, may_narrow=False)
    outer.has_stand_ins |= traced.has_stand_ins
    return traced


def _evidence(traced: TracedBody) -> Hashable:
    """What a body's first trace shows about the types that the carry will reach."""
    results = tuple(type_of(traced.returned.data[path]) for path in traced.types)
    inferred = tuple(_inferred_types(traced).values())
    weak = [x for path, x in traced.arguments.items() if traced.types[path].weak]
    emitted = tuple(
        (path, type_of(leaf), frozenset(carries.source_types(leaf, weak)))
        for path, leaf in traced.emitted.data.items()
    )
    return tuple(traced.types.items()), results, inferred, emitted, _works_in_float32(traced)


def _stand_ins(traced: TracedBody, settled: _Settled) -> StandIns:
    """The results of a loop that is not built: placeholders that have the loop's operands."""
    values = _initial_values(traced.name, traced.given, settled.carry)
    own = {*traced.counters, *traced.arguments.values()}
    captured = (
        x
        for x in carries.body_nodes(traced.returned_nodes(), traced.since) - own
        if (x.serial < traced.since or isinstance(x.op, Source)) and not isinstance(x.op, Constant)
    )
    operands = (*values.values(), *captured)

    def stand_in(shape: Shape, dtype: DType) -> Node:
        return Node(Placeholder(shape, dtype), operands, shape, dtype)

    for path, x in values.items():
        if getattr(traced.returned.data[path], "_node", None) is not traced.arguments[path]:
            values[path] = stand_in(x.shape, x.dtype)
    types = traced.emitted_types() | settled.emitted
    emitted = {
        path: stand_in(getattr(leaf, "shape", ()), types[path].dtype)
        for path, leaf in traced.emitted.data.items()
    }
    return StandIns(traced.given.with_data(_tensors(settled.carry, values)), emitted)


def _numbers(traced: TracedBody) -> list[str]:
    """The paths of the Python numbers in the initial carry."""
    return [path for path, leaf in traced.given.data.items() if type_of(leaf).weak]


def _widened(traced: TracedBody, trace_with: _Tracer) -> TracedBody:
    """Traces the body again until the dtypes of the carry's Python numbers reach a fixed point."""
    numbers = _numbers(traced)
    while True:  # Types only ever widen, so this ends.
        types = traced.types
        plain = {
            path: join_types([types[path], type_of(traced.returned.data[path])]) for path in numbers
        }
        widened = {path: x for path, x in plain.items() if x.dtype != types[path].dtype}
        if (inferred := types | _inferred_types(traced)) != types:
            try:
                traced = trace_with(inferred)
            except GPUError:  # The body needs the wider type, as for a large constant.
                changed = (path for path in numbers if inferred[path] != types[path])
                traced = trace_with(types | {path: plain[path] for path in changed})
        elif widened:
            traced = trace_with(types | widened)
        else:
            return traced


def _narrowed_floats(traced: TracedBody, trace_with: _Tracer) -> TracedBody:
    """The body with float32 for the Python floats that it changes, if it has no use for float64."""
    results = traced.results()
    floats = [
        path
        for path in _numbers(traced)
        if traced.types[path] == WEAK_FLOAT and results[path] is not traced.arguments[path]
    ]
    if floats and _works_in_float32(traced):
        with contextlib.suppress(GPUError):
            narrowed = trace_with(traced.types | dict.fromkeys(floats, Type(F32)))
            narrowed.results()
            return narrowed
    return traced


def _initial_values(name: str, given: Tree, types: dict[str, Type]) -> dict[str, Node]:
    return {path: _initial_value(name, x, types[path].dtype) for path, x in given.data.items()}


def _initial_value(name: str, leaf: Any, dtype: DType) -> Node:
    if (found := as_type(leaf, dtype)) is None:
        raise InvalidArgument(
            f"{name}: the initial carry has int64 where the body gives {dtype}: use astype"
        )
    return found


def _inferred_types(traced: TracedBody) -> dict[str, Type]:
    """The types that the carry's Python numbers would get if the body saw real Python numbers."""
    weak = {x: path for path, x in traced.arguments.items() if traced.types[path].weak}
    found = {}
    for path in weak.values():
        leaf = traced.returned.data[path]
        found[path] = join_types([traced.types[path], *carries.source_types(leaf, weak)])
        is_unexplained = type_of(leaf).dtype == F64 and found[path].dtype in (I64, F64)
        if traced.types[path] == WEAK_INT and is_unexplained:  # As a float it will widen nothing.
            found[path] = WEAK_FLOAT
    return found


def _works_in_float32(traced: TracedBody) -> bool:
    """Whether the body uses narrower floats, and float64 only for Python floats."""
    roots = [*traced.returned_nodes(), *traced.arguments.values()]
    nodes = carries.body_nodes(roots, traced.since)
    if Type(F64) in traced.types.values() or any(x.dtype == F64 and x.shape for x in nodes):
        return False
    return any(is_float(x.dtype) and x.dtype != F64 for x in nodes)


def call_nested(name: str, f: Any, *args: Any) -> Any:
    """Traces a branch, or the condition of a loop, one level further into the nest."""
    outer = nests.current()
    level = outer.within(outer.next_site(), is_probe=outer.is_probe)
    try:
        with nests.entered(level):
            return call_traced(_function(name, f), *args)
    finally:
        outer.has_stand_ins |= level.has_stand_ins


def _function(name: str, f: Any) -> Any:
    if not callable(f):
        raise InvalidArgument(f"{name} takes functions, not {f!r}")
    return f
