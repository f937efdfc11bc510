"""Keys and values kept between decoding steps."""

from fastattn.cache._contiguous import KVCache
from fastattn.cache._paged import PagedKVCache

__all__ = ["KVCache", "PagedKVCache"]

KVCache.__module__ = PagedKVCache.__module__ = __name__  # the path that pickles record
