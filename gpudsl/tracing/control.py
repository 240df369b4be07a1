"""`cond`, `fori_loop` and `while_loop`: control flow that stays on the device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

from gpudsl.base import trees
from gpudsl.base.accumulators import is_narrow, warn_narrow
from gpudsl.base.dtypes import BOOL, F32, F64, I64, DType, is_float, is_integer, promote
from gpudsl.base.errors import GPUError, InvalidArgument, InvalidShape
from gpudsl.base.location import caller
from gpudsl.graph import node
from gpudsl.graph.freeze import enclose
from gpudsl.graph.node import Node, Placeholder, Source
from gpudsl.graph.primitives import Branch, Constant, Loop, Map
from gpudsl.tensor.host import is_array_like
from gpudsl.tensor.operands import converted, fits, is_weak, node_of, operand, promotable
from gpudsl.tensor.tensor import AnyTensor, Tensor, Tensor0
from gpudsl.tracing import carries, nests
from gpudsl.tracing.carries import WEAK_FLOAT, WEAK_INT, Tree, Type, as_type, join_types, type_of
from gpudsl.tracing.placeholders import LoopArgument
from gpudsl.tracing.trace import call_traced

T = TypeVar("T", bound=AnyTensor)


@overload
def cond(
    pred: object, if_true: Callable[..., T], if_false: Callable[..., T], *operands: object
) -> T: ...
@overload
def cond(
    pred: object, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: object
) -> Any: ...
def cond(
    pred: object, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: object
) -> Any:
    """`if_true(*operands) if pred else if_false(*operands)`, for a `pred` of shape `()`.

    Both functions are traced, and only one runs. They give trees of the same structure, shapes and
    dtypes, except that a Python number takes the dtype that the other branch has in its place.
    """
    flag = _flag("cond: the predicate", pred)
    leaves, structure = trees.flatten(operands)
    leaves = list(map(_argument, leaves))
    since = node.next_serial()
    true_tree, false_tree = (
        Tree(_call("cond", f, *trees.unflatten(structure, leaves)), f"the result of {name}")
        for f, name in ((if_true, "if_true"), (if_false, "if_false"))
    )
    true_tree.check_matches("cond", false_tree)
    weak: set[str] = set()
    found: dict[str, Node] = {}
    pairs: dict[str, tuple[Node, Node]] = {}
    for path, leaf in true_tree.data.items():
        types = type_of(leaf), type_of(false_tree.data[path])
        dtype, is_number = carries.common_type([leaf, false_tree.data[path]])
        a, b = as_type(leaf, dtype), as_type(false_tree.data[path], dtype)
        if a is None or b is None:
            message = true_tree.mismatch("cond", false_tree, path, *types)
            raise InvalidArgument(f"{message}: use astype")
        if is_number:
            weak.add(path)
        if a is b and a.serial < since:
            found[path] = a
        elif path in weak and _is_arithmetic([a, b], since):
            # Even a device with no float64 can pick between two Python floats.
            found[path] = node.elementwise("where", [flag, a, b], dtype)
        else:
            pairs[path] = a, b
    if pairs:
        sides = list(zip(*pairs.values(), strict=True))
        bodies, captured, lines = enclose(sides, [node.leaf(Placeholder((), BOOL))], since)
        found |= zip(pairs, node.control(Branch(bodies), [flag, *captured], lines), strict=True)
    return true_tree.with_data({path: Tensor(x, weak=path in weak) for path, x in found.items()})


@overload
def fori_loop(lower: object, upper: object, body: Callable[[Tensor0[Any], T], T], init: T) -> T: ...
@overload
def fori_loop(
    lower: object, upper: object, body: Callable[[Tensor0[Any], Any], Any], init: object
) -> Any: ...
def fori_loop(lower: object, upper: object, body: Callable[..., Any], init: object) -> Any:
    """The last `carry` of `for i in range(lower, upper): carry = body(i, carry)`, from `init`.

    The bounds are integers, or integer tensors of shape `()`. `i` has their dtype, and for Python
    ints is an int64 that widens no float. `body` keeps the structure, shapes and dtypes of the
    carry, which is a tree. A Python number in `init` takes the dtype that `body` gives it.
    """
    start, stop = _bounds(lower, upper)
    trips = None
    if isinstance(start.op, Constant) and isinstance(stop.op, Constant):
        ends: list[Any] = [start.op.value(start.dtype), stop.op.value(stop.dtype)]
        trips = max(int(ends[1]) - int(ends[0]), 0)
    counter: AnyTensor = Tensor(start, weak=is_weak(lower) and is_weak(upper))
    traced = _trace_body("fori_loop", body, init, [counter])
    if traced.stand_ins is not None:
        return traced.stand_ins
    # The body runs only below `stop`, so this cannot overflow.
    after = node.elementwise("add", [traced.counters[0], converted(1, start.dtype)], start.dtype)
    first, again = (node.elementwise("less", [i, stop], BOOL) for i in (start, after))
    return traced.build_loop([first, start], [again, after], trips)


@overload
def while_loop(cond: Callable[[T], object], body: Callable[[T], T], init: T) -> T: ...
@overload
def while_loop(cond: Callable[[Any], object], body: Callable[[Any], Any], init: object) -> Any: ...
def while_loop(cond: Callable[..., object], body: Callable[..., Any], init: object) -> Any:
    """The last `carry` of `while cond(carry): carry = body(carry)`, from `init`.

    `cond` gives a tensor of shape `()`. `body` keeps the structure, shapes and dtypes of the carry,
    which is a tree. A Python number in `init` takes the dtype that `body` gives it.
    """
    traced = _trace_body("while_loop", body, init, [])
    if traced.stand_ins is not None:
        return traced.stand_ins
    first, again = (
        _flag("while_loop: the result of cond", _call("while_loop", cond, traced.tree(values)))
        for values in (traced.initial, traced.results())
    )
    return traced.build_loop([first], [again], None)


class _TracedBody(NamedTuple):
    """A loop's body, traced for a carry of `types`. Each dict is keyed by the path of a leaf.

    Attributes:
        has_stand_ins: Whether a loop inside it was not built, so that it only shows types.
        stand_ins: If this loop is not to be built, the tree that takes the place of its result.
    """

    name: str
    given: Tree
    types: dict[str, Type]
    initial: dict[str, Node]
    since: int
    counters: list[Node]
    arguments: dict[str, Node]
    returned: Tree
    has_stand_ins: bool
    stand_ins: Any = None

    def tree(self, values: dict[str, Node]) -> Any:
        return self.given.with_data(_tensors(self.types, values))

    def returned_nodes(self) -> list[Node]:
        return [x._node for x in self.returned.data.values() if isinstance(x, Tensor)]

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

    def build_loop(self, first: list[Node], again: list[Node], trips: int | None) -> Any:
        """Builds the loop, and gives its final carry.

        `first` holds the continue flag and any counter on entry, and `again` after an iteration.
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
            [flag, *self.counters, *(self.arguments[path] for path in order)],
            self.since,
        )
        operands = [*first, *(self.initial[path] for path in order), *captured]
        last = node.control(Loop(body, trips), operands, lines)[len(first) :]
        return self.tree(self.initial | dict(zip(changed, last, strict=True)))


