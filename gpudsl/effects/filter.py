"""`filter`: the one combinator that is a program, since its result's length depends on data."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from gpudsl.base.errors import GPUError
from gpudsl.effects.program import GPU, fail, traverse
from gpudsl.effects.selections import compress
from gpudsl.effects.transfers import compute
from gpudsl.kernels.combinators import filter_mask
from gpudsl.kernels.values import leaves, with_leaves
from gpudsl.tensor.tensor import Tensor, Tensor1

D = TypeVar("D", bound=np.generic)


@overload
def filter(pred: Callable[[Any], object], x: Tensor[D, *tuple[Any, ...]], /) -> GPU[Tensor1[D]]: ...
@overload
def filter(pred: Callable[[Any], object], x: object, /) -> GPU[Any]: ...
def filter(pred: Callable[[Any], object], x: object, /) -> GPU[Any]:
    """The program that gives the elements for which `pred` holds, as a vector in row-major order.

    If `x` is a tuple of tensors, `pred` takes a tuple, and the result is one.
    """
    try:
        mask, tensors = filter_mask(pred, x)
    except GPUError as error:
        return fail(error)
    if not isinstance(tensors, tuple):
        return compress(mask, tensors)
    xs = list(leaves(tensors))
    kept = compute(mask).flat_map(lambda flags: traverse(lambda x: compress(flags, x), xs))
    return kept.map(lambda results: with_leaves(tensors, results))
