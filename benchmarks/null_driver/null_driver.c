// CUDA's driver, runtime and BLAS for a machine with two H100s that do nothing.
//
// Only the calls that must answer are here. Each other one is a generated stub that succeeds.
// Device memory is mere addresses, and reads as zeros. With NULL_DRIVER_LOG set, each call is a
// line in that file.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cuda.h>
#include <driver_types.h>

// cuda.h renames these to their latest versions, but the bindings ask for the plain names.
#undef cuGetProcAddress
#undef cuGraphAddKernelNode
#undef cuGraphInstantiate
#undef cuMemcpyDtoHAsync
#undef cuMemcpyHtoDAsync

enum { DEVICES = 2, ALIGNMENT = 512 };
typedef unsigned long long word;

static FILE* log_file;
static int version = CUDA_VERSION;
static __thread word current;  // 1 + the device whose context is current, or 0.
static word next_handle = 0x100, next_address = 1ull << 40;
static char has_context[DEVICES];

__attribute__((constructor)) static void start(void) {
  if (getenv("NULL_DRIVER_LOG")) setlinebuf(log_file = fopen(getenv("NULL_DRIVER_LOG"), "a"));
  if (getenv("NULL_DRIVER_VERSION")) version = atoi(getenv("NULL_DRIVER_VERSION"));
}

__attribute__((visibility("hidden"))) int note(const char* name, const char* format, ...) {
  if (!log_file) return 0;
  va_list rest;
  va_start(rest, format);
  flockfile(log_file);
  fprintf(log_file, "%s ", name);
  vfprintf(log_file, format, rest);
  fputc('\n', log_file);
  funlockfile(log_file);
  va_end(rest);
  return 0;
}
#define NOTE(...) note(__func__, __VA_ARGS__)

static word context_of(int device) {
  if (!has_context[device]) note("context", "%d", device);
  has_context[device] = 1;
  return device + 1;
}

// With no context current, the runtime makes one on device 0.
static void need_context(void) { current = current ? current : context_of(0); }

static int new_handle(const char* name, void* out) {
  return note(name, "%llu", *(word*)out = __sync_add_and_fetch(&next_handle, 1));
}

CUresult cuGetProcAddress_v2(const char* name, void** out, int wanted, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  static void* self;
  if (!self) self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *out = dlsym(self, name);
  if (status) *status = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return 0;
}

// NVRTC asks for private functions of the driver, and does without them.
CUresult cuGetExportTable(const void** out, const CUuuid* id) { return CUDA_ERROR_NOT_FOUND; }
CUresult cuDriverGetVersion(int* out) { return *out = version, 0; }
CUresult cuDeviceGet(CUdevice* out, int device) { return *out = device, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  return *out = (CUcontext)context_of(device), NOTE("%d", device);
}
CUresult cuCtxGetCurrent(CUcontext* out) { return *out = (CUcontext)current, NOTE(""); }
CUresult cuCtxSetCurrent(CUcontext context) { return NOTE("%llu", current = (word)context); }
CUresult cuCtxGetLimit(size_t* out, CUlimit limit) { return *out = 1024, NOTE("%d", limit); }
CUresult cuModuleLoad(CUmodule* out, const char* path) { return new_handle(__func__, out); }
CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : new_handle(__func__, out);
}
CUresult cuModuleUnload(CUmodule module) { return NOTE("%llu", (word)module); }
CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  return new_handle(__func__, out);
}
CUresult cuEventCreate(CUevent* out, unsigned flags) { return new_handle(__func__, out); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return NOTE("%llu %llu", (word)stream, (word)event);
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return NOTE("%llu %llu", (word)stream, (word)event);
}
// With NULL_DRIVER_SLOW set, work is unfinished whenever the host asks.
CUresult cuEventQuery(CUevent event) {
  return NOTE(""), getenv("NULL_DRIVER_SLOW") ? CUDA_ERROR_NOT_READY : 0;
}
CUresult cuMemHostAlloc(void** out, size_t size, unsigned flags) {
  return *out = malloc(size), NOTE("%zu", size);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return NOTE("%llu %zu", (word)stream, size);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return memset(to, 0, size), NOTE("%llu %zu", (word)stream, size);
}

