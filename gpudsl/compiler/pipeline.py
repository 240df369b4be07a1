"""Runs the passes in order, from a graph to scheduled launches."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar, get_args

from gpudsl.compiler.cross_check import with_cross_check
from gpudsl.compiler.fusion.draft import Launch
from gpudsl.compiler.fusion.fuse import fuse
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.fusion.prepare import Claim, Piece, prepare
from gpudsl.compiler.fusion.tidy import tidy
from gpudsl.compiler.hardware import Limits, PastLimitError
from gpudsl.compiler.memory import Workspace, lay_out
from gpudsl.graph.errors import InvalidArgument, Unsupported
from gpudsl.graph.graph import Graph, Step

Policy: TypeAlias = Literal["prefer_specialist", "general", "cross_check"]
R = TypeVar("R", covariant=True)  # What a kernel is scheduled as.

# Two orders of one sum differ by at most this many roundings of the sum of the terms' sizes:
# the longest serial runs of a tiled specialist and of the general emitter, added up.
_ROUNDINGS = 600
_FEWEST_OPERATIONS = 4


class Specialist(NamedTuple, Generic[R]):
    """An emitter for one kind of `Call`. It claims steps, and may still decline their kernels.

    Attributes:
        claim: Whether the work around a step may join its kernel.
        unchecked_terms: How many terms it leaves to hardware or a library to add in any way.
    """

    claims: Callable[[Graph, Step], bool]
    emit: Callable[[Kernel], R | None]
    claim: Claim = "fused"
    unchecked_terms: int = 0


class Schedule(NamedTuple, Generic[R]):
    """All that is particular to a kind of device. The first specialist has the first choice."""

    limits: Limits
    piece: Piece
    general: Callable[[Kernel], R]
    specialists: tuple[Specialist[R], ...]


class Lowered(NamedTuple, Generic[R]):
    """A graph as launches.

    Attributes:
        graph: What they compute. Under `cross_check` it has one more output for each of `checked`:
            a bool that says the specialist for that step disagreed with the general emitter.
        launches: With the routine for each. Equal kernels share one routine object.
    """

    graph: Graph
    checked: list[int]
    launches: list[tuple[Launch, R]]
    workspace: Workspace


def as_policy(policy: Policy) -> Policy:
    """Checks an interpreter's option."""
    if not isinstance(policy, str) or policy not in get_args(Policy):
        raise InvalidArgument(f"policy must be one of {get_args(Policy)}, not {policy!r}")
    return policy


def lower(graph: Graph, schedule: Schedule[R], policy: Policy) -> Lowered[R]:
    """Fuses and schedules `graph`. The same arguments always give the same routines."""
    specialists = () if policy == "general" else schedule.specialists

    def claim(within: Graph, step: Step) -> Claim:
        return next((each.claim for each in specialists if each.claims(within, step)), None)

    def roundings(step: Step) -> int:
        claimants = [each.unchecked_terms for each in specialists if each.claims(graph, step)]
        if not claimants:
            return 0
        terms = max(max(graph.steps[each].shape) for each in step.operands)
        return _ROUNDINGS + 2 * min(terms, *claimants[:1])  # Truncating counts as two roundings.

    @cache
    def emit(fused: Kernel) -> tuple[Kernel, R]:
        kernel = tidy(fused)
        offers = (each.emit(kernel) for each in specialists)
        return kernel, next(filter(None, offers), None) or schedule.general(kernel)

    whole, checked = with_cross_check(graph, roundings) if policy == "cross_check" else (graph, [])
    limits = schedule.limits
    prepared = prepare(whole, limits, schedule.piece, claim)
    while True:
        fused = fuse(prepared, limits)
        try:
            emitted = [(launch, *emit(launch.kernel)) for launch in fused.launches]
        except PastLimitError as error:
            # What a kernel needs is known exactly only now. Fusion's limits make this rare.
            if limits.operations <= _FEWEST_OPERATIONS:
                raise Unsupported(f"even a kernel of one operation needs {error}") from None
            halves = limits.operations // 2, limits.table_bytes // 2
            limits = replace(limits, operations=halves[0], table_bytes=halves[1])
        else:
            launches = [(each._replace(kernel=kernel), made) for each, kernel, made in emitted]
            return Lowered(whole, checked, launches, lay_out(fused, limits.alignment))
