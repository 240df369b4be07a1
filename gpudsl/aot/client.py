"""Has a compile service build a function, through its restarts and its busy spells."""

import contextlib
import os
import time
from typing import Any

from gpudsl.aot import bundles, functions, wire
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument, Other
from gpudsl.runtime.prebuilt import Built

try:
    import httpx
except ImportError:
    raise DeviceUnavailable(
        "a service needs httpx: install gpudsl with its service extra"
    ) from None

# Before each try again of a service that is down.
_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 3.2, 3.2)
_BUSY_PAUSE, _POLL_SECONDS, _ANSWER_SECONDS = 0.5, 5, 20


class _AgainError(Exception):
    def __init__(self, why: str, *, is_busy: bool = False) -> None:
        super().__init__(why)
        self.is_busy = is_busy


def compiled_by(
    url: str, function: functions.Function, target: str, arch: str | None, seconds: float
) -> Built:
    """The arrays that the function holds, and its lines, stay here."""
    if arch is None:
        raise InvalidArgument("a service needs an arch: its own processor may not be yours")
    bare = functions.without_data(function)._replace(lines=(), name="", parameters=())
    body = b'{"target":"%s","arch":"%s","function":%s}' % (
        target.encode(),
        arch.encode(),
        functions.written(bare),
    )
    deadline, pauses = time.monotonic() + seconds, iter(_PAUSES)
    with _client(url) as client:
        shown = client.base_url.copy_with(userinfo=b"")
        while True:
            try:
                found, built = bundles.unpacked(bundles.opened(_attempt(client, body, deadline)))
            except _AgainError as again:
                pause = _BUSY_PAUSE if again.is_busy else next(pauses, seconds)
                if time.monotonic() + pause >= deadline:
                    raise DeviceUnavailable(
                        f"the service at {shown} gave no bundle: {again}"
                    ) from None
                time.sleep(pause)
                continue
            if (found.graph, built.target, built.arch) != (bare.graph, target, arch):
                raise Other(f"the service at {shown} built something else")
            return built


def _client(url: str) -> httpx.Client:
    token = os.environ.get("GPUDSL_SERVICE_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgument("GPUDSL_SERVICE_TOKEN must be printable ASCII")
    with contextlib.suppress(httpx.InvalidURL, TypeError, ValueError):
        if (address := httpx.URL(url)).scheme in ("http", "https") and address.host:
            return httpx.Client(
                base_url=address,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                trust_env=address.host not in ("localhost", "127.0.0.1", "::1"),  # For proxies.
            )
    raise InvalidArgument(f"service must be an http or https URL, not {url!r}")


def _attempt(client: httpx.Client, body: bytes, deadline: float) -> bytes:
    def ask(method: str, path: str, **options: Any) -> httpx.Response:
        if (left := deadline - time.monotonic()) <= 0:
            raise _AgainError("the time ran out")
        try:
            answer = client.request(method, path, timeout=min(left, _ANSWER_SECONDS), **options)
        except httpx.HTTPError as error:
            raise _AgainError(str(error) or type(error).__name__) from None
        if answer.is_success:
            return answer
        failure, status = wire.received(_json(answer)), answer.status_code
        if status >= 500 or status == 429 or (status == 404 and failure):
            raise _AgainError(
                failure.message if failure else f"status {status}", is_busy=status == 429
            )
        raise failure or DeviceUnavailable(f"that is no compile service: it answered {status}")

    job = _json(ask("POST", "jobs", content=body, headers={"Content-Type": "application/json"}))
    if not (isinstance(job, dict) and str(job.get("id", "")).isalnum()):
        raise DeviceUnavailable("that is no compile service: it started no job")
    path = f"jobs/{job['id']}"
    try:
        while isinstance(job, dict) and job.get("state") in ("queued", "running"):
            job = _json(ask("GET", path, params={"wait": _POLL_SECONDS}))
        return ask("GET", f"{path}/bundle").content
    finally:
        with contextlib.suppress(httpx.HTTPError):
            client.delete(path, timeout=1)


def _json(answer: httpx.Response) -> Any:
    try:
        return answer.json()
    except ValueError:
        return None
