"""The compile service's routes. It takes a function and a target, and never runs what it builds."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
from collections.abc import AsyncIterator
from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from gpudsl.aot import building, functions, toolchains, wire
from gpudsl.aot.jobs import Bounds, BusyError, Job, Jobs
from gpudsl.base import records
from gpudsl.base.disk_cache import Store, fingerprint
from gpudsl.base.errors import DeviceUnavailable, GPUError, InvalidArgument
from gpudsl.graph.scalar_validation import require

_FIELDS = {
    "function": {"type": "object", "description": "What `gpudsl.aot.serialize` gives."},
    "target": {"enum": list(building.TARGETS)},
    "arch": {"type": ["string", "null"]},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": ["function", "target"]}
_ORDER = {"requestBody": {"required": True, "content": {"application/json": {"schema": _SCHEMA}}}}
_BUNDLE: dict[int | str, Any] = {200: {"content": {"application/zip": {}}}}


class Failure(BaseModel):
    """The body of every refusal: a kind of `GPUError`, and the path to the step at fault."""

    kind: str
    message: str
    step: list[int]


class JobReport(BaseModel):
    """Where a job has got to."""

    id: str
    state: Literal["queued", "running", "done", "failed"]
    cache: Literal["hit", "joined", "miss"]
    error: Failure | None


class _RefusedError(Exception):
    def __init__(self, status: int, error: GPUError) -> None:
        self.status, self.error = status, error


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach an address. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _capabilities() -> dict[str, Any]:
    found: dict[str, list[toolchains.Toolchain]] = {target: [] for target in building.TARGETS}
    for kind in toolchains.KINDS:
        with contextlib.suppress(DeviceUnavailable):
            found[kind.target].append(toolchains.find(kind))
    return {
        target: {
            "architectures": [
                arch
                for arch in building.architectures(target)
                if target not in ("cuda", "hip") or any(each.supports(arch) for each in tools)
            ],
            "toolchains": {each.kind.name: each.version for each in tools},
        }
        for target, tools in found.items()
    }


def _order(body: bytes) -> tuple[bytes, str, str | None]:
    data = records.parsed(body)
    is_order = isinstance(data, dict) and {"function", "target"} <= data.keys() <= _FIELDS.keys()
    require(is_order, "a request has a function, a target, perhaps an arch, and nothing else")
    arch = building.named_arch(data["target"], data.get("arch"))
    require(arch is not None, "name an arch: this service's own processor may not be yours")
    return functions.written(functions.checked(data["function"])), data["target"], arch


def _report(job: Job) -> JobReport:
    error = Failure(**wire.sent(job.compile.error)) if job.compile.error else None
    return JobReport(id=job.id, state=job.compile.state, cache=job.cache, error=error)


def application(store: Store, bounds: Bounds, token: str | None) -> FastAPI:
    """With no `token`, it answers only requests that name a loopback address as their host."""
    jobs, targets = Jobs(store, bounds), _capabilities()
    compilers = repr((version("gpudsl"), version("llvmlite"), fingerprint(), targets)).encode()
    reading = asyncio.Semaphore(bounds.workers)  # Parsing takes many times a request's bytes.

    def admit(
        request: Request,
        given: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        if token is None:
            if not is_loopback(request.url.hostname or ""):  # Or any web page could reach it.
                raise _RefusedError(403, InvalidArgument("this service answers only on loopback"))
        elif not (given and hmac.compare_digest(given.credentials.encode(), token.encode())):
            raise _RefusedError(401, InvalidArgument("the bearer token is missing or wrong"))

    async def submitted(request: Request) -> Job:
        if not request.headers.get("content-type", "").startswith("application/json"):
            raise _RefusedError(415, InvalidArgument("a request is application/json"))
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > bounds.request_bytes:
                message = f"a request has at most {bounds.request_bytes:,} bytes"
                raise _RefusedError(413, InvalidArgument(message))
        try:
            async with reading:
                function, target, arch = await asyncio.to_thread(_order, bytes(body))
            key = hashlib.sha256(compilers + f"{target} {arch}".encode() + function).hexdigest()
            return jobs.submit(key, function, target, arch)
        except GPUError as error:
            raise _RefusedError(400, error) from None
        except BusyError as error:
            raise _RefusedError(429, DeviceUnavailable(str(error))) from None

    def known(id: str) -> Job:
        if id not in jobs.jobs:
            raise _RefusedError(404, InvalidArgument("there is no such job: submit it again"))
        return jobs.jobs[id]

    def bundle_of(job: Job) -> Response:
        if job.compile.error:
            raise _RefusedError(422, job.compile.error)
        if job.compile.state != "done":
            raise _RefusedError(409, InvalidArgument(f"the job is {job.compile.state}"))
        if (data := job.compile.data or store.read(job.compile.key)) is None:
            raise _RefusedError(
                404, InvalidArgument("its bundle has left the cache: submit it again")
            )
        return Response(data, media_type="application/zip", headers={"X-Cache": job.cache})

    routes = APIRouter(dependencies=[Depends(admit)], responses={"4XX": {"model": Failure}})

    @routes.post("/compile", openapi_extra=_ORDER, response_class=Response, responses=_BUNDLE)
    async def compile_now(request: Request) -> Response:
        """Compiles a function, and answers with its bundle."""
        job = await submitted(request)
        try:
            await job.compile.ended.wait()
            return bundle_of(job)
        finally:
            jobs.forget(job)

    @routes.post("/jobs", openapi_extra=_ORDER, status_code=202)
    async def start_job(request: Request) -> JobReport:
        """Starts a compile, and answers at once."""
        return _report(await submitted(request))

    @routes.get("/jobs/{id}")
    async def get_job(id: str, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> JobReport:
        """Where a job has got to, after waiting up to `wait` seconds for it to end."""
        job = known(id)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(job.compile.ended.wait(), wait)
        return _report(job)

    @routes.get("/jobs/{id}/bundle", response_class=Response, responses=_BUNDLE)
    async def get_bundle(id: str) -> Response:
        """The bundle of a job that is done."""
        return bundle_of(known(id))

    @routes.delete("/jobs/{id}", status_code=204)
    async def delete_job(id: str) -> None:
        """Forgets a job, and stops its compile unless another job shares it."""
        jobs.forget(known(id))

    @routes.get("/capabilities")
    async def capabilities() -> dict[str, Any]:
        """The targets, their architectures and toolchains, and the service's bounds."""
        formats = {"gpudsl": version("gpudsl"), "format": functions.VERSION}
        return formats | {"targets": targets, "bounds": asdict(bounds)}

    @routes.get("/status")
    async def status() -> dict[str, int]:
        """The compiles under way, the jobs kept, and counts since the service started."""
        states = [each.state for each in jobs.compiles.values()]
        now = {state: states.count(state) for state in ("queued", "running")}
        counts = {each: jobs.counts[each] for each in ("hit", "joined", "miss", "done", "failed")}
        return {**now, "jobs": len(jobs.jobs), **counts}

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await jobs.close()

    app = FastAPI(title="gpudsl compile service", version=version("gpudsl"), lifespan=lifespan)
    app.include_router(routes)
    app.add_exception_handler(_RefusedError, _refusal)
    app.add_exception_handler(RequestValidationError, _refusal)
    return app


def _refusal(_: Request, error: Exception) -> Response:
    if not isinstance(error, _RefusedError):
        error = _RefusedError(400, InvalidArgument("wait is from 0 to 60 seconds"))
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(wire.sent(error.error), error.status, headers)
