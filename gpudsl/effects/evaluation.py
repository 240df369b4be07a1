"""Forces the lazy tensors of a tree, as one graph, to the device or to the host."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gpudsl.base import trees
from gpudsl.base.casting import Array, cast
from gpudsl.base.errors import InvalidArgument
from gpudsl.effects.program import GPU
from gpudsl.graph import node
from gpudsl.graph.freeze import freeze
from gpudsl.graph.node import Source
from gpudsl.runtime.connection import Connection
from gpudsl.runtime.observing import IS_LAZY
from gpudsl.runtime.residents import on_host
from gpudsl.runtime.session import Session
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tracing.arguments import source_of

A = TypeVar("A")


def _run_lazy(
    session: Session, tensors: list[AnyTensor], method: Callable[..., list[A]]
) -> dict[int, A]:
    lazy = [tensor for tensor in tensors if source_of(tensor) is None]
    if not lazy:
        return {}
    frozen = freeze([tensor._node for tensor in lazy], lift_floats=True)
    token = IS_LAZY.set(True)
    try:
        results = session._run(method, frozen)
    finally:
        IS_LAZY.reset(token)
    return dict(zip(map(id, lazy), results, strict=True))


def _tensors_for(name: str, tree: Any) -> list[AnyTensor]:
    found = trees.leaves_in(tree, Tensor, trees.Effectful)
    for leaf in found:
        if isinstance(leaf, GPU):
            advice = "use flat_map or `yield from`"
            raise InvalidArgument(f"{name} takes tensors, not a program: {advice}")
        if not isinstance(leaf, Tensor):
            raise InvalidArgument(f"{name} takes tensors, not a stream: use .through(gd.{name})")
    return found


def force(session: Session, tree: Any) -> Any:
    """`tree` with its lazy tensors computed. Tensors that have a value stay where they are."""
    if type(tree) is Tensor and isinstance(tree._node.op, Source):
        return tree
    computed = _run_lazy(session, trees.leaves_in(tree, Tensor), Connection.compute)
    new: dict[int, AnyTensor] = {key: Tensor(leaf) for key, leaf in computed.items()}
    return trees.replace(tree, new) if new else tree


def make_resident(session: Session, tree: Any) -> Any:
    """`tree` with every tensor on the session's device."""
    tensors = _tensors_for("compute", tree)
    leaves = _run_lazy(session, tensors, Connection.compute)
    for tensor in tensors:
        if source := source_of(tensor):
            adopted = session._run(Connection.adopt, source)
            leaves[id(tensor)] = node.leaf(adopted, tensor.dtype)
    new: dict[int, AnyTensor] = {key: Tensor(leaf) for key, leaf in leaves.items()}
    return trees.replace(tree, new) if new else tree


def stored_arrays(tensors: list[AnyTensor]) -> dict[int, Array]:
    """A new array for each tensor that is not lazy, by the tensor's `id`."""
    stored = ((x, source) for x in tensors if (source := source_of(x)))
    return {id(x): cast(on_host(source, copy=True), x.dtype) for x, source in stored}


def to_host(session: Session, tree: Any) -> Any:
    """`tree` with a new array for each place that has a tensor."""
    tensors = _tensors_for("download", tree)
    arrays = _run_lazy(session, tensors, Connection.fetch) | stored_arrays(tensors)
    return trees.replace(tree, arrays, np.copy) if arrays else tree
