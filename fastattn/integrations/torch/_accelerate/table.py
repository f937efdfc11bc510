"""The table of rules, and what every converted module has in common."""

import pkgutil
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fastattn._core.quantize import Quantize, arithmetic_for
from fastattn.integrations.torch._accelerate import pickles, weights
from fastattn.integrations.torch._accelerate.weights import PackedWeight

Status = tuple[str | None, str]  # the arithmetic that runs, and why it is not what was asked
RULES: dict[str, "Rule"] = {}
_FOLDERS = {"torch": "torch._accelerate.rules", "transformers": "transformers._rules"}


class Converted(nn.Module):  # type: ignore[misc]
    """Mixed into the class of a converted module, which so keeps its hooks and attributes."""

    _rule: ClassVar["Rule"]
    _original: ClassVar[type]
    _quantize: Quantize

    def _packed_weights(self) -> dict[str, Any]:
        return {name: x for name, x in self._parameters.items() if type(x) is PackedWeight}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `to`, `half` and the like. Other threads may be running the module meanwhile,
        since `pipeline` and `encode` call `to("cpu")`.
        """
        for weight in (packed := self._packed_weights()).values():
            if fn(probe := torch.empty(0, dtype=weight.dtype, device="cpu")) is not probe:
                weights.pack(weight, fn(weight.unpacked()), weight.matrix.settings)
        rest = object.__new__(original_class(self))  # a twin, with only the other parameters
        others = {name: x for name, x in self._parameters.items() if name not in packed}
        vars(rest).update(vars(self), _parameters=others)
        rest._apply(fn, recurse)
        self._parameters.update(others)
        return self

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, *args: Any
    ) -> None:
        """PyTorch loads an ordinary weight, which is then packed again."""
        packed = {name: x for name, x in self._packed_weights().items() if prefix + name in state}
        self._parameters.update({x: nn.Parameter(packed[x].copied(), False) for x in packed})
        try:
            super()._load_from_state_dict(state, prefix, metadata, *args)
        finally:
            for name, weight in packed.items():
                # `assign=True` gives this module a new parameter, and so undoes any tie.
                target = nn.Parameter() if metadata.get("assign_to_params_buffers") else weight
                weights.pack(target, self._parameters[name], weight.matrix.settings)
                self._parameters[name] = target

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name, weight in () if keep_vars else self._packed_weights().items():
            # A tied weight is one tensor under all its names, by which `save_pretrained` knows it.
            values = vars(weight.matrix).get("saved", lambda: None)()
            values = values if any(x is values for x in state.values()) else weight.copied()
            state[prefix + name], weight.matrix.saved = values, weakref.ref(values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        made = pickles.reduced("module", self._rule.name, self._original)
        return *made, self.__getstate__()


class Rule:
    """How one kind of module is converted. Defining a subclass with a `name` adds it to the table.

    Pickles hold the name. Of the rules that match a class, the one of highest rank is tried first.
    """

    name: ClassVar[str]
    types: ClassVar[tuple[str, ...]] = ()  # the classes, by full name, that it and theirs match
    wrappers: ClassVar[tuple[str, ...]] = ()  # other libraries that may wrap their stock `forward`
    rank: ClassVar[int] = 2
    takes_root: ClassVar[bool] = True  # False if it is not worth changing the model's own class
    kind: ClassVar[str | None] = None  # the kind of its row in `explain`, if it has one
    mixin: ClassVar[type[Converted] | None] = None
    weight: ClassVar[str | None] = None  # the parameter to pack
    transposed: ClassVar[bool] = False  # whether that is (inputs, outputs)

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            cls.name, RULES[name] = name, cls()

    def matches(self, cls: type) -> bool:
        return any(_full_name(x) in self.types for x in cls.__mro__)

    def matches_forward(self, cls: type) -> bool:
        definer = next(x for x in cls.__mro__ if "forward" in vars(x))
        return _full_name(definer) in self.types and is_stock(definer, *self.wrappers)

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        """Why the module must stay as it is, or "" if it can be converted."""
        if self.mixin and "forward" in vars(module):
            return "its forward is replaced, as by the hooks of Accelerate's dispatch_model"
        if self.mixin and self.types and not self.matches_forward(type(module)):
            return "its class has a forward of its own, or a patched one"
        if self.weight is None:
            return ""
        weight = module._parameters.get(self.weight)
        if type(weight) not in (nn.Parameter, PackedWeight) or hasattr(module, "parametrizations"):
            return "its weight is pruned, parametrised or of a special class"
        return weights.refusal(weight, quantize)

    def settings(self, module: nn.Module, quantize: Quantize, *rest: Any) -> weights.Settings:
        """How to pack the weight. `rest` is whether it is tied, and the module's name."""
        return weights.Settings(self.transposed, quantize, *rest)

    def packed(self, module: nn.Module) -> Any:
        return module._parameters.get(self.weight)

    def examples(self, module: nn.Module) -> Iterable[tuple[Any, ...]] | None:
        """Arguments on which to try the rule, if it stands in for more than a leaf."""
        return None

    def prepare(self, module: nn.Module) -> None:
        """Finish a module that has its mixin and its packed weight."""

    def status(self, module: nn.Module) -> Status:
        if type(weight := self.packed(module)) is not PackedWeight:
            return None, "its weight has been replaced or cannot be packed; accelerate it again"
        ran, (best, reason) = weight.matrix.linear.arithmetic, arithmetic_status(module._quantize)
        return ran, reason if ran == best else f"its shape does not suit {best}"


