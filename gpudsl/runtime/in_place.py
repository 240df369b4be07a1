"""Runs graphs on versions of resident tensors, and makes their updates in place.

An update takes two runs. The first saves an undo record, and the old version then becomes a patch
of the buffer. The second overwrites only what was saved, so it may fail or be cancelled anywhere.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeAlias, TypeVar

from gpudsl.base.cache import Cache, compiled_graphs
from gpudsl.base.cancellation import Cancelled
from gpudsl.base.errors import GPUError, OutOfMemory
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Aliases, Graph, Path
from gpudsl.graph.primitives import Assemble, Scatter
from gpudsl.passes import undo
from gpudsl.passes.undo import Layout, Save, Update
from gpudsl.reports.plan import Plan
from gpudsl.runtime.memory import Allocation
from gpudsl.runtime.versions import Backing, Held, Patch, Pins, Version

A = TypeVar("A")

Run: TypeAlias = Callable[[Frozen, Sequence[Allocation]], list[Allocation]]

# A version further from the buffer gets a copy, or reads of two could trade it at a high cost.
_MOST_HOPS = 16


class Split:
    """A graph as the two that make `updates` in place."""

    def __init__(self, graph: Graph, updates: Sequence[Update]) -> None:
        self.graph, self.updates = graph, updates
        self._overwriting = undo.overwriting(graph, updates)
        self._saves: dict[Aliases, Save] = {}

    def overwriting(self, work: Frozen) -> Frozen:
        """The second run of a call."""
        return work._replace(graph=self._overwriting)

    def saving(self, work: Frozen, aliases: Aliases) -> Frozen:
        """The first run of a call, if the plan of the second has these `aliases`."""
        graph, origins, *_ = self._save(aliases)
        lines = [work.lines[k] if k < len(work.lines) else None for k in origins]
        return Frozen(graph, self.saved_from(work.inputs, aliases), work.scalars, lines)

    def saved_from(self, inputs: Sequence[A], aliases: Aliases) -> list[A]:
        """Those of a call's inputs that `saving` takes."""
        return [inputs[number] for number in self._save(aliases).inputs]

    def arrays(self, saved: Sequence[Allocation], aliases: Aliases) -> list[Allocation]:
        """From the outputs of `saving`: the extra inputs of `overwriting`, and then the records."""
        return [saved[number] for number in self._save(aliases).arrays]

    def is_in_range(self, work: Frozen, aliases: Aliases) -> bool:
        """Whether the host can tell, from the scalars of `work`, that `saving` will not fail."""
        checks = self._save(aliases).scalar_checks
        return checks is not None and all(
            check.least <= int(work.scalars[number]) < check.length for number, check in checks
        )

    def _save(self, aliases: Aliases) -> Save:
        if aliases not in self._saves:
            self._saves[aliases] = undo.saving(self.graph, self.updates, dict(aliases))
        return self._saves[aliases]

    def explain(self, work: Frozen, plan_of: Callable[[Frozen], Plan]) -> Plan:
        """Both runs as one plan."""
        second = plan_of(self.overwriting(work))
        graph, origins, *_ = self._save(second._aliases)
        if not graph.outputs:
            return second
        first = plan_of(self.saving(work, second._aliases))

        def blamed(path: Path) -> Path:
            step, *rest = path  # A loop that gives only positions has another body than the user's.
            is_same = graph.steps[step].op == self.graph.steps[origins[step]].op
            return (origins[step], *rest) if is_same else (origins[step],)

        saves = [replace(x, steps=tuple(map(blamed, x.steps))) for x in first.kernels]
        records = sum(x.layout.nbytes for x in self.updates if x[:2] in second._aliases)
        return replace(
            second,
            kernels=(*saves, *second.kernels),
            peak_bytes=max(first.peak_bytes, second.peak_bytes + records),
            nbytes=second.nbytes and second.nbytes + (first.nbytes or 0),
            _graph=self.graph,
        )


class UpdateCache:
    """What has been found out about the updates in graphs."""

    def __init__(self) -> None:
        self._updates: Cache[tuple[int, list[Update]]] = compiled_graphs(lambda found: found[0])
        self._splits: Cache[Split] = compiled_graphs(lambda split: len(split.graph.steps))

    def updates(self, graph: Graph) -> list[Update]:
        """Those that would pay to make in place."""
        if graph.op_types.isdisjoint((Scatter, Assemble)):
            return []
        return self._updates.get(graph, lambda: (len(graph.steps), undo.find_updates(graph)))[1]

    def split(self, graph: Graph, updates: tuple[Update, ...]) -> Split:
        """`graph` split for some of its updates."""
        key = graph, *(update.input for update in updates)
        return self._splits.get(key, lambda: Split(graph, updates))


