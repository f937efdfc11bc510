"""An accelerated model as one safetensors file, with integers as integers.

A packed weight `w` is stored as `w:levels` and `w:scales`, or as `w:values`. Every other tensor is
under its own name. The metadata has a description in JSON, and a CRC-32 of that and the tensors.
"""

import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastattn._core.files import drafted
from fastattn.integrations.torch._accelerate import conversion, table
from fastattn.integrations.torch._accelerate.weights import Matrix, PackedWeight

Model = TypeVar("Model", bound=nn.Module)
_FORMAT = 1


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write an accelerated model's tensors to a safetensors file, for `load`.

    The file suits any CPU. It appears whole or not at all.
    """
    from safetensors.torch import save_file

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    settings = {x._quantize for x in model.modules() if isinstance(x, table.Converted)}
    if len(settings) != 1:
        raise ValueError("model must have modules that one call of accelerate has converted")
    tensors, packed, names = dict[str, Tensor](), {}, dict[int, str]()
    for name, _, _, x in _tensors(model):
        if names.setdefault(id(x), name) != name:
            continue
        if type(x) is PackedWeight and x.is_whole:
            tensors |= {f"{name}:{part}": y for part, y in x.matrix.stored().items()}
            packed[name] = str(x.dtype).removeprefix("torch."), x.matrix.settings
        else:  # safetensors refuses tensors that share memory
            tensors[name] = x.detach().clone(memory_format=torch.contiguous_format)
    # transformers keeps these settings beside the config, so `from_config` does not restore them.
    generation = getattr(model, "generation_config", None)
    description = {
        "format": _FORMAT,
        "quantize": settings.pop(),
        "skip": [name for name, x in model.named_modules() if _stays(x)],
        "modules": _architecture(model),
        "tensors": {name: (names[id(x)], x.shape) for name, _, _, x in _tensors(model)},
        "state": [name for name, module, key, _ in _tensors(model) if _is_state(module, key)],
        "packed": packed,
        "generation": generation and generation.to_json_string(),
    }
    text = json.dumps(description)
    with drafted(Path(path)) as draft:
        mode = draft.stat().st_mode  # safetensors ignores the umask
        save_file(tensors, draft, {"fastattn": text, "crc32": _checksum(text, tensors)})
        draft.chmod(mode)


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Give `model` the tensors that `save` wrote, and return it accelerated as the saved one was.

    `model` has the same architecture, and may be on the meta device. It changes in place, unless
    the file is refused.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    with torch.inference_mode(False), torch.no_grad():
        description, tensors = _read(Path(path))
        if misfit := next(_misfits(model, description), None):
            raise ValueError(f"{path} belongs to another model: {misfit}")
        made: dict[str, Tensor] = {}
        for name, module, attribute, old in [*_tensors(model)]:
            if name in description["tensors"]:
                if (first := description["tensors"][name][0]) not in made:
                    made[first] = _restored(first, old, tensors, description["packed"].get(first))
                setattr(module, attribute, made[first])
        conversion.convert(model.eval(), description["quantize"], description["skip"])
    if description["generation"] and (old := getattr(model, "generation_config", None)):
        model.generation_config = type(old).from_dict(json.loads(description["generation"]))
    return model


def _tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Also those that a state dict leaves out, since a model on the meta device lacks them too."""
    for prefix, module in model.named_modules():
        for name, x in *module._parameters.items(), *module._buffers.items(), *vars(module).items():
            if isinstance(x, Tensor):
                yield f"{prefix}.{name}".removeprefix("."), module, name, x


def _is_state(module: nn.Module, attribute: str) -> bool:
    """Whether a state dict would have it. Other tensors are often caches, which come and go."""
    return attribute not in vars(module) and attribute not in module._non_persistent_buffers_set


def _stays(module: nn.Module) -> bool:
    """Whether it was skipped, or is a layer that has since been added or given another weight."""
    if isinstance(module, table.Converted):
        return bool(module._rule.weight) and not module._packed_weights()
    is_layer = any(rule.weight for rule in table.rules_for(table.original_class(module)))
    return bool(
        vars(module).get("_declined", is_layer and conversion.SKIPPED) == conversion.SKIPPED
    )


def _architecture(model: nn.Module) -> dict[str, str]:
    """What the shapes of the tensors leave open: each module's class, and its number of heads."""

    def described(module: nn.Module) -> str:
        heads = (vars(module).get(x) for x in ("num_heads", "num_attention_heads", "n_heads"))
        return " with ".join([type(module).__name__, *(f"{n} heads" for n in heads if n)])

    return {name: described(x) for name, x in model.named_modules()}


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for name, x in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {x.dtype} {[*x.shape]}".encode(), crc)
        crc = zlib.crc32(x.reshape(-1).view(torch.uint8).numpy(), crc)
    return f"{crc:08x}"


def _read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # whose errors name the file
    try:
        with safe_open(path, "pt", backend="pread") as file:  # a mapped file could change later
            metadata = file.metadata() or {}
            if "fastattn" not in metadata:
                raise ValueError(f"{path} was not written by fastattn's save")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is no safetensors file: {error}") from None
    if metadata.get("crc32") != _checksum(metadata["fastattn"], tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    if (description := json.loads(metadata["fastattn"]))["format"] > _FORMAT:
        raise ValueError(f"{path} has format {description['format']}, from a later release")
    return description, tensors


def _misfits(model: nn.Module, description: Any) -> Iterator[str]:
    stored, modules = dict(description["tensors"]), _architecture(model)
    for name, kind in description["modules"].items():
        if modules.get(name, kind) != kind:
            yield f"{name or 'the model'} is a {kind} in the file, and a {modules[name]} here"
    for name, module, attribute, x in _tensors(model):
        is_state = _is_state(module, attribute)
        _, shape = stored.pop(name, (None, None))
        if shape is None and (is_state or x.is_meta):
            yield f"the file lacks {name}"
        elif is_state and shape != [*x.shape]:
            yield f"{name} has shape {tuple(shape)} in the file, and {tuple(x.shape)} here"
    yield from (f"this model lacks {name}" for name in stored if name in description["state"])
    yield from (f"this model lacks {name}" for name in description["skip"] if name not in modules)


def _restored(name: str, old: Tensor, tensors: dict[str, Tensor], packed: Any) -> Tensor:
    """It takes the tensors that it uses out of `tensors`, so that they are freed."""
    if packed:
        keys = {part: f"{name}:{part}" for part in ("values", "levels", "scales")}
        parts = {part: tensors.pop(key) for part, key in keys.items() if key in tensors}
        settings = (tuple(x) if isinstance(x, list) else x for x in packed[1])
        return Matrix(parts, getattr(torch, packed[0]), *settings).weight()
    x = tensors.pop(name)
    return nn.Parameter(x, old.requires_grad) if isinstance(old, nn.Parameter) else x
