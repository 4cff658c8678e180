"""Variants of every registered loss, generator and rule, and seeded datasets for them."""

import dataclasses
from typing import NamedTuple

import numpy as np

import quasisum as qs
from quasisum import generators, losses, rules
from support.reference_formulas import evaluate_custom_generator

# A name that is not listed here is tested with its default settings.
VARIANTS = {
    "square": [losses.Square(), losses.Square((1, 2))],
    "absolute": [losses.Absolute(), losses.Absolute((1, 2))],
    "pinball": [
        losses.Pinball(0.3),
        losses.Pinball([0.2, 0.5, 0.6]),
        losses.Pinball([0.2, 0.5, 0.6], shared=True),
    ],
    "crps": [losses.CRPS([1.1, 1.3, 1.4, 1.9])],
    "power": [generators.Power(2)],
    "exponential": [generators.Exponential(0.5)],
    "custom": [generators.Custom(evaluate_custom_generator)],
    "aa": [rules.AA(), rules.AA(0.7), rules.AA(2, "difference", 0.1), rules.AA(None, "mean")],
    "ewa": [rules.EWA(), rules.EWA(0.7, gradient=False, forget=0.1)],
    "fixed_share": [rules.FixedShare(), rules.FixedShare(0.7, 0.1, gradient=False, forget=0.1)],
    "log_linear": [rules.LogLinear(), rules.LogLinear(0.1, linear_terms=True)],
    "relative_loss": [rules.RelativeLoss(), rules.RelativeLoss(2, 0)],
    "ridge": [rules.Ridge(), rules.Ridge(0.5)],
}


def _get_variants(family, name):
    if name in VARIANTS:
        return VARIANTS[name]
    default = family.resolve(name)
    if hasattr(default, "forget"):
        return [default, dataclasses.replace(default, gradient=False, forget=0.1)]
    return [default]


def list_variants(family):
    return [variant for name in family.names() for variant in _get_variants(family, name)]


LOSSES = list_variants(losses.Loss)
GENERATORS = list_variants(generators.Generator)
ALL_RULES = list_variants(rules.Rule)
# Those that accept point forecasts.
RULES = [rule for rule in ALL_RULES if rule.name != "log_linear"]
POINT_RULE_NAMES = list(dict.fromkeys(rule.name for rule in RULES))


def is_supported(loss, generator, rule):
    try:
        qs.Aggregator(loss, generator=generator, rule=rule)
    except ValueError:
        return False
    return True


def get_test_id(definition):
    """Return the name of `definition`, followed by its index in `VARIANTS` if nonzero."""
    for family in (LOSSES, GENERATORS, ALL_RULES):
        if definition in family:
            index = [d for d in family if d.name == definition.name].index(definition)
            return f"{definition.name}{index or ''}"
    return repr(definition)


class Dataset(NamedTuple):
    forecasts: np.ndarray
    outcomes: np.ndarray
    awake: np.ndarray | None = None

    def __getitem__(self, selection):
        return Dataset(*(None if array is None else array[selection] for array in self))


def make_dataset(loss, round_count, expert_count, *, class_count=3, seed=0):
    """Return forecasts and outcomes valid for `loss`. Real-valued outcomes are in [1, 2]."""
    rng, shape = np.random.default_rng(seed), (round_count, expert_count)
    outcomes = rng.uniform(1, 2, round_count)
    if loss.kind == "class":
        return Dataset(
            rng.dirichlet([2] * class_count, shape), rng.integers(0, class_count, round_count) * 1.0
        )
    if loss.kind == "density":
        return Dataset(-rng.uniform(0.1, 2, shape), outcomes)
    if loss.kind == "cdf":
        return Dataset(np.sort(rng.uniform(0, 1, (*shape, len(loss.grid)))), outcomes)
    if loss.kind == "quantile":
        return Dataset(np.sort(rng.uniform(1, 2, (*shape, len(loss.levels)))), outcomes)
    return Dataset(rng.uniform(1, 2, shape), outcomes)


def add_missing_values(clean, *, seed=0):
    """Return a copy with NaN forecasts and outcomes, and activations in [0, 1].

    All experts are awake in round 0, and none is awake in round 4.
    """
    rng, (forecasts, outcomes) = np.random.default_rng(seed), (a.copy() for a in tuple(clean)[:2])
    awake = rng.choice([0, 0.3, 0.8, 1, 1, 1, 1], forecasts.shape[:2])
    missing = rng.random(awake.shape) < 0.15
    missing[4], outcomes[2::7] = True, np.nan
    missing[0], awake[0] = False, 1
    forecasts[missing] = np.nan
    return Dataset(forecasts, outcomes, awake)


def remove_forecasts(dataset, missing_fraction=0.15):
    """Return a copy in which each forecast is NaN with probability `missing_fraction`."""
    forecasts = dataset.forecasts.copy()
    forecasts[np.random.default_rng(7).random(forecasts.shape[:2]) < missing_fraction] = np.nan
    return dataset._replace(forecasts=forecasts)


def run_batch(aggregator, dataset, **options):
    return aggregator.run(dataset.forecasts, dataset.outcomes, awake=dataset.awake, **options)


def run_stream(aggregator, dataset, delay=0, *, before_predict=lambda: None):
    """Return the results of `predict`, calling `update` when each outcome is due."""
    forecasts, outcomes, awake = dataset
    round_count, issued, update_count = len(outcomes), [], 0
    awake = [None] * round_count if awake is None else awake
    for t, round_delay in enumerate([*np.broadcast_to(delay, round_count), 0]):
        while update_count < t - round_delay:
            aggregator.update(
                forecasts[update_count],
                outcomes[update_count],
                issued[update_count],
                awake=awake[update_count],
            )
            update_count += 1
        if t < round_count:
            before_predict()
            issued.append(aggregator.predict(forecasts[t], awake=awake[t]))
    return np.array(issued)


def snapshot_state(aggregator, *, include_issued=False):
    """Return the saved header and the bytes of each saved array, for exact comparison.

    The arrays "issued.*" hold outstanding predictions, so `predict` changes them.
    """
    header, arrays, _ = aggregator.__getstate__()
    return header, {
        name: array.tobytes()
        for name, array in arrays.items()
        if include_issued or not name.startswith("issued.")
    }
