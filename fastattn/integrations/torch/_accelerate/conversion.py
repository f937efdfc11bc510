"""The walk that applies the rules. It decides everything first, and only then changes the model."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate import table, weights
from fastattn.integrations.torch._accelerate.copying import copy_without_hooks
from fastattn.integrations.torch._accelerate.table import RULES, Rule

SKIPPED = "it is in skip"
_TOLERANCE = 1e-5  # of a trial, relative to the largest element of the result
_PASSED: set[object] = set()
_ON_TRIAL: ContextVar[bool] = ContextVar("on trial", default=False)


def convert(
    model: nn.Module, quantize: Quantize, skip: Sequence[str] = (), on_trial: Rule | None = None
) -> None:
    _revert(model)
    names = {module: name for name, module in model.named_modules()}
    skipped = {x for name in skip for x in model.get_submodule(name).modules()}
    plan: dict[nn.Module, Rule | str] = dict.fromkeys(skipped, SKIPPED)
    for module in (x for x in names if x not in skipped):
        is_root = module is model
        plan[module] = (is_root and on_trial) or _choose(module, quantize, is_root, not on_trial)
    tied = _settle_ties(plan, skipped, quantize)

    # Once frozen, a skipped encoder layer would take a short cut that misreads float masks.
    layers = (x for x in skipped if isinstance(x, nn.TransformerEncoderLayer))
    for x in set(model.parameters()) - {x for layer in layers for x in layer.parameters()}:
        x.requires_grad_(False)
    wanted: dict[int, weights.Settings] = {}
    for module, name in names.items():
        if isinstance(rule := plan[module], Rule) and rule.weight:
            key = id(module._parameters[rule.weight])
            wanted.setdefault(key, rule.settings(module, quantize, key in tied, name))
    _pack(model, wanted)
    for module, rule in plan.items():
        if isinstance(rule, str):
            vars(module).update({"_declined": rule} if rule else {})
        elif rule.mixin:
            table.set_class(module, table.converted_class(rule.name, table.original_class(module)))
            module._quantize = quantize
    for module, rule in plan.items():
        if isinstance(rule, Rule):
            rule.prepare(module)


def _pack(model: nn.Module, wanted: dict[int, weights.Settings]) -> None:
    """Pack these parameters, unless they are so already, and unpack any other."""
    for x in model.parameters():
        is_packed = type(x) is weights.PackedWeight
        if settings := wanted.get(id(x)):
            if not (is_packed and x.is_whole and x.matrix.settings == settings):
                weights.pack(x, x, settings)
        elif is_packed:
            weights.unpack(x)


def _revert(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("_declined", None)
        vars(module).pop("_memo", None)
        if isinstance(module, table.Converted):
            table.set_class(module, module._original)


def _choose(module: nn.Module, quantize: Quantize, is_root: bool, tries: bool) -> Rule | str:
    """The first rule that takes the module, or else the reason of the first that reports one."""
    reasons = []
    for rule in table.rules_for(table.original_class(module)):
        if is_root and not rule.takes_root:
            continue
        if not (reason := rule.refusal(module, quantize) or (tries and trial(rule, module))):
            return rule
        reasons += [reason] if rule.kind else []
    return reasons[0] if reasons else ""


def _settle_ties(plan: dict[Any, Rule | str], skipped: set[Any], quantize: Quantize) -> set[int]:
    """Amend the plan for weights that are shared. Return those that must also be kept unpacked."""
    holders, tied = defaultdict(list), set()
    for module, rule in plan.items():
        for name, x in module._parameters.items():
            packs = isinstance(rule, Rule) and name == rule.weight
            holders[id(x)].append((module, rule if packs else None))
    for key, uses in holders.items():
        rules = {rule for _, rule in uses}
        if len(rules) == 1:
            continue
        # A second copy of the weight pays only if it is smaller than the first.
        if not quantize or len(rules - {None}) > 1 or any(x in skipped for x, _ in uses):
            reason = "its weight is tied to a module that is not converted"
            plan.update({module: reason for module, rule in uses if rule})
        else:
            tied.add(key)
            plan.update(
                {x: RULES["holder"] for x, _ in uses if not getattr(plan[x], "mixin", None)}
            )
    return tied


def trial(rule: Rule, module: nn.Module) -> str:
    """Run a float32 copy of the module with the rule and without. Say how they differ, if they do.

    Modules of the same code, shapes and settings as one that has passed are not tried.
    """
    if _ON_TRIAL.get() or (examples := rule.examples(module)) is None:
        return ""
    key = rule, *((_methods(x), _settings(x)) for x in module.modules())
    if key in _PASSED:
        return ""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            original = copy_without_hooks(module, {})
        except TypeError:
            return "the rule could not be tried, since the module cannot be copied"
        _revert(original)
        _pack(original, {})
        convert(fast := copy_without_hooks(original.float(), {}), None, on_trial=rule)
        if not (verdict := copy_context().run(_compare, original, fast, examples)):
            _PASSED.add(key)
    return verdict


def _methods(module: nn.Module) -> tuple[Any, ...]:
    """Those that `forward` may call as well, since a subclass or a patch may change just one."""
    classes = (x for x in table.original_class(module).__mro__ if x is not nn.Module)
    members = (y for x in classes for name, y in vars(x).items() if not name.startswith("__"))
    return tuple(filter(inspect.isroutine, members))


def _settings(module: nn.Module) -> str:
    plain = [x for x in vars(module).items() if isinstance(x[1], int | float | str | tuple)]
    plain = [
        (name, x) for name, x in plain if name not in ("_quantize", "_declined", "_attends_in")
    ]
    return repr((plain, [getattr(x, "shape", None) for x in module._parameters.values()]))


def _compare(original: nn.Module, fast: nn.Module, examples: Any) -> str:
    _ON_TRIAL.set(True)  # so that `fast` uses its rules, and does not ask for their trial
    verdict = "the rule could not be tried, since the module took none of its examples"
    for args in examples:
        twins = [x.clone() if torch.is_tensor(x) else x for x in args]  # it may write to them
        try:
            wanted = tree_leaves(original(*twins))
        except Exception:  # an example may not fit
            continue
        try:
            for got, want in zip(tree_leaves(fast(*args)), wanted, strict=True):
                tolerance = _TOLERANCE * float(want.abs().max()) if torch.is_tensor(want) else 0
                torch.testing.assert_close(got, want, rtol=0, atol=tolerance)
        except Exception:
            return "the rule gave another result than the module did, when it was tried"
        verdict = ""
    return verdict
