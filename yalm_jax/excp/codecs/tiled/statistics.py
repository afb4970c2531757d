"""Figures of a matrix that a few huge entries must not spoil."""

import math

import numpy as np

from yalm_jax.excp.codecs.tiled.levels import Sides, margins

OUTLIER = 32
"""An entry is one if it is this many times the 99th percentile."""
MIN_SIDE = 16
"""The variance of fewer entries says nothing."""
LEAST_VARIANCE = 2.0**-10
"""Of the mean, for a row or a column."""
_CHANCES = np.random.default_rng(0).random(1 << 13)


def sample_places(size: int) -> np.ndarray:
    """Some places in a vector, or all in a short one."""
    return np.arange(size) if size <= _CHANCES.size else (_CHANCES * size).astype(np.intp)


def squares(values: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))


def peak(values: np.ndarray) -> float:
    return float(max(values.max(), -values.min()))


def outliers(values: np.ndarray) -> np.ndarray:
    """Their places."""
    sample = np.sort(abs(values.flat[sample_places(values.size)]))
    live = sample[np.searchsorted(sample, 0, "right") :]
    limit = OUTLIER * float(live[(live.size - 1) * 99 // 100]) if live.size else math.inf
    return np.flatnonzero(abs(values) > limit if limit < peak(values) < math.inf else False)


def without_outliers(values: np.ndarray) -> np.ndarray:
    """The matrix with the mean of the other entries in their places. It is no copy if there are none."""
    if (places := outliers(values)).size:
        values = values.copy()
        values.flat[places] = 0
        values.flat[places] = values.sum() / (values.size - places.size)
    return values


def spread(weights: np.ndarray) -> tuple[float, Sides]:
    """The weights' variance about their rows' and columns' means, and the share of it in each of those.

    That is the scale at which a model uses a weight. What all rows have in common often cancels, as in the
    logits, and training keeps a column small whose input is large. No share is over 1.
    """
    rows, columns = weights.shape
    if min(rows, columns) < MIN_SIDE:
        return float(weights.var()), (np.ones(rows, np.float32), np.ones(columns, np.float32))
    centred = weights - np.full(rows, 1 / rows, np.float32) @ weights
    centred -= (centred @ np.full(columns, 1 / columns, np.float32))[:, None]
    by_row, by_column = margins(np.square(centred, out=centred))
    return float(by_row.mean()) * float(by_column.mean()), (_shares(by_row), _shares(by_column))


def _shares(variances: np.ndarray) -> np.ndarray:
    return np.fmax(np.fmin(variances / variances.mean(), 1), LEAST_VARIANCE)
