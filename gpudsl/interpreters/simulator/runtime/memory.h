// Gives a kernel its memory, and checks each access to it.
//
// Buffers are copied into an arena with wide gaps between them. So an overrun does not land in a
// neighbour that the host placed next door, the buffer follows from the address by one look-up, and
// a launch that faults changes nothing.
//
// Each element that can be written has two stamps, of its last write and of a read. A stamp is a
// block, the number of barriers that it had passed, and a thread. Two accesses are ordered only when
// they are of one block, and either of one thread or on opposite sides of a barrier that both threads
// passed. That does not depend on the order in which the threads happen to run. Atomic updates race
// with plain accesses, and not with each other.
#pragma once
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "state.h"

// A stamp may stand for several threads of its warp, or for several warps. That of a write may be of
// atomic updates, or of an asynchronous copy that its thread has not waited for.
constexpr u64 kThreadBits = kMostThreads - 1, kManyThreads = 1 << 10, kManyWarps = 1 << 11;
constexpr u64 kAtomic = 1 << 12, kInFlight = 1 << 13, kPhase = 1 << 14;
constexpr int kBlockShift = 36;
constexpr u64 kChunk = 256 << 10, kWidestGap = 64 << 20, kMappedStamps = 4 << 20;
// An arena that is kept between launches, so that a small one makes no system call.
constexpr u64 kKeptBytes = 64 << 20;

// Arguments that overlap share a region.
struct Region {
  char* start;
  u64 size;
  u64 *writes, *reads;
  int shift;  // A stamp covers 1 << shift bytes.
  bool writable, shared, was_read, was_written;
  char* origin;
  const char* name;
};

static struct {
  char *arena, *kept;
  u64 span, count;
  Region *regions, **chunks;
  void** addresses;  // Of each argument.
  // The current stamp less its thread, and those at the block's start and at its last barriers.
  u64 clock, block_start;
  struct Fences {
    u64 global, shared;
  } block_fences, warp_fences[kMostThreads / kWarp];
} memory;

enum Use { kRead, kWrite, kUpdate };

// Huge pages take a sixth of the time to fault in, if most of them will be used.
static char* map_pages(u64 size, bool dense) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  madvise(pages, size, dense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  return static_cast<char*>(pages);
}

template <class T>
static T* zeroed(u64 count) {
  void* data = calloc(count + 1, sizeof(T));
  if (!data) stop(kOutOfMemory);
  return static_cast<T*>(data);
}

static u64 stamp_bytes(const Region& region) { return 16 * ((region.size >> region.shift) + 1); }

static void release_memory() {
  for (u64 i = 0; i < memory.count; ++i) {
    Region& region = memory.regions[i];
    if (stamp_bytes(region) < kMappedStamps) free(region.writes);
    else if (region.writes) munmap(region.writes, stamp_bytes(region));
  }
  free(memory.regions), free(memory.chunks), free(memory.addresses);
  if (memory.arena && memory.arena != memory.kept) munmap(memory.arena, memory.span);
  char* kept = memory.kept;
  memory = {};
  memory.kept = kept;
}

static u64 gap(const Region& region) {
  return kChunk + (region.size < kWidestGap ? region.size : kWidestGap);
}

static u64 room(const Region& region) { return (region.size + 2 * gap(region)) & -kChunk; }

static bool overlaps(const Region& region, const Argument& argument) {
  return argument.kind != kShared && !region.shared && region.size && argument.size &&
         argument.data < region.origin + region.size &&
         region.origin < argument.data + argument.size;
}

static Region* add_to_region(const Argument& argument, bool bytewise) {
  int shift = bytewise ? 0 : __builtin_ctzll(argument.element | 16);
  Region* region = memory.regions + memory.count;
  if (memory.count && overlaps(region[-1], argument)) {
    --region;
    u64 end = argument.data + argument.size - region->origin;
    if (end > region->size) region->size = end;
    if (shift < region->shift) region->shift = shift;
  } else {
    ++memory.count;
    region->origin = argument.data, region->size = argument.size, region->name = argument.name;
    region->shift = shift, region->shared = argument.kind == kShared;
  }
  region->writable |= argument.kind != kReadOnly;
  return region;
}

