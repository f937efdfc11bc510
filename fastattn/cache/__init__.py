"""Keys and values kept between decoding steps."""

from fastattn.cache._contiguous import KVCache

__all__ = ["KVCache"]

KVCache.__module__ = __name__  # the path that pickles record
