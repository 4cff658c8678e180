"""A backtest on versioned outcomes, as the daily job that would have received them."""

from collections.abc import Sequence

import numpy as np

from quasisum.panel._factorize import IntArray
from quasisum.panel._issue import IssueOptions, IssueResult, process_rows
from quasisum.panel._observe import observe_tables
from quasisum.panel._outcomes import OutcomeTable
from quasisum.panel._rows import ForecastRows
from quasisum.panel._state import PanelState


def replay_versions(
    state: PanelState, rows: ForecastRows, tables: Sequence[OutcomeTable], options: IssueOptions
) -> tuple[PanelState, IssueResult]:
    """Before each cutoff, observe the versions with `as_of <= cutoff`.

    The outcomes of `rows` are the final versions. They are returned, but never learned.
    """
    cutoffs = np.unique(rows.pairs.cutoffs)
    changes = [_drop_unchanged_versions(table) for table in tables]
    # Cutoffs with no new version between them are issued together.
    first_cutoffs = [np.searchsorted(cutoffs, table.versions) for table in changes]
    starts = np.unique(np.concatenate([[0], *first_cutoffs]))
    row_jobs = (
        np.searchsorted(starts, np.searchsorted(cutoffs, rows.pairs.cutoffs), side="right") - 1
    )
    row_indices = _split_by_job(row_jobs[rows.pairs.codes], len(starts))
    table_indices = [
        _split_by_job(np.searchsorted(starts, first), len(starts)) for first in first_cutoffs
    ]

    forecasts = ForecastRows(rows.keys, rows.pairs, rows.forecasts, np.full(len(rows), np.nan))
    results, row_count = [], 0
    for job, indices in enumerate(row_indices):
        arrivals = (
            table.take(split[job]) for table, split in zip(changes, table_indices, strict=True)
        )
        state = observe_tables(state, list(filter(len, arrivals)))[0]
        if len(indices):
            state, result = process_rows(
                state, forecasts.take(indices), options._replace(progress=None)
            )
            results.append(result)
            row_count += len(indices)
            if options.progress is not None:
                options.progress(row_count)
    state.apply_pending_outcomes()

    inverse = np.argsort(np.concatenate(row_indices))
    predictions = np.concatenate([result.predictions for result in results])[inverse]
    weights = [result.weights for result in results if result.weights is not None]
    all_weights = np.concatenate(weights)[inverse] if weights else None
    return state, IssueResult(predictions, all_weights, rows.outcomes)


def _drop_unchanged_versions(table: OutcomeTable) -> OutcomeTable:
    """Keep the first version of each outcome, and each version that changes its value."""
    cells = table.factorize_cells().codes
    order = np.lexsort([table.versions, cells])
    cells, values = cells[order], table.values[order]
    return table.take(order[np.r_[True, (cells[1:] != cells[:-1]) | (values[1:] != values[:-1])]])


def _split_by_job(jobs: IntArray, job_count: int) -> list[IntArray]:
    """Return the indices of each job's entries."""
    ends = np.cumsum(np.bincount(jobs, minlength=job_count))
    return np.split(np.argsort(jobs, kind="stable"), ends[:-1])
