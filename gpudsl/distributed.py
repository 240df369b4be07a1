"""Programs and functions on a Dask cluster. It needs the `dask` extra."""

import io
import linecache
import marshal
import pickle
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpudsl.base.cache import Cache
from gpudsl.base.errors import GPUError, InvalidArgument, InvalidShape, Other
from gpudsl.base.location import caller
from gpudsl.effects.evaluation import to_host
from gpudsl.effects.jit import Jitted
from gpudsl.effects.program import GPU, Effect, not_a_program, snapshot
from gpudsl.effects.results import GPUFailed, GPUResult
from gpudsl.effects.runloop import run
from gpudsl.runtime.borrowing import read_array
from gpudsl.runtime.cores import share_cores
from gpudsl.runtime.session import Session, Target
from gpudsl.tracing.arguments import Spec
from gpudsl.tracing.trace import OUTPUT, trace

try:
    import cloudpickle
    import dask.array as da
    import distributed
    from dask.base import tokenize
except ImportError as _error:
    raise ImportError(f"install gpudsl with its dask extra to use this ({_error})") from None

__all__ = ["map_blocks", "run_all"]

A = TypeVar("A")

_UNPICKLED: Cache[list[Any]] = Cache(64)  # On a worker: targets and jit functions, by pickle.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles code with its file's text, which error messages and `@kernel` read on a worker."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return _code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        return super().reducer_override(value)


def _code(data: bytes, lines: list[str]) -> Any:
    path = (code := marshal.loads(data)).co_filename
    if lines and linecache.getlines(path) != lines:
        linecache.cache[path] = sum(map(len, lines)), None, lines, path
    return code


