"""Rows that repeat or contradict each other. `rows` always begins with the retained rows."""

from dataclasses import replace

import numpy as np

from quasisum.panel._factorize import FactorizedColumn, IntArray, factorize_rows, has_duplicates
from quasisum.panel._outcomes import get_class_labels, merge_outcomes
from quasisum.panel._rows import ForecastRows, describe_key
from quasisum.panel._state import PanelState
from quasisum.panel._times import format_time
from quasisum.panel._timing import compute_group_maxima


def merge_duplicates(state: PanelState, rows: ForecastRows) -> tuple[ForecastRows, IntArray | None]:
    """Share each outcome among the rows for its series and time.

    Also return the index of the first row with each row's series, cutoff and time, or None if
    those are all distinct.
    """
    pairs, series = rows.pairs, rows.factorize_keys(state.key_columns.ids)
    has_repeats = has_duplicates(series, pairs.as_column())
    if not has_repeats and FactorizedColumn.factorize(pairs.times).count == len(pairs.times):
        return rows, None
    outcome_keys = {name: rows.keys[name] for name in state.outcome_columns}

    def describe_outcome(index: int) -> str:
        time = format_time(pairs.times[pairs.codes[index]], state.key_columns.axis.kind)
        hint = "" if state.key_columns.ids else "; is the series id missing?"
        return describe_key(state.settings, outcome_keys, index, time) + hint

    cells = factorize_rows([*outcome_keys.values(), pairs.factorize_times()], len(rows))
    class_labels = get_class_labels(state.settings, state.layout.labels)
    outcomes = merge_outcomes(cells, rows.outcomes, class_labels, describe_outcome)
    rows = replace(rows, outcomes=outcomes[cells.codes])
    if not has_repeats:
        return rows, None
    identities = factorize_rows([series, pairs.as_column()], len(rows))
    return rows, identities.find_first_indices()[identities.codes]


def find_replaced_rows(
    state: PanelState, rows: ForecastRows, originals: IntArray, *, may_replace: bool
) -> IntArray:
    """Return the retained rows that new rows replace. Any other conflict is an error."""
    repeats = np.flatnonzero(originals != np.arange(len(rows)))
    columns = dict(zip(state.layout.experts, rows.forecasts, strict=True))
    for name, key in rows.keys.items():
        if state.key_columns.has_horizon or name != state.settings.horizon_col:
            columns[name] = key.codes.astype(np.float64)
    is_replaced = np.zeros(len(state.rows), bool)
    for name, column in columns.items():
        first, second = column[originals[repeats]], column[repeats]
        conflicts = repeats[
            np.nonzero((first != second) & ~(np.isnan(first) & np.isnan(second)))[0]
        ]
        if may_replace:
            is_retained = originals[conflicts] < len(state.rows)
            is_replaced[originals[conflicts[is_retained]]] = True
            conflicts = conflicts[~is_retained]
        if len(conflicts):
            original = originals[conflicts[0]]
            hint = _describe_conflict(state, original, bool(np.isnan(column[original]).all()))
            location = state.describe_row(rows, int(conflicts[0]))
            raise ValueError(f"conflicting values of {name!r} for {location}{hint}")
    replaced = np.flatnonzero(is_replaced)
    if len(replaced):
        _check_replaceable(state, replaced)
    return replaced


def _check_replaceable(state: PanelState, indices: IntArray) -> None:
    times, groups = state.compute_row_times(state.rows), state.assign_groups(state.rows)[1]
    latest_cutoffs = compute_group_maxima(times.cutoffs, groups, state.group_count)[groups]
    is_learned = ~np.isnan(state.rows.outcomes) & (times.available <= latest_cutoffs)
    if len(learned := indices[is_learned[indices]]):
        raise ValueError(
            f"cannot replace the forecasts for {state.describe_row(state.rows, int(learned[0]))}, "
            "whose outcome has been learned; omit that row"
        )


def _describe_conflict(state: PanelState, original: int, was_asleep: bool) -> str:
    key_columns = state.key_columns
    if original < len(state.rows):
        hint = ": that row was already issued with other forecasts"
        if was_asleep:
            hint += ", and without that model"
        if not key_columns.has_cutoff:
            hint += ". Forecasts of one time from several days need a cutoff"
        return f"{hint}; pass replace=True to correct the row"
    has_all_keys = bool(key_columns.ids) and key_columns.has_cutoff
    hint = "" if has_all_keys else "; is the series id or the cutoff missing?"
    if len(state.layout.experts) == 1:
        hint += f"{'.' * has_all_keys} If each model has its own rows, pivot them to columns"
    return hint
