# distutils: language = c++
# cython: freethreading_compatible = True
"""The operators' loops. Callers have checked every shape; nothing here is public.

What Python calls, or what has state, is in a .pxi. The tasks and helpers are in .pxd modules.
"""

include "_loops/core/recycling.pxi"
include "_loops/core/scheduler.pxi"
include "_loops/core/splits.pxi"
include "_loops/core/targets.pxi"

include "_loops/fused/binding.pxi"
include "_loops/fused/pages.pxi"
include "_loops/fused/passes.pxi"
include "_loops/band/operators.pxi"
include "_loops/layers/columns.pxi"
include "_loops/layers/linear.pxi"
include "_loops/layers/rounding.pxi"
include "_loops/layers/rowwise.pxi"
include "_loops/sequence/operators.pxi"
include "_loops/sequence/padding.pxi"
include "_loops/sequence/sorting.pxi"
