// Vector types. The including target header has defined kVectorBytes.
//
// All per-target code has internal linkage and calls no standard-library template: given a shared
// weak symbol, the linker could hand AVX code to a baseline caller.
#pragma once

#include "core/rows.h"

#define FASTATTN_INLINE inline __attribute__((always_inline))
#define FASTATTN_LAMBDA __attribute__((always_inline))
#define FASTATTN_UNROLL _Pragma("GCC unroll 32")

namespace fastattn {
namespace {

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
  typedef T Unaligned __attribute__((vector_size(kBytes), aligned(1), may_alias));
};

template <class T>
using Vec = typename VectorOf<T>::Type;
using F32 = Vec<float>;
using F64 = Vec<double>;
using I32 = Vec<int32_t>;
using Bits = Vec<uint32_t>;
using Halves = VectorOf<uint16_t, kVectorBytes / 2>::Type;  // as many as F32 has lanes

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
struct Traits;
template <>
struct Traits<float> {
  using Int = int32_t;
  static constexpr Arithmetic kArithmetic = kFloat32;
  static constexpr float kLowest = -__FLT_MAX__;
};
template <>
struct Traits<double> {
  using Int = int64_t;
  static constexpr Arithmetic kArithmetic = kFloat64;
  static constexpr double kLowest = -__DBL_MAX__;
};

// Integer lanes as wide as T's, which is also what comparing two Vec<T> gives.
template <class T>
using Ints = Vec<typename Traits<T>::Int>;

template <class T>
constexpr bool kIsFloat32 = Traits<T>::kArithmetic == kFloat32;
template <class T>
constexpr T kLowest = Traits<T>::kLowest;
template <class T>
constexpr T kInfinity = T(__builtin_huge_val());

template <class T>
FASTATTN_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from);
}

template <class T>
FASTATTN_INLINE void store(T* to, Vec<T> v) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(to) = v;
}

template <class T>
FASTATTN_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};
}

FASTATTN_INLINE F32 abs(F32 x) { return F32(I32(x) & 0x7fffffff); }

enum Accuracy { kFull, kRough };  // kRough has a relative error of about 1e-4

// Defined in exp.h, unless the target has a quicker way.
template <class T, Accuracy kAccuracy = kFull>
FASTATTN_INLINE Vec<T> exp(Vec<T> x);

// Keeps the compiler from folding one load into each of its several uses.
template <class V>
FASTATTN_INLINE V in_register(V v) {
#if defined(__x86_64__)
  __asm__("" : "+v"(v));
#endif
  return v;
}

// Keeps the compiler from turning an offset that many rows share into a pointer for each.
FASTATTN_INLINE int64_t in_register(int64_t offset) {
  __asm__("" : "+r"(offset));
  return offset;
}

// An unsigned offset would match the first template, and make a round trip through a vector.
void in_register(uint64_t offset) = delete;

// Keeps the compiler from working out all the places of an advancing pointer, and spilling them.
template <class T>
FASTATTN_INLINE T* in_register(T* pointer) {
  __asm__("" : "+r"(pointer));
  return pointer;
}

}  // namespace
}  // namespace fastattn
