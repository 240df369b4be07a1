"""A session's view of a GPU: typed buffers and linked plans, over the driver's raw bytes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpudsl.base.cache import Cache
from gpudsl.base.casting import Array
from gpudsl.base.disk_cache import Store
from gpudsl.base.dtypes import F64, U8, DType, real_dtype
from gpudsl.base.errors import KernelFailed, Other, Unsupported
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.plan.execution_plan import ExecutionPlan
from gpudsl.graph.graph import Graph, Shape
from gpudsl.interpreters.compiling import CompilingDevice, MemoryCaches
from gpudsl.interpreters.gpu.driver import Driver
from gpudsl.interpreters.gpu.executable import Buffer, GPUExecutable
from gpudsl.interpreters.gpu.generator import GPUGenerator
from gpudsl.interpreters.gpu.printer import translation_unit
from gpudsl.passes.float64 import refuse_float64
from gpudsl.runtime.interpreter import Device, Executable, Queue
from gpudsl.runtime.prebuilt import Built, BuiltGraph
from gpudsl.tensor.dlpack import HOST


class GPUDevice(CompilingDevice[DeviceSpec]):
    """The driver owns every resource, so opening and closing one of these costs nothing."""

    caches = MemoryCaches()
    _copies_uploads = True

    def __init__(self, generator: GPUGenerator, driver: Driver, *, cache: bool) -> None:
        super().__init__(generator, (driver, generator.options), cache=cache)
        self._driver, self._dialect = driver, generator.dialect

    def upload(self, array: Array) -> Buffer:
        if real_dtype(array.dtype) == F64 and not self._options.hardware.float64:
            raise refuse_float64(self._generator.backend, array.dtype)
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

    def _queueing(self, executable: Executable) -> Queue | None:
        owner = getattr(executable.run, "__self__", None)  # A subclass may have wrapped it.
        return owner.queue if isinstance(owner, GPUExecutable) else None

    def _dlpack_device(self) -> tuple[int, int]:
        empty = self._driver.export(None, (0,), U8)
        kind, number = HOST if empty is None else empty.__dlpack_device__()
        return int(kind), int(number)

    def _export(self, buffer: Buffer, shape: Shape, dtype: DType) -> Any | None:
        return self._driver.export(buffer.memory, shape, dtype)

    def link(
        self, graph: Graph, plan: ExecutionPlan, kernels: Cache[list[Any]], store: Store
    ) -> GPUExecutable:
        """The kernels that are not in memory share one build."""
        driver, (spec, _, _, debug, *_) = self._driver, self._options
        # An entry is empty until the build that it is part of has finished.
        entries = {x.name: kernels.get((driver, x.name, debug), list) for x in plan.kernels}
        if missing := [kernel for kernel in plan.kernels if not entries[kernel.name]]:
            text, names = translation_unit(missing, self._dialect), [x.name for x in missing]
            with _compiling():
                if store.capacity and (compiler := driver.compiler()):
                    entry = store.name(text, spec.arch, debug, compiler)
                    binary = store.get(entry, lambda: driver.binary(text, debug=debug))
                    built = driver.load(binary, names)
                else:
                    built = driver.build(text, names, debug=debug)
            for name, function in zip(names, built, strict=True):
                entries[name][:] = [function]
        functions = {name: function for name, (function,) in entries.items()}
        return GPUExecutable(driver, graph, plan, functions, float64=spec.float64, debug=debug)

    def link_bundle(self, graph: BuiltGraph, plan: ExecutionPlan) -> GPUExecutable | None:
        driver, built, planned = self._driver, graph.built, DeviceSpec(**graph.built.profile)
        if not _can_run(driver.profile, plan, planned):
            return None
        functions = self._bundled.get(built, lambda: self._load_bundled(built))
        return GPUExecutable(driver, graph, plan, functions, float64=planned.float64, debug=False)

    def _load_bundled(self, built: Built) -> dict[str, Any]:
        driver, names, loaded = self._driver, built.kernels, []
        if built.binaries and driver.takes(built):
            with contextlib.suppress(KernelFailed, Unsupported):  # The text may still compile.
                loaded = driver.load(b"".join(built.binaries.values()), names)
        if names and not loaded:
            with _compiling():
                loaded = driver.build(b"".join(built.sources.values()).decode(), names, debug=False)
        return dict(zip(names, loaded, strict=True))


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Marks a failure in its block as the vendor's rejection of the kernels."""
    try:
        yield
    except (KernelFailed, Other) as error:
        error._is_rejection = True
        raise


def _can_run(device: DeviceSpec, plan: ExecutionPlan, planned: DeviceSpec) -> bool:
    """Whether `device` can run a plan that was made for the device `planned`."""
    launches = plan.launches
    return (
        planned.warp in (1, device.warp)
        and planned.matrix_unit in (None, device.matrix_unit)
        and planned.float64 <= device.float64
        and planned.shared_bytes <= device.shared_bytes
        and planned.argument_bytes <= device.argument_bytes
        and planned.alignment % device.alignment == 0
        and all(launch.threads <= device.most_threads for launch in launches)
        and all(launch.tasks <= device.most_blocks for launch in launches)
        and (device.blas or all(isinstance(launch.kernel, str) for launch in launches))
        and (device.solvers or all(x.emitter not in ("cusolver", "cufft") for x in launches))
    )
