"""How an interpreter would run a graph: what `explain` gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from gpudsl.base.text import format_bytes, format_lines, printable, table
from gpudsl.graph.graph import Aliases, Graph, Path
from gpudsl.graph.node import Line, line_at
from gpudsl.graph.primitives import Constant, Input, View
from gpudsl.reports.drawing import draw


@dataclass(frozen=True)
class PlannedCopy:
    """A copy that a plan could not avoid.

    Attributes:
        nbytes: Its size.
        reason: What the original is: `an argument`, `a result`, `read later`, `used outside` the
            body that changes it, small and `double-buffered` by a loop, or
            `part of a larger tensor` that is stored, as by `pad`.
        steps: Where the operations that read the original later are in the graph.
        where: The user's lines that built them.
    """

    nbytes: int
    reason: str
    steps: tuple[Path, ...] = field(default=(), repr=False)
    where: tuple[str, ...] = ()

    def __str__(self) -> str:
        at = f", at {format_lines(self.where)}" if self.where else ""
        return f"of {format_bytes(self.nbytes)}: the original is {self.reason}{at}"


@dataclass(frozen=True)
class PlannedKernel:
    """One launch.

    Attributes:
        summary: Its loop extents and operations, on one line.
        emitter: What generated it: `general`, or the name of a specialised emitter.
        source: The text that the interpreter compiles.
        loops: The fused loop nest, the same for every target.
        steps: Where the operations that it computes are in the graph.
        where: The user's lines that built them, each as `file:line`.
        within: The loops and branches around it, from the outside in, such as `for 100`, `while`,
            `if` or `else`. Each has its number among those of the plan.
        copy: Given if it only copies a whole tensor.
        nbytes: About what one launch moves through the device's memory, as it is scheduled: a row
            that is read three times and cannot stay on chip counts three times. None if the
            interpreter does not say.
        least_bytes: What it would move if it read and wrote each distinct element once.
    """

    summary: str
    emitter: str
    source: str = field(repr=False)
    loops: str = field(default="", repr=False)
    steps: tuple[Path, ...] = field(default=(), repr=False)
    where: tuple[str, ...] = ()
    within: tuple[tuple[int, str], ...] = ()
    copy: PlannedCopy | None = None
    nbytes: int | None = field(default=None, kw_only=True)
    least_bytes: int | None = field(default=None, kw_only=True)


Located = TypeVar("Located", PlannedKernel, PlannedCopy)


@dataclass(frozen=True)
class Plan:
    """The launches that compute a graph.

    Attributes:
        backend: The interpreter's name.
        kernels: In launch order.
        peak_bytes: Inputs, outputs and temporaries together: the `memory_limit` it needs.
        flops: Scalar operations in the graph as written. A multiply-add counts as two, a
            branch as its longer side, and a loop of unknown length as one pass.
        nbytes: What all the launches move through the device's memory, with loops and branches
            counted as for `flops`. None if the interpreter does not say.
        least_bytes: The inputs and the outputs, once each; or `nbytes` if that is less, as it is
            when only part of an input is read.
    """

    backend: str
    kernels: tuple[PlannedKernel, ...]
    peak_bytes: int
    flops: int
    _graph: Graph | None = field(default=None, repr=False, compare=False)
    _lines: Sequence[Line] = field(default=(), repr=False, compare=False)
    _aliases: Aliases = field(default=(), repr=False, compare=False)
    nbytes: int | None = field(default=None, kw_only=True)
    least_bytes: int | None = field(default=None, kw_only=True)

    def __str__(self) -> str:
        count = f"{len(self.kernels)} kernel{'' if len(self.kernels) == 1 else 's'}"
        head = f"{self.backend}: {count}, {self.peak_bytes:,} bytes at peak, {self.flops:,} flops"
        rows, headed = [], set[tuple[int, str]]()
        for k, x in enumerate(self.kernels):
            new = [(depth, block) for depth, block in enumerate(x.within) if block not in headed]
            rows += [[*[""] * 5, f"{'  ' * depth}{heading}:"] for depth, (_, heading) in new]
            headed.update(x.within)
            work = "  " * len(x.within) + x.summary + (f" {x.copy}" if x.copy else "")
            rows.append([str(k), x.emitter, *_traffic(x), format_lines(x.where), work])
        headings = ["#", "emitter", "bytes", "least", "lines", "work"]
        if self.nbytes is None:
            headings, *rows = ([*row[:2], *row[4:]] for row in (headings, *rows))
            return printable(head) + "\n" + table(headings, rows, [0])
        rows.append(["", "total", *_traffic(self), "", ""])
        return printable(head) + "\n" + table(headings, rows, [0, 2, 3])

    def svg(self) -> str:
        """The graph with its fused kernels, as a picture. A notebook shows it by itself."""
        kernels = [(f"kernel {k}: {x.emitter}", x.steps) for k, x in enumerate(self.kernels)]
        return draw(self._graph or Graph((), ()), self._lines, kernels if self._graph else [])

    _repr_svg_ = svg

    def _with_lines(self, graph: Graph, lines: Sequence[Line]) -> "Plan":
        def located(x: Located) -> Located:
            return replace(x, where=lines_of(x.steps, graph, lines))

        kernels = tuple(replace(located(x), copy=x.copy and located(x.copy)) for x in self.kernels)
        return replace(self, kernels=kernels, _graph=graph, _lines=lines)


def _traffic(x: Plan | PlannedKernel) -> list[str]:
    return ["" if size is None else format_bytes(size) for size in (x.nbytes, x.least_bytes)]


def lines_of(steps: Sequence[Path], graph: Graph, lines: Sequence[Line]) -> tuple[str, ...]:
    """The user's lines that built `steps`. Views and leaves count only if there is nothing else."""
    work = [x for x in steps if not isinstance(graph.step_at(x).op, View | Input | Constant)]
    return tuple(filter(None, dict.fromkeys(line_at(lines, path) for path in work or steps)))
