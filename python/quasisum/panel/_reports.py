"""What a panel has learned: its weights, mean losses, certificate and schema."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quasisum._engine.totals import CostTotals, compute_quasi_means
from quasisum._utils.validation import FloatArray
from quasisum.panel._factorize import FactorizedColumn, IntArray, factorize_rows
from quasisum.panel._state import PanelState
from quasisum.results import Certificate

type Table = dict[str, NDArray[Any]]


class Schema(NamedTuple):
    """The key columns that a panel reads; None for one that its frames do not have."""

    ids: tuple[str, ...]
    time: str | None
    cutoff: str | None
    horizon: str | None
    dated: bool
    """Whether the times are dates, rather than integers."""
    numbered: frozenset[str]
    """The other keys that hold integers."""
    weight_sets: int
    """The number of combinations of the `by` columns so far."""


def build_schema(state: PanelState) -> Schema:
    settings, key_columns = state.settings, state.key_columns
    keys = {**state.rows.keys, **state.group_keys}
    return Schema(
        key_columns.ids,
        settings.time_col,
        settings.cutoff_col if key_columns.has_cutoff else None,
        settings.horizon_col if key_columns.has_horizon else None,
        key_columns.axis.is_dated,
        frozenset(
            name for name, key in keys.items() if key.count and key.values.dtype.kind in "iu"
        ),
        len(_sort_weight_sets(state)[1]),
    )


def build_weight_table(state: PanelState) -> Table:
    keys, first_groups, sets = _sort_weight_sets(state)
    learners = state.apply_pending_outcomes()
    weights = learners.compute_weights()
    if state.pools is not None:
        pools, combination = state.combine_pending_rows()
        has_weight, is_seen = (
            np.atleast_3d(values > 0).any(axis=2)
            for values in (weights, pools.scorers.compute_weights())
        )
        # A persistent outlier is clipped to the median, so its weight in the pools is not its own.
        is_seen &= learners.sum_fields("clipped_streak", per_expert=True) == 0
        is_awake = _sum_by_set(has_weight | is_seen, sets)[sets] > 0
        weights = combination.compute_group_weights(weights, is_awake)
    weights = weights[first_groups]
    is_per_level = weights.ndim == 3
    table = _repeat_rows(keys, weights.shape[2] if is_per_level else 1)
    if is_per_level:
        table["quantile"] = np.tile(np.array(state.layout.labels, float), len(weights))
    columns = {name: weights[:, index].ravel() for index, name in enumerate(state.layout.experts)}
    return _join_columns(table, columns)


def build_summary_table(state: PanelState, per_group: bool) -> Table:
    generator, (keys, _, sets) = state.settings.config.generator, _sort_weight_sets(state)
    learners = state.apply_pending_outcomes()
    scorers, names = learners, ("clipped_forecast_count", "clipped_outcome_count")
    counts = np.hstack([learners.sum_fields(name) for name in names])
    if state.pools is not None:
        pools, combination = state.combine_pending_rows()
        scorers, counts = pools.scorers, combination.count_clipped(counts)
    # The counts are in the combination's row, which is the first.
    counts = np.pad(counts.T[..., None], [(0, 0), (0, 0), (0, 1 + len(state.layout.experts))])
    sums = np.stack([*scorers.get_totals().build_comparison(generator), *counts], axis=1)
    sums = _sum_by_set(sums, sets) if per_group else sums.sum(axis=0, keepdims=True)
    round_counts, *costs, clipped_forecasts, clipped_outcomes = sums.swapaxes(0, 1).reshape(5, -1)
    mean_losses, combined_losses = compute_quasi_means(generator, round_counts, *costs)
    models = [state.settings.output_col, "plain mean", *state.layout.experts]
    return _join_columns(
        _repeat_rows(keys, len(models)) if per_group else {},
        {
            "model": np.tile(models, len(sums)),
            "rounds": round_counts.astype(np.int64),
            "mean_loss": mean_losses,
            "combined_loss": combined_losses,
            "clipped_forecasts": clipped_forecasts.astype(np.int64),
            "clipped_outcomes": clipped_outcomes.astype(np.int64),
        },
    )


def build_certificate(state: PanelState) -> Certificate:
    learners = state.apply_pending_outcomes()
    scorers = learners if state.pools is None else state.combine_pending_rows()[0].scorers
    totals = CostTotals._make(array.sum(axis=0) for array in scorers.get_totals())
    bound = learners.compute_bounds().sum()
    if state.pools is not None:
        # The learners' bounds cover their own predictions, and the pools add any excess over those.
        bound += max(totals.learner_cost - learners.get_totals().learner_cost.sum(), 0)
    bound_summary = None if np.isnan(bound) else (None, totals.learner_cost, bound)
    generator = state.settings.config.generator
    return Certificate.of(generator, state.layout.experts, totals, bound_summary)


def _join_columns(keys: Table, values: Table) -> Table:
    if duplicates := keys.keys() & values.keys():
        raise ValueError(
            f"two result columns would be named {min(duplicates)!r}; rename the input column"
        )
    return keys | values


def _sort_weight_sets(state: PanelState) -> tuple[Table, IntArray, IntArray]:
    """Return the sets of weights as the user knows them, sorted by key.

    The result holds their keys, the first group of each, and the set of each group.
    """
    names, horizon = (
        state.key_columns.list_group_columns(state.settings),
        state.settings.horizon_col,
    )
    keys = {name: state.group_keys[name] for name in names}
    sets = factorize_rows(keys.values(), state.group_count)
    if horizon in keys and len(state.horizons.horizon_leads):
        steps = state.horizons.count_steps()[keys[horizon].decoded()]
        keys[horizon] = FactorizedColumn.factorize(steps)
        sets = factorize_rows([*keys.values(), sets], state.group_count)
    first_groups = sets.find_first_indices()
    return (
        {name: key.decoded()[first_groups] for name, key in keys.items()},
        first_groups,
        sets.codes,
    )


def _sum_by_set(values: NDArray[Any], sets: IntArray) -> FloatArray:
    sums = np.zeros((sets.max() + 1, *values.shape[1:]))
    np.add.at(sums, sets, values)
    return sums


def _repeat_rows(table: Table, count: int) -> Table:
    return {name: np.repeat(values, count) for name, values in table.items()}
