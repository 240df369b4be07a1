"""Parses the type annotations of a kernel's parameters, variables and results."""

from __future__ import annotations

import collections.abc
import contextlib
import typing
from dataclasses import dataclass
from types import FunctionType, NoneType, UnionType
from typing import Any, Literal

import numpy as np

from gpudsl.base import signals
from gpudsl.base.dtypes import BOOL, I64, DType, of_type
from gpudsl.tensor.tensor import Tensor

_DTYPES: dict[Any, DType] = {int: I64, bool: BOOL}
# These name no single type, so they count as no annotation.
_UNCONSTRAINED = (
    *(Any, object, typing.Union, UnionType, collections.abc.Callable, typing.Final, str),
    *(np.generic, np.number, np.floating, np.integer),
)


@dataclass(frozen=True, slots=True)
class Declared:
    """A parsed annotation.

    Attributes:
        dtype: For a number, None means the dtype of `float`. For a tensor, None means any.
        items: The item types of a tuple, or the one type of a list or a variable-length tuple.
    """

    kind: Literal["any", "number", "tuple", "repeated", "list", "tensor", "none", "unknown"]
    text: str = ""
    dtype: DType | None = None
    rank: int | None = None
    items: tuple[Declared, ...] = ()


ANY = Declared("any")


def annotation(function: FunctionType, name: str) -> Declared:
    """The annotation of the parameter `name`, or of the result if `name` is "return"."""
    try:
        return parse_hint(function, function.__annotations__.get(name, Any))
    except NameError as error:  # From Python 3.14 they are evaluated when they are asked for.
        return Declared("unknown", str(error))


def parse_hint(function: FunctionType, hint: Any) -> Declared:
    """Parses a type hint. A string is first evaluated in the scope of `function`."""
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        cells, names = {}, function.__code__.co_freevars
        for name, cell in zip(names, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                cells[name] = cell.cell_contents
        try:
            value = eval(hint, function.__globals__, cells)
            hint = eval(value, function.__globals__, cells) if isinstance(value, str) else value
        except Exception as error:
            signals.reraise(error)
            return Declared("unknown", hint)
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    text = hint.__name__ if isinstance(hint, type) else str(hint)
    if isinstance(hint, typing.NewType):
        return parse_hint(function, hint.__supertype__)
    if arguments and origin in (typing.Annotated, typing.Final):
        return parse_hint(function, arguments[0])
    if isinstance(hint, type) and (hint is float or hint in _DTYPES or of_type(hint) is not None):
        return Declared("number", text, _DTYPES.get(hint, of_type(hint)))
    if origin is Tensor and arguments:
        # Each dimension is a name, unless it is variadic.
        is_variadic = any(typing.get_origin(x) in (tuple, typing.Unpack) for x in arguments[1:])
        dtype = None if arguments[0] is int else _DTYPES.get(arguments[0], of_type(arguments[0]))
        return Declared("tensor", text, dtype, None if is_variadic else len(arguments) - 1)
    if origin is Tensor or origin is np.ndarray:
        return Declared("tensor", text)
    if origin is tuple or origin is list:
        items = tuple(parse_hint(function, x) for x in arguments if x is not ...)
        if origin is tuple and arguments and ... not in arguments:
            return Declared("tuple", text, items=items)
        return Declared("list" if origin is list else "repeated", text, items=items or (ANY,))
    if hint is None or hint is NoneType:
        return Declared("none", "None")
    if isinstance(hint, typing.TypeVar) or any(origin is x for x in _UNCONSTRAINED):
        return ANY
    return Declared("unknown", text)
