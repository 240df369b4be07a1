// The part of the Metal Shading Language that the simulator knows.
#include "common.h"

#define kernel
#define device
#define thread
#define constant const
#define threadgroup SIM_NEXT

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;
typedef unsigned long ulong;
typedef SimVector2<ulong> ulong2;

// Only for conversions: arithmetic on it would be done in float, so it does not compile.
class half {
  ushort bits;

 public:
  half() = default;
  SIM_INLINE explicit half(float x) : bits(sim_to_half(x)) {}
  SIM_INLINE explicit operator float() const { return sim_from_half(bits); }
};

template <class To, class From>
SIM_INLINE To as_type(From x) {
  return __builtin_bit_cast(To, x);
}

extern "C" {
void sim_multiply(const SimSite*, void* d, const void* a, const void* b, const void* c);
void sim_move_tile(const SimSite*, bool store, const void* matrix, const float* corner, ulong pitch,
                   bool transposed);
}

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
SIM_INLINE void sim_fence(const SimSite* site, mem_flags flags) { sim_barrier(site, uint(flags)); }
#define threadgroup_barrier(flags) sim_fence(SIM_SITE("threadgroup_barrier"), flags)
SIM_INLINE void sim_simd_fence(const SimSite* site, mem_flags flags) {
  sim_warp_barrier(site, uint(flags));
}
#define simdgroup_barrier(flags) sim_simd_fence(SIM_SITE("simdgroup_barrier"), flags)

struct simd_vote {
  typedef ulong vote_t;
  vote_t bits;
  SIM_INLINE explicit operator vote_t() const { return bits; }
};
#define simd_ballot(value) simd_vote{sim_ballot(SIM_SITE("simd_ballot"), ~0u, value)}
SIM_INLINE uint popcount(uint x) { return sim_popcount(x); }

enum memory_order { memory_order_relaxed };
template <class T>
struct atomic {
  static_assert(sizeof(T) == 4, "not every GPU has atomics of 64 bits");
  T value;
};
typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
#define SIM_ATOMIC(name)                                                                      \
  template <class T>                                                                          \
  SIM_INLINE T atomic_fetch_##name##_explicit(atomic<T>* address, T value, memory_order) { \
    return sim_update((T*)address, sim_##name, value);                                        \
  }
SIM_ATOMIC(add) SIM_ATOMIC(min) SIM_ATOMIC(max)

template <class T>
SIM_INLINE T sim_simd(const SimSite* site, T value, uint source) {
  static_assert(sizeof(T) <= 4, "Metal has no shuffle of a 64-bit value");
  return sim_shuffle_from(site, ~0u, value, source);
}
#define simd_shuffle(value, lane) sim_simd(SIM_SITE("simd_shuffle"), value, lane)
#define simd_shuffle_xor(value, bits) \
  sim_simd(SIM_SITE("simd_shuffle_xor"), value, SIM_LANE ^ (bits))
#define simd_shuffle_down(value, delta) \
  sim_simd(SIM_SITE("simd_shuffle_down"), value, sim_lane_above(delta))

template <class T, int columns, int rows = columns>
class simdgroup_matrix;

template <>
class simdgroup_matrix<float, 8, 8> {
  float elements[2];

 public:
  simdgroup_matrix() : simdgroup_matrix(__builtin_nanf(""), this) {}
  simdgroup_matrix(float value, void*) : elements{value, value} {}
};
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;

template <class T, int columns, int rows = columns>
simdgroup_matrix<T, columns, rows> make_filled_simdgroup_matrix(T value) {
  return {value, nullptr};
}

#define SIM_MOVE(name, store, Matrix, Pointer)                                               \
  SIM_INLINE void name(const SimSite* site, Matrix matrix, Pointer data, ulong pitch = 8,    \
                       const ulong2& origin = ulong2(0, 0), bool transposed = false) {       \
    sim_move_tile(site, store, &matrix, data + origin.y * pitch + origin.x, pitch, transposed); \
  }
SIM_MOVE(sim_load, false, simdgroup_float8x8&, const float*)
SIM_MOVE(sim_store, true, const simdgroup_float8x8&, float*)
SIM_INLINE void sim_product(const SimSite* site, simdgroup_float8x8& d, const simdgroup_float8x8& a,
                            const simdgroup_float8x8& b, const simdgroup_float8x8& c) {
  sim_multiply(site, &d, &a, &b, &c);
}
#define simdgroup_load(...) sim_load(SIM_SITE("simdgroup_load"), __VA_ARGS__)
#define simdgroup_store(...) sim_store(SIM_SITE("simdgroup_store"), __VA_ARGS__)
#define simdgroup_multiply_accumulate(...) \
  sim_product(SIM_SITE("simdgroup_multiply_accumulate"), __VA_ARGS__)

// Only functions with one right answer, which the host therefore shares with a GPU.
#define SIM_UNARY(name) SIM_INLINE float name(float x) { return __builtin_##name##f(x); }
#define SIM_BINARY(name) \
  SIM_INLINE float name(float x, float y) { return __builtin_##name##f(x, y); }
SIM_UNARY(sqrt) SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(trunc) SIM_UNARY(rint) SIM_UNARY(fabs)
SIM_BINARY(fmod) SIM_BINARY(copysign) SIM_BINARY(fmin) SIM_BINARY(fmax)
SIM_INLINE float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
SIM_INLINE float divide(float x, float y) { return x / y; }

template <class T> SIM_INLINE T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> SIM_INLINE T max(T a, T b) { return b > a || a != a ? b : a; }

namespace precise {
using metal::divide, metal::fma, metal::fmod, metal::sqrt;
}
namespace fast = precise;

}  // namespace metal
