"""The compile service's routes. It takes functions and a target, and never runs what it builds."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
from collections.abc import AsyncIterator
from dataclasses import asdict
from importlib import metadata
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from gpudsl.aot import backends, functions, toolchains, wire
from gpudsl.aot.jobs import Bounds, BusyError, Job, Jobs
from gpudsl.base import records
from gpudsl.base.disk_cache import Store, fingerprint
from gpudsl.base.errors import DeviceUnavailable, GPUError, InvalidArgument, require
from gpudsl.base.version import VERSION
from gpudsl.tracing.dims import MOST_VARIANTS

_FIELDS = {
    "function": {"type": "object", "description": "What `gpudsl.aot.serialize` gives."},
    "functions": {
        "type": "array",
        "items": {"type": "string", "contentEncoding": "base64"},
        "description": "In place of `function`: the table of each, to share one bundle's kernels.",
    },
    "target": {"enum": list(backends.TARGETS)},
    "arch": {"type": ["string", "null"]},
}
_SCHEMA = {
    "type": "object",
    "properties": _FIELDS,
    "required": ["target"],
    "oneOf": [{"required": ["function"]}, {"required": ["functions"]}],
}
_REQUEST = {"requestBody": {"required": True, "content": {"application/json": {"schema": _SCHEMA}}}}
_BUNDLE: dict[int | str, Any] = {200: {"content": {"application/zip": {}}}}
_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class Failure(BaseModel):
    """The body of every refusal: a kind of `GPUError`, and the path to the step at fault."""

    kind: str
    message: str
    step: list[int]


class JobReport(BaseModel):
    """The state of a job."""

    id: str
    state: Literal["queued", "running", "done", "failed"]
    cache: Literal["hit", "joined", "miss"]
    error: Failure | None


class _RefusedError(Exception):
    """An error response. A plain message stands for an `InvalidArgument`."""

    def __init__(self, status: int, error: GPUError | str) -> None:
        self.status = status
        self.error = InvalidArgument(error) if isinstance(error, str) else error


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach an address. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _capabilities() -> dict[str, Any]:
    found: dict[str, list[toolchains.Toolchain]] = {target: [] for target in backends.TARGETS}
    for kind in toolchains.KINDS:
        with contextlib.suppress(DeviceUnavailable):
            found[kind.target].append(toolchains.find(kind))
    return {
        target: {
            "architectures": [
                arch
                for arch in backends.architectures(target)
                if target not in ("cuda", "hip") or any(tool.supports(arch) for tool in tools)
            ],
            "toolchains": {tool.kind.name: tool.version for tool in tools},
        }
        for target, tools in found.items()
    }


def _parse_request(body: bytes) -> tuple[bytes, str, str | None]:
    data = records.parsed(body)
    names = data.keys() - {"arch"} if isinstance(data, dict) else None
    require(
        names in ({"function", "target"}, {"functions", "target"}),
        "a request has a function or functions, a target, perhaps an arch, and nothing else",
    )
    arch = backends.resolve_arch(data["target"], data.get("arch"))
    require(arch is not None, "name an arch: this service's own processor may not be yours")
    if "functions" in data:  # Reading them may take long, so the worker does, within its time.
        wire.tables_in(data["functions"])
        return records.dumped(data["functions"]), data["target"], arch
    return functions.written(functions.checked(data["function"])), data["target"], arch


def _report(job: Job) -> JobReport:
    error = Failure(**wire.encode(job.compile.error)) if job.compile.error else None
    return JobReport(id=job.id, state=job.compile.state, cache=job.cache, error=error)


def application(store: Store, bounds: Bounds, token: str | None) -> FastAPI:
    """The service. With no `token`, it answers only requests whose host is a loopback address."""
    jobs, targets = Jobs(store, bounds), _capabilities()
    compilers = repr((metadata.version("llvmlite"), fingerprint(), targets)).encode()
    reading = asyncio.Semaphore(bounds.workers)  # Parsing takes many times a request's bytes.

    def authorise(request: Request, given: _Credentials) -> None:
        if token is None:
            if not is_loopback(request.url.hostname or ""):  # Or any web page could reach it.
                raise _RefusedError(403, "this service answers only on loopback")
        elif not (given and hmac.compare_digest(given.credentials.encode(), token.encode())):
            raise _RefusedError(401, "the bearer token is missing or wrong")

    async def submit(request: Request) -> Job:
        if not request.headers.get("content-type", "").startswith("application/json"):
            raise _RefusedError(415, "a request is application/json")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > bounds.request_bytes:
                raise _RefusedError(413, f"a request has at most {bounds.request_bytes:,} bytes")
        try:
            async with reading:
                function, target, arch = await asyncio.to_thread(_parse_request, bytes(body))
            key = hashlib.sha256(compilers + f"{target} {arch}".encode() + function).hexdigest()
            return jobs.submit(key, function, target, arch)
        except GPUError as error:
            raise _RefusedError(400, error) from None
        except BusyError as error:
            raise _RefusedError(429, DeviceUnavailable(str(error))) from None

    def find_job(id: str) -> Job:
        if id not in jobs.jobs:
            raise _RefusedError(404, "there is no such job: submit it again")
        return jobs.jobs[id]

    def bundle_of(job: Job) -> Response:
        if job.compile.error:
            raise _RefusedError(422, job.compile.error)
        if job.compile.state != "done":
            raise _RefusedError(409, f"the job is {job.compile.state}")
        if (data := job.compile.data or store.read(job.compile.key)) is None:
            raise _RefusedError(404, "its bundle has left the cache: submit it again")
        return Response(data, media_type="application/zip", headers={"X-Cache": job.cache})

    routes = APIRouter(dependencies=[Depends(authorise)], responses={"4XX": {"model": Failure}})

    @routes.post("/compile", openapi_extra=_REQUEST, response_class=Response, responses=_BUNDLE)
    async def compile_now(request: Request) -> Response:
        """Compiles a function, and answers with its bundle."""
        job = await submit(request)
        try:
            await job.compile.ended.wait()
            return bundle_of(job)
        finally:
            jobs.forget(job)

    @routes.post("/jobs", openapi_extra=_REQUEST, status_code=202)
    async def start_job(request: Request) -> JobReport:
        """Starts a compile, and answers at once."""
        return _report(await submit(request))

    @routes.get("/jobs/{id}")
    async def get_job(id: str, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> JobReport:
        """The state of a job, after waiting up to `wait` seconds for it to end."""
        job = find_job(id)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(job.compile.ended.wait(), wait)
        return _report(job)

    @routes.get("/jobs/{id}/bundle", response_class=Response, responses=_BUNDLE)
    async def get_bundle(id: str) -> Response:
        """The bundle of a job that is done."""
        return bundle_of(find_job(id))

    @routes.delete("/jobs/{id}", status_code=204)
    async def delete_job(id: str) -> None:
        """Forgets a job, and stops its compile unless another job shares it."""
        jobs.forget(find_job(id))

    @routes.get("/capabilities")
    async def capabilities() -> dict[str, Any]:
        """The targets, their architectures and toolchains, and the service's bounds."""
        formats = {"gpudsl": VERSION, "format": functions.VERSION, "functions": MOST_VARIANTS}
        return formats | {"targets": targets, "bounds": asdict(bounds)}

    @routes.get("/status")
    async def status() -> dict[str, int]:
        """The compiles under way, the jobs kept, and counts since the service started."""
        states = [shared.state for shared in jobs.compiles.values()]
        now = {state: states.count(state) for state in ("queued", "running")}
        counts = {name: jobs.counts[name] for name in ("hit", "joined", "miss", "done", "failed")}
        return {**now, "jobs": len(jobs.jobs), **counts}

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await jobs.close()

    app = FastAPI(title="gpudsl compile service", version=VERSION, lifespan=lifespan)
    app.include_router(routes)
    app.add_exception_handler(_RefusedError, _refusal)
    app.add_exception_handler(RequestValidationError, _refusal)
    return app


def _refusal(_: Request, error: Exception) -> Response:
    if not isinstance(error, _RefusedError):
        error = _RefusedError(400, "wait is from 0 to 60 seconds")
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(wire.encode(error.error), error.status, headers)
