"""`python -m benchmarks.gpu`: runs the conformance suite on a GPU, then times it beside peers."""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gpudsl as gd
from benchmarks.gpu_contenders import CONTENDERS, OURS, Failed, serve
from benchmarks.gpu_workloads import COPY, Case, cases
from benchmarks.harness import is_right, show, show_heads, start, take_turns

_REAL = ("cuda", "metal", "opencl")
_TURN_SECONDS = 0.05  # Short, since each call that is queued may hold a result's memory.
_AIM = 0.85


class Row(NamedTuple):
    """What was found for one workload.

    Attributes:
        seconds: For each contender whose result was right.
        failures: Why each other one has no time.
        traffic: The bytes of its inputs and result, if it is memory-bound.
    """

    seconds: dict[str, float]
    failures: dict[str, str]
    traffic: int | None

    def lead(self) -> float | None:
        """Our speed over that of the fastest peer."""
        peers = [each for who, each in self.seconds.items() if who != OURS]
        return min(peers) / self.seconds[OURS] if peers and OURS in self.seconds else None

    def fraction(self, bandwidth: float | None) -> float | None:
        if not (self.traffic and bandwidth and OURS in self.seconds):
            return None
        return self.traffic / self.seconds[OURS] / bandwidth


class _Contender:
    """A pipe that outlives its process, so that one library's crash does not end the run."""

    def __init__(self, who: str, on: str, cpu: bool) -> None:
        # No daemon, because torch.compile starts processes of its own.
        self._pipe = start(serve, who, on, cpu, daemon=False)
        self._timing = False
        self.close = self._pipe.close

    def send(self, request: Case | float) -> None:
        self._timing = isinstance(request, float)
        with contextlib.suppress(ConnectionError):
            self._pipe.send(request)

    def recv(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            return [] if self._timing else Failed("its process has ended")


def measure(case: Case, contenders: dict[str, Any], rounds: int) -> Row:
    for each in contenders.values():
        each.send(case)
    exact, failures, traffic = case.exact(), {}, None
    for who, each in contenders.items():
        answer = each.recv()
        if isinstance(answer, Failed):
            failures[who] = answer.reason
        elif not is_right(answer[0], exact):
            failures[who] = "a wrong result"
        elif case.memory_bound:
            traffic = answer[1]
    right = {who: each for who, each in contenders.items() if who not in failures}
    seconds = take_turns(right, rounds, _TURN_SECONDS, 0.0)
    failures |= dict.fromkeys(right.keys() - seconds.keys(), "it failed while being timed")
    return Row(seconds, failures, traffic)


def choose(names: tuple[str, ...]) -> str:
    """The first of these interpreters that works."""
    reasons = []
    for name in names:
        outcome = gd.run(gd.list_devices(), name)
        if not isinstance(outcome, gd.GPUFailed):
            return name
        reasons.append(f"{name}: {outcome.failure().message}")
    raise SystemExit("\n".join(["There is no device to run on.", *reasons]))


def conform(on: str) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "gpudsl/testing/conformance", "tests/built_in"]
    command += ["--gpudsl", on]
    if importlib.util.find_spec("xdist"):  # Most of its time goes in compiling.
        command += ["-n", str(min(os.cpu_count() or 1, 8))]
    if subprocess.run(command, cwd=Path(__file__).parents[1], stdout=2, check=False).returncode:
        raise SystemExit(
            f"{on} did not pass the conformance suite; --skip-conformance times it anyway"
        )


