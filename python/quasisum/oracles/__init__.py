"""The best weights in hindsight, as baselines for a run.

Every oracle takes the input of `Aggregator.run`, and is scored on the same rounds as a run: those
with an outcome and at least one forecast. A missing forecast is replaced by the unweighted mean of
its round, so that an expert gains nothing by skipping difficult rounds. An expert with no forecast
in any round gets weight 0.
"""

from dataclasses import dataclass, field
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quasisum import generators, losses
from quasisum._utils.validation import FloatArray
from quasisum.oracles._history import History
from quasisum.oracles._paths import find_min_cost_path
from quasisum.oracles._solver_selection import fit_convex, fit_linear

__all__ = ["Oracle", "ShiftingOracle", "convex", "expert", "linear", "shifting"]


@dataclass(frozen=True, eq=False)
class Oracle:
    """The best fixed weights.

    Attributes:
        mean_loss: The arithmetic mean of the scored rounds' losses, under any generator.
        weights: One weight per expert, or experts × levels if each quantile level has its own.
        experts: The expert names, or None if the input has none.
        losses: The loss in each round, or NaN if the round is not scored.
    """

    mean_loss: float
    weights: FloatArray
    experts: tuple[Any, ...] | None
    losses: FloatArray = field(repr=False)


@dataclass(frozen=True, eq=False)
class ShiftingOracle:
    """The best sequence of experts.

    Attributes:
        mean_loss: The arithmetic mean of the scored rounds' losses, under any generator.
        path: The index of the selected expert in each round.
        experts: The expert names, or None if the input has none.
        losses: The loss in each round, or NaN if the round is not scored.
    """

    mean_loss: float
    path: NDArray[np.intp]
    experts: tuple[Any, ...] | None
    losses: FloatArray = field(repr=False)
    _expert_count: int = field(repr=False)

    @property
    def switches(self) -> int:
        """The number of switches in `path`."""
        return int(np.count_nonzero(np.diff(self.path)))

    @property
    def weights(self) -> FloatArray:
        """Rounds × experts: 1 for the selected expert and 0 for the others."""
        return np.asarray(self.path[:, None] == np.arange(self._expert_count), dtype=float)


def expert(
    forecasts: Any,
    outcomes: Any = None,
    loss: Any = "square",
    *,
    generator: Any = "sum",
    classes: Any = None,
) -> Oracle:
    """Find the expert with the minimum Σ u(loss). It gets weight 1; the first expert wins a tie.

    Args:
        forecasts: The forecasts of all rounds, as for `Aggregator.run`.
        outcomes: One outcome per round. Not needed under log density loss.
        loss: A loss or its name.
        generator: The generator u or its name.
        classes: The class labels, in the order of the last axis of `forecasts`.

    >>> expert([[1, 3], [2, 6]], [3, 3], "absolute").weights
    array([1., 0.])
    """
    history = History.from_inputs(forecasts, outcomes, loss, classes)
    totals = history.totals
    if not (history.has_exact_totals and generators.resolve(generator).is_sum):
        totals = _compute_costs(history.compute_expert_losses(), generator).sum(axis=0)
    best_index = int(totals.argmin())
    round_losses = history.loss(history.forecasts[:, best_index], history.outcomes)
    return _build_oracle(history, np.eye(1, len(totals), best_index)[0], round_losses)


def convex(
    forecasts: Any, outcomes: Any = None, loss: Any = "square", *, classes: Any = None
) -> Oracle:
    """Find the weights w ≥ 0, Σw = 1, that minimize the mean loss of Σ wₙxₙ.

    Under log loss and log density this is stacking: densities are averaged, not their logarithms.
    The optimum is exact, except under spherical loss, which is not convex: there it is a local
    optimum, no worse than the best expert.

    Args:
        forecasts: The forecasts of all rounds, as for `Aggregator.run`.
        outcomes: One outcome per round. Not needed under log density loss.
        loss: A loss or its name.
        classes: The class labels, in the order of the last axis of `forecasts`.

    >>> convex(np.log([[0.8, 0.2], [0.8, 0.2], [0.2, 0.8]]), loss="log_density").weights * 9
    array([7., 2.])
    """
    _reject_linear_pool("convex", loss)
    history = History.from_inputs(forecasts, outcomes, loss, classes)
    return _build_oracle(history, *fit_convex(history))


