"""Runs CUDA and Metal kernel text on the host, with a GPU's semantics, and checks what it does."""

from gpudsl.interpreters.simulator.errors import BuildError, Fault
from gpudsl.interpreters.simulator.program import Kernel, Program, allocate, build
from gpudsl.interpreters.simulator.toolchain import compiler

__all__ = ["BuildError", "Fault", "Kernel", "Program", "allocate", "build", "compiler"]
