"""`gpudsl build`, `inspect` and `serve`: the commands for ahead-of-time bundles."""

import json
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gpudsl import aot
from gpudsl.aot import backends, building, bundles, functions
from gpudsl.aot.entries import combinations, dims_in
from gpudsl.aot.jobs import Bounds
from gpudsl.base.disk_cache import Store
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument, InvalidShape, require
from gpudsl.base.text import format_bytes, printable
from gpudsl.cli.failures import reported, unwrapped
from gpudsl.cli.loading import as_function, check_arguments, dims_of, object_at, value_of
from gpudsl.cli.progress import progress
from gpudsl.tracing.dims import Dim, format_choice, format_lengths
from gpudsl.tracing.trace import traceable

_DEFAULTS = Bounds()
_ONLY_SHAPES = (
    "{} gave only shapes and dtypes. Its values are not in the bundle, so pass them to each call."
    " To put weights in a bundle, load them in the function's module, and not as an argument"
)


def _specs_by_function(words: list[str], names: list[str]) -> dict[str, list[str]]:
    """Sorts the `--spec`s among functions. With several, each starts with its function's name."""
    found: dict[str, list[str]] = {name: [] for name in names}
    for word in words:
        name, equals, rest = word.partition("=")
        if equals and name in found and not os.path.exists(word):
            found[name].append(rest)
            continue
        require(bool(names), "an Entry has its specs already, and takes no --spec")
        starts = " or ".join(f"{name}=" for name in names)
        require(len(names) == 1, f"with several functions, --spec {word} must start with {starts}")
        found[names[0]].append(word)
    return found


def _entries(
    places: list[str], words: list[str], dims: dict[str, Dim]
) -> tuple[list[Any], list[str]]:
    """What to give `aot.build`, and those of the `--spec`s that are files."""
    found = [(place.rpartition(":")[2].rpartition(".")[2], _buildable(place)) for place in places]
    specs = _specs_by_function(words, [name for name, x in found if callable(x)])
    entries: list[Any] = []
    files, used = [], set[str]()
    for name, given in found:
        if not callable(given):
            entries += given
            continue
        values = [value_of(word, dims) for word in specs[name]]
        check_arguments(traceable(given).fn, values, {}, "--spec")
        pairs = zip(specs[name], values, strict=True)
        files += [word for word, value in pairs if isinstance(value, np.ndarray | dict)]
        used.update(dims_in(entry := aot.Entry(given, *values, name=name)))
        entries += [given, *values] if len(found) == 1 else [entry]
    for name in dims.keys() - used:
        raise InvalidArgument(f"no --spec has the length {name}, which --dim lists")
    return entries, files


def _buildable(place: str) -> Callable[..., Any] | list[aot.Entry]:
    """The function at `module:name`, or else the entry or the list of entries there."""
    given = object_at(place)
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if listed and all(isinstance(x, aot.Entry) for x in listed):
        return listed
    return as_function(given, place)


def build(
    function: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:FUNCTION", help="Of tensors; or an Entry, or a list of them."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle to write.")],
    more: Annotated[list[str] | None, typer.Argument(help="Others, for the same bundle.")] = None,
    target: Annotated[str, typer.Option(help=", ".join(backends.TARGETS))] = "llvm",
    spec: Annotated[
        list[str] | None,
        typer.Option(
            help="For each argument: 'float32[n,3]', a number, or a file for its shapes. "
            "With several functions, it starts with FUNCTION=."
        ),
    ] = None,
    dim: Annotated[
        list[str] | None, typer.Option(help="The lengths of a name in a spec, as in n=1..8,16.")
    ] = None,
    arch: Annotated[str | None, typer.Option(help="Such as x86-64-v3, sm_90 or gfx90a.")] = None,
    service: Annotated[str | None, typer.Option(help="The URL of a `gpudsl serve`.")] = None,
    toolchain: Annotated[
        str | None, typer.Option(help="A compiler's name or path, or none.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for it.")] = building.SECONDS,
) -> None:
    """Compile functions ahead of time, to one file."""
    with reported():
        if not output.parent.is_dir():
            raise InvalidArgument(f"{output} cannot be written: there is no folder {output.parent}")
        with progress("building"):
            given, files = _entries([function, *(more or ())], spec or [], dims_of(dim or ()))
            result = aot.build(
                *given,
                target=target,
                arch=arch,
                service=service,
                toolchain=toolchain,
                timeout=timeout,
            )
        unwrapped((bundle := unwrapped(result)).save(output))
    for word in files:
        typer.echo(printable(f"gpudsl: warning: {_ONLY_SHAPES.format(word)}"), err=True)
    tools = ", ".join(bundle.manifest["toolchains"]) or "no toolchain, as kernel text"
    size = format_bytes(output.stat().st_size)
    typer.echo(printable(f"{output}: {size} for {bundle.manifest['arch']}, with {tools}"))


