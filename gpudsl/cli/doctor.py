"""`gpudsl doctor`: what works on this machine, and how to mend what does not."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpudsl.base.errors import InvalidArgument
from gpudsl.cli.checkup import InterpreterReport, examine
from gpudsl.cli.toolchains import Tool, building_tools, cuda_tools, metal_tools, simulator_tools
from gpudsl.runtime.registry import interpreter_names

_COLOURS = {"ok": "green", "unavailable": "yellow", "failed": "red"}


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
    return Table(
        *(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False
    )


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
        table.add_row(
            tool.name, Text("\n".join(filter(None, [tool.version, tool.path, tool.problem])))
        )
    return table
