"""Runs the model of each step of a series, to tell the codec what matters and to measure what it has lost."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from yalm_jax.convert import probe
from yalm_jax.convert.history.tensors import StoredTensor
from yalm_jax.errors import require
from yalm_jax.excp.arrays import boxes, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.host import Reader
from yalm_jax.excp.chain.probing import have_enough
from yalm_jax.excp.codecs.protocol import Judge, Parameter

POWER = 1.6
"""The codec's steps shrink as the fourth root of its guide. A power of 2 would trust the curvature wholly."""
DAMPING = 0.05
"""The share of a tensor's mean curvature that every row and column gets, for text that the probe lacks."""
MAX_DRIFT = 0.15
"""Once the steps' divergences add up to this, the text and the curvature are made anew."""
SCALE_ROWS = 8
"""Of the text, for the previous step's divergence, which need not be known as well."""

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Calibration:
    text: probe.Text
    curvature: dict[str, probe.Curvature]
    shapes: dict[str, tuple[int, ...]]
    drift: float = 0


class SeriesProbe:
    """What the steps of a series share.

    Args:
      root: the series' folder, which may hold the config and the tokenizer for all steps.
      text: the user's, in place of the model's own.
      codes_first: whether a first step may be lossy.
    """

    def __init__(self, root: Path, text: str | None, codes_first: bool) -> None:
        self.root, self.text, self.codes_first = root, text, codes_first
        self.calibration: _Calibration | None = None
        self._reasons: set[str] = set()

    def explain(self, number: int, reason: probe.CannotRun) -> None:
        if str(reason) not in self._reasons:
            self._reasons.add(str(reason))
            log.warning(
                "The model of step %d is not probed, because %s. That takes more bits.", number, reason
            )


@dataclasses.dataclass
class StepProbe:
    """The probe of one step, which lies in `folder`. `following` are the next step's weights, if any."""

    series: SeriesProbe
    number: int
    folder: Path
    weights: Mapping[str, StoredTensor]
    following: Mapping[str, StoredTensor]

    def __post_init__(self) -> None:
        """Finds the model, and refuses a text that cannot be used before anything is written."""
        self._model: probe.Model | None = None
        self._shapes = {name: tensor.shape for name, tensor in self.weights.items()}
        self._text: probe.Text | None = None
        home = self.folder if (self.folder / "config.json").is_file() else self.series.root
        try:
            model = probe.open_model(home, self._shapes)
            if turned := sorted(name for name in model.names if self.weights[name].is_permuted):
                raise probe.CannotRun(f"it holds {turned[0]} transposed")
            self._model = model
        except probe.CannotRun as reason:
            require(
                self.series.text is None,
                f"--probe-text is of no use for step {self.number}, because {reason}. Leave it out.",
            )
            self.series.explain(self.number, reason)
        if self._model and self.series.text is not None:
            self._text = self._model.read_text(self.series.text, [self.folder, self.series.root])

    def prepare(self, parameters: list[Parameter], is_first: bool) -> Judge | None:
        if self._model is None:
            return None
        probed = {each.path[-1]: each for each in parameters if each.path[-1] in self._model.names}
        previous = {name: each.previous for name, each in probed.items() if each.previous}
        if is_first and self.series.codes_first:
            # Its distance from the next step says how finely it must be kept, and which rows are frozen.
            alike = [
                name
                for name in probed
                if getattr(self.following.get(name), "shape", None) == self._shapes[name]
            ]
            previous = {name: self.following[name].read for name in alike}
        if not previous:
            return None
        try:
            judge, curvature = self._calibrate(self._model, probed, previous)
        except probe.CannotRun as reason:
            self.series.explain(self.number, reason)
            return None

        for parameter in parameters:
            parameter.is_probed = parameter.path[-1] in probed
        for name, parameter in probed.items():
            parameter.curvature = _guide(curvature[name])
            if name in previous and not parameter.previous:
                parameter.previous, parameter.reference, parameter.initial = previous[name], _zeros, 0.0
                parameter.is_first = True
        if self._model.has_experts:
            for name, reached in self._model.by_expert(judge.reached_experts()).items():
                if name in probed:
                    probed[name].reached = reached
        return judge

    def _calibrate(
        self, model: probe.Model, probed: dict[str, Parameter], previous: dict[str, Reader]
    ) -> tuple["_Judge", dict[str, probe.Curvature]]:
        """Keeps the series' text and curvature for as long as the model stays near the one that gave them."""
        make_judge = functools.partial(_Judge, model, self._true, probed, previous)
        if (old := self.series.calibration) and old.shapes == self._shapes:
            judge = make_judge(old.text)
            old.drift += judge.previous_divergence
            if old.drift <= MAX_DRIFT:
                return judge, old.curvature
        log.info("Measuring what matters to the model of step %d.", self.number)
        text = self._text or model.write_text(self._true, [self.folder, self.series.root])
        self.series.calibration = _Calibration(text, model.curvature(self._true, text), self._shapes)
        return make_judge(text), self.series.calibration.curvature

    def _true(self, name: str) -> np.ndarray:
        return self.weights[name].read_all()


