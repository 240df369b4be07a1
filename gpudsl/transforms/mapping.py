"""`vmap`: a function of one example as a function of many."""

from collections.abc import Callable, Sequence
from typing import Any

from gpudsl.base import trees
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.tensor.arguments import axis_of, integer
from gpudsl.tensor.axes import move_axis
from gpudsl.tensor.tensor import Tensor
from gpudsl.transforms.batching.lanes import Lanes, Value
from gpudsl.transforms.batching.rules import RULES
from gpudsl.transforms.functions import Tensors, call, subtrees, wrapping
from gpudsl.transforms.replay import LANES, Closure, enclosed, placeholder


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that applies `f` at each position of an axis, and stacks the results.

    It equals a loop over the axis, but runs all of the positions, or lanes, at once. If lanes fail,
    it fails as the lowest does. A lane that does not take a branch neither fails nor loops in it.

    Args:
        f: A pure function of trees of tensors.
        in_axes: The axis of the arguments to map over, or None for one that all lanes share. A
            tuple has one for each argument, and may go on into their trees. Keyword arguments are
            mapped over their first axis.
        out_axes: Where the lanes go in the result, in the same form. None is for a part that does
            not depend on them.
    """
    for what, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        for axis in trees.flatten(axes)[0]:
            if axis is not None:
                integer(f"vmap: each of {what}", axis)

    @wrapping("vmap", f)
    def batched(*args: Any, **kwargs: Any) -> Any:
        parts = _parts("in_axes", in_axes, args, "the tuple of arguments", "args")
        parts += _parts("in_axes", 0, kwargs, "", "kwargs")
        mapped = [
            (*pair, axis) for axis, part in parts if axis is not None for pair in part.places()
        ]
        inputs = [_lanes_first(x, place, axis) for place, x, axis in mapped]
        size = _common_size([place for place, _, _ in mapped], inputs)

        since, values = node.next_serial(), [Value(x, True) for x in inputs]
        lanes = iter(arguments := list(map(placeholder, values)))
        given = [
            part if axis is None else part.of([next(lanes) for _ in part.nodes])
            for axis, part in parts
        ]
        token = LANES.set(LANES.get() * max(size, 1))
        try:
            result = call(f, _rebuilt(in_axes, args, given[:-1]), given[-1])
        finally:
            LANES.reset(token)
        outputs = _parts("out_axes", out_axes, result, "the result", "result")
        body = enclosed([x for _, part in outputs for x in part.nodes], arguments, since)

        found = iter(apply_in_lanes(body, values, size, is_users=True))
        stacks = [_stacked(x, axis, [next(found) for _ in x.nodes], size) for axis, x in outputs]
        return _rebuilt(out_axes, result, stacks)

    return batched


def apply_in_lanes(
    f: Closure, arguments: Sequence[Value], size: int, *, is_users: bool = False
) -> list[Value]:
    """The results of `f` for `size` lanes. `is_users` is as for `Lanes.call`."""
    inputs = [*arguments, *map(Value, f.captured)]
    if size:
        return Lanes(RULES, size).call(f.body, inputs, is_users=is_users)
    # With no lane nothing runs, and so nothing may fail. One is traced for what all would share.
    zeros = [
        Value(node.full(0, (1, *x.shape), x.dtype), True) if x.is_batched else x for x in inputs
    ]
    found = Lanes(RULES, 1).call(f.body, zeros)
    return [Value(node.full(0, (0, *x.shape), x.dtype), True) if x.is_batched else x for x in found]


def _parts(what: str, axes: Any, tree: Any, whole: str, root: str) -> list[tuple[Any, Any]]:
    """Each leaf of `axes`, with its part of `tree`. An unmapped argument stays as it is."""
    pairs = subtrees("vmap", (axes, what), (tree, whole), lambda *_: False)
    is_argument = what == "in_axes"
    return [
        (
            axis,
            part
            if axis is None and is_argument
            else Tensors(part, f"{root}{path}", is_argument=is_argument),
        )
        for path, (axis, part) in pairs.items()
    ]


def _rebuilt(axes: Any, tree: Any, parts: Sequence[Any]) -> Any:
    """`tree` with new `parts`, one for each leaf of `axes`."""
    rest = iter(parts)

    def rebuild(axes: Any, tree: Any) -> Any:
        if (ours := trees.children(axes)) is None:
            return next(rest)
        theirs = trees.children(tree) or {}
        keys = theirs if isinstance(axes, list | tuple) else ours
        new = {
            key: rebuild(axis, theirs[key]) for key, axis in zip(keys, ours.values(), strict=True)
        }
        return trees.with_children(tree, [new[key] for key in theirs])

    return rebuild(axes, tree)


def _lanes_first(x: Node, place: str, axis: Any) -> Node:
    if not x.shape:
        advice = "give it None in in_axes, for which it must be passed by position"
        raise InvalidShape(f"vmap: {place} has no axis to map over: {advice}")
    return move_axis(x, axis_of(f"vmap: {place}", axis, len(x.shape)), 0)


def _common_size(places: Sequence[str], inputs: Sequence[Node]) -> int:
    claims: dict[int, str] = {}
    for place, x in zip(places, inputs, strict=True):
        claims.setdefault(x.shape[0], f"{place} has {x.shape[0]}")
    if not claims:
        raise InvalidArgument(
            "vmap: no tensor is mapped, so there is no number of lanes: see in_axes"
        )
    if len(claims) > 1:
        raise InvalidShape(
            f"vmap: the mapped axes differ in length: {', but '.join(claims.values())}"
        )
    return next(iter(claims))


def _stacked(part: Tensors, axis: Any, values: Sequence[Value], size: int) -> Any:
    results: list[Any] = []
    for (place, _), x in zip(part.places(), values, strict=True):
        if axis is None and x.is_batched:
            raise InvalidArgument(
                f"vmap: {place} differs between lanes, so out_axes cannot be None for it"
            )
        if axis is None:
            results.append(x.node)
            continue
        position = axis_of(f"vmap: out_axes of {place}", axis, len(x.shape) + 1)
        results.append(Tensor(move_axis(x.in_lanes(size), 0, position)))
    return part.of(results)
