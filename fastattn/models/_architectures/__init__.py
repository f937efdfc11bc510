"""The architectures, by the `model_type` of their config.json."""

from fastattn.models._architectures.base import Architecture
from fastattn.models._architectures.bert import Bert, DistilBert, MPNet, NomicBert, Roberta
from fastattn.models._architectures.llama import Gemma3, Llama, Qwen3
from fastattn.models._architectures.modernbert import ModernBert
from fastattn.models._values import Values

ARCHITECTURES: dict[str, type[Architecture]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "gemma3_text": Gemma3,
    "llama": Llama,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    "nomic_bert": NomicBert,
    "qwen3": Qwen3,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}


def architecture_of(config: Values) -> Architecture:
    """Read config.json, refusing whatever would change the result and is not implemented."""
    try:
        architecture = ARCHITECTURES[config.choice("model_type", ARCHITECTURES)]
    except ValueError as error:
        remedy = "load it with PyTorch and pass it to fastattn.integrations.torch.accelerate"
        raise ValueError(f"{error}. For any other, {remedy}") from None
    config.refuse("add_cross_attention", "pruned_heads", *architecture.refused)
    config.choice("quantization_config", [None])
    return architecture(config)
