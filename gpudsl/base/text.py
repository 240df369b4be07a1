"""Formats text for reports, escaping control characters in the user's names and paths."""

import linecache
import os
from collections.abc import Sequence, Set


def printable(text: str) -> str:
    """`text` on one line, with an escape for each character that a terminal or XML would act on."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def source_at(where: str) -> str:
    """The code on a `file:line`, if it can be read."""
    path, _, number = where.rpartition(":")
    return linecache.getline(path, int(number)).strip() if number.isdecimal() else ""


def format_lines(places: Sequence[str]) -> str:
    """Several `file:line`s in short, as in `model.py:3-5,9`."""
    files: dict[str, set[int]] = {}
    for path, _, number in (place.rpartition(":") for place in places):
        line = int(number) if number.isdecimal() else 0
        files.setdefault(os.path.basename(path), set()).add(line)
    return " ".join(f"{name}:{format_ranges(lines)}" for name, lines in files.items())


def format_ranges(numbers: Set[int]) -> str:
    """Whole numbers in short, as in `3-5,9`."""
    firsts, lasts = (sorted(n for n in numbers if n + by not in numbers) for by in (-1, 1))
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def format_bytes(nbytes: float) -> str:
    """A size with a decimal unit, as in `1.5 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[int]) -> str:
    """Aligned columns. Those whose indices are in `numeric` are right-aligned."""
    cells = [list(headings), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [x.rjust(widths[k]) if k in numeric else x.ljust(widths[k]) for k, x in enumerate(row)]
        for row in cells
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)
