"""Makes small models to export, and opens exports in the real `transformers`."""

import jax
import numpy as np
import pytest

from tests.model.helpers import SMALL, random_params
from yalm_jax.data.tokenizer import files_of
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.specs import named_specs, tensor_name
from yalm_jax.model.transformer import build_model
from yalm_jax.run import model_folder


def random_model(folder, tokenizer=None, **options):
    config = ModelConfig(**SMALL | options)
    specs = named_specs(config)
    for path, values in jax.tree.leaves_with_path(random_params(build_model(config))):
        name = tensor_name(path)
        model_folder.write_weights(str(folder), name, specs[name], None, values, "float32")
    if tokenizer:
        for name, content in files_of(tokenizer).items():
            (folder / name).write_bytes(content)
    model_folder.finish(str(folder), model_folder.describe(config, 64))
    return folder


def library():
    pytest.importorskip("torch", reason="needs the extra `hf`")
    return pytest.importorskip("transformers", reason="needs the extra `hf`")


def load_model(folder, kind="AutoModelForCausalLM", **options):
    """Insists that every weight came from the folder, and trusts code only in one that has the YaLM's."""
    options |= {"trust_remote_code": (folder / "modeling_yalm.py").exists(), "output_loading_info": True}
    model, report = getattr(library(), kind).from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model


def load_tokenizer(folder):
    trusts = any(folder.glob("*_yalm.py"))
    return library().AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)


def logits_of(model, tokens):
    import torch

    return model(torch.tensor(np.asarray(tokens)).long()).logits.detach().numpy()
