"""Fits a call to the arguments that a saved function was traced for, and rebuilds its result."""

from collections import namedtuple
from collections.abc import Iterator
from functools import cache
from typing import Any

from gpudsl.aot import functions as saved
from gpudsl.base import trees
from gpudsl.base.errors import InvalidArgument, Unsupported
from gpudsl.tracing.trace import OUTPUT


def spelled(tree: saved.Tree, outputs: Iterator[str] | None = None) -> str:
    """As Python would show it, with a dtype and a shape for each array."""
    match tree:
        case saved.Array(shape, dtype):
            return f"{dtype}{list(shape)}"
        case saved.Number(dtype, weak):
            return "float" if weak else f"np.{dtype}"
        case saved.Fixed():
            return repr(_value(tree))
        case saved.Items(kind, name, keys, items):
            labels = (f"{key!r}: " if kind == "dict" else f"{key}=" for key in keys)
            inside = ", ".join(next(labels, "") + spelled(each, outputs) for each in items)
            return {"list": "[{}]", "dict": "{{{}}}"}.get(kind, name + "({})").format(inside)
    return next(outputs or iter("?"))


def _value(tree: saved.Fixed) -> Any:
    return float(tree.value.text) if isinstance(tree.value, saved.Real) else tree.value


def fitted(tree: saved.Tree, value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Each leaf of `value` with its place, in the order of those of `tree`."""
    if isinstance(tree, saved.Items):
        parts = trees.split(value)
        try:
            keys = saved.container(type(value), parts[0])[1] if parts else None
        except Unsupported:
            keys = None
        children = list(parts[1]) if parts else []
        children = children[len(children) - len(keys) :] if keys else children
        if keys is None or set(keys) != set(tree.keys) or len(children) != len(tree.items):
            given = type(value).__name__ + (
                f" of {list(keys) or len(children)}" if keys is not None else ""
            )
            raise InvalidArgument(f"{place} must be {spelled(tree)}, not a {given}")
        by_key = dict(zip(keys or range(len(children)), children, strict=True))
        for key, item in zip(tree.keys or range(len(children)), tree.items, strict=True):
            yield from fitted(item, by_key[key], f"{place}[{key!r}]")
    elif isinstance(tree, saved.Fixed):
        if type(value) is not type(_value(tree)) or repr(value) != spelled(tree):
            raise InvalidArgument(f"{place} was fixed as {spelled(tree)}, and is {value!r}")
        yield place, None
    else:
        is_whole = isinstance(tree, saved.Number) and tree.weak and type(value) is int
        yield place, float(value) if is_whole and abs(value) < 2**1023 else value


@cache
def _record(name: str, fields: tuple[str, ...]) -> Any:
    kind: Any = namedtuple(name, fields, rename=True)  # type: ignore[misc]
    pickling = {"__reduce__": lambda self: (_rebuilt, (name, fields, tuple(self))), "__slots__": ()}
    return type(name, (kind,), pickling)


def _rebuilt(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _record(name, fields)(*values)


def template(tree: saved.Tree) -> Any:
    """The result, with `OUTPUT` for each array. A record becomes a named tuple."""
    if not isinstance(tree, saved.Items):
        return _value(tree) if isinstance(tree, saved.Fixed) else OUTPUT
    items = list(map(template, tree.items))
    if tree.kind == "record":
        return _record(tree.name, tree.keys)(*items)
    if tree.kind == "dict":
        return dict(zip(tree.keys, items, strict=True))
    return tuple(items) if tree.kind == "tuple" else items
