"""A session's view of a GPU: typed buffers and compiled graphs, over the driver's raw bytes."""

import math
from typing import Any

import numpy as np

from gpudsl.base.cache import Cache, compiled_graphs
from gpudsl.base.casting import Array
from gpudsl.base.disk_cache import NOWHERE, Store
from gpudsl.base.dtypes import F64, U8, DType
from gpudsl.graph.graph import Graph, Shape
from gpudsl.interpreters.gpu import ahead
from gpudsl.interpreters.gpu.compiling import KERNELS, Design, Options, build, drawn_up
from gpudsl.interpreters.gpu.dialect import Dialect
from gpudsl.interpreters.gpu.driver import Driver
from gpudsl.interpreters.gpu.executable import Buffer, LaunchPlan
from gpudsl.passes.float64 import refuse_float64
from gpudsl.runtime.interpreter import Device, Executable
from gpudsl.runtime.prebuilt import BuiltGraph

PLANS: Cache[LaunchPlan] = compiled_graphs(lambda plan: plan.steps)  # For all sessions.


class GPUDevice(Device):
    """It holds nothing of its own, so opening and closing cost nothing."""

    def __init__(
        self, backend: str, driver: Driver, dialect: Dialect, options: Options, *, cache: bool
    ) -> None:
        self._backend, self._driver, self._dialect = backend, driver, dialect
        self._options, self._cache = options, cache

    def upload(self, array: Array) -> Buffer:
        if array.dtype == F64 and not self._options.target.profile.float64:
            raise refuse_float64(self._backend)
        memory = self._driver.write(array.reshape(-1).view(U8)) if array.size else None
        return Buffer(memory, array.dtype, array.size)

    def download(self, buffer: Buffer) -> Array:
        array = np.empty(buffer.size, buffer.dtype)
        if buffer.size:
            self._driver.read(buffer.memory, array.view(U8))
        return array

    def borrow(self, obj: Any, *, copy: bool) -> tuple[Buffer, Shape, DType]:
        memory, shape, dtype = self._driver.borrow(obj, copy=copy)
        return Buffer(memory, dtype, math.prod(shape)), shape, dtype

    def share(self, other: Device, buffer: Any) -> Any | None:
        return buffer if isinstance(other, GPUDevice) and other._driver is self._driver else None

    def compile(self, graph: Graph) -> Executable:
        if isinstance(graph, BuiltGraph):
            ready = ahead.loaded(graph, self._driver, self._backend, self._options)
            return ready.executable(cached=True) if ready else self.compile(graph.plain)
        key = graph, self._driver, self._options
        if self._cache and (known := PLANS.find(key)):
            return known.executable(cached=True)
        store = Store.of_user() if self._cache else NOWHERE
        entry = store.name(graph, self._options, self._backend)
        design = found = store.record(entry, Design)
        if design is None:
            design = drawn_up(graph, self._options, self._dialect, self._backend)
            store.keep(entry, design)
        plan = self._plan(graph, design, store)
        return (PLANS.put(key, plan) if self._cache else plan).executable(cached=found is not None)

    def _plan(self, graph: Graph, design: Design, store: Store) -> LaunchPlan:
        kept, debug = (
            KERNELS if self._cache else Cache(KERNELS.capacity),
            self._options.target.debug,
        )
        functions = build(self._driver, design.kernels, self._dialect, kept, store, debug=debug)
        return LaunchPlan(self._driver, graph, design, functions, debug=debug)
