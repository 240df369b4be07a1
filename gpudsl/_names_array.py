"""Public names."""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from gpudsl.effects.transfers import from_dlpack
from gpudsl.tensor.contractions import einsum, outer, tensordot, vecdot
from gpudsl.tensor.creation import (
    empty,
    empty_like,
    eye,
    full,
    full_like,
    meshgrid,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from gpudsl.tensor.inspection import (
    __array_namespace_info__,
    can_cast,
    finfo,
    iinfo,
    isdtype,
    result_type,
)
from gpudsl.tensor.joining import concat, concatenate, repeat, roll, split, stack, tile, unstack
from gpudsl.tensor.manipulation import broadcast_arrays, flip, moveaxis, ravel, swapaxes
from gpudsl.tensor.namespace import __array_api_version__, newaxis
from gpudsl.tensor.padding import pad, sliding_window_view
from gpudsl.tensor.ranges import arange, linspace
from gpudsl.tensor.reductions import all, any, count_nonzero, prod
from gpudsl.tensor.sorting import TopK, argsort, searchsorted, sort, top_k
from gpudsl.tensor.statistics import (
    cumprod,
    cumsum,
    cumulative_prod,
    cumulative_sum,
    diff,
    std,
    var,
)

__all__ = [
    "TopK",
    "__array_api_version__",
    "__array_namespace_info__",
    "all",
    "any",
    "arange",
    "argsort",
    "broadcast_arrays",
    "can_cast",
    "concat",
    "concatenate",
    "count_nonzero",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "eye",
    "finfo",
    "flip",
    "from_dlpack",
    "full",
    "full_like",
    "iinfo",
    "inf",
    "isdtype",
    "linspace",
    "meshgrid",
    "moveaxis",
    "nan",
    "newaxis",
    "ones",
    "ones_like",
    "outer",
    "pad",
    "pi",
    "prod",
    "ravel",
    "repeat",
    "result_type",
    "roll",
    "searchsorted",
    "sliding_window_view",
    "sort",
    "split",
    "stack",
    "std",
    "swapaxes",
    "tensordot",
    "tile",
    "top_k",
    "tril",
    "triu",
    "unstack",
    "var",
    "vecdot",
    "zeros",
    "zeros_like",
]

if not TYPE_CHECKING:  # Type checkers should go on rejecting unknown names.
    from gpudsl.tensor.namespace import missing as __getattr__

    __all__ += ["__getattr__"]
