// Writes that are not plain stores: atomic updates, and asynchronous copies to shared memory.
#pragma once
#include "scheduler.h"

// Mirrored in device/common.h.
enum Update : u32 { kAdd, kMin, kMax };

template <class T>
static u64 update(void* address, Update operation, T value) {
  T old = *static_cast<T*>(address);
  T chosen = (operation == kMin) == (value < old) ? value : old;
  *static_cast<T*>(address) = operation == kAdd ? static_cast<T>(u64(old) + u64(value)) : chosen;
  return old;
}

EXPORT u64 sim_atomic(void* address, u32 size, bool is_signed, Update operation, u64 value) {
  check<kUpdate>(CALLER, address, size, size);
  if (size == 8) {
    return is_signed ? update<int64_t>(address, operation, value)
                     : update<u64>(address, operation, value);
  }
  return is_signed ? update<int>(address, operation, value) : update<u32>(address, operation, value);
}

// cp.async. The bytes arrive at once, and any access to them is a race until their thread has waited.
constexpr u32 kCopyBytes = 16, kMostCopies = 256;

static struct {
  char* to;
  u32 group;
} copies[kMostThreads][kMostCopies];

EXPORT void sim_copy_async(u32 address, const void* from, u32 size) {
  Thread& thread = scheduler.threads[now.thread];
  if (thread.copies == kMostCopies) {
    fault(CALLER, 0, "too many copies", "has %u asynchronous copies in flight", kMostCopies);
  }
  if (size > kCopyBytes) fault(CALLER, 0, "out-of-bounds access", "copies %u bytes into 16", size);
  char* to = shared_address(CALLER, address);
  // The manual does not promise that a source of no bytes may be anywhere.
  check<kRead>(CALLER, from, size, kCopyBytes);
  check<kWrite>(CALLER, to, kCopyBytes, kCopyBytes);
  memset(to, 0, kCopyBytes), memcpy(to, from, size);
  restamp(to, kCopyBytes, kInFlight);
  copies[now.thread][thread.copies++] = {to, thread.groups};
}

EXPORT void sim_commit_copies() { ++scheduler.threads[now.thread].groups; }

EXPORT void sim_wait_for_copies(u32 pending) {
  Thread& thread = scheduler.threads[now.thread];
  u32 kept = 0;
  for (u32 i = 0; i < thread.copies; ++i) {
    auto copy = copies[now.thread][i];
    if (copy.group + pending < thread.groups) restamp(copy.to, kCopyBytes, 0);
    else copies[now.thread][kept++] = copy;
  }
  thread.copies = kept;
}
