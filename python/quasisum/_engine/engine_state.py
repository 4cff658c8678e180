"""The whole state of a native engine as named arrays, and its transfer to a larger engine."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quasisum import _native
from quasisum._engine.state_layout import StateLayout, get_array

type Arrays = dict[str, NDArray[Any]]

_INPUT_SAMPLE_LENGTH = 8


def _list_pending_shapes(
    round_count: int, expert_count: int, forecast_width: int, layout: StateLayout
) -> dict[str, tuple[int, ...]]:
    return {
        "outcomes": (round_count,),
        "records": (round_count, layout.record_length),
        "forecasts": (round_count, expert_count, forecast_width),
        "awake": (round_count, expert_count),
    }


def export_engine(engine: _native.Engine, expert_count: int, forecast_width: int) -> Arrays:
    layout = StateLayout(engine.describe_state())
    arrays: Arrays = layout.split_states(engine.export_state())
    pending = dict(engine.export_pending_rounds())
    if round_count := len(pending["outcomes"]):
        arrays |= layout.split_states(pending["checkpoint"], "checkpoint.")
        shapes = _list_pending_shapes(round_count, expert_count, forecast_width, layout)
        arrays |= {f"pending.{name}": pending[name].reshape(shapes[name]) for name in shapes}
    keys, records, has_evicted = engine.export_issued_records()
    if keys or has_evicted:
        round_ids = [(round_id or "").encode() for round_id, _, _ in keys]
        samples = np.array([sample for _, _, sample in keys], np.float64)
        arrays |= {
            "issued.records": records.reshape(len(keys), layout.record_length),
            "issued.round_id_bytes": np.frombuffer(b"".join(round_ids), np.uint8),
            "issued.round_id_ends": np.cumsum([*map(len, round_ids)], dtype=np.int64),
            "issued.input_hashes": np.array([key[1] for key in keys], np.uint64),
            "issued.input_samples": samples.reshape(len(keys), _INPUT_SAMPLE_LENGTH),
            "issued.has_evicted": np.array(has_evicted),
        }
    return arrays


def import_engine(
    engine: _native.Engine,
    arrays: Mapping[str, NDArray[Any]],
    expert_count: int,
    forecast_width: int,
) -> None:
    """The inverse of `export_engine`, into a new engine. An error names the invalid array."""
    layout = StateLayout(engine.describe_state())
    engine.import_state(layout.join_states(arrays, (layout.state_length,)))
    if "pending.outcomes" in arrays:
        round_count = len(arrays["pending.outcomes"])
        shapes = _list_pending_shapes(round_count, expert_count, forecast_width, layout)
        pending = {name: get_array(arrays, f"pending.{name}", shapes[name]) for name in shapes}
        pending["checkpoint"] = layout.join_states(
            arrays, (layout.weight_state_length,), "checkpoint."
        )
        engine.import_pending_rounds({name: array.ravel() for name, array in pending.items()})
    if "issued.records" in arrays:
        count, id_bytes = len(arrays["issued.records"]), arrays["issued.round_id_bytes"].tobytes()
        id_ends = get_array(arrays, "issued.round_id_ends", (count,), np.int64).tolist()
        keys = zip(
            (id_bytes[a:b].decode() or None for a, b in itertools.pairwise([0, *id_ends])),
            get_array(arrays, "issued.input_hashes", (count,), np.uint64).tolist(),
            get_array(arrays, "issued.input_samples", (count, _INPUT_SAMPLE_LENGTH)).tolist(),
            strict=True,
        )
        records = get_array(arrays, "issued.records", (count, layout.record_length))
        engine.import_issued_records([*keys], records.ravel(), bool(arrays["issued.has_evicted"]))


def copy_issued_records(source: _native.Engine, destination: _native.Engine) -> None:
    """The engines may differ in their number of experts."""
    destination.import_issued_records(*source.export_issued_records())


def copy_with_new_experts(
    source: _native.Engine, destination: _native.Engine, new_expert_count: int, forecast_width: int
) -> None:
    """Copy the state to an engine with `new_expert_count` more experts, which have been asleep."""
    old_layout, layout = (StateLayout(e.describe_state()) for e in (source, destination))
    destination.import_state(layout.add_experts(source.export_state(), old_layout))
    pending = dict(source.export_pending_rounds())
    if round_count := len(pending["outcomes"]):
        pending["checkpoint"] = layout.add_experts(pending["checkpoint"], old_layout)
        for name, entry_count in ("forecasts", forecast_width), ("awake", 1):
            padding = [(0, 0), (0, new_expert_count * entry_count)]
            pending[name] = np.pad(pending[name].reshape(round_count, -1), padding).ravel()
        destination.import_pending_rounds(pending)
    copy_issued_records(source, destination)
