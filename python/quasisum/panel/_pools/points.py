"""The combiner of point forecasts: several members over the experts, and a top rule over those."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from quasisum import _native, losses
from quasisum._definitions.base import Spec
from quasisum._engine.config import LearnerConfig
from quasisum._utils.validation import FloatArray
from quasisum.generators import Power
from quasisum.panel._factorize import IntArray
from quasisum.panel._pools.combiner import (
    SERIES,
    SHARED,
    Combination,
    CombinerInput,
    normalize_rows,
)
from quasisum.panel._pools.timeline import BoolArray, Timeline

# Least squares stores a sum for each pair of experts, so it is limited to this many.
_MAX_LEAST_SQUARES_EXPERTS = 32
# An outcome is an outlier beyond this many scales from the median.
_MAX_SCALED_OUTCOME = 10


def build_point_spec(
    config: LearnerConfig, clip_index: int, *, has_by: bool, has_prior: bool, is_per_series: bool
) -> Spec:
    """Return the members and the top rule.

    A member with a `fallback` repeats that earlier member until its scope has an outcome.

    Args:
        config: The loss and the generator.
        clip_index: The index of the median in a local record. The radius and the scale follow.
        has_by: Whether all rows of a shared pool must get the same weights.
        has_prior: Whether the experts' prior was given, which then replaces the median.
        is_per_series: Whether the rows of a shared pool belong to one of several series.
    """
    loss, generator = config.loss, config.generator
    degree = (loss.distance_power or 1) * (generator.p if isinstance(generator, Power) else 1)
    is_squared = degree >= 1.5

    def build_relative_loss(exponent: int, decay: float, scope: str = SHARED) -> Spec:
        rule = {"name": "relative_loss", "power": exponent // 2 if is_squared else exponent}
        return {"kind": "pool", "scope": scope, "rule": rule, "decay": decay}

    rule = {"name": "least_squares", "prior_row_count": 4}
    least_squares = {"kind": "pool", "scope": SHARED, "rule": rule, "decay": 0.98}
    members = [
        build_relative_loss(2, 0.98) if has_by or has_prior else {"kind": "median"},
        build_relative_loss(16, 0.98) | {"fallback": 0},
    ]
    if not is_per_series:
        members.append(least_squares | {"fallback": 1, "max_experts": _MAX_LEAST_SQUARES_EXPERTS})
    if not has_by:
        members.append(build_relative_loss(12, 0.8, SERIES) | {"fallback": 1})
        members.append({"kind": "local", "scope": SERIES, "fallback": 1})
    return {
        "name": "points",
        "scopes": [SHARED] if has_by else [SHARED, SERIES],
        "clip_index": clip_index,
        "loss": {
            "level": loss.points[0] if loss.points else 0.5,
            "is_squared": is_squared,
            "is_relative": isinstance(loss, losses.Percentage),
        },
        "members": members,
        "top": least_squares,
    }


class _Fit(NamedTuple):
    """The weights that a rule has learned, for each step of a timeline."""

    timeline: Timeline
    weights: FloatArray
    has_outcome: BoolArray


def combine_points(spec: Spec, rows: CombinerInput) -> Combination:
    """A record holds the prediction, and then each member's prediction less the median."""
    combiner = _PointCombiner(spec, rows)
    return Combination(
        combiner.records, combiner.compute_row_weights, combiner.compute_group_weights
    )


