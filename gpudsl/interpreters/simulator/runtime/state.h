// The state of the one launch in progress, and how it stops with a fault.
#pragma once
#include <stdarg.h>
#include <stdio.h>

#include "fiber.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define CALLER __builtin_return_address(0)

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

constexpr u32 kWarp = 32, kMostThreads = 1024;
// A kernel's frames may fill half. No frame is over a quarter, so the hooks always have room.
constexpr u64 kStackBytes = 512 << 10;

// These four are mirrored in native.py.
enum Status { kDone, kPaused, kFaulted, kOutOfMemory, kRefine };
enum Kind : u64 { kReadOnly, kWritable, kShared };
struct Argument {
  char* data;  // For a shared array there is none, and this is its alignment.
  u64 size, element;
  Kind kind;
  const char* name;
};
struct Launch {
  void (*entry)(void**);
  u64 blocks, threads, flush, most_steps, count;
  Argument arguments[];
};

// Where a thread waits. Threads have converged when they wait at one site, in the same iteration.
struct Site {
  int line;
  const char* name;
};

static struct {
  const Launch* launch;
  u32 block, thread;
  char* stack;  // The low end of the running thread's.
  u64 iteration;  // A hash of its iteration number in each `for` that it is in.
  void *host, *paused;
  Status status;
  // A fault's line is known either outright or from an address in the kernel's code.
  char message[1024];
  int line;
  void* code;
} now;

static void return_to_host(Status status) {
  now.status = status;
  sim_switch(&now.paused, now.host);
}

// Abandons the launch. Fibers hold nothing that needs to be released.
[[noreturn]] static void stop(Status status) {
  return_to_host(status);
  __builtin_unreachable();
}

[[noreturn]] __attribute__((cold, format(printf, 4, 5))) static void fault(
    void* code, int line, const char* kind, const char* format, ...) {
  int used = snprintf(now.message, sizeof now.message, "%s\nblock %u, thread %u ", kind, now.block,
                      now.thread);
  va_list values;
  va_start(values, format);
  vsnprintf(now.message + used, sizeof now.message - used, format, values);
  va_end(values);
  now.code = code;
  now.line = line;
  stop(kFaulted);
}
