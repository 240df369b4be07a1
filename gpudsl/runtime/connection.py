"""`Connection`: one open device, with its buffers and its cache of compiled graphs.

Every call into an interpreter is made here, and any exception from it becomes a typed error.
One from a signal handler is the user's, and passes through.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from traceback import walk_tb
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpudsl.base import signals
from gpudsl.base.cache import Cache, compiled_graphs
from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import DType, as_dtype
from gpudsl.base.errors import (
    DeviceUnavailable,
    GPUError,
    InvalidArgument,
    KernelFailed,
    Other,
    OutOfMemory,
    TransferFailed,
    Unsupported,
)
from gpudsl.base.idle_memory import with_room
from gpudsl.base.shutdown import before_exit
from gpudsl.graph import node
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Aliases, Graph, Shape
from gpudsl.graph.node import Exportable, HostData, Line, Node, Placeholder, Source, line_at
from gpudsl.graph.primitives import Loop, Run
from gpudsl.graph.slice_checks import reworded
from gpudsl.passes.undo import LEAST_BYTES, InPlaceGraph
from gpudsl.reports.plan import Plan
from gpudsl.runtime.deferred import DEFERRED, DeferredChecks, Mark
from gpudsl.runtime.in_place import Launcher, Split, UpdateCache
from gpudsl.runtime.interpreter import (
    CONNECTIONS,
    Device,
    DeviceInfo,
    Executable,
    HostDevice,
    Interpreter,
    PackedInput,
    Prepacking,
    Queue,
)
from gpudsl.runtime.layouts import adapted
from gpudsl.runtime.memory import Allocation, MemoryTracker
from gpudsl.runtime.observing import OBSERVERS, Event, report, wants_kernel_times
from gpudsl.runtime.prebuilt import BuiltGraph
from gpudsl.runtime.prepacking import packed_inputs
from gpudsl.runtime.versions import Backing, Held, Pins, Snapshot, Version
from gpudsl.tracing.placeholders import ESCAPED, escaped

A = TypeVar("A")

_BUFFER = attrgetter("buffer")


def guarded(kind: type[GPUError], what: str, action: Callable[..., A], *args: Any) -> A:
    """Calls into an interpreter. Whatever goes wrong there becomes a `GPUError`."""
    try:
        result: A = before_exit(with_room, action, *args)
        return result
    except Exception as error:
        raise _typed(kind, what, error) from None


def guarded_once(kind: type[GPUError], what: str, action: Callable[..., A], *args: Any) -> A:
    """Like `guarded`, for an action that must not be tried again, such as an overwrite."""
    try:
        return before_exit(action, *args)
    except Exception as error:
        raise _typed(kind, what, error) from None


def _typed(kind: type[GPUError], what: str, error: Exception) -> GPUError:
    signals.reraise(error)
    frames, cause = [frame for frame, _ in walk_tb(error.__traceback__)], error.__context__
    while cause is not None and cause.__traceback__ and cause.__traceback__.tb_frame in frames:
        if signals.is_from_handler(cause):  # The interpreter, or its library, has wrapped it.
            raise cause from None
        cause = cause.__context__
    if isinstance(error, GPUError):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemory(f"{what}: {str(error) or 'the allocation failed'}")
    return kind(f"{what}: {type(error).__name__}: {error}")


def devices_of(interpreter: Interpreter) -> list[DeviceInfo]:
    """The interpreter's devices. There is at least one."""
    found = guarded(DeviceUnavailable, f"listing {interpreter.name} devices", interpreter.devices)
    if not found:
        raise DeviceUnavailable(f"{interpreter.name} found no device")
    return list(found)


def plan_of(work: Frozen, interpreter: Interpreter, arch: str | None) -> Plan:
    """How `interpreter` would run a graph, with the user's lines for each kernel."""
    work, _ = adapted(work, interpreter._views_within_limit())
    homes = (x.home for x in work.inputs if isinstance(x, Resident))
    home = next((x for x in homes if x.name == interpreter.name), None)
    if home and (split := home._split(work)):
        return split.explain(work, lambda part: _plan_of(part, interpreter, arch))
    return _plan_of(work, interpreter, arch)


def _plan_of(work: Frozen, interpreter: Interpreter, arch: str | None) -> Plan:
    graph, what = interpreter._graph_adapter()(work.graph), f"planning for {interpreter.name}"
    with Blame(work, or_output=False):
        plan = guarded(KernelFailed, what, interpreter.explain, graph, arch)
    return plan._with_lines(work.graph, work.lines)


