"""Binds the buffers of a graph, and of the bodies in it, to memory that they share where they can.

Each body is fused alone, and numbers its own inputs, outputs and temporaries. Here those names are
bound to the temporaries of the whole plan. A graph *owns* its own temporaries, a loop's body owns
the carry, and a branch or a repeated block owns the operands that are dead after it. Whatever is
owned can be taken over at its last use, by an update or by a nested loop, and so on inwards.

A body leaves each result in some temporary. Where that is not the one that the loop or the branch
wants, the two are swapped: they exchange addresses, and no data moves.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from typing import TypeAlias

from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.fusion.launches import Copy, Fused, Launch, Nested, Slot, Storage
from gpudsl.compiler.lower.ops import BlockCall
from gpudsl.compiler.plan.execution_plan import (
    Choose,
    Item,
    Order,
    Repeat,
    Swap,
    flag_of,
    walk,
    with_launches,
)
from gpudsl.compiler.plan.ownership import Liveness, copied, embedded
from gpudsl.graph.graph import Graph
from gpudsl.graph.primitives import Loop

Fuse: TypeAlias = Callable[[Graph, Set[int]], Fused]
# Merges some launches of an order, given how often the whole plan uses each buffer.
Merge: TypeAlias = Callable[[Order, "Buffers", Counter[Slot]], Sequence[Item]]


class Buffers:
    """The launches and the temporaries of a whole plan.

    Attributes:
        expanded: The launches that are copies of a block's, on which `merge` has done its work.
    """

    def __init__(self, fuse: Fuse, merge: Merge, inputs: Mapping[int, Storage]) -> None:
        self.fuse, self._merge, self._inputs = fuse, merge, inputs
        self.expanded: set[int] = set()
        self.launches: list[Launch] = []
        self.temporaries: list[Storage] = []
        self.resident: set[Slot] = set()  # The caller's memory, which only an update may write.
        self._blocks: dict[Hashable, tuple[list[Slot], Order, list[Slot]]] = {}

    def storage(self, slot: Slot) -> Storage:
        """The size and the dtype of an input or a temporary."""
        return (self._inputs if slot.kind == "input" else self.temporaries)[slot.number]

    def allocate(self, storage: Storage) -> Slot:
        """A new temporary."""
        self.temporaries.append(storage)
        return Slot("temporary", len(self.temporaries) - 1)

    def add(self, launch: Launch) -> int:
        """The number of a new launch."""
        self.launches.append(launch)
        return len(self.launches) - 1

    def expand(
        self, call: BlockCall, inputs: Mapping[int, Slot], owned: Set[int]
    ) -> tuple[Order, list[Slot]]:
        """The launches of one call of a block, and where they leave its outputs.

        The body is bound once for all the calls whose buffers are alike, and then copied.
        """
        memories = list(inputs.values())
        key = id(call.body), frozenset(owned), *[(memories.index(x), x.kind) for x in memories]
        if key not in self._blocks:
            body = Binder(self, call.body, inputs, owned, in_loop=False)
            uses = Counter([*self.used_by(body.order), *memories, *body.outputs])
            self._blocks[key] = memories, tuple(self._merge(body.order, self, uses)), body.outputs
        bound, order, outputs = self._blocks[key]
        names = dict(zip(bound, memories, strict=True))
        for slot in (*self.used_by(order), *outputs):
            if slot not in names:
                names[slot] = self.allocate(self.storage(slot))

        def copied_launch(number: int) -> int:
            kernel, buffers, scalars, steps, copy = self.launches[number]
            copy = copy and copy._replace(readers=call.user_steps(copy.readers))
            self.expanded.add(len(self.launches))
            return self.add(Launch(kernel, buffers, scalars, call.user_steps(steps), copy))

        return self.rename(with_launches(order, copied_launch), names), [names[x] for x in outputs]

    def used_by(self, order: Order) -> Iterator[Slot]:
        """The buffer of each use in `order`."""
        for item in walk(order):
            match item:
                case Repeat() | Choose():
                    yield from flag_of(item)
                case Swap(one, other):
                    yield from (Slot("temporary", one), Slot("temporary", other))
                case number:
                    yield from self.launches[number].buffers

    def rename(self, order: Order, names: Mapping[Slot, Slot]) -> Order:
        """`order` with other buffers. Those that it swaps must stay temporaries."""
        items: list[Item] = []
        for item in order:
            match item:
                case Repeat(flag, _, body):
                    item = item._replace(
                        flag=flag and names.get(flag, flag), body=self.rename(body, names)
                    )
                case Choose(flag, sides):
                    item = Choose(
                        names.get(flag, flag), tuple([self.rename(x, names) for x in sides])
                    )
                case Swap():
                    slots = (Slot("temporary", number) for number in item)
                    item = Swap(*(names.get(slot, slot).number for slot in slots))
                case number:
                    buffers = tuple([names.get(x, x) for x in self.launches[number].buffers])
                    self.launches[number] = self.launches[number]._replace(buffers=buffers)
            items.append(item)
        return tuple(items)


class Binder:
    """Binds one graph or body, whose inputs are in `inputs`, and which owns those in `owned`.

    Attributes:
        order: Its launches and control flow.
        outputs: The temporary that holds each of its outputs.
    """

    def __init__(
        self,
        buffers: Buffers,
        graph: Graph,
        inputs: Mapping[int, Slot],
        owned: Set[int],
        *,
        in_loop: bool,
    ) -> None:
        self._buffers, self._in_loop = buffers, in_loop
        self._fused = fused = buffers.fuse(graph, owned)
        self._liveness = Liveness(fused.launches)
        self._outputs = [
            Storage(graph.steps[x].nbytes, graph.steps[x].dtype) for x in graph.outputs
        ]
        self._bound = {Slot("input", number): slot for number, slot in inputs.items()}
        # For each temporary that it owns, the names that have been bound to it.
        self._names = {inputs[number]: [Slot("input", number)] for number in owned}
        order: list[Item] = []
        self._position = 0  # Of the launch that is being bound.
        for self._position, item in enumerate(fused.launches):
            order += self._control(item) if isinstance(item, Nested) else self._launch(item)
        self.order = tuple(order)
        self.outputs = [
            self._memory(Slot("output", number)) for number in range(len(graph.outputs))
        ]

    def _storage(self, name: Slot) -> Storage:
        if name.kind == "input":
            return self._buffers.storage(self._bound[name])
        return (self._outputs if name.kind == "output" else self._fused.temporaries)[name.number]

    def _memory(self, name: Slot) -> Slot:
        if name not in self._bound:
            self._bind(name, self._buffers.allocate(self._storage(name)))
        return self._bound[name]

    def _bind(self, name: Slot, memory: Slot) -> None:
        self._bound[name] = memory
        live = (
            x for x in self._names.get(memory, ()) if self._liveness.last_read(x) >= self._position
        )
        self._names[memory] = [*live, name]

    def _obstacle(self, memory: Slot, name: Slot, start: int) -> int | None:
        """The launch that keeps `name` from taking over a temporary, which this graph owns."""
        hazards = (self._liveness.hazard(old, name, start) for old in self._names[memory])
        return next((position for position in hazards if position is not None), None)

    def _launch(self, launch: Launch) -> list[int]:
        position = self._position
        sizes = [self._storage(name).nbytes for name in launch.buffers]
        if (names := copied(launch, sizes)) and names[1] not in self._bound:
            if (copy := self._move(*names, position)) is None:
                return []
            launch = launch._replace(copy=copy)
        elif self._in_loop:
            for name in self._liveness.written_by(position):
                if name not in self._bound:
                    self._reuse(name, position)
        if nbytes := embedded(launch, sizes):
            launch = launch._replace(copy=Copy(nbytes, "part of a larger tensor", ()))
        memories = list(map(self._memory, launch.buffers))
        distinct = list(dict.fromkeys(memories))
        if isinstance(launch.kernel, Kernel) and len(distinct) < len(memories):
            kernel = launch.kernel.with_buffers(list(map(distinct.index, memories)))
            launch, memories = launch._replace(kernel=kernel), distinct
        return [self._buffers.add(launch._replace(buffers=tuple(memories)))]

    def _move(self, source: Slot, target: Slot, position: int) -> Copy | None:
        """Gives `target` the memory of `source`, or else says why that must be copied."""
        memory, nbytes = self._memory(source), self._storage(source).nbytes
        if memory not in self._names:
            return Copy(nbytes, "an argument" if memory.kind == "input" else "used outside", ())
        obstacle = self._obstacle(memory, target, position + 1)
        if obstacle is None:
            self._bind(target, memory)
            return None
        if obstacle == len(self._fused.launches):
            return Copy(nbytes, "a result", ())
        return Copy(nbytes, "read later", self._fused.launches[obstacle].steps)

    def _reuse(self, name: Slot, position: int) -> None:
        """Has a launch write over a dead buffer: the carry it replaces, or one it reads."""
        carry = [Slot("input", name.number)] if name.kind == "output" else []
        for other in (*carry, *self._liveness.read_by(position)):
            if (memory := self._bound.get(other)) in self._buffers.resident:
                continue
            if memory not in self._names or self._storage(other) != self._storage(name):
                continue
            if self._obstacle(memory, name, position) is None:
                self._bind(name, memory)
                return

    def _control(self, nested: Nested) -> list[Item]:
        op, names, results, has_flag, _ = nested
        inputs = {number: self._memory(name) for number, name in names.items()}
        if isinstance(op, Loop):
            carry = range(len(results))
            body = Binder(self._buffers, op.body, inputs, set(carry), in_loop=True)
            swaps = self._swaps(body.outputs, [inputs[number] for number in carry])
            return [Repeat(inputs[0] if has_flag else None, op.trips, (*body.order, *swaps))]
        memories = list(inputs.values())
        owned = {
            number
            for number, memory in inputs.items()
            if memory in self._names and memories.count(memory) == 1
            if all(self._liveness.last_read(x) <= self._position for x in self._names[memory])
        }
        if isinstance(op, BlockCall):
            # Only a later result can be an update. To own no more keeps the calls alike.
            updated = set(map(self._storage, results[1:]))
            bases = {number for number in owned if self._storage(names[number]) in updated}
            order, outputs = self._buffers.expand(op, inputs, bases)
            for name, memory in zip(results, outputs, strict=True):
                self._bind(name, memory)
            return list(order)
        sides = [Binder(self._buffers, x, inputs, owned, in_loop=self._in_loop) for x in op.bodies]
        targets: list[Slot] = []
        for name, *found in zip(results, *(side.outputs for side in sides), strict=True):
            taken = (memory for memory in found if memory in memories and memory not in targets)
            targets.append(next(taken, None) or self._buffers.allocate(self._storage(name)))
            self._bind(name, targets[-1])
        return [
            Choose(inputs[0], tuple([self._ending_in(side, targets, memories) for side in sides]))
        ]

    def _ending_in(self, side: "Binder", targets: Sequence[Slot], inputs: Sequence[Slot]) -> Order:
        """A side of a branch, made to leave its results in `targets`."""
        used = {*self._buffers.used_by(side.order), *side.outputs}
        pairs = zip(side.outputs, targets, strict=True)
        names = {
            found: target for found, target in pairs if found not in inputs and target not in used
        }
        swaps = self._swaps([names.get(found, found) for found in side.outputs], targets)
        return (*self._buffers.rename(side.order, names), *swaps)

    def _swaps(self, found: Sequence[Slot], wanted: Sequence[Slot]) -> list[Swap]:
        """The swaps after which each of `wanted` holds what its partner in `found` does now."""
        places, swaps = list(found), []
        for number, target in enumerate(wanted):
            if (place := places[number]) != target and self._buffers.storage(target).nbytes:
                swaps.append(Swap(target.number, place.number))
                places = [place if other == target else other for other in places]
        return swaps
