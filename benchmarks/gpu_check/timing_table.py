"""Compares the measured times with the fastest peer's and with the copy bandwidth, in Markdown."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.gpu_check.libraries import OURS
from benchmarks.gpu_workloads import COPY
from benchmarks.harness import markdown_table

_TARGET_FRACTION = 0.85  # Of the copy bandwidth, for a memory-bound workload.


def sections(rows: dict[str, dict[str, Any]]) -> Iterator[str]:
    """A table and a summary of the rows that have times."""
    times = {name: row["seconds"] for name, row in rows.items() if row.get("seconds")}
    if not times:
        return
    bandwidth = rows[COPY]["bytes"] / min(times[COPY].values()) if COPY in times else None
    speedups, fractions = {}, {}
    for name, seconds in times.items():
        peers = [time for library, time in seconds.items() if library != OURS]
        if OURS in seconds and peers:
            speedups[name] = min(peers) / seconds[OURS]
        if OURS in seconds and bandwidth and rows[name]["bytes"]:
            fractions[name] = rows[name]["bytes"] / seconds[OURS] / bandwidth

    def cell(values: dict[str, float], key: str, form: str, unit: float = 1) -> str:
        return format(values[key] * unit, form) if key in values else ""

    libraries = dict.fromkeys([OURS, *(library for row in times.values() for library in row)])
    yield markdown_table(
        ["workload", *(f"{name} ms" for name in libraries), "of copy", "speed / best peer"],
        (
            [
                name,
                *(cell(seconds, library, ".4g", 1e3) for library in libraries),
                cell(fractions, name, ".0%"),
                cell(speedups, name, ".3g"),
            ]
            for name, seconds in times.items()
        ),
    )
    if bandwidth:
        short = ", ".join(name for name, part in fractions.items() if part < _TARGET_FRACTION)
        yield (
            f"Copy bandwidth: {bandwidth / 1e9:.4g} GB/s read and written."
            f" Under {_TARGET_FRACTION:.0%} of it: {short or 'none'}."
        )
    if speedups:
        behind = ", ".join(name for name, speedup in speedups.items() if speedup < 1)
        mean = statistics.geometric_mean(speedups.values())
        yield f"Behind the fastest peer: {behind or 'none'}. Geometric mean: {mean:.3g}."
