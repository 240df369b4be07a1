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
    """

    summary: str
    emitter: str
    source: str = field(repr=False)
    loops: str = field(default="", repr=False)
    steps: tuple[Path, ...] = field(default=(), repr=False)
    where: tuple[str, ...] = ()
    within: tuple[tuple[int, str], ...] = ()
    copy: PlannedCopy | None = None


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
    """

    backend: str
    kernels: tuple[PlannedKernel, ...]
    peak_bytes: int
    flops: int
    _graph: Graph | None = field(default=None, repr=False, compare=False)
    _lines: Sequence[Line] = field(default=(), repr=False, compare=False)
    _aliases: Aliases = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        count = f"{len(self.kernels)} kernel{'' if len(self.kernels) == 1 else 's'}"
        head = f"{self.backend}: {count}, {self.peak_bytes:,} bytes at peak, {self.flops:,} flops"
        rows, headed = [], set[tuple[int, str]]()
        for k, x in enumerate(self.kernels):
            new = [(depth, block) for depth, block in enumerate(x.within) if block not in headed]
            rows += [["", "", "", f"{'  ' * depth}{heading}:"] for depth, (_, heading) in new]
            headed.update(x.within)
            work = "  " * len(x.within) + x.summary + (f" {x.copy}" if x.copy else "")
            rows.append([str(k), x.emitter, format_lines(x.where), work])
        return printable(head) + "\n" + table(["#", "emitter", "lines", "work"], rows, [0])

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


def lines_of(steps: Sequence[Path], graph: Graph, lines: Sequence[Line]) -> tuple[str, ...]:
    """The user's lines that built `steps`. Views and leaves count only if there is nothing else."""
    work = [x for x in steps if not isinstance(graph.step_at(x).op, View | Input | Constant)]
    return tuple(filter(None, dict.fromkeys(line_at(lines, path) for path in work or steps)))
