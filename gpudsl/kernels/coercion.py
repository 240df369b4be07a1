"""Checks a value against its annotation, and converts it to the annotated type."""

from __future__ import annotations

from gpudsl.base.dtypes import BOOL, DType, is_float
from gpudsl.kernels import arrays
from gpudsl.kernels import values as v
from gpudsl.kernels.annotations import Declared
from gpudsl.kernels.values import LocalArray, Scalar, ScalarType, TensorArg, Type, Value
from gpudsl.kernels.writer import NeedsTensor, Writer


def family(dtype: DType) -> int:
    """0 for bool, 1 for integers and 2 for floats. An annotation never converts downwards."""
    return 2 if is_float(dtype) else int(dtype != BOOL)


def as_number(w: Writer, x: Scalar, dtype: DType | None) -> Scalar:
    """`x` converted to `dtype`. None stands for `float`, which narrows only a float to a half."""
    type_ = _number_type(w, dtype)
    if type_.weak and is_float(x.dtype):
        type_ = x.type if x.type.weak else ScalarType(w.inference.float_dtype)
    return Scalar(type_, w.operand(x, type_.dtype))


def _number_type(w: Writer, dtype: DType | None) -> ScalarType:
    if dtype is None and w.inference.float_dtype != w.integer_float.dtype:
        return w.integer_float
    return ScalarType(w.inference.float_dtype if dtype is None else dtype)


def declared_type(w: Writer, declared: Declared) -> Type | None:
    """The one type that an annotation allows, if it names one."""
    if declared.kind == "number":
        return _number_type(w, declared.dtype)
    if declared.kind == "tuple":
        items = tuple(x for item in declared.items if (x := declared_type(w, item)) is not None)
        return items if len(items) == len(declared.items) else None
    return v.NONE if declared.kind == "none" else None


def coerce(w: Writer, value: Value, declared: Declared, what: str) -> Value:
    """`value` converted to the `declared` type. `what` names it in an error."""
    given, advice = v.describe(value), "change the annotation, or the value"
    match declared.kind, value:
        case "any", _:
            return value
        case "unknown", _:
            raise w.error(
                f"{what} is annotated `{declared.text}`, which is no type that a kernel can find",
                "use int, float, bool, a dtype such as gd.float32, a tuple of those or a Tensor",
            )
        case "none", _ if value == v.NONE:
            return value
        case "number", Scalar() as x:
            dtype = w.inference.float_dtype if declared.dtype is None else declared.dtype
            if family(x.dtype) <= family(dtype):
                return as_number(w, x, declared.dtype)
            advice = f"convert it first, as in `{'bool' if dtype == BOOL else 'int'}(x)`"
        case "tuple" | "repeated", tuple() as xs:
            items = declared.items * (1 if declared.kind == "tuple" else len(xs))
            if len(items) == len(xs):
                pairs = zip(xs, items, strict=True)
                return tuple(coerce(w, *pair, f"an item of {what}") for pair in pairs)
        case "list", LocalArray() as array:
            if isinstance(type_ := declared_type(w, declared.items[0]), ScalarType):
                arrays.declare(w, array, type_)
            return array
        case "tensor", TensorArg(_, dtype, rank) as tensor:
            has_dtype = declared.dtype is None or declared.dtype == dtype
            if has_dtype and declared.rank in (None, rank):
                return tensor
            given = f"a tensor of {dtype} with rank {rank}"
    error = w.error(f"{what} is annotated `{declared.text}`, but is {given}", advice)
    raise NeedsTensor(value, error) if declared.kind == "tensor" else error
