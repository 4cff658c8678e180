"""Pools of class probabilities."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from quasisum import losses
from quasisum._definitions.base import Spec
from quasisum._utils import validation
from quasisum.generators import Generator
from quasisum.rules._base import Rule, build_ensemble_spec, compute_mixable_rate
from quasisum.rules._linear_pools import build_floored_boa_spec, build_linear_auto_spec
from quasisum.rules._named import AA, FixedShare, Mean, MLpol

# The initial variances of the coefficients, per unit of prior. A probability spans about a third
# of the range of its smoothed logarithm, so a slope may be three times as large as an exponent.
_EXPONENT_VARIANCE = 0.5
_SLOPE_VARIANCE = 9 * _EXPONENT_VARIANCE
# A tempered pool has one exponent, which is expected to stay within about a third of 1.
_TEMPERING_VARIANCE = 0.1
# Tempering takes a logarithm and an exponential per class, which is slow for more classes.
_MAX_TEMPERED_CLASS_COUNT = 32


def _build_pool_spec(smoothing: float, exponent_variance: float, slope_variance: float) -> Spec:
    return {
        "name": "class_pool",
        "smoothing": smoothing,
        "exponent_variance": exponent_variance,
        "slope_variance": slope_variance,
    }


@dataclass(frozen=True)
class LogLinear(Rule):
    """The logarithmic pool of class probabilities (Genest and Zidek): ŷ ∝ Π pᶿ, with θ learned.

    Unlike a weighted mean, it can be sharper than every expert. The exponents θ start at the prior
    and are unconstrained. They maximize the likelihood, whatever the loss and the generator: by
    Newton steps for up to 32 experts, and by AdaGrad for more. A sleeping expert's ln p is the
    prior-weighted mean of the others'. `Aggregator.explain_pools` returns θ.

    Args:
        smoothing: The share of the uniform distribution in each p, in [0, 1). It limits what one
            probability of zero can do.
        linear_terms: Whether to multiply by exp(Σ β·p), with learned slopes β that start at zero.
            These terms are bounded, which suits experts that are overconfident.

    >>> from quasisum import Aggregator
    >>> agg = Aggregator("log", rule=LogLinear(smoothing=0))
    >>> agg.predict([[0.9, 0.1], [0.5, 0.5]]).round(4).tolist()  # √(0.9·0.5) : √(0.1·0.5)
    [0.75, 0.25]
    """

    name: ClassVar[str] = "log_linear"
    smoothing: float = 0.01
    _: KW_ONLY
    linear_terms: bool = False

    def __post_init__(self) -> None:
        if self.linear_terms not in (True, False):
            raise TypeError(f"linear_terms must be True or False, got {self.linear_terms!r}")
        smoothing = validation.validate_real("smoothing", self.smoothing, ge=0, lt=1)
        self._set_fields(smoothing=smoothing, linear_terms=bool(self.linear_terms))

    def _validate_support(self, loss: losses.Loss, generator: Generator) -> None:
        if loss.kind != "class":
            raise ValueError(
                f"LogLinear requires a loss on class probabilities, got loss={loss.name!r}"
            )

    def _build_spec(self, loss: losses.Loss, generator: Generator, width: int) -> Spec:
        slope_variance = _SLOPE_VARIANCE if self.linear_terms else 0
        return _build_pool_spec(self.smoothing, _EXPONENT_VARIANCE, slope_variance)


def build_class_auto_spec(loss: losses.Loss, generator: Generator, width: int) -> Spec:
    """Return the spec of `Auto` for a loss on `width` classes."""
    is_log_loss = isinstance(loss, losses.Log)
    if not is_log_loss and not generator.is_sum:
        # Such a cost may be far from the likelihood, which the logarithmic pool maximizes.
        return build_linear_auto_spec(loss, generator, width)

    def build_spec(rule: Rule) -> Spec:
        return rule._build_spec(loss, generator, width)

    tracking = build_spec(FixedShare(gradient=False))
    if generator.is_sum and width <= _MAX_TEMPERED_CLASS_COUNT:
        tempering = _build_pool_spec(LogLinear.smoothing, _TEMPERING_VARIANCE, 0)
        tracking = build_ensemble_spec(tempering, (tracking, 1))
    boa = build_floored_boa_spec()
    logarithmic = build_spec(LogLinear(linear_terms=True))
    # A convex generator penalizes sharp predictions, so the plain mean takes half of this prior.
    others = [(logarithmic, 2)] if generator.is_sum else [(logarithmic, 1), (build_spec(Mean()), 1)]
    pools = build_ensemble_spec(boa, (boa, 1), (tracking, 1), *others)
    if compute_mixable_rate(loss, generator, width) is not None:
        aa = build_spec(AA())
        return build_ensemble_spec(aa, (aa, 1), (pools, 15))
    if is_log_loss:
        # MLpol gives weights of zero, so it could copy an expert's probability of zero.
        return pools
    fallback = build_spec(MLpol(gradient=False))
    return build_ensemble_spec(build_spec(MLpol()), (pools, 15), (fallback, 1))
