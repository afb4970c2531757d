"""Small random models of `transformers`, saved as it saves them."""

import pytest
import tokenizers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "intermediate_size": 40,
    "vocab_size": 96,
    "max_position_embeddings": 32,
}
TEXT = "Return the sum of two numbers, or the first of them.\nThe answer is then a number too. Q: why? A: yes"


def random_model(model_type, **options):
    """Its norms and biases are random too, and its attention is sharp enough to depend on positions."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name and name.endswith("weight") and model_type != "gemma3_text"  # which adds 1
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=0.25)
    return model


def save_tokenizer(folder, begins):
    """Llama 2's kind, which marks spaces and begins a text with <s>, or else GPT-2's."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    names = ["<s>", "</s>", "<turn>"] if begins else ["<|endoftext|>", "<turn>"]
    if begins:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=80, special_tokens=names, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=names[0], eos_token=names[-2]
    )
    wrapped.save_pretrained(folder)
    return {"bos_token_id": 0, "eos_token_id": wrapped.eos_token_id, "vocab_size": len(wrapped)}
