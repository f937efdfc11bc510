// Memory that will soon be needed. The loops queue it, and the tiles ask for a few cache lines in
// each turn of their inner loops. That hides the traffic behind the arithmetic: in a burst,
// prefetches would take every miss buffer, and stall the loads that hit in L2.
#pragma once

#include <stdint.h>

namespace fastattn {

constexpr int kLineBytes = 64;

struct Lookahead {
  static constexpr int kCapacity = 64;

  // `count` rows of `bytes` bytes, which need not be valid memory.
  struct Region {
    uintptr_t first;
    int64_t stride, count, bytes;
  };

  Region queue[kCapacity];
  int next, size;
  uintptr_t line, end;  // what is left of the current row
};

// These have internal linkage, since every target compiles them with its own flags.
namespace {

inline void forget(Lookahead& ahead) { ahead.next = ahead.size = ahead.line = ahead.end = 0; }

inline bool is_pending(const Lookahead& ahead) {
  return ahead.line < ahead.end || ahead.next < ahead.size;
}

// Queues rows, if there is room.
inline void expect(Lookahead& ahead, const char* first, int64_t stride, int64_t count,
                   int64_t bytes) {
  if (count <= 0 || bytes <= 0 || ahead.size == Lookahead::kCapacity) return;
  if (stride == bytes) bytes *= count, count = 1;
  ahead.queue[ahead.size++] = {reinterpret_cast<uintptr_t>(first), stride, count, bytes};
}

// Works through the queue, with its place in registers.
struct Fetcher {
  Lookahead& ahead;
  uintptr_t line = ahead.line, end = ahead.end;

  ~Fetcher() { ahead.line = line, ahead.end = end; }

  // Prefetches the next lines into L2, in order of address, which memory serves fastest. False if
  // there were none left. A `spacing` below kLineBytes advances by a fraction of a line each time.
  __attribute__((always_inline)) bool operator()(int lines, int spacing = kLineBytes) {
    if (__builtin_expect(line >= end, 0)) {
      if (ahead.next == ahead.size) return false;
      Lookahead::Region& region = ahead.queue[ahead.next];
      line = region.first & -kLineBytes;
      end = region.first + region.bytes;
      region.first += region.stride;
      ahead.next += --region.count == 0;
    }
    for (int i = 0; i < lines; ++i, line += spacing) {
      __builtin_prefetch(reinterpret_cast<void*>(line), 0, 2);
    }
    return true;
  }
};

inline void fetch_rest(Lookahead& ahead) { for (Fetcher fetch{ahead}; fetch(4);); }

}  // namespace
}  // namespace fastattn
