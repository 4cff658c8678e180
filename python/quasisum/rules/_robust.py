"""Rules that are based on the median of the forecasts."""

from dataclasses import dataclass
from typing import ClassVar

from quasisum import losses
from quasisum._definitions.base import Spec
from quasisum._utils import validation
from quasisum.generators import Generator, Power
from quasisum.rules._base import Rule, build_average_spec
from quasisum.rules._base import step as step  # For the examples.
from quasisum.rules._named import Mean

_KINDS_WITH_MEDIAN = ("point", "quantile", "cdf")


class Median(Rule):
    """The median of the awake experts, level by level for quantiles. It learns nothing.

    Each expert counts with its prior times its activation, and `weights` reports those shares, so
    the prediction is not Σ w·x. Where exactly half of the weight lies on each side, it is the
    midpoint. Class probabilities and log densities have no median, and are rejected.

    >>> from quasisum import Aggregator
    >>> Aggregator("absolute", rule=Median()).predict([1.0, 2.0, 4.0, -9999.0])
    1.5
    """

    name: ClassVar[str] = "median"

    def _validate_support(self, loss: losses.Loss, generator: Generator) -> None:
        if loss.kind not in _KINDS_WITH_MEDIAN:
            raise ValueError(
                f"Median requires forecasts of points, quantiles or CDFs, got loss={loss.name!r}, "
                "under which a median is not a valid forecast; use rule='mean'"
            )
        if isinstance(loss, losses.Pinball) and loss.pool == "linear":
            raise ValueError(
                "Median has no weights for the mixture of pool='linear'; "
                "use pool='quantile', or rule='mean' for equal weights"
            )

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        return {"name": "median"}


@dataclass(frozen=True)
class RelativeLoss(Rule):
    """Weights by each expert's recent loss relative to the median's: v = π·ρ^−exponent.

    ρ = (C + h)/(M + h). C is the expert's discounted cost, and M that of `Median` in the same
    rounds, or of `Mean` for classes and densities. h is half of that rule's mean cost, so a new
    expert starts at ρ = 1. Under square loss or `Power`, ρ is the corresponding root of this
    ratio: a ratio of RMSEs, for example. It learns quickly from few outcomes, and has no regret
    bound. It does not clip forecasts.

    Args:
        exponent: How strongly the better experts are preferred, from 0 to 1000.
        forget: The fraction of the past that is discounted each round, in [0, 1).

    >>> step(RelativeLoss(exponent=2))  # ρ² = 4.5/1.5 and 0.5/1.5
    [0.1, 0.9]
    """

    name: ClassVar[str] = "relative_loss"
    exponent: float = 6
    forget: float = 0.1

    def __post_init__(self) -> None:
        self._set_fields(
            exponent=validation.validate_real("exponent", self.exponent, ge=0, le=1000),
            forget=validation.validate_real("forget", self.forget, ge=0, lt=1),
        )

    def _validate_support(self, loss: losses.Loss, generator: Generator) -> None:
        if loss.kind == "density" and generator.is_sum:
            raise ValueError(
                f"RelativeLoss requires losses that cannot be negative, got loss={loss.name!r}; "
                "use rule='auto' or rule='aa'"
            )

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        reference = Median() if loss.kind in _KINDS_WITH_MEDIAN else Mean()
        return {
            "name": "relative_loss",
            "average": self._build_ratio_spec(loss, generator),
            "reference": reference._build_spec(loss, generator, width),
        }

    def _build_ratio_spec(self, loss: losses.Loss, generator: Generator) -> Spec:
        """Return the spec of this rule with its own prediction in place of the median."""
        degree = (loss.distance_power or 1) * (generator.p if isinstance(generator, Power) else 1)
        weight_rule = {"name": "cost_ratio", "exponent": self.exponent / degree}
        return build_average_spec(weight_rule, gradient=False, forget=self.forget)
