"""The rules of the literature, each with its published formula."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

from quasisum import losses
from quasisum._definitions.base import Spec
from quasisum._utils import validation
from quasisum.generators import Generator
from quasisum.rules._base import Rule, build_average_spec, compute_mixable_rate
from quasisum.rules._base import step as step  # For the examples.
from quasisum.substitution import SUBSTITUTIONS


def _validate_eta(eta: object) -> float | None:
    return None if eta is None else validation.validate_real("eta", eta, ge=1e-300, le=1e300)


@dataclass(frozen=True)
class _RegretRule(Rule):
    _: KW_ONLY
    gradient: bool = True
    forget: float = 0

    def __post_init__(self) -> None:
        if self.gradient not in (True, False):
            raise TypeError(f"gradient must be True or False, got {self.gradient!r}")
        forget = validation.validate_real("forget", self.forget, ge=0, lt=1)
        self._set_fields(gradient=bool(self.gradient), forget=forget)

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        weight_rule = self._build_weight_rule_spec()
        return build_average_spec(weight_rule, gradient=self.gradient, forget=self.forget)

    def _build_weight_rule_spec(self) -> Spec:
        """Return the name under which the Rust core registers the rule, and its parameters."""
        return {"name": self._kernel_name}


def _build_hedge_spec(
    eta: float | None, share: float | None, *, uses_mean_cost: bool = False
) -> Spec:
    return {"name": "hedge", "learning_rate": eta, "share": share, "uses_mean_cost": uses_mean_cost}


@dataclass(frozen=True)
class AA(Rule):
    """The Aggregating Algorithm for quasi-sums (Cabrera Pacheco, Derr and Williamson, after Vovk).

    The weights are w ∝ π·exp(−η·ΣL). The pseudo-prediction Ψₖ = −(1/η) ln Σ w·exp(−η·L(k, x)) is a
    cost for each outcome k, and `substitution` turns it into a prediction γ: "ratio" minimises the
    largest L(k, γ)/Ψₖ, "difference" the largest L(k, γ) − Ψₖ, and "mean" takes Σ w·x.

    Without `eta` it takes the largest mixable rate. Where there is none, η = ln N/Δ, with Δ the sum
    of the amounts by which the learner's cost exceeded Ψ.

    Args:
        eta: The learning rate η, or None for the default above.
        substitution: "ratio", "difference" or "mean".
        share: The fraction of the weight that is reset to the prior each round, in [0, 1].

    >>> step(AA(eta=0.25))  # e⁻¹ : 1
    [0.2689, 0.7311]
    """

    name: ClassVar[str] = "aa"
    has_c = True
    eta: float | None = None
    substitution: Literal["ratio", "difference", "mean"] = "ratio"
    share: float = 0

    def __post_init__(self) -> None:
        if self.substitution not in SUBSTITUTIONS:
            raise ValueError(
                f"substitution must be one of {SUBSTITUTIONS}, got {self.substitution!r}"
            )
        self._set_fields(
            eta=_validate_eta(self.eta),
            share=validation.validate_real("share", self.share, ge=0, le=1),
        )

    def _validate_support(self, loss: losses.Loss, generator: Generator) -> None:
        has_minimax_solver = (
            loss.distance_power
            or loss.kind in ("class", "density")
            or (loss.kind == "cdf" and generator.is_sum)
        )
        if not has_minimax_solver and self.substitution != "mean":
            raise ValueError(
                f"AA has no minimax substitution for {loss.name} loss under the generator "
                f"{generator.name}; use AA(substitution='mean') or another rule"
            )

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        eta = self.eta or compute_mixable_rate(loss, generator, width)
        method = "mean" if loss.kind == "density" else str(self.substitution)
        is_bayes = isinstance(loss, losses.Log) and eta == 1
        if (
            generator.is_sum
            and eta is not None
            and (is_bayes or (loss.kind == "density" and eta <= 1))
        ):
            # The weighted mean is known to be the minimax prediction.
            method = "bayes_mixture"
        return {"name": "aa", "learning_rate": eta, "share": self.share, "method": method}


@dataclass(frozen=True)
class EWA(_RegretRule):
    """The exponentially weighted average (Littlestone and Warmuth; Vovk): v = π·exp(η·R).

    Without `eta`, η = ln N/Δ, where Δ sums the positive parts of (1/η) ln Σ w·exp(η·r).

    Args:
        eta: The learning rate η, or None to tune it online.
        gradient: Whether to linearize the cost, and so compete with the best fixed combination.
        forget: The fraction of the past that is discounted each round, in [0, 1).

    >>> step(EWA(eta=0.25))  # e^(−1/2) : e^(1/2)
    [0.2689, 0.7311]
    """

    name: ClassVar[str] = "ewa"
    eta: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(eta=_validate_eta(self.eta))

    def _build_weight_rule_spec(self) -> Spec:
        return _build_hedge_spec(self.eta, 0)


@dataclass(frozen=True)
class FixedShare(EWA):
    """Fixed share (Herbster and Warmuth): v ← α·π + (1 − α)·normalise(v·exp(η·r)).

    It tracks a best expert that changes over time.

    Args:
        eta, gradient, forget: As in `EWA`.
        alpha: The share α in [0, 1], or None for α = 1/(t + 1) after round t.

    >>> step(FixedShare(eta=0.25, alpha=0.5))  # halfway from EWA's weights to the prior
    [0.3845, 0.6155]
    """

    name: ClassVar[str] = "fixed_share"
    alpha: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None:
            self._set_fields(alpha=validation.validate_real("alpha", self.alpha, ge=0, le=1))

    def _build_weight_rule_spec(self) -> Spec:
        return _build_hedge_spec(self.eta, self.alpha)


class AdaHedge(_RegretRule):
    """AdaHedge (de Rooij, van Erven, Grünwald and Koolen): v = π·exp(η·R), with η = ln N/Δ.

    Δ sums the mixability gaps (1/η) ln Σ w·exp(η·(r − Σ w·r)). The rate starts infinite.

    Args:
        gradient, forget: As in `EWA`.

    >>> step(AdaHedge())  # Δ = 2, so η = ln(2)/2 and the weights are 1/2 : 2
    [0.2, 0.8]
    """

    name: ClassVar[str] = "adahedge"

    def _build_weight_rule_spec(self) -> Spec:
        return _build_hedge_spec(None, 0, uses_mean_cost=True)


class BOA(_RegretRule):
    """Bernstein online aggregation (Wintenberger), in the form of the R package opera.

    η = 1/√(2.2·V), S ← S + r − η·r², and v = π·η·exp(η·S). An expert with V = 0 keeps its prior.

    Args:
        gradient, forget: As in `EWA`.

    >>> step(BOA())  # η = 0.337, S = (−3.35, 0.65)
    [0.2061, 0.7939]
    """

    name: ClassVar[str] = "boa"


class MLpol(_RegretRule):
    """Polynomial weights with a rate for each expert (Gaillard, Stoltz and van Erven).

    v = π·R₊/(V + max E²), or the prior if no expert awake has R > 0.

    Args:
        gradient, forget: As in `EWA`.

    >>> step(MLpol())  # (0, 2/8)
    [0.0, 1.0]
    """

    name: ClassVar[str] = "mlpol"


class MLprod(_RegretRule):
    """Prod with a rate for each expert (Gaillard, Stoltz and van Erven).

    η′ = min(1/(2E), √(ln N/V)), W ← (η′/η)·W + ln(1 + η′·r), and v = π·η′·exp(W). As in opera, an
    expert with V = 0 has η′ = √(ln N). So the result depends on the unit if some experts sleep
    through the first round, and only then.

    Args:
        gradient, forget: As in `EWA`.

    >>> step(MLprod())  # η′ = 1/4, so 1/2 : 3/2
    [0.25, 0.75]
    """

    name: ClassVar[str] = "mlprod"


class MLewa(_RegretRule):
    """Exponential weights with a rate for each expert, from the R package opera.

    v = π·exp(R·√(ln N/V)).

    Args:
        gradient, forget: As in `EWA`.

    >>> step(MLewa())  # exp(∓√ln 2)
    [0.1591, 0.8409]
    """

    name: ClassVar[str] = "mlewa"


class NormalHedge(_RegretRule):
    """NormalHedge (Chaudhuri, Freund and Hsu), for very many experts.

    v = π·R₊·exp(R₊²/2c), where c solves Σ π·exp(R₊²/2c) = e; or the prior if no R is positive.

    Args:
        gradient, forget: As in `EWA`.

    >>> step(NormalHedge())  # R₊ = (0, 2)
    [0.0, 1.0]
    """

    name: ClassVar[str] = "normalhedge"


@dataclass(frozen=True)
class OGD(Rule):
    """Online gradient descent (Zinkevich): w ← the simplex projection of w − g/(G·√t).

    g = L′(ŷ)·x, and G is the largest ‖g‖ so far.

    Args:
        gradient: Must be True.

    >>> step(OGD())  # g = (0, −4), so (1/2, 3/2) is projected
    [0.0, 1.0]
    """

    name: ClassVar[str] = "ogd"
    _: KW_ONLY
    gradient: bool = True

    def __post_init__(self) -> None:
        if not self.gradient:
            raise ValueError(f"OGD requires gradient=True, got gradient={self.gradient!r}")

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        return build_average_spec({"name": "ogd"}, gradient=True)


@dataclass(frozen=True)
class Ridge(Rule):
    """Online ridge regression (Azoury and Warmuth): w = (λ·I + Σ x·xᵀ)⁻¹(λ·π + Σ y·x).

    The weights may be negative and need not sum to one. A missing forecast is imputed with the
    prior-weighted mean of the others. At most 1,000 experts are supported.

    Args:
        penalty: λ. By default it is N times the learner's mean squared error, recomputed each time
            that the number of rounds doubles.

    >>> step(Ridge(penalty=1))  # (0.5/1, 4.5/5)
    [0.5, 0.9]
    """

    name: ClassVar[str] = "ridge"
    penalty: float | None = None

    def __post_init__(self) -> None:
        if self.penalty is not None:
            self._set_fields(penalty=validation.validate_real("penalty", self.penalty, gt=0))

    def _validate_support(self, loss: losses.Loss, generator: Generator) -> None:
        if not (isinstance(loss, losses.Square) and generator.is_sum):
            raise ValueError(
                "Ridge requires square loss and generator='sum', "
                f"got loss={loss.name!r} and generator={generator.name!r}"
            )

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        return {"name": "ridge", "penalty": self.penalty}


class Mean(Rule):
    """The mean of the awake experts, weighted by the prior: v = π. It is the baseline.

    >>> step(Mean())
    [0.5, 0.5]
    """

    name: ClassVar[str] = "mean"

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        return build_average_spec({"name": "mean"}, gradient=False)
