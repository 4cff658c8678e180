"""In-place changes to class forecasts and outcomes that interrupt or stress a scan."""

import numpy as np


def add_zero_probabilities(forecasts, outcomes, rng):
    forecasts[(forecasts < 0.15) & (rng.random(forecasts.shape) < 0.5)] = 0
    forecasts /= forecasts.sum(axis=-1, keepdims=True)


def add_certain_rounds(forecasts, outcomes, rng):
    is_certain = rng.random(len(outcomes)) < 0.05
    forecasts[is_certain] = rng.choice([0, 1e-30, 1e-12], forecasts[is_certain].shape)
    forecasts[is_certain, :, 0] = 1


def add_missing_forecasts(forecasts, outcomes, rng):
    forecasts[rng.integers(0, len(outcomes), 5), rng.integers(0, forecasts.shape[1], 5)] = np.nan
    forecasts[77], forecasts[-1, 0] = np.nan, np.nan


def add_missing_outcomes(forecasts, outcomes, rng):
    outcomes[[0, 9, 10, 100, -1]] = np.nan


def add_late_expert(forecasts, outcomes, rng):
    forecasts[:40, 2] = np.nan


def add_rounding_errors(forecasts, outcomes, rng):
    forecasts *= rng.uniform(0.99, 1.01, (*forecasts.shape[:2], 1))


CORRUPTIONS = [
    add_zero_probabilities,
    add_certain_rounds,
    add_missing_forecasts,
    add_missing_outcomes,
    add_late_expert,
    add_rounding_errors,
]
