"""Matches a call's arguments to a saved function's signature, and rebuilds its result's tree."""

from collections import namedtuple
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from gpudsl.aot import functions as saved
from gpudsl.base import trees
from gpudsl.base.errors import InvalidArgument, InvalidShape, Unsupported, require
from gpudsl.graph.graph import Shape
from gpudsl.tracing.arguments import Spec
from gpudsl.tracing.dims import Dim, format_lengths
from gpudsl.tracing.trace import OUTPUT


class Signature(NamedTuple):
    """What an entry takes. `dims` has the lengths of each name in the shapes of `arguments`."""

    name: str
    parameters: tuple[str, ...]
    arguments: saved.Items
    dims: dict[str, tuple[int, ...]]


def of(function: saved.Function) -> Signature:
    """That of a function at one shape."""
    return Signature(function.name, function.parameters, function.arguments, {})


def with_dims(
    signature: Signature, leaves: Sequence[Any], dims: dict[str, tuple[int, ...]]
) -> Signature:
    """`signature` with names where the `leaves` of the specs that it was traced for have `Dim`s."""
    rest = iter(leaves)

    def named(tree: Any) -> Any:
        if isinstance(tree, saved.Items):
            return tree._replace(items=tuple(map(named, tree.items)))
        if isinstance(spec := next(rest), Spec) and Dim in map(type, spec.shape):
            shape = (x.name if isinstance(x, Dim) else x for x in spec.shape)
            return saved.Varying(tuple(shape), spec.dtype)
        return tree

    return (
        signature._replace(arguments=named(signature.arguments), dims=dims) if dims else signature
    )


def check(signature: Signature) -> None:
    """Raises `InvalidArgument` unless a signature, whose fields have their types, is valid."""
    saved.check_tree(signature.arguments, (saved.Array, saved.Varying, saved.Number, saved.Fixed))
    arrays = (x for x in saved.leaves(signature.arguments) if isinstance(x, saved.Varying))
    names = {x for array in arrays for x in array.shape if isinstance(x, str)}
    listed = {name for name, lengths in signature.dims.items() if lengths}
    require(names == listed == set(signature.dims), "an entry's shapes and its lengths differ")


def fits(leaf: saved.Tree, found: saved.Tree) -> bool:
    """Whether the argument `found` is what `leaf` stands for, at any length of its `Dim`s."""
    if not (isinstance(leaf, saved.Varying) and isinstance(found, saved.Array)):
        return type(found) is type(leaf) and found == leaf
    if (len(leaf.shape), leaf.dtype) != (len(found.shape), found.dtype):
        return False
    return all(isinstance(x, str) or x == y for x, y in zip(leaf.shape, found.shape, strict=True))


def combination(signature: Signature, arrays: Iterable[tuple[saved.Tree, Shape, str]]) -> int:
    """The number, among an entry's combinations of lengths, of the one that a call has.

    Each of `arrays` is a leaf, the shape of an argument that `fits` it, and that argument's path.
    """
    found: dict[str, tuple[int, str]] = {}
    for leaf, shape, path in arrays:
        if not isinstance(leaf, saved.Varying):
            continue
        for name, length in zip(leaf.shape, shape, strict=True):
            if not isinstance(name, str):
                continue
            if name not in found and length not in signature.dims[name]:
                raise InvalidShape(
                    f"{path} must be {describe(leaf)} with {name} in "
                    f"{format_lengths(signature.dims[name])}, not {leaf.dtype}{list(shape)}"
                )
            first, first_path = found.setdefault(name, (length, path))
            if length != first:
                raise InvalidShape(f"{name} is {first} in {first_path}, but {length} in {path}")
    number = 0
    for name, lengths in signature.dims.items():
        number = number * len(lengths) + lengths.index(found[name][0])
    return number


def describe(tree: saved.Tree, outputs: Iterator[str] | None = None) -> str:
    """`tree` as text, with a dtype and a shape for each array. `outputs` has those of a result."""
    match tree:
        case saved.Array() | saved.Varying():
            return f"{tree.dtype}[{', '.join(map(str, tree.shape))}]"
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
