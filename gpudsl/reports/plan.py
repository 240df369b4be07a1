"""How an interpreter would run a graph: what `explain` gives."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from gpudsl.base.text import format_bytes, format_lines, printable, table
from gpudsl.graph.graph import Aliases, Graph, Path
from gpudsl.graph.node import Line
from gpudsl.reports.attribution import lines_of, main_scope
from gpudsl.reports.drawing import draw, titled
from gpudsl.reports.folding import folded_scopes, likeness
from gpudsl.reports.widening import Widening, notes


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
        scope: The path of the `scope` in which most of its work was built. Empty for none.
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
    scope: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class Plan:
    """The launches that compute a graph. It prints as a table, with one row for equal kernels.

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
        widenings: Each line at which float32 or half work becomes float64.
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
    widenings: tuple[Widening, ...] = field(default=(), kw_only=True)

    def __str__(self) -> str:
        count = f"{len(self.kernels)} kernel{'' if len(self.kernels) == 1 else 's'}"
        head = f"{self.backend}: {count}, {self.peak_bytes:,} bytes at peak, {self.flops:,} flops"
        return "\n".join([printable(head), self._table(), *notes(self.widenings)])

    def _table(self) -> str:
        rows: list[dict[str, str]] = []
        headed = set[tuple[int, str]]()
        for scope, numbers in _repeats(self.kernels):
            x = self.kernels[numbers[0]]
            new = [(depth, block) for depth, block in enumerate(x.within) if block not in headed]
            rows += [{"work": f"{'  ' * depth}{heading}:"} for depth, (_, heading) in new]
            headed.update(x.within)
            row = {"#": str(numbers[0]), "count": f"{len(numbers):,}", "emitter": x.emitter}
            row |= {"scope": scope, "lines": format_lines(x.where), **_traffic(x)}
            work = "  " * len(x.within) + x.summary + (f" {x.copy}" if x.copy else "")
            rows.append(row | {"work": work})
        has_traffic = self.nbytes is not None
        rows += [{"emitter": "total", **_traffic(self)}] * has_traffic
        columns = {
            "#": True,
            "count": any(row.get("count", "1") != "1" for row in rows),
            "emitter": True,
            "bytes": has_traffic,
            "least": has_traffic,
            "scope": any(x.scope for x in self.kernels),
            "lines": True,
            "work": True,
        }
        shown = [name for name, is_shown in columns.items() if is_shown]
        numeric = [k for k, name in enumerate(shown) if name in ("#", "count", "bytes", "least")]
        return table(shown, [[row.get(name, "") for name in shown] for row in rows], numeric)

    def svg(self) -> str:
        """The graph with its fused kernels, as a picture. A notebook shows it by itself."""
        kernels = [
            (titled(f"kernel {k}: {x.emitter}", x.scope), x.steps)
            for k, x in enumerate(self.kernels)
        ]
        graph, warning = self._graph or Graph((), ()), list(notes(self.widenings))
        return draw(graph, self._lines, kernels if self._graph else [], warning)

    _repr_svg_ = svg

    def _with_lines(self, graph: Graph, lines: Sequence[Line]) -> "Plan":
        def located(x: PlannedKernel) -> PlannedKernel:
            copy = x.copy and replace(x.copy, where=lines_of(x.copy.steps, graph, lines))
            where, scope = lines_of(x.steps, graph, lines), main_scope(x.steps, graph, lines)
            return replace(x, where=where, scope=scope, copy=copy)

        return replace(self, kernels=tuple(map(located, self.kernels)), _graph=graph, _lines=lines)


def _traffic(x: Plan | PlannedKernel) -> dict[str, str]:
    sizes = {"bytes": x.nbytes, "least": x.least_bytes}
    return {name: format_bytes(size) for name, size in sizes.items() if size is not None}


def _repeats(kernels: Sequence[PlannedKernel]) -> list[tuple[str, list[int]]]:
    """The numbers of each set of kernels that share a row, after the name of their scopes.

    Kernels in different loops or branches share one only if those repeat as a whole.
    """
    likenesses = [
        (
            (likeness(x.summary, x.where), x.emitter, x.nbytes, x.least_bytes),
            x.copy and (x.copy.nbytes, x.copy.reason),
            tuple(heading for _, heading in x.within),
        )
        for x in kernels
    ]
    scopes = folded_scopes(zip((x.scope for x in kernels), likenesses, strict=True))
    keys = [(scopes[x.scope], each) for x, each in zip(kernels, likenesses, strict=True)]
    contents = defaultdict[int, list[Hashable]](list)
    for x, key in zip(kernels, keys, strict=True):
        for block, _ in x.within:
            contents[block].append(key)
    firsts: dict[Hashable, int] = {}
    first_like = {block: firsts.setdefault(tuple(x), block) for block, x in contents.items()}
    rows = defaultdict[Hashable, list[int]](list)
    for number, (x, key) in enumerate(zip(kernels, keys, strict=True)):
        rows[key, *(first_like[block] for block, _ in x.within)].append(number)
    return [(scopes[kernels[numbers[0]].scope], numbers) for numbers in rows.values()]
