"""Matches a call's arguments to a saved function's signature, and rebuilds its result's tree."""

from collections import namedtuple
from collections.abc import Iterator
from functools import cache
from typing import Any

from gpudsl.aot import functions as saved
from gpudsl.base import trees
from gpudsl.base.errors import InvalidArgument, Unsupported
from gpudsl.tracing.trace import OUTPUT


def describe(tree: saved.Tree, outputs: Iterator[str] | None = None) -> str:
    """`tree` as text, with a dtype and a shape for each array. `outputs` has those of a result."""
    match tree:
        case saved.Array(shape, dtype):
            return f"{dtype}{list(shape)}"
        case saved.Number(dtype, weak):
            return "float" if weak else f"np.{dtype}"
        case saved.Fixed():
            return repr(_value(tree))
        case saved.Items(kind, name, keys, items):
            labels = (f"{key!r}: " if kind == "dict" else f"{key}=" for key in keys)
            inside = ", ".join(next(labels, "") + describe(item, outputs) for item in items)
            return {"list": "[{}]", "dict": "{{{}}}"}.get(kind, name + "({})").format(inside)
    return next(outputs or iter("?"))


def _value(tree: saved.Fixed) -> Any:
    return float(tree.value.text) if isinstance(tree.value, saved.Real) else tree.value


def match_leaves(tree: saved.Tree, value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The leaves of `value` in the order of those of `tree`, each with its path for messages."""
    if isinstance(tree, saved.Items):
        parts = trees.split(value)
        try:
            keys = saved.container(type(value), parts[0])[1] if parts else None
        except Unsupported:
            keys = None
        children = list(parts[1]) if parts else []
        children = children[len(children) - len(keys) :] if keys else children
        if keys is None or set(keys) != set(tree.keys) or len(children) != len(tree.items):
            contents = "" if keys is None else f" of {list(keys) or len(children)}"
            given = type(value).__name__ + contents
            raise InvalidArgument(f"{path} must be {describe(tree)}, not a {given}")
        by_key = dict(zip(keys or range(len(children)), children, strict=True))
        for key, item in zip(tree.keys or range(len(children)), tree.items, strict=True):
            yield from match_leaves(item, by_key[key], f"{path}[{key!r}]")
    elif isinstance(tree, saved.Fixed):
        if type(value) is not type(_value(tree)) or repr(value) != describe(tree):
            raise InvalidArgument(f"{path} was fixed as {describe(tree)}, and is {value!r}")
        yield path, None
    else:
        is_int_for_float = isinstance(tree, saved.Number) and tree.weak and type(value) is int
        yield path, float(value) if is_int_for_float and abs(value) < 2**1023 else value


@cache
def _record(name: str, fields: tuple[str, ...]) -> Any:
    kind: Any = namedtuple(name, fields, rename=True)  # type: ignore[misc]
    pickling = {"__reduce__": lambda self: (_rebuilt, (name, fields, tuple(self))), "__slots__": ()}
    return type(name, (kind,), pickling)


def _rebuilt(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _record(name, fields)(*values)


def template(tree: saved.Tree) -> Any:
    """The tree of a result, with `OUTPUT` for each array. A record becomes a named tuple."""
    if not isinstance(tree, saved.Items):
        return _value(tree) if isinstance(tree, saved.Fixed) else OUTPUT
    items = list(map(template, tree.items))
    if tree.kind == "record":
        return _record(tree.name, tree.keys)(*items)
    if tree.kind == "dict":
        return dict(zip(tree.keys, items, strict=True))
    return tuple(items) if tree.kind == "tuple" else items