def _pickled(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _WorkerCached(NamedTuple):
    """A value that each worker unpickles once, so that its compiled code is reused."""

    data: bytes
    token: str

    @staticmethod
    def of(value: object) -> "_WorkerCached":
        data = _pickled(value)
        return _WorkerCached(data, tokenize(data))

    def load(self) -> Any:
        if not _SHARED:
            _set_core_share()
        return _UNPICKLED.get(self.token, lambda: [pickle.loads(self.data)])[0]


_SHARED: list[int] = []  # Not empty once this worker has set its share of the cores.


def _set_core_share() -> None:
    """Workers on one host divide its cores by the threads that Dask has given each of them."""
    try:
        worker = distributed.get_worker()
    except ValueError:  # One of Dask's local schedulers.
        return
    threads = distributed.get_client().nthreads()
    host = distributed.comm.get_address_host
    on_this_host = sum(n for address, n in threads.items() if host(address) == host(worker.address))
    share_cores(worker.state.nthreads / max(on_this_host, 1))
    _SHARED.append(on_this_host)


def _target(on: Target | None) -> Any:
    choices = on if isinstance(on, list | tuple) else [on]
    if any(isinstance(choice, Session) for choice in choices):
        raise InvalidArgument("a session belongs to its process: give a name or an interpreter")
    return snapshot(on)


def _run(data: bytes, on: _WorkerCached) -> GPUResult[Any]:
    target, program = on.load(), pickle.loads(data)
    downloading = program.flat_map(lambda x: Effect(lambda session: to_host(session, x), None))
    return run(downloading, target)


def run_all(
    programs: Iterable[GPU[A]], client: "distributed.Client", on: Target | None = None
) -> list[GPUResult[A]]:
    """Runs each program on some worker, and gives their results in order, with arrays for tensors.

    A program that cannot be pickled, or whose workers keep dying, fails alone. An exception from
    your own callback is raised here, as it is by `run`.
    """
    programs, where = list(programs), caller()
    try:
        target = _WorkerCached.of(_target(on))
    except GPUError as error:
        return [GPUFailed(error._detached(where)) for _ in programs]

    def submitted(program: GPU[A]) -> Any:
        if not isinstance(program, GPU):
            return GPUFailed(not_a_program("each of run_all's programs", program)._detached(where))
        try:
            data = _pickled(program)
        except Exception as error:  # Each object has its own way to refuse.
            message = f"this program cannot be pickled: {error}"
            return GPUFailed(InvalidArgument(message, where=where))
        return client.submit(_run, data, target, pure=False)

    def result(future: Any) -> GPUResult[A]:
        try:
            return future if isinstance(future, GPUFailed) else future.result()
        except distributed.KilledWorker as error:
            message = f"every worker that took this program died: {error}"
            return GPUFailed(Other(message, where=where))

    return list(map(result, [submitted(program) for program in programs]))


def _block(*blocks: Any, cached: _WorkerCached) -> Any:
    outcome = cached.load()(*blocks)
    if isinstance(outcome, GPUFailed):
        raise outcome.failure()
    return outcome.unwrap()


def _with_axes(arrays: list[Any], rank: int) -> list[Any]:
    """Each array followed by the numbers of its axes when broadcast, as `blockwise` takes them."""
    return [item for x in arrays for item in (x, range(rank - x.ndim, rank))]


def map_blocks(f: Callable[..., Any], *arrays: Any, on: Target | None = None) -> "da.Array":
    """A Dask array of `f`, a function of tensors, applied to the blocks of `arrays`.

    Blocks are matched as they are broadcast, and anything that is not a Dask array is passed whole
    to each call. The result's dtype and chunks come from tracing `f`. Its leading axes stand for
    those of the blocks, so an axis that `f` drops must be at the end and in one chunk.

    Raises:
        GPUError: From tracing, or when it is computed, from a block that fails.
    """
    jitted = Jitted(f, _target(on), ())
    chunked = [x for x in arrays if isinstance(x, da.Array)]
    if not chunked:
        raise InvalidArgument("map_blocks takes at least one Dask array")
    if any(np.isnan(x.shape).any() for x in chunked):
        raise InvalidShape("map_blocks: call compute_chunk_sizes() on an array of unknown shape")
    rank = max(x.ndim for x in chunked)
    try:
        _, chunked = da.core.unify_chunks(*_with_axes(chunked, rank))
    except ValueError as error:
        raise InvalidShape(f"map_blocks: the arrays do not broadcast: {error}") from None
    by_axis = ([x.chunks[axis] for x in chunked if axis >= -x.ndim] for axis in range(-rank, 0))
    lengths = [max(choices, key=lambda x: (len(x), x != (1,))) for choices in by_axis]
    rest = iter(chunked)
    given = [next(rest) if isinstance(x, da.Array) else x for x in arrays]
    chunks, dtype = _chunks(jitted, given, lengths)
    positions = [k for k, x in enumerate(given) if isinstance(x, da.Array)]
    fixed = [None if k in positions else x for k, x in enumerate(given)]
    cached = _WorkerCached.of(_BlockFunction(jitted, fixed, positions))
    return da.blockwise(
        _block,
        range(len(chunks)),
        *_with_axes(chunked, rank),
        cached=cached,
        token=getattr(f, "__name__", "gpudsl"),
        adjust_chunks=dict(enumerate(chunks[:rank])),
        new_axes={k: chunks[k] for k in range(rank, len(chunks))},
        concatenate=True,
        meta=np.empty((0,) * len(chunks), dtype),
    )


class _BlockFunction(NamedTuple):
    """A `jit` function with its non-Dask arguments bound. Blocks go at `positions`."""

    jitted: Jitted[Any]
    fixed: list[Any]
    positions: list[int]

    def __call__(self, *blocks: Any) -> GPUResult[Any]:
        given = dict(zip(self.positions, blocks, strict=True))
        return self.jitted(*(given.get(k, x) for k, x in enumerate(self.fixed)))


def _chunks(
    jitted: Jitted[Any], given: list[Any], lengths: list[tuple[int, ...]]
) -> tuple[list[tuple[int, ...]], Any]:
    """The result's chunks and dtype, from a trace for each chunk length of each axis."""

    def traced(sizes: list[int]) -> Any:
        def spec(x: Any) -> Spec:
            own = zip(x.shape, sizes[len(sizes) - x.ndim :], strict=True)
            return Spec([1 if length == 1 else size for length, size in own], x.dtype)

        specs = tuple(spec(x) if isinstance(x, da.Array) else x for x in given)
        ((graph, _, _, _), structure, leaves, _), _ = trace(jitted, specs, read_array)
        if structure != (None,) or leaves[0] is not OUTPUT:
            raise InvalidArgument("map_blocks takes a function that gives one tensor")
        return graph.steps[graph.outputs[0]]

    first = traced(firsts := [x[0] for x in lengths])
    chunks: list[tuple[int, ...]] = [(size,) for size in first.shape]
    for axis, sizes in enumerate(lengths):
        if len(sizes) > 1:
            steps = {n: traced([*firsts[:axis], n, *firsts[axis + 1 :]]) for n in set(sizes)}
            others = {
                (len(x.shape), x.shape[:axis], x.shape[axis + 1 :], x.dtype) for x in steps.values()
            }
            if axis >= len(chunks) or len(others) > 1:
                raise InvalidShape(
                    f"map_blocks: axis {axis} has {len(sizes)} chunks, so the function must keep"
                    " it in its place: use keepdims=True, or rechunk"
                )
            chunks[axis] = tuple(steps[size].shape[axis] for size in sizes)
    return chunks, first.dtype
