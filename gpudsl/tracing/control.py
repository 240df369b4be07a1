"""`cond`, `fori_loop` and `while_loop`: control flow that stays on the device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from gpudsl.base import trees
from gpudsl.base.dtypes import BOOL, F32, F64, I64, DType, is_float, is_integer, promote
from gpudsl.base.errors import GPUError, InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.freeze import enclose
from gpudsl.graph.node import Node, Placeholder, Source
from gpudsl.graph.primitives import Branch, Constant, Loop, Map
from gpudsl.tensor.host import is_array_like
from gpudsl.tensor.operands import converted, fits, is_weak, node_of, operand, promotable
from gpudsl.tensor.tensor import AnyTensor, Tensor, Tensor0
from gpudsl.tracing.carries import (
    WEAK_FLOAT,
    WEAK_INT,
    Tree,
    Type,
    as_type,
    common_type,
    joined,
    nodes_under,
    origins,
    type_of,
)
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
    yes, no = (
        Tree(_call("cond", f, *trees.unflatten(structure, leaves)), f"the result of {name}")
        for f, name in ((if_true, "if_true"), (if_false, "if_false"))
    )
    yes.check_matches("cond", no)
    weak: set[str] = set()
    found: dict[str, Node] = {}
    pairs: dict[str, tuple[Node, Node]] = {}
    for path, leaf in yes.data.items():
        types = type_of(leaf), type_of(no.data[path])
        dtype, is_number = common_type([leaf, no.data[path]])
        a, b = as_type(leaf, dtype), as_type(no.data[path], dtype)
        if a is None or b is None:
            raise InvalidArgument(yes.differs("cond", no, path, *types) + ": use astype")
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
    return yes.holding({path: Tensor(x, weak=path in weak) for path, x in found.items()})


@overload
def fori_loop(lower: object, upper: object, body: Callable[[Tensor0[Any], T], T], init: T) -> T: ...
@overload
def fori_loop(
    lower: object, upper: object, body: Callable[[Tensor0[Any], Any], Any], init: object
) -> Any: ...
def fori_loop(lower: object, upper: object, body: Callable[..., Any], init: object) -> Any:
    """The last `carry` of `for i in range(lower, upper): carry = body(i, carry)`, from `init`.

    The bounds are integers, or integer tensors of shape `()`. `i` has their dtype. For Python's it
    is an int64 that widens no float. `body` keeps the structure, shapes and dtypes of the carry,
    which is a tree. A Python number in `init` takes the dtype that `body` gives it.
    """
    start, stop = _bounds(lower, upper)
    trips = None
    if isinstance(start.op, Constant) and isinstance(stop.op, Constant):
        ends: list[Any] = [start.op.value(start.dtype), stop.op.value(stop.dtype)]
        trips = max(int(ends[1]) - int(ends[0]), 0)
    step = _settled(
        "fori_loop", body, init, [Tensor(start, weak=is_weak(lower) and is_weak(upper))]
    )
    # The body runs only below `stop`, so this cannot overflow.
    after = node.elementwise("add", [step.counters[0], converted(1, start.dtype)], start.dtype)
    first, again = (node.elementwise("less", [i, stop], BOOL) for i in (start, after))
    return step.looped([first, start], [again, after], trips)


@overload
def while_loop(cond: Callable[[T], object], body: Callable[[T], T], init: T) -> T: ...
@overload
def while_loop(cond: Callable[[Any], object], body: Callable[[Any], Any], init: object) -> Any: ...
def while_loop(cond: Callable[..., object], body: Callable[..., Any], init: object) -> Any:
    """The last `carry` of `while cond(carry): carry = body(carry)`, from `init`.

    `cond` gives a tensor of shape `()`. `body` keeps the structure, shapes and dtypes of the carry,
    which is a tree. A Python number in `init` takes the dtype that `body` gives it.
    """
    step = _settled("while_loop", body, init, [])
    first, again = (
        _flag("while_loop: the result of cond", _call("while_loop", cond, step.tree(values)))
        for values in (step.initial, step.results())
    )
    return step.looped([first], [again], None)


class _Step(NamedTuple):
    """A loop's body, traced for a carry of `types`. Each dict is keyed by the paths of its data."""

    name: str
    given: Tree
    types: dict[str, Type]
    initial: dict[str, Node]
    since: int
    counters: list[Node]
    arguments: dict[str, Node]
    returned: Tree

    def tree(self, values: dict[str, Node]) -> Any:
        return self.given.holding(_tensors(self.types, values))

    def results(self) -> dict[str, Node]:
        found = {}
        for path, wanted in self.types.items():
            leaf = self.returned.data[path]
            if (result := as_type(leaf, wanted.dtype)) is None:
                types = type_of(self.given.data[path]), type_of(leaf)
                message = self.given.differs(self.name, self.returned, path, *types)
                raise InvalidArgument(f"{message}: a carry keeps its dtype, so use astype")
            found[path] = result
        return found

    def looped(self, first: list[Node], again: list[Node], trips: int | None) -> Any:
        """The last carry. `first` and `again` have the flag and any counter, before and after."""
        results = self.results()
        changed = [path for path, x in results.items() if x is not self.arguments[path]]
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


def _tensors(types: dict[str, Type], values: dict[str, Node]) -> dict[str, AnyTensor]:
    return {path: Tensor(x, weak=types[path].weak) for path, x in values.items()}


