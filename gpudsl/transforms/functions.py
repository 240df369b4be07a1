"""Traces a user's function for a transformation, and matches trees of tensors with each other."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from gpudsl.base import trees
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph.node import Node
from gpudsl.kernels import combinators
from gpudsl.kernels.decorators import is_kernel
from gpudsl.tensor.host import is_array_like, is_scalar_list
from gpudsl.tensor.operands import is_weak, node_as, node_of
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import STATIC_TYPES
from gpudsl.tracing.carries import as_data
from gpudsl.tracing.guards import Wrapper
from gpudsl.tracing.trace import call_traced, check_call
from gpudsl.transforms.replay import blaming

F = TypeVar("F", bound=Callable[..., Any])


class Tensors:
    """A tree, with its leaves that are data as `nodes`, which have these `paths`.

    `is_data` says which those are. The others stay as they are. If the tree `is_argument`, a list
    of numbers is one leaf, as it is for `jit`.
    """

    def __init__(
        self,
        tree: object,
        what: str,
        is_data: Callable[[Any], bool] = lambda x: not isinstance(x, STATIC_TYPES),
        *,
        is_argument: bool = True,
    ) -> None:
        def is_leaf(x: object) -> bool:
            return is_argument and is_scalar_list(x) and bool(x)

        self.tree, self.what, self._structure = tree, what, trees.flatten(tree, is_leaf)[1]
        parts = trees.by_path(tree, is_leaf).items()
        self._leaves = {path: x for path, x in parts if not isinstance(x, trees.Outline)}
        self.paths = [path for path, x in self._leaves.items() if is_data(x)]
        self.nodes = [node_of(as_data(self._leaves[path], what, path)) for path in self.paths]

    def of(self, values: Sequence[Any]) -> Any:
        """A tree of this structure with other data. A node becomes a tensor, weak where ours is."""
        data: dict[str, Any] = {
            path: Tensor(x, weak=is_weak(self._leaves[path])) if isinstance(x, Node) else x
            for path, x in zip(self.paths, values, strict=True)
        }
        return trees.unflatten(self._structure, (self._leaves | data).values())

    def places(self) -> Iterator[tuple[str, Node]]:
        """Each node, with the words by which an error refers to it."""
        return zip((f"{self.what}{path}" for path in self.paths), self.nodes, strict=True)

    def matching(self, name: str, other: object, what: str) -> list[Node | None]:
        """The leaves of a tree of this structure, in our types. It may have None for any part."""
        leaves = self._leaves
        given = subtrees(
            name,
            (self.tree, self.what),
            (other, what),
            lambda path, _, x: path in leaves or x is None,
        )
        found: list[Node | None] = []
        for path, like in zip(self.paths, self.nodes, strict=True):
            if (leaf := given.get(path, (None, None))[1]) is None:
                found.append(None)
                continue
            found.append(x := node_as(leaf, like.dtype))
            if x.shape != like.shape:
                place = f"at {path}, " if path else ""
                raise InvalidShape(
                    f"{name}: {place}{self.what} has shape {like.shape} but {what} has {x.shape}"
                )
        return found


def tensors_only(tree: object) -> Tensors:
    """A tree that may hold anything. Only its tensors are data."""
    return Tensors(tree, "", lambda x: isinstance(x, Tensor), is_argument=False)


def data_in(tree: object, what: str = "", *, is_argument: bool = True) -> Tensors:
    """A tree that may hold anything. Its tensors, arrays and floats are data."""

    def is_data(x: object) -> bool:
        return isinstance(x, Tensor | float) or (bool(x) if type(x) is list else is_array_like(x))

    return Tensors(tree, what, is_data, is_argument=is_argument)


def subtrees(
    name: str,
    first: tuple[Any, str],
    second: tuple[Any, str],
    stops: Callable[[str, Any, Any], bool],
) -> dict[str, tuple[Any, Any]]:
    """Walks two named trees together, and by path gives both parts where the first has a leaf.

    It also ends where `stops(path, one, other)`. Dicts match by key, and a list matches a tuple.
    """
    trees.flatten(second[0])  # Refuses a cycle.
    found, stack = {}, [("", first[0], second[0])]
    while stack:
        path, one, other = stack.pop()
        if stops(path, one, other) or (ours := trees.children(one)) is None:
            found[path] = one, other
            continue
        theirs = trees.children(other)
        if (
            isinstance(one, list | tuple)
            and isinstance(other, list | tuple)
            and len(one) == len(other)
        ):
            theirs = dict(zip(ours, other, strict=False))
        if theirs is None or ours.keys() != theirs.keys():
            place = f"at {path}, " if path else ""
            raise InvalidArgument(
                f"{name}: {place}{first[1]} has {trees.describe(one)} "
                f"but {second[1]} has {trees.describe(other)}"
            )
        stack += ((f"{path}{key}", x, theirs[key]) for key, x in reversed(ours.items()))
    return found


def call(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a user's function on tensors that may be placeholders. Its own lines get the blame.

    A `@kernel` function is mapped over its arguments.
    """
    if is_kernel(f) and not kwargs:
        f, args = combinators.map, (f, *args)
    check_call(f.fn if isinstance(f, Wrapper) else f, args, kwargs)
    with blaming(None):
        return call_traced(f, *args, **kwargs)


def wrapping(name: str, f: Any) -> Callable[[F], F]:
    """A decorator that gives a transformed function the name, the text and the signature of `f`."""
    if not callable(f):
        raise InvalidArgument(f"{name} takes a function of tensors, not a {type(f).__name__}")
    return functools.wraps(f, updated=())  # type: ignore[return-value]
