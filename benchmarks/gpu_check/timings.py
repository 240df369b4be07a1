"""The timings stage: times each workload with gpudsl and its peers, if their results are right."""

import statistics
import time
from collections import Counter
from concurrent.futures import Executor
from functools import partial
from typing import Any

from benchmarks.gpu_check import libraries, overlap
from benchmarks.gpu_check.libraries import OURS
from benchmarks.gpu_check.report import PASSED, SKIPPED, headline
from benchmarks.gpu_check.stage import Stage
from benchmarks.gpu_check.workers import Failed, Skipped, TimedOut, Worker
from benchmarks.gpu_workloads import Case, all_cases
from benchmarks.harness import matches

_TURN_SECONDS = 0.05  # Short, since each queued call may hold the memory of a result.
_PEER_SECONDS = 60  # A peer that takes longer to start or to compile would use up the budget.
_MOST_TIMEOUTS = 2  # After these, a peer is left out.


class Comparison:
    """A worker for each library, and one that computes the reference results."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        names = dict.fromkeys([OURS, *stage.options.peers])
        self.workers = {name: Worker(libraries.ENVIRONMENT) for name in names}
        self.reference_worker = Worker()
        self._timeouts: Counter[str] = Counter()

    def _call(self, library: str, function: Any, *arguments: Any) -> Any:
        """The result, or else the error."""
        limit = min(self._stage.options.row_limit, self._stage.seconds_left())
        if library != OURS:
            limit = min(limit, _PEER_SECONDS)
        try:
            return self.workers[library].call(limit, function, *arguments)
        except (Failed, Skipped) as error:
            self._timeouts[library] += isinstance(error, TimedOut) and library != OURS
            return error

    def _call_all(self, pool: Executor, function: Any, *arguments: Any) -> dict[str, Any]:
        fixed = self._stage.options.on, self._stage.options.cpu_peers, *arguments
        names = [name for name in self.workers if self._timeouts[name] < _MOST_TIMEOUTS]
        results = pool.map(lambda name: self._call(name, function, name, *fixed), names)
        return dict(zip(names, results, strict=True))

    def open_peers(self, pool: Executor) -> None:
        """Gives each peer a row, and drops those that are missing."""
        for name, answer in self._call_all(pool, libraries.describe).items():
            if name != OURS and isinstance(answer, Exception):
                self._stage.record(f"peer {name}", SKIPPED, str(answer))
                self.workers.pop(name).close()
            elif name != OURS:
                self._stage.record(f"peer {name}", PASSED, answer)

    def measure(self, pool: Executor, name: str, case: Case) -> None:
        """Loads the workload everywhere at once, and then times one library at a time."""
        stage, start = self._stage, time.monotonic()
        reference = pool.submit(stage.call, self.reference_worker, case.reference)
        loaded = self._call_all(pool, libraries.load, case)
        try:
            expected = reference.result()
        except Failed as error:
            stage.record(name, stage.status_of(error), f"NumPy's reference: {error}")
            return
        dropped = self.workers.keys() - loaded
        errors: dict[str, Any] = dict.fromkeys(dropped, TimedOut("it was too slow before"))
        for library, answer in loaded.items():
            if isinstance(answer, Exception):
                errors[library] = answer
            elif not matches(answer.sample, expected):
                errors[library] = Failed("its result differs from NumPy's")
        turns: dict[str, list[float]] = {key: [] for key in loaded if key not in errors}
        for _ in range(stage.options.rounds):
            for library in list(turns):
                answer = self._call(library, libraries.time_turn, _TURN_SECONDS)
                if isinstance(answer, Exception):
                    errors[library] = answer
                    del turns[library]
                else:
                    turns[library].append(answer)
        nbytes = [loaded[library].nbytes for library in turns if case.memory_bound]
        stage.record(
            name,
            stage.status_of(errors[OURS]) if OURS in errors else PASSED,
            "; ".join(f"{library}: {headline(str(error))}" for library, error in errors.items()),
            elapsed=round(time.monotonic() - start, 1),
            shapes=case.workload.shapes,
            dtype=case.workload.dtype,
            bytes=min(nbytes, default=None),
            seconds={library: statistics.median(times) for library, times in turns.items()},
            first_call_seconds={library: loaded[library].first_call_seconds for library in turns},
            errors={library: str(error) for library, error in errors.items()},
        )


def run(stage: Stage) -> None:
    options = stage.options
    row = partial(overlap.measure, options.on, options.scale, options.rounds)
    stage.run_rows({"overlap": row}, 1)
    cases, comparison = all_cases(options.scale), Comparison(stage)
    if not (names := stage.choose(cases)):
        return
    with stage.threads([*comparison.workers.values(), comparison.reference_worker]) as pool:
        comparison.open_peers(pool)
        for name in names:
            if stage.seconds_left() > 0:
                comparison.measure(pool, name, cases[name])
