"""The `kernel` and `extern` decorators, and `debug_print`."""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeVar, overload

import numpy as np

from gpudsl.base.dtypes import F64, DType, is_half
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph.scalar_ir import Foreign
from gpudsl.kernels.annotations import annotation

F = TypeVar("F", bound=Callable[..., Any])

KERNEL, _EXTERN = "_gpudsl_kernel", "_gpudsl_extern"


def kernel(function: F, /) -> F:
    """Marks `function` as callable from other kernels. It remains an ordinary Python function.

    Its source is read when `map`, `generate`, `reduce`, `scan` or `filter` first reaches it.
    """
    marked = _python_function("kernel", function)
    setattr(marked, KERNEL, marked.__code__.co_filename)  # cloudpickle drops `co_filename`.
    return function


def is_kernel(function: object) -> bool:
    """Whether `function` is decorated with `kernel`."""
    return isinstance(function, FunctionType) and KERNEL in vars(function)


@dataclass(frozen=True, eq=False)
class Prototype:
    """The C signature of an `extern` function."""

    foreign: Foreign
    signature: inspect.Signature
    parameters: tuple[DType, ...]
    result: DType


@dataclass(frozen=True)
class _Reference:
    """Calls an extern's Python definition, with Python numbers where annotated so."""

    function: Callable[..., Any]
    is_plain: tuple[bool, ...]

    def __call__(self, *xs: np.generic) -> Any:
        pairs = zip(xs, self.is_plain, strict=True)
        return self.function(*(x.item() if is_plain else x for x, is_plain in pairs))


@overload
def extern(reference: F, /) -> F: ...
@overload
def extern(
    *,
    symbol: str | None = None,
    library: str | os.PathLike[str] | None = None,
    cuda: str | None = None,
) -> Callable[[F], F]: ...
def extern(
    reference: Any = None,
    /,
    *,
    symbol: str | None = None,
    library: str | os.PathLike[str] | None = None,
    cuda: str | None = None,
) -> Any:
    """Declares a pure C function, by decorating an equivalent Python function.

    The annotations are the C types: `float` is `double`, and `int` is `int64_t`. `llvm` and `cuda`
    call the C function. The oracle, and plain Python, call the Python one.

    Args:
        reference: The Python function.
        symbol: The name in C. By default it is the name in Python.
        library: The shared library that has it, for `llvm`. By default it is the C library.
        cuda: Its definition as a `__device__` function, unless CUDA has it built in.
    """
    if reference is None:
        return functools.partial(extern, symbol=symbol, library=library, cuda=cuda)
    function = _python_function("extern", reference)
    name = function.__name__ if symbol is None else symbol
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise InvalidArgument(f"extern: the symbol must be a C identifier, not {name!r}")
    if not isinstance(library, str | os.PathLike | None):
        raise InvalidArgument(f"extern: library must be a path, not {library!r}")
    if not isinstance(cuda, str | None):
        raise InvalidArgument(f"extern: cuda must be source text, not {cuda!r}")
    signature = inspect.signature(function, follow_wrapped=False)
    for p in signature.parameters.values():
        if p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
            raise InvalidArgument(f"extern: C has no {p.kind.description} parameter: {p}")
    dtypes, is_plain = zip(
        *(_c_type(function, parameter) for parameter in (*signature.parameters, "return")),
        strict=True,
    )

    @functools.wraps(function)
    def declared(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    path = None if library is None else os.fsdecode(library)
    foreign = Foreign(name, path, cuda, _Reference(declared, is_plain[:-1]))
    setattr(declared, _EXTERN, Prototype(foreign, signature, dtypes[:-1], dtypes[-1]))
    return declared


def prototype_of(function: object) -> Prototype | None:
    """The prototype of a function that `extern` returned, or None for any other object."""
    prototype = vars(function).get(_EXTERN) if isinstance(function, FunctionType) else None
    # A decorator on top copies the mark, but C knows nothing of what it adds.
    return prototype if prototype and prototype.foreign.reference.function is function else None


def _c_type(function: FunctionType, name: str) -> tuple[DType, bool]:
    declared = annotation(function, name)
    dtype = F64 if declared.dtype is None else declared.dtype
    if declared.kind != "number" or is_half(dtype):
        what = "the result" if name == "return" else f"parameter {name}"
        raise InvalidArgument(
            f"extern: {what} of {function.__name__} needs a C type as its annotation: "
            "float, int, bool, gd.float32, or an integer type such as gd.int32"
        )
    return dtype, declared.text in ("float", "int", "bool")


def _python_function(name: str, function: object) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise InvalidArgument(f"{name} takes a function made by def or lambda, not {function!r}")
    return function


def debug_print(*values: object) -> None:
    """Prints strings and numbers as `print` does: in a kernel, only under `debug=True`."""
    print(*values)
