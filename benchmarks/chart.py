"""Draws each library's speed as a ratio to the fastest peer of each workload."""

from pathlib import Path


def draw(seconds: dict[str, dict[str, float]], path: Path) -> None:
    """`seconds[workload][library]` is a time. gpudsl is the first library of each workload."""
    from matplotlib.figure import Figure

    ours, *peers = next(iter(seconds.values()))
    rows = range(len(seconds))
    speeds = {
        library: [min(row[peer] for peer in peers) / row[library] for row in seconds.values()]
        for library in (ours, *peers)
    }
    figure = Figure(figsize=(8, 1.3 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(rows, [x - 1 for x in speeds[ours]], left=1, color="#3f51b5", label=ours)
    axes.bar_label(bars, [f"{x:.2f}" * (x >= 1) for x in speeds[ours]], padding=5, fontsize=8)
    for row, speed in enumerate(speeds[ours]):
        axes.text(1.1, row, f"{speed:.2f}" * (speed < 1), va="center", fontsize=8, color="#b00020")
    for peer, marker in zip(peers, "os^D", strict=False):
        axes.scatter(speeds[peer], rows, s=16, marker=marker, label=peer, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(1 / 36, 1.6 * max(speeds[ours]))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}")
    axes.set_xlabel("speed, as a ratio to the fastest peer")
    axes.set_yticks(rows, list(seconds))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(loc="outside upper center", ncols=len(speeds), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
