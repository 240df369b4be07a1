"""What the stages share: the choice of rows, the time budget, and a pool of workers."""

import argparse
import contextlib
import queue
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.gpu_check.report import FAILED, NOT_RUN, PASSED, SKIPPED, Report, headline
from benchmarks.gpu_check.workers import Failed, Skipped, TimedOut, Worker

# The pool already has a process for each core.
_SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Stage:
    """One run of a stage. Its budget starts when it is constructed.

    Attributes:
        statuses: Of the rows that this run has chosen or recorded.
    """

    def __init__(self, name: str, options: argparse.Namespace, report: Report) -> None:
        self.name, self.options, self.report = name, options, report
        self.statuses: dict[str, str] = {}
        self._deadline, self._is_interrupted = time.monotonic() + options.budget, False

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def call(self, worker: Worker, function: Callable[..., Any], *arguments: Any) -> Any:
        """`worker.call`, within both the limit of a row and the budget."""
        return worker.call(min(self.options.row_limit, self.seconds_left()), function, *arguments)

    def matches_only(self, name: str) -> bool:
        """Whether `--only` allows this row."""
        return bool(re.search(self.options.only, name))

    def choose(self, names: Iterable[str]) -> list[str]:
        """The rows to run. Each is `not run` until it ends, also if the command is killed."""
        earlier = self.report.stages.get(self.name, {}) if self.options.resume else {}
        done = {name for name, row in earlier.items() if row["status"] != NOT_RUN}
        chosen = [name for name in names if self.matches_only(name) and name not in done]
        self.statuses |= dict.fromkeys(chosen, NOT_RUN)
        self.report.record(self.name, chosen, NOT_RUN)
        return chosen

    def record(self, name: str, status: str, detail: str = "", **fields: Any) -> None:
        self.statuses[name] = status
        self.report.record(self.name, [name], status, detail, **fields)
        print(f"{status:7} {name}  {headline(detail)}".rstrip(), flush=True)

    def status_of(self, error: Failed | Skipped) -> str:
        """A row that Ctrl-C or the end of the budget cut short has not failed."""
        if self._is_interrupted or (isinstance(error, TimedOut) and self.seconds_left() <= 0):
            return NOT_RUN
        return SKIPPED if isinstance(error, Skipped) else FAILED

    def run_rows(self, rows: Mapping[str, Callable[[], str]], jobs: int) -> None:
        """Runs the chosen rows in up to `jobs` processes. A row passes by returning its detail."""
        workers = [Worker(_SINGLE_THREADED) for _ in range(jobs)]
        idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in workers:
            idle.put(worker)

        def run_row(name: str) -> None:
            if self.seconds_left() <= 0:
                return
            worker, start = idle.get(), time.monotonic()
            try:
                status, detail = PASSED, self.call(worker, rows[name])
            except (Failed, Skipped) as error:
                status, detail = self.status_of(error), str(error)
            finally:
                idle.put(worker)
            self.record(name, status, detail, elapsed=round(time.monotonic() - start, 1))

        with self.threads(workers) as pool:
            list(pool.map(run_row, self.choose(rows)))

    @contextlib.contextmanager
    def threads(self, workers: list[Worker]) -> Iterator[ThreadPoolExecutor]:
        """A thread to wait on each worker. Leaving the block ends them all, also on Ctrl-C."""
        pool = ThreadPoolExecutor(len(workers))
        try:
            yield pool
        except BaseException:
            self._deadline, self._is_interrupted = time.monotonic(), True
            raise
        finally:
            for worker in workers:
                worker.kill()
            pool.shutdown(cancel_futures=True)
            for worker in workers:
                worker.close()
