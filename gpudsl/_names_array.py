"""Public names."""

from gpudsl.effects.transfers import from_dlpack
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
from gpudsl.tensor.ranges import arange, linspace

__all__ = [
    "arange",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "tril",
    "triu",
    "zeros",
    "zeros_like",
]
