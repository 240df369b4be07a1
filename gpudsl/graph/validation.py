"""The type checker of the tensor IR: for graphs read from files, and the result of each pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, I32, I64, DType, is_complex, is_half, is_integer
from gpudsl.base.errors import GPUError, InvalidArgument, require
from gpudsl.graph import primitives as p
from gpudsl.graph.composites import COMPOSITES, instantiate
from gpudsl.graph.coverage import covers
from gpudsl.graph.graph import Graph, Shape, Step, TensorType, bodies_of, is_multi_result
from gpudsl.graph.node import MAX_RANK, check_size
from gpudsl.graph.scalar_ops import LOWERED_OPS
from gpudsl.graph.scalar_validation import check_operation, check_program


def validate(graph: Graph, inputs: Sequence[TensorType], scalars: Sequence[DType] = ()) -> None:
    """Checks an untrusted graph, given the types of its inputs and parameters.

    Raises:
        InvalidArgument: Naming the first step that breaks a rule of its primitive.
    """
    _Validator(dict(enumerate(inputs)), dict(enumerate(scalars)), False).check(graph)


def validate_intermediate(graph: Graph) -> None:
    """Checks the result of a pass, which may use lowered operations and what only passes make."""
    inputs = {x.op.index: x.type for x in graph.steps if isinstance(x.op, p.Input)}
    every = (step for _, step, _ in graph.nested())
    scalars = {x.op.index: x.dtype for x in every if isinstance(x.op, p.Parameter)}
    _Validator(inputs, scalars, True).check(graph)


class _Validator(NamedTuple):
    inputs: dict[int, TensorType]
    scalars: dict[int, DType]
    is_intermediate: bool

    def check(self, graph: Graph) -> None:
        for position, step in enumerate(graph.steps):
            try:
                is_ordered = all(0 <= operand < position for operand in step.operands)
                require(is_ordered, "its operands must be earlier steps")
                require(len(step.shape) <= MAX_RANK, "its rank is too high")
                require(all(size >= 0 for size in step.shape), "a length is negative")
                check_size(step.shape, step.dtype)
                xs = [graph.steps[operand] for operand in step.operands]
                projects = any(is_multi_result(x.op) for x in xs)
                require(
                    projects == isinstance(step.op, p.Result), "only Result takes several values"
                )
                shape, dtype = found = self.type_of(step, xs)
                require(found == step.type, f"it gives {dtype}{list(shape)}, not {step.kind}")
            except GPUError as error:
                name = type(step.op).__name__
                raise InvalidArgument(f"step {position}, {name}: {error.message}") from None
        for output in graph.outputs:
            is_value = 0 <= output < len(graph.steps) and not is_multi_result(
                graph.steps[output].op
            )
            require(is_value, f"output {output} is not a step with one value")

    def type_of(self, step: Step, xs: list[Step]) -> TensorType:
        """The type that the operation of `step` gives for the operands `xs`."""
        op, _, shape, dtype = step
        match op, xs:
            case p.Input(index), [] if index in self.inputs:
                return self.inputs[index]
            case p.Parameter(index), [] if index in self.scalars and not is_complex(dtype):
                return (), self.scalars[index]
            case p.Constant(bits), [] if len(bits) == dtype.itemsize:
                require(dtype != BOOL or bits[0] < 2, "a bool is 0 or 1")
                return (), dtype
            case p.Iota(), [] if len(shape) == 1:
                return shape, I64
            case p.Map("bitcast"), [x] if self.is_intermediate and x.nbytes == step.nbytes:
                return x.shape, dtype
            case p.Map(name), [_, *_]:
                if not (self.is_intermediate and name in LOWERED_OPS):
                    check_operation(name, [x.dtype for x in xs], dtype)
                widest = max((x.shape for x in xs), key=len)
                require(all(x.shape in (widest, ()) for x in xs), "its operands' shapes differ")
                return widest, dtype
            case p.Reshape() | p.Broadcast() | p.Transpose() | p.Slice() | p.Window(), [x]:
                return _view_shape(op, x.shape, shape), x.dtype
            case p.Assemble(places), [first, *_] if len(places) == len(xs):
                for place, x in zip(places, xs, strict=True):
                    _view_shape(place, shape, x.shape)
                    require(x.dtype == dtype and x.nbytes > 0, "a part is empty or of another type")
                # Parts that a pass has merged may overlap in ways that `covers` cannot decide.
                is_covered = self.is_intermediate or covers(shape, places, [x.shape for x in xs])
                require(is_covered, "its parts do not cover it")
                return shape, first.dtype
            case p.CheckIndex(_, length), [x] if is_integer(x.dtype) and 0 <= length < 2**63:
                return x.shape, I64
            case p.Gather(axis), [x, indices] if 0 <= axis < len(x.shape) and indices.dtype == I64:
                require(x.shape[axis] > 0 or 0 in shape, "it reads from an empty axis")
                return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype
            case p.Scatter(combine), [x, rows, new] if (len(x.shape), len(rows.shape)) == (2, 1):
                fits = rows.dtype == I64 and new.type == ((*rows.shape, x.shape[1]), x.dtype)
                require(fits, "its updates do not fit")
                return x.shape, x.dtype if combine == "set" else _reduced_dtype(combine, x.dtype)
            case p.Sort(), [x] if x.shape and not is_complex(x.dtype):
                return x.shape, I64
            case p.Scan(monoid, axis), [x] if 0 <= axis < len(x.shape) and "arg" not in monoid:
                return x.shape, _reduced_dtype(monoid, x.dtype)
            case p.Reduce(monoid, axes), [x]:
                return _reduced_type(monoid, axes, x.type)
            case p.Call() | p.Loop() | p.Branch(), _:
                return self.type_with_bodies(op, [x.type for x in xs])
            case p.Run(program, guarded), _ if (
                program.functions and guarded <= self.is_intermediate
            ):
                parameters = [x.dtype for x in program.functions[0].parameters]
                arguments, tables = xs[guarded:][: len(parameters)], xs[guarded + len(parameters) :]
                require(
                    all(x.shape in (shape, ()) for x in arguments), "an argument's shape differs"
                )
                require([x.dtype for x in arguments] == parameters, "its arguments differ")
                if not self.is_intermediate:
                    check_program(program, [x.type for x in tables])
                return shape, BOOL
            case p.Result(index), [x] if 0 <= index < len(results := self.result_types(x)):
                return results[index]
            case p.LoweredOp(), _ if self.is_intermediate:
                return op.result_type([x.type for x in xs])
        raise InvalidArgument("its fields and operands do not fit each other")

    def type_with_bodies(self, op: p.Call | p.Control, operands: list[TensorType]) -> TensorType:
        # Only passes put parameters in a body.
        scalars = self.scalars if self.is_intermediate else {}
        require(not isinstance(op, p.Branch) or len(op.bodies) == 2, "it has two bodies")
        for body in bodies_of(op):
            _Validator(dict(enumerate(operands)), scalars, self.is_intermediate).check(body)
        results, *others = (body.output_types for body in bodies_of(op))
        if isinstance(op, p.Call):
            keys = [key for key, _ in op.attributes]
            require(keys == sorted(set(keys)), "its attributes must be sorted, and distinct")
            if op.name in COMPOSITES:
                expected = instantiate(op.name, tuple(operands), op.attributes).body.output_types
                require(results == expected, f"its results do not fit {op.name}")
            return results[0] if len(results) == 1 else ((), BOOL)
        require(operands[:1] == [((), BOOL)], "its first operand must be a lone bool")
        if isinstance(op, p.Loop):
            require(bool(results) and (op.trips or 0) >= 0, "it has no flag, or negative trips")
            others = [operands[: len(results)]]
        require([results] == others, "its values change their types")
        return (), BOOL

    def result_types(self, x: Step) -> list[TensorType]:
        if not isinstance(x.op, p.Run):
            return bodies_of(x.op)[0].output_types
        # The bounds-check pass reads the reason and the index of a scalar program's failure.
        fault = (I32, I64) if self.is_intermediate and x.op.program.reasons else ()
        return [(x.shape, dtype) for dtype in (*x.op.program.functions[0].results, *fault)]


def _reduced_type(monoid: p.Monoid, axes: Sequence[int], operand: TensorType) -> TensorType:
    shape, dtype = operand
    require(list(axes) == sorted({*axes} & {*range(len(shape))}), "its axes do not fit")
    require(len(axes) == 1 or not monoid.startswith("arg"), "it takes one axis")
    require(monoid in ("sum", "prod") or all(shape[k] for k in axes), "an axis is empty")
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return kept, _reduced_dtype(monoid, dtype)


def _reduced_dtype(monoid: str, dtype: DType) -> DType:
    adds_bools = dtype == BOOL and monoid in ("sum", "prod")
    lacks_order = is_complex(dtype) and monoid not in ("sum", "prod")
    require(not (is_half(dtype) or adds_bools or lacks_order), f"{dtype} has no {monoid}")
    return I64 if monoid.startswith("arg") else dtype


def _view_shape(op: p.View, source: Shape, shape: Shape) -> Shape:
    rank = len(source)
    match op:
        case p.Reshape() if math.prod(source) == math.prod(shape):
            return shape
        case p.Broadcast() if len(shape) == rank:
            require(all(a in (1, b) for a, b in zip(source, shape, strict=True)), "it shrinks")
            return shape
        case p.Transpose(axes) if sorted(axes) == list(range(rank)):
            return tuple(source[axis] for axis in axes)
        case p.Slice(starts, steps) if len(starts) == len(steps) == len(shape) == rank:
            for start, by, count, size in zip(starts, steps, shape, source, strict=True):
                ends = (start, start + by * (count - 1)) if count else ()
                is_plain = by != 0 if count > 1 else by == 1 and (count or not start)
                require(bool(is_plain) and all(0 <= x < size for x in ends), "it is out of bounds")
            return shape
        case p.Window(axis) if 0 <= axis < rank and shape and shape[-1] <= source[axis]:
            slid = source[axis] - shape[-1] + 1
            return (*source[:axis], slid, *source[axis + 1 :], shape[-1])
    raise InvalidArgument(f"it cannot make {list(shape)} of {list(source)}")
