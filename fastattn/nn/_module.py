"""What every layer has: named parameters, which are loaded all or not at all, and a pickle."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.output import narrowed
from fastattn._core.pickles import check_format

if TYPE_CHECKING:
    from typing_extensions import Self

Source: TypeAlias = Literal["fastattn", "mindspore", "torch"]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Named: TypeAlias = tuple[str, Any]  # an argument, with the name that the caller knows it by
Class = TypeVar("Class", bound="type[Module]")

_FORMAT = 2  # of pickles. Format 1 held rounded weights as floats
# Arguments that have no effect. Their values may not pickle, so a pickle leaves them out.
_IGNORED = ("parallel_config", "lambda_func", "compute_dtype")


class Module:
    """A tree of layers. A branch overrides `_parts`, and a leaf is a `Leaf`."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _unstated: tuple[str, ...] = ()  # see `differs_from_torch`

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._arguments = args, kwargs
        return self

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters, under MindSpore's names. Every weight is (out, in)."""
        return {
            prefix + name: array
            for prefix, leaf in self._tree("fastattn")
            if isinstance(leaf, Leaf)
            for name, array in zip(leaf._shapes("fastattn"), leaf._parameters(), strict=False)
        }

    def load_state_dict(self, params: Mapping[str, Any], *, source: Source = "fastattn") -> None:
        """Copy in every parameter, or raise one error that lists all faults and change nothing.

        `source` says whose names and layouts `params` has: those of `state_dict`, of MindSpore
        1.5, or of the matching `torch.nn` class.
        """
        if source not in ("fastattn", "mindspore", "torch"):
            raise ValueError(f"source must be 'fastattn', 'mindspore' or 'torch', got {source!r}")
        if not isinstance(params, Mapping):
            raise TypeError(f"params must map names to arrays, got {type(params).__name__}")
        if source == "torch" and self._unstated:
            hint = " (its 'gelu' is 'gelu_erf' here)" if "hidden_act" in self._unstated else ""
            raise ValueError(
                f"source='torch' needs a layer built with {' and '.join(self._unstated)} stated: a "
                f"state dict holds no settings, and PyTorch has other defaults{hint}"
            )
        tree = self._tree(source)
        needs = {x: x._needs(prefix, source, params) for prefix, x in tree if isinstance(x, Leaf)}
        shapes = {name: shape for own in needs.values() for name, shape in own.items()}
        faults = [f"missing: {name}" for name in shapes if name not in params]
        faults += [f"unexpected: {name}" for name in params if name not in shapes]
        arrays = {}
        for name in shapes.keys() & params.keys():
            try:
                arrays[name] = parameter(name, params[name], shapes[name])
            except (TypeError, ValueError) as error:  # noqa: PERF203
                faults.append(str(error))
        if faults:
            raise ValueError(
                f"params do not fit this {type(self).__name__}, with source={source!r}:\n  "
                + "\n  ".join(sorted(faults))
            )
        for leaf, names in needs.items():
            leaf._load(source, *(arrays[name] for name in names))

    def _parts(self, source: Source) -> Mapping[str, Module]:
        """The layers inside, by the prefix that `source` gives their parameters."""
        return {}

    def _tree(self, source: Source, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This layer and all inside it, each with the whole prefix of its parameters."""
        yield prefix, self
        for name, part in self._parts(source).items():
            yield from part._tree(source, prefix + name)

    def _named_arguments(self) -> dict[str, Any]:
        args, kwargs = self._arguments
        bound = inspect.signature(type(self).__init__).bind(self, *args, **kwargs)
        given = list(bound.arguments.items())[1:]
        return {name: value for name, value in given if name not in _IGNORED}

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self._named_arguments().items())
        return f"{type(self).__name__}({', '.join(arguments)})"

    # A pickle holds only what is public, and so neither a packed layout nor a private name.

    def __getstate__(self) -> dict[str, Any]:
        params = self._pickled_params()
        return {"format": _FORMAT, "arguments": self._named_arguments(), "params": params}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(self, state, _FORMAT)
        self._arguments = (), state["arguments"]
        type(self).__init__(self, **state["arguments"])
        self._unpickle_params(state["params"])

    def _pickled_params(self) -> dict[str, Array]:
        return self.state_dict()

    def _unpickle_params(self, params: dict[str, Array]) -> None:
        self.load_state_dict(params)


class Leaf(Module):
    """A layer with parameters of its own. `_load` and `_parameters` keep the order of `_shapes`."""

    _shapes: Callable[[Source], Shapes]
    _load: Callable[..., None]  # (source, *arrays)
    _parameters: Callable[[], list[Array]]

    def _needs(self, prefix: str, source: Source, given: Mapping[str, Any]) -> Shapes:
        return {prefix + name: shape for name, shape in self._shapes(source).items()}


def differs_from_torch(*names: str) -> Callable[[Class], Class]:
    """For a class whose defaults for those arguments are not PyTorch's.

    A layer built without one of them refuses PyTorch's parameters, and so do the layers inside it.
    """

    def decorate(kind: Any) -> Any:
        init, signature = kind.__init__, inspect.signature(kind.__init__)

        @functools.wraps(init)
        def build(self: Module, /, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **kwargs)
            stated = signature.bind(self, *args, **kwargs).arguments
            for _, part in self._tree("fastattn"):
                part._unstated = tuple(name for name in names if name not in stated)

        kind.__init__ = build
        return kind

    return decorate


def parameter(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
    """A weight or bias as an array of float32 or narrower."""
    if hasattr(value, "detach"):  # a torch tensor, which NumPy cannot view if bfloat16 or trainable
        value = value.detach().float() if value.is_floating_point() else value
    array = checks.floats(name, value)
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array if array.itemsize == 2 else narrowed(array, FLOAT32)
