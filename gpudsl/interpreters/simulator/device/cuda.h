// The part of CUDA C++ that the simulator knows.
#include "common.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) alignas(n)
#define __shared__ SIM_NEXT

// The generated definition does the instruction's work, and the operands after it are dropped.
#define asm SIM_NEXT
#define __asm__ SIM_NEXT
#define SIM_DROP(...)
#define volatile(...)
#define __volatile__(...)

struct SimIndex {
  unsigned x, y, z;
};
#define threadIdx (SimIndex{sim_thread(), 0, 0})
#define blockIdx (SimIndex{sim_block(), 0, 0})
#define blockDim (SimIndex{sim_threads(), 1, 1})
#define gridDim (SimIndex{sim_blocks(), 1, 1})
constexpr int warpSize = 32;

#define __syncthreads() sim_barrier(SIM_SITE("__syncthreads"), 3)
#define __shfl_sync(mask, value, lane) \
  sim_shuffle_from(SIM_SITE("__shfl_sync"), mask, value, unsigned(lane) % 32)
#define __shfl_xor_sync(mask, value, bits) \
  sim_shuffle_from(SIM_SITE("__shfl_xor_sync"), mask, value, SIM_LANE ^ (bits))
#define __shfl_down_sync(mask, value, delta) \
  sim_shuffle_from(SIM_SITE("__shfl_down_sync"), mask, value, sim_lane_above(delta))
#define __syncwarp() sim_warp_barrier(SIM_SITE("__syncwarp"), 3)
#define __ballot_sync(mask, value) sim_ballot(SIM_SITE("__ballot_sync"), mask, value)
#define __trap() (*(char* volatile*)0 = 0)
#define __popc(x) int(sim_popcount(x))

#define SIM_ATOMIC(name, operation, T) \
  SIM_INLINE T name(T* address, T value) { return sim_update(address, operation, value); }
#define SIM_ATOMICS(T) \
  SIM_ATOMIC(atomicAdd, sim_add, T) SIM_ATOMIC(atomicMin, sim_min, T) SIM_ATOMIC(atomicMax, sim_max, T)
SIM_ATOMICS(int) SIM_ATOMICS(unsigned) SIM_ATOMICS(unsigned long long)

#define __cvta_generic_to_shared(pointer) size_t(pointer)
extern "C" {
void sim_ldmatrix(const SimSite*, bool transposed, unsigned address, unsigned* words);
void sim_copy_async(unsigned address, const void* from, unsigned size);
void sim_commit_copies(), sim_wait_for_copies(unsigned pending);
}

struct SimFragments {
  unsigned a[4], b[2];
  float c[4];
};
extern "C" void sim_mma(const SimSite*, bool bfloat, SimFragments*);

#define make_uchar2(...) uchar2(__VA_ARGS__)
#define make_uchar4(...) uchar4(__VA_ARGS__)
#define make_ushort2(...) ushort2(__VA_ARGS__)
#define make_ushort4(...) ushort4(__VA_ARGS__)
#define make_int2(...) int2(__VA_ARGS__)
#define make_int4(...) int4(__VA_ARGS__)
#define make_uint2(...) uint2(__VA_ARGS__)
#define make_uint4(...) uint4(__VA_ARGS__)
#define make_float2(...) float2(__VA_ARGS__)
#define make_float4(...) float4(__VA_ARGS__)

#define SIM_BITS(name, To, From) SIM_INLINE To name(From x) { return __builtin_bit_cast(To, x); }
SIM_BITS(__uint_as_float, float, unsigned)
SIM_BITS(__int_as_float, float, int)
SIM_BITS(__float_as_uint, unsigned, float)
SIM_BITS(__float_as_int, int, float)
SIM_BITS(__longlong_as_double, double, long long)
SIM_BITS(__double_as_longlong, long long, double)

// Only functions with one right answer, which the host therefore shares with a GPU.
#define SIM_MATH(name, floats, doubles, values)                                \
  static SIM_INLINE float name##f floats { return __builtin_##name##f values; } \
  static SIM_INLINE float name floats { return __builtin_##name##f values; }    \
  static SIM_INLINE double name doubles { return __builtin_##name values; }
#define SIM_UNARY(name) SIM_MATH(name, (float x), (double x), (x))
#define SIM_BINARY(name) SIM_MATH(name, (float x, float y), (double x, double y), (x, y))
SIM_UNARY(sqrt) SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(trunc) SIM_UNARY(rint) SIM_UNARY(fabs)
SIM_BINARY(fmod) SIM_BINARY(copysign)
SIM_MATH(fma, (float x, float y, float z), (double x, double y, double z), (x, y, z))

// As PTX's min and max: a NaN operand is ignored, and -0 is less than +0.
template <class T>
SIM_INLINE T min(T a, T b) {
  return b < a || a != a || (a == b && __builtin_signbit(double(b))) ? b : a;
}
template <class T>
SIM_INLINE T max(T a, T b) {
  return b > a || a != a || (a == b && __builtin_signbit(double(a))) ? b : a;
}
#define fminf(...) min<float>(__VA_ARGS__)
#define fmaxf(...) max<float>(__VA_ARGS__)
#define fmin(...) min(__VA_ARGS__)
#define fmax(...) max(__VA_ARGS__)

// For `extern`. These are the host's, so their last bits may differ from a GPU's.
SIM_UNARY(acos) SIM_UNARY(acosh) SIM_UNARY(asin) SIM_UNARY(asinh) SIM_UNARY(atan) SIM_UNARY(atanh)
SIM_UNARY(cbrt) SIM_UNARY(cos) SIM_UNARY(cosh) SIM_UNARY(erf) SIM_UNARY(erfc) SIM_UNARY(exp)
SIM_UNARY(exp2) SIM_UNARY(expm1) SIM_UNARY(lgamma) SIM_UNARY(log) SIM_UNARY(log10) SIM_UNARY(log1p)
SIM_UNARY(log2) SIM_UNARY(logb) SIM_UNARY(nearbyint) SIM_UNARY(round) SIM_UNARY(sin) SIM_UNARY(sinh)
SIM_UNARY(tan) SIM_UNARY(tanh) SIM_UNARY(tgamma)
SIM_BINARY(atan2) SIM_BINARY(fdim) SIM_BINARY(hypot) SIM_BINARY(nextafter) SIM_BINARY(pow)
SIM_BINARY(remainder)
SIM_MATH(ldexp, (float x, int n), (double x, int n), (x, n))
extern "C" {
double j0(double), j1(double), jn(int, double), y0(double), y1(double), yn(int, double);
int printf(const char*, ...), fflush(void*);
}
#define printf(...) (printf(__VA_ARGS__), fflush(0))

// The handle of a graph's node is the address of its parameters, which are no kernel's memory.
extern "C" inline __attribute__((noinline, no_sanitize("thread"))) int cudaGraphKernelNodeSetParam(
    void* node, unsigned long long offset, const void* value, unsigned long long size) {
  if ((unsigned long long)node % 8) return 1;  // It is no handle.
  for (unsigned long long i = 0; i < size; i++)
    ((volatile char*)node)[offset + i] = ((const char*)value)[i];
  return 0;
}
