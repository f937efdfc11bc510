#include "simd/avx512.h"
// The vocabulary comes first: the tiles are written against it.
#include "tiles/target.h"

const fastattn::Target fastattn::kAvx512 = fastattn::make_target();
