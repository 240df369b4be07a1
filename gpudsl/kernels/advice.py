"""Error messages for Python that a kernel does not support, each with what to write instead."""

import ast
import math
from types import FunctionType

from gpudsl.base.location import is_own_module
from gpudsl.kernels.values import Static

_LOOP = "make the list with `[0.0] * n`, and fill it in a `for` loop"
_OUTSIDE = "move it out of the kernel"
_PURE = "a kernel changes nothing outside itself: return the value"
_COUNT = "loop over a `range`, and index with its counter"

_SYNTAX: dict[str, tuple[str, str]] = {
    "Try": ("`try`", "nothing raises in a kernel: test the operands with `if`"),
    "TryStar": ("`try`", "nothing raises in a kernel: test the operands with `if`"),
    "Raise": ("`raise`", 'write `assert condition, "message"`'),
    "With": ("`with`", _OUTSIDE),
    "Import": ("`import`", _OUTSIDE),
    "ImportFrom": ("`import`", _OUTSIDE),
    "ClassDef": ("a class", _OUTSIDE),
    "FunctionDef": ("a nested function", f"{_OUTSIDE}, and decorate it with `@gd.kernel`"),
    "Lambda": ("a nested lambda", f"{_OUTSIDE}, and wrap it in `gd.kernel(...)`"),
    "Global": ("`global`", _PURE),
    "Nonlocal": ("`nonlocal`", _PURE),
    "Attribute": ("assignment to an attribute", _PURE),
    "Delete": ("`del`", "leave it out"),
    "Match": ("`match`", "write `if` and `elif`"),
    "ListComp": ("a comprehension", _LOOP),
    "GeneratorExp": ("a generator expression", "write a `for` loop"),
    "SetComp": ("a set", "use a tuple"),
    "Set": ("a set", "use a tuple"),
    "DictComp": ("a dict", "use a tuple, or a list with integer indices"),
    "Dict": ("a dict", "use a tuple, or a list with integer indices"),
    "Slice": ("a slice of a list or a tensor", "read one element at a time, in a `for` loop"),
    "MatMult": ("`@`", "write the sum of products as a loop, or use `@` outside the kernel"),
}
_CALLS = {
    Static(function): advice
    for functions, advice in [
        ([print], "write `gd.debug_print(...)`"),
        ([range], "use it only as in `for i in range(n)`"),
        ([enumerate, zip, reversed, map], _COUNT),
        ([list], _LOOP),
        ([isinstance, type], "annotate the parameter, or write a kernel for each type"),
        ([complex], "keep the real and imaginary parts as two floats"),
        ([math.fsum], "write `sum(...)`"),
    ]
    for function in functions  # type: ignore[attr-defined]
}
_CONSTRUCTORS = {
    **dict.fromkeys(("zeros", "empty"), "[0.0] * 6"),
    **dict.fromkeys(("array", "asarray"), "[a, b, c]"),
    **dict.fromkeys(("eye", "identity"), "[0.0] * 9"),
    "ones": "[1.0] * 6",
    "full": "[x] * 6",
}


def for_syntax(node: ast.AST) -> tuple[str, str]:
    """The problem and the advice for an unsupported AST node."""
    kind = type(node).__name__
    what, advice = _SYNTAX.get(kind, (f"this syntax ({kind})", _OUTSIDE))
    return f"{what} cannot be used in a kernel", advice


def for_call(function: object) -> tuple[str, str]:
    """The problem and the advice for an object that a kernel cannot call."""
    name = getattr(function, "__name__", f"a {type(function).__name__} object")
    module = getattr(function, "__module__", None) or type(function).__module__
    package = module.partition(".")[0]
    if Static(function) in _CALLS:
        advice = _CALLS[Static(function)]
    elif package in ("numpy", "gpudsl") and name.removesuffix("_like") in _CONSTRUCTORS:
        advice = f"use a list of a fixed size, as in `{_CONSTRUCTORS[name.removesuffix('_like')]}`"
    elif package == "numpy" and name in ("arange", "linspace"):
        advice = _COUNT
    elif package == "numpy" and name in ("sum", "min", "max", "any", "all"):
        advice = f"write the built-in `{name}` of a tuple or a list, or a `for` loop"
    elif package == "numpy":
        advice = "use the function of `math` or `gd` that does the same to one number"
    elif is_own_module(module):
        advice = "only gd's elementwise functions work on one number: call this outside the kernel"
    elif isinstance(function, FunctionType):
        return f"{name} is not a kernel", "decorate it with `@gd.kernel`"
    else:
        advice = "write it as a function with `@gd.kernel`, or declare it with `@gd.extern`"
    return f"{name} cannot be called in a kernel", advice
