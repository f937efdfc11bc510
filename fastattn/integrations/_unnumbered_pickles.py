"""The migration of accelerated models that release 0.2.0 pickled, before they had a format number.

Those pickles name everything below, in the modules of MODULES, for which this one stands in.
"""

from functools import partial
from importlib import import_module
from typing import Any

MODULES = "_accelerate", "_forwards", "_modules", "_weights"

# The old mixins, as today's rules.
Linear, Conv1D, MultiheadAttention = "linear", "transposed linear", "multihead attention"


def _unpickle(what: str, *args: Any) -> Any:
    return import_module("fastattn.integrations.torch")._unpickle(1, what, *args)


def _new(rule: str, original: type) -> Any:
    return _unpickle("module", rule, original)


def pack(rows: Any, dtype: Any, transposed: bool, quantize: str | None) -> Any:
    return _unpickle("weight", {"values": rows}, dtype, transposed, quantize, False, "a layer")


def TiedWeight(values: Any, requires_grad: bool) -> Any:  # noqa: N802
    """The embedding that shares it is out of reach here, so it stays an ordinary parameter."""
    return import_module("torch").nn.Parameter(values, requires_grad)


def _stop_sharing(*_: Any) -> None:
    """A hook on `load_state_dict`. A model that was unpickled shares nothing."""


class FusedForward(partial[Any]):
    """It stood in for a method of its parent, and now only calls that."""

    def __new__(cls) -> Any:
        return super().__new__(cls, print)  # `__setstate__` gives the real function

    def __setstate__(self, state: Any) -> None:
        method = getattr(type(state["parent"]), state["method"])
        super().__setstate__((method, (state["parent"],), {}, None))  # type: ignore[misc]

    def __reduce__(self) -> Any:
        return partial, (self.func, *self.args)


FusedSequence = FusedForward
