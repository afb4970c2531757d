"""A row of a batch as text, with its loss mask."""

import itertools

import numpy as np

from yalm_jax.data.stream import Rows
from yalm_jax.data.tokenizer import Tokenizer


def row_text(rows: Rows, number: int, tokenizer: Tokenizer) -> str:
    """Unless all targets count, brackets mark those that do. Each conversation begins a line."""
    inputs, targets, loss_mask = rows.inputs[number], rows.targets[number], rows.loss_mask[number]
    segments = np.zeros(len(inputs)) if rows.segments is None else rows.segments[number]
    if loss_mask.all() and not segments.any():
        return tokenizer.decode(inputs.tolist())
    names, lines = {token: name for name, token in tokenizer.added_tokens.items()}, []

    def text_of(ids: np.ndarray) -> str:
        """Decoding alone would leave the special tokens out."""
        return "".join(
            "".join(names[token] for token in run) if are_named else tokenizer.decode(run)
            for are_named, run in itertools.groupby(ids.tolist(), names.__contains__)
        )

    for own in np.split(np.arange(len(inputs)), np.flatnonzero(np.diff(segments)) + 1):
        if segments[own[0]] and not loss_mask[own].any():
            lines.append(f"(padding: {len(own):,})")
            continue
        ids, counts = np.append(inputs[own[0]], targets[own]), np.append(False, loss_mask[own])
        runs = map(text_of, np.split(ids, np.flatnonzero(np.diff(counts)) + 1))
        lines.append("".join(f"⟦{text}⟧" if index % 2 else text for index, text in enumerate(runs)))
    return "\n".join(lines)
