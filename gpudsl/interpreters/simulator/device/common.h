// What the two languages share. No standard header is included, which keeps a build quick.
#pragma once

#define SIM_INLINE inline __attribute__((always_inline))
#define SIM_JOIN_(a, b) a##b
#define SIM_JOIN(a, b) SIM_JOIN_(a, b)
// A keyword that needs more than a fixed macro takes the next definition generated for the text.
#define SIM_NEXT SIM_JOIN(SIM_KEYWORD_, __COUNTER__)
#define SIM_SITE(name) ({ static SimSite sim_site = {__LINE__, name}; &sim_site; })

typedef __SIZE_TYPE__ size_t;
struct SimSite {
  int line;
  const char* name;
};

enum SimUpdate : unsigned { sim_add, sim_min, sim_max };

extern "C" {
unsigned sim_thread(), sim_block(), sim_threads(), sim_blocks();
void* sim_address(unsigned argument);
bool sim_step(int line), sim_iterate(int line);
unsigned long sim_enter_loop();
void sim_leave_loop(unsigned long* outer);
void sim_barrier(const SimSite*, unsigned fences), sim_warp_barrier(const SimSite*, unsigned fences);
unsigned sim_ballot(const SimSite*, unsigned mask, bool value);
unsigned long sim_atomic(void*, unsigned size, bool is_signed, SimUpdate, unsigned long value);
void sim_copy_vector(void* to, const void* from, size_t size);
unsigned long sim_shuffle(const SimSite*, unsigned mask, unsigned long value, unsigned source);
float sim_from_half(unsigned short);
unsigned short sim_to_half(float);

// A compiler may turn a copy into a call of these, and count on the sanitizer to intercept it.
void *__tsan_memcpy(void*, const void*, size_t), *__tsan_memset(void*, int, size_t);
__attribute__((visibility("hidden"))) void* memcpy(void* to, const void* from, size_t size) {
  return __tsan_memcpy(to, from, size);
}
__attribute__((visibility("hidden"))) void* memmove(void* to, const void* from, size_t size) {
  return __tsan_memcpy(to, from, size);
}
__attribute__((visibility("hidden"))) void* memset(void* to, int byte, size_t size) {
  return __tsan_memset(to, byte, size);
}
}

// Vectors copy themselves, because the sanitizer loses the alignment of a struct's copy, and g++
// does not see one that is a call's argument or result at all.
#define SIM_COPIES(Vector)                                                                 \
  Vector() = default;                                                                      \
  SIM_INLINE Vector(const Vector& other) { sim_copy_vector(this, &other, sizeof other); } \
  SIM_INLINE Vector& operator=(const Vector& other) {                                      \
    return sim_copy_vector(this, &other, sizeof other), *this;                             \
  }

template <class T>
struct alignas(2 * sizeof(T)) SimVector2 {
  T x, y;
  SIM_COPIES(SimVector2)
  SIM_INLINE SimVector2(T x, T y) : x(x), y(y) {}
};

template <class T>
struct alignas(4 * sizeof(T)) SimVector4 {
  T x, y, z, w;
  SIM_COPIES(SimVector4)
  SIM_INLINE SimVector4(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
};

#define SIM_VECTORS(name, T) \
  typedef SimVector2<T> name##2; \
  typedef SimVector4<T> name##4;
SIM_VECTORS(uchar, unsigned char)
SIM_VECTORS(ushort, unsigned short)
SIM_VECTORS(int, int)
SIM_VECTORS(uint, unsigned)
SIM_VECTORS(float, float)

template <class T>
T sim_shuffle_from(const SimSite* site, unsigned mask, T value, unsigned source) {
  if constexpr (sizeof(T) == 8) {
    auto bits = sim_shuffle(site, mask, __builtin_bit_cast(unsigned long, value), source);
    return __builtin_bit_cast(T, bits);
  } else if constexpr (sizeof(T) == 4) {
    unsigned bits = sim_shuffle(site, mask, __builtin_bit_cast(unsigned, value), source);
    return __builtin_bit_cast(T, bits);
  } else {
    return sim_shuffle(site, mask, value, source);
  }
}

template <class T>
SIM_INLINE T sim_update(T* address, SimUpdate operation, T value) {
  return sim_atomic(address, sizeof(T), T(-1) < 0, operation, value);
}

// The compiler's built-in may call a library, and none is linked.
SIM_INLINE unsigned sim_popcount(unsigned x) {
  x -= x >> 1 & 0x55555555u;
  x = (x & 0x33333333u) + (x >> 2 & 0x33333333u);
  return ((x + (x >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24;
}

#define SIM_LANE (sim_thread() % 32)
// A lane with nothing that far above it keeps its own value.
SIM_INLINE unsigned sim_lane_above(unsigned delta) {
  return SIM_LANE + delta < 32 ? SIM_LANE + delta : SIM_LANE;
}

// Every loop reports its iterations, so that an endless one can be stopped. A `for` also reports
// its start and end, so that threads in different iterations can be told apart. The outer loop is
// only a scope: nothing else may follow `#pragma unroll`.
#define for(...)                                                                            \
  for (unsigned long sim_outer __attribute__((cleanup(sim_leave_loop))) = sim_enter_loop(), \
       sim_once = 1; sim_once; sim_once = 0)                                                \
    for (__VA_ARGS__) if (sim_iterate(__LINE__)) {} else
#define while(...) while (sim_step(__LINE__), (__VA_ARGS__))
#define goto if (sim_step(__LINE__)) {} else goto
