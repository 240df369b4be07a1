"""Stacks of one value from each of several passes of a loop, along a new first axis."""

from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.tensor.dynamic_slices import write_slice


def stack_from(first: Node, length: int) -> Node:
    """A stack with `first` in place 0, and zeros in the others."""
    rest = node.full(0, (length - 1, *first.shape), first.dtype)
    return node.concatenate([node.reshape(first, (1, *first.shape)), rest], 0)


def read(stack: Node, place: Node) -> Node:
    """The value in a place, which is an int64 scalar that is in range."""
    return node.gather(stack, place, 0)


def written(stack: Node, place: Node, value: Node) -> Node:
    """`stack` with `value` in that place."""
    return write_slice(stack, node.reshape(value, (1, *value.shape)), node.reshape(place, (1,)), 0)
