"""The model of a checkpoint, which can be run with any version of its weights."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yalm_jax.convert.hf.classes import EXPERT_MATRICES
from yalm_jax.convert.hf.config import read_config
from yalm_jax.convert.hf.folder import SourceFolder
from yalm_jax.convert.hf.vocabulary import FILES
from yalm_jax.convert.probe import curvature, predictions
from yalm_jax.convert.probe.curvature import Curvature
from yalm_jax.convert.probe.names import find_names
from yalm_jax.convert.probe.openings import Openings
from yalm_jax.convert.probe.predictions import Comparison, Predictions
from yalm_jax.convert.probe.sampling import FREE, complete
from yalm_jax.convert.probe.text import Text, TextSize, read_text
from yalm_jax.convert.probe.vocabulary import find_vocabulary
from yalm_jax.convert.probe.weights import CannotRun, Tensors, Weights
from yalm_jax.data.carried import CONFIG
from yalm_jax.errors import UserError, require

DEFAULT_SIZE = TextSize()

log = logging.getLogger(__name__)


def open_model(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> "Model":
    """The model that a step's config.json describes. `shapes` are those of the step's weights, by name.

    Raises:
        CannotRun: There is no config.json, we do not import its architecture, or the weights are not its.
    """
    if not (folder / CONFIG).is_file():
        raise CannotRun(f"it has no {CONFIG}")
    try:
        return Model(folder, SourceFolder(folder).read_json(CONFIG) or {}, shapes)
    except UserError as error:
        raise CannotRun(str(error).removesuffix(".")) from None


class Model:
    """An architecture, under the checkpoint's own names and layouts. It holds no weights.

    It runs on JAX's first device, in fp32, and a layer at a time. Models of one architecture share their
    compiled programs.
    """

    def __init__(self, folder: Path, fields: dict[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        config, self._max_length = read_config(fields, f"its {CONFIG}")
        require(self._max_length > 1, f"its {CONFIG} allows only one position.")
        self._folder, self._fields, self._is_tied = folder, fields, config.architecture.tied_head
        self._config = dataclasses.replace(config, tied_head=False)
        self._names = find_names(config.architecture, shapes)
        self.names = self._names.all()
        """The tensors that the model reads."""
        self.has_experts = bool(config.experts)

    def write_text(
        self,
        tensors: Tensors,
        tokenizer_folders: Sequence[Path] = (),
        size: TextSize = DEFAULT_SIZE,
        seed: int = 0,
    ) -> Text:
        """The model's own samples. A tokenizer, in its folder or one of those, makes them more varied.

        Layers that do not fit the device are read again for each token.

        Raises:
            CannotRun: The model's predictions are not finite.
        """
        size, rng = self._fitted(size), np.random.default_rng(seed)
        openings = self._openings(tokenizer_folders)
        firsts = openings.choose(size.guide_rows, rng) + openings.choose(size.judge_rows, rng)
        rows = np.full((len(firsts), size.length + 1), FREE, np.int32)
        for row, first in zip(rows, firsts, strict=True):
            row[: len(first)] = first[: len(row)]
        rows = complete(self._config, self._names, tensors, rows, rng)
        return Text(rows[: size.guide_rows], rows[size.guide_rows :])

    def read_text(
        self, path: Path | str, tokenizer_folders: Sequence[Path] = (), size: TextSize = DEFAULT_SIZE
    ) -> Text:
        """A user's text, by the tokenizer in the model's folder or else in one of those.

        Raises:
            UserError: There is no tokenizer that fits the model, or the text is unreadable or too short.
        """
        folders = list(dict.fromkeys([self._folder, *tokenizer_folders]))
        if (vocabulary := find_vocabulary(folders)) is None:
            raise UserError(
                f"--probe-text needs the model's tokenizer, but there is no {' or '.join(FILES)} in "
                f"{' or '.join(map(str, folders))}. Copy it there, or leave out --probe-text to have the "
                "model write its own text."
            )
        text = read_text(path, vocabulary, self._fitted(size))
        largest = max(rows.max() for rows in text)
        require(
            largest < self._config.vocab_size,
            f"{vocabulary.file} gives the id {largest}, but the model has only {self._config.vocab_size}. "
            "Put the model's own tokenizer in its place.",
        )
        return text

    def curvature(self, tensors: Tensors, text: Text) -> dict[str, Curvature]:
        """The curvature of each of `names` on `text.guide`. It reads each layer twice.

        Raises:
            CannotRun: The model's gradients are not finite.
        """
        return curvature.measure(self._weights(tensors), text.guide[:, :-1], self._is_tied)

    def predict(self, tensors: Tensors, text: Text) -> Predictions:
        """The model's predictions on `text.judge`. It reads each tensor once, and not the output table."""
        return predictions.predict(self._weights(tensors), text.judge)

    def by_expert(self, values: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Sorts each layer's values for its experts by tensor. A single expert's tensor gets a scalar."""
        found: dict[str, np.ndarray] = {}
        for group, of_layer in zip(self._names.layers, values, strict=True):
            for key in EXPERT_MATRICES:
                found |= zip(group[key], [of_layer] if self._names.is_fused else of_layer, strict=True)
        return found

    def compare(
        self, true: Predictions, true_tensors: Tensors, other: Predictions, other_tensors: Tensors
    ) -> Comparison:
        """The KL and the losses at each judged token. It reads only the two output layers."""
        return predictions.compare(true, self._weights(true_tensors), other, self._weights(other_tensors))

    def _weights(self, tensors: Tensors) -> Weights:
        return Weights(self._config, self._names, tensors)

    def _fitted(self, size: TextSize) -> TextSize:
        return size._replace(length=min(size.length, self._max_length))

    def _openings(self, folders: Sequence[Path]) -> Openings:
        try:
            return Openings(self._config.vocab_size, self._fields, find_vocabulary([self._folder, *folders]))
        except UserError as error:
            log.warning("The probe does without the model's tokenizer. %s", error)
            return Openings(self._config.vocab_size, self._fields, None)
