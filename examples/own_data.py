"""Trains on a data source of your own: sums such as 17+25=042, with the loss on the answers alone.

python own_data.py
yalm data show --plugin own_data.py source://sums:2
yalm train tiny --plugin own_data.py data.path=source://sums:2
"""

import tempfile

import numpy as np

import yalm_jax
from yalm_jax import extend

BEGIN, END = 256, 257  # of a document, in the tokenizer `bytes`
PROBLEMS = 20_000


@extend.register_source("sums")
def sums(argument: str) -> extend.TokenSource:
    """Opens source://sums:DIGITS. Every process calls it at every launch, so its randomness has a seed."""
    digits = int(argument or 2)
    limit = 10**digits
    numbers = np.random.default_rng(0).choice(limit**2, min(PROBLEMS, limit**2), replace=False)
    pairs = [divmod(int(number), limit) for number in numbers]
    held_out = len(pairs) // 20
    return extend.TokenSource(
        train=tokenized(pairs[held_out:], digits),
        validation=tokenized(pairs[:held_out], digits),
        tokenizer="bytes",
    )


def tokenized(pairs: list[tuple[int, int]], digits: int) -> extend.MaskedTokens:
    """Joins the problems end to end. Data that is larger than memory could be a np.memmap instead."""
    ids: list[int] = []
    loss_mask: list[bool] = []
    for a, b in pairs:
        question = [BEGIN, *f"{a:0{digits}}+{b:0{digits}}=".encode()]
        answer = [*f"{a + b:0{digits + 1}}".encode(), END]
        ids += question + answer
        loss_mask += [False] * len(question) + [True] * len(answer)
    return extend.MaskedTokens(np.array(ids), np.array(loss_mask))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = "data.path=source://sums:2", "data.mask_documents=true"
        result = yalm_jax.fit("tiny", "steps=10", f"run_dir={folder}/run", *data)
        print(f"The answers have a validation loss of {result.val_loss:.3f}.")


if __name__ == "__main__":
    main()