class Resident(Exportable):
    """Elements that live on a device. They keep its connection alive.

    They mean nothing unless the checks in `unchecked`, if there are any, turn out to have passed.
    """

    __slots__ = ("home", "unchecked")

    def __init__(self, shape: Shape, dtype: DType, home: Connection) -> None:
        self.shape, self.dtype, self.home = shape, dtype, home
        checks = DEFERRED.get()
        self.unchecked: Mark | None = checks.mark() if checks and checks.pending else None

    def settle(self) -> None:
        """Waits for the checks that came before these elements, and raises if one has failed."""
        if (mark := self.unchecked) is not None:
            mark.checks.settle(mark.count)
            self.unchecked = None

    def dlpack_device(self) -> tuple[int, int]:
        self.home.check_open()
        return guarded(TransferFailed, "exporting", self.home._device._dlpack_device)

    def shared(self) -> Any | None:
        self.settle()
        export = partial(guarded, TransferFailed, "exporting", self.home._device._export)
        return self.home._export(self, lambda buffer: export(buffer, self.shape, self.dtype))

    def to_host(self) -> Array:
        return self.home.read(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as host data, since a device cannot leave its process."""
        return HostData, (self.home.read(self),)


class _Output(NamedTuple):
    shape: Shape
    dtype: DType
    stored: DType
    is_large: bool  # Enough to be updated in place.


class _Compiled(NamedTuple):
    executable: Executable
    outputs: list[_Output]
    sizes: list[int]  # What each output allocates, and then the workspace.
    steps: int
    aliases: Aliases
    prepacking: Prepacking | None
    queue: Queue | None
    trusts_inputs: bool  # Whether garbage in its inputs could make it hang, or print.
    is_plain: bool  # Whether our compiler made it, and it neither updates a tensor nor packs one.


class Connection:
    """An open device. A buffer is freed when its source is dropped or the connection closes."""

    closed = True  # Until __init__ has got as far as a device to close.

    def __init__(self, interpreter: Interpreter, device: int | None = None) -> None:
        self.name = name = interpreter.name
        self._running = f"running on {name}"
        self._interpreter = weakref.ref(interpreter)
        ids = [info.id for info in devices_of(interpreter)]
        if device is not None and device not in ids:
            raise DeviceUnavailable(f"{name} has no device {device!r}; its devices are {ids}")
        chosen = ids[0] if device is None else device
        self.memory = MemoryTracker(interpreter.memory_limit)
        # A `WeakKeyDictionary` runs Python as a finaliser, which drops a signal handler's error.
        self._allocations: dict[weakref.ref[Source], Held] = {}
        self._borrowers: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._caching, self._adapt = interpreter.cache, interpreter._graph_adapter()
        self._views = interpreter._views_within_limit()
        self._compiled: Cache[_Compiled] = compiled_graphs(lambda compiled: compiled.steps)
        self._rejected: Cache[tuple[int, GPUError]] = compiled_graphs(lambda known: known[0])
        with report("open", name):
            self._device = guarded(DeviceUnavailable, f"opening {name}", interpreter.open, chosen)
        self._open = [self._device]
        self._updates = UpdateCache() if self._device._updates_in_place else None
        self.closed = False

    def close(self) -> None:
        """Frees every buffer and lets go of the device. Closing again does nothing."""
        self.closed = True
        for borrower in list(self._borrowers):  # Their copies can no longer be used.
            for source in filter(None, [ref() for ref in list(self._allocations)]):
                if isinstance(source, Resident) and source.home is self:
                    borrower._allocations.pop(weakref.ref(source), None)
        self._allocations.clear()
        self._compiled.clear()
        with contextlib.suppress(IndexError):  # Of two threads, only one gets the device.
            guarded(Other, f"closing {self.name}", self._open.pop().close)

    def __del__(self) -> None:
        try:
            if not self.closed:
                self.close()
        except Exception:  # At exit, even `contextlib` may be gone.
            pass

    def check_open(self) -> None:
        """Refuses use after `close`."""
        if self.closed:
            raise InvalidArgument(f"the {self.name} session is closed, and its tensors are freed")

    def adopt(self, source: Source) -> Resident:
        """The elements of `source`, resident here."""
        if isinstance(source, Resident) and source.home is self:
            self.check_open()
            return source
        return self._resident(source.shape, source.dtype, self._allocation(source))

    def upload(self, data: Array | Resident, snapshot: Snapshot | None = None) -> Resident:
        """Puts `data`, which must not change, on this device for as long as the result lives.

        With no `snapshot`, an array is lent.
        """
        held = self._import(data) if isinstance(data, Resident) else self._store(data, snapshot)
        return self._resident(data.shape, data.dtype, held)

    def borrow(self, array: object, *, copy: bool) -> Resident:
        """The elements of another library's array, which is on this device."""
        what = f"taking a {type(array).__name__} through DLPack"
        buffer, shape, dtype = guarded(
            TransferFailed, what, lambda: self._device.borrow(array, copy=copy)
        )
        shape, dtype = tuple(shape), as_dtype(dtype)
        return self._resident(shape, dtype, self._track(buffer, shape, dtype))

    def read(self, source: Resident) -> Array:
        """A host copy of elements that are resident here."""
        _settle_run()
        held, download = self._allocation(source), partial(self._receive, self._device.download)
        if isinstance(held, Version):
            return held.read(download, source.shape)
        return download(held, source.shape)

    def compute(self, work: Frozen) -> list[Node]:
        """Runs a graph and keeps its outputs here, as leaves. It makes updates in place."""
        split = self._split(work)
        compiled, outputs = self._update(work, split) if split else self._launch(work, True)
        leaves = []
        for (shape, dtype, stored, is_large), held in zip(compiled.outputs, outputs, strict=True):
            kept = Version(Backing(held)) if is_large and type(held) is Allocation else held
            leaves.append(node.result(self._resident(shape, stored, kept), dtype))
        return leaves

    def compute_warm(
        self, graph: Graph, sources: list[Any], scalars: list[Any], lines: list[Line]
    ) -> list[Node] | None:
        """A faster `compute`, or None unless `graph` is compiled and its inputs are here already.

        It does what `_load`, `_execute` and `compute` do in that case, with few Python calls.
        """
        compiled = self._compiled.find(graph)
        if compiled is None or not compiled.is_plain:
            return None
        executable, results, sizes, _, _, _, queue, trusts_inputs, _ = compiled
        deferred, pins, buffers, check = DEFERRED.get(), None, [], None
        try:
            for source in sources:
                held = self._allocations.get(weakref.ref(source))
                mark = source.unchecked if type(source) is Resident else None
                if held is None or (mark and mark.checks is not deferred):
                    return None
                if isinstance(held, Version):
                    backing, _, path = (pins := pins or Pins()).add(held)
                    if path:
                        return None
                    held = backing.allocation
                buffers.append(held.buffer)
            if trusts_inputs:
                _settle_run()
            *outputs, _workspace = self.memory.reserve(sizes)
            if queue and deferred:
                buffers, check = before_exit(queue, buffers, scalars)
            else:
                buffers = list(before_exit(executable.run, buffers, scalars))
        except Exception as error:
            failure = _typed(KernelFailed, self._running, error)
            if isinstance(failure, OutOfMemory | Unsupported):  # `compute` may yet find a way.
                return None
            with Blame(Frozen(graph, [], [], lines)):
                raise failure from None
        finally:
            pins = None
        if check and deferred:
            deferred.add(partial(_check, check, self._running, Frozen(graph, [], [], lines)))
        leaves = []
        for (shape, dtype, stored, is_large), output, buffer in zip(
            results, outputs, buffers, strict=True
        ):
            output.buffer = buffer
            kept = Version(Backing(output)) if is_large else output
            leaves.append(node.result(self._resident(shape, stored, kept), dtype))
        return leaves

    def fetch(self, work: Frozen) -> list[Array]:
        """Runs a graph and hands its outputs to the host. An array may have any strides."""
        work, read = adapted(work, self._views)
        work = work._replace(inputs=read(work.inputs)) if read else work
        compiled, outputs = self._launch(work, False)
        _settle_run()
        return [
            with_room(cast, self._receive(self._device.take, held, shape), dtype)
            for (shape, dtype, _, _), held in zip(compiled.outputs, outputs, strict=True)
        ]

    def direct_fetch(self, work: Frozen) -> Callable[[Sequence[Array], Sequence[Any]], Any] | None:
        """A faster `fetch`, if `work` is compiled, buffers are arrays and memory is unlimited.

        It takes arrays with the strides of those in `work`.
        """
        work, read = adapted(work, self._views)
        kind, compiled = type(self._device), self._compiled.find(work.graph)
        if compiled is None or compiled.executable.dtypes or self.memory.limit is not None:
            return None
        if kind.upload is not HostDevice.upload or kind.take is not HostDevice.take:
            return None
        run, name, blamed = compiled.executable.run, self.name, work._replace(inputs=[], scalars=[])

        def fetch(inputs: Sequence[Array], scalars: Sequence[Any]) -> Any:
            try:
                return with_room(run, inputs, scalars)
            except Exception as error:
                with Blame(blamed):
                    raise _typed(KernelFailed, f"running on {name}", error) from None

        return (lambda inputs, scalars: fetch(read(inputs), scalars)) if read else fetch

    def _resident(self, shape: Shape, dtype: DType, allocation: Held) -> Resident:
        resident = Resident(shape, dtype, self)
        self._allocations[weakref.ref(resident, self._allocations.pop)] = allocation
        if self.closed:  # Another thread closed it while the buffer was being made.
            self._allocations.clear()
            self.check_open()
        return resident

    def _send(self, array: Array) -> Allocation:
        self.check_open()
        with report("upload", self.name, array.nbytes):
            (allocation,) = self.memory.reserve([array.nbytes])
            what = f"upload to {self.name}"
            allocation.buffer = guarded(TransferFailed, what, self._device.upload, array)
        return allocation

    def _store(self, array: Array, snapshot: Snapshot | None = None) -> Held:
        if snapshot:
            snapshot.count_upload()
        sent = self._send(array), array.shape, array.dtype
        if self._device._copies_uploads:
            return self._versioned(*sent)
        return self._versioned(*sent, snapshot, is_shared=snapshot is None)

    def _track(self, buffer: Any, shape: Shape, dtype: DType) -> Held:
        (allocation,) = self.memory.reserve([math.prod(shape) * dtype.itemsize])
        allocation.buffer = buffer
        return self._versioned(allocation, shape, dtype, is_shared=True)

    def _versioned(
        self,
        allocation: Allocation,
        shape: Shape,
        dtype: DType,
        snapshot: Snapshot | None = None,
        *,
        is_shared: bool = False,
    ) -> Held:
        if not self._is_large(shape, dtype):
            return allocation
        return Version(Backing(allocation, snapshot, is_shared=is_shared))

    def _is_large(self, shape: Shape, dtype: DType) -> bool:
        """Whether a tensor could be updated in place, and so is kept as a `Version`."""
        return self._updates is not None and math.prod(shape) * dtype.itemsize >= LEAST_BYTES

    def _import(self, source: Source) -> Held:
        """A buffer for data from elsewhere: shared if this device can use it, or else copied."""
        self.check_open()
        if isinstance(source, Resident) and type(self._device).share is not Device.share:
            home, what = source.home, f"sharing a buffer with {self.name}"
            share = partial(guarded, TransferFailed, what, self._device.share, home._device)
            if (ours := home._export(source, share)) is not None:
                return self._track(ours, source.shape, source.dtype)
        return self._store(on_host(source, copy=False))

    def _export(self, source: Resident, share: Callable[[Any], Any]) -> Any:
        """What `share` makes of a buffer. Unless that is None, the buffer is never overwritten."""
        if not isinstance(held := self._allocation(source), Version):
            return share(held.buffer)
        with Pins() as pins:
            backing = Launcher(self._run, pins).current(held)
            if (shared := share(backing.allocation.buffer)) is not None:
                backing.is_shared = True
            return shared

    def _receive(self, method: Callable[[Any], Array], held: Allocation, shape: Shape) -> Array:
        with report("download", self.name) as event:
            what = f"download from {self.name}"
            array = np.asarray(guarded(TransferFailed, what, method, held.buffer))
            if array.size != math.prod(shape):
                raise TransferFailed(f"{self.name} gave {array.size} elements for shape {shape}")
            if event:
                event.nbytes = array.nbytes
        return array if array.shape == shape else array.reshape(shape)

    def _allocation(self, source: Source) -> Held:
        """The buffer for `source` here. Elements from elsewhere are copied over once."""
        held = self._allocations.get(weakref.ref(source))
        if self.closed:
            self.check_open()
        if isinstance(source, Resident):
            if source.home.closed:
                source.home.check_open()
            if source.unchecked is not None and source.unchecked.checks is not DEFERRED.get():
                source.settle()
        if held is None:
            if isinstance(source, Resident):
                source.home._borrowers.add(self)
            held = self._import(source)
            self._allocations[weakref.ref(source, self._allocations.pop)] = held
        return held

    def _compile(self, graph: Graph) -> _Compiled:
        graph, what = self._adapt(graph), f"compiling for {self.name}"
        if isinstance(graph, InPlaceGraph):
            executable, aliases = guarded(KernelFailed, what, self._device._compile_in_place, graph)
        else:
            executable, aliases = guarded(KernelFailed, what, self._device.compile, graph), ()
        outputs = [graph.steps[k] for k in graph.outputs]
        stored = list(executable.dtypes or [step.dtype for step in outputs])
        if len(stored) != len(outputs):
            raise KernelFailed(f"{self.name} gave {len(stored)} dtypes for {len(outputs)} outputs")
        sizes = [math.prod(step.shape) * stored[k].itemsize for k, step in enumerate(outputs)]
        for _, output in aliases:
            sizes[output] = 0
        sizes.append(executable.workspace_bytes)
        # Under a limit, packed copies could take the room that a later call needs.
        prepacking = self._device._prepacking(executable) if self.memory.limit is None else None
        results = [
            _Output(step.shape, step.dtype, dtype, self._is_large(step.shape, dtype))
            for step, dtype in zip(outputs, stored, strict=True)
        ]
        queue, ops = self._device._queueing(executable), (x.op for _, x, _ in graph.nested())
        trusts = any(isinstance(x, Run) or (isinstance(x, Loop) and x.trips is None) for x in ops)
        is_plain = bool(self._updates and not (prepacking or self._updates.updates(graph)))
        rest = aliases, prepacking, queue, trusts, is_plain
        return _Compiled(executable, results, sizes, len(graph.steps), *rest)

    def _compile_unless_rejected(self, graph: Graph) -> _Compiled:
        """A vendor's compiler that has rejected a graph would take as long to do so again."""
        if (known := self._rejected.find(graph)) is not None:
            raise known[1]._detached()
        try:
            return self._compile(graph)
        except GPUError as error:
            if error._is_rejection and self._caching:
                repeat = error._relocated()
                repeat._is_repeat = True
                self._rejected.put(graph, (len(graph.steps), repeat))
            raise

    def _prepare(self, work: Frozen) -> _Compiled:
        if not OBSERVERS.get() and (compiled := self._compiled.find(work.graph)):
            return compiled
        with report("compile", self.name, work=work) as event, Blame(work):
            if event:
                event.interpreter = self._interpreter()
            compiled = self._compiled.find(work.graph)
            is_known = compiled is not None
            if compiled is None:
                compiled = self._compile_unless_rejected(work.graph)
                if self._caching:
                    self._compiled.put(work.graph, compiled)
            if event:
                event.hit = is_known or compiled.executable.cached
        return compiled

    def _launch(self, work: Frozen, may_defer: bool) -> tuple[_Compiled, Sequence[Allocation]]:
        compiled, held = self._load(work)
        if Version not in map(type, held):
            return compiled, self._run(work, held, compiled, may_defer=may_defer)
        with Pins() as pins:
            allocations = Launcher(self._run, pins).allocations(held)
            return compiled, self._run(work, allocations, compiled, may_defer=may_defer)

    def _update(self, work: Frozen, split: Split) -> tuple[_Compiled, Sequence[Held]]:
        """The run that saves the undo record is never deferred: a failed one may miss elements."""
        if isinstance(work.graph, BuiltGraph):
            self._prepare(work)  # That brings the device the bundle's code for updates too.
        compiled, held = self._load(split.overwriting(work))
        aliases, overwrite = compiled.aliases, partial(self._run, compiled=compiled, may_defer=True)
        with Pins() as pins:
            return compiled, Launcher(self._run, pins).update(work, held, split, aliases, overwrite)

    def _load(self, work: Frozen) -> tuple[_Compiled, list[Any]]:
        """The compiled graph, and what holds each of its inputs here."""
        if self.closed:
            self.check_open()
        if Placeholder in map(type, work.scalars):
            raise InvalidArgument(ESCAPED)
        compiled = self._prepare(work)
        if compiled.trusts_inputs:
            _settle_run()
        held = [
            self._allocation(x) if isinstance(x, Source) else self._send(x) for x in work.inputs
        ]
        if prepacking := compiled.prepacking:
            buffers = packed_inputs(prepacking.inputs, held, self.memory, self._pack)
            compiled = compiled._replace(executable=prepacking.given(buffers))
        return compiled, held

    def _pack(self, wanted: PackedInput, buffer: Any) -> Any:
        return guarded_once(KernelFailed, f"packing on {self.name}", wanted.pack, buffer)

    def _split(self, work: Frozen) -> Split | None:
        """How `work` would update tensors that are resident here in place, if it updates any."""
        if self._updates is None or not (updates := self._updates.updates(work.graph)):
            return None
        sources = ((x, work.inputs[x.input]) for x in updates)
        own = tuple(
            x for x, source in sources if isinstance(source, Resident) and source.home is self
        )
        if isinstance(work.graph, BuiltGraph) and len(own) < len(updates):
            return None  # A bundle has code for all of its updates together, and for none.
        return self._updates.split(work.graph, own) if own else None

    def _run(
        self,
        work: Frozen,
        held: Sequence[Allocation],
        compiled: _Compiled | None = None,
        *,
        may_defer: bool = False,
    ) -> list[Allocation]:
        compiled = compiled or self._prepare(work)
        if not OBSERVERS.get():
            return self._execute(work, held, compiled, None, DEFERRED.get() if may_defer else None)
        with report("launch", self.name, sum(compiled.sizes), work) as event:
            return self._execute(work, held, compiled, event, None)

    def _execute(
        self,
        work: Frozen,
        held: Sequence[Allocation],
        compiled: _Compiled,
        event: Event | None,
        deferred: DeferredChecks | None,
    ) -> list[Allocation]:
        executable, _, sizes, _, aliases, _, queue, _, _ = compiled
        call, what, check = guarded_once if aliases else guarded, self._running, None
        try:
            *outputs, _workspace = self.memory.reserve(sizes)
            arguments = list(map(_BUFFER, held)), work.scalars
            if event and executable.timed and wants_kernel_times():
                buffers, times = call(KernelFailed, what, executable.timed, *arguments)
                event.kernels = tuple(times)
            elif queue and deferred:
                buffers, check = call(KernelFailed, what, queue, *arguments)
            else:
                buffers = call(KernelFailed, what, executable.run, *arguments)
            if len(buffers) != len(outputs):
                raise KernelFailed(f"{self.name} gave {len(buffers)} outputs for {len(outputs)}")
        except GPUError:
            with Blame(work):
                raise
        if check and deferred:
            deferred.add(partial(_check, check, what, work._replace(inputs=[], scalars=[])))
        for allocation, buffer in zip(outputs, buffers, strict=True):
            allocation.buffer = buffer
        for number, output in aliases:
            outputs[output] = held[number]
        return outputs


def _check(check: Callable[[], None], what: str, work: Frozen) -> None:
    with Blame(work):
        guarded(KernelFailed, what, check)


def _settle_run() -> None:
    """Waits for the checks that the current run has deferred, and raises if one has failed."""
    if checks := DEFERRED.get():
        checks.settle()


class Blame:
    """Locates a failure in its block at the line of the step at fault, or of the largest output."""

    def __init__(self, work: Frozen, *, or_output: bool = True) -> None:
        self._work = work
        self._or_output = or_output

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, GPUError):
            graph, _, _, lines = self._work
            where = line_at(lines, error._path)
            if where is None and self._or_output and graph.outputs:
                largest = max(graph.outputs, key=lambda k: graph.steps[k].nbytes)
                where = line_at(lines, [largest])
            raise reworded(error, graph)._relocated(where) from None


def on_host(source: Source, *, copy: bool) -> Array:
    """The elements of `source` as an array. With `copy` it is one that nobody else holds."""
    if isinstance(source, Resident):
        return source.home.read(source)
    if isinstance(source, HostData):
        return with_room(source.array.copy) if copy else source.array
    raise escaped(source)


def open_connection(interpreter: object) -> Connection | None:
    """What `shared_connection` has already given for the default device, if it has."""
    opened = getattr(interpreter, "__dict__", {}).get(CONNECTIONS)
    return opened.get(None) if opened else None


def shared_connection(
    interpreter: Interpreter, device: int | None = None, *, retry: bool = True
) -> Connection:
    """The interpreter's connection to a device, which is used when no session is named.

    Looking for a missing library or driver takes longer than a small call does. So without
    `retry`, a device that was unavailable once is not tried again.
    """
    opened = vars(interpreter).setdefault(CONNECTIONS, {})
    found: Connection | None = opened.get(device)
    if found is None:
        if not retry and (device, "unavailable") in opened:
            raise DeviceUnavailable(opened[device, "unavailable"])
        try:
            found = opened.setdefault(device, Connection(interpreter, device))
        except DeviceUnavailable as error:
            opened[device, "unavailable"] = error.message
            raise
    return found
