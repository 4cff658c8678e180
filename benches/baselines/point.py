"""EWA, BOA and MLpol on square loss with the gradient trick, as NumPy and numba loops.

Each round's weights depend on the last prediction, so nothing here vectorizes over time.
"""

import math

import numpy as np

from .aa_numba import jit
from .formulas import MIN_LOG_WEIGHT

# The initial sum of squared regrets. It is positive to avoid a division by zero.
INITIAL_SQUARED_REGRET = 1e-100


def run_ewa_numpy(forecasts, outcomes, eta):
    predictions, log_weights = np.empty(len(outcomes)), np.zeros(forecasts.shape[1])
    weights = np.empty_like(log_weights)
    for t, (x, y) in enumerate(zip(forecasts, outcomes.tolist(), strict=True)):
        np.subtract(log_weights, log_weights.max(), out=weights)
        np.exp(weights, out=weights)
        predictions[t] = prediction = weights.dot(x) / weights.sum()
        # The part of the regret that all experts share does not affect the weights.
        log_weights -= np.multiply(x, 2.0 * eta * (prediction - y), out=weights)
    return predictions


def run_boa_numpy(forecasts, outcomes):
    expert_count = forecasts.shape[1]
    predictions, weights = np.empty(len(outcomes)), np.ones(expert_count)
    corrected_regret = np.zeros(expert_count)
    squared_regret_sum = np.full(expert_count, INITIAL_SQUARED_REGRET)
    regret, squared_regret, rate = np.empty((3, expert_count))
    for t, (x, y) in enumerate(zip(forecasts, outcomes.tolist(), strict=True)):
        predictions[t] = prediction = weights.dot(x) / weights.sum()
        np.subtract(prediction, x, out=regret)
        regret *= 2.0 * (prediction - y)
        squared_regret_sum += np.square(regret, out=squared_regret)
        np.sqrt(np.divide(1.0 / 2.2, squared_regret_sum, out=rate), out=rate)
        squared_regret *= rate
        corrected_regret += regret
        corrected_regret -= squared_regret
        np.exp(np.multiply(rate, corrected_regret, out=weights), out=weights)
        weights *= rate
    return predictions


def run_mlpol_numpy(forecasts, outcomes):
    expert_count = forecasts.shape[1]
    predictions, max_squared_regret = np.empty(len(outcomes)), INITIAL_SQUARED_REGRET
    weights, cumulative_regret, squared_regret_sum, regret = np.zeros((4, expert_count))
    for t, (x, y) in enumerate(zip(forecasts, outcomes.tolist(), strict=True)):
        weight_sum = weights.sum()
        predictions[t] = prediction = weights.dot(x) / weight_sum if weight_sum else x.mean()
        np.subtract(prediction, x, out=regret)
        regret *= 2.0 * (prediction - y)
        cumulative_regret += regret
        regret *= regret
        squared_regret_sum += regret
        max_squared_regret = max(max_squared_regret, regret.max())
        np.maximum(cumulative_regret, 0.0, out=weights)
        weights /= np.add(squared_regret_sum, max_squared_regret, out=regret)
    return predictions


@jit
def run_ewa_numba(forecasts, outcomes, eta):
    round_count, expert_count = forecasts.shape
    predictions, log_weights = np.empty(round_count), np.zeros(expert_count)
    max_log_weight = 0.0
    for t in range(round_count):
        weight_sum = weighted_sum = 0.0
        for n in range(expert_count):
            weight = math.exp(max(log_weights[n] - max_log_weight, MIN_LOG_WEIGHT))
            weight_sum += weight
            weighted_sum += weight * forecasts[t, n]
        predictions[t] = weighted_sum / weight_sum
        step, max_log_weight = 2.0 * eta * (predictions[t] - outcomes[t]), -1e300
        for n in range(expert_count):
            log_weights[n] -= step * forecasts[t, n]
            max_log_weight = max(max_log_weight, log_weights[n])
    return predictions


@jit
def run_boa_numba(forecasts, outcomes):
    round_count, expert_count = forecasts.shape
    predictions = np.empty(round_count)
    corrected_regret = np.zeros(expert_count)
    squared_regret_sum = np.full(expert_count, INITIAL_SQUARED_REGRET)
    rates = np.ones(expert_count)
    for t in range(round_count):
        weight_sum = weighted_sum = 0.0
        for n in range(expert_count):
            weight = rates[n] * math.exp(rates[n] * corrected_regret[n])
            weight_sum += weight
            weighted_sum += weight * forecasts[t, n]
        predictions[t] = prediction = weighted_sum / weight_sum
        slope = 2.0 * (prediction - outcomes[t])
        # Separate from the loop with exp, so that this loop is vectorized.
        for n in range(expert_count):
            regret = slope * (prediction - forecasts[t, n])
            squared_regret_sum[n] += regret * regret
            rates[n] = 1.0 / math.sqrt(2.2 * squared_regret_sum[n])
            corrected_regret[n] += regret - rates[n] * regret * regret
    return predictions


@jit
def run_mlpol_numba(forecasts, outcomes):
    round_count, expert_count = forecasts.shape
    predictions = np.empty(round_count)
    cumulative_regret = np.zeros(expert_count)
    squared_regret_sum = np.zeros(expert_count)
    max_squared_regret = INITIAL_SQUARED_REGRET
    for t in range(round_count):
        weight_sum = weighted_sum = 0.0
        for n in range(expert_count):
            weight = max(cumulative_regret[n], 0.0) / (squared_regret_sum[n] + max_squared_regret)
            weight_sum += weight
            weighted_sum += weight * forecasts[t, n]
        predictions[t] = prediction = (
            weighted_sum / weight_sum if weight_sum > 0.0 else forecasts[t].mean()
        )
        slope, new_max_count = 2.0 * (prediction - outcomes[t]), 0
        for n in range(expert_count):
            regret = slope * (prediction - forecasts[t, n])
            cumulative_regret[n] += regret
            squared_regret_sum[n] += regret * regret
            # LLVM vectorizes a count but not a running maximum, and a new maximum is rare.
            new_max_count += regret * regret > max_squared_regret
        if new_max_count:
            for n in range(expert_count):
                max_squared_regret = max(
                    max_squared_regret, (slope * (prediction - forecasts[t, n])) ** 2
                )
    return predictions
