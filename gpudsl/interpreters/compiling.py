"""The sequence that `llvm` and the GPU interpreters share, from a graph to an executable.

    look in the caches -> generate an execution plan -> load its kernels -> link them to the plan

A back end supplies a `CodeGenerator`, which needs no device and so also serves `explain` and
`build`, and a `CompilingDevice`, which loads and links.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from gpudsl.base import record_tables
from gpudsl.base.cache import Cache, compiled_graphs
from gpudsl.base.collector import collection_paused
from gpudsl.base.disk_cache import NOWHERE, Store
from gpudsl.compiler import pipeline
from gpudsl.compiler.loops import ir
from gpudsl.compiler.plan import execution_plan
from gpudsl.compiler.plan.execution_plan import ExecutionPlan, KernelSource
from gpudsl.compiler.schedule.interface import Schedule
from gpudsl.graph.compatibility import without_stripped_names
from gpudsl.graph.digest import digest
from gpudsl.graph.graph import Aliases, Graph
from gpudsl.passes import undo
from gpudsl.passes.complex_numbers import without_complex
from gpudsl.reports.cost import boundary_bytes, count_flops
from gpudsl.reports.plan import Plan, PlannedCopy, PlannedKernel
from gpudsl.runtime.interpreter import Device, Executable
from gpudsl.runtime.prebuilt import Built, BuiltGraph

H = TypeVar("H", covariant=True)  # A description of hardware.

_MOST_KERNELS = 2048  # In memory. One takes a few pages.
_MOST_ROUTINES = 256  # With their bodies and texts: enough for a few shapes of a model.


class Options(NamedTuple, Generic[H]):
    """The settings that decide a plan.

    Attributes:
        threads: A CPU's thread count, or a GPU's block size.
        exact_threads: Whether the user chose that block size.
    """

    hardware: H
    threads: int
    fast_math: bool = False
    debug: bool = False
    policy: pipeline.Policy = "prefer_specialist"
    exact_threads: bool = False


class CodeGenerator(ABC, Generic[H]):
    """Turns graphs into execution plans, for one back end and one set of options.

    Attributes:
        routines: The latest routines and their text, most of which a new shape needs again.
    """

    def __init__(self, backend: str, options: Options[H]) -> None:
        self.backend, self.options = backend, options
        self.routines: Cache[Any] = Cache(_MOST_ROUTINES)

    @abstractmethod
    def schedule(self) -> Schedule[Any]:
        """The schedule for the hardware."""

    @abstractmethod
    def print_kernel(self, routine: ir.Routine) -> KernelSource:
        """A routine in the back end's language."""

    def legalise(self, graph: Graph) -> Graph:
        """`graph` without what the hardware lacks. Raises `Unsupported` if that cannot be done."""
        return graph

    def source(self, kernel: KernelSource) -> str:
        """A translation unit that holds one kernel."""
        return kernel.text

    def scratch_bytes(self, plan: ExecutionPlan) -> int:
        """The memory that a run needs besides its inputs and outputs."""
        return plan.scratch_bytes

    def cache_key(self) -> object:
        """Records of all that decides a plan, besides the graph and gpudsl's own source."""
        return self.backend, self.options

    def plan(self, graph: Graph, *, with_loops: bool = False) -> ExecutionPlan:
        """Compiles `graph` as far as kernel text."""
        legal, policy = self.legalise(without_stripped_names(graph)), self.options.policy
        plan = pipeline.compile_graph(
            without_complex(legal),
            self.schedule(),
            policy,
            self.print_kernel,
            with_loops,
            undo.aliases_of(graph),
            self.routines,
        )
        return plan._replace(outputs=(*legal.output_types, *plan.outputs[len(legal.outputs) :]))

    def plan_bundle(self, graph: Graph) -> ExecutionPlan:
        """Like `plan`, with companions if `graph` could update resident tensors in place."""
        plan = self.plan(graph)
        if not (updates := undo.find_updates(graph)):
            return plan
        overwriting = undo.overwriting(graph, updates)
        plans: dict[Graph, ExecutionPlan] = {overwriting: self.plan(overwriting)}
        taken = dict(plans[overwriting].aliases)
        others = [undo.saving(graph, updates, taken).graph]
        for layout in (update.layout for update in updates if update.input in taken):
            others += [*undo.restoring(layout), undo.copying(layout)]
        plans |= {other: self.plan(other) for other in dict.fromkeys(others)}
        kernels = {x.name: x for each in (plan, *plans.values()) for x in each.kernels}
        companions = tuple((digest(key), each.without_text()) for key, each in plans.items())
        return plan._replace(kernels=tuple(kernels.values()), companions=companions)

    def explain(self, graph: Graph) -> Plan:
        """The plan for `graph`, as `gd.explain` reports it."""
        plan = self.plan(graph, with_loops=True)
        texts: dict[object, str] = {kernel.name: self.source(kernel) for kernel in plan.kernels}
        kernels = tuple(
            PlannedKernel(
                x.summary,
                x.emitter,
                texts.get(x.kernel, str(x.kernel)),
                x.loops,
                x.steps,
                within=within,
                copy=x.copy and PlannedCopy(*x.copy),
                nbytes=x.nbytes,
                least_bytes=x.least_bytes,
            )
            for x, within in zip(plan.launches, execution_plan.nesting(plan.order), strict=True)
        )
        boundary = boundary_bytes(self.legalise(without_stripped_names(graph)))
        peak = boundary + self.scratch_bytes(plan)
        peak -= sum(graph.steps[graph.outputs[output]].nbytes for _, output in plan.aliases)
        return Plan(
            self.backend,
            kernels,
            peak,
            count_flops(graph),
            _aliases=plan.aliases,
            nbytes=plan.nbytes,
            least_bytes=min(boundary, plan.nbytes),
        )


