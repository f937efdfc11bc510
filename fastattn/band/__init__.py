"""Kaldi's row-shifted attention: its primitives, its layer, and that layer's streams."""

import sys

from fastattn.band._layer import RestrictedAttention
from fastattn.band._streams import RestrictedAttentionStream, RestrictedAttentionStreams

__all__ = ["RestrictedAttention"]

# Pickles name this package, not a private module. Older ones name `fastattn.restricted`.
for _stored in RestrictedAttention, RestrictedAttentionStream, RestrictedAttentionStreams:
    _stored.__module__ = __name__
sys.modules["fastattn.restricted"] = sys.modules[__name__]
