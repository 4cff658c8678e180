"""AA-QS in pure Python, on nested lists."""

# A length check in `map` would slow this baseline.
# ruff: noqa: B912

from math import exp, hypot, log, sqrt
from operator import add, mul

from .formulas import BRIER, FOCAL, LINEAR, LOG, POWER, SUM, is_bayes
from .scalar_search import substitute_list


def transpose_forecasts(forecasts):
    return [[forecast[k] for forecast in forecasts] for k in range(len(forecasts[0]))]


def compute_class_losses(loss, forecasts):
    """Return the experts' losses as nested lists of shape (classes, experts)."""
    columns = transpose_forecasts(forecasts)
    if loss == LOG:
        return [[-log(p) for p in column] for column in columns]
    if loss == LINEAR:
        return [[1.0 - p for p in column] for column in columns]
    norms = [hypot(*forecast) for forecast in forecasts]
    if loss == BRIER:
        return [[n * n + 1.0 - 2.0 * p for p, n in zip(c, norms, strict=True)] for c in columns]
    return [[1.0 - p / n for p, n in zip(c, norms, strict=True)] for c in columns]


def compute_exponents(game, losses):
    """Return −η u(loss). The formulas are inlined because a call per entry is slower."""
    rate, a = -game.eta, game.parameter
    if game.generator == SUM:
        return [rate * x for x in losses]
    if game.generator == POWER:
        if a == 2.0:
            return [rate * x * x for x in losses]
        return [rate * sqrt(x) for x in losses] if a == 0.5 else [rate * x**a for x in losses]
    if game.generator == FOCAL:
        return [rate * (complement := 1.0 - exp(-x)) * complement * x for x in losses]
    rate /= a
    return [rate * (exp(a * x) - 1.0) for x in losses]


def run_bayes(forecasts, outcomes):
    predictions, weights = [], [1.0 / len(forecasts[0])] * len(forecasts[0])
    for forecast, outcome in zip(forecasts, outcomes, strict=True):
        columns = transpose_forecasts(forecast)
        mixture = [sum(map(mul, weights, column)) for column in columns]
        predictions.append(mixture)
        scale = 1.0 / mixture[outcome]
        weights = [w * p * scale for w, p in zip(weights, columns[outcome], strict=True)]
    return predictions


def run_aa(game, forecasts, outcomes):
    if is_bayes(game):
        return run_bayes(forecasts, outcomes)
    predictions, log_weights = [], [0.0] * len(forecasts[0])
    for forecast, outcome in zip(forecasts, outcomes, strict=True):
        max_log_weight = max(log_weights)
        weights = [exp(x - max_log_weight) for x in log_weights]
        weight_sum = sum(weights)
        exponents = [
            compute_exponents(game, losses) for losses in compute_class_losses(game.loss, forecast)
        ]
        psi = [
            log(weight_sum / sum(map(mul, weights, map(exp, row)))) / game.eta for row in exponents
        ]
        predictions.append(substitute_list(game, psi))
        log_weights = list(map(add, log_weights, exponents[outcome]))
    return predictions
