"""AA-QS in JAX (float64), as a scan over rounds and vectorized over time."""

from functools import partial

import jax
import jax.numpy as jnp

from .aa_numpy import compute_exponents, compute_weights
from .array_search import substitute
from .formulas import MAX_ROUNDS_FOR_PRODUCTS, is_bayes

jax.config.update("jax_enable_x64", True)

# Entries per chunk of the vectorized form. Its temporaries should fit in the cache, but XLA
# parallelizes only large operations.
CHUNK_ENTRY_COUNT = 40_000
THREADED_CHUNK_ENTRY_COUNT = 1_000_000


def copy_to_device(arrays):
    return [jnp.asarray(array) for array in arrays]


def compute_prediction(game, mixture):
    if is_bayes(game):
        return mixture
    return substitute(jnp, game, jnp.log(mixture) / -game.eta, jax.lax.while_loop)


@partial(jax.jit, static_argnums=0)
def run_scanned(game, forecasts, outcomes):
    round_count, expert_count, _ = forecasts.shape

    def process_bayes_round(weights, inputs):
        x, y = inputs
        mixture = weights @ x
        return weights * x[:, y] * (1.0 / mixture[y]), mixture

    def process_general_round(log_weights, inputs):
        x, y = inputs
        weights = compute_weights(jnp, log_weights, 0)
        if is_bayes(game):
            return log_weights + jnp.log(x[:, y]), weights @ x / weights.sum()
        exponents = compute_exponents(jnp, game, x.T)
        mixture = jnp.exp(exponents) @ weights / weights.sum()
        return log_weights + exponents[y], compute_prediction(game, mixture)

    process_round = (
        process_bayes_round
        if is_bayes(game) and round_count <= MAX_ROUNDS_FOR_PRODUCTS
        else process_general_round
    )
    return jax.lax.scan(
        process_round, jnp.full(expert_count, 1.0 / expert_count), (forecasts, outcomes)
    )[1]


@partial(jax.jit, static_argnames=("game", "is_threaded"))
def run_vectorized(game, forecasts, outcomes, is_threaded):
    round_count, expert_count, class_count = forecasts.shape
    entry_count = THREADED_CHUNK_ENTRY_COUNT if is_threaded else CHUNK_ENTRY_COUNT
    chunk_length = min(round_count, max(1, entry_count // (expert_count * class_count)))

    def process_chunk(log_weights, x, y):
        terms = x.transpose(2, 0, 1)
        if not is_bayes(game):
            terms = compute_exponents(jnp, game, terms)
        increments = jnp.take_along_axis(terms, y[None, :, None], 0, mode="promise_in_bounds")[0]
        if is_bayes(game):
            increments = jnp.log(increments)
        else:
            terms = jnp.exp(terms)
        # A scan is faster than XLA's cumulative sum.
        log_weights, history = jax.lax.scan(
            lambda total, increment: (total + increment, total), log_weights, increments
        )
        weights = compute_weights(jnp, history, 1)
        return log_weights, compute_prediction(game, (terms * weights).sum(2) / weights.sum(1)).T

    def process_full_chunk(log_weights, start):
        inputs = [
            jax.lax.dynamic_slice_in_dim(a, start, chunk_length) for a in (forecasts, outcomes)
        ]
        return process_chunk(log_weights, *inputs)

    full_chunk_end = round_count - round_count % chunk_length
    log_weights, predictions = jax.lax.scan(
        process_full_chunk, jnp.zeros(expert_count), jnp.arange(0, full_chunk_end, chunk_length)
    )
    predictions = predictions.reshape(full_chunk_end, class_count)
    if full_chunk_end == round_count:
        return predictions
    return jnp.concatenate(
        [
            predictions,
            process_chunk(log_weights, forecasts[full_chunk_end:], outcomes[full_chunk_end:])[1],
        ]
    )
