"""Runs the passes in order, from a graph to an execution plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar, get_args

from gpudsl.base.errors import InvalidArgument, Unsupported
from gpudsl.compiler.fusion.fuse import fuse
from gpudsl.compiler.fusion.kernel import Kernel, MergeRuns, RadixPass, SortPass
from gpudsl.compiler.fusion.launches import Fused, Launch
from gpudsl.compiler.fusion.simplify import tidy
from gpudsl.compiler.hardware import Limits, PastLimitError
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.lower.cross_check import disagreement
from gpudsl.compiler.lower.prepare import Claim, Piece, prepare
from gpudsl.compiler.plan.execution_plan import ExecutionPlan, KernelSource
from gpudsl.compiler.plan.linker import link
from gpudsl.compiler.schedule.attention import Heads, with_attention
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.graph import Graph, Step
from gpudsl.passes.bounds_checks import with_fault

Policy: TypeAlias = Literal["prefer_specialist", "general", "cross_check"]
R = TypeVar("R", bound=Routine | LibraryRoutine, covariant=True)  # What a kernel is scheduled as.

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
    merge: Callable[[MergeRuns], R]
    specialists: tuple[Specialist[R], ...]
    heads: Heads | None = None  # The attentions that one of them takes.
    radix: Callable[[RadixPass], R] | None = None  # For a device with `long_tasks`.


def as_policy(policy: Policy) -> Policy:
    """Checks an interpreter's option."""
    if not isinstance(policy, str) or policy not in get_args(Policy):
        raise InvalidArgument(f"policy must be one of {get_args(Policy)}, not {policy!r}")
    return policy


def lower(
    graph: Graph,
    schedule: Schedule[R],
    policy: Policy,
    print_kernel: Callable[[Routine], KernelSource],
    with_loops: bool = False,
) -> ExecutionPlan:
    """Fuses, schedules and prints `graph`. The same arguments always give the same plan."""
    specialists = () if policy == "general" else schedule.specialists

    def claim(within: Graph, step: Step) -> Claim:
        return next((each.claim for each in specialists if each.claims(within, step)), None)

    @cache
    def test(within: Graph, step: Step) -> Graph | None:
        claimants = [each.unchecked_terms for each in specialists if each.claims(within, step)]
        if not claimants or not step.nbytes:
            return None
        terms = max(max(within.steps[each].shape) for each in step.operands)
        # Truncating counts as two roundings.
        return disagreement(within, step, _ROUNDINGS + 2 * min(terms, claimants[0]))

    @cache
    def emit(fused: Kernel | SortPass) -> tuple[Kernel | SortPass, R]:
        if isinstance(fused, RadixPass):
            assert schedule.radix is not None
            return fused, schedule.radix(fused)
        if isinstance(fused, MergeRuns):
            return fused, schedule.merge(fused)
        kernel = tidy(fused)
        offers = (each.emit(kernel) for each in specialists)
        return kernel, next(filter(None, offers), None) or schedule.general(kernel)

    def fuse_to_fit(part: Graph, carried: int) -> Fused:
        limits = schedule.limits
        prepared = prepare(part, limits, schedule.piece, claim)
        while True:
            fused = fuse(prepared, limits, carried)
            try:
                for launch in fused.launches:
                    if isinstance(launch, Launch):
                        emit(launch.kernel)
            except PastLimitError as error:
                # What a kernel needs is known exactly only now. Fusion's limits make this rare.
                if limits.operations <= _FEWEST_OPERATIONS:
                    raise Unsupported(f"even a kernel of one operation needs {error}") from None
                halves = limits.operations // 2, limits.table_bytes // 2
                limits = replace(limits, operations=halves[0], table_bytes=halves[1])
            else:
                return fused

    marked = with_attention(graph, schedule.heads) if specialists and schedule.heads else graph
    whole, origins = with_fault(marked, test) if policy == "cross_check" else with_fault(marked)
    alignment = schedule.limits.alignment
    plan = link(whole, fuse_to_fit, emit, print_kernel, alignment, with_loops=with_loops)
    return plan if origins is None else plan.with_steps(origins.get)
