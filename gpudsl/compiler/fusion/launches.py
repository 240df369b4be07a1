"""The result of fusion: kernels with their arguments, and the loops and branches among them."""

from typing import Literal, NamedTuple

from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.lower.ops import CustomCall
from gpudsl.graph.graph import Path
from gpudsl.graph.primitives import Constant, Control, Parameter


class Slot(NamedTuple):
    """A buffer of a graph or, after linking, of the execution plan."""

    kind: Literal["input", "output", "temporary"]
    number: int


class Launch(NamedTuple):
    """A kernel with its arguments. A scalar is a graph parameter or a constant's bits.

    `steps` are those of the user's graph that it computes, in whole or in part.
    """

    kernel: Kernel | CustomCall
    buffers: tuple[Slot, ...]
    scalars: tuple[Parameter | Constant, ...]
    steps: tuple[Path, ...]


class Nested(NamedTuple):
    """A loop or a branch, whose bodies have yet to be fused.

    Attributes:
        inputs: By operand number, the condition and each buffer that the bodies read.
        results: Temporaries. A loop's are its first inputs too.
    """

    op: Control
    inputs: dict[int, Slot]
    results: list[Slot]


class Fused(NamedTuple):
    """Launches in order, and the bytes of each temporary that they pass among them.

    The outputs in `in_place` must be given the memory of the input with their number.
    """

    launches: list[Launch | Nested]
    temporaries: list[int]
    in_place: frozenset[int]
