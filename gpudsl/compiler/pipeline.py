"""Runs the compiler's stages in order, from a graph to an execution plan."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, TypeAlias, get_args

from gpudsl.base.cache import Cache
from gpudsl.base.cancellation import checkpoint
from gpudsl.base.collector import collection_paused
from gpudsl.base.errors import InvalidArgument, Unsupported
from gpudsl.compiler.fusion.fuse import fuse
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.fusion.launches import Fused, Launch
from gpudsl.compiler.fusion.merged_axes import hoist_merges
from gpudsl.compiler.fusion.simplify import simplify_loops
from gpudsl.compiler.hardware import PastLimitError
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.lower.barriers import lower_barriers, remove_barriers
from gpudsl.compiler.lower.bodies import prepare_bodies
from gpudsl.compiler.lower.conditional_updates import sink_conditions
from gpudsl.compiler.lower.contractions import sink_reshapes, widen_last
from gpudsl.compiler.lower.cross_check import cross_check, cross_check_transform
from gpudsl.compiler.lower.gathers import narrow_gathers
from gpudsl.compiler.lower.gpu_sorts import lower_sorted_rows
from gpudsl.compiler.lower.hoisting import hoist_invariants, hoist_tables
from gpudsl.compiler.lower.indexing import simplify_indexing
from gpudsl.compiler.lower.long_rows import lower_long_rows
from gpudsl.compiler.lower.masked_products import inline_masked_products, narrow_masked_products
from gpudsl.compiler.lower.multiply_adds import contract_multiply_adds
from gpudsl.compiler.lower.ops import CustomKernel
from gpudsl.compiler.lower.products import lower_products
from gpudsl.compiler.lower.programs import lower_programs
from gpudsl.compiler.lower.reciprocals import multiply_by_reciprocals
from gpudsl.compiler.lower.reductions import lower_reductions
from gpudsl.compiler.lower.repeated_blocks import outline_repeated_blocks
from gpudsl.compiler.lower.residuals import check_residual
from gpudsl.compiler.lower.scans import lower_scans
from gpudsl.compiler.lower.scatters import lower_scatters
from gpudsl.compiler.lower.simplify import simplify
from gpudsl.compiler.lower.sorts import lower_sorting_calls, lower_sorts
from gpudsl.compiler.plan.execution_plan import ExecutionPlan, KernelSource
from gpudsl.compiler.plan.linker import Emit, Scheduled, link
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.compiler.schedule.interface import R, Schedule, Specialist
from gpudsl.graph.factorisations import NO_EIGENSOLVER
from gpudsl.graph.graph import Aliases, Graph, Step, is_call, may_fail
from gpudsl.graph.primitives import Call, Input
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes.bounds_checks import FaultSite, with_fault
from gpudsl.passes.calls import inline_call
from gpudsl.passes.capabilities import is_eigensolver
from gpudsl.passes.complex_numbers import PLANAR

Policy: TypeAlias = Literal["prefer_specialist", "general", "cross_check"]

_FEWEST_OPERATIONS = 4

# A matmul specialist stores its result, and any operand that has a loop of its own. The general
# emitter is several times slower but need not. It takes over to save a value of over `_HUGE_BYTES`,
# if the workspace would be `_DISPROPORTION` times the inputs and outputs and then shrinks enough.
_HUGE_BYTES, _DISPROPORTION, _LEAST_SAVING = 512 << 20, 16, 4


def as_policy(policy: Policy) -> Policy:
    """Checks an interpreter's option."""
    if not isinstance(policy, str) or policy not in get_args(Policy):
        raise InvalidArgument(f"policy must be one of {get_args(Policy)}, not {policy!r}")
    return policy


def lower(
    graph: Graph, schedule: Schedule[Any], policy: Policy = "prefer_specialist"
) -> tuple[Graph, tuple[FaultSite, ...]]:
    """The graph-to-graph passes: `graph` as fusion takes it, and the ways in which it can fail."""
    limits, specialists = schedule.limits, _specialists(schedule, policy)

    def claimant(rewriter: Rewriter) -> Specialist[Any] | None:
        graph, step = rewriter.source, rewriter.source.steps[rewriter.position]
        return next((x for x in specialists if step.nbytes and x.claims(graph, step)), None)

    def check_claimed(rewriter: Rewriter, step: Step) -> Replacement:
        found = claimant(rewriter)
        assert isinstance(step.op, Call)
        if found is None:  # A claimed call may be within it.
            return inline_call(rewriter, step) if Call in step.op.body.op_types else None
        if is_call(step, PLANAR + "fft"):
            return cross_check_transform(rewriter, step)
        unchecked = found.unchecked_terms(rewriter.steps, step)
        return cross_check(rewriter, step, found.factors, unchecked)

    def lower_claimed(rewriter: Rewriter, step: Step) -> Replacement:
        found = claimant(rewriter)
        return found and found.lower(rewriter, step)

    def open_control(rewriter: Rewriter, step: Step) -> Replacement:
        """The passes for loops and for faults do not enter calls."""
        if not may_fail(step.op):
            return rewriter.keep(step)
        lowered = lower_claimed(rewriter, step)
        if lowered is None and is_eigensolver(step):
            raise Unsupported(NO_EIGENSOLVER).at_step(*min(rewriter.origins))
        return inline_call(rewriter, step) if lowered is None else lowered

    graph = lower_barriers(graph)
    for specialist in specialists:
        graph = specialist.recognise(graph) if specialist.recognise else graph
    if policy == "cross_check":
        graph = rewrite(graph, [Rule(Call, check_residual), Rule(Call, check_claimed)])
    if Call in graph.op_types and any(map(may_fail, (x.op for _, x, _ in graph.nested()))):
        graph = rewrite(graph, [Rule(Call, open_control)])
    graph = hoist_invariants(sink_conditions(simplify_indexing(prepare_bodies(graph), limits)))
    graph = hoist_tables(narrow_gathers(graph))
    graph, fault_sites = with_fault(graph)
    graph = lower_sorting_calls(graph, limits)
    graph = inline_masked_products(graph) if limits.long_tasks else graph
    graph = rewrite(graph, [Rule(Call, lower_claimed), Rule(Call, inline_call)])
    graph = narrow_masked_products(graph) if limits.long_tasks else graph
    graph = lower_sorts(graph, limits)
    graph = lower_products(graph, limits)
    graph = lower_scans(graph, limits)
    graph = lower_scatters(graph, limits)
    graph = simplify(graph)
    graph = lower_sorted_rows(graph, limits.gpu) if limits.gpu else graph
    graph = hoist_merges(sink_reshapes(graph))
    graph = lower_programs(graph, prints=limits.prints)
    graph = lower_long_rows(graph, limits.gpu) if limits.gpu else graph
    graph = remove_barriers(lower_reductions(graph, limits, schedule.choose_chunk))
    graph = widen_last(graph) if limits.gpu else graph
    graph = contract_multiply_adds(graph) if limits.fast_math else graph
    return multiply_by_reciprocals(graph), fault_sites


