"""Replays consecutive launches as a CUDA graph, whatever their buffers and scalars are.

    store(words) -> table;  graph: patch(table) -> kernel -> kernel -> ...

A graph fixes its kernels' parameters, and for the host to change them takes a call for each node.
So the nodes are device-updatable, as CUDA 12.4 allows, and the graph's first node rewrites the
parameters of all the others from a table of the run's words. A graph therefore holds no buffer.

CUDA lets a graph update its own nodes if it is instantiated once and uploaded before its launch.
A dependent node sees the update, with no fence unless it is launched programmatically. Launches of
one graph never overlap. See CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE in cuda.h, and
cudaGraphKernelNodeSetParam in cuda_device_runtime_api.h.

A graph belongs to one stream. On a second, `store` would overwrite the table under the first's run.
"""

import struct
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from gpudsl.base.integers import ceil_div
from gpudsl.interpreters.cuda.context import Context
from gpudsl.interpreters.cuda.kernels import Kernels, PackedKernel
from gpudsl.interpreters.cuda.modules import Function
from gpudsl.interpreters.cuda.status import CallError
from gpudsl.interpreters.cuda.streams import Stream
from gpudsl.interpreters.gpu.driver import Dispatch, Field, Region, Template

FIRST_VERSION = 12040  # Of the driver.
_WORDS = 63  # That one launch of `store` takes as parameters. With their count, 512 bytes.
_THREADS = 64

NAMES = ("store", "patch")
SOURCE = f"""
typedef unsigned long long u64;
extern "C" __device__ int cudaGraphKernelNodeSetParam(
    void* node, u64 offset, const void* value, u64 size);
struct store_arguments {{ u64 count; u64 words[{_WORDS}]; }};
extern "C" __global__ void store(u64* table, const store_arguments a) {{
  if (threadIdx.x < a.count) table[threadIdx.x] = a.words[threadIdx.x];
}}
struct patch_arguments {{ u64 count; u64 is_trial; }};
// Node i has the patches from starts[i] to starts[i + 1], and one thread, since CUDA does not say
// that several may update it at once. A patch is a node, an offset in its parameters, a size, an
// index in the table, and an addend.
extern "C" __global__ void patch(const u64* starts, const u64* table, const patch_arguments a) {{
  u64 i = blockIdx.x * {_THREADS}ull + threadIdx.x;
  if (i >= a.count) return;
  for (u64 k = starts[i], end = starts[i + 1]; k < end; k++) {{
    const u64* p = starts + a.count + 1 + 5 * k;
    u64 value = table[p[3]] + p[4];
    if (cudaGraphKernelNodeSetParam((void*)p[0], p[1], &value, p[2])) {{
      if (!a.is_trial) __trap();  // The node would write to the memory of an earlier run.
      return;
    }}
  }}
}}
"""