def _settled(name: str, body: Callable[..., Any], init: object, counters: list[AnyTensor]) -> _Step:
    """Traces `body` once, or until each Python number in `init` has found its dtype."""
    given = Tree(init, "the initial carry")

    def traced(types: dict[str, Type], *, seeking: bool = True) -> _Step:
        initial = {path: _first(name, leaf, types[path].dtype) for path, leaf in given.data.items()}
        since = node.next_serial()
        counting = [node.leaf(LoopArgument(x.shape, x.dtype)) for x in counters]
        arguments = {
            path: node.leaf(LoopArgument(x.shape, x.dtype, may_narrow=seeking))
            for path, x in initial.items()
        }
        shown: list[AnyTensor] = [
            Tensor(x, weak=is_weak(each)) for x, each in zip(counting, counters, strict=True)
        ]
        returned = _call(name, body, *shown, given.holding(_tensors(types, arguments)))
        named = [("counter", x) for x in counting] + [
            (f"carry{p}", x) for p, x in arguments.items()
        ]
        for label, x in named:
            assert isinstance(x.op, LoopArgument)
            x.op.description = f"{label}, {x.dtype}{list(x.shape)}, of the {name} at {x.where}"
        result = Tree(returned, "the result of the body")
        given.check_matches(name, result)
        return _Step(name, given, types, initial, since, counting, arguments, result)

    step = traced({path: type_of(leaf) for path, leaf in given.data.items()})
    numbers = [path for path, leaf in given.data.items() if type_of(leaf).weak]
    while True:  # Types only ever widen, so this ends.
        types = step.types
        plain = {at: joined([types[at], type_of(step.returned.data[at])]) for at in numbers}
        widened = {at: x for at, x in plain.items() if x.dtype != types[at].dtype}
        if (guessed := types | _guesses(step)) != types:
            try:
                step = traced(guessed)
            except GPUError:  # The body widens on purpose, to make room for a number.
                step = traced(types | {at: plain[at] for at in numbers if guessed[at] != types[at]})
        elif widened:
            step = traced(types | widened)
        else:
            break
    results, sources = step.results(), (x.op for x in step.arguments.values())
    if any(isinstance(each, LoopArgument) and each.has_narrowed for each in sources):
        return traced(step.types, seeking=False)  # It has stayed an int64, and so this will fail.
    floats = [
        path
        for path in numbers
        if step.types[path] == WEAK_FLOAT and results[path] is not step.arguments[path]
    ]
    if floats and _works_in_float32(step):
        with contextlib.suppress(GPUError):
            narrowed = traced(step.types | dict.fromkeys(floats, Type(F32)))
            narrowed.results()
            return narrowed
    return step


def _first(name: str, leaf: Any, dtype: DType) -> Node:
    if (found := as_type(leaf, dtype)) is None:
        raise InvalidArgument(
            f"{name}: the initial carry has int64 where the body gives {dtype}: use astype"
        )
    return found


def _guesses(step: _Step) -> dict[str, Type]:
    """The types that the body would give the Python numbers of the carry, were they such."""
    weak = {x: path for path, x in step.arguments.items() if step.types[path].weak}
    found = {}
    for path in weak.values():
        leaf = step.returned.data[path]
        found[path] = joined([step.types[path], *origins(leaf, weak)])
        is_unexplained = type_of(leaf).dtype == F64 and found[path].dtype in (I64, F64)
        if step.types[path] == WEAK_INT and is_unexplained:  # As a float it will widen nothing.
            found[path] = WEAK_FLOAT
    return found


def _works_in_float32(step: _Step) -> bool:
    """Whether the loop has narrower floats, and no float64 but what Python's numbers bring."""
    nodes = nodes_under([*step.results().values(), *step.arguments.values()], step.since)
    if Type(F64) in step.types.values() or any(x.dtype == F64 and x.shape for x in nodes):
        return False
    return any(is_float(x.dtype) and x.dtype != F64 for x in nodes)


def _is_arithmetic(results: Sequence[Node], since: int) -> bool:
    """Whether all that a branch does for these results is cheap, and cannot fail."""
    new = [x for x in nodes_under(results, since) if x.serial > since]
    return all(isinstance(x.op, Map | Constant | Source) for x in new)


def _call(name: str, f: Any, *args: Any) -> Any:
    if not callable(f):
        raise InvalidArgument(f"{name} takes functions, not {f!r}")
    return call_traced(f, *args)


def _argument(leaf: object) -> object:
    """A branch gets arrays and floats as a jit function does, and anything else as it is."""
    if isinstance(leaf, Tensor) or not (isinstance(leaf, float) or is_array_like(leaf)):
        return leaf
    return Tensor(node_of(leaf), weak=is_weak(leaf))


def _lone(what: str, value: object) -> Any:
    if not (isinstance(value, int | float | list | tuple) or is_array_like(value)):
        raise InvalidArgument(f"{what} must be a tensor of shape (), not {value!r}")
    found = operand(value)
    if shape := getattr(found, "shape", ()):
        raise InvalidShape(f"{what} must have shape (), not {shape}")
    return found


def _flag(what: str, value: object) -> Node:
    return converted(_lone(what, value), BOOL)


def _bounds(lower: object, upper: object) -> tuple[Node, Node]:
    bounds = [_lone("fori_loop: a bound", each) for each in (lower, upper)]
    dtype = promote(*map(promotable, bounds))
    if not is_integer(dtype) or any(type_of(each).dtype == BOOL for each in bounds):
        found = " and ".join(str(type_of(each)) for each in bounds)
        raise InvalidArgument(f"fori_loop: the bounds must fit one integer dtype, not be {found}")
    if dtype.itemsize < 8 and any(isinstance(x, int) and not fits(x, dtype) for x in bounds):
        dtype = I64
    return converted(bounds[0], dtype), converted(bounds[1], dtype)
