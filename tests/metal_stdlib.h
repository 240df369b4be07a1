// The declarations of Metal's library that generated kernels may use, in C++ for OpenCL.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

// `kernel` and `constant` already mean the same there. Its other keywords are free in Metal.
#define device __global
#define threadgroup __local
#define thread __private
#define global global_
#define local local_
#define generic generic_
// OpenCL's own types of these names are not Metal's.
#define atomic_int atomic_int_
#define atomic_uint atomic_uint_

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

#define VECTORS(T)                                    \
  typedef T T##2 __attribute__((ext_vector_type(2))); \
  typedef T T##4 __attribute__((ext_vector_type(4))); \
  T##2 make_##T##2(T, T);                             \
  T##4 make_##T##4(T, T, T, T);
VECTORS(uint) VECTORS(ulong) VECTORS(float)
#define uint2(...) make_uint2(__VA_ARGS__)
#define uint4(...) make_uint4(__VA_ARGS__)
#define ulong2(...) make_ulong2(__VA_ARGS__)
#define float2(...) make_float2(__VA_ARGS__)
#define float4(...) make_float4(__VA_ARGS__)

template <class To, class From>
To as_type(From x) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  return To();
}

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
mem_flags operator|(mem_flags, mem_flags);
void threadgroup_barrier(mem_flags);
void simdgroup_barrier(mem_flags);

// Each has all its overloads, so that a call that is ambiguous in Metal is ambiguous here.
#define SHUFFLE(T) T simd_shuffle(T, ushort), simd_shuffle_xor(T, ushort);
SHUFFLE(char) SHUFFLE(uchar) SHUFFLE(short) SHUFFLE(ushort) SHUFFLE(int) SHUFFLE(uint)
SHUFFLE(half) SHUFFLE(float)
void simd_shuffle(bool, ushort) = delete;
void simd_shuffle_xor(bool, ushort) = delete;
char popcount(char); uchar popcount(uchar); short popcount(short); ushort popcount(ushort);
int popcount(int); uint popcount(uint); long popcount(long); ulong popcount(ulong);
#define MATH(T)                                                         \
  T fabs(T), floor(T), ceil(T), trunc(T), rint(T), sqrt(T), fma(T, T, T); \
  T fmod(T, T), fmin(T, T), fmax(T, T), copysign(T, T), divide(T, T);
MATH(half) MATH(float)
namespace precise { MATH(float) }
namespace fast { MATH(float) }

struct simd_vote {
  typedef ulong vote_t;
  explicit operator vote_t() const;
};
const thread simd_vote& simd_ballot(bool);  // A temporary would have no address space.

// Only 32-bit integers have these operations on every GPU, and only with this order.
enum memory_order { memory_order_relaxed };
// Metal 2.3 promises only these names, and not `atomic<T>`.
struct atomic_int;
struct atomic_uint;
#define FETCH(name, space, T) \
  T atomic_fetch_##name##_explicit(volatile space atomic_##T*, T, memory_order);
#define ATOMICS(space, T) FETCH(add, space, T) FETCH(min, space, T) FETCH(max, space, T)
ATOMICS(device, int) ATOMICS(device, uint) ATOMICS(threadgroup, int) ATOMICS(threadgroup, uint)

// As opaque as a class, whose constructors would need the generic address space.
enum class simdgroup_float8x8;
template <class T, int columns, int rows = columns>
simdgroup_float8x8 make_filled_simdgroup_matrix(T);
#define MOVES(space)                                                                          \
  void simdgroup_load(simdgroup_float8x8&, const space float*, ulong = 8, ulong2 = 0, bool = 0); \
  void simdgroup_store(simdgroup_float8x8, space float*, ulong = 8, ulong2 = 0, bool = 0);
MOVES(device) MOVES(threadgroup)
void simdgroup_multiply_accumulate(simdgroup_float8x8&, simdgroup_float8x8, simdgroup_float8x8,
                                   simdgroup_float8x8);

}  // namespace metal

#undef VECTORS
#undef SHUFFLE
#undef MATH
#undef FETCH
#undef ATOMICS
#undef MOVES
