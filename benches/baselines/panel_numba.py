"""BOA and MLpol on square loss, and BOA on quantiles, over many series in numba.

Series s has the rows `offsets[s]:offsets[s + 1]`. `state` has one row per field, and one column for
each of the `count` forecasts `x[t]`.
"""

import math

import numba
import numpy as np

from .aa_numba import jit
from .point import INITIAL_SQUARED_REGRET

BOA, MLPOL = range(2)
RULE_CODES = {"BOA": BOA, "MLpol": MLPOL}
# The fields of a rule. SCALE is BOA's rate or MLpol's prior.
REGRET, SQUARED_REGRET, SCALE, SCALARS = range(4)

inline = numba.njit(fastmath=True, error_model="numpy", inline="always")


@inline
def predict_boa(state, x, t, count):
    weight_sum = offset_sum = 0.0
    for n in range(count):
        rate = state[SCALE, n]
        weight = rate * math.exp(rate * state[REGRET, n])
        weight_sum += weight
        # Offsets from the first input make the mean of equal inputs exact.
        offset_sum += weight * (x[t, n] - x[t, 0])
    return x[t, 0] + offset_sum / weight_sum


@inline
def update_boa(state, x, t, count, prediction, outcome):
    slope = 2.0 * (prediction - outcome)
    for n in range(count):
        regret = slope * (prediction - x[t, n])
        state[SQUARED_REGRET, n] += regret * regret
        state[SCALE, n] = rate = 1.0 / math.sqrt(2.2 * state[SQUARED_REGRET, n])
        state[REGRET, n] += regret - rate * regret * regret


@inline
def predict_weighted(state, x, t, count):
    weight_sum = offset_sum = 0.0
    for n in range(count):
        weight_sum += state[SCALE, n]
        offset_sum += state[SCALE, n] * (x[t, n] - x[t, 0])
    return x[t, 0] + offset_sum / weight_sum


@inline
def predict_mlpol(state, x, t, count):
    weight_sum, offset_sum, max_squared_regret = 0.0, 0.0, state[SCALARS, 0]
    for n in range(count):
        weight = state[SCALE, n] * max(state[REGRET, n], 0.0)
        weight /= state[SQUARED_REGRET, n] + max_squared_regret
        weight_sum += weight
        offset_sum += weight * (x[t, n] - x[t, 0])
    if weight_sum > 0.0:
        return x[t, 0] + offset_sum / weight_sum
    return predict_weighted(state, x, t, count)


@inline
def update_mlpol(state, x, t, count, prediction, outcome):
    max_squared_regret, slope = state[SCALARS, 0], 2.0 * (prediction - outcome)
    for n in range(count):
        regret = slope * (prediction - x[t, n])
        state[REGRET, n] = state[REGRET, n] + regret
        state[SQUARED_REGRET, n] = state[SQUARED_REGRET, n] + regret * regret
        max_squared_regret = max(max_squared_regret, regret * regret)
    state[SCALARS, 0] = max_squared_regret


@jit
def run_points(rule_code, forecasts, outcomes, offsets, delay):
    predictions, count = np.empty(len(outcomes)), forecasts.shape[1]
    initial_state = np.full((4, count), INITIAL_SQUARED_REGRET)
    initial_state[REGRET], initial_state[SCALE] = 0.0, 1.0
    for series in range(len(offsets) - 1):
        state, start = initial_state.copy(), offsets[series]
        for t in range(start, offsets[series + 1]):
            if rule_code == BOA:
                predictions[t] = predict_boa(state, forecasts, t, count)
            else:
                predictions[t] = predict_mlpol(state, forecasts, t, count)
            due = t - delay
            if due < start:
                continue
            if rule_code == BOA:
                update_boa(state, forecasts, due, count, predictions[due], outcomes[due])
            else:
                update_mlpol(state, forecasts, due, count, predictions[due], outcomes[due])
    return predictions


@jit
def run_quantile_boa(forecasts, outcomes, offsets, levels):
    """Each level has its own weights, and learns from its entry of the sorted prediction."""
    row_count, expert_count, level_count = forecasts.shape
    predictions, shape = np.empty((row_count, level_count)), (expert_count, level_count)
    for series in range(len(offsets) - 1):
        regret_sums, rates = np.zeros(shape), np.ones(shape)
        squared_regret_sums = np.full(shape, INITIAL_SQUARED_REGRET)
        for t in range(offsets[series], offsets[series + 1]):
            for k in range(level_count):
                weight_sum = weighted_sum = 0.0
                for n in range(expert_count):
                    weight = rates[n, k] * math.exp(rates[n, k] * regret_sums[n, k])
                    weight_sum += weight
                    weighted_sum += weight * forecasts[t, n, k]
                # An insertion sort, because the quantiles seldom cross.
                quantile, index = weighted_sum / weight_sum, k
                while index and predictions[t, index - 1] > quantile:
                    predictions[t, index] = predictions[t, index - 1]
                    index -= 1
                predictions[t, index] = quantile
            for n in range(expert_count):
                for k in range(level_count):
                    slope = (outcomes[t] < predictions[t, k]) - levels[k]
                    regret = slope * (predictions[t, k] - forecasts[t, n, k])
                    squared_regret_sums[n, k] += regret * regret
                    rates[n, k] = rate = 1.0 / math.sqrt(2.2 * squared_regret_sums[n, k])
                    regret_sums[n, k] += regret - rate * regret * regret
    return predictions
