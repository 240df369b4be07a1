"""What a graph means. NumPy decides, except where docs/semantics.md does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import BOOL, F32, I64, U8, is_bfloat16
from gpudsl.base.errors import GPUError, OutOfMemory, out_of_range
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Shape, Step, is_multi_result
from gpudsl.interpreters.cpu import folds, programs
from gpudsl.interpreters.cpu.scalars import Manner, apply, wide


def evaluate(
    graph: Graph, inputs: Sequence[Array], scalars: Sequence[np.generic], manner: Manner
) -> list[Array]:
    """A new array for each output of `graph`."""
    values: dict[int, Any] = {}
    for at, step, finished in graph.walk():
        values[at] = value_of(at, step, [values[x] for x in step.operands], inputs, scalars, manner)
        for each in finished:
            del values[each]
    return [values[at].copy(order="C") for at in graph.outputs]


def value_of(
    at: int,
    step: Step,
    xs: list[Any],
    inputs: Sequence[Array],
    scalars: Sequence[np.generic],
    manner: Manner,
) -> Any:
    """An array, or a list of them for a multi-result step."""
    if isinstance(step.op, p.Control):
        return _control(at, step.op, xs, manner)
    try:
        with np.errstate(all="ignore"):
            if isinstance(step.op, p.Run):
                return programs.run(step.op.program, xs, step.shape, manner)
            if isinstance(step.op, p.Call) and is_multi_result(step.op):
                return evaluate(step.op.body, xs, (), manner)
            made = np.asarray(_step(step, xs, inputs, scalars, manner))
            return cast(manner.adjust(step.op, xs, made, step.dtype), step.dtype)
    except MemoryError as error:
        raise OutOfMemory(f"running on cpu: {error}").at_step(at) from None
    except GPUError as error:
        raise error.at_step(at) from None


def _control(at: int, op: p.Control, xs: list[Array], manner: Manner) -> list[Array]:
    def run(body: int) -> list[Array]:
        try:
            return evaluate(op.bodies[body], xs, (), manner)
        except GPUError as error:
            raise error.within(at, body) from None

    if isinstance(op, p.Branch):
        return run(0 if xs[0] else 1)
    while xs[0]:
        xs[: len(op.body.outputs)] = run(0)
    return xs


def _step(
    step: Step, xs: list[Array], inputs: Sequence[Array], scalars: Sequence[Any], manner: Manner
) -> Any:
    """The value of a step, in its dtype or in one that is then rounded to it."""
    match step.op:
        case p.Input(index) if step.dtype == BOOL:  # NumPy's loops differ on bytes above 1.
            return inputs[index].view(U8) != 0
        case p.Input(index):
            return inputs[index]
        case p.Parameter(index):
            return scalars[index]
        case p.Constant() as constant:
            return constant.value(step.dtype)
        case p.Iota():
            return np.arange(step.shape[0], dtype=I64)
        case p.Map("bitcast"):
            return xs[0].view(step.dtype)
        case p.Map(name):
            return apply(name, *xs)
        case p.Reshape():
            return xs[0].reshape(step.shape)
        case p.Broadcast():
            return np.broadcast_to(xs[0], step.shape)
        case p.Transpose(axes):
            return xs[0].transpose(axes)
        case p.Slice() as place:
            return _sliced(xs[0], place, step.shape)
        case p.Window(axis):
            return np.lib.stride_tricks.sliding_window_view(xs[0], step.shape[-1], axis)
        case p.Assemble(places):
            whole = np.empty(step.shape, step.dtype)
            for place, part in zip(places, xs, strict=True):
                _sliced(whole, place, part.shape)[...] = part
            return whole
        case p.CheckIndex(axis, length) as check:
            if (bad := (xs[0] < check.least) | (xs[0] >= length)).any():
                raise out_of_range(int(xs[0][bad][0]), axis, length)
            return xs[0].astype(I64) + length * (xs[0] < 0)
        case p.Gather() if 0 in step.shape:
            return np.empty(step.shape, step.dtype)
        case p.Gather(axis):
            return xs[0][(slice(None),) * axis + (xs[1].clip(0, xs[0].shape[axis] - 1),)]
        case p.Scatter(combine):
            return folds.scatter(combine, *xs)
        case p.Sort():
            return np.argsort(
                cast(xs[0], F32) if is_bfloat16(xs[0].dtype) else xs[0], kind="stable"
            )
        case p.Scan(monoid, axis):
            return folds.scan(monoid, xs[0], axis)
        case p.Reduce(monoid, axes):
            return folds.REDUCTIONS[monoid](xs[0], axes)
        case p.Call("matmul"):
            return folds.matmul(*map(wide, xs))
        case p.Call(_, body):
            return evaluate(body, xs, (), manner)[0]
        case p.Result(index):
            return xs[0][index]


def _sliced(x: Array, place: p.Slice, shape: Shape) -> Array:
    """A view, even of rank 0."""
    strides: list[Any] = list(map(slice, place.starts, [None] * len(shape), place.steps))
    lengths: list[Any] = list(map(slice, shape))
    view: Array = x[(*strides, ...)][(*lengths, ...)]
    return view
