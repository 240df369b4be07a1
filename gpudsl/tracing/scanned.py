"""The `xs` of a `scan_loop`: checks their lengths, and gives each pass its slice of them."""

from collections.abc import Callable
from typing import Any

from gpudsl.base import trees
from gpudsl.base.dtypes import BOOL
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.tensor.arguments import integer, shape_of
from gpudsl.tensor.operands import converted, node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tracing.carries import Tree
from gpudsl.tracing.trace import call_traced


class Scanned:
    """A tree of tensors whose first axes all have one `length`."""

    def __init__(self, xs: object, length: object) -> None:
        self._tree = Tree(xs, "the xs of scan_loop")
        self._nodes = {path: node_of(leaf) for path, leaf in self._tree.data.items()}
        self.length = _common_length(self._nodes, length)

    def invoke(self, body: Callable[..., Any], position: AnyTensor, carry: Any) -> tuple[Any, Any]:
        """`body(carry, x)`, for the `x` at a `position` that is in range."""
        slices: dict[str, AnyTensor] = {
            path: Tensor(self._at(x, position._node)) for path, x in self._nodes.items()
        }
        result = call_traced(body, carry, self._tree.with_data(slices))
        is_sequence = isinstance(result, tuple | list)
        if not is_sequence or len(result) != 2:
            found = trees.Outline(type(result), len(result)) if is_sequence else None
            raise InvalidArgument(
                f"scan_loop: the body must give a pair, not {found or f'a {type(result).__name__}'}"
                ": return `carry, y`, or `carry, None` if there is nothing to stack"
            )
        return result[0], result[1]

    def _at(self, x: Node, position: Node) -> Node:
        if self.length:
            return node.gather(x, position, 0)
        return node.broadcast(converted(0, x.dtype), x.shape[1:])  # Traced only for its types.


def _common_length(xs: dict[str, Node], length: object) -> int:
    if isinstance(length, Tensor):
        raise InvalidArgument(
            "scan_loop: the length decides a shape, so it must be a Python int, not a tensor: "
            "for a number of passes that is computed, use fori_loop"
        )
    claims = {}  # For each length, the first argument that has it.
    if length is not None:
        (given,) = shape_of("scan_loop", integer("scan_loop: the length", length))
        node.check_size((given,), BOOL)
        claims[given] = f"length is {given}"
    for path, x in xs.items():
        if not x.shape:
            raise InvalidShape(
                f"scan_loop: xs{path} has no axis to scan along. A list or a tuple is a tree of "
                "separate inputs: to scan along one, convert it with gd.asarray"
            )
        claims.setdefault(x.shape[0], f"xs{path} has shape {x.shape}")
    if not claims:
        raise InvalidArgument(
            "scan_loop: xs holds no tensor, so give the number of passes as length="
        )
    if len(claims) > 1:
        raise InvalidShape(f"scan_loop: the lengths differ: {', but '.join(claims.values())}")
    return next(iter(claims))
