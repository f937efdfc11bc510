"""The architectures, by the `model_type` of their config.json."""

from fastattn.models._architectures.base import Architecture
from fastattn.models._architectures.bert import Bert
from fastattn.models._architectures.distilbert import DistilBert
from fastattn.models._architectures.modernbert import ModernBert
from fastattn.models._architectures.roberta import Roberta
from fastattn.models._values import Values

ARCHITECTURES: dict[str, type[Architecture]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}


def architecture_of(config: Values) -> Architecture:
    """Read config.json, refusing whatever would change the result and is not implemented."""
    architecture = ARCHITECTURES[config.choice("model_type", ARCHITECTURES)]
    config.refuse("is_decoder", "is_causal", "add_cross_attention", "pruned_heads", "auto_map")
    config.choice("quantization_config", [None])
    return architecture(config)
