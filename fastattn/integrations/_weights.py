"""Weights that are held once, in packed form, and still read as the tensors that they were."""

import math
import secrets
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from fastattn._blocks.linear import WIDEST_STRIP, Linear
from fastattn._core.quantize import Quantize
from fastattn.integrations import _tensors

# A graph can hold only tensors, so it names a map by a key. Keys are random, so that a graph which
# was saved cannot find another model's map in another process.
_MAPS: weakref.WeakValueDictionary[int, "Map"] = weakref.WeakValueDictionary()
_READ_ONLY = (
    "an accelerated model's packed weights cannot be changed in place; change the original model "
    "and accelerate it again, or use load_state_dict"
)
_OUTDATED = (
    "the original of this accelerated model has changed, and with it any tensors that they share; "
    "accelerate it again. To keep the two apart, accelerate copy.deepcopy(model)"
)
Source = tuple[Tensor, int]  # an empty tensor that counts the writes to a weight, and that count


class Map:
    """A packed matrix, which holds only while the weight that it was made from is unchanged.

    Otherwise a model would run on its old weights beside the original's new biases and norms.
    """

    def __init__(self, linear: Linear, source: Source | None = None) -> None:
        self._linear, self.source = linear, source
        self.key = torch.tensor(key := secrets.randbits(63), device="cpu")
        _MAPS[key] = self

    def linear(self) -> Linear:
        if self.source and self.source[0]._version != self.source[1]:
            raise RuntimeError(_OUTDATED)
        return self._linear


def source_of(weight: Tensor) -> Source | None:
    if hasattr(weight, "_source") or weight.is_inference():
        return getattr(weight, "_source", None)
    counter = weight.detach()
    counter.data = weight.new_empty(0)  # lets go of the memory, but still shares `_version`
    return counter, counter._version


@cache
def _count_fused_writes() -> None:
    """PyTorch's fused optimisers, unlike its others, would leave `_version` as it was."""

    def count(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        fused = (
            x for group in optimizer.param_groups if group.get("fused") for x in group["params"]
        )
        if written := [x for x in fused if x.is_cpu and x.grad is not None]:
            torch.autograd.graph.increment_version(written)

    register_optimizer_step_post_hook(count)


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
    _count_fused_writes()
    values = _tensors.as_array("weight", rows.detach().float().contiguous())
    matrix = Map(Linear(values, None, quantize=quantize))
    layout = rows.new_empty(rows.shape, dtype=dtype, device="meta")
    layout = layout.T if transposed else layout
    weight: PackedWeight = PackedWeight(matrix.key, tuple(rows.shape), layout, matrix)
    weight.recipe, weight._is_param = (dtype, transposed, quantize), True
    return weight


class PackedWeight(Tensor):  # type: ignore[misc]
    """A read-only view, with the strides of `layout`, of the (outputs, inputs) matrix of a map.

    An operation that reads it gets an unpacked copy. Its own views are of this class too, so that
    a write through one is refused, and not lost.
    """

    key: Tensor
    whole: tuple[int, ...]
    matrix: Map | None  # keeps it alive. The stand-ins of a compiler have none
    recipe: tuple[torch.dtype, bool, Quantize] | None = None  # `pack`'s arguments; a view has none

    def __new__(
        cls, key: Tensor, whole: tuple[int, ...], layout: Tensor, matrix: Map | None
    ) -> Any:
        self = Tensor._make_wrapper_subclass(
            cls, *_geometry(layout), dtype=layout.dtype, device="cpu"
        )
        self.key, self.whole, self.matrix = key, whole, matrix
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
                    Tensor, lambda x: cls(weight.key, weight.whole, x, weight.matrix), views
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
        matrix = Map(_map_for(self.key))  # the same memory, which never changes
        twin = PackedWeight(matrix.key, self.whole, self, matrix)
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
    """`count` outputs of activation(x weight^T + bias), from `first`, in float32."""
    x, skipped = _dense_float32(x), first % WIDEST_STRIP
    bias = None if bias is None else _dense_float32(bias)
    *leading, _ = x.shape
    out = x.new_empty((*leading, skipped + count))
    rows, biases = math.prod(leading), 0 if bias is None else bias.data_ptr()
    linear.at(
        x.data_ptr(), rows, biases, activation, out.data_ptr(), first - skipped, first + count
    )
    return out[..., skipped:].contiguous() if skipped else out


def _dense_float32(x: Tensor) -> Tensor:
    """Asking costs less than a conversion that has nothing to do."""
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()


def _geometry(x: Tensor) -> tuple[Any, Any, int]:
    return x.shape, x.stride(), x.storage_offset()


def _map_for(key: Tensor) -> Linear:
    if (matrix := _MAPS.get(int(key))) is None:
        raise RuntimeError("a graph of an accelerated model runs only while that model is loaded")
    return matrix.linear()


@torch.library.custom_op("fastattn::unpack", mutates_args=())  # type: ignore[untyped-decorator]
def _unpack(key: Tensor, outputs: int, inputs: int) -> Tensor:
    return torch.from_numpy(_map_for(key).parameters()[0]).clone()


@torch.library.custom_op("fastattn::linear", mutates_args=())  # type: ignore[untyped-decorator]
def traced_multiply(key: Tensor, x: Tensor, bias: Tensor | None, first: int, count: int) -> Tensor:
    linear = _map_for(key)
    outputs, inputs = linear.shape
    bias = None if bias is None else bias.expand(outputs)
    if x.shape[-1] != inputs or not 0 <= first <= first + count <= outputs:
        raise ValueError(f"x must have {inputs} features, got shape {tuple(x.shape)}")
    return multiply(linear, x, bias, "identity", first, count)


_unpack.register_fake(lambda key, *shape: key.new_empty(shape, dtype=torch.float32))
traced_multiply.register_fake(
    lambda key, x, bias, first, count: x.new_empty(*x.shape[:-1], count, dtype=torch.float32)
)
