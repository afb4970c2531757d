"""Decides what a model's tokenizer says, when its data and the model that it starts from both say things."""

from yalm_jax.data.carried import GENERIC_CLASS, Carried, Json
from yalm_jax.data.tokenizer import (
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    UnknownTokenizer,
    with_carried,
)
from yalm_jax.errors import require

GPT2_CLASSES = "GPT2Tokenizer", "GPT2TokenizerFast"
"""transformers 5 gives them GPT-2's own steps, whatever their tokenizer.json has."""
GPT2_TOKEN = "<|endoftext|>"
"""Their default for each special token."""


def adopted(tokenizer: Tokenizer, model: Carried) -> Tokenizer:
    """A tokenizer for a model that had none. The model keeps its config, and stops where documents end.

    Args:
      tokenizer: it may have come with another model, whose config it leaves behind.
      model: what is known of the model, which is nothing if it is new.
    """
    if isinstance(tokenizer, UnknownTokenizer):
        return with_carried(tokenizer, model)
    said = tokenizer.carried
    if said.overrules_class:  # the model learns that class's ids, and the config that chose it stays behind
        said = said.with_generic_class()
    generation = (said if model.config is None else model).generation
    carried = said.replace(config=model.config, generation=generation, verbatim=False, vocabularies={})
    if said.stop_ids or model.config is not None:
        carried = carried.stopping_at([*tokenizer.stop_ids, tokenizer.eos])
    return with_carried(tokenizer, carried)


def continued(model: Tokenizer, data: Tokenizer, is_chat: bool, fix: str) -> Tokenizer:
    """The model's own tokenizer, with what the data teaches it: a chat template, or further tokens.

    Args:
      model: the tokenizer so far.
      data: one with the same file.
      is_chat: whether conversations were encoded by the data's template.
      fix: what the user should do if the two do not fit.
    """
    if isinstance(model, UnknownTokenizer):
        return model
    require_same_names({"the model": model, "the data": data}, fix)
    require(
        (data.bos, data.eos) == (model.bos, model.eos),
        f"The data's documents lie between the ids {data.bos} and {data.eos}, but the model's between "
        f"{model.bos} and {model.eos}. {fix}",
    )
    own, taught = model.carried, data.carried
    has_other_form = (data.chat_template, data.special_tokens) != (model.chat_template, model.special_tokens)
    carried = own
    if data.vocab_size > model.vocab_size or (is_chat and has_other_form):
        require(
            data.vocab_size >= model.vocab_size,
            f"The data's tokenizer lacks tokens that were added to the model's. {fix}",
        )
        carried = taught.replace(
            config=own.config,
            generation=own.generation,
            ends=own.ends,
            vocabularies=own.vocabularies,
            verbatim=own.verbatim and taught.options is not None,
        )
        if model.chat_template and not data.chat_template:
            carried = carried.replace(templates=own.all_templates)
    if is_chat:
        carried = carried.stopping_at([*model.stop_ids, *data.stop_ids])
        if isinstance(model, SentencePieceTokenizer) and model.starts_with_space:
            # The model now learns a space after each marker, which the source's class may leave out.
            carried = carried.replace(verbatim=False)
    if isinstance(model, HuggingFaceTokenizer):
        carried = _with_faithful_class(carried, model)
    return with_carried(model, carried)


def _with_faithful_class(carried: Carried, tokenizer: HuggingFaceTokenizer) -> Carried:
    """Names the generic class where GPT-2's would give other ids than a model now learns, like SmolLM2."""
    options = carried.options or {}
    if options.get("tokenizer_class") not in GPT2_CLASSES:
        return carried
    description = tokenizer.description()
    splitting = description.get("pre_tokenizer") or {}
    is_gpt2s = splitting.get("type") == "ByteLevel" and splitting.get("use_regex", True)
    if is_gpt2s and not description.get("normalizer"):
        return carried
    defaults: Json = {"model_input_names": ["input_ids", "attention_mask"]}
    if GPT2_TOKEN in tokenizer.added_tokens:
        unnamed = (key for key in ("unk_token", "bos_token", "eos_token") if key not in carried.named_tokens)
        defaults |= dict.fromkeys(unnamed, GPT2_TOKEN)
    return carried.replace(options=defaults | options | {"tokenizer_class": GENERIC_CLASS})


def require_same_names(tokenizers: dict[str, Tokenizer], fix: str) -> None:
    """Refuses tokenizers, given by their places, that have added different tokens under one id."""
    first: dict[int, tuple[str, str]] = {}
    for place, tokenizer in tokenizers.items():
        for name, number in tokenizer.added_tokens.items():
            other, where = first.setdefault(number, (name, place))
            require(
                other == name or where == place,
                f"Id {number} is {name!r:.60} in {place}, but {other!r:.60} in {where}. {fix}",
            )
