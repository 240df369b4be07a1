"""Draws a graph as SVG: a box for each kernel with its operations, and arrows for the data."""

from collections.abc import Sequence
from html import escape
from textwrap import wrap
from typing import NamedTuple

from gpudsl.base.text import format_lines, printable
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Path
from gpudsl.graph.node import Line, line_at

_CHAR_WIDTH, _LINE_HEIGHT, _PAD, _GAP = 7.3, 16, 8, 36  # In pixels.
_MAX_KERNELS, _MAX_LINES, _MAX_COLUMNS, _BOXES_PER_ROW = 150, 12, 64, 6
_TEXT_COLUMNS = 100  # Of a warning.
_HIDDEN = p.View | p.Constant | p.Parameter | p.Input | p.Result
_COLOURS = {"data": "#eceff1", "kernel": "#e3e7fb", "warning": "#fff3cd"}


class _Box(NamedTuple):
    lines: list[str]
    kind: str
    sources: set[int]

    @property
    def size(self) -> tuple[float, float]:
        columns = max(map(len, self.lines))
        return columns * _CHAR_WIDTH + 2 * _PAD, len(self.lines) * _LINE_HEIGHT + _PAD


def _operands(graph: Graph, path: Path) -> list[Path]:
    """The steps that the one at `path` reads, across the boundaries of loops and branches."""
    op, operands, _, _ = graph.step_at(path)
    if isinstance(op, p.Input) and path[1:]:
        return [(*path[:-3], graph.step_at(path[:-2]).operands[op.index])]
    operand_paths = [(*path[:-1], k) for k in operands]
    if isinstance(op, p.Result):
        (parent,) = operand_paths
        if isinstance(control := graph.step_at(parent).op, p.Control):
            return [(*parent, k, body.outputs[op.index]) for k, body in enumerate(control.bodies)]
    return operand_paths


def _boxes(
    graph: Graph, lines: Sequence[Line], kernels: Sequence[tuple[str, Sequence[Path]]]
) -> list[_Box]:
    boxes, producer = list[_Box](), dict[Path, int]()

    def sources(paths: Sequence[Path], own: set[Path]) -> set[int]:
        """The boxes that produce what the steps at `paths` read."""
        found, pending, seen = set(), list(paths), set(paths)
        for path in pending:
            step = graph.step_at(path)
            if isinstance(step.op, p.Input) and len(path) == 1 and path not in producer:
                producer[path] = len(boxes)
                boxes.append(_Box([f"input {step.op.index}", step.kind], "data", set()))
            is_materialised = isinstance(step.op, p.Reduce | p.Scan | p.Sort | p.Scatter | p.Call)
            if path in producer and (path not in own or is_materialised):
                found.add(producer[path])
            else:
                new = [x for x in dict.fromkeys(_operands(graph, path)) if x not in seen]
                pending += new
                seen.update(new)
        return found

    for title, paths in kernels[:_MAX_KERNELS]:
        shown = [x for x in paths if not isinstance(graph.step_at(x).op, _HIDDEN)]
        cells = []
        for path in shown[: _MAX_LINES - (len(shown) > _MAX_LINES)]:
            step, where = graph.step_at(path), line_at(lines, path)
            kind = "" if isinstance(step.op, p.Run) else step.kind
            cells.append((step.name, kind, format_lines([where] if where else [])))
        names, kinds = (max((len(cell[k]) for cell in cells), default=0) for k in range(2))
        rows = [f"{a:{names}}  {b:{kinds}}  {c}".rstrip() for a, b, c in cells]
        rows += [f"and {len(shown) - len(rows)} more"] * (len(shown) > len(rows))
        found = sources(paths, set(paths))
        producer |= dict.fromkeys(shown or paths, len(boxes))
        boxes.append(_Box([title, *rows], "kernel", found))
    if len(kernels) > _MAX_KERNELS:
        rest = f"and {len(kernels) - _MAX_KERNELS:,} more kernels"
        return [*boxes, _Box([rest], "kernel", {len(boxes) - 1})]
    for number, step_id in enumerate(graph.outputs[:_MAX_KERNELS]):
        found = sources([(step_id,)], set())
        boxes.append(_Box([f"output {number}", graph.steps[step_id].kind], "data", found))
    return boxes


