"""AA-QS in fastmath numba. With several threads, each processes one block of rounds."""

import math

import numba
import numpy as np

from .formulas import (
    MAX_ROUNDS_FOR_PRODUCTS,
    MIN_LOG_WEIGHT,
    compute_exponent,
    is_bayes,
    needs_square_sum,
)
from .scalar_search import substitute

BAYES_BLOCK_LENGTH = 64

jit = numba.njit(fastmath=True, error_model="numpy", cache=True, nogil=True)


@jit
def run_bayes(forecasts, outcomes, weights, predictions):
    for t in range(len(forecasts)):
        x, y, mixture = forecasts[t], outcomes[t], predictions[t]
        if len(weights) >= 64:
            np.dot(weights, x, mixture)
        else:
            for k in range(len(mixture)):
                total = 0.0
                for n in range(len(weights)):
                    total += weights[n] * x[n, k]
                mixture[k] = total
        scale = 1.0 / mixture[y]
        for n in range(len(weights)):
            weights[n] *= x[n, y] * scale


@jit
def run_long_bayes(forecasts, outcomes, predictions):
    """Multiply probabilities within each block of rounds, and carry log weights across blocks."""
    log_weights = np.zeros(forecasts.shape[1])
    for start in range(0, len(forecasts), BAYES_BLOCK_LENGTH):
        initial_weights = np.exp(np.maximum(log_weights - log_weights.max(), MIN_LOG_WEIGHT))
        weights = initial_weights / initial_weights.sum()
        block = slice(start, start + BAYES_BLOCK_LENGTH)
        run_bayes(forecasts[block], outcomes[block], weights, predictions[block])
        log_weights += np.log(weights / initial_weights)


@jit
def write_square_sums(game, x, square_sums):
    if needs_square_sum(game):
        for n in range(len(x)):
            total = 0.0
            for k in range(x.shape[1]):
                total += x[n, k] * x[n, k]
            square_sums[n] = total


@jit
def update_log_weights(game, forecasts, outcomes, log_weights):
    square_sums = np.empty(len(log_weights))
    for t in range(len(forecasts)):
        write_square_sums(game, forecasts[t], square_sums)
        for n in range(len(log_weights)):
            log_weights[n] += compute_exponent(
                math, game, forecasts[t, n, outcomes[t]], square_sums[n]
            )


@jit
def run_rounds(game, forecasts, outcomes, log_weights, predictions):
    round_count, expert_count, class_count = forecasts.shape
    weights = np.empty(expert_count)
    square_sums = np.empty(expert_count)
    terms = np.empty(expert_count)
    psi, budgets = np.empty(class_count), np.empty(class_count)
    scaled_costs, scaled_psi = np.empty(class_count), np.empty(class_count)
    for t in range(round_count):
        max_log_weight, total = -1e300, 0.0
        for n in range(expert_count):
            max_log_weight = max(max_log_weight, log_weights[n])
        for n in range(expert_count):
            weights[n] = math.exp(max(log_weights[n] - max_log_weight, MIN_LOG_WEIGHT))
            total += weights[n]
        write_square_sums(game, forecasts[t], square_sums)
        for k in range(class_count):
            mixture = 0.0
            # Short loops of independent calls to ln or exp overlap best.
            for n in range(expert_count):
                terms[n] = compute_exponent(math, game, forecasts[t, n, k], square_sums[n])
            for n in range(expert_count):
                mixture += weights[n] * math.exp(terms[n])
            psi[k] = math.log(total / mixture) / game.eta
            if k == outcomes[t]:
                for n in range(expert_count):
                    log_weights[n] += terms[n]
        substitute(game, psi, predictions[t], budgets, scaled_costs, scaled_psi)


@numba.njit(parallel=True, cache=True)
def run_parallel_blocks(game, forecasts, outcomes, predictions, block_offsets):
    block_count = len(block_offsets) - 1
    initial_log_weights = np.zeros((block_count, forecasts.shape[1]))
    for index in numba.prange(block_count - 1):
        block = slice(block_offsets[index], block_offsets[index + 1])
        update_log_weights(game, forecasts[block], outcomes[block], initial_log_weights[index + 1])
    for index in range(1, block_count):
        initial_log_weights[index] += initial_log_weights[index - 1]
    for index in numba.prange(block_count):
        block = slice(block_offsets[index], block_offsets[index + 1])
        run_rounds(
            game,
            forecasts[block],
            outcomes[block],
            initial_log_weights[index].copy(),
            predictions[block],
        )


def run_aa(game, forecasts, outcomes):
    round_count, expert_count, class_count = forecasts.shape
    predictions, thread_count = np.empty((round_count, class_count)), numba.get_num_threads()
    if is_bayes(game) and round_count <= MAX_ROUNDS_FOR_PRODUCTS:
        run_bayes(forecasts, outcomes, np.full(expert_count, 1.0 / expert_count), predictions)
    elif is_bayes(game):
        run_long_bayes(forecasts, outcomes, predictions)
    elif thread_count == 1 or forecasts.size < 10_000:
        run_rounds(game, forecasts, outcomes, np.zeros(expert_count), predictions)
    else:
        block_offsets = np.arange(thread_count + 1) * round_count // thread_count
        run_parallel_blocks(game, forecasts, outcomes, predictions, block_offsets)
    return predictions
