"""Weights that are held once, in packed form, and still read as the tensors that they were."""

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastattn._blocks.linear import WIDEST_STRIP, Linear
from fastattn._core.quantize import Quantize
from fastattn.integrations import _tensors

# A graph can hold only tensors, so it names a map by a key. Keys are random, so that a graph which
# was saved cannot find another model's map in another process.
_MAPS: weakref.WeakValueDictionary[int, Linear] = weakref.WeakValueDictionary()
_READ_ONLY = (
    "an accelerated model's packed weights cannot be changed in place; change the original model "
    "and accelerate it again, or use load_state_dict"
)


def is_packable(weight: object) -> bool:
    return bool(
        isinstance(weight, Tensor)
        and type(weight) in (nn.Parameter, TiedWeight)
        and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and weight.layout is torch.strided
        and weight.is_cpu
        and weight.ndim == 2
        and weight.numel()
    )


def pack(rows: Tensor, dtype: torch.dtype, transposed: bool, quantize: Quantize) -> "PackedWeight":
    """A weight of type `dtype` that reads as the (outputs, inputs) `rows`, or their transpose."""
    values = _tensors.as_array("weight", rows.detach().float().contiguous())
    linear, key = Linear(values, None, quantize=quantize), secrets.randbits(63)
    _MAPS[key] = linear
    layout = rows.new_empty(rows.shape, dtype=dtype, device="meta")
    layout = layout.T if transposed else layout
    handle = torch.tensor(key, device="cpu")
    weight: PackedWeight = PackedWeight(handle, tuple(rows.shape), layout, linear)
    weight.recipe, weight._is_param = (dtype, transposed, quantize), True
    return weight


class PackedWeight(Tensor):  # type: ignore[misc]
    """A read-only view, with the strides of `layout`, of the (outputs, inputs) matrix of a map.

    An operation that reads it gets an unpacked copy. Its own views are of this class too, so that
    a write through one is refused, and not lost.
    """

    key: Tensor
    whole: tuple[int, ...]
    linear: Linear | None  # keeps the map alive. The stand-ins of a compiler have none
    recipe: tuple[torch.dtype, bool, Quantize] | None = None  # `pack`'s arguments; a view has none

    def __new__(
        cls, key: Tensor, whole: tuple[int, ...], layout: Tensor, linear: Linear | None
    ) -> Any:
        self = Tensor._make_wrapper_subclass(
            cls, *_geometry(layout), dtype=layout.dtype, device="cpu"
        )
        self.key, self.whole, self.linear = key, whole, linear
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, func._schema.arguments
        given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
        if any(isinstance(x, cls) for x in tree_leaves(written)):
            raise RuntimeError(_READ_ONLY)
        # Inference mode passes on operators such as `to` and `reshape`, which only may be views.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and func is not torch.ops.aten.view.dtype:
            weight = args[0]
            layout = torch.empty(weight.whole, dtype=weight.dtype, device="meta")
            views = func(layout.as_strided(*_geometry(weight)), *args[1:], **kwargs)
            with torch.inference_mode(weight.is_inference()):
                return tree_map_only(
                    Tensor, lambda x: cls(weight.key, weight.whole, x, weight.linear), views
                )
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        return func(*args, **kwargs)

    def unpacked(self) -> Tensor:
        return _unpack(self.key, *self.whole).to(self.dtype).as_strided(*_geometry(self))

    # These reach a tensor's memory without an operator.
    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(_READ_ONLY)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.unpacked().numpy()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.unpacked().tolist()

    def __repr__(self) -> str:
        return f"PackedWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.recipe is None:
            return self.unpacked().clone().__reduce_ex__(protocol)
        return pack, (_unpack(self.key, *self.whole), *self.recipe)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.recipe is None:
            return self.unpacked().clone()
        twin = PackedWeight(self.key, self.whole, self, self.linear)  # a map never changes
        twin.recipe, twin._is_param = self.recipe, True
        return twin

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["key"], (self.whole, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> Tensor:
        whole, dtype, offset = context
        layout = torch.empty(whole, dtype=dtype, device="meta").as_strided(shape, strides, offset)
        return PackedWeight(inner["key"], whole, layout, None)


class TiedWeight(nn.Parameter):  # type: ignore[misc]
    """A weight that an embedding also reads. It stays whole, and a packed copy follows it."""

    _copy: tuple[object, PackedWeight | None] = None, None

    def packed(self, transposed: bool, quantize: Quantize) -> PackedWeight | None:
        state = self._version, self.data_ptr(), transposed, quantize
        if state != self._copy[0]:
            rows = self.T if transposed else self
            weight = pack(rows, self.dtype, transposed, quantize) if is_packable(self) else None
            self._copy = state, weight
        return self._copy[1]

    @property
    def data(self) -> Tensor:
        return self.detach()  # unlike PyTorch's `data`, this counts writes in `_version`

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)
        self._copy = None, None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return TiedWeight, (self.detach(), self.requires_grad)


def multiply(
    linear: Linear, x: Tensor, bias: Tensor | None, activation: str, first: int, count: int
) -> Tensor:
    """`count` outputs of activation(x weight^T + bias), from `first`. All must be float32."""
    x, skipped = x.contiguous(), first % WIDEST_STRIP
    *leading, depth = x.shape
    out = x.new_empty(*leading, skipped + count)
    biases = 0 if bias is None else bias.data_ptr()
    rows = x.numel() // depth
    linear.at(
        x.data_ptr(), rows, biases, activation, out.data_ptr(), first - skipped, first + count
    )
    return out[..., skipped:].contiguous() if skipped else out


def _geometry(x: Tensor) -> tuple[Any, Any, int]:
    return x.shape, x.stride(), x.storage_offset()


def _map_for(key: Tensor) -> Linear:
    if (linear := _MAPS.get(int(key))) is None:
        raise RuntimeError("a graph of an accelerated model runs only while that model is loaded")
    return linear


@torch.library.custom_op("fastattn::unpack", mutates_args=())  # type: ignore[untyped-decorator]
def _unpack(key: Tensor, outputs: int, inputs: int) -> Tensor:
    return torch.from_numpy(_map_for(key).parameters()[0]).clone()


@torch.library.custom_op("fastattn::linear", mutates_args=())  # type: ignore[untyped-decorator]
def traced_multiply(key: Tensor, x: Tensor, bias: Tensor | None, first: int, count: int) -> Tensor:
    linear = _map_for(key)
    outputs, inputs = linear.shape
    bias = None if bias is None else bias.float().expand(outputs).contiguous()
    if x.shape[-1] != inputs or not 0 <= first <= first + count <= outputs:
        raise ValueError(f"x must have {inputs} features, got shape {tuple(x.shape)}")
    return multiply(linear, x.float(), bias, "identity", first, count)


_unpack.register_fake(lambda key, *shape: key.new_empty(shape, dtype=torch.float32))
traced_multiply.register_fake(
    lambda key, x, bias, first, count: x.new_empty(*x.shape[:-1], count, dtype=torch.float32)
)
