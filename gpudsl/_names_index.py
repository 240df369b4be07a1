"""Public names."""

from gpudsl import nn, random
from gpudsl.effects.control import cond, fori_loop, while_loop
from gpudsl.effects.selections import (
    compress,
    nonzero,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from gpudsl.tensor.taking import take, take_along_axis
from gpudsl.tensor.updates import bincount

__all__ = [
    "bincount",
    "compress",
    "cond",
    "fori_loop",
    "nn",
    "nonzero",
    "random",
    "take",
    "take_along_axis",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "while_loop",
]
