"""A panel's state as a JSON header and named arrays.

The learners' arrays have the names that the engine gives them. All others begin with `panel.`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from quasisum._engine.config import LearnerConfig
from quasisum._engine.grouped import GroupedLearners
from quasisum._storage.persistent import Arrays, Header
from quasisum.panel._columns.layout import Layout
from quasisum.panel._durations import Span
from quasisum.panel._factorize import FactorizedColumn, Keys
from quasisum.panel._horizons import CutoffTimePairs, Horizons
from quasisum.panel._outcome_store import InitialOutcomes, OutcomeChecksums, WaitingOutcomes
from quasisum.panel._outcomes import OutcomeTable
from quasisum.panel._pools.state import PoolState
from quasisum.panel._pools.timeline import PoolSums
from quasisum.panel._rows import ForecastRows, KeyColumns
from quasisum.panel._settings import Settings, convert_lists_to_tuples
from quasisum.panel._state import GroupTimes, PanelState, create_learners, create_scorers
from quasisum.panel._time_zones import TimeZone
from quasisum.panel._timing import Clock, TimeAxis


def export_panel(
    settings: Settings, state: PanelState | None, initial: InitialOutcomes
) -> tuple[Header, Arrays]:
    waiting = state.waiting if state else initial.waiting
    header: Header = {
        "settings": settings.to_json(),
        "waiting": {
            "keys": [list(table.keys) for table in waiting.tables],
            "job_count": waiting.job_count,
            "last_job_time": waiting.last_job_time,
        },
        "initial_outcomes": {"time_kind": initial.time_kind, "class_labels": initial.class_labels},
        "state": None,
    }
    arrays: Arrays = {}
    for index, table in enumerate(waiting.tables):
        table_arrays = _export_keys(table.keys) | _add_prefix("times", table.times.export_arrays())
        table_arrays |= {"values": table.values, "versions": table.versions}
        arrays |= _add_prefix(f"waiting{index}", table_arrays)
    if state is None:
        return header, _add_prefix("panel", arrays)
    header["state"] = {
        "config": state.learners.config.to_json(),
        "key_columns": asdict(state.key_columns),
        "layout": asdict(state.layout),
        "row_keys": list(state.rows.keys),
        "checksum_keys": list(state.checksums.keys),
        "clock": state.clock._asdict(),
        "backend": state.backend,
        "has_incremental_updates": state.has_incremental_updates,
    }
    if state.pools is not None:
        header["state"]["pools"], pool_arrays = _export_pools(state.pools)
        arrays |= _add_prefix("pools", pool_arrays)
    rows, checksums = state.rows, state.checksums
    arrays |= _add_prefix("horizons", vars(state.horizons))
    arrays |= _add_prefix("groups", _export_keys(state.group_keys) | vars(state.group_times))
    arrays |= _add_prefix("rows", _export_keys(rows.keys) | _add_prefix("pairs", vars(rows.pairs)))
    arrays |= _add_prefix("checksums", _export_keys(checksums.keys))
    arrays |= {
        "rows.forecasts": np.array(rows.forecasts, dtype=np.float64),
        "rows.outcomes": rows.outcomes,
        "rows.records": state.records,
        "rows.arrival_times": state.arrival_times,
        "checksums.times": checksums.times,
        "checksums.values": checksums.checksums,
    }
    return header, state.learners.export_arrays() | _add_prefix("panel", arrays)


def import_panel(
    header: Header, arrays: Arrays
) -> tuple[Settings, PanelState | None, InitialOutcomes]:
    settings, saved = Settings.from_json(header["settings"]), header["waiting"]
    tables = []
    for index, names in enumerate(saved["keys"]):
        table_arrays = _select_prefix(f"panel.waiting{index}", arrays)
        times = FactorizedColumn.import_arrays(_select_prefix("times", table_arrays))
        keys = _import_keys(names, table_arrays)
        tables.append(OutcomeTable(keys, times, table_arrays["values"], table_arrays["versions"]))
    waiting = WaitingOutcomes(tuple(tables), saved["job_count"], saved["last_job_time"])
    if header["state"] is None:
        initial = InitialOutcomes(waiting, **convert_lists_to_tuples(header["initial_outcomes"]))
        return settings, None, initial
    state = _import_state(settings, header["state"], arrays, waiting)
    # Inconsistent arrays fail here, rather than in the next job.
    state.apply_pending_outcomes()
    if state.pools is not None:
        state.combine_pending_rows()
    return settings, state, InitialOutcomes()


def _import_state(
    settings: Settings, saved: Header, arrays: Arrays, waiting: WaitingOutcomes
) -> PanelState:
    horizons, groups, rows, checksums = (
        _select_prefix(f"panel.{name}", arrays)
        for name in ("horizons", "groups", "rows", "checksums")
    )
    key_columns = _import_key_columns(saved["key_columns"])
    layout = Layout(**convert_lists_to_tuples(saved["layout"]))
    # The learners' own config has the rule's defaults as they were when the panel began.
    resolved = replace(settings, config=LearnerConfig.from_json(saved["config"]))
    group_names, pools = key_columns.list_group_columns(settings), None
    if "pools" in saved:
        scorers = create_scorers(settings, layout)
        pools = _import_pools(saved["pools"], _select_prefix("panel.pools", arrays), scorers)
        group_names = tuple(pools.starts.keys)
    return PanelState(
        settings=settings,
        key_columns=key_columns,
        layout=layout,
        learners=create_learners(resolved, layout).import_arrays(arrays),
        group_keys=_import_keys(group_names, groups),
        group_times=GroupTimes(*(groups[entry.name] for entry in fields(GroupTimes))),
        rows=ForecastRows(
            _import_keys(saved["row_keys"], rows),
            CutoffTimePairs(**_select_prefix("pairs", rows)),
            list(rows["forecasts"]),
            rows["outcomes"],
        ),
        records=rows["records"],
        arrival_times=rows["arrival_times"],
        pools=pools,
        horizons=Horizons(**horizons),
        clock=Clock(**saved["clock"]),
        waiting=waiting,
        checksums=OutcomeChecksums(
            _import_keys(saved["checksum_keys"], checksums), checksums["times"], checksums["values"]
        ),
        backend=saved["backend"],
        has_incremental_updates=saved["has_incremental_updates"],
    )


def _export_pools(pools: PoolState) -> tuple[Header, Arrays]:
    arrays: Arrays = {"records": pools.records, "is_committed": pools.is_committed}
    arrays |= _add_prefix("scorers", pools.scorers.export_arrays())
    tables = {**pools.sums, "starts": pools.starts}
    for name, table in tables.items():
        table_arrays = _export_keys(table.keys) | _add_prefix("sums", table.sums)
        arrays |= _add_prefix(name, table_arrays | {"times": table.times, "kinds": table.kinds})
    keys = {name: list(table.keys) for name, table in tables.items()}
    return {"spec": pools.spec, "keys": keys}, arrays


def _import_pools(saved: Header, arrays: Arrays, scorers: GroupedLearners) -> PoolState:
    def import_table(name: str) -> PoolSums:
        table = _select_prefix(name, arrays)
        keys = _import_keys(saved["keys"][name], table)
        return PoolSums(keys, table["times"], table["kinds"], _select_prefix("sums", table))

    return PoolState(
        spec=saved["spec"],
        sums={scope: import_table(scope) for scope in saved["spec"]["scopes"]},
        starts=import_table("starts"),
        scorers=scorers.import_arrays(_select_prefix("scorers", arrays)),
        records=arrays["records"],
        is_committed=arrays["is_committed"],
    )


def _import_key_columns(saved: dict[str, Any]) -> KeyColumns:
    axis = saved["axis"]
    zone = TimeZone(**convert_lists_to_tuples(axis["zone"]))
    periods = Span(**axis["time_period"]), Span(**axis["cutoff_period"])
    values = convert_lists_to_tuples(saved)
    values["axis"] = TimeAxis(axis["kind"], zone, *periods)
    return KeyColumns(**values)


def _export_keys(keys: Keys) -> Arrays:
    """Number the columns, whose names may hold any character."""
    return {
        f"key{index}.{name}": array
        for index, key in enumerate(keys.values())
        for name, array in key.export_arrays().items()
    }


def _import_keys(names: Iterable[str], arrays: Arrays) -> Keys:
    return {
        name: FactorizedColumn.import_arrays(_select_prefix(f"key{index}", arrays))
        for index, name in enumerate(names)
    }


def _add_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def _select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    start = f"{prefix}."
    return {
        name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)
    }