class Holder(Rule, name="holder"):
    """A module, such as an embedding, that shares its weight with a converted one."""

    mixin = Converted


def arithmetic_status(quantize: Quantize) -> tuple[str, str]:
    best = arithmetic_for(quantize).name
    return best, "" if best == (quantize or "float32") else f"this CPU is no faster in {quantize}"


def is_stock(cls: Any, *wrappers: str) -> bool:
    """Whether the class's `forward` comes from the class's own library, or one of `wrappers`."""
    home = getattr(cls.forward, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] in (cls.__module__.partition(".")[0], *wrappers)


def original_class(module: nn.Module) -> Any:
    if isinstance(module, Converted):
        return module._original
    return parametrize.type_before_parametrizations(module)


def set_class(module: nn.Module, cls: type) -> None:
    """A parametrised module has a class of its own, which refers to it and must stay on top."""
    module.__class__ = cls
    if parametrize.is_parametrized(module):
        parametrize._inject_new_class(module)
        for name in module.parametrizations:
            parametrize._inject_property(module, name)


class _Memo(dict[str, Any]):
    def __reduce__(self) -> Any:
        return pickles.reduced("memo")


pickles.READERS["memo"] = _Memo


def memo(module: nn.Module) -> dict[str, Any]:
    """A place for what the module can work out again. Copies and pickles of it start empty."""
    if (found := vars(module).get("_memo")) is None:
        found = module.__dict__["_memo"] = _Memo()
    return found  # type: ignore[no-any-return]


def kind_of(module: nn.Module) -> str | None:
    return next((x.kind for x in rules_for(original_class(module)) if x.kind), None)


@cache
def rules_for(cls: type) -> list[Rule]:
    for library in _FOLDERS.keys() & {x.__module__.partition(".")[0] for x in cls.__mro__}:
        _import_rules(library)
    if cls.__module__.startswith("transformers_modules."):  # a checkpoint's own code
        _import_rules("transformers")
    return sorted((x for x in RULES.values() if x.matches(cls)), key=lambda x: -x.rank)


@cache
def _import_rules(library: str) -> None:
    # transformers 4 lacks what its rules import, and so keeps its own attention.
    with suppress(*[ImportError] * (library == "transformers")):
        folder = import_module(f"fastattn.integrations.{_FOLDERS[library]}")
        for file in pkgutil.iter_modules(folder.__path__):
            import_module(f"{folder.__name__}.{file.name}")


@cache
def converted_class(rule: str, original: type) -> Any:
    rules_for(original)  # imports the rule
    names = {"_rule": RULES[rule], "_original": original, "__module__": original.__module__}
    return type(original.__name__, (RULES[rule].mixin, original), names)  # type: ignore[arg-type]


pickles.READERS["module"] = lambda *args: object.__new__(converted_class(*args))


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def seeded(*shape: int) -> Tensor:
    """Normal numbers for an example, which leave PyTorch's own generator as it was."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