_Tracer: TypeAlias = Callable[[dict[str, Type]], _TracedBody]


def _tensors(types: dict[str, Type], values: dict[str, Node]) -> dict[str, AnyTensor]:
    return {path: Tensor(x, weak=types[path].weak) for path, x in values.items()}


def _trace_body(
    name: str, body: Callable[..., Any], init: object, counters: list[AnyTensor]
) -> _TracedBody:
    """Traces `body` with the dtypes that the Python numbers in `init` take. See nests.py."""
    given, outer = Tree(init, "the initial carry"), nests.current()
    site, first = outer.next_site(), {path: type_of(leaf) for path, leaf in given.data.items()}

    def trace_with(
        types: dict[str, Type], *, is_probe: bool = True, may_narrow: bool = True
    ) -> _TracedBody:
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
                returned = call_traced(_function(name, body), *counter_tensors, carry)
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
        parts = since, counter_nodes, arguments, result, level.has_stand_ins
        return _TracedBody(name, given, types, initial, *parts)

    has_numbers = any(x.weak for x in first.values())
    traced = trace_with(first, is_probe=has_numbers)
    if has_numbers:
        evidence = getattr(body, "__code__", None), _evidence(traced)
        if (types := site.settled.get(evidence)) is None:
            traced = _narrowed_floats(_widened(traced, trace_with), trace_with)
            types = site.settled[evidence] = traced.types
        if outer.is_probe and types != traced.types:
            outer.has_stand_ins = True
            return traced._replace(stand_ins=_stand_ins(traced, types))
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


