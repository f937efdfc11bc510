"""Text encoders from Hugging Face checkpoints. Needs the `models` extra."""

from importlib.metadata import version as _version
from importlib.util import find_spec as _find_spec

for _name in ("huggingface_hub", "safetensors", "tokenizers", "tqdm"):
    if _find_spec(_name) is None:
        raise ModuleNotFoundError(
            f"fastattn.models needs {_name}; run `pip install '.[models]'` in fastattn's checkout",
            name=_name,
        )

if not _version("tokenizers").startswith("0."):  # 1.0 has another interface
    raise ImportError(
        f"fastattn.models needs tokenizers below 1.0, got {_version('tokenizers')}: "
        "pip install 'tokenizers<1'"
    )

from fastattn.models._classifier import Classifier
from fastattn.models._embedder import Embedder
from fastattn.models._encoder import Encoder
from fastattn.models._reranker import Reranker

__all__ = ["Classifier", "Embedder", "Encoder", "Reranker"]

# Pickles name a class by its module, so they get the public one, which will not move.
for _name in __all__:
    globals()[_name].__module__ = __name__
