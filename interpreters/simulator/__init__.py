"""Runs CUDA and Metal kernel text on the host, with a GPU's semantics, and checks what it does."""

from .errors import BuildError, Fault
from .program import Kernel, Program, allocate, build
from .toolchain import compiler

__all__ = ["BuildError", "Fault", "Kernel", "Program", "allocate", "build", "compiler"]
