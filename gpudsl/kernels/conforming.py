"""Holds a value to an annotation."""

from __future__ import annotations

from gpudsl.base.dtypes import BOOL, DType, is_float
from gpudsl.kernels import arrays
from gpudsl.kernels.annotations import Declared
from gpudsl.kernels.values import NOTHING, Array, Number, Scalar, Type, Value, Whole, described
from gpudsl.kernels.writer import NotWhole, Writer


def family(dtype: DType) -> int:
    """Bools, integers and floats, in that order. An annotation converts only upwards."""
    return 2 if is_float(dtype) else int(dtype != BOOL)


def declared_type(w: Writer, declared: Declared) -> Type | None:
    """The one type that an annotation allows, if it names one."""
    if declared.kind == "number":
        return Number(w.attempt.real if declared.dtype is None else declared.dtype)
    if declared.kind == "tuple":
        items = tuple(x for each in declared.items if (x := declared_type(w, each)) is not None)
        return items if len(items) == len(declared.items) else None
    return NOTHING if declared.kind == "none" else None


def conformed(w: Writer, value: Value, declared: Declared, what: str) -> Value:
    """`value` in the type that `what` is annotated with."""
    given, advice = described(value), "change the annotation, or the value"
    match declared.kind, value:
        case "any", _:
            return value
        case "unknown", _:
            raise w.refusal(
                f"{what} is annotated `{declared.text}`, which is no type that a kernel can find",
                "use int, float, bool, a dtype such as gd.float32, a tuple of those or a Tensor",
            )
        case "none", _ if value == NOTHING:
            return value
        case "number", Scalar() as x:
            dtype = w.attempt.real if declared.dtype is None else declared.dtype
            if family(x.dtype) <= family(dtype):
                return Scalar(Number(dtype), w.operand(x, dtype))
            advice = f"convert it first, as in `{'bool' if dtype == BOOL else 'int'}(x)`"
        case "tuple" | "repeated", tuple() as xs:
            items = declared.items * (1 if declared.kind == "tuple" else len(xs))
            if len(items) == len(xs):
                pairs = zip(xs, items, strict=True)
                return tuple(conformed(w, *pair, f"an item of {what}") for pair in pairs)
        case "list", Array() as array:
            if isinstance(kind := declared_type(w, declared.items[0]), Number):
                arrays.declare(w, array, kind)
            return array
        case "tensor", Whole(_, dtype, rank) as whole:
            if (declared.dtype is None or declared.dtype == dtype) and declared.rank in (
                None,
                rank,
            ):
                return whole
            given = f"a tensor of {dtype} with rank {rank}"
    error = w.refusal(f"{what} is annotated `{declared.text}`, but is {given}", advice)
    raise NotWhole(value, error) if declared.kind == "tensor" else error
