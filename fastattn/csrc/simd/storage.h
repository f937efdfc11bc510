// Reading and writing rows that may be stored in 16 bits.
#pragma once

#include "simd/walk.h"

namespace fastattn {
namespace {

// Rounds to nearest even.
FASTATTN_INLINE Halves to_bfloat16(F32 x) {
  const Bits rounded = Bits(x) + 0x7fff + (Bits(x) >> 16 & 1);
  return __builtin_convertvector((x == x ? rounded : Bits(x) | 0x00400000) >> 16, Halves);
}

template <class T>
FASTATTN_INLINE int64_t stored_bytes(Storage storage) {
  return storage == kNative ? sizeof(T) : sizeof(uint16_t);
}

// Elements k... of a row, as many as `lanes` (a Whole or a Tail) has.
template <class T, class Lanes>
FASTATTN_INLINE Vec<T> load_stored(const char* row, int64_t k, const Lanes& lanes,
                                   Storage storage) {
  if constexpr (kIsFloat32<T>) {
    if (storage != kNative) {
      Halves h{};
      __builtin_memcpy(&h, row + 2 * k, 2 * lanes.size);
      return storage == kFloat16 ? from_float16(h) : from_bfloat16(h);
    }
  }
  return lanes.load(reinterpret_cast<const T*>(row) + k);
}

template <class T>
FASTATTN_INLINE T element(const char* row, int64_t k = 0, Storage storage = kNative) {
  if (storage == kNative) return reinterpret_cast<const T*>(row)[k];
  return load_stored<T>(row, k, Tail<T>(1), storage)[0];
}

template <class T, class Lanes>
FASTATTN_INLINE void store_stored(char* row, int64_t k, const Lanes& lanes, Storage storage,
                                  Vec<T> v) {
  if constexpr (kIsFloat32<T>) {
    if (storage != kNative) {
      const Halves h = storage == kFloat16 ? to_float16(v) : to_bfloat16(v);
      __builtin_memcpy(row + 2 * k, &h, 2 * lanes.size);
      return;
    }
  }
  lanes.store(reinterpret_cast<T*>(row) + k, v);
}

// to = from * factor, padded with zeros to a whole vector.
template <class T>
FASTATTN_INLINE void widen_row(const char* from, int64_t n, Storage storage, T factor, T* to) {
  for_each_vector<T>(n, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    store(to + k, load_stored<T>(from, k, lanes, storage) * factor);
  });
}

}  // namespace
}  // namespace fastattn
