"""Fine-tunes a pretrained GPT-2 briefly, and compares its last checkpoint with each codec's copy of it.

The pretrained weights are the chain's keyframe. They are downloaded from the Hugging Face hub.
"""

import argparse
import itertools
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import safetensors.numpy
from huggingface_hub import hf_hub_download

from scripts.bench.tables import print_table
from yalm_jax import excp
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.tokenizer import Tokenizer, open_tokenizer
from yalm_jax.excp.tools import take_inventory

CODECS = ("resume", "archive", "paper")
ROWS, LENGTH, HEAD_SIZE, DOCUMENTS = 2, 128, 64, 120
TEST_BATCHES, PROBE_BATCHES, NEW_TOKENS = 12, 3, 14
PROMPTS = ("And the LORD said unto", "Mr. Speaker, the state of our", "The capital of France is")
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(2e-5, 1e-4, 5)))


def features(params: Any, tokens: Any) -> jax.Array:
    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{n}" for n in range(sum(name.endswith("ln_1.bias") for name in params))):
        qkv = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).reshape(*tokens.shape, 3, -1, HEAD_SIZE)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += dense(f"{block}.attn.c_proj", mixed.reshape(x.shape))
        x += dense(f"{block}.mlp.c_proj", jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return norm("ln_f", x)


@jax.jit
def loss(params: Any, rows: Any) -> jax.Array:
    logits = features(params, rows[:, :-1]) @ params["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


@jax.jit
def next_tokens(params: Any, tokens: Any, ends: Any) -> jax.Array:
    return (features(params, tokens)[jnp.arange(len(tokens)), ends - 1] @ params["wte.weight"].T).argmax(-1)


def train_step(state: Any, rows: Any) -> Any:
    updates, opt_state = OPTIMIZER.update(
        jax.grad(loss)(state["params"], rows), state["opt_state"], state["params"]
    )
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}


def mean_loss(params: Any, batches: np.ndarray) -> float:
    return float(np.mean([loss(params, rows) for rows in batches]))


def greedy_answers(params: Any, tokenizer: Tokenizer) -> list[str]:
    prompts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    starts = np.array([len(prompt) for prompt in prompts])
    tokens = np.array([np.pad(prompt, (0, starts.max() + NEW_TOKENS - len(prompt))) for prompt in prompts])
    for count in range(NEW_TOKENS):
        tokens[np.arange(len(tokens)), starts + count] = next_tokens(params, tokens, starts + count)
    answers = [row[start : start + NEW_TOKENS].tolist() for row, start in zip(tokens, starts, strict=True)]
    return [json.dumps(tokenizer.decode(answer), ensure_ascii=False) for answer in answers]


def load_pretrained(name: str) -> tuple[Any, Tokenizer]:
    stored = safetensors.numpy.load_file(hf_hub_download(name, "model.safetensors"))
    masks = (".attn.bias", ".attn.masked_bias")
    params = {
        key.removeprefix("transformer."): jnp.array(value)
        for key, value in stored.items()
        if not key.endswith(masks)
    }
    return params, open_tokenizer(name)


def to_batches(documents: list[str], tokenizer: Tokenizer) -> np.ndarray:
    tokens = np.concatenate(tokenizer.encode(documents)).astype(np.int32)
    rows = tokens[: tokens.size // (ROWS * (LENGTH + 1)) * ROWS * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    return np.random.default_rng(0).permutation(rows).reshape(-1, ROWS, LENGTH + 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a JSON Lines file of English text")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=45)
    parser.add_argument("--every", type=int, default=15)
    arguments = parser.parse_args()
    params, tokenizer = load_pretrained(arguments.model)
    documents = list(itertools.islice(Reader().texts([arguments.text]), DOCUMENTS))
    test, training = (
        to_batches(documents[::4], tokenizer),
        to_batches(documents[1::4] + documents[2::4], tokenizer),
    )

    def describe(name: str, params: Any, *ratios: str) -> list[str]:
        return [
            name,
            *ratios,
            f"{math.exp(mean_loss(params, test[:TEST_BATCHES])):.2f}",
            *greedy_answers(params, tokenizer),
        ]

    rows = [describe("Pretrained", params, "", "")]
    state, step_function = (
        {"params": params, "opt_state": OPTIMIZER.init(params)},
        jax.jit(train_step, donate_argnums=0),
    )
    chains = {
        codec: excp.Chain(codec, probe=lambda s: mean_loss(s["params"], training[-PROBE_BATCHES:]))
        for codec in CODECS
    }
    with tempfile.TemporaryDirectory() as directory:
        managers = {codec: ocp.CheckpointManager(f"{directory}/{codec}") for codec in CODECS}
        for step in range(arguments.steps + 1):
            state = step_function(state, training[step]) if step else state
            for codec in CODECS if step % arguments.every == 0 or step == arguments.steps else ():
                managers[codec].save(step, args=excp.Save(state, chains[codec]))
                managers[codec].wait_until_finished()
        rows.append(describe("Fine-tuned", state["params"], "", ""))
        for codec, manager in managers.items():
            restored = manager.restore(arguments.steps, args=excp.Restore(weights_only=True))["params"]
            inventory = take_inventory(f"{directory}/{codec}")
            rows.append(
                describe(
                    f"`{codec}`",
                    restored,
                    f"{inventory.mean_delta_ratio:.3g}×",
                    f"{inventory.folder_ratio:.3g}×",
                )
            )
    print_table(["Model", "Mean delta", "Folder", "Perplexity", *PROMPTS], rows)


if __name__ == "__main__":
    main()