class _Judge:
    """Measures the KL from a step's true model to others, on text that has not guided the codec."""

    def __init__(
        self,
        model: probe.Model,
        true: probe.Tensors,
        parameters: dict[str, Parameter],
        previous: dict[str, Reader],
        text: probe.Text,
    ) -> None:
        self._model, self._true, self._parameters, self._text = model, true, parameters, text
        chosen = slice(None, None, max(1, len(text.judge) // SCALE_ROWS))
        few = text._replace(judge=text.judge[chosen])
        comparison = self._compare(model.predict(true, few), few, previous)
        self.previous_divergence, self._loss = _mean(comparison.kl), _mean(comparison.true_loss)

    def __call__(self, candidate: Mapping[trees.Path, Reader]) -> dict[str, float]:
        known = {"loss": self._loss}
        if math.isfinite(self.previous_divergence):
            known["previous_divergence"] = self.previous_divergence
        if not candidate:
            return known
        replaced = {
            name: candidate[each.path] for name, each in self._parameters.items() if each.path in candidate
        }
        kl, loss, restored_loss = map(_mean, self._compare(self._predictions, self._text, replaced))
        return known | {"loss": loss, "restored_loss": restored_loss, "divergence": kl}

    def reached_experts(self) -> list[np.ndarray]:
        """For each layer, the experts to which the true model sends enough of the judged text."""
        return list(map(have_enough, self._predictions.expert_tokens))

    @functools.cached_property
    def _predictions(self) -> probe.Predictions:
        return self._model.predict(self._true, self._text)

    def _compare(
        self, true: probe.Predictions, text: probe.Text, replaced: dict[str, Reader]
    ) -> probe.Comparison:
        def other(name: str) -> np.ndarray:
            if name not in replaced:
                return self._true(name)
            (whole,) = self._parameters[name].weight.shards(replaced[name]).values()
            return whole

        return self._model.compare(true, self._true, self._model.predict(other, text), other)


def _guide(curvature: probe.Curvature) -> Reader:
    """The curvature of each entry, damped and raised to `POWER`."""
    if curvature.columns is not None and curvature.rows.ndim == 2:
        experts = [
            _guide(probe.Curvature(*one)) for one in zip(curvature.rows, curvature.columns, strict=True)
        ]
        return lambda box: np.stack([read(box[1:]) for read in experts[slice(*box[0])]])
    mean = float(curvature.rows.mean(dtype=np.float64))
    rows = ((curvature.rows + DAMPING * mean) / (1 + DAMPING)).astype(np.float32) ** POWER
    if curvature.columns is None:
        return lambda box: rows[slice(*box[0])]
    columns = ((curvature.columns / (mean or 1) + DAMPING) / (1 + DAMPING)).astype(np.float32) ** POWER
    return lambda box: np.outer(rows[slice(*box[0])], columns[slice(*box[1])])


def _zeros(box: Box) -> np.ndarray:
    return np.zeros(boxes.shape(box), np.float32)


def _mean(values: np.ndarray) -> float:
    return float(values.mean(dtype=np.float64))
