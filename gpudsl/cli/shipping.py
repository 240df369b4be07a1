"""`gpudsl build`, `inspect` and `serve`: the commands for ahead-of-time bundles."""

import json
import os
import socket
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from gpudsl import aot
from gpudsl.aot import building, bundles
from gpudsl.aot.jobs import Bounds
from gpudsl.base.disk_cache import Store
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument
from gpudsl.base.files import write_atomically
from gpudsl.base.text import format_bytes, printable
from gpudsl.cli.failures import reported, unwrapped
from gpudsl.cli.loading import check_arguments, function_at, value_of
from gpudsl.cli.progress import progress
from gpudsl.tracing.trace import traceable

_DEFAULTS = Bounds()
_ONLY_SHAPES = (
    "{} gave only shapes and dtypes. Its values are not in the bundle, so pass them to each call."
    " To put weights in a bundle, load them in the function's module, and not as an argument"
)


def build(
    function: Annotated[str, typer.Argument(metavar="MODULE:FUNCTION", help="Of tensors.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle to write.")],
    target: Annotated[str, typer.Option(help=", ".join(building.TARGETS))] = "llvm",
    spec: Annotated[
        list[str] | None,
        typer.Option(help="For each argument: 'float32[8,3]', a number, or a file for its shapes."),
    ] = None,
    arch: Annotated[str | None, typer.Option(help="Such as x86-64-v3, sm_90 or gfx90a.")] = None,
    service: Annotated[str | None, typer.Option(help="The URL of a `gpudsl serve`.")] = None,
    toolchain: Annotated[
        str | None, typer.Option(help="A compiler's name or path, or none.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for it.")] = building.SECONDS,
) -> None:
    """Compile a function ahead of time, to one file."""
    with reported():
        if not output.parent.is_dir():
            raise InvalidArgument(f"{output} cannot be written: there is no folder {output.parent}")
        with progress("building"):
            f, specs = function_at(function), [value_of(word) for word in spec or ()]
            check_arguments(traceable(f).fn, specs, {}, "--spec")
            result = aot.build(
                f,
                *specs,
                target=target,
                arch=arch,
                service=service,
                toolchain=toolchain,
                timeout=timeout,
            )
        write_atomically(output, data := bytes(bundle := unwrapped(result)))
    for word, value in zip(spec or (), specs, strict=True):
        if isinstance(value, np.ndarray | dict):
            typer.echo(printable(f"gpudsl: warning: {_ONLY_SHAPES.format(word)}"), err=True)
    tools = ", ".join(bundle.manifest["toolchains"]) or "no toolchain, as kernel text"
    size = format_bytes(len(data))
    typer.echo(printable(f"{output}: {size} for {bundle.manifest['arch']}, with {tools}"))


def inspect(
    bundle: Annotated[Path, typer.Argument(help="Nothing in it is run.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print its manifest.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print its graph too.")] = False,
) -> None:
    """Check a bundle, and show what it holds."""
    with reported():
        found = bundles.read(bundle)
        function, _ = bundles.unpack(found)
        typer.echo(json.dumps(found.manifest, indent=2) if as_json else found)
    if graph:
        typer.echo("\n".join(["", *map(printable, str(function.graph).split("\n"))]))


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
