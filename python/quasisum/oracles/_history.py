"""The input of the oracles, validated and with missing forecasts imputed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quasisum import losses, rules
from quasisum._inputs.labels import Labels, check_run_indexes, validate_names
from quasisum._utils.validation import FloatArray
from quasisum.aggregator import Aggregator


@dataclass(frozen=True)
class History:
    """The scored rounds of the experts with a forecast, and the masks that select them."""

    loss: Any
    forecasts: FloatArray
    outcomes: FloatArray
    is_scored: NDArray[np.bool_]
    has_forecast: NDArray[np.bool_]
    experts: tuple[Any, ...] | None
    totals: FloatArray  # Cumulative loss per expert; approximate unless `has_exact_totals`.
    has_exact_totals: bool

    @classmethod
    def from_inputs(cls, forecasts: Any, outcomes: Any, loss: Any, classes: Any) -> History:
        loss = losses.resolve(loss)
        labels = Labels(classes=validate_names("classes", classes))
        check_run_indexes(forecasts, outcomes)
        aligned = labels.align_forecasts(loss, forecasts, one_round=False, started=False)
        labels, x, _ = aligned
        y = None if outcomes is None else aligned.encode_outcomes(outcomes)

        # This run validates the input, and its predictions replace the missing forecasts.
        learner = Aggregator(loss, rule=rules.Mean(), experts=labels.experts)
        mean = learner.run(x, y)
        is_scored = ~np.isnan(mean.losses)
        if not is_scored.any():
            raise ValueError("no round has both a forecast and an outcome")

        x, y = np.asarray(x, float), np.zeros(len(x)) if y is None else np.asarray(y, float)
        has_forecast, totals = np.ones(x.shape[1], bool), learner.certificate().experts
        is_complete = is_scored.all() and not mean._totals.asleep_count.any()
        if not is_complete:
            x, y = x[is_scored], y[is_scored]
            missing = np.isnan(x)
            if loss.has_axis and not has_weights_by_level(loss):
                missing = missing.any(axis=2, keepdims=True)
            has_forecast = ~missing.all(axis=0).reshape(x.shape[1], -1).all(axis=1)
            np.copyto(x, mean.predictions[is_scored, None], where=missing)
            x, totals = x[:, has_forecast], totals[has_forecast]
        if loss.kind == "class":
            x = x / x.sum(axis=2, keepdims=True)
        has_exact_totals = (
            is_complete and np.isfinite(totals).all() and np.isfinite(mean.losses).all()
        )
        return cls(
            loss, x, y, is_scored, has_forecast, labels.experts, totals, bool(has_exact_totals)
        )

    def compute_expert_losses(self) -> FloatArray:
        values: FloatArray = self.loss(self.forecasts, self.outcomes[:, None])
        return values


def has_weights_by_level(loss: Any) -> bool:
    return loss.kind == "quantile" and not loss.shared


def to_expert_columns(values: FloatArray) -> FloatArray:
    """Reshape to one column per expert, and one row per round and coordinate."""
    return np.moveaxis(values, 1, -1).reshape(-1, values.shape[1])
