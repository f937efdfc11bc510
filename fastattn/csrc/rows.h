// What every tile's interface is made of.
#pragma once

#include <stdint.h>

namespace fastattn {

// Scratch rows are padded to this many bytes, the widest vector of any target.
constexpr int64_t kAlignment = 64;

// Row i starts at data + i * stride, and its elements are adjacent.
struct Rows {
  char* data;
  int64_t stride;
};

// Memory that will soon be needed. A product asks for one cache line in each turn of its inner
// loop, which hides the traffic behind the arithmetic; in a burst, prefetches would stall.
struct Lookahead {
  static constexpr int kCapacity = 48;

  struct Lines {
    uintptr_t first;
    int64_t stride;
    int64_t count;
  };

  Lines queue[kCapacity];
  int next, size;
};

}  // namespace fastattn
