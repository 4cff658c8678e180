"""A common interface to SciPy's classic distributions and its newer random variables."""

import copyreg
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from quasisum._utils.imports import import_optional
from quasisum._utils.validation import FloatArray
from quasisum.density._mix import normalize_probabilities

# Maps a classic method name to its name in SciPy's newer random variables.
METHOD_ALIASES = {
    "sf": "ccdf",
    "logsf": "logccdf",
    "ppf": "icdf",
    "isf": "iccdf",
    "var": "variance",
}
CUMULATIVE_METHODS = ("cdf", "logcdf", "sf", "logsf")


@dataclass(frozen=True, eq=False)
class Component:
    """A SciPy distribution whose methods are looked up by their classic names."""

    distribution: Any
    is_discrete: bool
    median: FloatArray

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch shape: the broadcast shape of the parameters."""
        return self.median.shape

    @property
    def explicit_outcomes(self) -> FloatArray | None:
        """The outcomes of `rv_discrete(values=...)`, or None for any other distribution."""
        outcomes = getattr(getattr(self.distribution, "dist", self.distribution), "xk", None)
        return None if outcomes is None else outcomes + (self["support"]()[0] - outcomes[0])

    def __getitem__(self, method: str) -> Callable[..., FloatArray]:
        if method in CUMULATIVE_METHODS and self.is_discrete and self.explicit_outcomes is None:
            # Between two outcomes, some of SciPy's CDFs interpolate and some return NaN.
            offset = self.median % 1
            return lambda x: self._resolve_method(method)(np.floor(x - offset) + offset)
        if method == "logpdf":
            return self._compute_log_density
        return self._resolve_method(method)

    def _compute_log_density(self, x: FloatArray) -> FloatArray:
        with np.errstate(divide="ignore", invalid="ignore"):
            values = self._resolve_method("logpdf")(x)
        if not np.isnan(values).any():
            return values
        # A change of variables returns 0 × ∞ = NaN at a bound of the support, as exp(X) does at 0.
        lower, upper = self["support"]()
        return np.where(np.isnan(values) & ((x <= lower) | (x >= upper)), -np.inf, values)

    def _resolve_method(self, method: str) -> Callable[..., FloatArray]:
        if method == "logpdf" and self.is_discrete:
            method = "logpmf"
        elif not hasattr(self.distribution, method):
            method = METHOD_ALIASES[method]
        function: Callable[..., FloatArray] = getattr(self.distribution, method)
        return function

    def draw_samples(self, shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
        """Return samples of `shape`, to whose last axes the batch shape broadcasts."""
        if hasattr(self.distribution, "rvs"):
            return np.asarray(self.distribution.rvs(size=shape, random_state=rng))
        # `sample` appends the batch shape to its argument, and cannot broadcast it.
        leading_shape = shape[: len(shape) - len(self.shape)]
        if leading_shape + self.shape == shape:
            return np.asarray(self.distribution.sample(leading_shape, rng=rng))
        return self["ppf"](rng.random(shape))


def register_normal_reducer() -> None:
    """Make pickles and copies of `stats.Normal(mu=..., sigma=...)` keep their class.

    By default they call `Normal.__new__` with no arguments, which returns a standard normal. The
    object may be nested in a transformation, so the reducer is registered for the type.
    """
    if normal_type := getattr(sys.modules.get("scipy.stats"), "Normal", None):
        copyreg.pickle(normal_type, _reduce_without_new)


def _reduce_without_new(distribution: Any) -> Any:
    return object.__new__, (type(distribution),), vars(distribution)


def flatten_mixture(
    name: str, distribution: Any, weight: float = 1.0
) -> Iterator[tuple[float, Component]]:
    """Yield each component of positive weight with its weight, expanding nested mixtures."""
    if hasattr(distribution, "components") and hasattr(distribution, "weights"):
        for child_weight, child in zip(distribution.weights, distribution.components, strict=True):
            yield from flatten_mixture(name, child, weight * child_weight)
        return
    component = _create_component(name, distribution)
    if weight > 0:
        yield weight, component


def _create_component(name: str, distribution: Any) -> Component:
    if np.ndim(distribution) == 1:
        masses = normalize_probabilities(name, distribution)
        stats = import_optional("scipy.stats", extra="scipy")
        distribution = stats.rv_discrete(values=(np.arange(len(masses)), masses))
    if not all(hasattr(distribution, method) for method in ("cdf", "median", "support")):
        raise TypeError(
            f"{name} must be a univariate SciPy distribution or a vector of probabilities, "
            f"got {distribution!r}"
        )
    median = np.asarray(distribution.median())
    if np.isnan(median).any():
        raise ValueError(f"{name} has invalid parameters: its median is NaN")
    return Component(distribution, _is_discrete(distribution), median)


def _is_discrete(distribution: Any) -> bool:
    if hasattr(distribution, "pdf") and hasattr(distribution, "pmf"):
        # A newer random variable has both methods, but `pmf` of a transformed one recurses without
        # end. SciPy does not export the base class, so it is identified by name.
        return any(base.__name__ == "DiscreteDistribution" for base in type(distribution).__mro__)
    return not hasattr(distribution, "pdf")
