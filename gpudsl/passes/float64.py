"""Takes float64 out of a graph, for a device that has no such type, or says why it cannot.

Three kinds of float64 step go with no change to any result:

- Arithmetic purely among scalar arguments and constants, such as the `1 - s` of `x * (1 - s)`.
  The host does it in float64 as it packs the arguments of a run, and passes on what is needed.
- Views and `where`s that only pick among those scalars, and are then cast. The scalars are cast.
- A narrower tensor's comparison with such a scalar. It is compared with integer bounds.

All other float64 work is done in float32 if float64 steps connect it to a packed input, since the
user has then asked for that precision. If not, it is `Unsupported`. A loop or a branch connects all
of its float64 operands and results, and the host's scalars reach its bodies as parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import BOOL, F32, F64, I32, U8, DType, is_float
from gpudsl.base.errors import Unsupported
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.primitives import (
    Branch,
    Call,
    Constant,
    Control,
    Input,
    Loop,
    Map,
    Parameter,
    Primitive,
    Reshape,
    Run,
)
from gpudsl.passes import host_scalars
from gpudsl.passes.float64_analysis import Survey, has_float64, stored

_CAST, _WHERE = Map("cast"), Map("where")
_ELSEWHERE = "or name an interpreter with float64 after it, as in on=[{backend!r}, 'llvm']"


class Narrowed(NamedTuple):
    """A graph with no float64, and how to work out its parameters.

    Attributes:
        graph: It has the same inputs and outputs. An output that was float64 is float32.
        host_steps: The steps of the old graph and its bodies that the host works out for each run.
        parameters: For each `Parameter` of `graph`, one of those steps and a function of its value.
    """

    graph: Graph
    host_steps: dict[int, Step]
    parameters: list[tuple[int, Callable[[Array], Array]]]

    def scalars(self, given: Sequence[np.generic]) -> list[np.generic]:
        """The parameters of the new graph, from those of the old one."""
        values: dict[int, Array] = {}
        for at, step in self.host_steps.items():
            values[at] = _on_host(step, values, given)
        return [finish(values[at]).flat[0] for at, finish in self.parameters]


def refuse_float64(backend: str) -> Unsupported:
    """The failure for float64 data that was not packed."""
    return Unsupported(
        f"{backend} has no float64, and this data is float64: convert it to float32, "
        f"upload it with pack=PackMode.PREFER_F32, {_ELSEWHERE.format(backend=backend)}"
    )


def without_float64(graph: Graph, backend: str) -> Narrowed:
    """`graph` for a device with no float64.

    Raises:
        Unsupported: Blaming the step that brought float64 in.
    """
    host = _Host([], {}, [])
    narrow = _narrowed(graph, backend, host, None)
    needed = {at for at, _ in host.parameters}
    for at in reversed(range(len(host.steps))):
        needed.update(host.steps[at].operands if at in needed else ())
    return Narrowed(narrow, {at: host.steps[at] for at in sorted(needed)}, host.parameters)


class _Host(NamedTuple):
    """The host's work for a graph and all of its bodies. `known` needs no parameter."""

    steps: list[Step]
    known: dict[int, Array]
    parameters: list[tuple[int, Callable[[Array], Array]]]


def _narrowed(graph: Graph, backend: str, host: _Host, given: Mapping[int, int] | None) -> Graph:
    """For a body, `given` has the host's step for each input that is one."""
    survey = Survey(graph, given)
    if (at := survey.first_unpacked()) is not None:
        if isinstance(graph.steps[at].op, Input):
            raise refuse_float64(backend).at_step(at)
        raise Unsupported(
            f"{backend} has no float64, and this line brings it in by {_origin(graph, at)}: "
            f"make the operands float32 first, as with astype, {_ELSEWHERE.format(backend=backend)}"
        ).at_step(at)
    return _Rewriter(survey, backend, host).narrowed()


def _origin(graph: Graph, at: int) -> str:
    op, operands, _, _ = graph.steps[at]
    if op == _CAST:
        return f"casting or promoting {graph.steps[operands[0]].dtype}"
    if isinstance(op, Run):
        return f"running the kernel {op.program.functions[0].name} in float64"
    return "making a tensor of Python floats"


def _on_host(step: Step, values: dict[int, Array], given: Sequence[np.generic]) -> Array:
    match step.op:
        case Parameter(index):
            return np.asarray(given[index])
        case Constant() as constant:
            return np.asarray(constant.value(step.dtype))
        case op:
            assert isinstance(op, Map)
            return host_scalars.apply(op.name, [values[k] for k in step.operands], step.dtype)


def _in_float32(body: Graph) -> Graph:
    """The body of a `Call` whose float64 work is to be done in float32."""
    steps = []
    for op, operands, shape, dtype in body.steps:
        if isinstance(op, Call):
            op = Call(op.name, _in_float32(op.body))
        elif isinstance(op, Constant) and dtype == F64:
            op = Constant(cast(np.asarray(op.value(F64)), F32).tobytes())
        elif op == _CAST and stored(body.steps[operands[0]].dtype) == stored(dtype):
            op = Reshape()
        steps.append(Step(op, operands, shape, stored(dtype)))
    return Graph(tuple(steps), body.outputs)


