"""Public names."""

from gpudsl.scalar.combinators import filter, generate, map, reduce, scan
from gpudsl.scalar.marks import debug_print, extern, kernel

__all__ = ["debug_print", "extern", "filter", "generate", "kernel", "map", "reduce", "scan"]