@collection_paused()
def compile_graph(
    graph: Graph,
    schedule: Schedule[Routine | LibraryRoutine],
    policy: Policy,
    print_kernel: Callable[[Routine], KernelSource],
    with_loops: bool = False,
    aliases: Aliases = (),
    memo: Cache[Any] | None = None,
) -> ExecutionPlan:
    """Lowers, fuses, schedules, prints and links. The same arguments always give the same plan.

    A `memo` keeps routines and their text for later graphs with the same schedule and policy.
    """
    kept: Cache[Any] = Cache(0) if memo is None else memo

    def emit_anew(fused: Kernel | CustomKernel) -> Scheduled:
        kernel, routine = _emit(fused, schedule, policy)
        if isinstance(routine, Routine):  # Other sizes mostly give the same body. One copy is kept.
            routine = routine._replace(body=kept.get(code := routine.code(), lambda: code).body)
        return kernel, routine

    @cache
    def emit(fused: Kernel | CustomKernel) -> Scheduled:
        checkpoint()
        scheduled: Scheduled = kept.get(fused, partial(emit_anew, fused))
        return scheduled

    def printed(routine: Routine) -> KernelSource:
        source: KernelSource = kept.get(("text", routine.code()), partial(print_kernel, routine))
        return source

    if aliases:  # An update in place must allocate nothing in proportion to its tensor.
        schedule = schedule._replace(limits=replace(schedule.limits, row_tables=False))
    plan = _compile(graph, schedule, policy, emit, printed, with_loops, aliases)
    inputs = (step for step in graph.steps if isinstance(step.op, Input))
    data = sum(step.nbytes for step in (*inputs, *(graph.steps[x] for x in graph.outputs)))
    if plan.scratch_bytes <= max(_HUGE_BYTES, _DISPROPORTION * data):
        return plan
    specialists = tuple(map(_without_huge_products, schedule.specialists))
    frugal = schedule._replace(specialists=specialists)
    other = _compile(graph, frugal, policy, emit, printed, with_loops, aliases)
    return other if other.scratch_bytes * _LEAST_SAVING <= plan.scratch_bytes else plan


def _emit(
    fused: Kernel | CustomKernel, schedule: Schedule[Routine | LibraryRoutine], policy: Policy
) -> Scheduled:
    if isinstance(fused, CustomKernel):
        return fused, schedule.custom[type(fused)](fused)
    kernel = simplify_loops(fused)
    offers = (specialist.emit(kernel) for specialist in _specialists(schedule, policy))
    return kernel, next(filter(None, offers), None) or schedule.general(kernel)


def _without_huge_products(specialist: Specialist[R]) -> Specialist[R]:
    def claims(graph: Graph, step: Step) -> bool:
        largest = max(x.nbytes for x in (step, *(graph.steps[y] for y in step.operands)))
        is_huge_product = is_call(step, "matmul") and largest > _HUGE_BYTES
        return not is_huge_product and specialist.claims(graph, step)

    return specialist._replace(claims=claims)


def _compile(
    graph: Graph,
    schedule: Schedule[Routine | LibraryRoutine],
    policy: Policy,
    emit: Emit,
    print_kernel: Callable[[Routine], KernelSource],
    with_loops: bool,
    aliases: Aliases,
) -> ExecutionPlan:
    def fuse_to_fit(body: Graph, owned: Set[int]) -> Fused:
        limits = schedule.limits
        while True:
            checkpoint()
            fused = fuse(body, limits, owned)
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

    def lower_block(body: Graph) -> Graph:
        lowered, _ = lower(
            body, schedule, policy
        )  # Its checks are made outside, so no fault is kept.
        return replace(lowered, outputs=lowered.outputs[: len(body.outputs)])

    if policy != "cross_check":  # That makes every block able to fail.
        graph = outline_repeated_blocks(graph, lower_block)
    lowered, fault_sites = lower(graph, schedule, policy)
    plan = link(
        lowered,
        fuse_to_fit,
        emit,
        print_kernel,
        schedule.limits,
        with_loops=with_loops,
        aliases=aliases,
    )
    return plan._replace(fault_sites=fault_sites)


def _specialists(schedule: Schedule[Any], policy: Policy) -> Sequence[Specialist[Any]]:
    return () if policy == "general" else schedule.specialists
