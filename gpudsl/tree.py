"""Functions of trees: values nested in tuples, named tuples, lists, dicts and dataclasses.

As in JAX, `None` is an empty subtree and not a leaf. Dicts keep their own order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from gpudsl.base import trees as _trees
from gpudsl.base.errors import InvalidArgument

__all__ = ["leaves", "map"]


def leaves(tree: object) -> list[Any]:
    """The leaves of `tree`, from left to right."""
    _trees.flatten(tree)  # Refuses a cycle.
    return [x for (x,), is_leaf in _zipped([tree]) if is_leaf]


def map(f: Callable[..., Any], *trees: Any) -> Any:
    """The first tree, with `f(leaf, *others)` for each leaf.

    `others` are at the same place in the other trees. Dicts are matched by key, in any order.

    Raises:
        InvalidArgument: If the trees differ in structure. It says where.
    """
    if not (callable(f) and trees):
        raise InvalidArgument("tree.map takes a function, and then one tree or more")
    _, structure = _trees.flatten(trees[0])
    rows = list(_zipped(list(trees)))
    return _trees.unflatten(structure, [f(*row) if is_leaf else row[0] for row, is_leaf in rows])


def _zipped(roots: list[Any]) -> Iterator[tuple[list[Any], bool]]:
    """For each place that `flatten` gives of the first tree: what each has, and if it is a leaf."""
    stack: list[tuple[Any, list[Any], bool]] = [(None, roots, True)]
    while stack:
        path, row, may_be_leaf = stack.pop()
        if (first := _trees.children(row[0])) is None:
            if row[0] is None and any(x is not None for x in row):
                raise _mismatch(path, None, next(x for x in row if x is not None))
            yield row, may_be_leaf and row[0] is not None
            continue
        others = [_trees.children(x) for x in row[1:]]
        for other, children in zip(row[1:], others, strict=True):
            if (
                type(other) is not type(row[0])
                or children is None
                or children.keys() != first.keys()
            ):
                raise _mismatch(path, row[0], other)
        for key in reversed(first):
            is_factory = isinstance(row[0], defaultdict) and key == ("default_factory", True)
            column = [x[key] for x in (first, *others) if x]
            stack.append(((path, key), column, not is_factory))


def _mismatch(path: Any, one: object, other: object) -> InvalidArgument:
    keys = []
    while path:
        path, key = path
        keys.append(str(key))
    place = "".join(reversed(keys)) or "the root"
    return InvalidArgument(
        f"tree.map: at {place}, one tree has {_trees.describe(one)} "
        f"and another {_trees.describe(other)}"
    )
