// Runs two tiles without Python, for an architecture that is only emulated. Exits with 0 if right.
#include <math.h>
#include <stdio.h>

#include "core/float_mode.h"
#include "dispatch.h"

using namespace fastattn;

constexpr int kCount = 37;  // whole vectors and a tail

template <class T>
Rows rows_of(T* data, int64_t columns) {
  return {reinterpret_cast<char*>(data), columns * static_cast<int64_t>(sizeof(T))};
}

template <class T>
bool is_right(const Tiles& tiles, double tolerance) {
  T x[kCount], softmax[kCount], masked[kCount];
  double total = 0;
  for (int i = 0; i < kCount; ++i) {
    x[i] = static_cast<T>(3 * sin(i));
    total += exp(static_cast<double>(x[i]));
  }
  const int64_t offsets[] = {0, kCount}, kept = 21;
  tiles.sequence_softmax.whole({rows_of(x, 1), {}, rows_of(softmax, 1), 1}, offsets, 0, 1);
  tiles.mask(1, kCount, kept, -9, rows_of(x, kCount), rows_of(masked, kCount));

  for (int i = 0; i < kCount; ++i) {
    const double expected = exp(static_cast<double>(x[i])) / total;
    if (!(fabs(softmax[i] / expected - 1) < tolerance) || masked[i] != (i < kept ? x[i] : -9)) {
      fprintf(stderr, "%zu-byte element %d is wrong\n", sizeof(T), i);
      return false;
    }
  }
  return true;
}

int main() {
  const Tiles* tiles = candidates()->target->tiles;
  swap_float_mode(kTileFloatMode);
  return is_right<float>(tiles[kFloat32], 1e-5) && is_right<double>(tiles[kFloat64], 1e-13) ? 0 : 1;
}
