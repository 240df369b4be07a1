"""A user's function as one of a flat list of floats, and its derivatives as more such functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base import trees
from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import DType, complex_dtype, is_complex, is_inexact
from gpudsl.effects.program import GPU
from gpudsl.effects.results import GPUFailed
from gpudsl.effects.transfers import download
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.interpreters.cpu import CPU
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import Tensor
from gpudsl.testing.cases import run_all_on
from gpudsl.testing.widening import Widened
from gpudsl.transforms.functions import Tensors, call, data_in
from gpudsl.transforms.gradients import jvp, vjp
from gpudsl.transforms.replay import Closure, closure


class Flat(NamedTuple):
    """A traced function from floats to floats.

    Attributes:
        inputs: Its arguments, by the words that refer to them.
        outputs: Its results for those arguments, likewise.
        modes: The derivatives that made it from the user's function, outermost first.
    """

    function: Closure
    inputs: dict[str, Node]
    outputs: dict[str, Node]
    modes: tuple[str, ...] = ()

    @staticmethod
    def of(f: Callable[..., Any], args: tuple[Any, ...], inputs: dict[str, Node]) -> Flat:
        """`f`, traced for `inputs`, which are the `floats_in` its `args`."""
        given, names = _floats_only(args), list[str]()

        def on_nodes(*nodes: Node) -> list[Node]:
            rest = iter(nodes)
            whole = [
                node.from_parts(next(rest), next(rest)) if is_complex(x.dtype) else next(rest)
                for x in given.nodes
            ]
            result = data_in(call(f, given.of(whole), {}), "result", is_argument=False)
            floats = _parts({name: x for name, x in result.places() if is_inexact(x.dtype)})
            names.extend(floats)
            return list(floats.values())

        function = closure(on_nodes, list(inputs.values()))
        return Flat(function, inputs, dict(zip(names, function(*inputs.values()), strict=True)))

    def reverse(self, cotangent: Array) -> Flat:
        """The gradient of the sum of all outputs, with a weight for each from `cotangent`."""
        weights = _tensors(split(cotangent, list(self.outputs.values())))

        def gradients(*nodes: Node) -> list[Node]:
            return [x._node for x in vjp(self._on_tensors, *_tensors(nodes))[1](weights)]

        names = [f"the gradient by {name}" for name in self.inputs]
        return self._derived("reverse", gradients, self.inputs, names)

    def forward(self, tangent: Array) -> Flat:
        """The derivative in the direction `tangent`, which takes that too, after the arguments."""
        count = len(self.inputs)

        def tangents(*nodes: Node) -> list[Node]:
            found = jvp(self._on_tensors, _tensors(nodes[:count]), _tensors(nodes[count:]))[1]
            return [x._node for x in found]

        parts = zip(self.inputs, split(tangent, list(self.inputs.values())), strict=True)
        inputs = self.inputs | {f"the tangent of {name}": x for name, x in parts}
        return self._derived(
            "forward", tangents, inputs, [f"the tangent of {x}" for x in self.outputs]
        )

    def of_first(self, count: int) -> Flat:
        """The same, with all arguments but the first `count` as constants."""
        names, nodes = list(self.inputs), list(self.inputs.values())
        function = Closure(self.function.body, [*nodes[count:], *self.function.captured])
        return self._replace(
            function=function, inputs=dict(zip(names[:count], nodes, strict=False))
        )

    def program(self) -> GPU[Any]:
        """The program that gives its outputs."""
        return download({name: Tensor(x) for name, x in self.outputs.items()})

    def widened(self) -> Widened:
        """The function in float64."""
        point, captured = arrays_of(list(self.inputs.values())), arrays_of(self.function.captured)
        return Widened(self.function.body.graph, point, captured)

    def _on_tensors(self, *tensors: Any) -> list[Any]:
        return _tensors(self.function(*(x._node for x in tensors)))

    def _derived(
        self, mode: str, f: Callable[..., list[Node]], inputs: dict[str, Node], names: list[str]
    ) -> Flat:
        function = closure(f, list(inputs.values()))
        outputs = dict(zip(names, function(*inputs.values()), strict=True))
        return Flat(function, inputs, outputs, (mode, *self.modes))


def floats_in(args: tuple[Any, ...], python_float: DType) -> dict[str, Node]:
    """The float leaves of `args`, by the words that refer to them. A complex leaf is two."""
    given, leaves = _floats_only(args), trees.by_path(args)
    dtypes: dict[type, DType] = {float: python_float, complex: complex_dtype(python_float)}
    found = dict(given.places())
    for path, name in zip(given.paths, list(found), strict=True):
        if (dtype := dtypes.get(type(leaves.get(path)))) is not None:
            found[name] = node.full(leaves[path], (), dtype)
    return _parts(found)


def _parts(leaves: dict[str, Node]) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for name, x in leaves.items():
        if is_complex(x.dtype):
            found |= {f"{name}.real": node.real(x), f"{name}.imag": node.imag(x)}
        else:
            found[name] = x
    return found


def _floats_only(args: tuple[Any, ...]) -> Tensors:
    def is_floats(x: Any) -> bool:
        return any(is_inexact(y.dtype) for y in data_in(x).nodes)

    return Tensors(args, "args", is_floats)


def _tensors(nodes: Sequence[Node]) -> list[Any]:
    return list(map(Tensor, nodes))


def split(vector: Array, like: Sequence[Node]) -> list[Node]:
    """The parts of a vector, with these shapes and dtypes."""
    ends = np.cumsum([np.prod(x.shape, dtype=int) for x in like])
    parts = (
        cast(part.reshape(x.shape), x.dtype)
        for part, x in zip(np.split(vector, ends[:-1]), like, strict=True)
    )
    return [node_of(x) if x.shape else node.full(float(x), (), x.dtype) for x in parts]


def arrays_of(nodes: Sequence[Node]) -> list[Array]:
    """The oracle's value of each node. A failure is raised."""
    outcome = run_all_on(CPU(), download(_tensors(nodes)))
    if isinstance(outcome, GPUFailed):
        raise outcome.failure()
    return [np.asarray(x) for x in outcome.unwrap()]