// A launch logs the first word of its first two parameters, which every kernel here has.
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned gy, unsigned gz,
                        unsigned threads, unsigned by, unsigned bz, unsigned shared,
                        CUstream stream, void** parameters, void** extra) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  word** words = (word**)parameters;
  return NOTE("%llu %u %u %llu %llu", (word)stream, blocks * gy * gz, threads * by * bz,
              *words[0], *words[1]);
}

CUresult cuGraphCreate(CUgraph* out, unsigned flags) { return new_handle(__func__, out); }
CUresult cuGraphAddKernelNode(CUgraphNode* out, CUgraph graph, const CUgraphNode* after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* node) {
  *out = (CUgraphNode)__sync_add_and_fetch(&next_handle, 1);
  return NOTE("%llu %llu %u %u %llu", (word)*out, count ? (word)after[0] : 0,
              node->gridDimX * node->gridDimY * node->gridDimZ,
              node->blockDimX * node->blockDimY * node->blockDimZ, *(word*)node->kernelParams[0]);
}
CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID attribute,
                                       const CUkernelNodeAttrValue* value) {
  return NOTE("%d %d", attribute, value->deviceUpdatableKernelNode.deviceUpdatable);
}
CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, CUkernelNodeAttrID attribute,
                                       CUkernelNodeAttrValue* value) {
  value->deviceUpdatableKernelNode.devNode = (CUgraphDeviceNode)node;
  return NOTE("%d", attribute);
}
int cuGraphInstantiateWithFlags_(CUgraphExec* out) __asm__("cuGraphInstantiateWithFlags");
int cuGraphInstantiateWithFlags_(CUgraphExec* out) { return new_handle("cuGraphInstantiate", out); }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) { return NOTE("%llu", (word)stream); }

int cudaDriverGetVersion(int* out) { return *out = version, 0; }
int cudaRuntimeGetVersion(int* out) { return *out = CUDA_VERSION, 0; }
int cudaGetDeviceCount(int* out) {
  return *out = DEVICES, version / 1000 < CUDA_VERSION / 1000 ? cudaErrorInsufficientDriver : 0;
}
int cudaGetDevice(int* out) { return *out = current ? current - 1 : 0, NOTE(""); }
int cudaSetDevice(int device) { return current = context_of(device), NOTE("%d", device); }
int cudaGetDeviceProperties(struct cudaDeviceProp* out, int device) {
  *out = (struct cudaDeviceProp){.name = "null H100", .major = 9, .multiProcessorCount = 132,
                                 .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
                                 .maxGridSize = {0x7fffffff, 65535, 65535}};
  return NOTE("%d", device);
}
int cudaDeviceGetAttribute(int* out, int attribute, int device) {
  return *out = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0, NOTE("%d", attribute);
}
int cudaMalloc(word* out, size_t size) {
  need_context();
  *out = __sync_fetch_and_add(&next_address, (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
  return NOTE("%llu %zu", *out, size);
}
int cudaFree(void* address) { return need_context(), NOTE("%llu", (word)address); }
int cudaHostAlloc(void** out, size_t size) {
  return need_context(), *out = malloc(size), NOTE("%zu", size);
}
int cudaPointerGetAttributes(struct cudaPointerAttributes* out, const void* address) {
  *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeDevice};
  return NOTE("");
}
int cudaStreamCreateWithPriority(word* out, unsigned flags) {
  need_context();
  return NOTE("%llu %u", *out = __sync_add_and_fetch(&next_handle, 1), flags);
}
int cudaStreamIsCapturing(void* stream, int* out) { return *out = 0, NOTE(""); }
int cudaEventCreateWithFlags(void* out) { return need_context(), new_handle(__func__, out); }
int cudaEventRecord(void* event, word stream) { return need_context(), NOTE("%llu", stream); }
int cudaStreamWaitEvent(word stream) { return need_context(), NOTE("%llu", stream); }

int cublasCreate_v2(void* out) { return new_handle(__func__, out); }
int cublasSetStream_v2(word handle, word stream) { return NOTE("%llu %llu", stream, handle); }
