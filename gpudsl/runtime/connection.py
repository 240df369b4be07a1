"""`Connection`: one open device, which runs graphs on tensors wherever their elements are."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gpudsl.base.casting import Array, cast
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument, KernelFailed
from gpudsl.base.idle_memory import with_room
from gpudsl.base.single_flight import single_flight
from gpudsl.graph import node
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Graph
from gpudsl.graph.node import Node, Placeholder, Source
from gpudsl.reports.plan import Plan
from gpudsl.reports.widening_search import widenings_in
from gpudsl.runtime.deferred import DEFERRED, DeferredChecks, settle_run
from gpudsl.runtime.failures import Blame, guarded, guarded_once, typed
from gpudsl.runtime.in_place import Launcher, Split
from gpudsl.runtime.interpreter import CONNECTIONS, HostDevice, Interpreter, PackedInput
from gpudsl.runtime.layouts import adapted
from gpudsl.runtime.legalising import Lacks, legal_graph
from gpudsl.runtime.memory import Allocation
from gpudsl.runtime.observing import OBSERVERS
from gpudsl.runtime.prebuilt import BuiltGraph
from gpudsl.runtime.prepacking import packed_inputs
from gpudsl.runtime.residents import Resident, Store
from gpudsl.runtime.runner import Compiled
from gpudsl.runtime.versions import Backing, Held, Pins, Version
from gpudsl.tracing.placeholders import ESCAPED


class Connection(Store):
    """A store that also computes."""

    def __init__(self, interpreter: Interpreter, device: int | None = None) -> None:
        super().__init__(interpreter, device)
        self._views = interpreter._views_within_limit()

    def compute(self, work: Frozen) -> list[Node]:
        """Runs a graph and keeps its outputs here, as leaves. It makes updates in place."""
        deferred, split = DEFERRED.get(), self._split(work)
        earlier = deferred.count if deferred else 0
        if split:
            compiled, outputs = self._update(work, split, deferred)
        else:
            compiled, outputs = self._launch(work, deferred)
        return self._leaves(work, compiled, outputs, deferred, earlier)

    def compute_warm(self, work: Frozen) -> list[Node]:
        """`compute`, in fewer Python calls if the graph is plain and its inputs are here."""
        compiled = self._runner.compiled.find(work.graph)
        if compiled is None or not compiled.is_plain or OBSERVERS.get():
            return self.compute(work)
        deferred, pins, inputs = DEFERRED.get(), None, []
        try:
            for source in work.inputs:
                held = self._allocations.get(weakref.ref(source))
                mark = source.unchecked if type(source) is Resident else None
                if isinstance(held, Version):
                    backing, _, path = (pins := pins or Pins()).add(held)
                    held = None if path else backing.allocation
                if held is None or (mark and mark.checks is not deferred):
                    break
                inputs.append(held)
            else:
                earlier = deferred.count if deferred else 0
                if compiled.trusts_inputs:
                    settle_run()
                outputs = self._runner.execute(work, inputs, compiled, deferred)
                return self._leaves(work, compiled, outputs, deferred, earlier)
        finally:
            pins = None  # Or a traceback would keep the buffers pinned.
        return self.compute(work)

    def fetch(self, work: Frozen) -> list[Array]:
        """Runs a graph and hands its outputs to the host. An array may have any strides."""
        work, read = adapted(work, self._views)
        work = work._replace(inputs=read(work.inputs)) if read else work
        compiled, outputs = self._launch(work, None)
        settle_run()
        return [
            with_room(cast, self._receive(self._device.take, stored, held, shape), dtype)
            for (shape, dtype, stored, _), held in zip(compiled.outputs, outputs, strict=True)
        ]

    def direct_fetch(self, work: Frozen) -> Callable[[Sequence[Array], Sequence[Any]], Any] | None:
        """A faster `fetch`, if `work` is compiled, buffers are arrays and memory is unlimited.

        It takes arrays with the strides of those in `work`.
        """
        work, read = adapted(work, self._views)
        kind, compiled = type(self._device), self._runner.compiled.find(work.graph)
        if compiled is None or compiled.executable.dtypes or self.memory.limit is not None:
            return None
        if kind.upload is not HostDevice.upload or kind.take is not HostDevice.take:
            return None
        run, name, blamed = compiled.executable.run, self.name, work._replace(inputs=[], scalars=[])

        def fetch(inputs: Sequence[Array], scalars: Sequence[Any]) -> Any:
            try:
                return with_room(run, inputs, scalars)
            except Exception as error:
                with Blame(blamed):
                    raise typed(KernelFailed, f"running on {name}", error) from None

        return (lambda inputs, scalars: fetch(read(inputs), scalars)) if read else fetch

    def _leaves(
        self,
        work: Frozen,
        compiled: Compiled,
        outputs: Sequence[Held],
        deferred: DeferredChecks | None,
        earlier: int,
    ) -> list[Node]:
        """The results of a call, before which `deferred` had so many `earlier` checks."""
        leaves, unchecked = [], None
        if deferred and deferred.pending:
            marks = [x.unchecked for x in work.inputs if isinstance(x, Resident)]
            unchecked = deferred.mark(earlier, marks)
        for number, (shape, dtype, stored, nbytes) in enumerate(compiled.outputs):
            held = outputs[number]
            if nbytes >= self._least_versioned and type(held) is Allocation:
                held = Version(Backing(held))
            leaves.append(node.result(self._resident(shape, stored, held, unchecked), dtype))
        return leaves

    def _launch(
        self, work: Frozen, deferred: DeferredChecks | None
    ) -> tuple[Compiled, Sequence[Allocation]]:
        compiled, held = self._load(work)
        if Version not in map(type, held):
            return compiled, self._runner.run(work, held, compiled, deferred)
        with Pins() as pins:
            allocations = Launcher(self._runner.run, pins).allocations(held)
            return compiled, self._runner.run(work, allocations, compiled, deferred)

    def _update(
        self, work: Frozen, split: Split, deferred: DeferredChecks | None
    ) -> tuple[Compiled, Sequence[Held]]:
        if isinstance(work.graph, BuiltGraph):
            self._runner.prepare(work)  # That brings the device the bundle's code for updates too.
        compiled, held = self._load(split.overwriting(work))
        save = run = self._runner.run
        # A save that fails may miss elements, so its check is read at once unless it is needless.
        if split.is_in_range(work, compiled.aliases):
            save = partial(run, deferred=DeferredChecks())
        overwrite = partial(run, compiled=compiled, deferred=deferred)
        with Pins() as pins:
            outputs = Launcher(run, pins).update(
                work, held, split, compiled.aliases, save, overwrite
            )
        return compiled, outputs

    def _load(self, work: Frozen) -> tuple[Compiled, list[Any]]:
        """The compiled graph, and what holds each of its inputs here."""
        if self.closed:
            self.check_open()
        if Placeholder in map(type, work.scalars):
            raise InvalidArgument(ESCAPED)
        compiled = self._runner.prepare(work)
        if compiled.trusts_inputs:
            settle_run()
        held = [
            self._allocation(x) if isinstance(x, Source) else self._send(x) for x in work.inputs
        ]
        if prepacking := compiled.prepacking:
            buffers = packed_inputs(prepacking.inputs, held, self.memory, self._pack)
            compiled = compiled._replace(executable=prepacking.given(buffers))
        return compiled, held

    def _pack(self, wanted: PackedInput, buffer: Any) -> Any:
        return guarded_once(KernelFailed, f"packing on {self.name}", wanted.pack, buffer)

    def _split(self, work: Frozen) -> Split | None:
        """How `work` would update tensors that are resident here in place, if it updates any."""
        known = self._runner.updates
        if known is None or not (updates := known.updates(work.graph)):
            return None
        sources = ((x, work.inputs[x.input]) for x in updates)
        own = tuple(
            x for x, source in sources if isinstance(source, Resident) and source.home is self
        )
        if isinstance(work.graph, BuiltGraph) and len(own) < len(updates):
            return None  # A bundle has code for all of its updates together, and for none.
        return known.split(work.graph, own) if own else None


def plan_of(work: Frozen, interpreter: Interpreter, arch: str | None) -> Plan:
    """How `interpreter` would run a graph, with the user's lines for each kernel."""
    work, _ = adapted(work, interpreter._views_within_limit())
    homes = (x.home for x in work.inputs if isinstance(x, Resident))
    home = next((x for x in homes if x.name == interpreter.name), None)
    if isinstance(home, Connection) and (split := home._split(work)):
        plan = split.explain(work, lambda part: _plan_of(part, interpreter, arch))
    else:
        plan = _plan_of(work, interpreter, arch)
    return replace(plan, widenings=widenings_in(work.graph, work.lines))


