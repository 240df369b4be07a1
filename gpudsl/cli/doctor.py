"""`gpudsl doctor`: what works on this machine, and how to mend what does not."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import gpudsl as gd
from gpudsl.base.errors import InvalidArgument
from gpudsl.cli.toolchains import Tool, building_tools, cuda_tools, metal_tools, simulator_tools
from gpudsl.runtime.failures import devices_of
from gpudsl.runtime.registry import interpreter_names, lookup

_COLOURS = {"ok": "green", "unavailable": "yellow", "failed": "red"}


@dataclass(frozen=True)
class DeviceReport:
    """One device. `problem` is None when it gave the right answer."""

    id: int
    name: str
    unified_memory: bool
    problem: str | None


@dataclass(frozen=True)
class InterpreterReport:
    """One interpreter, which works if its default device does.

    Attributes:
        status: `ok`, `unavailable`, or `failed` for one that is present and does not work.
    """

    name: str
    status: str
    problem: str | None
    devices: list[DeviceReport]


def examine(name: str) -> InterpreterReport:
    """Loads the interpreter with this name, and tries it."""
    try:
        found = devices_of(lookup(name))
    except gd.GPUError as error:
        return InterpreterReport(name, "unavailable", error.message, [])
    devices = [
        DeviceReport(device.id, device.name, device.unified_memory, _trial(name, device.id))
        for device in found
    ]
    problem = devices[0].problem
    return InterpreterReport(name, "failed" if problem else "ok", problem, devices)


def _row_sums(x: Any) -> Any:
    return (x * x + 1).sum(axis=1)


def _trial(name: str, device: int) -> str | None:
    # Small whole numbers, so that every order of addition gives exactly the same sums.
    data = (np.arange(8 * 300, dtype=np.float32) % 7).reshape(8, 300)
    expected = (data * data + 1).sum(axis=1)
    sums = gd.upload(data).map(_row_sums).flat_map(gd.download)
    program = gd.open_session(name, device).flat_map(
        lambda session: sums.on(session).ensure(gd.close_session(session))
    )
    match gd.run(program, name):
        case gd.GPUFailed(error):
            return f"{type(error).__name__}: {error.message}"
        case gd.GPUSuccess(found) if not np.array_equal(found, expected):
            return f"a wrong answer: {found.tolist()} in place of {expected.tolist()}"
    return None


def _folder(text: str) -> object:
    return typer.Option(exists=True, file_okay=False, resolve_path=True, help=text)


def doctor(
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Exit with 1 unless these work, as in cuda,metal."),
    ] = None,
    cuda_home: Annotated[
        Path | None, _folder("A CUDA toolkit to report on, and to take missing libraries from.")
    ] = None,
    metal_sdk: Annotated[Path | None, _folder("A macOS SDK to report on.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Try each interpreter on each of its devices, and say how to mend what is missing."""
    names = interpreter_names()
    required = [name.strip() for listed in require or [] for name in listed.split(",")]
    for name in required:
        if name not in names:
            message = f"no interpreter is named {name!r}; there are: {', '.join(names)}"
            raise typer.BadParameter(message, param_hint="--require")
    tools = [
        *_from_option("--cuda-home", cuda_tools, cuda_home),
        *_from_option("--metal-sdk", metal_tools, metal_sdk),
        *simulator_tools(),
        *building_tools(),
    ]
    if cuda_home:  # Where cupy and cuda-bindings look for a library that no wheel provides.
        os.environ["CUDA_PATH"] = os.environ["CUDA_HOME"] = str(cuda_home)
    reports = [examine(name) for name in names]
    unmet = [x.name for x in reports if x.name in required and x.status != "ok"]
    if as_json:
        found = {"interpreters": [*map(asdict, reports)], "tools": [*map(asdict, tools)]}
        typer.echo(json.dumps({**found, "unmet": unmet}, indent=2))
    else:
        Console().print(_interpreter_table(reports), "", _tool_table(tools))
    if unmet:
        typer.echo(f"required, and not working: {', '.join(unmet)}", err=True)
        raise typer.Exit(1)


def _from_option(
    option: str, find: Callable[[Path | None], list[Tool]], path: Path | None
) -> list[Tool]:
    try:
        return find(path)
    except InvalidArgument as error:
        raise typer.BadParameter(error.message, param_hint=option) from None


def _table(*headings: str) -> Table:
    return Table(*(Column(x, overflow="fold") for x in headings), box=None, pad_edge=False)


def _interpreter_table(reports: list[InterpreterReport]) -> Table:
    table = _table("interpreter", "status", "devices, or what is wrong")
    for report in reports:
        lines = [
            f"{device.id}: {device.name}" + (f": {device.problem}" if device.problem else "")
            for device in report.devices
        ]
        # As `Text`, so that brackets in a driver's words are not read as markup.
        detail = Text("\n".join(lines) or report.problem or "")
        table.add_row(Text(report.name), Text(report.status, _COLOURS[report.status]), detail)
    return table


def _tool_table(tools: list[Tool]) -> Table:
    table = _table("tool", "version and place, or what is wrong")
    for tool in tools:
        lines = filter(None, [tool.version, tool.path, tool.problem])
        table.add_row(tool.name, Text("\n".join(lines)))
    return table
