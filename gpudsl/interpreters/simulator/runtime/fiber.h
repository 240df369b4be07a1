// Fibers on one host thread. They avoid `ucontext`, which makes a system call at every switch.
#pragma once
#include <stdint.h>

#ifdef __APPLE__
#define SIM_SWITCH ".private_extern _sim_switch\n.globl _sim_switch\n_sim_switch:\n"
#else
#define SIM_SWITCH ".hidden sim_switch\n.globl sim_switch\nsim_switch:\n"
#endif

// Pushes the callee-saved registers, leaves the stack pointer in `*from`, and pops those at `to`.
extern "C" void sim_switch(void** from, void* to);

#if defined(__x86_64__)
asm(".text\n.p2align 4\n" SIM_SWITCH
    "pushq %rbp\n pushq %rbx\n pushq %r12\n pushq %r13\n pushq %r14\n pushq %r15\n"
    "movq %rsp, (%rdi)\n movq %rsi, %rsp\n"
    "popq %r15\n popq %r14\n popq %r13\n popq %r12\n popq %rbx\n popq %rbp\n"
    "ret\n");
constexpr int kFrameWords = 8, kReturnWord = 6;

using FloatMode = uint32_t;
constexpr FloatMode kExact = 0x1f80, kFlushing = kExact | 0x8040;  // FTZ and DAZ.
inline FloatMode exchange_float_mode(FloatMode mode) {
  FloatMode old;
  asm volatile("stmxcsr %0\n ldmxcsr %1" : "=m"(old) : "m"(mode) : "memory");
  return old;
}
#elif defined(__aarch64__)
asm(".text\n.p2align 4\n" SIM_SWITCH
    "sub sp, sp, #160\n"
    "stp x19, x20, [sp, #0]\n stp x21, x22, [sp, #16]\n stp x23, x24, [sp, #32]\n"
    "stp x25, x26, [sp, #48]\n stp x27, x28, [sp, #64]\n stp x29, x30, [sp, #80]\n"
    "stp d8, d9, [sp, #96]\n stp d10, d11, [sp, #112]\n"
    "stp d12, d13, [sp, #128]\n stp d14, d15, [sp, #144]\n"
    "mov x2, sp\n str x2, [x0]\n mov sp, x1\n"
    "ldp x19, x20, [sp, #0]\n ldp x21, x22, [sp, #16]\n ldp x23, x24, [sp, #32]\n"
    "ldp x25, x26, [sp, #48]\n ldp x27, x28, [sp, #64]\n ldp x29, x30, [sp, #80]\n"
    "ldp d8, d9, [sp, #96]\n ldp d10, d11, [sp, #112]\n"
    "ldp d12, d13, [sp, #128]\n ldp d14, d15, [sp, #144]\n"
    "add sp, sp, #160\n"
    "ret\n");
constexpr int kFrameWords = 20, kReturnWord = 11;

using FloatMode = uint64_t;
constexpr FloatMode kExact = 0, kFlushing = 1 << 24;  // FPCR.FZ.
inline FloatMode exchange_float_mode(FloatMode mode) {
  FloatMode old;
  asm volatile("mrs %0, fpcr\n msr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
  return old;
}
#else
#error "the simulator runs on x86-64 and arm64 only"
#endif

// What to switch to so that `body`, which must not return, starts on the stack ending at `top`.
inline void* new_fiber(char* top, void (*body)()) {
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  for (int i = 0; i < kFrameWords; ++i) frame[i] = nullptr;
  frame[kReturnWord] = reinterpret_cast<void*>(body);
  return frame;
}
