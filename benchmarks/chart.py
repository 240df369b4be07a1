"""`python -m benchmarks.chart ratios.json chart.svg`: draws the speeds that `--ratios` saved."""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

from benchmarks import ratios

_COLUMNS = (
    (ratios.ARRAYS, ratios.NUMERICS),
    (ratios.LAYERS, ratios.GRADIENTS),
    (ratios.KERNELS, ratios.MODELS),
)
_FASTER, _SLOWER = "#3f51b5", "#d84315"
_LONGEST_BAR = 16  # A ratio beyond this, either way, is cut short. Its label is not.
_ROW_INCHES, _COLUMN_INCHES, _HEADING_ROWS = 0.17, 3.4, 2.6


def _draw_suite(axes: Any, suite: str, speeds: dict[str, float], top: float) -> dict[float, str]:
    """Draws a heading at the row `top` and then the bars. Gives the name of each bar's row."""
    mean = statistics.geometric_mean(speeds.values())
    summary = f"mean {mean:.2f}, worst {min(speeds.values()):.2f}"
    heading = {"transform": axes.get_yaxis_transform(), "va": "center"}
    axes.text(-0.03, top + 1.2, suite, ha="right", weight="bold", fontsize=9, **heading)
    axes.text(0.02, top + 1.2, summary, backgroundcolor="white", **heading)
    ordered = sorted(speeds, key=speeds.__getitem__, reverse=True)
    rows = {top + _HEADING_ROWS + k: name for k, name in enumerate(ordered)}
    for row, name in rows.items():
        speed = speeds[name]
        colour, side, gap = (_FASTER, "right", -3) if speed >= 1 else (_SLOWER, "left", 3)
        end = min(max(speed, 1 / _LONGEST_BAR), _LONGEST_BAR)
        axes.barh(row, end - 1, 0.72, left=1, color=colour)
        label = f"{speed:.2f}" if speed < 10 else f"{speed:.0f}"
        place = {"textcoords": "offset points", "ha": side, "va": "center_baseline"}
        axes.annotate(label, (1, row), (gap, 0), color=colour, **place)
    axes.vlines(1, min(rows) - 0.6, max(rows) + 0.6, color="black", linewidth=0.8)
    return rows


def draw(suites: dict[str, dict[str, float]], path: Path) -> None:
    """A bar for each workload, from 1 to its speed, so that half is as long as double."""
    import matplotlib
    from matplotlib.figure import Figure

    columns = [found for names in _COLUMNS if (found := [x for x in names if x in suites])]
    height = max(sum(len(suites[x]) + _HEADING_ROWS for x in column) for column in columns)
    speeds = [speed for suite in suites.values() for speed in suite.values()]
    low = max(min(*speeds, 0.45), 1 / _LONGEST_BAR)
    high = min(max(*speeds, 2.2), _LONGEST_BAR)
    ticks = [2.0**k for k in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)]
    # The salt and the missing date give the same file for the same speeds.
    with matplotlib.rc_context({"font.size": 8, "svg.hashsalt": ""}):
        size = _COLUMN_INCHES * len(columns), 0.7 + _ROW_INCHES * height
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(1, len(columns), squeeze=False)[0]
        for axes, column in zip(panels, columns, strict=True):
            rows: dict[float, str] = {}
            for suite in column:
                rows |= _draw_suite(axes, suite, suites[suite], max(rows, default=-1) + 1)
            axes.set(xscale="log", xlim=(low / 1.1, high * 1.1), ylim=(height, 0), axisbelow=True)
            axes.set_xticks(ticks, [f"{x:g}" if x >= 1 else f"1/{1 / x:g}" for x in ticks])
            axes.set_yticks(list(rows), list(rows.values()))
            axes.minorticks_off()
            axes.tick_params(length=0)
            axes.grid(axis="x", color="0.9")
            axes.spines[:].set_visible(False)
        figure.supxlabel("speed of llvm, over that of the fastest peer", fontsize=9)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("ratios", type=Path)
    parser.add_argument("picture", type=Path, help="its suffix is its format: .svg or .png")
    options = parser.parse_args()
    if not options.ratios.exists():
        parser.error(f"there is no {options.ratios}: run a benchmark with --ratios first")
    draw(ratios.read(options.ratios), options.picture)


if __name__ == "__main__":
    main()
