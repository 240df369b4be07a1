"""The report: `report.json` and `report.md` in one folder, both rewritten after each row."""

import json
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import timing_table
from benchmarks.harness import markdown_table

PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "failed", "skipped", "not run"
_WORST_FIRST = (FAILED, NOT_RUN, SKIPPED, PASSED)
_DETAIL_CHARACTERS = 6000


class Report:
    """Adds to the report that the folder already has, if any.

    Attributes:
        runs: For each invocation of the command: its options, the machine and the versions.
        stages: For each stage, its rows by name. A row has a `status`, a `detail`, and the index
            of its `run`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "report.json"
        saved = json.loads(path.read_text()) if path.exists() else {"runs": [], "stages": {}}
        if not isinstance(saved, dict) or saved.keys() != {"runs", "stages"}:
            raise ValueError(f"{path} was not written by this command")
        self.runs: list[dict[str, Any]] = saved["runs"]
        self.stages: dict[str, dict[str, dict[str, Any]]] = saved["stages"]

    def begin_run(self, description: dict[str, Any]) -> None:
        """Rows from now on belong to this run."""
        self.runs.append(description)
        self._write()

    def record(
        self, stage: str, names: Iterable[str], status: str, detail: str = "", **fields: Any
    ) -> None:
        """Sets these rows, and writes both files."""
        row = {"status": status, "detail": detail[:_DETAIL_CHARACTERS], "run": len(self.runs) - 1}
        with self._lock:
            self.stages.setdefault(stage, {}).update(dict.fromkeys(names, row | fields))
            self._write()

    def tally(self, stage: str) -> str:
        """How many of a stage's rows have each status."""
        counts = Counter(row["status"] for row in self.stages.get(stage, {}).values())
        return ", ".join(f"{counts[key]} {key}" for key in _WORST_FIRST if counts[key]) or "no rows"

    def _write(self) -> None:
        text = json.dumps({"runs": self.runs, "stages": self.stages}, indent=1)
        for name, content in [("report.json", text), ("report.md", "\n\n".join(self._markdown()))]:
            partial = self.folder / f"{name}.partial"
            partial.write_text(content + "\n", encoding="utf-8", errors="backslashreplace")
            partial.replace(self.folder / name)

    def _markdown(self) -> Iterator[str]:
        yield "# GPU check"
        yield "\n".join(f"- {stage}: {self.tally(stage)}" for stage in self.stages)
        keys = dict.fromkeys(key for run in self.runs for key in run)
        yield markdown_table(
            ["run", *range(len(self.runs))],
            ([key, *(run.get(key, "") for run in self.runs)] for key in keys),
        )
        for stage, rows in self.stages.items():
            yield f"## {stage}"
            yield from timing_table.sections(rows)
            ordered = sorted(rows.items(), key=lambda item: _WORST_FIRST.index(item[1]["status"]))
            yield markdown_table(
                ["row", "status", "run", "seconds", "detail"],
                (
                    [
                        name,
                        row["status"],
                        row["run"],
                        row.get("elapsed", ""),
                        headline(row["detail"]),
                    ]
                    for name, row in ordered
                ),
            )


def headline(detail: str) -> str:
    """The start of the first line. The JSON report has the rest."""
    return detail.strip().partition("\n")[0][:300]