def _evidence(traced: _TracedBody) -> Hashable:
    """What a body's first trace shows about the types that the carry will reach."""
    results = tuple(type_of(traced.returned.data[path]) for path in traced.types)
    inferred = tuple(_inferred_types(traced).values())
    return tuple(traced.types.items()), results, inferred, _works_in_float32(traced)


def _stand_ins(traced: _TracedBody, types: dict[str, Type]) -> Any:
    """The result of a loop that is not built: placeholders that have the loop's operands."""
    values = _initial_values(traced.name, traced.given, types)
    own = {*traced.counters, *traced.arguments.values()}
    captured = (
        x
        for x in carries.body_nodes(traced.returned_nodes(), traced.since) - own
        if (x.serial < traced.since or isinstance(x.op, Source)) and not isinstance(x.op, Constant)
    )
    operands = (*values.values(), *captured)
    for path, x in values.items():
        if getattr(traced.returned.data[path], "_node", None) is not traced.arguments[path]:
            values[path] = Node(Placeholder(x.shape, x.dtype), operands, x.shape, x.dtype)
    return traced.given.with_data(_tensors(types, values))


def _numbers(traced: _TracedBody) -> list[str]:
    """The paths of the Python numbers in the initial carry."""
    return [path for path, leaf in traced.given.data.items() if type_of(leaf).weak]


def _widened(traced: _TracedBody, trace_with: _Tracer) -> _TracedBody:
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


def _narrowed_floats(traced: _TracedBody, trace_with: _Tracer) -> _TracedBody:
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


def _inferred_types(traced: _TracedBody) -> dict[str, Type]:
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


def _works_in_float32(traced: _TracedBody) -> bool:
    """Whether the body uses narrower floats, and float64 only for Python floats."""
    roots = [*traced.returned_nodes(), *traced.arguments.values()]
    nodes = carries.body_nodes(roots, traced.since)
    if Type(F64) in traced.types.values() or any(x.dtype == F64 and x.shape for x in nodes):
        return False
    return any(is_float(x.dtype) and x.dtype != F64 for x in nodes)


def _is_arithmetic(results: Sequence[Node], since: int) -> bool:
    """Whether all that a branch does for these results is cheap, and cannot fail."""
    new = [x for x in carries.body_nodes(results, since) if x.serial > since]
    return all(isinstance(x.op, Map | Constant | Source) for x in new)


def _call(name: str, f: Any, *args: Any) -> Any:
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


def _argument(leaf: object) -> object:
    """A branch's argument: a tensor for an array or a float, as under `jit`, or else as given."""
    if isinstance(leaf, Tensor) or not (isinstance(leaf, float) or is_array_like(leaf)):
        return leaf
    return Tensor(node_of(leaf), weak=is_weak(leaf))


def _scalar(what: str, value: object) -> Any:
    if not (isinstance(value, int | float | list | tuple) or is_array_like(value)):
        raise InvalidArgument(f"{what} must be a tensor of shape (), not {value!r}")
    found = operand(value)
    if shape := getattr(found, "shape", ()):
        raise InvalidShape(f"{what} must have shape (), not {shape}")
    return found


def _flag(what: str, value: object) -> Node:
    return converted(_scalar(what, value), BOOL)


def _bounds(lower: object, upper: object) -> tuple[Node, Node]:
    bounds = [_scalar("fori_loop: a bound", bound) for bound in (lower, upper)]
    dtype = promote(*map(promotable, bounds))
    if not is_integer(dtype) or any(type_of(bound).dtype == BOOL for bound in bounds):
        found = " and ".join(str(type_of(bound)) for bound in bounds)
        raise InvalidArgument(f"fori_loop: the bounds must fit one integer dtype, not be {found}")
    if dtype.itemsize < 8 and any(isinstance(x, int) and not fits(x, dtype) for x in bounds):
        dtype = I64
    return converted(bounds[0], dtype), converted(bounds[1], dtype)