class Linked(Protocol):
    """A plan whose kernels are loaded. `steps`, the size of its graph, is its weight in a cache."""

    steps: int
    aliases: Aliases

    def executable(self, *, cached: bool) -> Executable:
        """What `Device.compile` gives."""


class MemoryCaches:
    """Linked plans by graph, and loaded kernels by name."""

    def __init__(self) -> None:
        self.plans: Cache[Linked] = compiled_graphs(lambda linked: linked.steps)
        self.kernels: Cache[Any] = Cache(_MOST_KERNELS)

    def clear(self) -> None:
        """Empties both."""
        self.plans.clear()
        self.kernels.clear()


class CompilingDevice(Device, Generic[H]):
    """A device that runs generated kernels. Devices with equal `identity` share linked plans."""

    caches: ClassVar[MemoryCaches]  # For all sessions.
    _updates_in_place = True

    def __init__(self, generator: CodeGenerator[H], identity: Hashable, *, cache: bool) -> None:
        self._generator, self._options, self._cache = generator, generator.options, cache
        self._identity = identity
        if not cache:
            generator.routines = Cache(0)
        self._companions: Cache[tuple[Built, ExecutionPlan]] = Cache(_MOST_KERNELS)
        self._has_companions = False
        self._bundled: Cache[Any] = Cache(_MOST_KERNELS)  # Code that plans of a bundle share.

    @abstractmethod
    def link(self, graph: Graph, plan: ExecutionPlan, kernels: Cache[Any], store: Store) -> Linked:
        """Loads the plan's kernels, compiling those that are in neither `kernels` nor `store`."""

    @abstractmethod
    def link_bundle(self, graph: BuiltGraph, plan: ExecutionPlan) -> Linked | None:
        """Loads a bundle's kernels. None if they were built for hardware that this cannot run."""

    def compile(self, graph: Graph) -> Executable:
        return self._compile_in_place(graph)[0]

    def _is_prebuilt(self, graph: Graph) -> bool:
        if isinstance(graph, BuiltGraph):
            return True
        return self._has_companions and self._companions.find(digest(graph)) is not None

    @collection_paused()
    def _compile_in_place(self, graph: Graph) -> tuple[Executable, Aliases]:
        linked, cached = self._linked(graph)
        return linked.executable(cached=cached), linked.aliases

    def _linked(self, graph: Graph) -> tuple[Linked, bool]:
        """The code for `graph`, and whether its plan was found ready."""
        if isinstance(graph, BuiltGraph):
            linked = self._from_bundle(graph)
            return (linked, True) if linked else self._linked(graph.plain)
        if linked := self._companion(graph):
            return linked, True
        caches = self.caches if self._cache else MemoryCaches()
        if linked := caches.plans.find(key := (graph, self._identity)):
            return linked, True
        store = Store.of_user() if self._cache else NOWHERE
        entry = store.name(store.capacity and digest(graph), self._generator.cache_key())
        plan = stored = store.record(entry, ExecutionPlan)
        if plan is None:
            store.keep(entry, plan := self._generator.plan(graph))
        linked = caches.plans.put(key, self.link(graph, plan, caches.kernels, store))
        return linked, stored is not None

    def _from_bundle(self, graph: BuiltGraph) -> Linked | None:
        built, options = graph.built, self._options
        target = self._generator.backend.removesuffix("-sim")
        if (built.target, built.plan_version) != (target, execution_plan.VERSION):
            return None
        defaults = Options(options.hardware, options.threads, exact_threads=options.exact_threads)
        if options != defaults:  # `build` uses them.
            return None
        plan = record_tables.read(ExecutionPlan, graph.plan)
        for key, companion in plan.companions:
            self._companions.put(key, (built, companion))
            self._has_companions = True
        return self.link_bundle(graph, plan)

    def _companion(self, graph: Graph) -> Linked | None:
        """The code for `graph`, if it came with a bundle that this device has loaded."""
        if not (self._has_companions and (found := self._companions.find(key := digest(graph)))):
            return None
        built, plan = found
        return self.link_bundle(BuiltGraph(graph.steps, graph.outputs, built, b"", key), plan)
