"""How closely imported models agree with `transformers` in fp32, and what their import takes.

It needs the extras `hf` and `harness`, and downloads the models.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from scripts.bench.tables import print_table

MODELS = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in a "
    "book. In forty years he missed only two nights, and both were in the winter of"
)
NEW_TOKENS, HARNESS_LENGTH = 24, 32
PAIRS = (
    ("The capital of France is", " Paris"),
    ("", "Once upon a time"),
    ("Question: 2 + 2?\nAnswer:", "4"),
    ("It ends in a space ", "and goes on"),
    ("It ends in a line feed\n", "And goes on"),
    ("One text.<|endoftext|>Another", " text"),
    (TEXT, " the great storm"),
)
GENERATIONS = (
    ("The capital of France is", {"until": [".", "\n"], "max_gen_toks": 12}),
    ("1, 2, 3, ", {"until": ["7", "6,"], "max_new_tokens": 12}),
    (TEXT, {"until": [], "max_gen_toks": 12}),
)


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def their_results(reference: Any, ids: Sequence[int]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The logits, and the gradient of the summed loss by each tensor's name in a saved model."""
    import torch

    tokens = torch.tensor(ids)
    logits = reference(tokens[None]).logits[0]
    reference.zero_grad()
    torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="sum").backward()
    gradients = {name: parameter.grad.numpy() for name, parameter in reference.named_parameters()}
    if reference.config.model_type == "gpt_neox" and "lm_head.weight" in gradients:
        gradients["embed_out.weight"] = gradients.pop(
            "lm_head.weight"
        )  # transformers 5 renames it on loading
    return logits.detach().numpy(), gradients


def our_gradients(module: Any, ids: Sequence[int]) -> dict[str, np.ndarray]:
    """The gradient of the training loss, by each parameter's path."""
    import jax
    from flax import nnx

    from yalm_jax.model.specs import tensor_name

    tokens = np.array([ids], np.int32)
    weights = np.ones_like(tokens[:, 1:], np.float32)
    gradient = jax.grad(lambda params: module.bind(params).loss(tokens[:, :-1], tokens[:, 1:], weights)[0])
    leaves = jax.tree.leaves_with_path(jax.jit(gradient)(nnx.to_pure_dict(nnx.state(module))))
    return {tensor_name(path): np.asarray(leaf) for path, leaf in leaves}


def as_native(architecture: Any, arrays: dict[str, np.ndarray]) -> Iterable[tuple[str, np.ndarray]]:
    from yalm_jax.convert.hf.tensors import native_tensors
    from yalm_jax.run.weights import Weights

    weights = Weights(0, "exact", lambda name, box: arrays[name][tuple(slice(*span) for span in box)])
    return native_tensors(architecture, weights)


def their_greedy_ids(reference: Any, ids: Sequence[int], count: int) -> list[int]:
    import torch

    tokens = torch.tensor([ids])
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": count, "do_sample": False}
    return reference.generate(tokens, **options)[0, len(ids) :].tolist()


def ask(model: Any, kind: str, requests: Iterable[tuple[Any, ...]]) -> list[Any]:
    """A harness model's answers to requests of one kind."""
    from lm_eval.api.instance import Instance

    return getattr(model, kind)([Instance(kind, {}, request, 0) for request in requests], disable_tqdm=True)


def measure_import(name: str, out: str) -> list[str]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "yalm_jax", "import", name, "--out", out]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit("The import failed.")
    return [f"{usage.ru_maxrss * 1024 / 1e9:.2f}", f"{time.perf_counter() - start:.0f}"]


def compare_gradients(model: Any, reference: Any) -> list[str]:
    """The worst tensor: ours against theirs, and each against theirs in fp64, which shows their rounding."""
    ids = model.encode(TEXT)
    ours = dict(as_native(model.module.architecture, our_gradients(model.module, ids)))
    theirs, wide = (their_results(one, ids)[1] for one in (reference, copy.deepcopy(reference).double()))
    return [
        f"{max(relative_error(first[name], second[name]) for name in theirs):.1e}"
        for first, second in ((ours, theirs), (ours, wide), (theirs, wide))
    ]


def compare_outputs(model: Any, reference: Any) -> list[str]:
    ids = model.encode(TEXT)
    error = relative_error(np.asarray(model(ids)), their_results(reference, ids)[0])
    (completion,) = model.generate([ids], greedy=True, out_seq_length=NEW_TOKENS)
    is_same = completion.tokens == their_greedy_ids(reference, ids, NEW_TOKENS)
    return [f"{error:.1e}", "equal" if is_same else "DIFFERENT"]


def compare_harnesses(model: Any, reference: Any) -> list[str]:
    from lm_eval.models.huggingface import HFLM

    import yalm_jax

    both = yalm_jax.HarnessModel(model, 1, HARNESS_LENGTH), HFLM(reference, max_length=HARNESS_LENGTH)
    ours, theirs = (np.array(ask(one, "loglikelihood", PAIRS)) for one in both)
    rolling = [np.array(ask(one, "loglikelihood_rolling", [(TEXT,), ("Short.",)])) for one in both]
    texts = [ask(one, "generate_until", GENERATIONS) for one in both]
    return [
        f"{np.abs(ours - theirs).max():.1e}",
        f"{np.abs(rolling[0] - rolling[1]).max():.1e}",
        "equal" if texts[0] == texts[1] else "DIFFERENT",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="folders, or names on the hub")
    names = parser.parse_args().models
    with tempfile.TemporaryDirectory(prefix="yalm-open-") as scratch:
        # Before the large libraries are loaded, since a child's peak memory starts at its parent's.
        costs = [measure_import(name, f"{scratch}/{number}") for number, name in enumerate(names)]
        import transformers

        import yalm_jax

        rows = []
        for number, name in enumerate(names):
            model = yalm_jax.load(f"{scratch}/{number}", precision="fp32")
            reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
            rows.append([name, *costs[number]])
            for compare in compare_outputs, compare_gradients, compare_harnesses:
                rows[-1] += compare(model, reference)
    header = ["Model", "Peak memory, GB", "Seconds", "Logits", "Greedy ids"]
    header += ["Gradients", "Ours against fp64", "Theirs against fp64"]
    print_table([*header, "loglikelihood", "loglikelihood_rolling", "generate_until"], rows)


if __name__ == "__main__":
    main()
