"""Trees (JAX's pytrees): values nested in containers.

The containers are tuples, named tuples, lists, dicts, dataclasses and `GPUSuccess`. Nothing here
recurses, so depth is unlimited.
"""

import dataclasses
import numbers
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from returns.result import Success

from gpudsl.base.errors import InvalidArgument

_ATOMS = frozenset({int, float, bool, str, bytes, type(None), np.ndarray})
_BASES = (OrderedDict, dict, list, BaseException, object)


class Effectful:
    """The base of `GPU` and `Stream`, by which the pure layers know them. It is always a leaf."""

    __slots__ = ()


class _Container(NamedTuple):
    kind: type
    labels: Hashable  # What else is needed to rebuild it: keys, or field names.
    length: int


class Outline(NamedTuple):
    """The type and length of a container, without its contents."""

    kind: type
    length: int

    def __repr__(self) -> str:
        return f"a {self.kind.__name__} of {self.length}"


# A tree in postfix order, with None for each leaf. It is hashable, and holds no leaf.
Structure: TypeAlias = tuple[_Container | None, ...]


def split(value: Any) -> tuple[Hashable, Sequence[Any]] | None:
    """A container's labels and children. None for a leaf."""
    kind = type(value)
    if kind in _ATOMS:
        return None
    if kind is dict:
        return ((), tuple(value), tuple(map(_key_type, value))), list(value.values())
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return None, value
    if kind is Success:
        return None, [value.unwrap()]
    is_record = hasattr(kind, "__dataclass_fields__") and not isinstance(value, Effectful)
    if not (is_record or isinstance(value, dict | list)):
        return None
    names = [name for name in getattr(value, "__dict__", ()) if not name.startswith("__")]
    if is_record:
        names += [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    names = list(dict.fromkeys(names + ["default_factory"] * isinstance(value, defaultdict)))
    children = [getattr(value, name) for name in names]
    if isinstance(value, dict):
        children += value.values()
        return (tuple(names), tuple(value), tuple(map(_key_type, value))), children
    return (tuple(names), (), ()), [*children, *value] if isinstance(value, list) else children


class Key(NamedTuple):
    """How a container refers to a child: by an attribute's name, or by an index or a dict's key."""

    label: Hashable
    is_attribute: bool

    def __str__(self) -> str:
        return f".{self.label}" if self.is_attribute else f"[{self.label!r}]"


def children(value: Any) -> dict[Key, Any] | None:
    """A container's children, in the order of `flatten`. None for a leaf."""
    if (parts := split(value)) is None:
        return None
    labels: Any = parts[0] or (getattr(value, "_fields", ()), ())
    names, values = labels[0], parts[1]
    items = labels[1] or range(len(values) - len(names))
    keys = [*(Key(name, True) for name in names), *(Key(item, False) for item in items)]
    return dict(zip(keys, values, strict=True))


def with_children(value: Any, new: list[Any]) -> Any:
    """A container like `value`, with other children."""
    parts = split(value)
    assert parts is not None
    return _join(type(value), parts[0], new)


def describe(value: object) -> str:
    """The top of a tree in a few words, for an error."""
    if (inner := children(value)) is None:
        return "None" if value is None else f"a leaf of type {type(value).__name__}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a {type(value).__name__} with {', '.join(repr(key) for key, _ in inner) or 'nothing'}"


def exact_key(value: Any, other: Callable[[Any], Hashable] = lambda x: x) -> Hashable:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0, however deep they are in `value`.

    `other` gives the key of a part that is neither a number nor a container compared by value.
    """
    kind: Any = type(value)
    if isinstance(value, int | str):
        return kind, value
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, numbers.Number | range | slice):
        return kind, repr(value)
    if isinstance(value, frozenset):
        return kind, frozenset(exact_key(x, other) for x in value)
    if isinstance(value, tuple):
        return kind, *(exact_key(x, other) for x in value)
    if kind.__eq__ is not object.__eq__ and (parts := split(value)):
        return kind, parts[0], *(exact_key(x, other) for x in parts[1])
    return kind, other(value)


def _key_type(key: Hashable) -> Hashable:
    """What tells a dict's key from the others that are equal to it."""
    return str if type(key) is str else exact_key(key, type)


def _join(kind: Any, labels: Any, children: list[Any]) -> Any:
    if kind is tuple or kind is list:
        return kind(children)
    if labels is None:
        return Success(children[0]) if kind is Success else kind._make(children)
    names, keys, _ = labels
    # No __init__ is called: it has run once, and may not expect these leaves.
    base: Any = next(base for base in _BASES if issubclass(kind, base))
    container = base.__new__(kind)
    for name, child in zip(names, children, strict=False):
        object.__setattr__(container, name, child)
    if base is list:
        list.extend(container, children[len(names) :])
    for key, child in zip(keys, children[len(names) :], strict=False):
        base.__setitem__(container, key, child)
    return container


def leaves_in(tree: object, *kinds: type) -> list[Any]:
    """The distinct leaves of `tree` that are of these kinds, from left to right."""
    found = []
    seen: dict[int, object] = {}
    stack = [tree]
    while stack:
        value = stack.pop()
        if type(value) not in _ATOMS and id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, kinds):
                found.append(value)
            elif parts := split(value):
                stack.extend(reversed(parts[1]))
    return found


