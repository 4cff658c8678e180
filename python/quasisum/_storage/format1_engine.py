"""Converts the engine's flat state and rule description from state format 1 to format 2.

A format 1 state is a sequence of fields, each stored as its length and then its values. Several
learners form the rows of one matrix and have equal lengths, so every field here is a matrix.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Spec = dict[str, Any]
type Arrays = dict[str, NDArray[Any]]

_AA_METHODS = ("ratio", "difference", "mean", "bayes_mixture")
_REGRET_FIELDS = "cumulative_regret squared_regret_sum"
# By rule: the names of its per-learner values, and of its per-expert values after the prior.
_RULE_FIELDS = {
    "boa": ("", f"{_REGRET_FIELDS} learning_rate"),
    "hedge": (
        "learning_rate mixability_gap round_count min_cumulative_cost min_relative_cost retention",
        "relative_cost neg_log_prior",
    ),
    "mean": ("", ""),
    "mlewa": ("", f"{_REGRET_FIELDS} learning_rate"),
    "mlpol": ("max_squared_regret", _REGRET_FIELDS),
    "mlprod": ("", "log_weight squared_regret_sum max_abs_regret learning_rate"),
    "normalhedge": ("inverse_max_regret exponent_scale", "cumulative_regret"),
    "ogd": ("max_gradient_norm round_count", "weight_ratio_minus_one"),
}


def migrate_config(setup: dict[str, Any]) -> dict[str, Any]:
    definitions = {name: setup[name] for name in ("loss", "generator", "rule")}
    return definitions | {"rule_spec": setup["plan"] and _migrate_rule(*setup["plan"])}


def _migrate_rule(name: str, numbers: list[Any], members: list[Any]) -> Spec:
    match name, numbers:
        case "committee", _:
            top, *specs = (_migrate_rule(*member) for member in members)
            return {"name": "ensemble", "top": top, "members": specs, "prior": numbers}
        case "aa", [rate, share, method_index]:
            method = _AA_METHODS[int(method_index)]
            return {"name": "aa", "learning_rate": rate, "share": share, "method": method}
        case "ridge", [penalty]:
            return {"name": "ridge", "penalty": penalty}
    gradient, forget, *parameters = numbers
    rule: Spec = {"name": name}
    if name == "hedge":
        rate, share, uses_mean_cost = parameters
        rule |= {"learning_rate": rate, "share": share, "uses_mean_cost": bool(uses_mean_cost)}
    return {"name": "weighted_average", "rule": rule, "gradient": bool(gradient), "forget": forget}


class _FieldReader:
    def __init__(self, states: NDArray[Any]) -> None:
        self._states, self._position = states, 0

    def read_field(self, length: int | None = None) -> NDArray[Any]:
        """Return shape (learners, length). A shorter field is from before experts were added."""
        start = self._position + 1
        self._position = start + int(self._states[0, self._position])
        if not start <= self._position <= self._states.shape[1]:
            raise ValueError("a field extends past the end of the engine's state")
        field = self._states[:, start : self._position]
        return field if length is None else np.pad(field, [(0, 0), (0, length - field.shape[1])])

    def read_scalars(self, names: str) -> Arrays:
        return dict(zip(names.split(), self.read_field().T, strict=True)) if names else {}

    def read_experts(self, names: str, expert_count: int) -> Arrays:
        field_count = len(names.split())
        values = self.read_field(expert_count * field_count).reshape(-1, expert_count, field_count)
        return dict(zip(names.split(), np.moveaxis(values, 2, 0), strict=True))

    def require_end(self) -> None:
        if self._position != self._states.shape[1]:
            raise ValueError("the engine's state is longer than its settings imply")


def _add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def _read_average(reader: _FieldReader, rule_name: str, expert_count: int) -> Arrays:
    learner_names, expert_names = _RULE_FIELDS[rule_name]
    arrays = reader.read_scalars(learner_names)
    arrays |= reader.read_experts(f"prior {expert_names}", expert_count)
    arrays |= reader.read_experts("weight", expert_count)
    arrays |= reader.read_scalars("weight_sum ln_expert_count")
    if rule_name == "hedge":
        # Format 1 deferred the forgetting, and recomputed the entries without a prior on loading.
        retention, min_cost = arrays.pop("retention")[:, None], arrays["min_relative_cost"][:, None]
        costs = (arrays["relative_cost"] - min_cost) * retention
        arrays["min_relative_cost"] = np.zeros(len(costs))
        arrays["relative_cost"] = np.where(arrays["prior"] > 0, costs, np.inf)
        arrays["neg_log_prior"] = np.where(arrays["prior"] > 0, arrays["neg_log_prior"], np.inf)
    return arrays


def _read_ridge(reader: _FieldReader, expert_count: int) -> Arrays:
    arrays = reader.read_scalars("penalty round_count cumulative_cost size")
    size = int(arrays.pop("size")[0])
    arrays |= reader.read_experts("prior", expert_count)
    for name in "data", "penalized":
        rows = np.stack([reader.read_field(1 + expert_count) for _ in range(size)], axis=1)
        rows = np.pad(rows, [(0, 0), (0, expert_count - size), (0, 0)])
        arrays |= {f"{name}_rotated_outcome": rows[..., 0], f"{name}_factor": rows[..., 1:]}
    # Format 1 did not store the coefficients; this is its back substitution.
    coefficients = arrays["coefficient"] = arrays["prior"].copy()
    for index in reversed(range(size)):
        row = arrays["penalized_factor"][:, index]
        solved = np.vecdot(row[:, index + 1 :], coefficients[:, index + 1 :])
        residual = arrays["penalized_rotated_outcome"][:, index] - solved
        is_determined = (arrays["penalty"] > 0) & (row[:, index] > 0)
        np.divide(residual, row[:, index], out=coefficients[:, index], where=is_determined)
    return arrays


def _read_forecaster(
    reader: _FieldReader, spec: Spec, expert_count: int, is_late: NDArray[Any]
) -> Arrays:
    match spec["name"]:
        case "ensemble":
            top = _read_forecaster(reader, spec["top"], len(spec["members"]), is_late)
            arrays = _add_prefix("top", top)
            for index, member_spec in enumerate(spec["members"]):
                member = _read_forecaster(reader, member_spec, expert_count, is_late)
                arrays |= _add_prefix(f"member{index}", member)
            return arrays
        case "aa":
            arrays = _read_average(reader, "hedge", expert_count)
            return arrays | reader.read_scalars("max_c slack") | {"has_late_outcome": is_late}
        case "ridge":
            return _read_ridge(reader, expert_count)
    return _read_average(reader, spec["rule"]["name"], expert_count)


def _count_member_predictions(spec: Spec) -> int:
    return sum(1 + _count_member_predictions(member) for member in spec.get("members", ()))


def _read_weight_state(reader: _FieldReader, config: dict[str, Any], expert_count: int) -> Arrays:
    loss, is_late, levels = config["loss"], reader.read_field(1)[:, 0], []
    has_levels = loss["name"] == "pinball" and not loss["shared"]
    for _ in range(len(loss["levels"]) if has_levels else 1):
        arrays = reader.read_scalars("warmup_rounds_left")
        arrays |= reader.read_experts("expert_status", expert_count)
        forecaster = _read_forecaster(reader, config["rule_spec"], expert_count, is_late)
        levels.append(arrays | _add_prefix("forecaster", forecaster))
    if len(levels) == 1:
        return levels[0]
    return {name: np.stack([level[name] for level in levels], axis=1) for name in levels[0]}


def _read_learners(reader: _FieldReader, config: dict[str, Any], expert_count: int) -> Arrays:
    arrays = _read_weight_state(reader, config, expert_count)
    totals = reader.read_scalars("round_count infinite_count learner_cost baseline_cost size")
    if totals.pop("size")[0] != expert_count:
        raise ValueError(f"the engine's state is not that of {expert_count} experts")
    totals |= reader.read_experts("expert_cost", expert_count)
    totals |= reader.read_experts("asleep_count learner_cost_while_asleep", expert_count)
    return arrays | _add_prefix("totals", totals)


def migrate_learners(states: NDArray[Any], config: dict[str, Any], expert_count: int) -> Arrays:
    """Return the named arrays of a panel's learners. `config` is in format 2."""
    return _read_learners(_FieldReader(states), config, expert_count)


