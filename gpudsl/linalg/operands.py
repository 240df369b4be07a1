"""Checks the matrices that the functions are given, and fails for one that has no factor."""

from typing import Any

from gpudsl.base.dtypes import F64, accumulator, is_inexact
from gpudsl.base.errors import InvalidShape
from gpudsl.graph import composites
from gpudsl.tensor.checks import failing_at
from gpudsl.tensor.operands import tensor_of
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.transforms.ops.markers import anchored


def inexact(x: Any) -> AnyTensor:
    """`x` in the floating type to compute in."""
    given = tensor_of(x)
    return given.astype(accumulator(given.dtype) if is_inexact(given.dtype) else F64)


def matrices(name: str, x: Any, *, square: bool = False) -> AnyTensor:
    """`x` as a batch of matrices, which may have to be `square`."""
    given = tensor_of(x)
    if given.ndim < 2 or (square and given.shape[-1] != given.shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise InvalidShape(f"{name}: takes {kind} in the last two axes, not shape {given.shape}")
    return given


def factorised(composite: str, *xs: AnyTensor, **attributes: bool) -> list[AnyTensor]:
    """The results of a composite, for matrices that are not empty."""
    return list(map(Tensor, composites.call(composite, *(x._node for x in xs), **attributes)))


def unless_flagged(name: str, result: AnyTensor, flags: AnyTensor, problem: str) -> AnyTensor:
    """`result`, or `InvalidArgument` for the first matrix of the batch whose flag is set."""
    which = "the matrix"
    if flags.shape:
        which = f"matrix {{{','.join(map(str, flags.shape[1:]))}}} of the batch"
    return Tensor(
        anchored(result._node, [failing_at(flags._node, f"{name}: {which} is {problem}")])
    )
