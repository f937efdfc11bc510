// Rows of keys and values, in any Storage.
//
// In kBytes, each group of 32 elements is a word and then 32 levels: x = level * scale + offset.
// The word's low half is the offset, as a bfloat16, and the whole word, read as a float, is the
// scale.
#pragma once

#include "simd/storage.h"

namespace fastattn {
namespace {

// Calls visit(Constant<storage>).
template <class T, class Visit>
FASTATTN_INLINE void with_storage(Storage storage, Visit visit) {
  if constexpr (kIsFloat32<T>) {
    if (storage == kFloat16) return visit(Constant<kFloat16>{});
    if (storage == kBFloat16) return visit(Constant<kBFloat16>{});
    if (storage == kBytes) return visit(Constant<kBytes>{});
  }
  visit(Constant<kNative>{});
}

template <class T, int kStorage>
struct Stored {
  // The bytes of this many elements, on average.
  static constexpr int64_t bytes(int64_t elements) {
    if (kStorage == kBytes) return elements * kByteGroupSize / kByteGroup;
    return elements * (kStorage == kNative ? sizeof(T) : sizeof(uint16_t));
  }

  template <class Lanes>
  static FASTATTN_INLINE Vec<T> load(const char* row, uint64_t k, const Lanes& lanes) {
    if constexpr (kStorage == kBytes) {
      const char* const group = row + k / kByteGroup * kByteGroupSize;
      float scale;
      __builtin_memcpy(&scale, group, sizeof(scale));
      const F32 levels = from_bytes(group + sizeof(scale) + k % kByteGroup);
      return lanes.keep(fma(levels, splat(scale), F32(Bits(splat(scale)) << 16)), 0);
    } else {
      return load_stored<T>(row, k, lanes, Storage(kStorage));
    }
  }

  // Prefetches as much as kVectors take, so that memory keeps pace with the arithmetic.
  template <int kVectors>
  static FASTATTN_INLINE void keep_pace(Fetcher& fetch) {
    constexpr int kSize = bytes(kVectors * kLanes<T>),
                  kLines = (kSize + kLineBytes - 1) / kLineBytes;
    fetch(kLines, (kSize + kLines - 1) / kLines);
  }
};

template <class T>
void stage_rows(int64_t count, int64_t dim, Storage storage, Rows from, Rows to) {
  constexpr int kRowsAhead = 8;
  with_storage<T>(storage, [&](auto known) FASTATTN_LAMBDA {
    using Row = Stored<T, decltype(known)::value>;
    for (int64_t i = 0; i < count; ++i) {
      prefetch(row<char>(from, i), kRowsAhead * from.stride, Row::bytes(dim));
      for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        store(row<T>(to, i) + k, Row::load(row<char>(from, i), k, lanes));
      });
    }
  });
}

// The offset is rounded down and the scale up, so the levels span the group. If an element is not
// finite, the scale is NaN.
FASTATTN_INLINE void store_group(const float* x, int64_t count, char* to) {
  F32 high = splat(x[0]), negated_low = -high;
  Poison<float> poison;
  for_each_vector<float>(count, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    const F32 v = lanes.keep(lanes.load(x + k), x[0]);
    high = max(v, high), negated_low = max(-v, negated_low);
    poison.watch(v);
  });
  const F32 low = -reduce<Max>(negated_low);
  const Bits offset = (Bits(low) + (Bits(low < 0) & 0xffff)) & 0xffff0000;
  const F32 step = max(reduce<Max>(high) / 255 - F32(offset) / 255, splat(0x1p-120f));
  const F32 scale = F32(((Bits(step) + 0xffff) & 0xffff0000) | offset >> 16);
  const float word = poison.is_absent() ? scale[0] : __builtin_nanf("");
  __builtin_memcpy(to, &word, sizeof(word));
  const F32 factor = 1 / scale,
            rounder = splat(0x1p23f);  // which leaves an integer in the low bits
  int32_t levels[kByteGroup] = {};
  for_each_vector<float>(count, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    store(levels + k, I32(fma(lanes.load(x + k) - F32(offset), factor, rounder)));
  });
  for (int k = 0; k < kByteGroup; ++k) to[sizeof(word) + k] = char(levels[k]);
}

template <class T>
void store_rows(int64_t count, int64_t dim, Storage storage, Rows from, Rows to) {
  with_storage<T>(storage, [&](auto known) FASTATTN_LAMBDA {
    constexpr Storage kStorage = Storage(decltype(known)::value);
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (kStorage == kBytes) {
        for (int64_t k = 0; k < dim; k += kByteGroup)
          store_group(row<float>(from, i) + k, least(dim - k, kByteGroup),
                      row<char>(to, i) + Stored<T, kBytes>::bytes(k));
      } else {
        for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
          store_stored<T>(row<char>(to, i), k, lanes, kStorage, lanes.load(row<T>(from, i) + k));
        });
      }
    }
  });
}

}  // namespace
}  // namespace fastattn
