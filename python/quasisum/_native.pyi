from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, SupportsIndex, TypedDict, final

import numpy as np
from numpy.typing import NDArray

type _Floats = NDArray[np.float64]
type _Integers = NDArray[np.int64]
type _Numbers = NDArray[Any]
type _Spec = dict[str, Any]
type _RoundId = SupportsIndex | str
# The name, the shape and the initial value.
type _Field = tuple[str, list[int], float]
# The encoded round_id, and the hash and sample of the input.
type _RecordKey = tuple[str | None, int, list[float]]
# The constant c, the learner's cumulative cost, and the bound on that cost.
type _BoundSummary = tuple[float, float, float] | None
type _Progress = Callable[[int], object] | None

__all__ = [
    "VERSION",
    "Engine",
    "GroupedEngine",
    "InputError",
    "accumulate_sums",
    "add_pool_rows",
    "add_quantile_rows",
    "blend_rows",
    "clip_deviations",
    "combine_quantiles",
    "compute_pool_weights",
    "count_pool_sums",
    "crps_ensemble",
    "crps_normal",
    "force_kernel",
    "get_simd_level",
    "group_rows",
    "interval_score",
    "list_simd_levels",
    "log_mix",
    "score",
    "set_simd_level",
    "substitute",
    "summarize_quantiles",
    "take_kernel_counts",
    "transform",
]

VERSION: str

class InputError(ValueError):
    row: int | None
    expert: int | None
    reason: str

class _Totals(TypedDict):
    round_count: float
    infinite_count: float
    learner_cost: float
    baseline_cost: float
    expert_cost: _Floats
    asleep_count: _Floats
    learner_cost_while_asleep: _Floats

class _RunResult(TypedDict):
    predictions: _Floats
    losses: _Floats
    c: _Floats
    weights: _Floats
    totals: _Totals
    bound_summary: _BoundSummary
    all_asleep_count: int
    clipped_counts: tuple[int, int]

class _GroupedResult(TypedDict):
    states: _Floats
    predictions: _Floats
    records: _Floats
    weights: _Floats

class _StateDescription(TypedDict):
    level_count: int
    level_fields: list[_Field]
    total_fields: list[_Field]
    record_length: int

@final
class Engine:
    def __new__(cls, spec: _Spec, has_axis: bool, prior: _Floats) -> Self: ...
    def predict(
        self, forecasts: _Numbers, awake: _Numbers | None, round_id: _RoundId | None
    ) -> Any: ...
    def update(
        self,
        forecasts: _Numbers,
        outcome: float,
        prediction: Any,
        awake: _Numbers | None,
        round_id: _RoundId | None,
    ) -> None: ...
    def discard(self, round_id: _RoundId) -> None: ...
    def compute_pseudo_prediction(self, forecasts: _Numbers, awake: _Numbers | None) -> _Floats: ...
    def run(
        self,
        forecasts: _Numbers,
        outcomes: _Numbers,
        delay: _Numbers,
        awake: _Numbers | None,
        keep_weights: bool,
        can_roll_back: bool,
        threads: int | None,
        progress: _Progress,
    ) -> _RunResult: ...
    def compute_weights(self) -> _Floats: ...
    def count_learned_rounds(self) -> int: ...
    def get_totals(self) -> tuple[_Totals, _BoundSummary]: ...
    def describe_state(self) -> _StateDescription: ...
    def export_state(self) -> _Floats: ...
    def import_state(self, state: _Floats) -> None: ...
    def export_pending_rounds(self) -> list[tuple[str, _Floats]]: ...
    def import_pending_rounds(self, arrays: dict[str, _Floats]) -> None: ...
    def export_issued_records(self) -> tuple[list[_RecordKey], _Floats, bool]: ...
    def import_issued_records(
        self, keys: list[_RecordKey], values: _Floats, has_evicted: bool
    ) -> None: ...

@final
class GroupedEngine:
    def __new__(cls, spec: _Spec, has_axis: bool, prior: _Floats) -> Self: ...
    def describe_state(self) -> _StateDescription: ...
    def export_initial_state(self) -> _Floats: ...
    def compute_weights(self, states: _Floats) -> _Floats: ...
    def compute_bounds(self, states: _Floats) -> _Floats: ...
    def run(
        self,
        states: _Floats,
        columns: Sequence[_Numbers],
        outcomes: _Numbers,
        schedule: dict[str, _Integers],
        replayed: tuple[NDArray[np.bool_], _Numbers] | None,
        keeps_record: NDArray[np.bool_] | None,
        keep_weights: bool,
        threads: int | None,
        progress: _Progress,
    ) -> _GroupedResult: ...

def list_simd_levels() -> list[str]: ...
def get_simd_level() -> int: ...
def set_simd_level(index: int) -> int: ...
def force_kernel(kernel: str | None) -> None: ...
def take_kernel_counts() -> dict[str, int]: ...
def transform(
    generator: _Spec, function: Literal["value", "inverse", "slope"], values: _Floats
) -> _Floats: ...
def score(
    loss: _Spec, forecasts: _Numbers, outcomes: _Numbers, gradient: bool, threads: int | None
) -> _Floats: ...
def substitute(
    loss: _Spec,
    generator: _Spec,
    method: str,
    psi: _Numbers,
    forecast_width: int,
    threads: int | None,
) -> _Floats: ...
def log_mix(log_densities: _Numbers, weights: _Floats, threads: int | None = None) -> _Floats: ...
def crps_ensemble(members: _Numbers, outcomes: _Numbers, threads: int | None) -> _Floats: ...
def crps_normal(arrays: Sequence[_Numbers], threads: int | None) -> _Floats: ...
def interval_score(arrays: Sequence[_Numbers], alpha: float, threads: int | None) -> _Floats: ...
def count_pool_sums(rule: _Spec, expert_count: int) -> int: ...
def clip_deviations(
    columns: Sequence[_Numbers], medians: _Floats, radii: _Floats, threads: int | None
) -> _Floats: ...
def add_pool_rows(
    rule: _Spec,
    loss: _Spec,
    table: Sequence[_Floats],
    rows: _Integers,
    steps: _Integers,
    sums: _Floats,
) -> None: ...
def accumulate_sums(sums: _Floats, offsets: _Integers, decay: float) -> None: ...
def compute_pool_weights(
    rule: _Spec, sums: _Floats, prior: _Floats, threads: int | None
) -> _Floats: ...
def blend_rows(
    values: _Floats, weights: _Floats, steps: _Integers, threads: int | None
) -> _Floats: ...

type _QuantileTable = tuple[Sequence[_Numbers], _Floats, Sequence[float]]

def summarize_quantiles(table: _QuantileTable, threads: int | None) -> _Floats: ...
def add_quantile_rows(
    table: _QuantileTable,
    scales: Sequence[_Floats],
    outcomes: _Floats,
    rows: _Integers,
    steps: _Integers,
    sums: _Floats,
) -> None: ...
def combine_quantiles(
    table: _QuantileTable,
    scales: Sequence[_Floats],
    weights: _Floats,
    steps: _Integers,
    threads: int | None,
) -> _Floats: ...
def group_rows(
    keys: Sequence[_Integers], group_key_count: int, threads: int | None = None
) -> tuple[_Integers, _Integers]: ...
