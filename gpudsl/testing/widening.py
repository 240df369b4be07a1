"""Runs a traced function on the oracle with every float as float64, whatever types it was given.

    %1: float32 = 0.1                      %1: float64 = 0.10000000149011612
    %2: float32 = multiply %0 %1     ->    %2: float64 = multiply %0 %1
    %3: float16 = cast %2                  %3: float64 = cast %2

Tracing again with wider arguments would not do: a narrow cast or carry would stay narrow, and code
that asks for a dtype might compute another function.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import C128, F64, DType, is_complex, is_float
from gpudsl.base.errors import KernelFailed
from gpudsl.graph import node
from gpudsl.graph import primitives as p
from gpudsl.graph.decomposing import decomposed
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, Operation, Step, bodies_of, with_bodies
from gpudsl.graph.node import Node
from gpudsl.interpreters.cpu.complex_scalars import from_parts
from gpudsl.interpreters.cpu.oracle import evaluate
from gpudsl.interpreters.cpu.perturbed import Perturbed
from gpudsl.interpreters.cpu.scalars import Settings, wide
from gpudsl.tensor.inspection import finfo
from gpudsl.transforms.ops.markers import STOP_GRADIENT, CustomVJP

Widen: TypeAlias = Callable[[Array], Array]

_STOPPED, _BITCAST = "stop_gradient", p.Map("bitcast")
# A loop may never end at a point near the given one. It gets so many times the steps, and so many.
_STEPS_FACTOR, _SPARE_STEPS = 16, 10_000


class Widened:
    """A graph whose inputs are its arguments and then `captured`, as a function in float64.

    What passes through `stop_gradient` is held at the value that it has at `point`.

    Attributes:
        value: The outputs at `point`, as one vector.
        narrow_value: The same, computed in the graph's own dtypes.

    Raises:
        GPUError: If the graph fails at `point`.
    """

    def __init__(self, graph: Graph, point: Sequence[Array], captured: Sequence[Array]) -> None:
        self._narrow = decomposed(_marked(graph), [None] * len(graph.steps))[0]
        self._point, self._captured = point, captured
        self._graph, self._constants = _widened(self._narrow, wide), list(map(wide, captured))
        self._held: dict[tuple[int, int], Array] = {}
        self._steps = 0
        self.narrow_value = joined(
            evaluate(self._narrow, [*point, *captured], (), Settings(False, self._count))
        )
        self.value = self(list(map(wide, point)))

    def __call__(self, arguments: Sequence[Array], *, holding: bool = True) -> Array:
        """The outputs as one vector. Without `holding`, `stop_gradient` is the identity."""
        return self._run(self._graph, [*arguments, *self._constants], Settings(), holding)

    def perturbed(self, arguments: Sequence[Array], seed: int) -> Array:
        """The outputs, with each step moved by about its rounding error in float64."""
        settings = Perturbed(seed, 1, ())._settings()
        return self._run(self._graph, [*arguments, *self._constants], settings, True)

    def with_other_constants(self, arguments: Sequence[Array], seed: int) -> Array:
        """Like `perturbed`, and with each constant moved by the rounding error of its own dtype."""
        random = np.random.default_rng(seed)

        def moved(x: Array) -> Array:
            if is_complex(x.dtype):
                return from_parts(moved(x.real), moved(x.imag))
            if not is_float(x.dtype):
                return x
            eps = finfo(x.dtype).eps
            with np.errstate(all="ignore"):  # One with few digits is taken to be exact.
                is_rounded = np.ldexp(np.frexp(wide(x))[0], (1 - int(math.log2(eps))) // 2) % 1 != 0
                shares = random.choice([-1, 1], x.shape) * random.uniform(0.25, 0.5, x.shape)
                return np.asarray(wide(x) * (1 + eps * shares * is_rounded))

        inputs = [*arguments, *map(moved, self._captured)]
        settings = Perturbed(seed, 1, ())._settings()
        return self._run(_widened(self._narrow, moved), inputs, settings, False)

    def narrow_perturbed(self, seed: int, gain: float) -> Array:
        """`narrow_value`, with each step moved by `gain` times its rounding error."""
        settings = Perturbed(seed, gain, (), regrouped=True)._settings()
        return self._run(self._narrow, [*self._point, *self._captured], settings, False)

    def _count(self, op: Operation, xs: Sequence[Array], x: Array, dtype: DType) -> Array:
        self._steps += 1
        return x

    def _run(self, graph: Graph, inputs: list[Array], inner: Settings, holding: bool) -> Array:
        visits, steps_left = Counter[int](), _STEPS_FACTOR * self._steps + _SPARE_STEPS

        def adjust(op: Operation, xs: Sequence[Array], x: Array, dtype: DType) -> Array:
            nonlocal steps_left
            if (steps_left := steps_left - 1) < 0:
                raise KernelFailed("in float64, a loop runs far longer than in its own dtypes")
            if holding and isinstance(op, p.Call) and op.name == _STOPPED:
                visits[id(op)] += 1
                return self._held.setdefault((id(op), visits[id(op)]), x)
            return inner.adjust(op, xs, x, dtype)

        return joined(evaluate(graph, inputs, (), inner._replace(adjust=adjust)))


def joined(arrays: Sequence[Array]) -> Array:
    """The elements of all, as one vector of float64."""
    return np.concatenate([cast(x, F64).ravel() for x in arrays])


def _marked(graph: Graph) -> Graph:
    """`graph` with a call for each `stop_gradient`, which decomposition would otherwise erase.

    One within a `custom_vjp` is left out, since the rule there stands for the whole function.
    A bit cast counts as one.
    """

    def marked(step: Step) -> Operation:
        if step.op == STOP_GRADIENT:
            return p.Call(_STOPPED, STOP_GRADIENT.decomposition((step.type,)))
        if step.op == _BITCAST:
            operand = graph.steps[step.operands[0]]
            return p.Call(_STOPPED, define(lambda x: [node.bitcast(x, step.dtype)], operand))
        if isinstance(step.op, p.Control):
            return with_bodies(step.op, list(map(_marked, step.op.bodies)))
        if isinstance(step.op, p.Region) and not isinstance(step.op, CustomVJP):
            return replace(step.op, body=_marked(step.op.body))
        return step.op

    return Graph(tuple(step._replace(op=marked(step)) for step in graph.steps), graph.outputs)


def _wide_dtype(dtype: DType) -> DType:
    return F64 if is_float(dtype) else C128 if is_complex(dtype) else dtype


def _wide_bitcast(operand: Step, dtype: DType) -> p.Call:
    """The bit cast of `operand` to `dtype`, with the float on either side of it as float64."""

    def body(x: Node) -> list[Node]:
        return [node.cast(node.bitcast(node.cast(x, operand.dtype), dtype), _wide_dtype(dtype))]

    return p.Call("bitcast", define(body, operand._replace(dtype=_wide_dtype(operand.dtype))))


def _widened(graph: Graph, constant: Widen) -> Graph:
    """A graph of primitives with float64 for each float. `constant` converts its constants."""

    def widened(step: Step) -> Step:
        op = step.op
        if isinstance(op, p.Constant):
            op = p.Constant(constant(np.asarray(op.value(step.dtype))).tobytes())
        elif op == _BITCAST:
            op = _wide_bitcast(graph.steps[step.operands[0]], step.dtype)
        elif isinstance(op, p.Run):
            op = replace(op, program=op.program.retyped(_wide_dtype, constant))
        else:
            op = with_bodies(op, [_widened(body, constant) for body in bodies_of(op)])
        return step._replace(op=op, dtype=_wide_dtype(step.dtype))

    return Graph(tuple(map(widened, graph.steps)), graph.outputs)
