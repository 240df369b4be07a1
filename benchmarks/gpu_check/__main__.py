"""Tests and times a GPU, and writes a report. It exits with 1 if a row fails or is not run."""

import argparse
import itertools
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.gpu_check import conformance, machine, sanitizer, smoke, timing_table, timings
from benchmarks.gpu_check.libraries import PEERS
from benchmarks.gpu_check.report import FAILED, NOT_RUN, Report
from benchmarks.gpu_check.stage import Stage
from benchmarks.gpu_check.workers import Failed, Worker

STAGES = {"smoke": smoke, "conformance": conformance, "timings": timings, "sanitizer": sanitizer}
_GPUS, _SIMULATORS = ("cuda", "metal", "opencl"), ("cuda-sim", "metal-sim")
_GPU_DEFAULTS = {"scale": 1.0, "rounds": 7, "tests": None}
_SIMULATOR_DEFAULTS = {"scale": 1e-5, "rounds": 1, "tests": 8}
_BUDGET_SECONDS = 450  # With the cleanup, a stage ends within eight minutes.


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="stage", help=f"{', '.join(STAGES)} (default: all)")
    add("--on", choices=_GPUS + _SIMULATORS, help="default: the first real one that works")
    add("--report", type=Path, default=Path("build/gpu_check"), help="a folder (%(default)s)")
    add("--only", default="", metavar="REGEX", help="run only the rows whose names match")
    add("--resume", action="store_true", help="leave out the rows that the report already has")
    add("--budget", type=float, default=_BUDGET_SECONDS, help="seconds for a stage (%(default)s)")
    add("--row-limit", type=float, default=180, help="seconds for a row (%(default)s)")
    add("--jobs", type=int, default=min(machine.usable_cores(), 16), help="rows at once")
    add("--scale", type=float, help="multiplies each workload's size; 1 suits an H100")
    add("--tests", type=int, help="how many conformance tests to sample")
    add("--rounds", type=int, help="timed turns for each library")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all")
    add("--cpu-peers", action="store_true", help="time JAX and torch on the CPU")
    add("--sanitizer", metavar="PATH", help="compute-sanitizer, if it is not found")
    options = parser.parse_args(arguments)
    for key, value in (_SIMULATOR_DEFAULTS if options.on in _SIMULATORS else _GPU_DEFAULTS).items():
        if getattr(options, key) is None:
            setattr(options, key, value)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"the stages are {', '.join(STAGES)}, not {', '.join(unknown)}")
    for key in ("budget", "row_limit", "jobs", "scale", "tests", "rounds"):
        most = 64 if key in ("scale", "jobs") else 100_000
        if (value := getattr(options, key)) is not None and not 0 < value <= most:
            parser.error(f"--{key.replace('_', '-')} is above 0 and at most {most}, not {value}")
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    if options.sanitizer and not shutil.which(options.sanitizer):
        parser.error(f"--sanitizer {options.sanitizer} is not a program")
    return options


def run(options: argparse.Namespace, report: Report, command: str) -> bool:
    """Whether all rows passed or were skipped."""
    started = datetime.now(UTC).isoformat(timespec="seconds")
    description = {"started": started, "command": command, "scale": options.scale}
    names, worker = list(dict.fromkeys(options.stages or STAGES)), Worker()
    stages = (Stage(name, options, report) for name in names)
    first = next(stages)  # Opening the device counts against its budget.
    try:
        wanted = [options.on] if options.on else _GPUS
        device = first.call(worker, machine.find_device, wanted)
    except Failed as error:
        report.begin_run(description | {"card": f"none. {error}"} | machine.software())
        sys.exit(f"There is no device to run on.\n{error}")
    finally:
        worker.close()
    report.begin_run(description | device | machine.software())
    print(*(f"{key}: {value}" for key, value in report.runs[-1].items()), sep="\n")

    options.on, statuses = device["interpreter"], []
    for stage in itertools.chain([first], stages):
        print(f"\n{stage.name}", flush=True)
        STAGES[stage.name].run(stage)
        statuses += stage.statuses.values()
        for section in timing_table.sections(report.stages.get(stage.name, {})):
            print(f"\n{section}")
    print("", *(f"{name}: {report.tally(name)}" for name in names), sep="\n")
    print(f"The report is {report.folder / 'report.md'}, and report.json has the details.")
    if not (statuses or options.resume):
        sys.exit(f"No row matches --only {options.only}")
    if NOT_RUN in statuses:
        print("The budget ran out: --resume runs the other rows.")
    return not {FAILED, NOT_RUN} & set(statuses)


def main() -> None:
    options = parse(sys.argv[1:])
    try:
        report = Report(options.report)
    except (OSError, ValueError) as error:
        sys.exit(f"--report {options.report} cannot be used: {error}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers end too.
    with tempfile.TemporaryDirectory(prefix="gpudsl-check-") as folder:
        # Every kernel is compiled afresh, and the user's cache is left alone.
        os.environ.update(GPUDSL_CACHE_DIR=folder, GPUDSL_CACHE_BYTES="0")
        os.environ.pop("GPUDSL_BACKEND", None)
        try:
            sys.exit(0 if run(options, report, shlex.join(sys.argv[1:])) else 1)
        except KeyboardInterrupt:
            sys.exit(f"Interrupted. {report.folder} has the rows so far.")


if __name__ == "__main__":
    main()