def linear(forecasts: Any, outcomes: Any = None, loss: Any = "square") -> Oracle:
    """Find the weights, of any sign and sum, that minimize the mean loss of Σ wₙxₙ.

    This is regression without an intercept, for point and quantile forecasts. Where experts are
    collinear the weights are one optimum of many.

    Args:
        forecasts: The forecasts of all rounds, as for `Aggregator.run`.
        outcomes: One outcome per round.
        loss: A point or quantile loss, or its name.

    >>> linear([[1, 3], [2, 5], [4, 4]], [-1, -1, 4], "square").weights
    array([ 2., -1.])
    """
    loss = losses.resolve(loss)
    if loss.kind not in ("point", "quantile"):
        raise ValueError(
            f"linear does not support loss={loss.name!r}: with weights of any sign and sum, "
            "the combination is not a probability distribution; use convex"
        )
    _reject_linear_pool("linear", loss)
    history = History.from_inputs(forecasts, outcomes, loss, None)
    return _build_oracle(history, *fit_linear(history))


def shifting(
    forecasts: Any,
    outcomes: Any = None,
    loss: Any = "square",
    *,
    switches: int | None = None,
    generator: Any = "sum",
    classes: Any = None,
) -> ShiftingOracle:
    """Find the sequence of experts with the minimum Σ u(loss) and at most `switches` switches.

    The running time is proportional to rounds × experts × switches.

    Args:
        forecasts: The forecasts of all rounds, as for `Aggregator.run`.
        outcomes: One outcome per round. Not needed under log density loss.
        loss: A loss or its name.
        switches: The maximum number of switches, or None for no limit.
        generator: The generator u or its name.
        classes: The class labels, in the order of the last axis of `forecasts`.

    >>> shifting([[0, 5], [0, 5], [0, 5], [0, 5]], [1, 1, 4, 2], "square", switches=1).path
    array([0, 0, 1, 1])
    """
    if switches is not None and index(switches) < 0:
        raise ValueError(f"switches must be non-negative or None, got {switches}")
    history = History.from_inputs(forecasts, outcomes, loss, classes)
    values = history.compute_expert_losses()
    path = find_min_cost_path(_compute_costs(values, generator), switches)
    round_losses = values[np.arange(len(path)), path]
    # An unscored round repeats the expert of the previous scored round.
    last_scored_index = np.maximum(np.cumsum(history.is_scored) - 1, 0)
    return ShiftingOracle(
        float(round_losses.mean()),
        np.flatnonzero(history.has_forecast)[path[last_scored_index]],
        history.experts,
        _scatter_values(round_losses, history.is_scored, np.nan),
        len(history.has_forecast),
    )


def _reject_linear_pool(oracle_name: str, loss: Any) -> None:
    if isinstance(loss, losses.Pinball) and loss.pool == "linear":
        raise ValueError(
            f"{oracle_name} does not support pool='linear', whose prediction is not a weighted sum "
            "of the forecasts; use pool='quantile' or the oracle expert"
        )


def _compute_costs(values: FloatArray, generator: Any) -> FloatArray:
    # A round in which every loss is infinite would make all totals equal.
    values = np.where(np.isinf(values).all(axis=1, keepdims=True), 0, values)
    u = generators.resolve(generator)
    if u.is_sum:
        return values
    if isinstance(u, generators.Power) and values.min() >= 0:
        # Under a power the ranking is scale invariant. This unit keeps the best total finite.
        unit = values.max(axis=0).min()
        values = values / (unit if 0 < unit < np.inf else 1)
    return np.asarray(u(values))


def _build_oracle(history: History, weights: FloatArray, round_losses: FloatArray) -> Oracle:
    return Oracle(
        float(round_losses.mean()),
        _scatter_values(weights, history.has_forecast, 0),
        history.experts,
        _scatter_values(round_losses, history.is_scored, np.nan),
    )


def _scatter_values(values: FloatArray, mask: NDArray[np.bool_], fill_value: float) -> FloatArray:
    result = np.full((len(mask), *values.shape[1:]), float(fill_value))
    result[mask] = values
    return result