def migrate_engine(
    state: NDArray[Any], config: dict[str, Any], expert_count: int, forecast_width: int
) -> Arrays:
    """Return the named arrays of an aggregator's engine. `config` is in format 2."""
    reader = _FieldReader(state[None])
    arrays = _read_learners(reader, config, expert_count)
    issued, checkpoint, outcomes, records, forecasts, awake = (
        reader.read_field()[0] for _ in range(6)
    )
    reader.require_end()
    if round_count := len(outcomes):
        weight_state = _read_weight_state(_FieldReader(checkpoint[None]), config, expert_count)
        arrays |= _add_prefix("checkpoint", weight_state)
    arrays = {name: array[0, ...] for name, array in arrays.items()}
    record_length = forecast_width * (1 + _count_member_predictions(config["rule_spec"]))
    if round_count:
        arrays |= {
            "pending.outcomes": outcomes,
            "pending.records": records.reshape(round_count, record_length),
            "pending.forecasts": forecasts.reshape(round_count, expert_count, forecast_width),
            "pending.awake": awake.reshape(round_count, expert_count),
        }
    if record_count := len(issued) // (1 + record_length):
        # The old hash cannot be recomputed, so these records are found by their prediction.
        arrays |= {
            "issued.records": issued.reshape(record_count, 1 + record_length)[:, 1:],
            "issued.round_id_bytes": np.zeros(0, np.uint8),
            "issued.round_id_ends": np.zeros(record_count, np.int64),
            "issued.input_hashes": np.zeros(record_count, np.uint64),
            "issued.input_samples": np.full((record_count, 8), np.nan),
            "issued.has_evicted": np.array(False),
        }
    return arrays
