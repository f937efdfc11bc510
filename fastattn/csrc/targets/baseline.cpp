#include "simd/baseline.h"
// The vocabulary comes first: the tiles are written against it.
#include "tiles/target.h"

const fastattn::Target fastattn::kBaseline = fastattn::make_target();
