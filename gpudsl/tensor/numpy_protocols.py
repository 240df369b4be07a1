"""NumPy's dispatch protocols (NEP 13 and 18): `np.sqrt(x)` of a tensor is `gd.sqrt(x)`.

A function is found by its name in the array namespace, so a new one needs no entry here.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gpudsl.base.errors import InvalidArgument
from gpudsl.tensor.operands import tensor_of
from gpudsl.tensor.refusals import DOWNLOAD
from gpudsl.tensor.tensor import AnyTensor

_MODULES = ("numpy", "numpy.lib.stride_tricks")  # `numpy.emath.sqrt`, say, is another function.
_EXTENSIONS = ("numpy.fft", "numpy.linalg")
_ALIASES = {"amax": "max", "amin": "min"}
_ATTRIBUTES = ("shape", "ndim", "size")
_PARAMETERS = {"a_min": "min", "a_max": "max", "x": "x1", "y": "x2"}
_NEUTRAL = {"out": None, "where": True, "dtype": None, "casting": "same_kind", "subok": True}
_UFUNC_METHODS = {
    "add.reduce": "sum",
    "multiply.reduce": "prod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "logical_and.reduce": "all",
    "logical_or.reduce": "any",
    "add.accumulate": "cumsum",
    "multiply.accumulate": "cumprod",
}

_signature = functools.cache(inspect.signature)


def array_ufunc(
    self: AnyTensor, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any
) -> Any:
    """`Tensor.__array_ufunc__`. It also serves `array + tensor`."""
    name = ufunc.__name__
    shown = name if method == "__call__" else f"{name}.{method}"
    if "out" in kwargs or method == "at":
        raise InvalidArgument(
            f"NumPy's {shown} cannot work in place with a tensor, which is lazy and immutable: "
            "write `a = a + x` for `a += x` or out=, and `x.at[index].add(v)` for `add.at`"
        )
    if getattr(np, name, None) is not ufunc:  # Another library's, which may share a name.
        raise _refusal(shown)
    if method == "outer":
        first, second = map(tensor_of, inputs)
        inputs = first.reshape(first.shape + (1,) * second.ndim), second
    elif method != "__call__":
        name, kwargs = _UFUNC_METHODS.get(shown, ""), {"axis": 0, **kwargs}
    return _call(shown, _counterpart(self, name, shown), inputs, kwargs)


def array_function(
    self: AnyTensor, function: Callable[..., Any], _types: object, args: Any, kwargs: Any
) -> Any:
    """`Tensor.__array_function__`."""
    name = function.__name__
    if (module := function.__module__) not in _MODULES:
        name = f"{module.removeprefix('numpy.')}.{name}"
        if module not in _EXTENSIONS:
            raise _refusal(name)
    if name in _ATTRIBUTES:  # NumPy answers for an array of this shape that holds no data.
        hollow = np.broadcast_to(0, self.shape)
        return function(hollow, *args[1:], **{k: x for k, x in kwargs.items() if x is not self})
    ours = _counterpart(self, _ALIASES.get(name, name), name)
    return _call(name, ours, *_translated(function, ours, args, kwargs))


def _refusal(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"NumPy's {name} cannot take a tensor, and gpudsl has no such function: "
        f"compose it from gd's, or {DOWNLOAD}"
    )


def _counterpart(x: AnyTensor, name: str, shown: str) -> Callable[..., Any]:
    ours = x.__array_namespace__()
    for part in name.split("."):
        ours = vars(ours).get(part)
    if not inspect.isfunction(ours):
        raise _refusal(shown)
    if ours.__module__ == "gpudsl.effects.selections":
        raise InvalidArgument(
            f"NumPy's {shown} cannot take a tensor, since the shape of its result depends on the "
            f"data: write `yield from gd.{name}(...)` in a program"
        )
    return ours


def _translated(
    theirs: Callable[..., Any], ours: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, dict[str, Any]]:
    """The arguments for `ours`: NumPy's required ones by position, and its options by name."""
    try:
        signature = _signature(theirs)
    except ValueError:  # Before NumPy 2.4, those written in C. Their order is the same as ours.
        return args, kwargs
    names = list(_signature(ours).parameters)
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        renamed = name if name in names else _PARAMETERS.get(name, name)
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            named |= value
        elif parameter.default is parameter.empty:
            positional.append(value)
        elif _is_same(value, parameter.default):
            continue
        elif parameter.kind is not parameter.KEYWORD_ONLY and (
            names[len(positional) : len(positional) + 1] == [renamed]
            and _signature(ours).parameters[renamed].kind is parameter.POSITIONAL_ONLY
        ):
            positional.append(value)
        else:
            named[renamed] = value
    return positional, named


def _is_same(value: object, default: object) -> bool:
    return value is default or (type(value) is str and value == default)


def _call(name: str, ours: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    kwargs = {k: x for k, x in kwargs.items() if not (k in _NEUTRAL and _is_same(x, _NEUTRAL[k]))}
    try:
        _signature(ours).bind(*args, **kwargs)
    except TypeError as error:
        parameters = ", ".join(_signature(ours).parameters)
        raise InvalidArgument(
            f"NumPy's {name} of a tensor is gd.{ours.__name__}({parameters}): {error}"
        ) from None
    return ours(*args, **kwargs)