// With `bytewise` there are stamps for each byte, for a kernel that touches parts of elements.
static void prepare_memory(const Launch& launch, bool bytewise) {
  const Argument *arguments = launch.arguments, *order[launch.count + 1];
  Region* homes[launch.count + 1];
  memory.regions = zeroed<Region>(launch.count);
  memory.addresses = zeroed<void*>(launch.count);
  for (u64 i = 0; i < launch.count; ++i) {
    u64 j = i;
    for (; j && order[j - 1]->data > arguments[i].data; --j) order[j] = order[j - 1];
    order[j] = arguments + i;
  }
  for (u64 i = 0; i < launch.count; ++i) {
    homes[order[i] - arguments] = add_to_region(*order[i], bytewise);
  }

  u64 span = 0;
  for (u64 i = 0; i < memory.count; ++i) span += room(memory.regions[i]);
  if (!memory.kept) memory.kept = map_pages(kKeptBytes, false);
  memory.arena = span <= kKeptBytes ? memory.kept : map_pages(span, true);
  if (!memory.arena) stop(kOutOfMemory);
  memory.span = span;
  memory.chunks = zeroed<Region*>(span / kChunk);

  for (u64 i = 0, at = 0; i < memory.count; ++i) {
    Region& region = memory.regions[i];
    // It is as aligned as the original, or as a shared array is declared to be, and no more.
    u64 skew = reinterpret_cast<u64>(region.origin) % 256;
    region.start = memory.arena + at + ((room(region) - region.size) / 2 & -u64{256}) + skew;
    for (u64 end = at + room(region); at < end; at += kChunk) memory.chunks[at / kChunk] = &region;
    if (!region.shared) memcpy(region.start, region.origin, region.size);
    if (region.writable) {
      u64 bytes = stamp_bytes(region);
      void* stamps = bytes < kMappedStamps ? calloc(bytes, 1) : map_pages(bytes, true);
      if (!(region.writes = static_cast<u64*>(stamps))) stop(kOutOfMemory);
      region.reads = region.writes + bytes / 16;
    }
  }
  for (u64 i = 0; i < launch.count; ++i) {
    memory.addresses[i] = homes[i]->start + (arguments[i].data - homes[i]->origin);
  }
}

static void copy_back(const Launch& launch) {
  for (u64 i = 0; i < launch.count; ++i) {
    const Argument& argument = launch.arguments[i];
    char* copy = static_cast<char*>(memory.addresses[i]);
    if (argument.kind == kWritable && memory.chunks[(copy - memory.arena) / kChunk]->was_written) {
      memcpy(argument.data, copy, argument.size);
    }
  }
}

static void begin_block() {
  memory.clock = (now.block + u64{1}) << kBlockShift;
  memory.block_start = memory.block_fences.shared = memory.block_fences.global = memory.clock;
}

// False once the stamps have no room for another barrier.
static bool fence(decltype(memory.block_fences)& fences, bool global, bool shared) {
  memory.clock += kPhase;
  if (global) fences.global = memory.clock;
  if (shared) fences.shared = memory.clock;
  return memory.clock >> kBlockShift == memory.block_start >> kBlockShift;
}

[[noreturn]] __attribute__((cold)) static void bad_access(
    void* code, const char* kind, const Region& region, u64 offset, u64 size, bool write,
    const char* rest = "") {
  fault(code, 0, kind, "%s %llu bytes at offset %lld of %s (%llu bytes)%s",
        write ? "writes" : "reads", (unsigned long long)size, (long long)offset, region.name,
        (unsigned long long)region.size, rest);
}

[[noreturn]] __attribute__((cold)) static void race(
    void* code, const Region& region, u64 offset, u64 size, bool write, u64 other, bool wrote) {
  char rest[128];
  u32 block = (other >> kBlockShift) - 1, thread = other & kThreadBits;
  const char* did = !wrote ? "read" : other & kAtomic ? "updated atomically" : "wrote";
  if (block != now.block) {
    snprintf(rest, sizeof rest, ", which block %u, thread %u %s", block, thread, did);
  } else if (thread != now.thread) {
    snprintf(rest, sizeof rest, ", which thread %u %s with no barrier between", thread, did);
  } else {
    snprintf(rest, sizeof rest, ", which another thread %s with no barrier between", did);
  }
  bad_access(code, "data race", region, offset, size, write, rest);
}

// Outside the arena and its stack, a thread may only read the constants in its own code's file.
__attribute__((cold)) static void check_stray(void* code, const void* address, u64 size,
                                              bool write) {
  Dl_info data, kernel;
  if (!write && dladdr(address, &data) && dladdr(code, &kernel) &&
      data.dli_fbase == kernel.dli_fbase) {
    return;
  }
  fault(code, 0, "out-of-bounds access", "%s %llu bytes far outside every buffer",
        write ? "writes" : "reads", (unsigned long long)size);
}

