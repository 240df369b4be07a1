"""Generates execution plans whose kernels are LLVM IR."""

import hashlib
from dataclasses import replace

from gpudsl.compiler.loops import ir
from gpudsl.compiler.plan.execution_plan import KernelSource
from gpudsl.compiler.schedule.cpu.schedule import cpu_schedule
from gpudsl.compiler.schedule.interface import Schedule
from gpudsl.interpreters.compiling import CodeGenerator, Options
from gpudsl.interpreters.llvm import machine
from gpudsl.interpreters.llvm.printer import print_routine


class LLVMGenerator(CodeGenerator[machine.Machine]):
    """The CPU schedule and the LLVM printer. With `lapack`, kernels may call that library."""

    def __init__(
        self, backend: str, options: Options[machine.Machine], *, lapack: bool = True
    ) -> None:
        super().__init__(backend, options)
        self.lapack = lapack

    def cache_key(self) -> object:
        return super().cache_key(), self.lapack

    def schedule(self) -> Schedule[ir.Routine]:
        target, threads, fast_math, debug, *_ = self.options
        processor = replace(target.processor(threads), lapack=self.lapack)
        return cpu_schedule(processor, fast_math=fast_math, debug=debug)

    def print_kernel(self, routine: ir.Routine) -> KernelSource:
        text = print_routine(routine, self.options.hardware)
        return KernelSource(f"k_{hashlib.sha256(text.encode()).hexdigest()[:32]}", text)
