"""Evaluates a graph step by step: as NumPy does, except where docs/semantics.md differs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudsl.base.cancellation import checkpoint
from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import BOOL, F32, I64, U8, is_bfloat16
from gpudsl.base.errors import GPUError, OutOfMemory, out_of_range
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Shape, Step, is_multi_result
from gpudsl.interpreters.cpu import programs, reductions
from gpudsl.interpreters.cpu.library import LIBRARY, compute
from gpudsl.interpreters.cpu.scalars import Settings, apply


def evaluate(
    graph: Graph, inputs: Sequence[Array], scalars: Sequence[np.generic], settings: Settings
) -> list[Array]:
    """A new array for each output of `graph`."""
    values: dict[int, Any] = {}
    for step_id, step, dead in graph.walk():
        checkpoint()
        xs = [values[x] for x in step.operands]
        values[step_id] = value_of(step_id, step, xs, inputs, scalars, settings)
        for dead_id in dead:
            del values[dead_id]
    return [values[step_id].copy(order="C") for step_id in graph.outputs]


def value_of(
    step_id: int,
    step: Step,
    xs: list[Any],
    inputs: Sequence[Array],
    scalars: Sequence[np.generic],
    settings: Settings,
) -> Any:
    """The value of one step on the operands `xs`: an array, or a list for several results."""
    if isinstance(step.op, p.Control):
        return _control(step_id, step.op, xs, settings)
    try:
        with np.errstate(all="ignore"):
            if isinstance(step.op, p.Run):
                return programs.run(step.op.program, xs, step.shape, settings)
            if isinstance(step.op, p.Call) and is_multi_result(step.op):
                if step.op.name in LIBRARY:
                    return _of_library(step.op, xs, settings)
                return evaluate(step.op.body, xs, (), settings)
            value = np.asarray(_step(step, xs, inputs, scalars, settings))
            return cast(settings.adjust(step.op, xs, value, step.dtype), step.dtype)
    except MemoryError as error:
        raise OutOfMemory(f"running on cpu: {error}").at_step(step_id) from None
    except GPUError as error:
        raise error.at_step(step_id) from None


def _of_library(op: p.Call, xs: list[Array], settings: Settings) -> list[Array]:
    results = zip((settings.library or compute)(op, xs), op.body.output_types, strict=True)
    return [cast(y, dtype) for y, (_, dtype) in results]


def _control(step_id: int, op: p.Control, xs: list[Array], settings: Settings) -> list[Array]:
    def run(body: int) -> list[Array]:
        try:
            return evaluate(op.bodies[body], xs, (), settings)
        except GPUError as error:
            raise error.within(step_id, body) from None

    if isinstance(op, p.Branch):
        return run(0 if xs[0] else 1)
    while xs[0]:
        xs[: len(op.body.outputs)] = run(0)
    return xs


def _step(
    step: Step, xs: list[Array], inputs: Sequence[Array], scalars: Sequence[Any], settings: Settings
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
            result = np.empty(step.shape, step.dtype)
            for place, part in zip(places, xs, strict=True):
                _sliced(result, place, part.shape)[...] = part
            return result
        case p.CheckIndex(axis, length) as check:
            if (bad := (xs[0] < check.least) | (xs[0] >= length)).any():
                raise out_of_range(int(xs[0][bad][0]), axis, length)
            return xs[0].astype(I64) + length * (xs[0] < 0)
        case p.Gather() if 0 in step.shape:
            return np.empty(step.shape, step.dtype)
        case p.Gather(axis):
            return xs[0][(slice(None),) * axis + (xs[1].clip(0, xs[0].shape[axis] - 1),)]
        case p.Scatter(combine):
            return reductions.scatter(combine, *xs)
        case p.Sort():
            keys = cast(xs[0], F32) if is_bfloat16(xs[0].dtype) else xs[0]
            return np.argsort(keys, kind="stable")
        case p.Scan(monoid, axis):
            return reductions.scan(monoid, xs[0], axis)
        case p.Reduce(monoid, axes):
            return reductions.REDUCTIONS[monoid](xs[0], axes)
        case p.Call("matmul"):
            return reductions.matmul(*xs)
        case p.Call(name) as call if name in LIBRARY:
            return _of_library(call, xs, settings)[0]
        case p.Call(_, body):
            return evaluate(body, xs, (), settings)[0]
        case p.Result(index):
            return xs[0][index]


def _sliced(x: Array, place: p.Slice, shape: Shape) -> Array:
    """The part of `x` that `place` selects. It is a view, even at rank 0."""
    strides: list[Any] = list(map(slice, place.starts, [None] * len(shape), place.steps))
    lengths: list[Any] = list(map(slice, shape))
    view: Array = x[(*strides, ...)][(*lengths, ...)]
    return view
