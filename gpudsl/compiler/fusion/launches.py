"""The result of fusion: kernels with their arguments, and the loops and branches among them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpudsl.base.dtypes import DType
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.fusion.nest import render
from gpudsl.compiler.lower.ops import BlockCall, CustomKernel, ScalarArgument
from gpudsl.graph.graph import Path
from gpudsl.graph.primitives import Control


class Slot(NamedTuple):
    """A buffer of a graph or, after linking, of the execution plan."""

    kind: Literal["input", "output", "temporary"]
    number: int


class Storage(NamedTuple):
    """The size and the dtype of a buffer."""

    nbytes: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class Blocked(CustomKernel):
    """A simplified kernel, in which each task must be `block` positions of the outermost axis."""

    kernel: Kernel
    block: int

    def summary(self) -> str:
        return self.kernel.summary()

    def footprint(self) -> int:
        return self.kernel.footprint()

    def render(self) -> str:
        return render(self.kernel)


class Copy(NamedTuple):
    """A copy of a whole buffer, and what the original is that it cannot be given up.

    `readers` are the steps of the user's graph that go on to read the original.
    """

    nbytes: int
    reason: str
    readers: tuple[Path, ...]


class Launch(NamedTuple):
    """A kernel with its arguments.

    `steps` are those of the user's graph that it computes, in whole or in part.
    """

    kernel: Kernel | CustomKernel
    buffers: tuple[Slot, ...]
    scalars: tuple[ScalarArgument, ...]
    steps: tuple[Path, ...]
    copy: Copy | None = None


class Nested(NamedTuple):
    """A loop, a branch or a call of a repeated block, whose bodies have yet to be fused.

    Attributes:
        inputs: By operand number, the condition and each buffer that the bodies read.
        results: Temporaries. A loop's are its first inputs too.
        has_flag: False for a loop that nothing ends early. Its first carry is then never set.
        steps: Those of the user's graph that it stands for.
    """

    op: Control | BlockCall
    inputs: dict[int, Slot]
    results: list[Slot]
    has_flag: bool
    steps: tuple[Path, ...]


class Fused(NamedTuple):
    """Launches in order, and the temporaries that they pass among them."""

    launches: list[Launch | Nested]
    temporaries: list[Storage]