def _options() -> argparse.Namespace:
    known, peers = list(cases()), list(CONTENDERS)[1:]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="workload", help=", ".join(known))
    add("--on", choices=[*_REAL, "cuda-sim", "metal-sim"], help="default: the first real one found")
    add("--scale", type=float, default=1.0, help="multiplies each workload's size; 1 fills an H100")
    add("--rounds", type=int, default=7)
    add("--peers", nargs="*", choices=peers, default=peers, help="default: all")
    add("--cpu-peers", action="store_true", help="time jax.jit and torch.compile on the CPU")
    add("--skip-conformance", action="store_true")
    add("--json", action="store_true", help="print JSON in place of the table")
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.scale <= 64:
        parser.error("give one round or more, and a scale above 0 and at most 64")
    if not set(options.workloads) <= set(known):
        parser.error(f"give workloads from: {', '.join(known)}")
    options.workloads = list(dict.fromkeys([COPY, *(options.workloads or known)]))
    return options


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _summary(rows: dict[str, Row], bandwidth: float | None) -> list[str]:
    lines = []
    if bandwidth:
        fastest = min(rows[COPY].seconds, key=rows[COPY].seconds.__getitem__)
        lines.append(f"Copy bandwidth: {bandwidth / 1e9:.1f} GB/s read and written, by {fastest}.")
    timed = {name: row for name, row in rows.items() if name != COPY}
    if fractions := {name: x for name, row in timed.items() if (x := row.fraction(bandwidth))}:
        short = ", ".join(name for name, each in fractions.items() if each < _AIM)
        lines.append(f"Under {_AIM:.0%} of it: {short or 'none'}.")
    if leads := {name: x for name, row in timed.items() if (x := row.lead())}:
        behind = ", ".join(name for name, each in leads.items() if each < 1)
        mean = statistics.geometric_mean(leads.values())
        lines.append(f"Behind the fastest peer: {behind or 'none'}. Geometric mean: {mean:.2f}.")
    for name, row in rows.items():
        lines += [f"{who} failed on {name}: {why}" for who, why in row.failures.items()]
    return lines


def _run(options: argparse.Namespace, on: str, started: dict[str, _Contender]) -> dict[str, Any]:
    """Prints the table as it goes, and gives the same as data."""
    answers = {who: each.recv() for who, each in started.items()}
    missing = {who: each.reason for who, each in answers.items() if isinstance(each, Failed)}
    if OURS in missing:
        raise SystemExit(f"{on} did not start: {missing[OURS]}")
    contenders = {who: each for who, each in started.items() if who not in missing}
    peers = {who: answers[who] for who in contenders if who != OURS}
    print(f"{on} on {answers[OURS]}, at scale {options.scale:g}")
    for who in list(started)[1:]:
        print(f"{who} {peers[who]}" if who in peers else f"{who} is missing: {missing[who]}")
    print()

    show_heads("workload", *(f"{who} ms" for who in contenders), "of copy", "speed / best peer")
    rows, bandwidth, scaled = {}, None, cases(options.scale)
    for name in options.workloads:
        rows[name] = row = measure(scaled[name], contenders, options.rounds)
        if name == COPY and row.traffic and row.seconds:
            bandwidth = row.traffic / min(row.seconds.values())
        times = (
            f"{1e3 * row.seconds[x]:.3f}" if x in row.seconds else "failed" for x in contenders
        )
        show(name, *times, _cell(row.fraction(bandwidth), ".0%"), _cell(row.lead(), ".2f"))
    print("", *_summary(rows, bandwidth), sep="\n")

    workloads = {
        name: {
            "shapes": scaled[name].workload.shapes,
            **row._asdict(),
            "fraction_of_copy": row.fraction(bandwidth),
            "speed_over_best_peer": row.lead(),
        }
        for name, row in rows.items()
    }
    return {
        "interpreter": on,
        "device": answers[OURS],
        "scale": options.scale,
        "conformance": "skipped" if options.skip_conformance else "passed",
        "peers": peers,
        "missing": missing,
        "copy_bytes_per_second": bandwidth,
        "workloads": workloads,
    }


def main() -> None:
    options = _options()
    on = choose((options.on,) if options.on else _REAL)
    if not options.skip_conformance:
        conform(on)
    with contextlib.ExitStack() as stack:
        started = {}
        for who in dict.fromkeys([OURS, *options.peers]):
            started[who] = _Contender(who, on, options.cpu_peers)
            stack.callback(started[who].close)
        if options.json:
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        report = _run(options, on, started)
    if options.json:
        print(json.dumps(report, indent=2))
    if failed := [name for name, row in report["workloads"].items() if OURS in row["failures"]]:
        raise SystemExit(f"{OURS} failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
