"""`llvm` with the code that other processors get, in forms that this processor can run."""

import threading
from dataclasses import replace

from gpudsl.interpreters import LLVM
from gpudsl.interpreters.llvm.code import THREAD_NAME
from gpudsl.interpreters.llvm.machine import Machine, host


class _Wide(Machine):
    """The widths and tiles of AVX-512. LLVM splits the vectors to fit the host.

    It takes all data to be past the caches, and it has no tier 0.
    """

    has_tier0 = False
    __hash__ = Machine.__hash__

    def __eq__(self, other):
        return type(other) is _Wide

    def processor(self, threads):
        return replace(super().processor(threads), vector_bytes=64, registers=32, cache_bytes=0)


class As(LLVM):
    """Generates code for the machine that `change` makes of this one."""

    def __init__(self, change):
        super().__init__(threads=3)
        self.change = change

    def _options(self, target):
        return super()._options(self.change(host()))


VARIANTS = {
    # On x86: 16-byte vectors, no masks, no fused multiply-add, and float16 in integer code.
    "llvm-baseline": As(lambda x: Machine(x.triple, "generic" if x.is_arm else "x86-64", "")),
    "llvm-wide": As(lambda x: _Wide(*x)),
}


def finish_compiling():
    """Waits until no kernel is tiering up."""
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()
