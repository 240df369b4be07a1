"""The service's bounded queue of compiles. All of it runs on one event loop, so it has no locks."""

import asyncio
import contextlib
import json
import os
import sys
import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from gpudsl.aot import wire, worker
from gpudsl.aot.processes import python_environment
from gpudsl.base.disk_cache import Store
from gpudsl.base.errors import GPUError, KernelFailed

_GRACE_SECONDS = 2


@dataclass(frozen=True)
class Bounds:
    """The service's limits.

    Attributes:
        workers: Compiles at once.
        queue: Distinct compiles that may wait for a worker.
        request_bytes: The size of one request.
        seconds: The time for one compile.
        jobs: How many are remembered. The oldest that has ended makes room for a new one.
    """

    workers: int = min(os.cpu_count() or 1, 8)
    queue: int = 64
    request_bytes: int = 16 << 20
    seconds: float = 300.0
    jobs: int = 1024


class BusyError(Exception):
    """There is no room for another job now."""


@dataclass
class Compile:
    """A compilation that equal requests share. `data` has its bundle if the cache refused that."""

    key: str
    state: Literal["queued", "running", "done", "failed"] = "queued"
    error: GPUError | None = None
    data: bytes | None = None
    task: asyncio.Task[None] | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class Job:
    """One request. `cache` says whether it hit the cache, joined a running compile, or missed."""

    id: str
    compile: Compile
    cache: Literal["hit", "joined", "miss"]


class Jobs:
    """The queue. `counts` tallies requests by `Job.cache`, and compiles by their final state."""

    def __init__(self, store: Store, bounds: Bounds) -> None:
        self.store, self.bounds = store, bounds
        self.jobs: dict[str, Job] = {}
        self.compiles: dict[str, Compile] = {}  # Those that have not ended.
        self.counts = Counter[str]()
        self._slots = asyncio.Semaphore(bounds.workers)

    def submit(self, key: str, function: bytes, target: str, arch: str | None) -> Job:
        """Starts a job, whose bundle is cached under `key`. Raises `BusyError` if it cannot."""
        if len(self.jobs) >= self.bounds.jobs:
            oldest = next((x for x in self.jobs.values() if x.compile.ended.is_set()), None)
            if oldest is None:
                raise BusyError(f"{self.bounds.jobs} jobs are under way")
            del self.jobs[oldest.id]
        job = Job(uuid.uuid4().hex, self.compiles.get(key) or Compile(key), "joined")
        if key not in self.compiles and self.store.read(key) is not None:
            job.cache, job.compile.state = "hit", "done"
            job.compile.ended.set()
        elif key not in self.compiles:
            if len(self.compiles) >= self.bounds.workers + self.bounds.queue:
                raise BusyError(f"the queue is full: {self.bounds.queue} compiles are waiting")
            job.cache, self.compiles[key] = "miss", job.compile
            job.compile.task = asyncio.create_task(self._run(job.compile, function, target, arch))
        self.counts[job.cache] += 1
        return self.jobs.setdefault(job.id, job)

    def forget(self, job: Job) -> None:
        """Drops a job, and cancels its compile unless another job shares it."""
        self.jobs.pop(job.id, None)
        shared = job.compile
        if not shared.ended.is_set() and not any(x.compile is shared for x in self.jobs.values()):
            self._end(shared, KernelFailed("the job was cancelled"))
            if shared.task:
                shared.task.cancel()

    async def close(self) -> None:
        """Stops every compile."""
        tasks = [shared.task for shared in self.compiles.values() if shared.task]
        for job in list(self.jobs.values()):
            self.forget(job)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _end(self, shared: Compile, error: GPUError | None) -> None:
        if shared.ended.is_set():  # It was cancelled just as its compiler finished.
            return
        shared.state, shared.error = "failed" if error else "done", error
        self.counts[shared.state] += 1
        del self.compiles[shared.key]
        shared.ended.set()

    async def _run(self, shared: Compile, function: bytes, target: str, arch: str | None) -> None:
        async with self._slots:
            shared.state = "running"
            try:
                data = await self._work(function, target, arch)
            except GPUError as error:
                return self._end(shared, error._detached())
            except OSError as error:
                return self._end(shared, KernelFailed(f"the compiler did not start: {error}"))
        self.store.write(shared.key, data)
        shared.data = None if self.store.read(shared.key) else data
        return self._end(shared, None)

    async def _work(self, function: bytes, target: str, arch: str | None) -> bytes:
        seconds, pipe = self.bounds.seconds, asyncio.subprocess.PIPE
        command = sys.executable, "-P", "-m", worker.__name__, target, arch or "", str(seconds)
        variables = os.environ | python_environment()
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, env=variables
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(function), seconds)
        except TimeoutError:
            raise KernelFailed(f"the compile took over {seconds:g} seconds") from None
        finally:
            for stop in (process.terminate, process.kill):
                with contextlib.suppress(ProcessLookupError, TimeoutError):
                    stop()
                    await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
        if process.returncode == worker.FAILED:
            with contextlib.suppress(ValueError):
                raise wire.decode(json.loads(output)) or ValueError()
        if process.returncode:
            raise KernelFailed(f"the compiler crashed, with status {process.returncode}")
        return output
