"""Many independent learners with one configuration, run over a table in one native call."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quasisum import _native
from quasisum._engine.config import LearnerConfig, extend_prior
from quasisum._engine.state_layout import StateLayout
from quasisum._engine.totals import CostTotals
from quasisum._utils import validation
from quasisum._utils.validation import FloatArray


class GroupedRunResult(NamedTuple):
    """The arrays are in the table's order, and are NaN for a row in no group."""

    learners: GroupedLearners
    predictions: FloatArray
    # Only the rows in `keeps_record`.
    records: FloatArray | None
    weights: FloatArray | None


class GroupedLearners:
    """One immutable learner per group. An expert has no influence before its first forecast."""

    def __init__(
        self,
        config: LearnerConfig,
        expert_count: int,
        forecast_width: int,
        prior: ArrayLike | None = None,
        threads: int | None = None,
    ) -> None:
        self.config = config.with_rule_spec(forecast_width)
        self._forecast_width = forecast_width
        self._prior = validation.normalize_weights(
            "prior", np.ones(expert_count) if prior is None else prior
        )
        if len(self._prior) != expert_count:
            raise ValueError(f"prior has {len(self._prior)} entries for {expert_count} experts")
        self._threads = validation.validate_thread_count(threads)
        engine = self._create_engine()
        self._layout = StateLayout(engine.describe_state())
        self._initial_state = engine.export_initial_state()
        self._states = np.empty((0, self._layout.state_length))

    def _create_engine(self) -> _native.GroupedEngine:
        # An engine is not kept, so that this object can be pickled and shared between threads.
        spec = self.config.build_engine_spec(self._forecast_width, has_warmup=False)
        return _native.GroupedEngine(spec, self.config.loss.has_axis, self._prior)

    def _with_states(self, states: FloatArray) -> Self:
        learners = copy.copy(self)
        learners._states = states
        return learners

    @property
    def prior(self) -> FloatArray:
        return self._prior

    @property
    def record_length(self) -> int:
        """The entries of a prediction and of its ensemble members' predictions."""
        return self._layout.record_length

    def take_groups(self, indices: NDArray[np.int64]) -> Self:
        """Return the learners at `indices`, in that order."""
        return self._with_states(self._states[indices])

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the state as named arrays, each with a first axis of groups."""
        return self._layout.split_states(self._states)

    def import_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Return the learners that `export_arrays` described. Other arrays are ignored."""
        shape = len(arrays["totals.round_count"]), self._layout.state_length
        return self._with_states(self._layout.join_states(arrays, shape))

    def with_groups(self, group_count: int) -> Self:
        """Append new learners until there are `group_count`."""
        shape = max(group_count - len(self._states), 0), self._layout.state_length
        new_states = np.broadcast_to(self._initial_state, shape)
        return self._with_states(np.concatenate([self._states, new_states]))

    def with_experts(self, expert_count: int) -> Self:
        """Append experts, each with the others' mean prior, until there are `expert_count`."""
        if expert_count == len(self._prior):
            return self
        prior = extend_prior(self._prior, expert_count)
        grown = type(self)(self.config, expert_count, self._forecast_width, prior, self._threads)
        return grown._with_states(grown._layout.add_experts(self._states, self._layout))

    def compute_weights(self) -> FloatArray:
        """Return shape (groups, experts[, levels]). An expert that a group has not seen gets 0."""
        weights = self._create_engine().compute_weights(self._states.ravel())
        return weights.reshape(-1, *self.config.get_weight_shape(len(self._prior)))

    def get_totals(self) -> CostTotals:
        arrays = self.export_arrays()
        return CostTotals._make(arrays[f"totals.{name}"] for name in CostTotals._fields)

    def sum_fields(self, suffix: str, *, per_expert: bool = False) -> FloatArray:
        """Add up the fields whose names end with `suffix`, by group or by group and expert."""
        total = np.zeros((len(self._states), len(self._prior) if per_expert else 1))
        for name, array in self.export_arrays().items():
            if name.endswith(suffix):
                total += array.reshape(len(total), -1, total.shape[1]).sum(axis=1)
        return total

    def compute_bounds(self) -> FloatArray:
        """Return the bound on each group's cumulative cost, or NaN if there is none."""
        return self._create_engine().compute_bounds(self._states.ravel())

    def run_groups(
        self,
        columns: Sequence[NDArray[Any]],
        outcomes: NDArray[Any],
        *,
        rows: ArrayLike,
        offsets: ArrayLike,
        issued_at: ArrayLike,
        due_at: ArrayLike,
        until: ArrayLike,
        records: FloatArray | None = None,
        issued: NDArray[np.bool_] | None = None,
        keeps_record: NDArray[np.bool_] | None = None,
        keep_weights: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> GroupedRunResult:
        """Group g predicts `rows[offsets[g]:offsets[g + 1]]` in that order.

        Before it predicts a row it learns the earlier rows that are due by then, and at the end
        those due by `until`. Rows marked in `issued` take their `records`, and are only learned.
        Rows marked in `keeps_record` have their record returned.
        """
        row_count, width = len(outcomes), self._forecast_width
        schedule = {"rows": rows, "offsets": offsets, "issued_at": issued_at, "due_at": due_at}
        schedule["until"] = np.broadcast_to(until, len(self._states))
        shape = (row_count, width) if self.config.loss.has_axis else (row_count,)
        result = self._create_engine().run(
            self._states.ravel(),
            [column.reshape(shape) for column in columns],
            outcomes,
            {name: np.ascontiguousarray(array, np.int64) for name, array in schedule.items()},
            None if issued is None or records is None else (np.ascontiguousarray(issued), records),
            keeps_record,
            keep_weights,
            self._threads,
            progress,
        )
        record_shape = -1, self.record_length
        weight_shape = row_count, *self.config.get_weight_shape(len(self._prior))
        return GroupedRunResult(
            self._with_states(result["states"].reshape(self._states.shape)),
            result["predictions"].reshape(row_count, width),
            None if keeps_record is None else result["records"].reshape(record_shape),
            result["weights"].reshape(weight_shape) if keep_weights else None,
        )
