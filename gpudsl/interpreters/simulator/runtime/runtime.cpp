// The runtime's entry points: for Python, for the device headers, and for the compiler's hooks.
#include "collectives.h"
#include "updates.h"

// For Python, which makes one launch at a time.

static void begin(void (*grid)()) {
  release_memory();
  now.paused = new_fiber(top_of(kMostThreads), grid);
}

EXPORT int sim_resume() {
  FloatMode mode = exchange_float_mode(now.launch->flush ? kFlushing : kExact);
  sim_switch(&now.host, now.paused);
  exchange_float_mode(mode);
  if (now.status == kRefine) return begin(run_grid<true>), kPaused;
  if (now.status != kPaused) release_memory();
  return now.status;
}

EXPORT int sim_start(const Launch* launch) {
  if (!scheduler.stacks) scheduler.stacks = map_pages((kMostThreads + 1) * kStackBytes, false);
  if (!scheduler.stacks) return kOutOfMemory;
  now.launch = launch;
  begin(run_grid<false>);
  return sim_resume();
}

EXPORT void sim_abandon() { release_memory(); }
EXPORT const char* sim_fault_message() { return now.message; }
EXPORT int sim_fault_line() { return now.line; }

EXPORT u64 sim_fault_offset() {
  Dl_info file;
  if (!now.code || !dladdr(now.code, &file)) return 0;
  return static_cast<char*>(now.code) - static_cast<char*>(file.dli_fbase);
}

// For the device headers.

EXPORT u32 sim_thread() { return now.thread; }
EXPORT u32 sim_block() { return now.block; }
EXPORT u32 sim_threads() { return now.launch->threads; }
EXPORT u32 sim_blocks() { return now.launch->blocks; }
EXPORT void* sim_address(u32 argument) { return memory.addresses[argument]; }
EXPORT bool sim_step(int line) { return step(line), false; }
EXPORT bool sim_iterate(int line) { return ++now.iteration, step(line), false; }
EXPORT void sim_leave_loop(u64* outer) { now.iteration = *outer; }

EXPORT u64 sim_enter_loop() {
  u64 outer = now.iteration;
  now.iteration *= 0x9e3779b97f4a7c15;
  return outer;
}

EXPORT void sim_barrier(const Site* site, u32 fences) {
  scheduler.threads[now.thread].fences = fences;
  wait(kAtBarrier, site);
}

EXPORT void sim_copy_vector(void* to, const void* from, u64 size) {
  check<kRead>(CALLER, from, size, size);
  check<kWrite>(CALLER, to, size, size);
  memmove(to, from, size);
}

// For -fsanitize=thread, which calls these before each access. Its own library is never linked.

#define HOOK(name, use, size, alignment) \
  EXPORT void __tsan_##name##size(void* address) { check<use>(CALLER, address, size, alignment); }
#define HOOKS(size)                      \
  HOOK(read, kRead, size, size)          \
  HOOK(write, kWrite, size, size)        \
  HOOK(unaligned_read, kRead, size, 1)   \
  HOOK(unaligned_write, kWrite, size, 1)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

EXPORT void __tsan_read_range(void* address, u64 size) { check<kRead>(CALLER, address, size, 1); }
EXPORT void __tsan_write_range(void* address, u64 size) { check<kWrite>(CALLER, address, size, 1); }

EXPORT void* __tsan_memmove(void* to, const void* from, u64 size) {
  check<kRead>(CALLER, from, size, 1);
  check<kWrite>(CALLER, to, size, 1);
  return memmove(to, from, size);
}

EXPORT void* __tsan_memcpy(void* to, const void* from, u64 size) {
  check<kRead>(CALLER, from, size, 1);
  check<kWrite>(CALLER, to, size, 1);
  return memmove(to, from, size);
}

EXPORT void* __tsan_memset(void* to, int byte, u64 size) {
  check<kWrite>(CALLER, to, size, 1);
  return memset(to, byte, size);
}

EXPORT void __tsan_init() {}
EXPORT void __tsan_func_exit() {}
EXPORT void __tsan_func_entry(void*) {
  if (static_cast<char*>(__builtin_frame_address(0)) < now.stack + kStackBytes / 2) {
    fault(CALLER, 0, "stack overflow", "has filled its stack");
  }
}

// For the checks of -fsanitize=undefined that stand between a kernel and a crash.

struct Location {
  const char* file;
  u32 line, column;
};

EXPORT void __ubsan_handle_divrem_overflow(const Location* where) {
  fault(nullptr, where->line, "undefined division", "divides by 0, or the least integer by -1");
}

EXPORT void __ubsan_handle_out_of_bounds(const Location* where) {
  fault(nullptr, where->line, "out-of-bounds access", "indexes an array outside its bounds");
}

// Asking for the check of division brings these too. They wrap, as on a GPU.
EXPORT void __ubsan_handle_add_overflow() {}
EXPORT void __ubsan_handle_sub_overflow() {}
EXPORT void __ubsan_handle_mul_overflow() {}
EXPORT void __ubsan_handle_negate_overflow() {}