def _plan_of(work: Frozen, interpreter: Interpreter, arch: str | None) -> Plan:
    def explain(graph: Graph) -> Plan:
        graph, what = interpreter._graph_adapter()(graph), f"planning for {interpreter.name}"
        return guarded(KernelFailed, what, interpreter.explain, graph, arch)

    with Blame(work, or_output=False):
        legal = legal_graph(work.graph, Lacks.of(interpreter))
        plan = legal.plan(legal.blaming(explain, legal.graph)) if legal else explain(work.graph)
    return plan._with_lines(work.graph, work.lines)


def open_connection(interpreter: object) -> Connection | None:
    """What `shared_connection` has already given for the default device, if it has."""
    opened = getattr(interpreter, "__dict__", {}).get(CONNECTIONS)
    return opened.get(None) if opened else None


def shared_connection(
    interpreter: Interpreter, device: int | None = None, *, retry: bool = True
) -> Connection:
    """The interpreter's connection to a device, which is used when no session is named.

    Looking for a missing library or driver takes longer than a small call does. So without
    `retry`, a device that was unavailable once is not tried again.
    """
    opened = vars(interpreter).setdefault(CONNECTIONS, {})
    found: Connection | None = opened.get(device)
    if found is None:
        if not retry and (device, "unavailable") in opened:
            raise DeviceUnavailable(opened[device, "unavailable"])
        try:
            with single_flight((id(interpreter), device)):
                found = opened.get(device) or Connection(interpreter, device)
                found = opened.setdefault(device, found)
        except DeviceUnavailable as error:
            opened[device, "unavailable"] = error.message
            raise
    return found
