// What the lanes of a warp do together: shuffles, votes and matrix instructions. Also half conversions.
#pragma once
#include "scheduler.h"

template <class To, class From>
static To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Neither conversion computes with a subnormal float, so flushing does not affect them.
EXPORT float sim_from_half(u16 half) {
  u32 sign = u32{half} >> 15 << 31, rest = half & 0x7fff;
  if (rest < 0x400) return bits_as<float>(sign | bits_as<u32>(rest * 0x1p-24f));
  return bits_as<float>(sign | ((rest << 13) + ((rest < 0x7c00 ? 112 : 224) << 23)));
}

EXPORT u16 sim_to_half(float value) {
  u32 bits = bits_as<u32>(value), sign = bits >> 31 << 15, rest = bits & 0x7fffffff;
  if (rest > 0x7f800000) return 0x7fff;
  if (rest >= 0x47800000) return sign | 0x7c00;
  // The last place of 0.5f is that of a subnormal half, so the sum does the rounding.
  if (rest < 0x38800000) return sign | (bits_as<u32>(bits_as<float>(rest) + 0.5f) & 0x7ff);
  return sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

[[noreturn]] static void misuse(u32 lane, const char* problem) {
  now.thread = now.thread / kWarp * kWarp + lane;
  const Site* site = scheduler.threads[now.thread].site;
  fault(nullptr, site->line, "divergent warp", "calls %s %s", site->name, problem);
}

static void need_whole_warp(u32 lanes) {
  if (lanes != kWarp) misuse(0, "in a warp of fewer than 32 threads");
}

struct Shuffle {
  u32 mask, source;
  u64 value, result;
};

static void shuffle(void* const* operands, u32 lanes) {
  auto lane = [&](u32 i) { return static_cast<Shuffle*>(operands[i]); };
  for (u32 i = 0; i < lanes; ++i) {
    if (~lane(i)->mask << (kWarp - lanes)) misuse(i, "with a mask that leaves out some of its warp");
    if (lane(i)->source >= lanes) misuse(i, "to read a lane that does not exist");
    lane(i)->result = lane(lane(i)->source)->value;
  }
}

EXPORT u64 sim_shuffle(const Site* site, u32 mask, u64 value, u32 source) {
  Shuffle operands{mask, source, value, 0};
  together(site, shuffle, &operands);
  return operands.result;
}

static void vote(void* const* operands, u32 lanes) {
  auto lane = [&](u32 i) { return static_cast<Shuffle*>(operands[i]); };
  shuffle(operands, lanes);  // It checks the masks.
  u64 bits = 0;
  for (u32 i = 0; i < lanes; ++i) bits |= lane(i)->value << i;
  for (u32 i = 0; i < lanes; ++i) lane(i)->result = bits;
}

EXPORT u32 sim_ballot(const Site* site, u32 mask, bool value) {
  Shuffle operands{mask, 0, value, 0};
  together(site, vote, &operands);
  return operands.result;
}

static void pass_warp_barrier(void* const*, u32) {
  pass_barrier(memory.warp_fences[now.thread / kWarp], scheduler.threads[now.thread]);
}

EXPORT void sim_warp_barrier(const Site* site, u32 fences) {
  scheduler.threads[now.thread].fences = fences;
  together(site, pass_warp_barrier, nullptr);
}

// ldmatrix.m8n8.x4: lane `8m + r` brings row `r` of matrix `m`, and gets two elements of each matrix.
struct Rows {
  u16 row[8], pairs[4][2];
};

template <bool transposed>
static void distribute_rows(void* const* operands, u32 lanes) {
  need_whole_warp(lanes);
  auto lane = [&](u32 i) { return static_cast<Rows*>(operands[i]); };
  for (u32 i = 0; i < kWarp; ++i) {
    for (u32 n = 0; n < 8; ++n) {
      u32 first = n / 2 * 8, row = i / 4, column = i % 4 * 2 + n % 2;
      lane(i)->pairs[n / 2][n % 2] =
          transposed ? lane(first + column)->row[row] : lane(first + row)->row[column];
    }
  }
}

EXPORT void sim_ldmatrix(const Site* site, bool transposed, u32 address, u32* words) {
  Rows operands;
  const char* row = shared_address(CALLER, address);
  check<kRead>(CALLER, row, 16, 16);
  memcpy(operands.row, row, 16);
  together(site, transposed ? distribute_rows<true> : distribute_rows<false>, &operands);
  memcpy(words, operands.pairs, 16);
}

// A lane's part of mma.m16n8k16, as in the PTX manual's "Matrix Fragments for mma.m16n8k16 with
// floating point type". Each register of A and B holds two elements, the lower first.
struct Fragments {
  u32 a[4], b[2];
  float c[4];
};

template <bool bfloat>
static void mma(void* const* operands, u32 lanes) {
  need_whole_warp(lanes);
  auto element = [](const u32* registers, u32 i) {
    u16 bits = registers[i / 2] >> i % 2 * 16;
    return bfloat ? bits_as<float>(u32{bits} << 16) : sim_from_half(bits);
  };
  float a[16][16], b[16][8];
  for (u32 lane = 0; lane < kWarp; ++lane) {
    const Fragments& own = *static_cast<Fragments*>(operands[lane]);
    u32 group = lane / 4, pair = lane % 4 * 2;
    for (u32 i = 0; i < 8; ++i) a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = element(own.a, i);
    for (u32 i = 0; i < 4; ++i) b[pair + i % 2 + i / 2 * 8][group] = element(own.b, i);
  }
  for (u32 lane = 0; lane < kWarp; ++lane) {
    float* c = static_cast<Fragments*>(operands[lane])->c;
    for (u32 i = 0; i < 4; ++i) {
      u32 row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
      // The manual leaves the order and the rounding open, and promises at least single precision.
      double sum = c[i];
      for (u32 k = 0; k < 16; ++k) sum += double{a[row][k]} * b[k][column];
      c[i] = sum;
    }
  }
}

EXPORT void sim_mma(const Site* site, bool bfloat, Fragments* fragments) {
  together(site, bfloat ? mma<true> : mma<false>, fragments);
}

// A lane's part of an 8 by 8 simdgroup matrix: two neighbours in a row. Kernels cannot see which.
struct Pair {
  float elements[2];
};
struct Product {
  Pair a, b, c;
};
struct Tile {
  u64 corner, pitch, transposed;
};

static void multiply(void* const* operands, u32 lanes) {
  need_whole_warp(lanes);
  auto holder = [&](u32 row, u32 column) {
    return static_cast<Product*>(operands[row * 4 + column / 2]);
  };
  for (u32 i = 0; i < 8; ++i) {
    for (u32 j = 0; j < 8; ++j) {
      float& sum = holder(i, j)->c.elements[j % 2];
      for (u32 k = 0; k < 8; ++k) {
        sum = __builtin_fmaf(holder(i, k)->a.elements[k % 2], holder(k, j)->b.elements[j % 2], sum);
      }
    }
  }
}

static void agree_on_tile(void* const* operands, u32 lanes) {
  need_whole_warp(lanes);
  for (u32 i = 1; i < lanes; ++i) {
    if (memcmp(operands[i], operands[0], sizeof(Tile))) misuse(i, "with other arguments than lane 0");
  }
}

EXPORT void sim_multiply(const Site* site, Pair* d, const Pair* a, const Pair* b, const Pair* c) {
  Product operands{*a, *b, *c};
  together(site, multiply, &operands);
  *d = operands.c;
}

EXPORT void sim_move_tile(const Site* site, bool store, Pair* pair, const float* corner, u64 pitch,
                          bool transposed) {
  Tile tile{reinterpret_cast<u64>(corner), pitch, transposed};
  together(site, agree_on_tile, &tile);
  for (u32 i = 0; i < 2; ++i) {
    u64 row = now.thread % kWarp / 4, column = now.thread % 4 * 2 + i;
    u64 index = transposed ? column * pitch + row : row * pitch + column;
    float* element = reinterpret_cast<float*>(tile.corner + 4 * index);
    if (store) check<kWrite>(CALLER, element, 4, 4), *element = pair->elements[i];
    else check<kRead>(CALLER, element, 4, 4), pair->elements[i] = *element;
  }
}
