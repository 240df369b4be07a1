"""The compile service's client. It retries while the service is down or busy."""

import contextlib
import json
import os
import time
from collections.abc import Sequence
from typing import Any

from gpudsl.aot import bundles, wire
from gpudsl.aot.backends import Compiled
from gpudsl.aot.functions import Function, without_data
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument, Other

try:
    import httpx
except ImportError:
    raise DeviceUnavailable(
        "a service needs httpx: install gpudsl with its service extra"
    ) from None

# Seconds before each retry, while the service is down.
_BACKOFF = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 3.2, 3.2)
_BUSY_PAUSE, _POLL_SECONDS, _RESPONSE_SECONDS = 0.5, 5, 20


class _RetryError(Exception):
    def __init__(self, why: str, *, is_busy: bool = False) -> None:
        super().__init__(why)
        self.is_busy = is_busy


def compile_remotely(
    url: str, given: Sequence[Function], target: str, arch: str | None, seconds: float
) -> Compiled:
    """`compile_locally`, on the service at `url`. Captured arrays, names and lines are not sent."""
    if arch is None:
        raise InvalidArgument("a service needs an arch: its own processor may not be yours")
    stripped = (without_data(x)._replace(lines=(), name="", parameters=()) for x in given)
    order = {"target": target, "arch": arch, "functions": wire.encode_functions(stripped)}
    body = json.dumps(order).encode()
    deadline, pauses = time.monotonic() + seconds, iter(_BACKOFF)
    with _client(url) as client:
        shown = client.base_url.copy_with(userinfo=b"")
        while True:
            try:
                bundle = bundles.parse(_attempt(client, body, deadline))
            except _RetryError as again:
                pause = _BUSY_PAUSE if again.is_busy else next(pauses, seconds)
                if time.monotonic() + pause >= deadline:
                    raise DeviceUnavailable(
                        f"the service at {shown} gave no bundle: {again}"
                    ) from None
                time.sleep(pause)
                continue
            built, numbers = bundles.built_in(bundle), range(len(bundles.signatures_in(bundle)))
            graphs = [bundles.variant_in(bundle, number).function.graph for number in numbers]
            wanted = [function.graph for function in given], target, arch
            if built is None or (graphs, built.target, built.arch) != wanted:
                raise Other(f"the service at {shown} built something else")
            return Compiled([bundles.plan_in(bundle, number) for number in numbers], built)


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
    def request(method: str, path: str, **options: Any) -> httpx.Response:
        if (remaining := deadline - time.monotonic()) <= 0:
            raise _RetryError("the time ran out")
        timeout = min(remaining, _RESPONSE_SECONDS)
        try:
            response = client.request(method, path, timeout=timeout, **options)
        except httpx.HTTPError as error:
            raise _RetryError(str(error) or type(error).__name__) from None
        if response.is_success:
            return response
        failure, status = wire.decode(_json(response)), response.status_code
        if status >= 500 or status == 429 or (status == 404 and failure):
            why = failure.message if failure else f"status {status}"
            raise _RetryError(why, is_busy=status == 429)
        raise failure or DeviceUnavailable(f"that is no compile service: it answered {status}")

    job = _json(request("POST", "jobs", content=body, headers={"Content-Type": "application/json"}))
    if not (isinstance(job, dict) and str(job.get("id", "")).isalnum()):
        raise DeviceUnavailable("that is no compile service: it started no job")
    path = f"jobs/{job['id']}"
    try:
        while isinstance(job, dict) and job.get("state") in ("queued", "running"):
            job = _json(request("GET", path, params={"wait": _POLL_SECONDS}))
        return request("GET", f"{path}/bundle").content
    finally:
        with contextlib.suppress(httpx.HTTPError):
            client.delete(path, timeout=1)


def _json(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        return None
