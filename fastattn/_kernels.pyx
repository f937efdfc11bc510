# distutils: language = c++
# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# cython: auto_pickle=False
"""The operators' loops. Callers have checked every shape; nothing here is public."""

include "_loops/tiles.pxi"
include "_loops/targets.pxi"
include "_loops/scheduler.pxi"
include "_loops/arrays.pxi"
include "_loops/ragged.pxi"
include "_loops/peak.pxi"

include "_loops/band.pxi"
include "_loops/sequence.pxi"
include "_loops/padding.pxi"
include "_loops/attention_problem.pxi"
include "_loops/attention_bundles.pxi"
include "_loops/attention_workspace.pxi"
include "_loops/attention_blocks.pxi"
include "_loops/attention_lookahead.pxi"
include "_loops/attention_shares.pxi"
include "_loops/attention_forward.pxi"
include "_loops/attention_weights.pxi"
include "_loops/attention_backward.pxi"
include "_loops/recycling.pxi"
include "_loops/rowwise.pxi"
include "_loops/packing.pxi"
include "_loops/linear.pxi"
