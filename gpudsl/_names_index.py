"""Public names."""

from gpudsl.effects.control import cond, fori_loop, while_loop
from gpudsl.tensor.taking import take, take_along_axis
from gpudsl.tensor.updates import bincount

__all__ = ["bincount", "cond", "fori_loop", "take", "take_along_axis", "while_loop"]
