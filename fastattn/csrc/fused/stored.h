// Rows of keys and values, in any Storage.
//
// In kBytes, each group of 32 elements is a word and then 32 levels: x = level * scale + offset.
// The word's low half is the offset, as a bfloat16, and the whole word, read as a float, is the
// scale.
//
// Some models add a bias of hundreds to a few features of every key, which would use up the levels.
// So in kCentredBytes a page starts with an extra row, the centre, which is its first key in
// kBytes. Each row holds key - centre if that at least halves the scales, and otherwise the key
// itself. Each row ends with a Link.
#pragma once

#include "simd/storage.h"

namespace fastattn {
namespace {

using Link = int32_t;  // how many rows back a key's centre is, or 0 if it has none

// Calls visit(Constant<storage>). Centred rows are read as plain bytes, without their centres.
template <class T, class Visit>
FASTATTN_INLINE void with_storage(Storage storage, Visit visit) {
  if constexpr (kIsFloat32<T>) {
    if (storage == kFloat16) return visit(Constant<kFloat16>{});
    if (storage == kBFloat16) return visit(Constant<kBFloat16>{});
    if (storage == kBytes || storage == kCentredBytes) return visit(Constant<kBytes>{});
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

using Bytes = Stored<float, kBytes>;

FASTATTN_INLINE int64_t link_offset(int64_t dim) {
  return ceil_div(dim, kByteGroup) * kByteGroupSize;
}

// What must be added to a row in kCentredBytes, or null.
FASTATTN_INLINE const char* centre_of(const char* key, int64_t dim) {
  Link link;
  __builtin_memcpy(&link, key + link_offset(dim), sizeof(link));
  return link ? key - link * (link_offset(dim) + sizeof(link)) : nullptr;
}

template <class T>
void stage_rows(int64_t count, int64_t dim, Storage storage, Rows from, Rows to) {
  constexpr int kRowsAhead = 8;
  with_storage<T>(storage, [&](auto known) FASTATTN_LAMBDA {
    using Row = Stored<T, decltype(known)::value>;
    for (int64_t i = 0; i < count; ++i) {
      const char* const stored = row<char>(from, i);
      const char* const centre = storage == kCentredBytes ? centre_of(stored, dim) : nullptr;
      prefetch(stored, kRowsAhead * from.stride, Row::bytes(dim));
      for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        Vec<T> x = Row::load(stored, k, lanes);
        if constexpr (decltype(known)::value == kBytes) {
          if (centre) x += Row::load(centre, k, lanes);
        }
        store(row<T>(to, i) + k, x);
      });
    }
  });
}

// The offset is rounded down and the scale up, so the levels span the group. If an element is not
// finite, the word is NaN.
FASTATTN_INLINE float group_word(const float* x, int64_t count) {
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
  const F32 word = F32(((Bits(step) + 0xffff) & 0xffff0000) | offset >> 16);
  return poison.is_absent() ? word[0] : __builtin_nanf("");
}

// Returns the scale.
FASTATTN_INLINE float store_group(const float* x, int64_t count, char* to) {
  const float word = group_word(x, count);
  __builtin_memcpy(to, &word, sizeof(word));
  const F32 offset = F32(Bits(splat(word)) << 16), factor = splat(1 / word);
  const F32 rounder = splat(0x1p23f);  // which leaves an integer in the low bits
  int32_t levels[kByteGroup] = {};
  for_each_vector<float>(count, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    store(levels + k, I32(fma(lanes.load(x + k) - offset, factor, rounder)));
  });
  for (int k = 0; k < kByteGroup; ++k) to[sizeof(word) + k] = char(levels[k]);
  return word;
}

// Stores a row in kBytes. Returns the sum of its groups' scales, a measure of the rounding error.
inline float store_bytes(const float* x, int64_t dim, char* to) {
  float scales = 0;
  for (int64_t k = 0; k < dim; k += kByteGroup)
    scales += store_group(x + k, least(dim - k, kByteGroup), to + Bytes::bytes(k));
  return scales;
}

// Stores the key at that slot of its page. The key of slot 0 must have been stored before it.
inline void store_centred(const float* key, int64_t dim, int64_t slot, char* to) {
  char* const centre = to - (slot + 1) * (link_offset(dim) + sizeof(Link));
  if (slot == 0) store_bytes(key, dim, centre);
  float rest[kByteGroup];
  const auto for_each_rest = [&](auto visit) FASTATTN_LAMBDA {
    for (int64_t first = 0; first < dim; first += kByteGroup) {
      const int64_t count = least(dim - first, kByteGroup);
      for_each_vector<float>(count, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        store(rest + k, lanes.load(key + first + k) - Bytes::load(centre, first + k, lanes));
      });
      visit(count, to + Bytes::bytes(first));
    }
  };
  float scales = 0;
  for_each_rest([&](int64_t count, char*) FASTATTN_LAMBDA { scales += group_word(rest, count); });
  // A NaN in the centre fails this comparison, and so does not spread to the page.
  const Link link = 2 * scales < store_bytes(key, dim, to) && slot < INT32_MAX ? slot + 1 : 0;
  if (link)
    for_each_rest([&](int64_t count, char* at) FASTATTN_LAMBDA { store_group(rest, count, at); });
  __builtin_memcpy(to + link_offset(dim), &link, sizeof(link));
}

template <class T>
void store_rows(int64_t count, int64_t dim, Storage storage, int64_t slot, Rows from, Rows to) {
  for (int64_t i = 0; i < count; ++i) {
    if (storage == kCentredBytes) {
      store_centred(row<float>(from, i), dim, slot, row<char>(to, i));
    } else if (storage == kBytes) {
      store_bytes(row<float>(from, i), dim, row<char>(to, i));
    } else {
      for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        store_stored<T>(row<char>(to, i), k, lanes, storage, lanes.load(row<T>(from, i) + k));
      });
    }
  }
}

}  // namespace
}  // namespace fastattn
