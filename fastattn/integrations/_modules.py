"""What `accelerate` mixes into the class of a module whose weight it packs."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastattn._core.quantize import Quantize
from fastattn.integrations import _ops, _tensors, _weights
from fastattn.integrations._dispatch import call
from fastattn.integrations._weights import PackedWeight, TiedWeight

_PLAIN = Tensor, nn.Parameter
_FROZEN = (
    "an accelerated model is frozen, and would not learn; keep it in eval() mode, or train the "
    "original and accelerate it again"
)


class Packed(nn.Module):  # type: ignore[misc]
    """A call that the kernel cannot take goes to the original `forward`, which reads the weight.

    So gradients, transforms and errors are PyTorch's own.
    """

    WEIGHT: ClassVar[str] = "weight"
    BIAS: ClassVar[str] = "bias"
    TRANSPOSED: ClassVar[bool] = False  # whether the weight is (inputs, outputs)
    _quantize: Quantize

    def pack(self) -> None:
        weight = self._parameters.get(self.WEIGHT)
        if type(weight) is nn.Parameter and _weights.is_packable(weight):
            rows = weight.T if self.TRANSPOSED else weight
            packed = _weights.pack(rows, weight.dtype, self.TRANSPOSED, self._quantize)
            self._parameters[self.WEIGHT] = packed
        elif type(weight) is TiedWeight:
            weight.packed(self.TRANSPOSED, self._quantize)

    def product(
        self, x: Tensor, activation: str = "identity", first: int = 0, count: int = 0
    ) -> Tensor | None:
        """The map's outputs, or `count` of them from `first`. None if PyTorch must compute them."""
        parameters, is_traced = self._parameters, _tensors.is_traced()
        weight, bias = parameters.get(self.WEIGHT), parameters.get(self.BIAS)
        if weight is None or not isinstance(x, Tensor) or self.BIAS not in parameters:
            return None
        if torch.is_grad_enabled():
            if self.training and not weight.requires_grad:
                raise RuntimeError(_FROZEN)
            if x.requires_grad or weight.requires_grad or _tensors.needs_grad(bias):
                return None
        if type(weight) is TiedWeight and not is_traced:
            weight = weight.packed(self.TRANSPOSED, self._quantize)
        if type(weight) is not PackedWeight or _tensors.is_in_forward_mode():
            return None
        (outputs, inputs), dtype = weight.whole, x.dtype
        if x.is_nested or not x.is_cpu or x.layout is not torch.strided:
            return None
        if not (shape := x.shape) or shape[-1] != inputs:
            return None
        if not (bias is None or (bias.is_cpu and bias.shape == (outputs,))):
            return None
        if torch.is_autocast_enabled("cpu") and x.is_floating_point() and dtype != torch.float64:
            dtype = torch.get_autocast_dtype("cpu")
        elif dtype != weight.dtype:
            return None
        count = count or outputs
        if is_traced:
            if activation != "identity" or torch._C._are_functorch_transforms_active():
                return None
            return _weights.traced_multiply(weight.key, x, bias, first, count).to(dtype)
        if type(x) not in _PLAIN or x.is_neg() or not x.data_ptr() or weight.matrix is None:
            return None
        if bias is not None and not (type(bias) in _PLAIN and bias.data_ptr()):
            return None
        y = _weights.multiply(weight.matrix.linear(), x, bias, activation, first, count)
        return y if dtype is torch.float32 else y.to(dtype)

    def _unpacked_for(self, change: Callable[..., Any], *args: Any) -> Any:
        """Let PyTorch change an ordinary weight, and then pack what it leaves."""
        if type(weight := self._parameters.get(self.WEIGHT)) is not PackedWeight:
            return change(*args)
        self._parameters[self.WEIGHT] = nn.Parameter(weight.unpacked().contiguous(), False)
        try:
            return change(*args)
        finally:
            self.pack()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `to`, `half` and the like. `pipeline` and `encode` call `to("cpu")`: skip that."""
        weight = self._parameters.get(self.WEIGHT)
        probe = torch.empty(0, dtype=weight.dtype) if type(weight) is PackedWeight else None
        if probe is None or fn(probe) is not probe:
            return self._unpacked_for(super()._apply, fn, recurse)
        self._parameters[self.WEIGHT] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters[self.WEIGHT] = weight

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + self.WEIGHT in state:
            self._unpacked_for(super()._load_from_state_dict, state, prefix, *args)
        else:
            super()._load_from_state_dict(state, prefix, *args)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars and type(weight := state.get(prefix + self.WEIGHT)) is PackedWeight:
            state[prefix + self.WEIGHT] = weight.unpacked().contiguous()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new, type(self).__bases__, self.__getstate__()

    def __repr__(self) -> str:
        text = super().__repr__().removeprefix("Packed")
        return f"Packed{text}"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quantize={self._quantize!r}".removeprefix(", ")


class Linear(Packed):
    def forward(self, input: Tensor) -> Tensor:  # noqa: A002  # PyTorch's name
        if (y := self.product(input)) is not None:
            return y
        if isinstance(input, Tensor) and input.is_nested and input.layout is torch.strided:
            rows, lengths = _rows(input)
            return _nested(self.forward(rows), lengths)
        return super().forward(input)


class Conv1D(Packed):
    TRANSPOSED = True

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if (y := self.product(x)) is None else y


class MultiheadAttention(Packed):
    WEIGHT, BIAS = "in_proj_weight", "in_proj_bias"

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        masks = key_padding_mask, attn_mask
        is_constant = not any(map(_tensors.needs_grad, masks))
        if is_constant and not self.training and (attn_mask is not None or not is_causal):
            if not query.is_nested:
                result = self._dense(query, key, value, *masks, need_weights, average_attn_weights)
            elif query is key is value and all(x is None for x in masks) and not need_weights:
                result = self._ragged(query)
            else:
                result = None
            if result is not None:
                return result
        options = need_weights, attn_mask, average_attn_weights, is_causal
        return super().forward(query, key, value, key_padding_mask, *options)  # type: ignore[no-any-return]

    def _dense(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        padding: Tensor | None,
        mask: Tensor | None,
        need_weights: bool,
        average: bool,
    ) -> tuple[Tensor, Tensor | None] | None:
        if not query.ndim == key.ndim == value.ndim == 3:
            return None
        width, operands = self.embed_dim, {}
        for i, (name, x) in enumerate(zip("qkv", (query, key, value), strict=True)):
            if (y := self.product(x, first=i * width, count=width)) is None:
                return None
            y = y.unflatten(-1, (self.num_heads, self.head_dim))
            operands[name] = y.transpose(1, 2) if self.batch_first else y.permute(1, 2, 0, 3)
        (batch, heads, queries, _), keys = operands["q"].shape, operands["k"].size(2)
        if padding is not None:
            if padding.shape != (batch, keys):
                return None
            operands["bias"] = _additive(padding)[:, None, None]
        if mask is not None:
            if mask.shape not in ((queries, keys), (batch * heads, queries, keys)):
                return None
            bias = _additive(mask) if mask.ndim == 2 else _additive(mask).unflatten(0, (-1, heads))
            operands["bias"] = bias + operands["bias"] if "bias" in operands else bias
        y = call(_ops.ATTENTION, operands, like=operands["q"])
        y = y.transpose(1, 2) if self.batch_first else y.permute(2, 0, 1, 3)
        weights = None
        if need_weights:
            del operands["v"]
            weights = call(_ops.ATTENTION_WEIGHTS, operands)
            weights = weights.mean(1) if average else weights
        return self.out_proj.forward(y.flatten(2)), weights

    def _ragged(self, x: Tensor) -> tuple[Tensor, None] | None:
        """nn.TransformerEncoder turns a padded batch into a nested tensor."""
        rows, lengths = _rows(x)
        if (y := self.product(rows)) is None:
            return None
        q, k, v = y.unflatten(-1, (3, self.num_heads, self.head_dim)).unbind(-3)
        y = call(_ops.RAGGED_ATTENTION, {"q": q, "k": k, "v": v, "lengths": lengths})
        return _nested(self.out_proj.forward(y.flatten(1)), lengths), None


@cache
def packed_class(mixin: type[Packed], original: type[nn.Module]) -> Any:
    return type(f"Packed{original.__name__}", (mixin, original), {})


def _new(mixin: type, original: type) -> Any:
    """An empty module. Pickles name this function, and the classes above."""
    return object.__new__(packed_class(mixin, original))


def _rows(nested: Tensor) -> tuple[Tensor, list[int]]:
    sequences = nested.unbind()
    return torch.cat(sequences), [len(x) for x in sequences]


def _nested(rows: Tensor, lengths: list[int]) -> Tensor:
    return torch.nested.as_nested_tensor(list(rows.split(lengths)))


def _additive(mask: Tensor) -> Tensor:
    """In nn.MultiheadAttention's boolean masks, True hides a key."""
    return mask if mask.is_floating_point() else torch.where(mask, -torch.inf, 0.0)
