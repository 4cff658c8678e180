"""The combiner of quantile forecasts: three members over the experts, and a top rule over those.

The members are the median, a level-by-level mean close to the median, and the linear pool. The last
two have one set of relative-loss weights. The top rule has its own weights at each level.
"""

import numpy as np

from quasisum import _native, losses
from quasisum._definitions.base import Spec
from quasisum._utils.validation import FloatArray
from quasisum.panel._factorize import IntArray
from quasisum.panel._pools.combiner import (
    GROUP,
    SERIES,
    SHARED,
    Combination,
    CombinerInput,
    normalize_rows,
)
from quasisum.panel._pools.timeline import BoolArray

_MEMBER_COUNT = 3
_MEDIAN = 0
# The columns of sums that a timeline requires: the counts of rows and of steps.
_COUNT_COLUMNS = 2


def build_quantile_spec(loss: losses.Pinball) -> Spec:
    """Return the spec. With `pool="linear"`, the linear pool is the only member that has weight."""
    return {
        "name": "quantiles",
        "scopes": [SHARED, SERIES, GROUP],
        "levels": list(loss.levels),
        # A row's scale is its spread plus this multiple of the series' mean error of the median.
        "error": {"factor": 4, "decay": 0.95},
        "experts": {"rule": {"name": "relative_loss", "power": 6}, "decay": 0.8},
        "top": {"rule": {"name": "relative_loss", "power": 40}, "decay": 0.95},
        "member_prior": [0, 0, 1] if loss.pool == "linear" else [1, 1, 1],
        "is_shared_by_levels": loss.shared,
    }


def combine_quantiles(spec: Spec, rows: CombinerInput) -> Combination:
    """A record holds the prediction, the members, the number of clipped experts, and the scale."""
    combiner = _QuantileCombiner(spec, rows)
    return Combination(
        combiner.records,
        combiner.compute_row_weights,
        combiner.compute_group_weights,
        combiner.count_clipped,
    )