def _graphs(bundle: bundles.Bundle, dims: dict[str, Dim]) -> Iterator[str]:
    """The lines of each entry's graph, at the given lengths and else at its least."""
    entries = bundles.signatures_in(bundle)
    for name in dims.keys() - {x for signature in entries for x in signature.dims}:
        raise InvalidArgument(f"this bundle has no length named {name}")
    for signature, first in bundles.numbered(entries):
        listed = signature.dims
        wanted = {k: dims[k].lengths if k in dims else x[:1] for k, x in listed.items()}
        for name, lengths in wanted.items():
            if not set(lengths) <= set(listed[name]):
                raise InvalidShape(f"{signature.name} has {name} in {format_lengths(listed[name])}")
        for number, choice in enumerate(combinations(listed), first):
            if all(length in wanted[name] for name, length in choice.items()):
                functions.check(function := bundles.variant_in(bundle, number).function)
                yield from ("", signature.name + f" with {format_choice(choice)}" * bool(choice))
                yield from str(function.graph).split("\n")


def inspect(
    bundle: Annotated[Path, typer.Argument(help="Nothing in it is run.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print its manifest.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print each entry's graph too.")] = False,
    dim: Annotated[
        list[str] | None, typer.Option(help="The lengths to print graphs at, as in n=4.")
    ] = None,
) -> None:
    """Check a bundle, and show what it holds."""
    with reported():
        found = bundles.read(bundle)
        lines = list(_graphs(found, dims_of(dim or ())))
        typer.echo(json.dumps(found.manifest, indent=2) if as_json else found)
    if graph or dim:
        typer.echo("\n".join(map(printable, lines)))


def serve(
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8177,
    token: Annotated[
        str | None, typer.Option(envvar="GPUDSL_SERVICE_TOKEN", help="The bearer token.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Compiles at once.")] = _DEFAULTS.workers,
    queue: Annotated[int, typer.Option(min=0, help="Compiles that may wait.")] = _DEFAULTS.queue,
    max_request_bytes: Annotated[int, typer.Option(min=1)] = _DEFAULTS.request_bytes,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=1e6, help="Seconds for a compile.")
    ] = _DEFAULTS.seconds,
    max_jobs: Annotated[
        int, typer.Option(min=1, help="Jobs that are remembered.")
    ] = _DEFAULTS.jobs,
) -> None:
    """Compile for other machines, over HTTP. Bundles are kept in the disk cache."""
    with reported():
        try:
            import uvicorn

            from gpudsl.aot import service
        except ImportError as error:
            raise DeviceUnavailable(f"install gpudsl with its service extra ({error})") from None
        token = (token or "").strip() or None
        if token is None and not service.is_loopback(host):
            raise InvalidArgument(f"{host} is not loopback, so set GPUDSL_SERVICE_TOKEN first")
        os.environ.pop("GPUDSL_SERVICE_TOKEN", None)  # No compiler needs it.
        bounds = Bounds(workers, queue, max_request_bytes, timeout, max_jobs)
        app = service.application(Store.of_user(), bounds, token)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    address = f"[{host}]" if ":" in host else host
    typer.echo(f"serving on http://{address}:{listener.getsockname()[1]}")
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
