"""`python -m benchmarks.pipelines`: what `prefetch` gains, and what the run loop's parts cost."""

import operator
import statistics
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks.harness import print_header, print_row
from gpudsl.interpreters import LLVM

_ITEMS, _ELEMENTS, _ROUNDS = 60, 1 << 19, 7
_ONE_CORE = LLVM(threads=1)


@gd.jit
def _accumulate(total: Any, x: Any, passes: Any) -> Any:
    return total + gd.fori_loop(0, passes, lambda _, x: gd.tanh(x + 0.5), x).sum()


def _seconds(programs: Sequence[gd.GPU[Any]], on: gd.Target) -> list[float]:
    """The median for each. They take turns, after a run to compile."""
    times: list[list[float]] = [[] for _ in programs]
    for _ in range(_ROUNDS + 1):
        for program, own in zip(programs, times, strict=True):
            start = time.perf_counter()
            gd.run(program, on).unwrap()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def _overlap() -> None:
    """Loading inflates a block. Computing makes as many passes over it as take the same time."""
    data = np.random.default_rng(0).standard_normal(_ELEMENTS, np.float32)
    block = zlib.compress(data.tobytes())
    loaded = gd.Stream.of(range(_ITEMS)).through(
        lambda _: gd.upload(np.frombuffer(zlib.decompress(block), np.float32))
    )
    resident = gd.Stream.of([gd.run(gd.upload(data), _ONE_CORE).unwrap()] * _ITEMS)

    def computed(stream: gd.Stream[Any], passes: int) -> gd.GPU[Any]:
        def step(total: Any, x: Any) -> gd.GPU[Any]:
            return _accumulate.program(total, x, np.int32(passes))

        return stream.fold(step, np.float32(0)).flat_map(gd.download)

    passes = 16
    for _ in range(2):
        loading, computing = _seconds([loaded.drain(), computed(resident, passes)], _ONE_CORE)
        passes = max(1, round(passes * loading / computing))
    streams = resident, loaded, loaded.prefetch(2)
    programs = [computed(stream, passes) for stream in streams]
    if len({gd.run(each, _ONE_CORE).unwrap().item() for each in programs}) > 1:
        raise SystemExit("prefetch has changed the result")
    times = _seconds([loaded.drain(), *programs], _ONE_CORE)
    print_header("loading ms", "computing ms", "both ms", "with prefetch", "speed-up")
    print_row(*(f"{1e3 * x:.0f}" for x in times), f"{times[2] / times[3]:.2f}")


def _overheads() -> None:
    count, one = 2000, gd.pure(1)
    items = gd.Stream.of(range(count))
    cases = {
        "a step of a sequence": gd.sequence([one] * count),
        "an item of a fold": items.fold(operator.add, 0),
        "one through prefetch": items.prefetch(2).fold(operator.add, 0),
        "a timeout": gd.sequence([one.timeout(60)] * count),
        "a parallel of two": gd.sequence([gd.parallel([one, one])] * count),
    }
    print_header("the cost of", "µs")
    for name, seconds in zip(cases, _seconds(list(cases.values()), "llvm"), strict=True):
        print_row(name, f"{1e6 * seconds / count:.1f}")


def main() -> None:
    _overlap()
    print()
    _overheads()


if __name__ == "__main__":
    main()
