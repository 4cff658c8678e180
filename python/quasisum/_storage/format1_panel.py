"""Migrates a panel's settings, keys and pending rows from state format 1 to format 2."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quasisum._storage.format1_engine import migrate_config, migrate_learners

type Header = dict[str, Any]
type Arrays = dict[str, NDArray[Any]]

_MIN_TIME = -(2**63)
_CHECKSUM_TIME_COUNT = 128
_ZERO_SPAN = {"size": 0, "dated": True, "months": 0, "days": 0, "business_days": 0}
_ARRAY_NAMES = {
    "learned_until": "panel.groups.learned_until",
    r"(forecasts|outcomes|records)": r"panel.rows.\1",
    "horizons_known": "panel.horizons.horizon_leads",
    "horizons_evidence": "panel.horizons.lead_samples",
    "horizons_steps": "panel.horizons.step_sizes",
    r"schedule_(\w+)": r"panel.rows.pairs.\1",
    r"group_(key\d+)_(\w+)": r"panel.groups.\1.\2",
    r"pending_(key\d+)_(\w+)": r"panel.rows.\1.\2",
}


def migrate_panel(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Return the header and arrays in format 2.

    The saved learners become the checkpoint, so outcomes that format 1 has learned are final.
    """
    settings, state = header["settings"], header["state"]
    migrated = header | {
        "settings": _migrate_settings(settings),
        "waiting": {"keys": [], "job_count": 0, "last_job_time": _MIN_TIME},
        "initial_outcomes": {"time_kind": None, "class_labels": []},
        "metadata": {},
    }
    if state is None:
        return migrated, arrays
    last_cutoffs = _find_last_cutoffs(settings, state, arrays)
    # The median is not affected by a misdated row.
    clock_time = int(np.sort(last_cutoffs)[(len(last_cutoffs) - 1) // 2])
    migrated["state"] = _migrate_state(state, clock_time)
    last_cutoffs = np.minimum(last_cutoffs, clock_time)
    renamed = {_rename_array(name): array for name, array in arrays.items()}
    config, expert_count = migrated["state"]["config"], len(state["layout"]["experts"])
    renamed |= migrate_learners(renamed.pop("learners"), config, expert_count)
    return migrated, renamed | {
        "panel.groups.checkpoint": arrays["learned_until"],
        "panel.groups.last_cutoff": last_cutoffs,
        "panel.groups.clock_offset": clock_time - last_cutoffs,
        "panel.rows.arrival_times": np.full(len(arrays["outcomes"]), _MIN_TIME),
        "panel.checksums.times": np.full(_CHECKSUM_TIME_COUNT, _MIN_TIME),
        "panel.checksums.values": np.zeros((0, _CHECKSUM_TIME_COUNT), np.uint16),
    }


def _migrate_settings(settings: Header) -> Header:
    # Durations stay elapsed time, and a table with no cutoff stays one step ahead.
    spans = {
        name: span and _ZERO_SPAN | {"size": span["size"], "dated": span["dated"]}
        for name, span in ((name, settings[name]) for name in ("lag", "expire"))
    }
    migrated = settings | spans
    migrated["config"] = migrate_config(migrated.pop("setup"))
    return migrated | {
        "as_of_col": None,
        "steps_ahead": None,
        "has_explicit_lag": True,
        "revision_window": 8,
        "optional_id_cols": [],
        "match_horizon": False,
    }


def _migrate_state(state: Header, clock_time: int) -> Header:
    key_columns = dict(state["roles"])
    key_columns["axis"] = {
        "kind": key_columns.pop("time_kind").replace("whole numbers", "integers"),
        "zone": {"name": "", "ticks": [], "offsets": []},
        "time_period": _ZERO_SPAN,
        "cutoff_period": _ZERO_SPAN,
    }
    return {
        "config": migrate_config(state["setup"]),
        "key_columns": key_columns,
        "layout": state["layout"],
        "row_keys": state["pending_keys"],
        "checksum_keys": [],
        "clock": {"time": clock_time, "last_cutoff": clock_time},
        "backend": state["backend"],
        "has_incremental_updates": state["live"],
    }


def _rename_array(name: str) -> str:
    for pattern, template in _ARRAY_NAMES.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(template)
    return name


def _find_last_cutoffs(settings: Header, state: Header, arrays: Arrays) -> NDArray[np.int64]:
    """Return each group's latest cutoff. In format 1 every group has pending rows from it."""
    group_names = settings["by"]
    if group_names is None:
        group_names = [*state["roles"]["ids"], settings["horizon_col"]]
    # Groups are sorted by key, so the rank of a row's key is its group.
    codes = [
        arrays[f"pending_key{state['pending_keys'].index(name)}_codes"] for name in group_names
    ]
    keys = np.column_stack([np.zeros(len(arrays["outcomes"]), np.int64), *codes])
    groups = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    last_cutoffs = np.full(len(arrays["learned_until"]), _MIN_TIME)
    np.maximum.at(last_cutoffs, groups, arrays["schedule_cutoffs"][arrays["schedule_codes"]])
    return last_cutoffs
