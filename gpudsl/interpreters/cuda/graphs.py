"""Replays consecutive launches as a CUDA graph, whatever their buffers and scalars are.

    store(words) -> table;  graph: patch(table) -> kernel -> kernel -> ...

A graph fixes its kernels' parameters, and for the host to change them takes a call for each node.
So the nodes are device-updatable, as CUDA 12.4 allows, and the graph's first node rewrites the
parameters of all the others from a table of the run's words. A graph therefore holds no buffer.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import U8
from gpudsl.base.integers import ceil_div
from gpudsl.interpreters.cuda.context import CallError, Context
from gpudsl.interpreters.cuda.kernels import Kernels, PackedKernel
from gpudsl.interpreters.cuda.modules import Function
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
struct patch_arguments {{ u64 count; }};
// A patch is a node, an offset in its parameters, a size, an index in the table, and an addend.
extern "C" __global__ void patch(
    const u64* patches, const u64* table, u64* values, const patch_arguments a) {{
  u64 i = blockIdx.x * {_THREADS}ull + threadIdx.x;
  if (i >= a.count) return;
  const u64* p = patches + 5 * i;
  values[i] = table[p[3]] + p[4];
  cudaGraphKernelNodeSetParam((void*)p[0], p[1], values + i, p[2]);
}}
"""


class Graph:
    """`kernels` as a graph. Its context must be current, and one thread at a time may use it.

    Args:
        helpers: The kernels of `SOURCE`.
        upload: Queues a copy of some bytes to a device address.
    """

    def __init__(
        self,
        context: Context,
        kernels: Kernels,
        helpers: Sequence[Function],
        upload: Callable[[Array, int], None],
    ) -> None:
        self._context, (store, patch), api = context, helpers, context.api
        patches = [x for kernel in kernels.packed for x in kernel.patches]
        self._used = sorted({x.word for x in patches})
        self._stored: list[int] | None = None
        sizes = [40 * len(patches), 8 * len(self._used), 8 * len(patches)]
        memories = [context.cupy.cuda.alloc(size) for size in sizes]
        self._table = memories[1].ptr
        self._stores = Kernels(context, _stores(store, len(self._used)), 1)
        count = struct.pack("<Q", len(patches))
        command = Dispatch(patch, ceil_div(len(patches), _THREADS), _THREADS, (), count, "")
        regions = [Region(k, 0, size, True) for k, size in enumerate(sizes)]
        patcher = Kernels(context, [Template(command, regions)], len(regions))
        patcher.write([x.ptr for x in memories])

        graph, instances = context.check(api.cuGraphCreate(0)), list[Any]()
        functions = [kernel.command.function for kernel in kernels.packed]
        context.release_after(self, partial(_destroy, api, graph, instances, memories, functions))
        node, rows = self._add(graph, [], patcher.packed[0]), []
        index = {word: k for k, word in enumerate(self._used)}
        for kernel in kernels.packed:
            handle = self._made_updatable(node := self._add(graph, [node], kernel))
            rows += [(handle, x.offset, x.size, index[x.word], x.addend) for x in kernel.patches]
        upload(np.array(rows, np.uint64).reshape(-1).view(U8), memories[0].ptr)
        instances.append(context.check(api.cuGraphInstantiate(graph, 0)))
        self._instance, self._length = instances[0], len(kernels.packed)
        context.check(api.cuGraphUpload(self._instance, context.stream))  # Updates need this.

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
        if status := api.cuGraphLaunch(self._instance, self._context.stream)[0]:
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


def _destroy(api: Any, graph: Any, instances: Sequence[Any], *_needed_until_now: object) -> None:
    for instance in instances:
        api.cuGraphExecDestroy(instance)
    api.cuGraphDestroy(graph)


def updates_work(
    context: Context, helpers: Sequence[Function], upload: Callable[[Array, int], None]
) -> bool:
    """Tries a graph whose one kernel stores a zero only if its buffer and its scalar are updated.

    Where updates were lost, graphs would give wrong results with no error.
    """
    found = np.ones(2, np.uint64)
    memory = context.cupy.cuda.alloc(found.nbytes)
    upload(found.view(U8), memory.ptr)
    kernels = Kernels(context, _stores(helpers[0], 1), 1)
    kernels.write([memory.ptr, 1])
    graph = Graph(context, kernels, helpers, upload)
    for offset in (0, 8):
        graph.launch([memory.ptr + offset, 0])
    context.download(memory.ptr, found)
    return not found.any()
