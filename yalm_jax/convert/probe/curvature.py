"""Estimates the Fisher information of each tensor, from gradients on labels that the model draws itself.

The labels are independent, so the square of a batch's gradient is on average the sum of its tokens' squares.
Shapes in names: B rows, T positions, H hidden, E the width of the tables, V vocabulary.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.convert.probe.forward import Stream, batches, embed, run_layer, streams
from yalm_jax.convert.probe.names import Group
from yalm_jax.convert.probe.sampling import draw
from yalm_jax.convert.probe.weights import Arrays, CannotRun, Weights, bind
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.ops.precision import matmul


class Curvature(NamedTuple):
    """The diagonal F of a tensor's Fisher information. Small random errors e cost a KL of ½ Σ F·e² a token.

    For a matrix, F is about `outer(rows, columns) / rows.mean()`. For a stack of experts' matrices, both
    fields have a leading dimension.
    """

    rows: np.ndarray
    """The mean of F in each row of a matrix. For a vector, F itself."""
    columns: np.ndarray | None = None
    """The mean of F in each column of a matrix."""


class Squares(NamedTuple):
    """The same fields as sums of squared gradients, which add up over batches."""

    rows: Any
    columns: Any = None


@np.errstate(over="ignore", invalid="ignore")
def measure(weights: Weights, tokens: np.ndarray, is_tied: bool) -> dict[str, Curvature]:
    """The curvature of every tensor on these rows. Of the forward pass it keeps only each layer's input."""
    config, names = weights.config, weights.names
    inputs = list(streams(weights, tokens))
    chances = batches(np.random.default_rng(0).random((*tokens.shape, 2), np.float32))

    head = functools.partial(_through_head, config, weights.ends, weights.output)
    d_stream, (after_layers, output_table, expected) = _backward(head, inputs.pop(), chances)
    squares: dict[str, Squares] = {}
    for index, arch in reversed(list(enumerate(config.architecture.each_layer))):
        layer = functools.partial(_through_layer, config, arch, index, weights.layer(index))
        d_stream, of_layer = _backward(layer, inputs.pop(), d_stream)
        squares |= _named(names.layers[index], of_layer)
    start = functools.partial(_through_embedding, config, weights.ends)
    d_embeddings, before_layers = _backward(start, map(weights.embeddings, batches(tokens)), d_stream)
    squares |= _named(names.ends, _add(before_layers, after_layers))

    embedding = _of_embedding(tokens, np.concatenate(d_embeddings), expected)
    if is_tied:  # if the table was saved twice, a loader may use either copy for both jobs
        embedding = output_table = _add(embedding, output_table)
    squares |= {names.embedding: embedding, names.output_table: output_table}
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(squares)):
        raise CannotRun("its model's gradients are not finite")
    return {name: _means(sums, tokens.size) for name, sums in squares.items()}


def _backward(program: Callable[..., Any], *arguments: Iterable[np.ndarray]) -> tuple[Stream, Any]:
    """Runs a part's backward pass on each batch. Gives the gradients of its input, and its sums."""
    d_inputs, total = [], None
    for batch in zip(*arguments, strict=True):
        d_input, sums = jax.device_get(program(*batch))
        d_inputs.append(d_input)
        total = sums if total is None else _add(total, sums)
    return d_inputs, total


@functools.partial(jax.jit, static_argnums=(0, 1))
def _through_layer(
    config: ModelConfig,
    arch: Architecture,
    index: jax.Array,
    arrays: Arrays,
    x_BTH: jax.Array,
    d_output_BTH: jax.Array,
) -> tuple[jax.Array, Any]:
    _, pull_back, _ = jax.vjp(functools.partial(run_layer, config, arch, index), arrays, x_BTH, has_aux=True)
    d_arrays, dx_BTH = pull_back(d_output_BTH)
    return dx_BTH, jax.tree.map(_squares, d_arrays)


@functools.partial(jax.jit, static_argnums=0)
def _through_embedding(
    config: ModelConfig, ends: Arrays, embeddings_BTE: jax.Array, d_output_BTH: jax.Array
) -> tuple[jax.Array, Any]:
    _, pull_back = jax.vjp(functools.partial(embed, config), ends, embeddings_BTE)
    d_ends, d_embeddings_BTE = pull_back(d_output_BTH)
    return d_embeddings_BTE, jax.tree.map(_squares, d_ends)


@functools.partial(jax.jit, static_argnums=0)
def _through_head(
    config: ModelConfig, ends: Arrays, output: Arrays, x_BTH: jax.Array, chances: jax.Array
) -> tuple[jax.Array, Any]:
    """Draws the labels. Its sums are the ends' squares, the output table's, and each id's expected count.

    The table's are the expectation over labels, Σ p(1 - p)h², since most ids are never drawn.
    """

    def head(ends: Arrays, x_BTH: jax.Array) -> tuple[jax.Array, jax.Array]:
        model = bind(config, output | ends)
        features_BTE = model.read_out(x_BTH)
        return model.logits(features_BTE), features_BTE

    logits_BTV, pull_back, features_BTE = jax.vjp(head, ends, x_BTH, has_aux=True)
    p_BTV = jax.nn.softmax(logits_BTV)
    d_ends, dx_BTH = pull_back(p_BTV - jax.nn.one_hot(draw(p_BTV, chances), config.vocab_size))
    variances_BTV, squared_BTE = p_BTV * (1 - p_BTV), jnp.square(features_BTE)
    table = Squares(
        matmul("bt,btv->v", squared_BTE.sum(-1), variances_BTV),
        matmul("bt,bte->e", variances_BTV.sum(-1), squared_BTE),
    )
    expected_V = matmul("bt,btv->v", jnp.ones(p_BTV.shape[:2]), p_BTV)
    return dx_BTH, (jax.tree.map(_squares, d_ends), table, expected_V)


def _squares(gradient: Any) -> Squares:
    squared = gradient**2
    return Squares(squared) if gradient.ndim == 1 else Squares(squared.sum(-1), squared.sum(-2))


def _of_embedding(tokens: np.ndarray, d_embeddings: np.ndarray, expected: np.ndarray) -> Squares:
    """The embedding's squares, from the gradient of each token's row.

    An id that the text lacks would seem to be free to change. It counts as an average token that came as
    often as the model expected it.
    """
    size = len(expected)
    pairs, places = np.unique(np.arange(len(tokens))[:, None] * size + tokens, return_inverse=True)
    gradients = np.zeros((len(pairs), d_embeddings.shape[-1]), np.float32)  # one for each id of each row
    np.add.at(gradients, places.reshape(tokens.shape), d_embeddings)
    seen = _squares(gradients)
    rows, total = np.bincount(pairs % size, seen.rows, size), seen.rows.sum()
    rows = np.where(rows > 0, rows, expected * total / tokens.size)
    return Squares(rows, seen.columns * (rows.sum() / (total or 1)))


def _means(squares: Squares, tokens: int) -> Curvature:
    rows, columns = squares
    if columns is None:
        return Curvature(rows / tokens)
    means = rows / (tokens * columns.shape[-1]), columns / (tokens * rows.shape[-1])
    return Curvature(*(one.astype(np.float32) for one in means))


def _named(group: Group, squares: dict[str, list[Squares]]) -> dict[str, Squares]:
    """By the checkpoint's names. A tensor that holds two of our parameters gets the squares of both."""
    named: dict[str, Squares] = {}
    for key, names in group.items():
        for name, one in zip(names, squares[key], strict=True):
            named[name] = _add(named[name], one) if name in named else one
    return named


def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(operator.add, first, second)