def titled(title: str, scope: str) -> str:
    """The title of a kernel's box, with its scope if it has one."""
    return f"{title}, in {scope}" if scope else title


def draw(
    graph: Graph,
    lines: Sequence[Line],
    kernels: Sequence[tuple[str, Sequence[Path]]],
    warning: Sequence[str] = (),
) -> str:
    """The SVG, with data flowing downwards. Each kernel is a title and the steps it computes.

    The lines of a `warning` go in a box above all the others.
    """
    boxes = [
        box._replace(lines=[printable(x)[:_MAX_COLUMNS] for x in box.lines])
        for box in _boxes(graph, lines, kernels)
    ]
    depths: list[int] = []
    for box in boxes:
        depths.append(max((depths[source] + 1 for source in box.sources), default=0))
    for i in reversed(range(len(boxes))):  # An input goes just above its first user.
        users = [depths[k] for k, box in enumerate(boxes) if i in box.sources]
        depths[i] = min(users) - 1 if users else depths[i]
    if warning:
        wrapped = (
            x for line in warning for x in wrap(line, _TEXT_COLUMNS, subsequent_indent="    ")
        )
        boxes.append(_Box(list(wrapped), "warning", set()))
        depths.append(min(depths, default=0) - 1)
    rows: list[list[int]] = []
    for depth in sorted(set(depths)):
        level = [i for i, found in enumerate(depths) if found == depth]
        rows += [level[k : k + _BOXES_PER_ROW] for k in range(0, len(level), _BOXES_PER_ROW)]
    widths = [sum(boxes[i].size[0] + _GAP for i in row) for row in rows]
    width, top, places = max(widths, default=0) + _GAP, float(_PAD), {}
    for row, used in zip(rows, widths, strict=True):
        left = (width - used + _GAP) / 2
        for i in row:
            places[i] = (left, top, *boxes[i].size)
            left += boxes[i].size[0] + _GAP
        top += max(boxes[i].size[1] for i in row) + _GAP
    arrows = [
        _arrow(places[source], places[i], (k + 1) / (len(box.sources) + 1))
        for i, box in enumerate(boxes)
        for k, source in enumerate(sorted(box.sources, key=lambda x: places[x][0]))
    ]
    shapes = [_shape(box, *places[i]) for i, box in enumerate(boxes)]
    size = f"{width:.0f}", f"{max(top - _GAP + _PAD, 1):.0f}"
    head = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" '
        'font-family="monospace" font-size="12" style="background:white">'
    )
    return "\n".join([head.format(*size), *arrows, *shapes, "</svg>\n"])


def _arrow(start: tuple[float, ...], end: tuple[float, ...], share: float) -> str:
    x, y, u, v = start[0] + start[2] / 2, start[1] + start[3], end[0] + end[2] * share, end[1]
    curve = f"M{x:.0f} {y:.0f}C{x:.0f} {y + 20:.0f} {u:.0f} {v - 26:.0f} {u:.0f} {v:.0f}"
    return f'<path d="{curve}m-4 -6l4 6l4 -6" fill="none" stroke="#607d8b"/>'


def _shape(box: _Box, x: float, y: float, width: float, height: float) -> str:
    texts = (
        f'<text x="{x + _PAD:.0f}" y="{y + _LINE_HEIGHT * (k + 1):.0f}" xml:space="preserve" '
        f'font-weight="{"normal" if k else "bold"}">{escape(line)}</text>'
        for k, line in enumerate(box.lines)
    )
    place = f'x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}"'
    frame = f'<rect {place} rx="6" fill="{_COLOURS[box.kind]}" stroke="#607d8b"/>'
    return f'<g class="{box.kind}">{frame}{"".join(texts)}</g>'
