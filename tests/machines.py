"""`llvm` with the code that other processors get, in forms that this processor can run."""

from gpudsl.compiler.hardware import Processor
from gpudsl.interpreters import LLVM
from gpudsl.interpreters.llvm.machine import Machine, host


class _Wide(Machine):
    """The widths and tiles of AVX-512. LLVM splits the vectors to fit the host."""

    def processor(self, threads):
        return Processor(64, 32, super().processor(threads).converts_half, threads)


class _As(LLVM):
    def __init__(self, machine):
        super().__init__(threads=3)
        self.machine = machine

    def _options(self, target):
        return super()._options(self.machine)


VARIANTS = {
    # On x86: 16-byte vectors, no masks, no fused multiply-add, and float16 in integer code.
    "llvm-baseline": _As(Machine(host().triple, "generic" if host().is_arm else "x86-64", "")),
    "llvm-wide": _As(_Wide(*host())),
}
