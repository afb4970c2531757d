"""The config and the tensors of a model with its own code, as hf/remote_code/modeling_yalm.py reads them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from yalm_jax.model.architecture import PART_KEYS, Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.specs import named_specs
from yalm_jax.run.weights import Weights

CLASSES = {"AutoConfig": "YalmConfig", "AutoModel": "YalmModel", "AutoModelForCausalLM": "YalmForCausalLM"}
KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "embed": "embedding_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "ffn": "intermediate_size",
    "norm_epsilon": "layer_norm_eps",
    "tied_head": "tie_word_embeddings",
}
"""The keys for which `transformers` has a name. The others keep ours."""
TABLES = {"embedding": "embedding/weight", "output_embedding": "output_layer/weight"}
KEPT_IN_FP32 = ".router", ".router_bias"
"""The ends of the names of tensors that a rounding would make choose other experts."""


def custom_config(architecture: Architecture) -> dict[str, Any]:
    """The architecture's part of config.json."""
    options = {key: value for key, value in vars(architecture).items() if not key.startswith(PART_KEYS)}
    return {
        "architectures": [CLASSES["AutoModelForCausalLM"]],
        "model_type": "yalm",
        "auto_map": {auto: f"modeling_yalm.{own}" for auto, own in CLASSES.items()},
        **{KEYS.get(key, key): value for key, value in options.items()},
        **architecture.ends._asdict(),
    }


def custom_tensors(architecture: Architecture, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each layer's tensors under PyTorch's names, with those of linear maps as [outputs, inputs]."""
    for name, spec in named_specs(ModelConfig().with_architecture(architecture)).items():
        owner, *rest = TABLES.get(name, name).split("/")
        rest = ["weight" if word in ("kernel", "scale") else word for word in rest]
        for layer, part in enumerate(weights.parts(name, spec)):
            words = [owner, str(layer), *rest] if spec.stacked else [owner, *rest]
            yield ".".join(words), part.T if name.endswith("kernel") else part
