"""Weights that are held once, in packed form, and still read as the tensors that they were."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate import pickles, products
from fastattn.integrations.torch._operators import tensors
from fastattn.layers.convolution import Convolution, as_rows
from fastattn.layers.linear import LARGEST_ROUNDED, Linear, rounded

aten = torch.ops.aten


class Settings(NamedTuple):
    transposed: bool  # whether the weight is (inputs, outputs)
    quantize: Quantize
    is_tied: bool  # to an embedding or the like, for which it is also kept unpacked
    owner: str  # the module's name
    taps: tuple[int, ...] = ()  # of a convolution
    groups: int = 1


class Matrix:
    """A weight with a packed row for each output. It never changes, so copies share it."""

    def __init__(self, stored: dict[str, Tensor], dtype: torch.dtype, *settings: Any) -> None:
        """`stored` has the "values", or their "levels" and "scales"."""
        self.dtype, self.settings = dtype, Settings(*settings)
        _, quantize, _, _, taps, groups = self.settings
        if (rows := stored.get("values")) is None:
            array = rounded(*(tensors.as_array(x, stored[x]) for x in ("levels", "scales")))
        else:
            array = as_rows(tensors.as_array("weight", rows.detach().float().contiguous()))
        self.linear = (
            Convolution(array, taps, groups, quantize)
            if taps
            else Linear(array, None, quantize=quantize)
        )
        outputs, depth = self.linear.shape
        self.shape = outputs, depth // math.prod(taps), *taps
        with torch.inference_mode(False):
            self.key = products.key_for(self.linear)
            self.dense = torch.empty(0, dtype=dtype, device="cpu")
            if rows is not None and self.settings.is_tied:
                self.dense = self.dense.new_empty(rows.shape).copy_(rows.detach())

    def stored(self) -> dict[str, Tensor]:
        if self.settings.is_tied:
            return {"values": self.dense}
        if self.linear.arithmetic == "float32":
            return {"values": products.values(self.linear).to(self.dtype)}
        array = self.linear.parameters(as_stored=True)[0]
        levels, scales = (torch.from_numpy(array[x].copy()) for x in ("levels", "scale"))
        return {"levels": levels, "scales": scales}

    def weight(self) -> Any:
        with torch.inference_mode(False):
            layout = torch.empty(self.shape, dtype=self.dtype, device="meta")
            layout = layout.T if self.settings.transposed else layout
            weight = PackedWeight(self.key, self.dense, self.shape, layout, self)
        weight._is_param = weight.is_whole = True
        return weight


pickles.READERS["weight"] = lambda *args: Matrix(*args).weight()


def refusal(values: Tensor, quantize: Quantize) -> str:
    """Why these values cannot be packed, if they cannot."""
    if type(values) is PackedWeight and values.is_whole:
        return ""
    if values.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {values.dtype}"
    if not values.is_cpu or values.layout is not torch.strided or not values.numel():
        return "its weight is empty, sparse or not on the CPU"
    if values.ndim < 2:
        return "its weight is not a matrix"
    if quantize and not all(abs(float(x)) < LARGEST_ROUNDED for x in values.aminmax()):
        return "its weight is not finite, and so cannot be rounded"
    return ""


def pack(weight: Tensor, values: Tensor, settings: Settings) -> None:
    """Give `weight` these values: packed if they can be, and else as an ordinary parameter."""
    values = values.unpacked() if type(values) is PackedWeight else values
    if refusal(values, settings.quantize):
        _become(weight, nn.Parameter(values.detach().clone(), False))
    else:
        rows = values.T if settings.transposed else values
        _become(weight, Matrix({"values": rows}, values.dtype, *settings).weight())


def unpack(weight: "PackedWeight") -> None:
    _become(weight, nn.Parameter(weight.copied(), False))


def _become(weight: Tensor, new: Tensor) -> None:
    """The object stays, so everything that holds it, such as a tied layer, sees the change."""
    for name in "key", "dense", "whole", "matrix", "is_whole", "_is_param":
        vars(weight).pop(name, None)
    vars(weight).update(vars(new))
    weight.__class__, new.__class__ = new.__class__, weight.__class__
    torch._C._swap_tensor_impl(weight, new)  # `swap_tensors` refuses a weight that a graph has seen


class PackedWeight(Tensor):  # type: ignore[misc]
    """A read-only view, with the strides of `layout`, of a matrix whose shape is `whole`.

    An operation that reads it gets an unpacked copy, unless it is a product that the kernel takes.
    Its own views are of this class too, so that a write through one is refused, and not lost.
    """

    is_whole = False  # True for the weight itself, and False for a view

    def __new__(cls, key: Tensor, dense: Tensor, whole: Any, layout: Tensor, matrix: Any) -> Any:
        geometry = _geometry(layout)
        self = Tensor._make_wrapper_subclass(cls, *geometry, dtype=layout.dtype, device="cpu")
        self.key, self.dense, self.whole = key, dense, whole
        self.matrix = matrix  # keeps it alive. The stand-ins of a compiler have none
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, func._schema.arguments
        given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
        for weight in (x for x in tree_leaves(written) if isinstance(x, cls)):
            weight.data = weight  # which refuses
        # Inference mode passes on whole operators, such as `reshape`, which only may be a view.
        has_parts = func.is_view or func in (aten.linear.default, aten.matmul.default)
        if has_parts and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view:
            weight = args[0]
            if func is aten.view.dtype:
                return func(weight.copied(), *args[1:])
            layout = torch.empty(weight.whole, dtype=weight.dtype, device="meta")
            views = func(layout.as_strided(*_geometry(weight)), *args[1:], **kwargs)
            parts = weight.key, weight.dense, weight.whole
            with torch.inference_mode(weight.is_inference()):
                return tree_map_only(Tensor, lambda x: cls(*parts, x, weight.matrix), views)
        if func in (aten.mm.default, aten.addmm.default) and not kwargs:
            *bias, x, weight = args
            if not isinstance(x, cls) and isinstance(weight, cls) and weight._is_factor_of(x):
                y = products.traced_multiply(weight.key, x, weight.whole[0])
                return (y + bias[0] if bias else y).to(x.dtype)
        if func is aten.convolution.default and isinstance(weight := args[1], cls):
            if torch.jit.is_tracing():  # which would record the result as a constant
                raise RuntimeError(
                    "torch.jit.trace cannot follow a packed weight; use the original"
                )
            x, _, bias, *steps, transposed, _, groups = args
            if not transposed and weight._is_kernel_for(x, groups) and not isinstance(bias, cls):
                return products.traced_convolve(weight.key, x, bias, weight.whole, *steps).to(
                    x.dtype
                )
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        return func(*args, **kwargs)

    def _is_factor_of(self, x: Tensor) -> bool:
        """Whether `x @ self` is the product for which the matrix was packed."""
        outputs, inputs, *taps = self.whole
        fits = (
            not taps
            and x.dtype == self.dtype
            and x.layout is torch.strided
            and x.shape[1:] == (inputs,)
        )
        return bool(fits and _geometry(self) == ((inputs, outputs), (1, inputs), 0))

    def _is_kernel_for(self, x: Tensor, groups: int) -> bool:
        """Whether this is a convolution's whole weight, and takes `x` in one group."""
        fits = x.dtype == self.dtype and x.ndim == self.ndim > 2 and not isinstance(x, PackedWeight)
        is_whole = self.shape == self.whole and self.is_contiguous()
        return bool(fits and is_whole and groups == 1 and x.numel() and x.shape[1] == self.shape[1])

    def unpacked(self) -> Tensor:
        rows = (
            self.dense
            if self.dense.numel()
            else products.unpack(self.key, self.whole).to(self.dtype)
        )
        return rows.as_strided(*_geometry(self))

    def copied(self) -> Tensor:
        return self.unpacked().clone(memory_format=torch.contiguous_format)

    # These reach a tensor's memory without an operator.
    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        name = self.matrix.settings.owner if self.matrix else "a layer"
        raise RuntimeError(
            f"the weight of {name!r} is packed, and cannot be changed in place; use "
            f"load_state_dict, or accelerate the original again with that module in `skip`"
        )

    def numpy(self, *, force: bool = False) -> Any:
        array = self.copied().numpy()
        array.flags.writeable = False
        return array

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a packed weight has no memory to share; clone it first")

    def tolist(self) -> Any:
        return self.unpacked().tolist()

    def __repr__(self) -> str:
        return f"PackedWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_whole:
            return self.__deepcopy__({}).__reduce_ex__(protocol)
        return pickles.reduced("weight", self.matrix.stored(), self.dtype, *self.matrix.settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self.is_whole:
            return self.matrix.weight()
        return nn.Parameter(self.copied(), False) if "_is_param" in vars(self) else self.copied()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["key", "dense"], (self.whole, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> Tensor:
        whole, dtype, offset = context
        layout = torch.empty(whole, dtype=dtype, device="meta").as_strided(shape, strides, offset)
        return PackedWeight(inner["key"], inner["dense"], whole, layout, None)


def result_type(x: Tensor, weight: Any) -> Any:
    """The type of the product of `x` and `weight`, or None if PyTorch must compute it."""
    if type(weight) is not PackedWeight or not weight.is_whole or tensors.needs_grad(weight):
        return None
    if torch.is_autocast_enabled("cpu") and x.is_floating_point() and x.dtype != torch.float64:
        return torch.get_autocast_dtype("cpu")
    return x.dtype if x.dtype is weight.dtype else None


def product(
    x: Any,
    weight: Any,
    bias: Any,
    transposed: bool = False,
    activation: str = "identity",
    first: int = 0,
    count: int = 0,
    residual: Any = None,
    join: str = "add",
) -> Tensor | None:
    """activation(x weight^T + bias) and the residual, or `count` of those columns from `first`.

    This is the short way to the kernel, for a plain call. None means that the call must go through
    PyTorch, which then gives gradients, graphs and errors of its own.
    """
    if x is None or not (tensors.is_plain(x, bias, residual) and (dtype := result_type(x, weight))):
        return None
    matrix, (outputs, *inputs), shape = weight.matrix, weight.whole, [*x.shape]
    if shape[-1:] != inputs or matrix.settings.transposed != transposed:
        return None
    shape[-1] = count or outputs
    if not (bias is None or bias.shape == (outputs,)):
        return None
    if not (residual is None or ([*residual.shape] == shape and residual.dtype is dtype)):
        return None
    y = products.multiply(matrix.linear, x, shape, bias, activation, first, residual, join)
    return y if dtype is torch.float32 else y.to(dtype)


def project(layer: nn.Module, x: Tensor) -> Tensor:
    """A linear layer's result, for a parent that reads its weights and never calls it."""
    operands = x, layer.weight, layer.bias
    return nn.functional.linear(*operands) if (y := product(*operands)) is None else y


def _geometry(x: Tensor) -> tuple[Any, Any, int]:
    return x.shape, x.stride(), x.storage_offset()
