"""A loop as one kernel on a GPU: each thread runs all of the passes for one strip."""

from gpudsl.compiler.fusion.loop_kernel import LoopKernel
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.compiler.schedule.loop_kernels import StripEmitter


def emit_loop(fused: LoopKernel, target: CodegenTarget) -> ir.Routine:
    """The routine for `fused`."""
    context = BlockContext(fused.kernel, target, target.threads)
    context.layout = "a thread for each strip"
    with context.grid_stride_loop(fused.strips, context.threads) as (first, total):
        strip, kernel = first + context.thread, fused.kernel
        with context.builder.when(strip < total):
            context.index |= context.unflatten(
                strip, {x: kernel.axes[x].extent for x in kernel.grid}
            )
            StripEmitter(context, fused)
    return context.finish("loop")