def replace(tree: Any, new: dict[int, Any], copy: Callable[[Any], Any] | None = None) -> Any:
    """`tree` with the leaves whose `id` is in `new` replaced. Other parts are the same objects.

    With `copy`, a replacement goes in one place only, and each further place gets a copy of it.
    """
    done, entered, on_cycles, placed = dict(new), set(), set(), set()

    def is_kept(part: object) -> bool:
        return done.get(id(part), part) is part

    def replacement(part: object) -> Any:
        if copy is None or is_kept(part) or id(part) not in placed:
            placed.add(id(part))
            return done.get(id(part), part)
        leaves, structure = flatten(part, is_kept)
        return unflatten(structure, (copy(new[id(x)]) if id(x) in new else x for x in leaves))

    stack: list[tuple[Any, Any]] = [(tree, None)]
    while stack:
        value, parts = stack.pop()
        if parts:
            children = list(map(replacement, parts[1]))
            changed = any(a is not b for a, b in zip(children, parts[1], strict=True))
            if changed and id(value) in on_cycles:
                raise InvalidArgument("a tree of tensors contains itself")
            done[id(value)] = _join(type(value), parts[0], children) if changed else value
        elif id(value) not in done and (parts := split(value)):
            if id(value) in entered:
                on_cycles.add(id(value))
                continue
            entered.add(id(value))
            stack.append((value, parts))
            stack.extend((child, None) for child in parts[1])
    return done.get(id(tree), tree)


def flatten(
    tree: object, is_leaf: Callable[[Any], bool] = lambda _: False
) -> tuple[list[Any], Structure]:
    """The leaves of `tree` from left to right, and what `unflatten` needs to rebuild it."""
    leaves: list[Any] = []
    structure: list[_Container | None] = []
    path: dict[int, _Container] = {}
    stack: list[Iterator[Any]] = [iter([tree])]
    while stack:
        for value in stack[-1]:
            parts = split(value)
            if parts is None or is_leaf(value):
                leaves.append(value)
                structure.append(None)
            elif id(value) in path:
                raise InvalidArgument("a tree contains itself")
            else:
                path[id(value)] = _Container(type(value), parts[0], len(parts[1]))
                stack.append(iter(parts[1]))
                break
        else:
            stack.pop()
            if path:
                structure.append(path.popitem()[1])
    return leaves, tuple(structure)


def by_path(tree: object, is_leaf: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """Each leaf, and the `Outline` of each container, by a path such as `['w'][0]`, in preorder."""
    flatten(tree)  # Refuses a cycle.
    found: dict[str, Any] = {}
    stack = [("", tree)]
    while stack:
        path, value = stack.pop()
        if (inner := children(value)) is None or is_leaf(value):
            found[path] = value
            continue
        found[path] = Outline(type(value), len(inner))
        stack += ((f"{path}{key}", child) for key, child in reversed(inner.items()))
    return found


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """A new tree with these leaves."""
    leaves = iter(leaves)
    stack: list[Any] = []
    for entry in structure:
        if entry is None:
            stack.append(next(leaves))
        else:
            start = len(stack) - entry.length
            stack[start:] = [_join(entry.kind, entry.labels, stack[start:])]
    return stack[0]