class _PointCombiner:
    def __init__(self, spec: Spec, rows: CombinerInput) -> None:
        self._spec, self._rows = spec, rows
        clip_records = rows.local_records[:, spec["clip_index"] :][:, :3]
        self._medians, radii, self._scales = clip_records.T.copy()
        self._outcomes = np.ascontiguousarray(rows.outcomes, np.float64)
        if spec["loss"]["is_squared"]:
            # At the limit, an outlier's squared error would outweigh 100 other rows and slow all
            # later learning. So it is mapped towards the median, as an outlying forecast is.
            self._outcomes = self._medians + _native.clip_deviations(
                [self._outcomes], self._medians, _MAX_SCALED_OUTCOME * self._scales, rows.threads
            )
        self._deviations = _native.clip_deviations(
            rows.forecasts, self._medians, radii, rows.threads
        ).reshape(-1, len(rows.prior))
        # The rows that are left to their local learner.
        self._is_local = rows.is_alone
        if not rows.prior.all():
            self._deviations[:, rows.prior == 0] = np.nan
            has_no_prior = np.isnan(self._deviations).all(axis=1)
            self._scales[has_no_prior], self._is_local = np.nan, rows.is_alone | has_no_prior

        # The fit that says where each member is used. None stands for nowhere.
        self._fits: list[_Fit | None] = []
        predictions: list[FloatArray] = []
        for member in spec["members"]:
            predictions.append(self._predict_member(member, predictions))
        members, issued_count = np.column_stack(predictions), len(rows.issued_records)
        if issued_count:
            members[:issued_count] = rows.issued_records[:, 1:]
        self._top = self._fit_rule("top", spec["top"], members, np.ones(len(predictions)), stage=1)
        self.records = np.column_stack([self._medians + self._blend(self._top, members), members])
        self.records[self._is_local, 0] = rows.local_records[self._is_local, 0]
        if issued_count:
            self.records[:issued_count] = rows.issued_records

    def compute_row_weights(self, local_weights: FloatArray) -> FloatArray:
        is_awake = ~np.isnan(self._deviations)
        unclipped = np.column_stack(self._rows.forecasts) - self._medians[:, None]
        medians = _weigh_median(np.where(is_awake, unclipped, np.nan))
        weights = self._mix_weights(attrgetter("issue_steps"), is_awake, local_weights, medians)
        if SERIES in self._rows.timelines:
            # The part of a forecast that is clipped away passes its weight to the median. Weights
            # that rows share are left to apply to the clipped forecasts.
            is_clipped, removed = (
                is_awake & (self._deviations != unclipped),
                np.zeros(weights.shape),
            )
            removed[is_clipped] = 1 - self._deviations[is_clipped] / unclipped[is_clipped]
            removed *= weights
            weights += removed.sum(axis=1, keepdims=True) * medians - removed
        return np.where(self._is_local[:, None], local_weights, weights)

    def compute_group_weights(self, local_weights: FloatArray, is_awake: BoolArray) -> FloatArray:
        """The median depends on the forecasts, so it counts as equal weights."""
        medians = normalize_rows(1.0 * is_awake)
        weights = self._mix_weights(attrgetter("last_steps"), is_awake, local_weights, medians)
        return np.where(self._rows.is_group_alone[:, None], local_weights, weights)

    def _predict_member(self, member: Spec, earlier: Sequence[FloatArray]) -> FloatArray:
        """Return a member's predictions less the median, and append its fit."""
        rows, fit = self._rows, None
        if member["kind"] == "median":
            predictions = np.zeros(len(self._medians))
        elif member["kind"] == "local":
            # It follows a member of the same scope.
            fit, predictions = self._fits[-1], rows.local_records[:, 0] - self._medians
        elif len(rows.prior) > member.get("max_experts", np.inf):
            predictions = earlier[member["fallback"]]
        else:
            fit = self._fit_rule(f"member{len(earlier)}", member, self._deviations, rows.prior)
            predictions = self._blend(fit, self._deviations)
        self._fits.append(fit)
        if fit is not None and "fallback" in member:
            is_early = ~fit.has_outcome[fit.timeline.issue_steps]
            np.copyto(predictions, earlier[member["fallback"]], where=is_early)
        return predictions

    def _fit_rule(
        self, name: str, member: Spec, deviations: FloatArray, prior: FloatArray, stage: int = 0
    ) -> _Fit:
        rule, timeline = member["rule"], self._rows.timelines[member["scope"]]
        table = deviations.ravel(), self._medians, self._scales, self._outcomes

        def add_rows(rows: IntArray, steps: IntArray, sums: FloatArray) -> None:
            _native.add_pool_rows(rule, self._spec["loss"], table, rows, steps, sums.ravel())

        width = _native.count_pool_sums(rule, len(prior))
        sums = timeline.accumulate_rows(name, width, member["decay"], add_rows, stage=stage)
        weights = _native.compute_pool_weights(rule, sums.ravel(), prior, self._rows.threads)
        return _Fit(timeline, weights.reshape(-1, len(prior)), sums[:, 0] > 0)

    def _blend(self, fit: _Fit, deviations: FloatArray) -> FloatArray:
        return _native.blend_rows(
            deviations.ravel(), fit.weights.ravel(), fit.timeline.issue_steps, self._rows.threads
        )

    def _mix_weights(
        self,
        get_steps: Callable[[Timeline], IntArray],
        is_awake: BoolArray,
        local_weights: FloatArray,
        median_weights: FloatArray,
    ) -> FloatArray:
        members: list[FloatArray] = []
        for member, fit in zip(self._spec["members"], self._fits, strict=True):
            if fit is None:
                is_median = member["kind"] == "median"
                members.append(median_weights if is_median else members[member["fallback"]])
                continue
            steps, weights = get_steps(fit.timeline), local_weights
            if member["kind"] == "pool":
                weights = normalize_rows(fit.weights[steps] * is_awake)
            if "fallback" in member:
                weights = np.where(
                    fit.has_outcome[steps, None], weights, members[member["fallback"]]
                )
            members.append(weights)
        shares = normalize_rows(self._top.weights[get_steps(self._top.timeline)])
        return np.asarray(
            sum(shares[:, [index]] * weights for index, weights in enumerate(members))
        )


def _weigh_median(deviations: FloatArray) -> FloatArray:
    """Give half to the nearest forecasts on each side of the median. Equal ones share it."""
    sides = (np.where(side >= 0, side, np.inf) for side in (-deviations, deviations))
    nearest = (side == side.min(axis=1, keepdims=True) for side in sides)
    return np.asarray(sum(normalize_rows(1.0 * is_nearest) for is_nearest in nearest) / 2)
