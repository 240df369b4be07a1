"""`cond`, `fori_loop`, `scan_loop` and `while_loop`: control flow that stays on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeVar, TypeVarTuple, overload

import numpy as np

from gpudsl.base import trees
from gpudsl.base.dtypes import BOOL
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.freeze import enclose
from gpudsl.graph.node import Node, Placeholder, Source
from gpudsl.graph.primitives import Branch, Constant, Map
from gpudsl.tensor.dynamic_slices import write_slice
from gpudsl.tensor.host import is_array_like
from gpudsl.tensor.operands import converted, is_weak, node_of, operand
from gpudsl.tensor.tensor import AnyTensor, Tensor, Tensor0
from gpudsl.tracing import carries
from gpudsl.tracing.bodies import TracedBody, call_nested, trace_body
from gpudsl.tracing.carries import Tree, as_type, type_of
from gpudsl.tracing.counters import LoopCounter, counter_for
from gpudsl.tracing.scanned import Scanned

T = TypeVar("T", bound=AnyTensor)
D = TypeVar("D", bound=np.generic)
Dims = TypeVarTuple("Dims")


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
        Tree(call_nested("cond", f, *trees.unflatten(structure, leaves)), f"the result of {name}")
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
def fori_loop(
    lower: object, upper: object, body: Callable[[Tensor0[Any], T], T], init: T, *, step: int = 1
) -> T: ...
@overload
def fori_loop(
    lower: object,
    upper: object,
    body: Callable[[Tensor0[Any], Any], Any],
    init: object,
    *,
    step: int = 1,
) -> Any: ...
def fori_loop(
    lower: object, upper: object, body: Callable[..., Any], init: object, *, step: int = 1
) -> Any:
    """The last `carry` of `for i in range(lower, upper, step): carry = body(i, carry)`.

    The bounds are integers, or integer tensors of shape `()`. `i` has their dtype, and for Python
    ints is an int64 that widens no float. `step` is a Python int, and may be negative.

    The carry is a tree that starts as `init`. `body` keeps its structure, shapes and dtypes. A
    Python number in `init` takes the dtype that `body` gives it.
    """
    lower, upper = (_scalar("fori_loop: a bound", bound) for bound in (lower, upper))
    counter = counter_for(lower, upper, step)
    start: AnyTensor = Tensor(counter.start, weak=is_weak(lower) and is_weak(upper))
    traced = trace_body("fori_loop", body, init, [start])
    if traced.stand_ins is not None:
        return traced.stand_ins.carry
    return traced.build_loop(counter.on_entry(), counter.after(*traced.counters), counter.trips)[0]


@overload
def scan_loop(
    body: Callable[[T, Any], tuple[T, Tensor[D, *Dims]]],
    init: T,
    xs: object = None,
    *,
    length: SupportsIndex | None = None,
    reverse: bool = False,
) -> tuple[T, Tensor[D, Any, *Dims]]: ...
@overload
def scan_loop(
    body: Callable[[T, Any], tuple[T, object]],
    init: T,
    xs: object = None,
    *,
    length: SupportsIndex | None = None,
    reverse: bool = False,
) -> tuple[T, Any]: ...
@overload
def scan_loop(
    body: Callable[[Any, Any], tuple[object, object]],
    init: object,
    xs: object = None,
    *,
    length: SupportsIndex | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]: ...
def scan_loop(
    body: Callable[..., Any],
    init: object,
    xs: object = None,
    *,
    length: SupportsIndex | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = body(carry, x)` for each `x` of `xs` in order, as `jax.lax.scan` does.

    Gives the last carry, and every `y` stacked along a new first axis. The carry, `xs` and `y` are
    trees, and the carry starts as `init` and is typed as in `fori_loop`. Each `x` has one position
    of the first axis of every tensor in `xs`. `length` is the number of passes, and is needed only
    if `xs` holds no tensor. With `reverse` the passes start from the end, and each `y` still goes
    in the position of its `x`.
    """
    scanned = Scanned(xs, length)
    if not isinstance(reverse, bool | np.bool_):
        raise InvalidArgument(f"scan_loop: reverse must be True or False, not {reverse!r}")
    passes = scanned.length
    counter = counter_for(passes - 1, -1, -1) if reverse else counter_for(0, passes, 1)
    traced = trace_body("scan_loop", body, init, [Tensor(counter.start)], scanned.invoke)
    ys = {path: node_of(y) for path, y in traced.emitted.data.items()}
    if traced.stand_ins is not None:
        carry = traced.stand_ins.carry
        stacks = [node.broadcast(y, (passes, *y.shape)) for y in traced.stand_ins.emitted.values()]
    else:
        stacks = [node.broadcast(converted(0, y.dtype), (passes, *y.shape)) for y in ys.values()]
        carry, stacks = _stacking_loop(traced, counter, list(ys.values()), stacks)
    return carry, traced.emitted.with_data(dict(zip(ys, map(Tensor, stacks), strict=True)))


def _stacking_loop(
    traced: TracedBody, counter: LoopCounter, ys: list[Node], stacks: list[Node]
) -> tuple[Any, list[Node]]:
    """The last carry of a loop that writes each of `ys` to its stack, and the filled stacks."""
    if not counter.trips:
        traced.results()  # A body that changes a dtype is refused for any length.
        return traced.tree(traced.initial), stacks
    (position,) = traced.counters
    hidden = [node.leaf(Placeholder(x.shape, x.dtype)) for x in stacks]
    written = [
        write_slice(stack, node.reshape(y, (1, *y.shape)), node.reshape(position, (1,)), 0)
        for stack, y in zip(hidden, ys, strict=True)
    ]
    first, again = counter.on_entry() + stacks, counter.after(position) + written
    return traced.build_loop(first, again, counter.trips, hidden)


@overload
def while_loop(cond: Callable[[T], object], body: Callable[[T], T], init: T) -> T: ...
@overload
def while_loop(cond: Callable[[Any], object], body: Callable[[Any], Any], init: object) -> Any: ...
def while_loop(cond: Callable[..., object], body: Callable[..., Any], init: object) -> Any:
    """The last `carry` of `while cond(carry): carry = body(carry)`, from `init`.

    `cond` gives a tensor of shape `()`. `body` keeps the structure, shapes and dtypes of the carry,
    which is a tree. A Python number in `init` takes the dtype that `body` gives it.
    """
    traced = trace_body("while_loop", body, init, [])
    if traced.stand_ins is not None:
        return traced.stand_ins.carry
    first, again = (
        _flag(
            "while_loop: the result of cond", call_nested("while_loop", cond, traced.tree(values))
        )
        for values in (traced.initial, traced.results())
    )
    return traced.build_loop([first], [again], None)[0]


def _is_arithmetic(results: Sequence[Node], since: int) -> bool:
    """Whether all that a branch does for these results is cheap, and cannot fail."""
    new = [x for x in carries.body_nodes(results, since) if x.serial > since]
    return all(isinstance(x.op, Map | Constant | Source) for x in new)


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
