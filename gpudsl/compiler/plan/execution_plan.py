"""The execution plan: a compiled graph as plain data, which is all that a runtime reads.

A plan holds the text of its kernels, their launches and arguments, the control flow among the
launches, and the layout of the temporaries. The disk cache and bundles store it as JSON.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from gpudsl.compiler.fusion.launches import Copy, Slot
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower.ops import ScalarArgument
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.graph import Aliases, Path, TensorType
from gpudsl.passes.bounds_checks import FaultSite

# A bundle whose plan has another version is compiled again from its graph. Raise this when a
# record in a plan changes, or the calling convention of kernels or of the native runtime, or the
# numbering of the scalars that float64 legalisation adds.
VERSION = 7


class KernelSource(NamedTuple):
    """A kernel's text. It holds no sizes, so it serves many shapes.

    Attributes:
        name: Derived from a hash of the text.
        buffers: On a GPU, the index in `PlannedLaunch.arguments` of each buffer parameter.
        fields: On a GPU, that index and the size in bytes of each field of the constants struct.
        definitions: On a GPU, the text of the user's foreign functions that it calls.
        private_bytes: On a GPU, the size of each thread's own arrays.
    """

    name: str
    text: str
    buffers: tuple[int, ...] = ()
    fields: tuple[tuple[int, int], ...] = ()
    definitions: tuple[str, ...] = ()
    private_bytes: int = 0


class PlannedLaunch(NamedTuple):
    """One launch of a generated kernel, or of a vendor's library.

    Attributes:
        kernel: The name of a `KernelSource`, or the library's calls.
        steps: The steps of the user's graph that it computes, in whole or in part.
        nbytes: An estimate of what it moves through the device's memory, as it is scheduled.
        loops: Its loop nest as text. Only a plan that is made for `explain` has it.
        copy: Given if all that it does is to copy a buffer.
        arguments: The kernel's parameters, which index `buffers` and `scalars`.
        least_bytes: What it would move if it read and wrote each distinct element once.
    """

    kernel: str | LibraryRoutine
    buffers: tuple[Slot, ...]
    scalars: tuple[ScalarArgument, ...]
    summary: str
    emitter: str
    steps: tuple[Path, ...]
    nbytes: int
    loops: str
    copy: Copy | None
    arguments: tuple[ir.Argument, ...] = ()
    tasks: int = 1
    threads: int = 1
    least_bytes: int = 0


class Wavefront(NamedTuple):
    """Says that the launches of a loop may overlap, block by block. skewing.py has the rule.

    Attributes:
        stages: How many launches to overlap, so that their blocks fit the cache.
        blocks: How many there are. Each task of a launch is one.
        firsts: For each launch of the body, the block that is its first task.
    """

    stages: int
    blocks: int
    firsts: tuple[int, ...]


class Repeat(NamedTuple):
    """A loop: runs `body` while `flag` is true, and at most `trips` times. It has one or both.

    A launch within it may take the number of the pass, as a `Counter`. If it `is_slow`, a pass
    takes so long that a host should not queue the next one behind it. The swaps `after_first`
    follow the first pass only.
    """

    flag: Slot | None
    trips: int | None
    body: Order
    is_slow: bool = False
    wavefront: Wavefront | None = None
    after_first: tuple[Swap, ...] = ()


class Swap(NamedTuple):
    """The two temporaries with these numbers exchange their memory."""

    one: int
    other: int


class Choose(NamedTuple):
    """A branch: runs the first of `sides` if `flag` is true, and else the second."""

    flag: Slot
    sides: tuple[Order, ...]


Item: TypeAlias = int | Repeat | Choose | Swap  # An int indexes `ExecutionPlan.launches`.
Order: TypeAlias = tuple[Item, ...]


def walk(order: Order) -> Iterator[Item]:
    """Each item, followed by those within it."""
    pending = list(reversed(order))
    while pending:
        yield (item := pending.pop())
        for body in reversed(bodies_of(item)):
            pending += reversed(body)


def with_launches(order: Order, replacement: Callable[[int], int]) -> Order:
    """`order` with another number for each of its launches, at any depth."""
    items: list[Item] = []
    for item in order:
        match item:
            case Repeat():
                items.append(item._replace(body=with_launches(item.body, replacement)))
            case Choose():
                sides = tuple([with_launches(x, replacement) for x in item.sides])
                items.append(item._replace(sides=sides))
            case _:
                items.append(item if isinstance(item, Swap) else replacement(item))
    return tuple(items)


def nesting(order: Order) -> Iterator[tuple[tuple[int, str], ...]]:
    """For each launch, the loops and branches around it: a number for each, and its heading."""
    numbers = itertools.count()

    def visit(order: Order, within: tuple[tuple[int, str], ...]) -> Iterator[Any]:
        for item in order:
            if isinstance(item, int):
                yield within
            elif not isinstance(item, Swap):
                number, headings = next(numbers), ["if", "else"]
                if isinstance(item, Repeat):
                    how = f", {item.wavefront.stages} launches at a time" if item.wavefront else ""
                    headings = ["while" if item.trips is None else f"for {item.trips}{how}"]
                for heading, body in zip(headings, bodies_of(item), strict=True):
                    yield from visit(body, (*within, (number, heading)))

    return visit(order, ())


def flag_of(item: Item) -> list[Slot]:
    """The buffer that a loop or a branch tests, if the item has one."""
    return [item.flag] if isinstance(item, Repeat | Choose) and item.flag else []


def bodies_of(item: Item) -> tuple[Order, ...]:
    """The body of a loop, or the sides of a branch."""
    return (
        (item.body,) if isinstance(item, Repeat) else item.sides if isinstance(item, Choose) else ()
    )


class Workspace(NamedTuple):
    """The offset and the size of each temporary, and the total size, all in bytes."""

    starts: dict[int, int]
    sizes: list[int]
    size: int


class ExecutionPlan(NamedTuple):
    """A graph as kernels and launches.

    Attributes:
        kernels: Each distinct kernel, once.
        order: When each launch runs.
        swapped: The temporaries that exchange their memory with others.
        flags: The temporaries that may hold the condition of a loop or a branch.
        outputs: Those of the graph. If the graph can fail, one more follows: the fault.
        fault_sites: What each number of a fault means.
        aliases: Each input that it overwrites, with the output that must be that very buffer.
        companions: In a bundle, the plans that update resident tensors in place, each after a
            hash of its graph. Their kernels are among this plan's.
        borrowed: Each swapped temporary that starts and ends as an input, with the number of that.
        returned: Each swapped temporary that starts as an output, with the number of that. The
            memory that it ends with is returned in its place.
        spares: The others that it is swapped with. Each has an allocation of its own.
    """

    kernels: tuple[KernelSource, ...]
    launches: tuple[PlannedLaunch, ...]
    order: Order
    workspace: Workspace
    swapped: tuple[int, ...]
    flags: tuple[int, ...]
    outputs: tuple[TensorType, ...]
    fault_sites: tuple[FaultSite, ...] = ()
    aliases: Aliases = ()
    companions: tuple[tuple[str, ExecutionPlan], ...] = ()
    borrowed: tuple[tuple[int, int], ...] = ()
    returned: tuple[tuple[int, int], ...] = ()
    spares: tuple[int, ...] = ()

    @property
    def scratch_bytes(self) -> int:
        """What a run allocates besides its outputs."""
        return self.workspace.size + sum(self.workspace.sizes[x] for x in self.spares)

    @property
    def nbytes(self) -> int:
        """What a run moves, given the costlier side of a branch and one pass of an open loop."""

        def moved(item: Item) -> int:
            if isinstance(item, int):
                return self.launches[item].nbytes
            most = max((sum(map(moved, body)) for body in bodies_of(item)), default=0)
            return (
                most * item.trips if isinstance(item, Repeat) and item.trips is not None else most
            )

        return sum(map(moved, self.order))

    def without_text(self) -> ExecutionPlan:
        """The plan without its kernels' text, which is most of its size."""
        return self._replace(kernels=tuple(kernel._replace(text="") for kernel in self.kernels))