class Launcher:
    """One call's use of versions. `run` compiles and runs a graph on buffers."""

    def __init__(self, run: Run, pins: Pins) -> None:
        self._run, self._pins = run, pins

    def allocations(self, held: Sequence[Held]) -> list[Allocation]:
        """A buffer with the elements of each, which stay there until the call ends."""
        return [self.current(x).allocation if isinstance(x, Version) else x for x in held]

    def current(self, version: Version) -> Backing:
        """A pinned buffer that holds `version`: the shared one, rolled back, or else a copy."""
        if (ready := self._pins.add_current(version)) is not None:
            return ready
        backing, root, path = self._pins.add(version)
        while path and len(path) <= _MOST_HOPS and backing.is_free:
            earlier, patch = path[0]
            if (restored := self._roll_back(backing, root, earlier, patch)) is None:
                break
            backing, root, path = restored, earlier, path[1:]
        if path:
            allocation = self._copy(backing.allocation, path[0][1].layout)
            for _, patch in path:
                allocation = self._apply(allocation, patch)
            version.content = backing = self._pins.adopt(allocation)
        return backing

    def _roll_back(
        self, backing: Backing, root: Version, earlier: Version, patch: Patch
    ) -> Backing | None:
        """Puts `earlier` in the buffer in place of `root`. None if another call is using it."""
        _, reading = undo.restoring(patch.layout)
        elements = iter(self._plain(reading, backing.allocation, *patch.arrays))
        arrays, redo = iter(patch.arrays), []
        for region in patch.layout.regions:
            *positions, _ = islice(arrays, 1 if region.place else 2)
            redo += [*positions, next(elements)]
        if not backing.claim(root, inverse := Patch(patch.layout, redo)):
            return None
        try:
            allocation = self._apply(backing.allocation, patch)
        except (GPUError, Cancelled):
            backing.is_written = False
            raise
        restored = backing if allocation is backing.allocation else self._pins.adopt(allocation)
        earlier.take_over(restored, root, inverse)
        backing.is_written = False
        return restored

    def _plain(self, graph: Graph, *inputs: Allocation) -> list[Allocation]:
        return self._run(Frozen(graph, [], [], [None] * len(graph.steps)), inputs)

    def _copy(self, allocation: Allocation, layout: Layout) -> Allocation:
        return self._plain(undo.copying(layout), allocation)[0]

    def _apply(self, allocation: Allocation, patch: Patch) -> Allocation:
        return self._plain(undo.restoring(patch.layout)[0], allocation, *patch.arrays)[0]

    def update(
        self,
        work: Frozen,
        held: Sequence[Held],
        split: Split,
        aliases: Aliases,
        save: Run,
        overwrite: Run,
    ) -> list[Held]:
        """The outputs of `work`. `save` and `overwrite` run the plans for `split` and `aliases`."""
        backings = {k: self.current(x) for k, x in enumerate(held) if isinstance(x, Version)}
        inputs = [
            backings[k].allocation if isinstance(x, Version) else x for k, x in enumerate(held)
        ]
        saving = split.saving(work, aliases)
        try:
            saved = save(saving, split.saved_from(inputs, aliases)) if saving.graph.outputs else []
        except GPUError as error:
            if not error._path:
                raise
            try:  # The graph fails, but perhaps at an earlier step than this.
                return [*self._run(work, inputs)]
            except OutOfMemory:
                raise error from None
        saved, taken = split.arrays(saved, aliases), set(aliases)
        updates = [update for update in split.updates if update[:2] in taken]
        counts = [len(update.layout.types) for update in updates]
        arrays = iter(saved)
        inputs += islice(arrays, len(saved) - sum(counts))
        results: dict[int, Version] = {}
        claimed: list[Backing] = []
        try:
            for (number, output, layout, *_), count in zip(updates, counts, strict=True):
                old, patch = held[number], Patch(layout, list(islice(arrays, count)))
                assert isinstance(old, Version)
                backing, results[output] = self._writable(old, backings.pop(number), patch)
                claimed.append(backing)
                inputs[number] = backing.allocation
            outputs = overwrite(split.overwriting(work), inputs)
        except (GPUError, Cancelled):
            _release(claimed)
            raise
        _release(claimed)
        return [results.get(number, output) for number, output in enumerate(outputs)]

    def _writable(self, old: Version, backing: Backing, patch: Patch) -> tuple[Backing, Version]:
        """A buffer with the elements of `old` that may be overwritten, and the version to be."""
        has_room = backing.has_room(patch.layout.tensor_bytes)
        if has_room and (new := backing.claim(old, patch)):
            return backing, new
        copy = self._pins.adopt(self._copy(backing.allocation, patch.layout))
        # If there is room `old` follows the copy, so that its next update need not make another.
        return copy, (has_room and copy.claim(old, patch)) or Version(copy)


def _release(claimed: Sequence[Backing]) -> None:
    for backing in claimed:
        backing.is_written = False
