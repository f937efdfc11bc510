#include "simd/avx2.h"
// The vocabulary comes first: the tiles are written against it.
#include "tiles/target.h"

const fastattn::Target fastattn::kAvx2 = fastattn::make_target();
