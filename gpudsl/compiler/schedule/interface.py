"""What the compiler's pipeline asks of a kind of device: limits, choices and emitters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.ops import CustomKernel
from gpudsl.compiler.lower.reductions import ChooseChunk
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.rewrite import Replacement, Rewriter

R = TypeVar("R", covariant=True)  # What an emitter gives: a routine, or a library's calls.


class Specialist(NamedTuple, Generic[R]):
    """A hand-written emitter for a composite.

    Attributes:
        claims: Whether it wants a `Call`, given the graph that holds it. Other calls are inlined.
        lower: The rewrite rule that turns a claimed call into lowered operations.
        emit: The routine for a fused kernel, or None to decline it.
        recognise: A pass that finds the composite where a user has spelled it out.
        factors: For `cross_check`: the operands that are signed factors in its sum of products.
        unchecked_terms: For `cross_check`: how many terms of each sum of a call hardware or a
            library adds in any way.
    """

    claims: Callable[[Graph, Step], bool]
    lower: Callable[[Rewriter, Step], Replacement]
    emit: Callable[[Kernel], R | None]
    recognise: Callable[[Graph], Graph] | None = None
    factors: tuple[int, ...] = (0, 1)
    unchecked_terms: Callable[[Sequence[Step], Step], int] = lambda _steps, _call: 0


class Schedule(NamedTuple, Generic[R]):
    """All that is particular to a kind of device.

    Attributes:
        choose_chunk: Decides which reductions are split, and how.
        general: Emits any fused kernel.
        custom: The emitter for each type of custom call that lowering makes under these `limits`.
        specialists: The first has the first choice of calls and of kernels.
    """

    limits: Limits
    choose_chunk: ChooseChunk
    general: Callable[[Kernel], R]
    custom: Mapping[type[CustomKernel], Callable[[Any], R]]
    specialists: tuple[Specialist[R], ...]
