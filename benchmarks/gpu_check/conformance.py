"""The conformance stage: a row for each test of the semantics or of the built-in back ends."""

import zlib
from functools import partial

from benchmarks.gpu_check.report import FAILED, PASSED
from benchmarks.gpu_check.stage import Stage
from benchmarks.gpu_check.workers import Failed, Skipped, Worker


# Only the workers import pytest, so the other stages do not need it.
def _collect(on: str) -> tuple[list[str], dict[str, Failed | Skipped]]:
    from benchmarks.gpu_check import pytest_runner

    return pytest_runner.collect(on)


def _run_test(on: str, test: str) -> str:
    from benchmarks.gpu_check import pytest_runner

    return pytest_runner.run_test(on, test)


def _priority(test: str) -> tuple[bool, int]:
    """Tests that only hardware can pass come first. The rest are shuffled, to cover every file."""
    return "test_hardware" not in test, zlib.crc32(test.encode())


def run(stage: Stage) -> None:
    on, worker = stage.options.on, Worker()
    try:
        tests, uncollected = stage.call(worker, _collect, on)
    except Failed as error:
        stage.record("collection", FAILED, str(error))
        return
    finally:
        worker.close()
    chosen = sorted(filter(stage.matches_only, tests), key=_priority)[: stage.options.tests]
    if chosen:
        stage.record("collection", PASSED, f"{len(chosen)} of {len(tests)} tests are chosen")
    for file, problem in uncollected.items():
        stage.record(file, stage.status_of(problem), str(problem))
    stage.run_rows({test: partial(_run_test, on, test) for test in chosen}, stage.options.jobs)
