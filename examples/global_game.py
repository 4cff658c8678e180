"""The global prediction game: an adversary drives the regret of the learner to its bound.

The environment chooses the number of experts, all their forecasts, and each outcome after seeing
the learner's prediction. The learner wins if, after every round and for every expert,

    u(Q(learner)) ≤ c·u(Q(expert)) + (c/η)·ln N.

The Aggregating Algorithm wins with c = c(η). These games show that the bound is tight.

Run with `python examples/global_game.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import quasisum as qs

type Array = NDArray[np.float64]
# The experts' forecasts, and a function from the learner's prediction to the outcome.
type Move = tuple[Array, Callable[[Array], int]]


@dataclass(frozen=True)
class Game:
    title: str
    loss: str
    generator: qs.generators.Generator
    eta: float
    expert_count: int
    round_count: int
    adversary: Callable[[Game, Array], Move]


@dataclass(frozen=True)
class GameRecord:
    """The quasi-sums and the bound after each round."""

    generator: qs.generators.Generator
    c: float
    learner: Array
    best_expert: Array
    bound: Array

    @property
    def regret_fraction(self) -> float:
        """The learner's final regret, divided by the maximum regret that the bound allows."""
        u, best_cost = self.generator, self.generator(self.best_expert[-1])
        return float((u(self.learner[-1]) - best_cost) / (u(self.bound[-1]) - best_cost))


def split_experts(game: Game, weights: Array) -> Move:
    """Form two one-hot groups of equal weight, then choose the outcome of lower probability."""
    forecasts, group_weights = np.zeros((game.expert_count, 2)), np.zeros(2)
    for expert in np.argsort(-weights):
        lighter_group = group_weights.argmin()
        forecasts[expert, lighter_group] = 1
        group_weights[lighter_group] += weights[expert]
    return forecasts, lambda prediction: int(prediction.argmin())


def choose_worst_forecasts(game: Game, weights: Array) -> Move:
    """Make expert 0 slightly better, at the forecast where mixing helps the learner least."""
    base_probabilities = np.linspace(0.01, 0.94, 94)
    probabilities = np.stack([base_probabilities + 0.05, base_probabilities], axis=-1)
    pairs = np.stack([probabilities, 1 - probabilities], axis=-1)
    losses = qs.losses.resolve(game.loss)(pairs[:, None], np.arange(2)[:, None])
    mixture = game.generator.profile(losses, game.eta) @ [weights[0], weights[1:].sum()]
    psi = game.generator.inverse(-np.log(mixture) / game.eta)
    _, c = qs.substitute(psi, loss=game.loss, generator=game.generator)
    # Minimize the slack per unit of expert 0's advantage, with a small penalty per round.
    cost_advantage = np.diff(game.generator(losses[:, 0]))[:, 0]
    slack = (1 - c) * game.generator(psi[:, 0]) + 1e-4
    return pairs[np.argmin(slack / cost_advantage)].repeat(
        [1, game.expert_count - 1], axis=0
    ), lambda _: 0


def run_game(game: Game) -> GameRecord:
    rule = qs.rules.AA(eta=game.eta)
    prior = np.full(game.expert_count, 1 / game.expert_count)
    learner = qs.Aggregator(game.loss, generator=game.generator, rule=rule, prior=prior)
    c = qs.theory.mixability_constant(game.loss, game.generator, eta=game.eta)
    weights, history = prior, []
    for _ in range(game.round_count):
        forecasts, choose_outcome = game.adversary(game, weights)
        prediction = learner.predict(forecasts)
        learner.update(forecasts, choose_outcome(prediction), prediction)
        weights, certificate = learner.weights, learner.certificate()
        bound = qs.theory.bound(certificate.experts, game.generator, eta=game.eta, c=c)
        history.append((certificate.learner, np.min(certificate.experts), bound))
    return GameRecord(game.generator, c, *np.transpose(history))


def build_games() -> list[Game]:
    plain_sum, square = qs.generators.Sum(), qs.generators.Power(2)
    return [
        Game("log, sum", "log", plain_sum, 1.0, 64, 6, split_experts),
        Game(
            "Brier, sum",
            "brier",
            plain_sum,
            qs.theory.max_eta("brier"),
            8,
            200,
            choose_worst_forecasts,
        ),
        Game(
            "Brier, x²",
            "brier",
            square,
            qs.theory.max_eta("brier", square),
            8,
            200,
            choose_worst_forecasts,
        ),
        Game("linear, sum", "linear", plain_sum, 1.0, 128, 2000, split_experts),
    ]


def main() -> list[GameRecord]:
    records = []
    print(f"{'game':12}{'η':>6}{'c(η)':>7}{'experts':>9}{'rounds':>8}", end="")
    print(f"{'best expert':>13}{'learner':>10}{'bound':>10}{'regret used':>13}")
    for game in build_games():
        record = run_game(game)
        records.append(record)
        print(
            f"{game.title:12}{game.eta:6.2f}{record.c:7.3f}{game.expert_count:9}{game.round_count:8}"
            f"{record.best_expert[-1]:13.4f}{record.learner[-1]:10.4f}{record.bound[-1]:10.4f}"
            f"{record.regret_fraction:13.1%}"
        )
    return records


if __name__ == "__main__":
    main()
