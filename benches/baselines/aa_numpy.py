"""AA-QS in NumPy, round by round and vectorized over time."""

import numpy as np

from .array_search import MAX_CLASSES_FOR_PAIRWISE, substitute, sum_classes
from .formulas import (
    MAX_ROUNDS_FOR_PRODUCTS,
    MIN_LOG_WEIGHT,
    compute_exponent,
    is_bayes,
    needs_square_sum,
)
from .scalar_search import substitute_list

# Entries per chunk of the vectorized form, so that its temporaries fit in the cache.
CHUNK_ENTRY_COUNT = 100_000
# Below this many experts, NumPy's inner loops should run along time.
MIN_EXPERTS_FOR_ROW_MAJOR = 40


def compute_weights(xp, log_weights, axis):
    """Return unnormalized weights."""
    shifted = log_weights - log_weights.max(axis, keepdims=True)
    return xp.exp(xp.maximum(shifted, MIN_LOG_WEIGHT))


def compute_exponents(xp, game, x):
    """Return −η u(λ) for forecasts with the classes on axis 0."""
    return compute_exponent(xp, game, x, sum_classes(xp, x * x) if needs_square_sum(game) else None)


def process_round(game, log_weights, x, y):
    """Predict from experts × classes, then update `log_weights` in place."""
    weights = compute_weights(np, log_weights, 0)
    if is_bayes(game):
        log_weights += np.log(x[:, y])
        return weights @ x / weights.sum()
    exponents = compute_exponents(np, game, x.T.copy() if needs_square_sum(game) else x.T)
    log_weights += exponents[y]
    psi = np.log(np.exp(exponents, out=exponents) @ weights / weights.sum()) / -game.eta
    if len(psi) <= MAX_CLASSES_FOR_PAIRWISE:
        # For so few classes, NumPy's overhead per call exceeds the arithmetic of the search.
        return substitute_list(game, psi.tolist())
    return substitute(np, game, psi)


def run_looped(game, forecasts, outcomes):
    round_count, expert_count, class_count = forecasts.shape
    predictions = np.empty((round_count, class_count))
    if is_bayes(game) and round_count <= MAX_ROUNDS_FOR_PRODUCTS:
        weights = np.full(expert_count, 1.0 / expert_count)
        for x, y, mixture in zip(forecasts, outcomes.tolist(), predictions, strict=True):
            np.dot(weights, x, out=mixture)
            weights *= x[:, y]
            weights *= 1.0 / mixture[y]
        return predictions
    log_weights = np.zeros(expert_count)
    for t, y in enumerate(outcomes.tolist()):
        predictions[t] = process_round(game, log_weights, forecasts[t], y)
    return predictions


def process_chunk(game, log_weights, x, y):
    """Return exp(−ηΨ) of one chunk as (classes, rounds), and update `log_weights` in place."""
    round_count, expert_count, _ = x.shape
    is_bayes_rule, is_column_major = is_bayes(game), expert_count < MIN_EXPERTS_FOR_ROW_MAJOR
    terms = x.transpose(2, 0, 1)
    if is_column_major:
        terms = x.T.copy().transpose(0, 2, 1)
    elif needs_square_sum(game):
        terms = terms.copy()
    if not is_bayes_rule:
        terms = compute_exponents(np, game, terms)
    increments = terms[y, np.arange(round_count)]
    if is_bayes_rule:
        np.log(increments, out=increments)
    else:
        np.exp(terms, out=terms)
    history = np.empty((round_count, expert_count), order="F" if is_column_major else "C")
    history[0] = log_weights
    if is_column_major:
        history[1:] = increments[:-1]
        np.cumsum(history, axis=0, out=history)
    else:
        for t in range(1, round_count):
            np.add(history[t - 1], increments[t - 1], out=history[t])
    np.add(history[-1], increments[-1], out=log_weights)
    weights = compute_weights(np, history, 1)
    if is_column_major:
        return np.einsum("ktn,tn->kt", terms, weights) / weights.sum(1)
    return (weights[:, None] @ terms.transpose(1, 2, 0))[:, 0].T / weights.sum(1)


def run_vectorized(game, forecasts, outcomes):
    round_count, expert_count, class_count = forecasts.shape
    log_weights, result = np.zeros(expert_count), np.empty((class_count, round_count))
    for chunk in iterate_chunks(round_count, CHUNK_ENTRY_COUNT // (expert_count * class_count)):
        result[:, chunk] = process_chunk(game, log_weights, forecasts[chunk], outcomes[chunk])
    if not is_bayes(game):
        for chunk in iterate_chunks(round_count, CHUNK_ENTRY_COUNT // (2 * class_count)):
            result[:, chunk] = substitute(np, game, np.log(result[:, chunk]) / -game.eta)
    return result.T


def iterate_chunks(round_count, chunk_length):
    chunk_length = max(chunk_length, 1)
    return (slice(start, start + chunk_length) for start in range(0, round_count, chunk_length))
