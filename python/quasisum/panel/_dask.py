"""A backtest over the partitions of a Dask frame."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame
from quasisum.panel import _operations
from quasisum.panel._columns import plausibility
from quasisum.panel._columns.layout import Layout, infer_layout
from quasisum.panel._factorize import FactorizedColumn, factorize_rows
from quasisum.panel._keys import factorize_key
from quasisum.panel._operations import FrameOptions, OperationResult
from quasisum.panel._outcomes import read_outcomes
from quasisum.panel._pools.combiner import STAGE_COUNT
from quasisum.panel._pools.state import Exchange, build_pool_spec, merge_exports
from quasisum.panel._rows import find_key_columns
from quasisum.panel._settings import Settings
from quasisum.panel._state import PanelState
from quasisum.panel._times import TimeKind
from quasisum.panel._timing import TimeAxis

# The partitions whose sums one task adds up.
_FAN_IN = 16
_MAX_SAMPLE_ROW_COUNT = 2**17

type _RunPartition = Callable[..., OperationResult]


def is_dask(frame: Any) -> bool:
    dask = sys.modules.get("dask.dataframe")
    return dask is not None and isinstance(frame, dask.DataFrame)


def backtest(frame: Any, outcomes: Any, settings: Settings, options: FrameOptions) -> Any:
    """Backtest each partition, after a shuffle that keeps the rows of each learner together.

    Pools that span partitions exchange their sums. A table with no key to shuffle on is
    partitioned by time, and each partition starts from the state after the previous one.
    """
    if outcomes is not None:
        raise ValueError("outcomes must be None for a Dask frame; merge them into the frame first")
    if settings.time_col is None:
        raise ValueError("time_col cannot be None for a Dask frame, whose row order is not kept")
    meta = frames.wrap_frame(frame._meta)
    key_columns = find_key_columns(meta, settings, TimeAxis(TimeKind.INTEGER))
    id_columns = list(key_columns.ids)
    group_columns = id_columns if settings.by is None else list(settings.by)
    group_columns = [name for name in group_columns if name != settings.horizon_col]
    for name in [*id_columns, *group_columns, settings.time_col]:
        frames.get_column(meta, name, "a key")
    has_many_series = bool(id_columns) and len(frame[id_columns].drop_duplicates(split_out=1)) > 1

    # Classes, models and horizons are properties of the whole table, not of a partition.
    layout = infer_layout(meta, settings, _collect_distinct_classes(frame, settings))
    if settings.config.loss.kind == "class":
        settings = replace(settings, classes=layout.labels)
    if settings.experts is None and options.experts is not None:
        settings = replace(settings, experts=tuple(options.experts))
    elif settings.experts is None:
        settings = replace(settings, experts=_infer_experts(frame, settings, layout, id_columns))
    calendar = None
    if settings.cutoff_col in frame.columns:
        calendar = (
            frame[[settings.cutoff_col, settings.time_col]].drop_duplicates(split_out=1).compute()
        )
    elif settings.steps_ahead is not None:
        calendar = frame[[settings.time_col]].drop_duplicates(split_out=1).compute()

    run = partial(_run_partition, settings=settings, options=options, calendar=calendar)
    output_meta, exchange = run(frame._meta).frame, None
    config = settings.config.with_rule_spec(layout.forecast_width)
    if has_many_series and build_pool_spec(settings, key_columns, config) is not None:
        frame = frame.shuffle(on=id_columns)
        if not set(id_columns) <= set(settings.by or ()):
            exchange = _exchange_sums(frame, run)
    elif set(group_columns) - set(() if has_many_series else id_columns):
        frame = frame.shuffle(on=group_columns)
    elif has_many_series and settings.steps_ahead is not None:
        # The cutoffs of several series with gaps are not in the order of their times.
        frame = frame.repartition(npartitions=1)
    else:
        by_time = frame.sort_values(
            settings.cutoff_col if key_columns.has_cutoff else settings.time_col
        )
        return _chain_partitions(by_time, run, output_meta)
    return frame.map_partitions(lambda part: run(part, exchange).frame, meta=output_meta)


def _run_partition(
    frame: Any,
    exchange: Exchange | None = None,
    previous: PanelState | None = None,
    *,
    settings: Settings,
    options: FrameOptions,
    calendar: Any,
) -> OperationResult:
    partition = _operations.Partition(calendar, exchange, previous)
    return _operations.backtest(frame, None, settings, options, partition=partition)


def _exchange_sums(frame: Any, run: _RunPartition) -> Exchange:
    """Return the sums of the whole table, after one pass over it for each stage."""
    delayed = sys.modules["dask"].delayed

    def sum_partition(part: Any, exchange: Exchange) -> Exchange:
        state = run(part, exchange).state
        return state.pools.export_partition() if state and state.pools else Exchange()

    exchange, merge = Exchange(), delayed(merge_exports)
    for _ in range(STAGE_COUNT):
        tasks = list(map(delayed(partial(sum_partition, exchange=exchange)), frame.to_delayed()))
        while len(tasks) > _FAN_IN:
            tasks = [merge(*parts) for parts in batched(tasks, _FAN_IN, strict=False)]
        exchange = exchange.advance_stage(merge(*tasks).compute())
    return exchange


def _chain_partitions(frame: Any, run: _RunPartition, output_meta: Any) -> Any:
    """Backtest partitions that are in the order of time, one after the other."""

    def run_after(part: Any, previous: PanelState | None) -> tuple[PanelState | None, Any]:
        return run(part, None, previous)[:2]

    run_task, state, outputs = sys.modules["dask"].delayed(run_after, nout=2), None, []
    for part in frame.to_delayed():
        state, output = run_task(part, state)
        outputs.append(output)
    return sys.modules["dask.dataframe"].from_delayed(outputs, meta=output_meta, verify_meta=False)


def _collect_distinct_classes(frame: Any, settings: Settings) -> Frame | None:
    if settings.config.loss.kind != "class" or settings.target_col not in frame.columns:
        return None
    return frames.wrap_frame(frame[[settings.target_col]].drop_duplicates(split_out=1).compute())


def _infer_experts(
    frame: Any, settings: Settings, layout: Layout, id_columns: list[str]
) -> tuple[str, ...] | None:
    """Return the models that a backtest of the whole table selects, after the same checks."""
    dask = sys.modules["dask"]

    def summarize_partition(partition: Any) -> tuple[Any, Any, int]:
        # A column is a model if it is one in any partition: one fraction shows that it is no key.
        groups = layout.find_model_columns(frames.wrap_frame(partition), settings)
        ids = partition[id_columns].drop_duplicates() if id_columns else None
        return groups, ids, len(partition)

    tasks = map(dask.delayed(summarize_partition), frame.to_delayed())
    groups, ids, row_counts = zip(*dask.compute(*tasks), strict=True)
    indices = {str(name): index for index, name in enumerate(frame.columns)}
    first_indices = {
        model: min(indices[name] for name in columns.values())
        for group in groups
        for model, columns in group.items()
    }
    experts = tuple(sorted(first_indices, key=first_indices.__getitem__))
    if sum(row_counts):
        sample = _collect_sample(frame, id_columns, ids, sum(row_counts))
        layout, forecasts = layout.read_forecasts(sample, settings, experts)
        layout.warn_on_unread_columns(sample, settings, id_columns)
        has_outcomes = settings.config.loss.kind != "density"
        outcomes = read_outcomes(sample, settings, layout.labels) if has_outcomes else None
        series_codes = _factorize_series(sample, id_columns).codes
        loss = settings.config.loss
        plausibility.check_sampled_series(layout, forecasts, outcomes, series_codes, loss)
    return experts or None


def _collect_sample(frame: Any, id_columns: list[str], partition_ids: Any, row_count: int) -> Frame:
    """Return the series that the plausibility check samples, with a stride if they are long."""
    if id_columns:
        ids = sys.modules["pandas"].concat(partition_ids, ignore_index=True)
        series = _factorize_series(frames.wrap_frame(ids), id_columns)
        is_sampled = plausibility.select_sample_series(series.count, row_count)
        sampled_ids = ids.iloc[np.flatnonzero(is_sampled[series.codes])].drop_duplicates()
        frame = frame.map_partitions(lambda partition: partition.merge(sampled_ids, on=id_columns))
        row_count = row_count * len(sampled_ids) // series.count
    stride = 1 + row_count // _MAX_SAMPLE_ROW_COUNT
    sample = frame.map_partitions(lambda partition: partition.iloc[::stride])
    return frames.wrap_frame(sample.compute())


def _factorize_series(frame: Frame, id_columns: list[str]) -> FactorizedColumn:
    return factorize_rows((factorize_key(frame.get_column(n)) for n in id_columns), len(frame))
