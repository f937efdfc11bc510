"""Reading safetensors files, one tensor at a time."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors

from fastattn._core.checks import FLOAT32, Array
from fastattn._core.output import narrowed
from fastattn.models._checkpoint import Checkpoint
from fastattn.models._loader import QKV, Tensor
from fastattn.models._values import NAMED_TEXTS, Json, supported

_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}
# One of these goes before the names of the encoder's tensors, in a checkpoint that has a head.
_PREFIX = re.compile(r"^(bert|distilbert|model|mpnet|nomic_bert|roberta)\.")
_TABLES = ("words", "positions", "token_types", "bucket_biases")
_NO_PICKLES = "; pickled weights, such as pytorch_model.bin, are never loaded"
# The tensors that loading must use. A checkpoint may rightly have other heads, and buffers.
_ENCODER_PARAMETER = re.compile(
    r"(embeddings|encoder|transformer|layers|final_norm)\.(.+\.)?(weight|bias)"
)


class Weights:
    """A checkpoint's tensors. `names` is the architecture's, and `modules` has further folders.

    A tensor from the folder `modules[name]` has that name before its own.

    safetensors validates each file, and NumPy reads it: a mapped file would count towards peak
    memory, and safetensors' own reader needs a further package for bfloat16.
    """

    def __init__(self, checkpoint: Checkpoint, names: Mapping[str, str], modules: Json) -> None:
        self._name, self._names = checkpoint.name, names
        self._entries: dict[str, tuple[Path, int, Json]] = {}
        files = [("", path) for path in _files(checkpoint)] + [
            (f"{module}.", checkpoint.require(f"{folder}/model.safetensors", _NO_PICKLES))
            for module, folder in modules.items()
        ]
        for module, path in files:
            try:
                safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise checkpoint.damaged(path, error) from error
            with path.open("rb") as file:
                size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(size))
            for name, entry in header.items():
                plain = _PREFIX.sub("", name).replace(".gamma", ".weight").replace(".beta", ".bias")
                self._entries[module + plain] = path, 8 + size, entry
        self.unused = set(filter(_ENCODER_PARAMETER.fullmatch, self._entries))

    def read(self, tensor: Tensor) -> Array:
        """In float32. It must be finite, unless it is a table, whose rows may go unused."""
        name = f"{self._names.get(tensor.part, tensor.part).format(tensor.layer)}.{tensor.kind}"
        is_stacked = tensor.part in QKV and self._names["query"] == self._names["key"]
        part, parts = (QKV.index(tensor.part), len(QKV)) if is_stacked else (0, 1)
        shape = tensor.shape
        if name not in self._entries:
            raise ValueError(f"the weights of {self._name} have no {name}")
        self.unused.discard(name)
        path, start, entry = self._entries[name]
        whole, found = (shape[0] * parts, *shape[1:]), tuple(entry["shape"])
        if found != whole:
            raise ValueError(
                f"{name} in {path} must have shape {whole}, by config.json, got {found}"
            )
        dtype = np.dtype(_TYPES[supported(f"{name} of type", entry["dtype"], _TYPES)])
        count = math.prod(shape)
        start += entry["data_offsets"][0] + part * count * dtype.itemsize
        array = np.fromfile(path, dtype, count, offset=start).reshape(shape)
        if entry["dtype"] == "BF16":
            array = np.left_shift(array, 16, dtype=np.uint32).view(FLOAT32)
        array = narrowed(array, FLOAT32)
        if tensor.part in _TABLES:
            return array
        if not (math.isfinite(array.min()) and math.isfinite(array.max())):  # with no temporary
            raise ValueError(f"{name} in {path} must be finite in float32, got NaN or infinity")
        return array


def _files(checkpoint: Checkpoint) -> list[Path]:
    if adapter := checkpoint.find("adapter_config.json", rare=True):
        raise ValueError(f"{adapter} is not supported; merge the adapter into the weights")
    # A cached index shows that the weights are in shards, with no need to ask for a single file.
    index = "model.safetensors.index.json"
    if single := checkpoint.find("model.safetensors", rare=checkpoint.holds(index)):
        return [single]
    shards = checkpoint.values(index, optional=True).optional("weight_map", NAMED_TEXTS)
    files = sorted(set(shards.values())) if shards else ["model.safetensors"]
    return [checkpoint.require(file, _NO_PICKLES) for file in files]
