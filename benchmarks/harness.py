"""What the benchmarks share: a process for each library, round-robin timing, checks and tables."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

_CELL_WIDTH = 15
CPU_ENVIRONMENT = {
    # Makes glibc's malloc keep its pages, so that no peer pays for page faults on each call.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "JAX_PLATFORMS": "cpu",
}


def spawn(serve: Callable[..., None], *arguments: object, daemon: bool = True) -> Any:
    """Starts a process that runs `serve(*arguments, pipe)`, and gives the other end of the pipe."""
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    context.Process(target=serve, args=(*arguments, child_end), daemon=daemon).start()
    child_end.close()
    return parent_end


def matches(got: np.ndarray, exact: np.ndarray) -> bool:
    """Whether a result agrees with its reference, relative to the largest element.

    float16 may be 2 ulp off. One integer in 10,000 may differ, since a near tie moves an argmin.
    """
    if got.shape != exact.shape:
        return False
    if exact.dtype.kind == "i":
        return bool(np.mean(got != exact) <= 1e-4)
    tolerance = 2e-3 if got.dtype == np.float16 else 1e-4
    return bool(np.abs(got - exact).max() <= tolerance * np.abs(exact).max())


def time_round_robin(
    pipes: dict[str, Any], rounds: int, turn: float, pause: float
) -> dict[str, float]:
    """Each library's median time for a call. In each round, each runs for `turn` seconds."""
    times: dict[str, list[float]] = {library: [] for library in pipes}
    for _ in range(rounds):
        for library, pipe in pipes.items():
            time.sleep(pause)
            pipe.send(turn)
            times[library] += pipe.recv()
    return {library: statistics.median(samples) for library, samples in times.items()}


def print_row(*cells: str) -> None:
    """Prints one row of a Markdown table, as soon as it is measured."""
    print("|", " | ".join(cell.ljust(_CELL_WIDTH) for cell in cells), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*("-" * max(_CELL_WIDTH, len(title)) for title in titles))


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A whole table as text, with each cell on one line."""
    lines = [header, ["---"] * len(header), *rows]
    cells = ((" ".join(str(cell).split()).replace("|", "\\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
