"""Multi-head attention. Layers see rows of tokens; a `Scope` knows their sequences and masks."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, TypedDict

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastattn._core import checks, splits
from fastattn._core.checks import FLOAT32, INT64, Array
from fastattn._core.options import Option, Options, Unpack, checked, documents
from fastattn._kernels import Split
from fastattn.cache import KVCache
from fastattn.cache._contiguous import as_one_step
from fastattn.fused._options import DenseOptions
from fastattn.fused._visibility import Window
from fastattn.layers import Attention, Heads, Workspace
from fastattn.nn._module import Module, Named, Shapes, Source
from fastattn.nn._rowwise import Linear, Projection, activations, as_rows

Present = tuple[Array, Array]
Caches = Sequence[KVCache | None]

_HIDING_BIAS = np.float32(-10000)  # MindSpore's


class CallOptions(TypedDict, total=False):
    lengths: Annotated[ArrayLike | None, Option("Of each sequence, if the input is packed.")]
    offsets: Annotated[ArrayLike | None, Option("Or each one's first row, and then the total.")]
    causal: Annotated[bool, Option("Hide later keys from each query.", default=False)]
    window: Annotated[Window, Option("How many keys a query sees to its (left, right).")]


class AttentionOptions(CallOptions, total=False):
    kv_lengths: Annotated[ArrayLike | None, Option("The lengths of a packed `to_tensor`.")]
    kv_offsets: Annotated[ArrayLike | None, Option("Or its offsets.")]


class Tokens:
    """An input, which is padded, (batch, length, width), or packed, (tokens, width)."""

    def __init__(self, named: Named, width: int, options: Options, prefix: str = "") -> None:
        """It is packed if the options `{prefix}lengths` or `{prefix}offsets` divide it."""
        array = activations(*named, width)
        self.name, self.rows, self.shape = named[0], as_rows(array), array.shape
        lengths, offsets = options.get(prefix + "lengths"), options.get(prefix + "offsets")
        is_packed = lengths is not None or offsets is not None
        if array.ndim != (2 if is_packed else 3):
            packed = f"(tokens, {width}) with {prefix}lengths or {prefix}offsets"
            raise checks.wrong_shape(self.name, array, f"(batch, length, {width}), or {packed}")
        if is_packed:
            self.split = splits.split_rows(len(array), lengths, offsets, prefix)
        else:
            self.split = _even_split(*array.shape[:2])

    def shaped(self, rows: Array) -> Array:
        return np.ascontiguousarray(rows).reshape(self.shape)


@functools.lru_cache(maxsize=16)  # every step of decoding asks for the same one
def _even_split(batch: int, length: int) -> Split:
    return Split("lengths", np.full(batch, length, INT64), True)


class Scope:
    """How `queries` attend to what a cache holds and then to `keys`, checked before any write.

    It serves every layer of a call. `caches` has each layer's cache, or a None for each.
    """

    def __init__(
        self,
        queries: Tokens,
        keys: Tokens,
        heads: int,
        mask: Named,
        options: Options,
        caches: Caches,
    ) -> None:
        batch, is_padded, cache = queries.split.count, len(queries.shape) == 3, caches[0]
        if (keys.split.count, len(keys.shape)) != (batch, len(queries.shape)):
            raise ValueError(
                f"{queries.name} and {keys.name} must both be padded or both be packed, and have "
                f"as many sequences, got {batch} in shape {queries.shape} and {keys.split.count} "
                f"in shape {keys.shape}"
            )
        if not is_padded and (mask[1] is not None or cache is not None):
            name = "cache" if mask[1] is None else mask[0]
            raise ValueError(f"{name} must be None for packed input, which takes causal and window")
        causal, window = options.get("causal", False), options.get("window")
        given: Options = {"causal": causal, "window": window, "q_offset": 0}
        if cache is not None:
            cached = cache.lengths
            if any(each and each.lengths.tobytes() != cached.tobytes() for each in caches[1:]):
                raise ValueError(f"cache must hold the same lengths for every layer, got {caches}")
            given |= {"q_offset": cached, "kv_lengths": cached + keys.shape[1]}
        if mask[1] is not None:
            all_keys = keys.shape[1] + (0 if cache is None else cache.keys.shape[2])
            given |= _mask_or_bias(*mask, (batch, heads, queries.shape[1], all_keys))
        self.options = checked(given, DenseOptions)
        self.padded = (queries.shape[1], keys.shape[1]) if is_padded else None
        memory = None if keys is queries else keys.rows
        self.layout = queries.split, keys.split, memory, self.padded  # as a Workspace takes it


def _mask_or_bias(name: str, value: ArrayLike, scores: tuple[int, ...]) -> Options:
    mask = checks.as_array(name, value)
    if mask.dtype.kind not in "biu" and not checks.is_float(mask.dtype):
        raise TypeError(f"{name} must hold booleans or numbers, got {mask.dtype.name}")
    full = mask[:, None] if mask.ndim == 3 else mask[None, None] if mask.ndim == 2 else mask
    if full.ndim != 4 or any(n not in (1, m) for n, m in zip(full.shape, scores, strict=True)):
        form = f"(batch, 1, queries, keys), that is {(scores[0], 1, *scores[2:])}"
        raise checks.wrong_shape(name, mask, f"{form}, with any axis of size 1")
    if mask.dtype == np.bool_:
        return {"mask": full}
    bias = (1 - checks.without_repeats(full).astype(FLOAT32)) * _HIDING_BIAS
    return {"bias": bias} if bias.any() else {}


class InputProjections(Linear):
    """The query, key and value layers: three in a state dict, but packed and run as one."""

    def __init__(self, heads: Heads) -> None:
        super().__init__(heads.width, heads.channels)
        self._heads = heads

    def _shapes(self, source: Source) -> Shapes:
        size = self.in_features
        if source == "torch":
            return {"in_proj_weight": (3 * size, size), "in_proj_bias": (3 * size,)}
        shapes: Shapes = {"weight": (size, size), "bias": (size,)}
        return {f"dense{i}.{kind}": shape for kind, shape in shapes.items() for i in (1, 2, 3)}

    def _load(self, source: Source, *arrays: Array) -> None:
        parts = [x for qkv in arrays for x in np.split(qkv, 3)] if source == "torch" else arrays
        super()._load(source, self._heads.join(*parts[:3]), self._heads.join(*parts[3:]))

    def _parameters(self) -> list[Array]:
        return [part for joined in super()._parameters() for part in self._heads.split(joined)]


class MultiHeadAttention(Module):
    """projection(attention(dense1(from_tensor), dense2(to_tensor), dense3(to_tensor))).

    The dropout rates are inactive, and `compute_dtype` and `parallel_config` are ignored.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        hidden_dropout_rate: float = 0.1,
        attention_dropout_rate: float = 0.1,
        compute_dtype: object = None,
        use_past: bool = False,
        parallel_config: object = None,
    ) -> None:
        self.hidden_size = checks.integer("hidden_size", hidden_size, 1)
        self.num_heads = checks.integer("num_heads", num_heads, 1)
        if self.hidden_size % self.num_heads:
            raise ValueError(f"num_heads must divide hidden_size, {hidden_size}, got {num_heads}")
        checks.rate("hidden_dropout_rate", hidden_dropout_rate)
        checks.rate("attention_dropout_rate", attention_dropout_rate)
        if checks.flag("use_past", use_past):
            raise ValueError("use_past must be False; to decode in steps, pass cache= to each call")
        self._heads = Heads(self.num_heads, self.hidden_size // self.num_heads)
        self._inputs = InputProjections(self._heads)
        self._projection = Projection(self.hidden_size, self.hidden_size)

    @documents(AttentionOptions)
    def __call__(
        self,
        from_tensor: ArrayLike,
        to_tensor: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        layer_past: object = None,
        *,
        cache: KVCache | None = None,
        **options: Unpack[AttentionOptions],
    ) -> tuple[Array, Present]:
        """Return (output, (keys, values)). `to_tensor` defaults to `from_tensor`.

        With a `cache`, its keys and values are appended, and the queries attend to the whole cache.
        """
        given, heads = checked(options, AttentionOptions), self.num_heads
        x = memory = Tokens(("from_tensor", from_tensor), self.hidden_size, given)
        keys = from_tensor if to_tensor is None else to_tensor
        prefix = "kv_" if "kv_lengths" in given or "kv_offsets" in given else ""
        if prefix or keys is not from_tensor:
            memory = Tokens(("to_tensor", keys), self.hidden_size, given, prefix)
        if cache is not None:
            self._check_caches([cache], x)

        def step(caches: Caches) -> tuple[Array, Present]:
            scope = Scope(x, memory, heads, ("attention_mask", attention_mask), given, caches)
            return self._forward(x.rows, scope, caches[0])

        y, present = as_one_step([cache], step)
        return x.shaped(y), present

    def new_cache(self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0) -> KVCache:
        """An empty cache, to pass to each step of decoding."""
        return KVCache(batch, self.num_heads, self._heads.size, dtype=dtype, capacity=capacity)

    def _forward(
        self, x: Array, scope: Scope, cache: KVCache | None, residual: Array | None = None
    ) -> tuple[Array, Present]:
        block = Attention(self._heads, self._inputs._block, self._projection._block)
        workspace = Workspace(self._heads, *scope.layout, cache)
        y = block(x, workspace, options=scope.options, residual=residual)
        keys, values = workspace.present
        return y, (keys.swapaxes(2, 3) if scope.padded else keys, values)

    def _check_caches(self, caches: Caches, x: Tokens) -> None:
        sizes = (x.split.count, self.num_heads, self._heads.size, self._heads.size)
        for cache in caches:
            if not isinstance(cache, KVCache):
                raise TypeError(
                    f"cache must be as new_cache returns it, got {type(cache).__name__}"
                )
            if cache._sizes != sizes:
                raise ValueError(
                    f"cache must have (batch, heads, dim, value_dim) {sizes}, got {cache._sizes}"
                )
            if cache._contents.keys.itemsize > 4:
                raise TypeError("cache must be float32 or narrower, as the layer is, got float64")
        if len(set(map(id, caches))) < len(caches):
            raise ValueError("cache must have a separate KVCache for each attention")

    def _parts(self, source: Source) -> Mapping[str, Module]:
        name = "out_proj." if source == "torch" else "projection."
        return {"": self._inputs, name: self._projection}
