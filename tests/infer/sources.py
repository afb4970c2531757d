"""Hugging Face folders as people publish them, and what `transformers` sees in one."""

import functools
import io
import json

import numpy as np
import safetensors.numpy
import sentencepiece
import tokenizers

from tests.helpers import ROOT
from tests.infer.exports import library
from yalm_jax.convert.hf.classes import CLASSES
from yalm_jax.convert.hf.config import read_config
from yalm_jax.convert.hf.tensors import native_shapes

LINES = [line for line in (ROOT / "LICENSE").read_text().splitlines() if line.strip()]
PIECES, START, END, TOOL, PAD = 400, "<|im_start|>", "<|im_end|>", "<tool>", "<pad>"
ADDED = {name: PIECES + place for place, name in enumerate([START, END, TOOL, PAD])}
TEMPLATE = (
    "{% for one in messages %}<|im_start|>{{ one.role }}\n{{ one.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8}
SIZES |= {"vocab_size": 416, "max_position_embeddings": 128}
TEXTS = ["", " the  License\n\n1. Ёж 🙂", f"{START}user\nYou {TOOL} may{END} b{PAD}"]


def write(folder, files):
    for name, content in files.items():
        data = content if isinstance(content, bytes | str) else json.dumps(content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def added(name):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return flags | {"content": name, "special": name != TOOL}


@functools.cache
def _byte_level(begin):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    names = ["<|endoftext|>", *filter(None, [begin])]
    tokenizer.train_from_iterator(LINES, PIECES, special_tokens=names, show_progress=False)
    if begin:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{begin} $A", None, [(begin, 1)])
    return tokenizer.to_str()


def byte_level(begin=None, with_added=True):
    """A tokenizer.json of GPT-2's kind. A `begin` token goes before each text."""
    description = json.loads(_byte_level(begin))
    description["added_tokens"] += [added(name) | {"id": ADDED[name]} for name in ADDED if with_added]
    return description


@functools.cache
def like_llama_2():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        **{"vocab_size": PIECES, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    )
    return model.getvalue()


def model_files(model_type="llama", **fields):
    """A config.json as transformers writes it, and random weights."""
    heads = {} if model_type == "gpt_neox" else {"num_key_value_heads": 2, "head_dim": 8}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    _, native = CLASSES[model_type]
    sparse = {"experts": 3, "active_experts": 2, "expert_ffn": 8} if native.has_experts else {}
    sizes = SIZES | heads | {native.fields[key][0]: size for key, size in sparse.items()}
    config = library().AutoConfig.for_model(model_type, **sizes | ids, dtype="float32")
    values = json.loads(config.to_json_string()) | {"architectures": [native.name]} | fields
    shapes, random = native_shapes(read_config(values, "it")[0].architecture), np.random.default_rng(0)
    tensors = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    for name in tensors:  # even attention makes a prediction depend on the whole context
        tensors[name] *= 0.05 if "q_proj" in name else 1
    return {"config.json": values, "model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"})}


def chat_model(stops=(ADDED[END],), **generation):
    """The files of a model whose turns end with another token than its documents."""
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 128, "padding_side": "right"}
    return model_files() | {
        "tokenizer.json": byte_level(),
        "tokenizer_config.json": options | {"bos_token": START, "eos_token": END, "pad_token": PAD},
        "chat_template.jinja": TEMPLATE,
        "generation_config.json": {"eos_token_id": list(stops), "pad_token_id": ADDED[PAD], **generation},
    }


def seen(folder):
    """The config, the generation settings and any tokenizer, as transformers loads them with a model."""
    transformers = library()
    view = {"config": transformers.AutoConfig.from_pretrained(folder).to_dict() | {"_name_or_path": ""}}
    has_file = (folder / "generation_config.json").exists()
    place = {} if has_file else {"config_file_name": "config.json", "_from_model_config": True}
    view["generation"] = transformers.GenerationConfig.from_pretrained(folder, **place).to_dict()
    if not (folder / "tokenizer_config.json").exists():
        return view
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    settings = "chat_template", "special_tokens_map", "padding_side", "truncation_side", "model_max_length"
    return view | {
        "class": type(tokenizer).__name__,
        "ids": tokenizer(TEXTS).input_ids,
        "special ids": sorted(tokenizer.all_special_ids),
        "pipeline": json.loads(tokenizer.backend_tokenizer.to_str()),
        **{name: getattr(tokenizer, name) for name in settings},
    }
