"""The emitter context that a GPU's sorting kernels share."""

from gpudsl.compiler.fusion.affine import Axis
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.gpu.context import BlockContext


class SortContext(BlockContext):
    """Has no fused kernel to evaluate. No offset that it computes passes `reach`."""

    def __init__(self, target: CodegenTarget, threads: int, reach: int) -> None:
        super().__init__(Kernel((Axis(reach, None),), (), (), ()), target, threads)

    def at(
        self, buffer: int, offset: Term, stride: int = 1, count: Term | None = None
    ) -> ir.Access:
        """Elements of one of the launch's buffers."""
        return self.builder.access(self.buffer_pointer(buffer), offset, stride, count)

    def lanes_from(self, first: Term, lanes: int, stride: int = 1) -> Term:
        """A vector of `lanes` numbers, `stride` apart."""
        return first + self.builder.ramp(lanes, first.dtype) * stride


def each_lane(vector: Term) -> list[Term]:
    """The lanes of a vector, as scalars."""
    return [vector.extract(lane, 1) for lane in range(vector.lanes)]