class _QuantileCombiner:
    def __init__(self, spec: Spec, rows: CombinerInput) -> None:
        self._spec, self._rows, self._timeline = spec, rows, rows.timelines[SHARED]
        self._table = rows.forecasts, rows.prior, spec["levels"]
        level_count, issued_count = len(spec["levels"]), len(rows.issued_records)
        summary = _native.summarize_quantiles(self._table, rows.threads).reshape(
            -1, level_count + 2
        )
        self._medians = np.ascontiguousarray(summary[:, :level_count])
        self._scales = self._compute_scales(*summary[:, level_count:].T)
        if issued_count:
            self._scales[:issued_count] = rows.issued_records[:, -1]
        # An outcome beyond all clipped forecasts ranks them the same way however far it is.
        self._outcomes = rows.outcomes.clip(
            self._medians[:, 0] - self._scales, self._medians[:, -1] + self._scales
        )
        self._expert_weights = self._fit_expert_weights()

        self.records = np.empty((len(summary), (1 + _MEMBER_COUNT) * level_count + 2))
        self.records[issued_count:, level_count:-1] = self._predict_members(issued_count)
        self.records[:, -1] = self._scales
        if issued_count:
            self.records[:issued_count] = rows.issued_records
        members = self.records[:, level_count:-2].reshape(-1, _MEMBER_COUNT, level_count)
        # Shape (levels, rows, members).
        deviations = np.ascontiguousarray((members - members[:, [_MEDIAN]]).transpose(2, 0, 1))
        self._top_weights = self._fit_top_weights(deviations)
        predictions = self._blend_members(deviations, members)
        # A row has no median if only experts with no prior are awake.
        self._is_local = rows.is_alone | np.isnan(self._medians[:, 0])
        predictions[self._is_local] = rows.local_records[self._is_local, :level_count]
        self.records[issued_count:, :level_count] = predictions[issued_count:]
        self._clipped_counts = self._accumulate_clipped()

    def compute_row_weights(self, local_weights: FloatArray) -> FloatArray:
        is_awake = [~np.isnan(forecast).all(axis=1) for forecast in self._rows.forecasts]
        weights = self._mix_weights(self._timeline.issue_steps, np.column_stack(is_awake))
        weights[self._is_local] = local_weights[self._is_local]
        return weights

    def compute_group_weights(self, local_weights: FloatArray, is_awake: BoolArray) -> FloatArray:
        weights = self._mix_weights(self._timeline.last_steps, is_awake)
        weights[self._rows.is_group_alone] = local_weights[self._rows.is_group_alone]
        return weights

    def count_clipped(self, local_counts: FloatArray) -> FloatArray:
        return np.where(self._rows.is_group_alone[:, None], local_counts, self._clipped_counts)

    def _accumulate_values(
        self, scope: str, name: str, decay: float, values: FloatArray
    ) -> FloatArray:
        """Return the running sums of the rows of `values` that have no NaN, after the counts."""
        is_defined = ~np.isnan(values).any(axis=1)

        def add_rows(rows: IntArray, steps: IntArray, sums: FloatArray) -> None:
            rows = rows[is_defined[rows]]
            np.add.at(sums[:, 0], steps[rows], 1.0)
            for index, column in enumerate(values.T, _COUNT_COLUMNS):
                np.add.at(sums[:, index], steps[rows], column[rows])

        width = _COUNT_COLUMNS + values.shape[1]
        return self._rows.timelines[scope].accumulate_rows(name, width, decay, add_rows)

    def _accumulate_clipped(self) -> FloatArray:
        """Return each group's counts of clipped forecasts and outcomes."""
        is_limited = (self._outcomes != self._rows.outcomes) & (self._scales > 0)
        counts = np.column_stack([self.records[:, -2], is_limited])
        sums = self._accumulate_values(GROUP, "clipped", 1, counts)
        return sums[self._rows.timelines[GROUP].last_steps, _COUNT_COLUMNS:]

    def _compute_scales(self, spreads: FloatArray, error_limits: FloatArray) -> FloatArray:
        middle, settings = (
            np.abs(np.array(self._spec["levels"]) - 0.5).argmin(),
            self._spec["error"],
        )
        errors = np.minimum(np.abs(self._medians[:, middle] - self._rows.outcomes), error_limits)
        sums = self._accumulate_values(SERIES, "error", settings["decay"], errors[:, None])
        mean_errors = sums[:, _COUNT_COLUMNS] / np.maximum(sums[:, 0], 1)
        steps = self._rows.timelines[SERIES].issue_steps
        return np.asarray(spreads + settings["factor"] * mean_errors[steps])

    def _fit_expert_weights(self) -> FloatArray:
        """Return shape (steps, experts)."""
        rule, decay = self._spec["experts"]["rule"], self._spec["experts"]["decay"]
        scales, prior = (self._medians.ravel(), self._scales), self._rows.prior

        def add_rows(rows: IntArray, steps: IntArray, sums: FloatArray) -> None:
            _native.add_quantile_rows(
                self._table, scales, self._outcomes, rows, steps, sums.ravel()
            )

        width = _native.count_pool_sums(rule, len(prior))
        sums = self._timeline.accumulate_rows("experts", width, decay, add_rows)
        weights = _native.compute_pool_weights(rule, sums.ravel(), prior, self._rows.threads)
        return weights.reshape(-1, len(prior))

    def _predict_members(self, first_row: int) -> FloatArray:
        forecasts, prior, levels = self._table
        return _native.combine_quantiles(
            ([forecast[first_row:] for forecast in forecasts], prior, levels),
            (self._medians[first_row:].ravel(), self._scales[first_row:]),
            self._expert_weights.ravel(),
            self._timeline.issue_steps[first_row:],
            self._rows.threads,
        ).reshape(-1, _MEMBER_COUNT * len(levels) + 1)

    def _fit_top_weights(self, deviations: FloatArray) -> FloatArray:
        """Return shape (levels or 1, steps, members). At one level, the members are points."""
        rule, decay = self._spec["top"]["rule"], self._spec["top"]["decay"]
        levels, width = self._spec["levels"], _native.count_pool_sums(rule, _MEMBER_COUNT)
        medians = np.ascontiguousarray(self._medians.T)

        def add_rows(rows: IntArray, steps: IntArray, sums: FloatArray) -> None:
            # Each level has a block of `width` sums. The timeline reads the first one's counts.
            for index, level in enumerate(levels):
                columns = slice(index * width, (index + 1) * width)
                loss = {"level": level, "is_squared": False, "is_relative": False}
                table = deviations[index].ravel(), medians[index], self._scales, self._outcomes
                block = sums[:, columns].copy()
                _native.add_pool_rows(rule, loss, table, rows, steps, block.ravel())
                sums[:, columns] = block

        sums = self._timeline.accumulate_rows("top", len(levels) * width, decay, add_rows, stage=1)
        blocks = sums.reshape(len(sums), -1, width).swapaxes(0, 1)
        is_shared = self._spec["is_shared_by_levels"]
        blocks = blocks.sum(axis=0, keepdims=True) if is_shared else blocks.copy()
        blocks[..., :_COUNT_COLUMNS] = sums[:, :_COUNT_COLUMNS]
        prior = np.array(self._spec["member_prior"], np.float64)
        weights = _native.compute_pool_weights(rule, blocks.ravel(), prior, self._rows.threads)
        return weights.reshape(len(blocks), -1, _MEMBER_COUNT)

    def _blend_members(self, deviations: FloatArray, members: FloatArray) -> FloatArray:
        steps, threads = self._timeline.issue_steps, self._rows.threads
        weights = np.broadcast_to(
            self._top_weights, (len(deviations), *self._top_weights.shape[1:])
        )
        shifts = [
            _native.blend_rows(level_deviations.ravel(), level_weights.ravel(), steps, threads)
            for level_deviations, level_weights in zip(deviations, weights, strict=True)
        ]
        # Rounding must not take a quantile past the members, for example below a floor of 0.
        blend = members[:, _MEDIAN] + np.column_stack(shifts)
        return np.sort(blend.clip(members.min(axis=1), members.max(axis=1)), axis=1)

    def _mix_weights(self, steps: IntArray, is_awake: BoolArray) -> FloatArray:
        """The median depends on the forecasts, so it counts as the prior weights."""
        top = self._top_weights
        median_shares = (top[..., _MEDIAN] / top.sum(axis=2)).T[steps, None]
        prior = normalize_rows(self._rows.prior * is_awake)[..., None]
        learned = normalize_rows(self._expert_weights[steps] * is_awake)[..., None]
        weights = median_shares * prior + (1 - median_shares) * learned
        return weights[..., 0] if self._spec["is_shared_by_levels"] else weights
