"""The operators and methods of `Tensor` that are array functions: `x.sum()` is `gd.sum(x)`.

The functions import the class, so they are attached from here, above both. To add a method, give it
a row here and a static type in tensor.py.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

from gpudsl.base.errors import InvalidArgument
from gpudsl.tensor import (
    bitcasting,
    contractions,
    diagonals,
    elementwise,
    indexing,
    joining,
    manipulation,
    number_parts,
    numpy_protocols,
    reductions,
    sorting,
    statistics,
    updates,
)
from gpudsl.tensor.inspection import API_VERSIONS
from gpudsl.tensor.operands import is_weak
from gpudsl.tensor.tensor import AnyTensor, Tensor

_Function: TypeAlias = Callable[..., Any]


def _method(function: _Function) -> _Function:
    def method(self: AnyTensor, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__doc__ = f"`gd.{function.__name__}(self, ...)`."
    return method


def _arithmetic(function: _Function, *, reflected: bool = False) -> _Function:
    """An operator whose result is weakly typed if all of its operands are, as in Python."""

    def method(*xs: Any) -> Any:
        result = function(*(xs[::-1] if reflected else xs))
        if result._node.dtype.itemsize >= 8 and all(map(is_weak, xs)):
            return Tensor(result._node, weak=True)
        return result

    return method


def _matmul(self: AnyTensor, other: Any) -> Any:
    """As in NumPy, an operand whose `__array_ufunc__` is None is left to do the product itself."""
    defers = getattr(other, "__array_ufunc__", False) is None
    return NotImplemented if defers else contractions.matmul(self, other)


def _equality(function: _Function) -> _Function:
    """`==` or `!=`, which leaves a comparison with None to Python."""
    return lambda self, other: NotImplemented if other is None else function(self, other)


_BINARY_OPERATORS: dict[str, _Function] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "pow": elementwise.pow,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "lshift": elementwise.bitwise_left_shift,
    "rshift": elementwise.bitwise_right_shift,
}

_NAMED_METHODS: dict[str, _Function] = {
    "all": reductions.all,
    "any": reductions.any,
    "argmax": reductions.argmax,
    "argmin": reductions.argmin,
    "argsort": sorting.argsort,
    "astype": manipulation.astype,
    "clip": elementwise.clip,
    "conj": number_parts.conj,
    "conjugate": number_parts.conj,
    "cumprod": statistics.cumprod,
    "cumsum": statistics.cumsum,
    "diagonal": diagonals.diagonal,
    "dot": contractions.dot,
    "flatten": manipulation.ravel,
    "max": reductions.max,
    "mean": reductions.mean,
    "min": reductions.min,
    "prod": reductions.prod,
    "ravel": manipulation.ravel,
    "repeat": joining.repeat,
    "round": number_parts.round,
    "searchsorted": sorting.searchsorted,
    "squeeze": manipulation.squeeze,
    "std": statistics.std,
    "sum": reductions.sum,
    "swapaxes": manipulation.swapaxes,
    "take": indexing.take,
    "trace": diagonals.trace,
    "var": statistics.var,
    "view": bitcasting.bitcast,
}

METHODS: dict[str, object] = {
    **{f"__{name}__": _arithmetic(f) for name, f in _BINARY_OPERATORS.items()},
    **{f"__r{name}__": _arithmetic(f, reflected=True) for name, f in _BINARY_OPERATORS.items()},
    "__neg__": _arithmetic(elementwise.negative),
    "__pos__": _arithmetic(elementwise.positive),
    "__abs__": _arithmetic(elementwise.abs),
    "__invert__": _arithmetic(elementwise.bitwise_invert),
    "__eq__": _equality(elementwise.equal),
    "__ne__": _equality(elementwise.not_equal),
    "__lt__": elementwise.less,
    "__le__": elementwise.less_equal,
    "__gt__": elementwise.greater,
    "__ge__": elementwise.greater_equal,
    "__matmul__": _matmul,
    "__rmatmul__": lambda self, other: contractions.matmul(other, self),
    "__array_ufunc__": numpy_protocols.array_ufunc,
    "__array_function__": numpy_protocols.array_function,
    "__getitem__": indexing.getitem,
    "real": property(number_parts.real, doc="The real part."),
    "imag": property(number_parts.imag, doc="The imaginary part."),
    "at": property(updates.Indexer, doc="Pure updates, such as `x.at[index].set(v)`."),
    **{name: _method(f) for name, f in _NAMED_METHODS.items()},
}


def attach_methods(namespace: ModuleType) -> None:
    """Completes `Tensor`. `gpudsl` calls this once, and passes itself as the array namespace."""

    def array_namespace(self: AnyTensor, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in API_VERSIONS:
            raise InvalidArgument(
                f"the Array API version is one of {API_VERSIONS}, not {api_version!r}"
            )
        return namespace

    for name, method in {**METHODS, "__array_namespace__": array_namespace}.items():
        setattr(Tensor, name, method)