class Graph:
    """`kernels` as a graph. Its context must be current, and one thread at a time may use it.

    Args:
        helpers: The kernels of `SOURCE`.
        is_trial: A node that is not updated runs with the parameters that `kernels` has now.
            Otherwise it faults, which leaves CUDA unusable.
    """

    def __init__(
        self,
        context: Context,
        stream: Stream,
        kernels: Kernels,
        helpers: Sequence[Function],
        *,
        is_trial: bool = False,
    ) -> None:
        self._context, (store, patch), api = context, helpers, context.api
        self._stream = stream
        starts = [0, *accumulate(len(kernel.patches) for kernel in kernels.packed)]
        self._used = sorted({x.word for kernel in kernels.packed for x in kernel.patches})
        self._length = length = len(kernels.packed)
        self._stored: list[int] | None = None
        if not is_trial:
            kernels.write([0] * (self._used[-1] + 1))
        sizes = [8 * (len(starts) + 5 * starts[-1]), 8 * len(self._used)]
        memories = [context.cupy.cuda.alloc(size) for size in sizes]
        self._table = memories[1].ptr
        self._stores = Kernels(context, stream, _stores(store, len(self._used)), 1)
        constants = struct.pack("<QQ", length, is_trial)
        command = Dispatch(patch, ceil_div(length, _THREADS), _THREADS, (), constants, "")
        regions = [Region(k, 0, size, True) for k, size in enumerate(sizes)]
        patcher = Kernels(context, stream, [Template(command, regions)], len(regions))
        patcher.write([x.ptr for x in memories])

        graph, instances = context.check(api.cuGraphCreate(0)), list[Any]()
        functions = [kernel.command.function for kernel in kernels.packed]
        context.release_after(self, partial(_destroy, api, graph, instances, memories, functions))
        node, patches = self._add(graph, [], patcher.packed[0]), list[int]()
        index = {word: k for k, word in enumerate(self._used)}
        for kernel in kernels.packed:
            handle = self._made_updatable(node := self._add(graph, [node], kernel))
            for offset, size, word, addend in kernel.patches:
                patches += handle, offset, size, index[word], addend
        _fill(context, stream, store, memories[0].ptr, starts + patches)
        instances.append(context.check(api.cuGraphInstantiate(graph, 0)))
        self._instance = instances[0]
        context.check(api.cuGraphUpload(self._instance, stream.handle))

    def _add(self, graph: Any, after: list[Any], kernel: PackedKernel) -> Any:
        api = self._context.api
        node = api.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = kernel.command.function.handle, kernel.parameters
        node.gridDimX, node.blockDimX = kernel.command.blocks, kernel.command.threads
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        return self._context.check(api.cuGraphAddKernelNode(graph, after, len(after), node))

    def _made_updatable(self, node: Any) -> int:
        """The handle by which a kernel can update `node`."""
        api, check = self._context.api, self._context.check
        attribute = api.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE
        value = api.CUkernelNodeAttrValue()
        value.deviceUpdatableKernelNode.deviceUpdatable = 1
        check(api.cuGraphKernelNodeSetAttribute(node, attribute, value))
        value = check(api.cuGraphKernelNodeGetAttribute(node, attribute))
        if not (handle := int(value.deviceUpdatableKernelNode.devNode)):
            raise CallError(api, api.CUresult.CUDA_ERROR_NOT_SUPPORTED)
        return handle

    def launch(self, words: Sequence[int]) -> None:
        """Queues the launches, as `Kernels.launch` does."""
        api, used = self._context.api, list(map(words.__getitem__, self._used))
        if used != self._stored:
            self._stored = None
            self._stores.launch([self._table, *used])
            self._stored = used
        if status := api.cuGraphLaunch(self._instance, self._stream.handle)[0]:
            raise CallError(api, status, f"a CUDA graph of {self._length} kernels")


def _stores(store: Function, count: int) -> list[Template]:
    """The launches that put the first `count` numbers of a run in the table at its one place."""
    templates = []
    for first in range(0, count, _WORDS):
        length = min(_WORDS, count - first)
        constants = struct.pack(f"<Q{8 * _WORDS}x", length)
        command = Dispatch(store, 1, _THREADS, (), constants, "storing the arguments of a graph")
        fields = [Field(8 + 8 * k, 8, first + k) for k in range(length)]
        templates.append(Template(command, [Region(0, 8 * first, 8 * length, True)], fields))
    return templates


def _fill(
    context: Context, stream: Stream, store: Function, address: int, words: Sequence[int]
) -> None:
    """Queues stores of `words`. An upload could wait for pinned memory, with the context locked."""
    Kernels(context, stream, _stores(store, len(words)), 1).launch([address, *words])


def _destroy(api: Any, graph: Any, instances: Sequence[Any], *_needed_until_now: object) -> None:
    for instance in instances:
        api.cuGraphExecDestroy(instance)
    api.cuGraphDestroy(graph)


def updates_work(context: Context, stream: Stream, helpers: Sequence[Function]) -> bool:
    """Tries a graph with two kernels, each of which stores its scalars in a row of its buffer.

    It has both sizes of field, and a constant beside one. Two launches are queued at once, so that
    an update that comes a launch too early or too late shows.
    """
    row = np.dtype([("wide", "<u8"), ("constant", "<u4"), ("narrow", "<u4")])
    found, constant, numbers = np.zeros(4, row), 7, (0x11111111, 0x22222222)
    memory = context.cupy.cuda.alloc(found.nbytes)
    _fill(context, stream, helpers[0], memory.ptr, [0] * (found.nbytes // 8))
    constants = struct.pack("<QQI", 2, 0, constant).ljust(8 * (1 + _WORDS), b"\0")
    command = Dispatch(helpers[0], 1, _THREADS, (), constants, "")
    templates = []
    for k in range(2):
        fields = [Field(8, 8, 0, (1 << 40) + k), Field(20, 4, 0, k)]
        templates.append(
            Template(command, [Region(0, k * row.itemsize, row.itemsize, True)], fields)
        )
    kernels = Kernels(context, stream, templates, 1)
    kernels.write([memory.ptr, 0])
    graph = Graph(context, stream, kernels, helpers, is_trial=True)
    for launch, number in enumerate(numbers):
        graph.launch([memory.ptr + launch * 2 * row.itemsize, number])
    context.download(stream, memory.ptr, found)
    expected = [(x + (1 << 40) + k, constant, x + k) for x in numbers for k in range(2)]
    return bool(found.tolist() == expected)
