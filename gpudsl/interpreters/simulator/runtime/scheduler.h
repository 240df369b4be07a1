// Runs the threads of each block in turn, each until it waits for its warp or its block, or ends.
#pragma once
#include "memory.h"

// Returning to Python this often, some milliseconds apart, lets it take Ctrl-C.
constexpr u64 kStepsBetweenPauses = 1 << 16;

enum Progress { kFresh, kReady, kAtCollective, kAtBarrier, kExited };

// What a warp does together, given the operands of each of its lanes.
using Collective = void (*)(void* const* operands, u32 lanes);

struct Thread {
  Progress progress;
  const Site* site;
  u64 iteration;
  void* fiber;
  char* stack;
  Collective collective;
  u32 fences;
  u32 copies, groups;  // The asynchronous copies that it has not waited for, and its commits.
};

static struct {
  char* stacks;
  void* fiber;
  u64 steps, block_deadline;
  Thread threads[kMostThreads];
  void* operands[kMostThreads];
} scheduler;

static char* stack_of(u32 index) { return scheduler.stacks + index * kStackBytes; }

// The tops are staggered, or they would all compete for the same few sets of the cache.
static char* top_of(u32 index) { return stack_of(index + 1) - index % 64 * 1088; }

// Counts a thread's start or an iteration of a loop.
static inline void step(int line) {
  if (++scheduler.steps % kStepsBetweenPauses) return;
  if (scheduler.steps > scheduler.block_deadline) {
    fault(nullptr, line, "endless loop", "is still running after its block made %llu steps",
          (unsigned long long)now.launch->most_steps);
  }
  return_to_host(kPaused);
}

static void wait(Progress progress, const Site* site) {
  Thread& thread = scheduler.threads[now.thread];
  thread.progress = progress, thread.site = site;
  thread.iteration = now.iteration, thread.stack = now.stack;
  sim_switch(&thread.fiber, scheduler.fiber);
}

static void together(const Site* site, Collective collective, void* operands) {
  scheduler.threads[now.thread].collective = collective;
  scheduler.operands[now.thread] = operands;
  wait(kAtCollective, site);
}

// A thread that ends hands its stack to the next, so threads that never wait need no switch.
static void run_threads() {
  for (;; ++now.thread) {
    step(0);
    now.launch->entry(memory.addresses);
    Thread* thread = scheduler.threads + now.thread;
    if (thread->copies) {  // Nothing promises that they land before another block has that memory.
      fault(nullptr, 0, "data race", "exits before the asynchronous copy has been waited for");
    }
    if (now.thread + 1 == now.launch->threads || thread[1].progress != kFresh) break;
    thread->progress = kExited, thread->site = nullptr;
  }
  wait(kExited, nullptr);
}

static void resume(u32 index) {
  Thread& thread = scheduler.threads[index];
  if (thread.progress == kFresh) {
    thread.stack = stack_of(index), thread.iteration = 0;
    thread.fiber = new_fiber(top_of(index), run_threads);
  } else if (thread.progress != kReady) {
    return;
  }
  now.thread = index, now.stack = thread.stack, now.iteration = thread.iteration;
  sim_switch(&scheduler.fiber, thread.fiber);
}

// One of these threads that has made such progress, if any has. Then all must be where it is.
static Thread* converge(u32 first, u32 end, Progress progress, const char* kind) {
  Thread* threads = scheduler.threads;
  u32 leader = first;
  while (leader < end && threads[leader].progress != progress) ++leader;
  if (leader == end) return nullptr;
  now.thread = leader;
  const Site* site = threads[leader].site;
  for (u32 i = first; i < end; ++i) {
    const Site* other = threads[i].site;
    if (!other) fault(nullptr, site->line, kind, "waits at %s, but thread %u exited", site->name, i);
    if (other != site) {
      fault(nullptr, site->line, kind, "waits at %s, but thread %u waits at the %s on line %d",
            site->name, i, other->name, other->line);
    }
    if (threads[i].iteration != threads[leader].iteration) {
      fault(nullptr, site->line, kind,
            "waits at %s, but thread %u does in another iteration of a loop",
            site->name, i);
    }
  }
  for (u32 i = first; i < end; ++i) threads[i].progress = kReady;
  return threads + leader;
}

static void run_warp(u32 first, u32 end) {
  for (;;) {
    for (u32 i = first; i < end; ++i) resume(i);
    Thread* leader = converge(first, end, kAtCollective, "divergent warp");
    if (!leader) return;
    leader->collective(scheduler.operands + first, end - first);
  }
}

static void pass_barrier(decltype(memory.block_fences)& fences, const Thread& leader) {
  if (!fence(fences, leader.fences & 1, leader.fences & 2)) {
    fault(nullptr, leader.site->line, "endless loop", "has passed %llu barriers",
          (1ull << kBlockShift) / kPhase);
  }
}

static void run_block() {
  u32 count = now.launch->threads;
  begin_block();
  scheduler.block_deadline = scheduler.steps + now.launch->most_steps;
  for (u32 i = 0; i < count; ++i) scheduler.threads[i] = {kFresh};
  for (;;) {
    for (u32 i = 0; i < count; i += kWarp) run_warp(i, i + kWarp < count ? i + kWarp : count);
    Thread* leader = converge(0, count, kAtBarrier, "divergent barrier");
    if (!leader) return;
    pass_barrier(memory.block_fences, *leader);
  }
}

template <bool bytewise>
static void run_grid() {
  prepare_memory(*now.launch, bytewise);
  for (now.block = 0; now.block < now.launch->blocks; ++now.block) run_block();
  copy_back(*now.launch);
  stop(kDone);
}