static inline bool in_this_warp(u64 stamp) {
  return !(stamp & kManyWarps) && (stamp & kThreadBits) / kWarp == now.thread / kWarp;
}

static inline bool unordered(const Region& region, u64 stamp) {
  if (stamp < memory.block_start) return stamp && !region.shared;
  auto last = [&](const auto& fences) { return region.shared ? fences.shared : fences.global; };
  if (stamp < last(memory.block_fences)) return false;
  if ((stamp & (kManyWarps | kManyThreads | kThreadBits)) == now.thread) return false;
  return !in_this_warp(stamp) || stamp >= last(memory.warp_fences[now.thread / kWarp]);
}

// Makes `old` stand for an access now too: whatever races with either must race with the result.
static inline void merge_stamp(const Region& region, u64& old, u64 stamp) {
  if (!unordered(region, old)) old = stamp;
  else if (old >= memory.block_start) old = stamp | (in_this_warp(old) ? kManyThreads : kManyWarps);
}

template <Use use>
__attribute__((always_inline)) static inline void check(void* code, const void* pointer, u64 size,
                                                        u64 alignment) {
  constexpr bool write = use != kRead;
  u64 address = reinterpret_cast<u64>(pointer);
  u64 depth = address - reinterpret_cast<u64>(now.stack);
  if (depth < kStackBytes && size <= kStackBytes - depth) return;
  u64 at = address - reinterpret_cast<u64>(memory.arena);
  if (at >= memory.span) return check_stray(code, pointer, size, write);

  Region& region = *memory.chunks[at / kChunk];
  u64 offset = address - reinterpret_cast<u64>(region.start);
  if (offset > region.size || size > region.size - offset) {
    bad_access(code, "out-of-bounds access", region, offset, size, write);
  }
  if (address & (alignment - 1)) bad_access(code, "misaligned access", region, offset, size, write);
  if (!region.writable) {
    if (write) bad_access(code, "write to read-only memory", region, offset, size, write);
    return;
  }
  if ((offset | size) & ((1 << region.shift) - 1)) stop(kRefine);

  u64 stamp = memory.clock | now.thread;
  for (u64 i = offset >> region.shift, end = (offset + size) >> region.shift; i < end; ++i) {
    u64& written = region.writes[i];
    if (written & kInFlight && written >= memory.block_start) {
      bad_access(code, "data race", region, offset, size, write,
                 ", before the asynchronous copy to them has been waited for");
    }
    if (!(use == kUpdate && written & kAtomic) && unordered(region, written)) {
      race(code, region, offset, size, write, written, true);
    }
    if (use != kWrite && region.shared && written < memory.block_start) {
      bad_access(code, "uninitialised shared memory", region, offset, size, write);
    }
    // The test spares the pages of an output's read stamps from being touched at all.
    if (write && region.was_read && unordered(region, region.reads[i])) {
      race(code, region, offset, size, write, region.reads[i] & ~kAtomic, region.reads[i] & kAtomic);
    }
    if (use == kRead) merge_stamp(region, region.reads[i], stamp);
    if (use == kWrite) written = stamp;
    if (use == kUpdate) {
      // The store that this replaces must still race with other threads' updates, as a read would.
      if (!(written & kAtomic) && written > region.reads[i]) {
        region.reads[i] = written | kAtomic, region.was_read = true;
      }
      merge_stamp(region, written, stamp | kAtomic);
    }
  }
  (write ? region.was_written : region.was_read) = true;
}

// The address in shared memory that PTX calls `low`: here, the low 32 bits of a pointer.
static char* shared_address(void* code, u32 low) {
  char* found = nullptr;
  long nearest = 1L << 32;
  for (Region* region = memory.regions; region < memory.regions + memory.count; ++region) {
    long offset = static_cast<int>(low - reinterpret_cast<u64>(region->start));
    if (region->shared && labs(offset) < nearest) nearest = labs(offset), found = region->start + offset;
  }
  u64 at = found - memory.arena;
  if (at >= memory.span || !memory.chunks[at / kChunk]->shared) {
    fault(code, 0, "out-of-bounds access", "takes an address far outside shared memory to be in it");
  }
  return found;
}

// Stamps bytes that `check` has passed as written by this thread now, with these flags.
static void restamp(char* address, u64 size, u64 flags) {
  Region& region = *memory.chunks[(address - memory.arena) / kChunk];
  for (u64 offset = address - region.start, i = 0; i < size; i += 1 << region.shift) {
    region.writes[(offset + i) >> region.shift] = memory.clock | now.thread | flags;
  }
}