def _program_in_float32(program: s.Program) -> s.Program:
    def narrow(x: s.Operand | s.Local) -> s.Operand | s.Local:
        if isinstance(x, s.Literal) and x.dtype == F64:
            return s.Literal(cast(np.asarray(x.value), F32).tobytes(), F32)
        return replace(x, dtype=stored(x.dtype))

    return s.Program(
        tuple(
            s.Function(
                name,
                s.substituted(parameters, narrow),
                tuple(map(stored, results)),
                s.substituted(body, narrow),
            )
            for name, parameters, results, body in program.functions
        )
    )


class _Rewriter:
    def __init__(self, survey: Survey, backend: str, host: _Host) -> None:
        self.survey, self.backend, self.host = survey, backend, host
        self.old = survey.graph.steps
        self.steps: list[Step] = []
        self.on_host: dict[int, int] = {}  # For a step that the host works out, which of its own.

    def narrowed(self) -> Graph:
        survey = self.survey
        new: dict[tuple[int, DType], int] = {}
        for at, step in enumerate(self.old):
            if at in survey.host:
                self.on_host[at] = self.give_to_host(step)
            for dtype in survey.wanted[at]:
                if at in survey.host:
                    new[at, dtype] = self.scalar(at, dtype, partial(cast, dtype=dtype))
                else:
                    operands = [new[each] for each in survey.needs(at, dtype)]
                    new[at, dtype] = self.on_device(at, operands, dtype)
        outputs = tuple(new[at, stored(self.old[at].dtype)] for at in survey.graph.outputs)
        return Graph(tuple(self.steps), outputs)

    def give_to_host(self, step: Step) -> int:
        if isinstance(step.op, Input):
            return self.survey.given[step.op.index]
        steps, known, _ = self.host
        step = step._replace(operands=tuple(self.on_host[each] for each in step.operands))
        if not isinstance(step.op, Parameter) and known.keys() >= {*step.operands}:
            known[len(steps)] = _on_host(step, known, ())
        steps.append(step)
        return len(steps) - 1

    def add(self, op: Primitive, operands: Sequence[int], shape: Shape, dtype: DType) -> int:
        if op == _CAST and self.steps[operands[0]].dtype == dtype:
            return operands[0]
        self.steps.append(Step(op, tuple(operands), shape, dtype))
        return len(self.steps) - 1

    def scalar(self, at: int, dtype: DType, finish: Callable[[Array], Array]) -> int:
        """A function of a host step's value."""
        (_, known, parameters), at = self.host, self.on_host[at]
        if at in known:
            return self.add(Constant(finish(known[at]).tobytes()), (), (), dtype)
        parameters.append((at, finish))
        return self.add(Parameter(len(parameters) - 1), (), (), dtype)

    def on_device(self, at: int, operands: list[int], dtype: DType) -> int:
        op, old_operands, shape, _ = self.old[at]
        if at in self.survey.bounded:
            assert isinstance(op, Map)
            scalar = self.survey.bounded[at][1]
            if op.name != "not_equal":
                return self.compare(op.name, operands[0], scalar, scalar == old_operands[0])
            equal = self.compare("equal", operands[0], scalar, scalar_first=False)
            return self.add(Map("bitwise_invert"), [equal], shape, BOOL)
        if isinstance(op, Call) and has_float64(self.old[at]):
            op = Call(op.name, _in_float32(op.body))
        if isinstance(op, Run) and has_float64(self.old[at]):
            op = Run(_program_in_float32(op.program))
        if isinstance(op, Control):
            bodies = tuple(self.body(at, *each) for each in enumerate(op.bodies))
            op = Loop(bodies[0], op.trips) if isinstance(op, Loop) else Branch(bodies)
        return self.add(op, operands, shape, dtype)

    def body(self, at: int, number: int, body: Graph) -> Graph:
        given = {k: self.on_host[each] for k, each in self.survey.passed(at).items()}
        try:
            return _narrowed(body, self.backend, self.host, given)
        except Unsupported as error:
            raise error.within(at, number) from None

    def compare(self, name: str, x: int, scalar: int, scalar_first: bool) -> int:
        _, _, shape, dtype = self.steps[x]
        dtype = F32 if is_float(dtype) else U8 if dtype == BOOL else dtype
        x = self.add(_CAST, [x], shape, dtype)
        low, high = (
            partial(host_scalars.integer_bound, name, scalar_first, dtype, end) for end in (0, 1)
        )
        if dtype == F32:  # As floats, the bounds might be subnormal, and be flushed.
            x, dtype = self.rank(x), I32
        above = self.add(Map("less_equal"), [self.scalar(scalar, dtype, low), x], shape, BOOL)
        below = self.add(Map("less_equal"), [x, self.scalar(scalar, dtype, high)], shape, BOOL)
        return self.add(Map("bitwise_and"), [above, below], shape, BOOL)

    def rank(self, x: int) -> int:
        shape = self.steps[x].shape
        zero, most = (
            self.add(Constant(np.int32(k).tobytes()), (), (), I32) for k in (0, 2**31 - 1)
        )
        bits = self.add(Map("bitcast"), [x], shape, I32)
        size = self.add(Map("bitwise_and"), [bits, most], shape, I32)
        choices = self.add(Map("negative"), [size], shape, I32), size
        return self.add(
            _WHERE, [self.add(Map("less"), [bits, zero], shape, BOOL), *choices], shape, I32
        )
