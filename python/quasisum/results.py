"""The results of a run: its arrays, its summary and its certificate."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quasisum._engine.config import LearnerConfig
from quasisum._engine.totals import CostTotals, compute_quasi_means
from quasisum._utils.formatting import (
    MAX_DISPLAYED_EXPERTS,
    escape_control_characters,
    format_table,
)
from quasisum._utils.validation import FloatArray
from quasisum.generators import Generator


@dataclass(frozen=True, eq=False)
class Certificate:
    """The guarantee for all the rounds learned so far, in loss units.

    Attributes:
        learner: The quasi-sum of the learner's losses.
        experts: Each expert's quasi-sum. A sleeping expert is charged the learner's loss.
        best_expert: The name, or else the index, of the expert with the minimum quasi-sum.
        c: The largest c that any round needed, and at least 1. None with no bound, or for a panel.
        bound: A proved bound on `learner`, or None where no theorem covers the settings.
    """

    learner: float
    experts: FloatArray
    best_expert: Any
    c: float | None
    bound: float | None

    @classmethod
    def of(
        cls,
        generator: Generator,
        names: Sequence[Hashable] | None,
        totals: CostTotals,
        bound_summary: tuple[float | None, float, float] | None,
    ) -> Self:
        # `bound_summary` is (c, the learner's cost, the bound on that cost).
        expert_costs = totals.impute_expert_costs()
        best_index = int(np.argmin(expert_costs))
        return cls(
            learner=float(generator.inverse(totals.learner_cost)),
            experts=generator.inverse(expert_costs),
            best_expert=names[best_index] if names else best_index,
            c=None if bound_summary is None else bound_summary[0],
            bound=None if bound_summary is None else float(generator.inverse(bound_summary[2])),
        )


class Summary(str):
    """A run's statistics, as a printable table and as attributes.

    Losses are means over the rounds scored; under a generator u they are u⁻¹(mean u(loss)).

    Attributes:
        rounds, scored: The number of rounds, and of those with both a prediction and an outcome.
        nobody_awake, no_outcome, infinite: The number of rounds with no awake expert, with no
            outcome, and with an infinite loss.
        clipped_forecasts, clipped_outcomes: How many `Auto` clipped as outliers in the rounds
            scored. Each quantile level with its own weights counts. Losses use the raw values.
        learner, plain_mean: The loss of the learner, and of the plain mean of the awake experts.
        names, expert_rounds, expert_losses: Each expert, and its rounds awake and loss in those.
        learner_losses: The learner's loss in the same rounds.
        regrets: The learner's total of u(loss) in those rounds, minus the expert's.
        regret, best_expert: The maximum regret and its expert; NaN and None if there is none.
        certificate: `c`, `learner` and `bound` as in `Certificate`, or None.
    """

    rounds: int
    scored: int
    nobody_awake: int
    no_outcome: int
    infinite: int
    clipped_forecasts: int
    clipped_outcomes: int
    learner: float
    plain_mean: float
    names: Sequence[Hashable]
    expert_rounds: FloatArray
    expert_losses: FloatArray
    learner_losses: FloatArray
    regrets: FloatArray
    regret: float
    best_expert: Hashable
    certificate: dict[str, float] | None

    def __repr__(self) -> str:
        return str(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes, with arrays converted to lists."""
        return {
            name: np.asarray(value).tolist() if isinstance(value, np.ndarray | range) else value
            for name, value in vars(self).items()
        }


