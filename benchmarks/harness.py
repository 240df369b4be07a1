"""What the benchmarks share: a process for each contender, turns, checks and the table."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

_CELL = 15
FAIR = {
    # A malloc that keeps its pages, so that no peer pays for faults on each call.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "JAX_PLATFORMS": "cpu",
}


def start(serve: Callable[..., None], *arguments: object, daemon: bool = True) -> Any:
    """A pipe to a new process that runs `serve(*arguments, pipe)`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(*arguments, theirs), daemon=daemon).start()
    theirs.close()
    return ours


def matches(got: np.ndarray, exact: np.ndarray) -> bool:
    """A near tie may move a few positions, and float16 may be out by two of its last places."""
    if got.shape != exact.shape:
        return False
    if exact.dtype.kind == "i":
        return bool(np.mean(got != exact) <= 1e-4)
    tolerance = 2e-3 if got.dtype == np.float16 else 1e-4
    return bool(np.abs(got - exact).max() <= tolerance * np.abs(exact).max())


def take_turns(pipes: dict[str, Any], rounds: int, turn: float, pause: float) -> dict[str, float]:
    """Each contender's median seconds, over turns of `turn` seconds taken in rotation."""
    times: dict[str, list[float]] = {who: [] for who in pipes}
    for _ in range(rounds):
        for who, pipe in pipes.items():
            time.sleep(pause)
            pipe.send(turn)
            times[who] += pipe.recv()
    return {who: statistics.median(each) for who, each in times.items() if each}


def show(*cells: str) -> None:
    print("|", " | ".join(cell.ljust(_CELL) for cell in cells), "|", flush=True)


def show_heads(*heads: str) -> None:
    show(*heads)
    show(*("-" * max(_CELL, len(head)) for head in heads))


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A whole table as text, with each cell on one line."""
    lines = [header, ["---"] * len(header), *rows]
    cells = ((" ".join(str(cell).split()).replace("|", "\\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
