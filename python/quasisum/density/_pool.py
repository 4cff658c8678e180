"""The linear pool as a distribution."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quasisum._utils.validation import FloatArray
from quasisum.density._component import flatten_mixture, register_normal_reducer
from quasisum.density._families import Family, group_families
from quasisum.density._mix import normalize_probabilities, run_log_mix_kernel

type Seed = int | np.random.Generator | None
# Evaluating this many points takes about as long as the overhead of one SciPy call.
_MAX_POINTS_PER_CALL = 1000


class LinearPool:
    """The distribution whose density is Σₙ wₙ qₙ(y), with SciPy's method names.

    Args:
        components: SciPy distributions (`stats.norm(0, 1)`), SciPy random variables
            (`stats.Normal()`) and their transformations, other pools, or vectors of probabilities
            for the outcomes 0, 1, 2, …. All must be continuous, or all discrete. Array parameters
            broadcast to a batch of pools with the same weights.
        weights: One weight per component, summing to 1. A component of weight 0 has no effect.

    >>> from scipy import stats
    >>> pool = LinearPool([stats.norm(0, 1), stats.norm(4, 1)], [0.5, 0.5])
    >>> float(pool.mean()), float(pool.var()), float(pool.cdf(2))
    (2.0, 5.0, 0.5)
    """

    def __init__(self, components: Iterable[Any], weights: ArrayLike) -> None:
        self._components = tuple(components)
        self._weights = normalize_probabilities("weights", weights)
        if self._weights.shape != (len(self._components),):
            raise ValueError(
                f"weights must have one entry for each of the {len(self._components)} components, "
                f"got shape {self._weights.shape}"
            )
        # The leaves are the components after nested mixtures have been expanded.
        leaves = [
            leaf
            for index, component in enumerate(self._components)
            for leaf in flatten_mixture(f"component {index}", component, self._weights[index])
        ]
        self._leaf_weights = np.array([weight for weight, _ in leaves])
        self._leaves = [leaf for _, leaf in leaves]
        if len({leaf.is_discrete for leaf in self._leaves}) > 1:
            raise ValueError(
                "components must be all continuous or all discrete: "
                "a density and a probability cannot be added"
            )
        self._shape = np.broadcast_shapes(*{leaf.shape for leaf in self._leaves})
        register_normal_reducer()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register_normal_reducer()

    def __repr__(self) -> str:
        kind = "discrete" if self.discrete else "continuous"
        return f"<LinearPool of {len(self._components)} {kind} components, weights {self._weights}>"

    @property
    def components(self) -> tuple[Any, ...]:
        """The distributions, as passed to the constructor."""
        return self._components

    @property
    def weights(self) -> FloatArray:
        """The weights, which sum to 1."""
        return self._weights.copy()

    @property
    def discrete(self) -> bool:
        """Whether the components have probabilities rather than densities."""
        return self._leaves[0].is_discrete

    def logpdf(self, x: ArrayLike) -> Any:
        """Return the log density at `x`, or for a discrete pool the log probability."""
        return self._compute_log_weighted_mean("logpdf", x)

    def pdf(self, x: ArrayLike) -> Any:
        """Return the density at `x`, or for a discrete pool the probability."""
        return np.exp(self.logpdf(x))

    def logpmf(self, x: ArrayLike) -> Any:
        """Return ln P(Y = x) for a discrete pool."""
        if not self.discrete:
            raise TypeError("a continuous pool has no pmf; use pdf or logpdf")
        return self.logpdf(x)

    def pmf(self, x: ArrayLike) -> Any:
        """Return P(Y = x) for a discrete pool."""
        return np.exp(self.logpmf(x))

    def cdf(self, x: ArrayLike) -> Any:
        """Return P(Y ≤ x)."""
        return self._compute_weighted_mean(self._evaluate_at_points("cdf", x))

    def logcdf(self, x: ArrayLike) -> Any:
        """Return ln P(Y ≤ x)."""
        return np.minimum(self._compute_log_weighted_mean("logcdf", x), 0)

    def sf(self, x: ArrayLike) -> Any:
        """Return P(Y > x)."""
        return self._compute_weighted_mean(self._evaluate_at_points("sf", x))

    def logsf(self, x: ArrayLike) -> Any:
        """Return ln P(Y > x)."""
        return np.minimum(self._compute_log_weighted_mean("logsf", x), 0)

    def ppf(self, q: ArrayLike) -> Any:
        """Return the minimum x with cdf(x) ≥ q; a support bound at q = 0 or 1, and NaN outside."""
        level = np.asarray(q, dtype=np.float64)
        return self._search_quantile(
            self._evaluate_at_points("ppf", level), lambda x: self.cdf(x) >= level, level, 0
        )

    def isf(self, q: ArrayLike) -> Any:
        """Return the minimum x with sf(x) ≤ q, which stays precise in the upper tail."""
        level = np.asarray(q, dtype=np.float64)
        return self._search_quantile(
            self._evaluate_at_points("isf", level), lambda x: self.sf(x) <= level, level, 1
        )

    def median(self) -> Any:
        """Return the quantile at level 0.5."""
        return self.ppf(0.5)

    def interval(self, confidence: ArrayLike) -> tuple[Any, Any]:
        """Return the equal-tailed interval that has probability `confidence`."""
        tail = (1 - np.asarray(confidence, dtype=np.float64)) / 2
        if ((tail < 0) | (tail > 0.5)).any():
            raise ValueError(f"confidence must be between 0 and 1, got {confidence!r}")
        return self.ppf(tail), self.isf(tail)

    def support(self) -> tuple[Any, Any]:
        """Return the lower and upper bounds of the support."""
        lower_bounds, upper_bounds = zip(*(leaf["support"]() for leaf in self._leaves), strict=True)
        return self._stack_broadcast(lower_bounds).min(0), self._stack_broadcast(upper_bounds).max(
            0
        )

    def mean(self) -> Any:
        """Return E[Y]."""
        return self._compute_weighted_mean(self._evaluate_leaves("mean"))

    def var(self) -> Any:
        """Return the components' mean variance plus the variance of their means."""
        means, variances = self._evaluate_leaves("mean"), self._evaluate_leaves("var")
        with np.errstate(invalid="ignore"):
            squared_deviations = (means - self._compute_weighted_mean(means)) ** 2
        is_infinite = np.isinf(variances).any(0)
        return self._compute_weighted_mean(variances + np.where(is_infinite, 0, squared_deviations))

    def std(self) -> Any:
        """Return the standard deviation."""
        return np.sqrt(self.var())

    def moment(self, order: int) -> Any:
        """Return the raw moment E[Y^order]."""
        return self._compute_weighted_mean(self._evaluate_leaves("moment", order))

    def rvs(self, size: int | tuple[int, ...] | None = None, random_state: Seed = None) -> Any:
        """Draw random samples.

        Args:
            size: The shape of the result, which must end in the batch shape. By default, one
                sample for each pool of the batch.
            random_state: A seed or a NumPy generator.
        """
        rng = np.random.default_rng(random_state)
        shape = self._shape if size is None else np.broadcast_shapes(size)
        if np.broadcast_shapes(shape, self._shape) != shape:
            raise ValueError(f"size must end in the batch shape {self._shape}, got {size}")
        leaf_indices = np.asarray(rng.choice(len(self._leaves), size=shape, p=self._leaf_weights))
        samples = np.empty(shape)
        for index in np.unique(leaf_indices):
            leaf, is_selected = self._leaves[index], leaf_indices == index
            if leaf.shape:
                samples[is_selected] = leaf.draw_samples(shape, rng)[is_selected]
            else:
                samples[is_selected] = leaf.draw_samples((int(is_selected.sum()),), rng)
        is_integral = self.discrete and (samples == samples.round()).all()
        return (samples.astype(np.int64) if is_integral else samples)[()]

    def _stack_broadcast(self, values: Iterable[ArrayLike]) -> FloatArray:
        """Broadcast the values of the leaves, and stack them on axis 0."""
        return np.array(np.broadcast_arrays(*values), dtype=np.float64)

    def _evaluate_leaves(self, method: str, *arguments: ArrayLike) -> FloatArray:
        return self._stack_broadcast(leaf[method](*arguments) for leaf in self._leaves)

    @cached_property
    def _families(self) -> list[Family]:
        return group_families(self._leaves)

    def _evaluate_at_points(self, method: str, x: ArrayLike) -> FloatArray:
        """Like `_evaluate_leaves`, but with one SciPy call per family if `x` is small."""
        results: dict[int, FloatArray] = {}
        for family in self._families if np.size(x) <= _MAX_POINTS_PER_CALL else ():
            results.update(zip(family.indices, family.evaluate_method(method, x), strict=True))
        leaves = enumerate(self._leaves)
        return self._stack_broadcast(
            results[index] if index in results else leaf[method](x) for index, leaf in leaves
        )

    def _compute_weighted_mean(self, values: FloatArray) -> Any:
        # Dividing by the same sum of the weights makes a CDF end at exactly 1.
        weights = self._leaf_weights
        return sum(map(np.multiply, values, weights, strict=True)) / sum(weights)

    def _compute_log_weighted_mean(self, method: str, x: ArrayLike) -> Any:
        log_values = np.moveaxis(self._evaluate_at_points(method, x), 0, -1)
        return run_log_mix_kernel(log_values, self._leaf_weights)[()]

    def _search_quantile(
        self,
        quantiles: FloatArray,
        is_reached: Callable[[FloatArray], Any],
        level: FloatArray,
        level_at_minimum: int,
    ) -> Any:
        """Search between the quantiles of the leaves, which bracket the quantile of the pool.

        A search over the integer ranks of floats finds an atom or the start of a constant part of
        the CDF exactly, at any scale, in at most 64 steps. To amortize the overhead of a SciPy
        call, each step tests many candidates if there are few levels.
        """
        low = _toggle_float_order(quantiles.min(0).view(np.int64)) - 1
        high = _toggle_float_order(quantiles.max(0).view(np.int64))
        section_count = int(np.clip(_MAX_POINTS_PER_CALL // max(high.size, 1), 2, 64))
        section_indices = np.arange(1, section_count).reshape(-1, *[1] * high.ndim)
        while (low + 1 < high).any():
            step = np.maximum(high // section_count - low // section_count, 1)
            candidates = np.minimum(low + section_indices * step, high)
            is_upper_bound = is_reached(_toggle_float_order(candidates).view(np.float64))
            high = np.where(is_upper_bound, candidates, high).min(0)
            low = np.where(~is_upper_bound & (candidates < high), candidates, low).max(0)
        x = _toggle_float_order(high).view(np.float64) + 0.0
        conditions = [
            level == level_at_minimum,
            level == 1 - level_at_minimum,
            (level > 0) & (level < 1),
        ]
        return np.select(conditions, [*self.support(), x], np.nan)[()]


def _toggle_float_order(bits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Map the bits of floats to integers in the same order, or the reverse."""
    return np.asarray(bits ^ ((bits >> 63) & np.iinfo(np.int64).max))