@dataclass(frozen=True, eq=False)
class Run[Predictions = FloatArray]:
    """The result of `Aggregator.run`.

    Attributes:
        predictions: One for each round, NaN if no expert was awake. Frame input gives a frame
            or a series.
        losses: The loss of each, before the generator; NaN without a prediction or an outcome.
        c: Under `AA`, the c that each round needed; otherwise None.
        weights: With `keep_weights`, those used in each round; otherwise None.
        experts: The experts' names, or None.
    """

    predictions: Predictions
    losses: FloatArray
    c: FloatArray | None
    weights: FloatArray | None
    experts: tuple[Hashable, ...] | None
    _config: LearnerConfig = field(repr=False)
    _totals: CostTotals = field(repr=False)
    _bound_summary: tuple[float, float, float] | None = field(repr=False)
    _all_asleep_count: int = field(repr=False)
    _clipped_counts: tuple[int, int] = field(repr=False, default=(0, 0))

    def summary(self) -> Summary:
        """Compare the learner with the plain mean and each expert, and report the certificate."""
        totals, generator = self._totals, self._config.generator
        names = self.experts or range(len(totals.expert_cost))
        # Index 0 is the learner and index 1 the unweighted mean. The experts follow.
        round_counts, costs, learner_costs = totals.build_comparison(generator)
        mean_losses, learner_losses = compute_quasi_means(
            generator, round_counts, costs, learner_costs
        )
        with np.errstate(invalid="ignore"):
            regrets = np.where(round_counts > 0, learner_costs - costs, np.nan)[2:]
        ranking = np.argsort(-regrets, kind="stable")
        certificate = None
        if self._bound_summary is not None:
            quasi_sum, bound = generator.inverse(self._bound_summary[1:]).tolist()
            certificate = {"c": self._bound_summary[0], "learner": quasi_sum, "bound": bound}
        statistics = {
            "rounds": len(self.losses),
            "scored": int(totals.round_count),
            "nobody_awake": self._all_asleep_count,
            "no_outcome": len(self.losses) - int(totals.round_count) - self._all_asleep_count,
            "infinite": int(totals.infinite_count),
            "clipped_forecasts": self._clipped_counts[0],
            "clipped_outcomes": self._clipped_counts[1],
            "learner": float(mean_losses[0]),
            "plain_mean": float(mean_losses[1]),
            "names": names,
            "expert_rounds": round_counts[2:],
            "expert_losses": mean_losses[2:],
            "learner_losses": learner_losses[2:],
            "regrets": regrets,
            "regret": float(regrets[ranking[0]]),
            "best_expert": None if np.isnan(regrets[ranking[0]]) else names[ranking[0]],
            "certificate": certificate,
        }
        has_names = self.experts is not None
        summary = Summary(_format_summary(self._config, statistics, ranking, has_names=has_names))
        vars(summary).update(statistics)
        return summary


def _format_summary(
    config: LearnerConfig, statistics: dict[str, Any], ranking: NDArray[np.intp], *, has_names: bool
) -> str:
    def format_expert(name: Hashable) -> str:
        return escape_control_characters(str(name)) if has_names else f"expert {name}"

    count_labels = {
        "nobody_awake": "with nobody awake",
        "no_outcome": "without an outcome",
        "infinite": "with infinite loss",
    }
    counts = "".join(
        f", {statistics[key]} {label}" for key, label in count_labels.items() if statistics[key]
    )
    mean_heading = "mean loss" if config.generator.is_sum else "quasi-mean"
    rows = [
        ["", "rounds", mean_heading, "learner there", "regret"],
        ["learner", statistics["scored"], statistics["learner"], "", ""],
        ["plain mean", statistics["scored"], statistics["plain_mean"], "", ""],
    ]
    for index in ranking[:MAX_DISPLAYED_EXPERTS]:
        values = (statistics[key][index] for key in ("expert_losses", "learner_losses", "regrets"))
        round_count = f"{statistics['expert_rounds'][index]:.10g}"
        rows.append([format_expert(statistics["names"][index]), round_count, *values])
    title = (
        f"{config.loss.name} loss, generator {config.generator.name}, "
        f"rule {config.rule.name}: {statistics['rounds']} rounds{counts}"
    )
    lines = [escape_control_characters(title), format_table(rows)]
    if len(ranking) > MAX_DISPLAYED_EXPERTS:
        lines.append(f"... and {len(ranking) - MAX_DISPLAYED_EXPERTS} more experts")
    if not np.isnan(statistics["regret"]):
        best_expert = format_expert(statistics["best_expert"])
        lines.append(f"largest regret: {statistics['regret']:.6g}, to {best_expert}")
    if statistics["clipped_forecasts"] or statistics["clipped_outcomes"]:
        template = "clipped as outliers: {clipped_forecasts} forecasts, {clipped_outcomes} outcomes"
        lines.append(template.format(**statistics))
    template = "quasi-sum so far {learner:.6g} <= bound {bound:.6g} (c = {c:.6g})"
    certificate = statistics["certificate"]
    text = template.format(**certificate) if certificate else "none for these settings"
    return "\n".join([*lines, f"certificate: {text}"])
