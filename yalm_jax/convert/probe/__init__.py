"""Runs the model of another trainer's checkpoint, a layer at a time, to guide a codec and to judge it."""

from yalm_jax.convert.probe.curvature import Curvature
from yalm_jax.convert.probe.model import Model, open_model
from yalm_jax.convert.probe.predictions import Comparison, Predictions
from yalm_jax.convert.probe.text import Text, TextSize
from yalm_jax.convert.probe.weights import CannotRun, Tensors

__all__ = [
    "CannotRun",
    "Comparison",
    "Curvature",
    "Model",
    "Predictions",
    "Tensors",
    "Text",
    "TextSize",
    "open_model",
]
