"""Losses: how a forecast is scored against the outcome. Lower is better."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args, overload

import numpy as np
from numpy.typing import ArrayLike

from quasisum import _native
from quasisum._definitions.base import Definition, Spec
from quasisum._utils import validation
from quasisum._utils.alignment import check_row_indexes
from quasisum._utils.validation import FloatArray

__all__ = [
    "CRPS",
    "Absolute",
    "Brier",
    "Linear",
    "Log",
    "LogDensity",
    "Loss",
    "Percentage",
    "Pinball",
    "Spherical",
    "Square",
    "resolve",
]

Kind = Literal["class", "point", "quantile", "cdf", "density"]
Pool = Literal["quantile", "linear"]


class Loss(Definition):
    """The base class of losses.

    Its attributes let the rules, the oracles and the theory select exact methods. The formula is a
    compiled kernel, so a subclass that overrides it, or has none, is rejected with `TypeError`.
    """

    # The dependence on the forecast. "kinked" is piecewise linear, with a break at the outcome.
    form: ClassVar[Literal["quadratic", "kinked", "logarithmic"] | None] = None
    # q, if the loss is |x − y|^q.
    distance_power: ClassVar[int | None] = None

    @property
    def plain_rate(self) -> float | None:
        """The largest mixable rate under the plain sum, without bounds; None if it is not known."""
        return None

    @property
    def points(self) -> tuple[float, ...]:
        """The quantile levels or grid points along the last axis of a forecast."""
        return ()

    @property
    def kind(self) -> Kind:
        """The type of forecast. Class, quantile and CDF forecasts have an extra last axis."""
        return "point"

    @property
    def has_axis(self) -> bool:
        """Whether a forecast is a vector."""
        return self.kind in ("class", "quantile", "cdf")

    def _build_spec(self) -> Spec:
        return self.to_json()

    def _build_level_specs(self) -> list[Spec]:
        """Return one loss for each weight vector."""
        return [self._build_spec()]

    def _compute_scores(
        self,
        forecasts: ArrayLike,
        outcomes: ArrayLike | None,
        *,
        is_gradient: bool,
        threads: int | None = None,
    ) -> FloatArray:
        spec = self._build_spec()
        if outcomes is None and self.kind != "density":
            raise TypeError(f"outcomes is required under {self.name} loss, got None")
        check_row_indexes(forecasts=forecasts, outcomes=outcomes)
        x = validation.as_real_array("forecasts", forecasts)
        y = 0.0 if outcomes is None else outcomes
        if not self.has_axis:
            shape, (x, y) = validation.broadcast_observations(forecasts=x, outcomes=y)
        elif x.ndim == 0:
            raise ValueError(
                f"forecasts must be vectors under {self.name} loss, got the scalar {x}"
            )
        else:
            shape, (x, y) = validation.broadcast_observations(vectors=x, outcomes=y)
        result = _native.score(spec, x, y, is_gradient, validation.validate_thread_count(threads))
        return result.reshape(shape + x.shape[1:] if is_gradient else shape)[()]

    @overload
    def __call__(
        self, forecasts: float, outcomes: float | None = None, *, threads: int | None = None
    ) -> np.float64: ...
    @overload
    def __call__(
        self, forecasts: ArrayLike, outcomes: ArrayLike | None = None, *, threads: int | None = None
    ) -> FloatArray: ...
    def __call__(
        self, forecasts: ArrayLike, outcomes: ArrayLike | None = None, *, threads: int | None = None
    ) -> FloatArray | np.float64:
        """Return the loss of each forecast: a scalar for a single one, and NaN for NaN.

        Args:
            forecasts: Any shape, with a last axis of classes, levels or grid points if `has_axis`.
            outcomes: Values or class indices, broadcast against the forecasts. Log densities
                need none.
            threads: The maximum number of threads; all cores by default.
        """
        return self._compute_scores(forecasts, outcomes, is_gradient=False, threads=threads)

    def gradient(self, forecasts: ArrayLike, outcomes: ArrayLike | None = None) -> FloatArray:
        """Return the derivative of the loss with respect to each element of the forecasts.

        Args:
            forecasts, outcomes: As for calling the loss.
        """
        return self._compute_scores(forecasts, outcomes, is_gradient=True)


class _ClassLoss(Loss):
    @property
    def kind(self) -> Kind:
        return "class"


@dataclass(frozen=True)
class Log(_ClassLoss):
    """−ln p, where p is the probability given to the outcome.

    Args:
        floor: Smaller probabilities are raised to it and the forecast is renormalized, so every
            loss is finite and no expert is eliminated. With 0, a zero has an infinite loss.

    >>> round(float(Log()([0.7, 0.3], 0)), 6)
    0.356675
    """

    name: ClassVar[str] = "log"
    form = "logarithmic"
    plain_rate = 1.0
    floor: float = 2**-52

    def __post_init__(self) -> None:
        self._set_fields(floor=validation.validate_real("floor", self.floor, ge=0, lt=0.5))


class Brier(_ClassLoss):
    """Σₖ (pₖ − 1[k = y])², summed over all classes, also when there are two.

    >>> round(float(Brier()([0.8, 0.2], 0)), 6)
    0.08
    """

    name: ClassVar[str] = "brier"
    form = "quadratic"
    plain_rate = 1.0


class Spherical(_ClassLoss):
    """1 − p/‖p‖, where p is the probability given to the outcome.

    >>> round(float(Spherical()([3 / 7, 4 / 7], 1)), 6)
    0.2
    """

    name: ClassVar[str] = "spherical"
    plain_rate = 2**0.5


class Linear(_ClassLoss):
    """1 − p: the probability of an error when the class is sampled from the forecast.

    >>> float(Linear()([0.75, 0.25], 0))
    0.25
    """

    name: ClassVar[str] = "linear"
    plain_rate = 0.0


@dataclass(frozen=True)
class _BoundedLoss(Loss):
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.bounds is not None:
            if np.shape(self.bounds) != (2,):
                raise ValueError(f"bounds must be (lower, upper) or None, got {self.bounds!r}")
            low = validation.validate_real("bounds[0]", self.bounds[0], gt=-1e100)
            high = validation.validate_real("bounds[1]", self.bounds[1], gt=low, lt=1e100)
            self._set_fields(bounds=(low, high))


class Square(_BoundedLoss):
    """(x − y)².

    Args:
        bounds: The (lower, upper) limits of the outcomes, which make the loss mixable. An outcome
            outside them is an error.

    >>> float(Square()(3, 5))
    4.0
    """

    name: ClassVar[str] = "square"
    form = "quadratic"
    distance_power = 2
    plain_rate = 0.0


class Absolute(_BoundedLoss):
    """|x − y|.

    Args:
        bounds: The (lower, upper) limits of the outcomes. An outcome outside them is an error.

    >>> float(Absolute()(3, 5))
    2.0
    """

    name: ClassVar[str] = "absolute"
    form = "kinked"
    distance_power = 1
    plain_rate = 0.0


class Percentage(Loss):
    """|x − y|/|y|. An outcome of zero is an error.

    >>> float(Percentage()(3, 4))
    0.25
    """

    name: ClassVar[str] = "percentage"
    form = "kinked"
    plain_rate = 0.0


def _validate_increasing(name: str, values: object, min_count: int) -> tuple[float, ...]:
    points = np.atleast_1d(validation.as_real_array(name, values)).astype(np.float64)
    if points.ndim != 1 or points.size < min_count or not np.isfinite(points).all():
        raise ValueError(
            f"{name} must be a list of at least {min_count} finite numbers, got {points}"
        )
    if (np.diff(points) <= 0).any():
        raise ValueError(f"{name} must be strictly increasing, got {points}")
    return tuple(points.tolist())


@dataclass(frozen=True, init=False)
class Pinball(Loss):
    """(1[y < x] − τ)(x − y) for a forecast x of the quantile at level τ.

    With several levels a forecast has a last axis, its loss is the mean over the levels, and the
    prediction is sorted.

    Args:
        levels: One level τ in (0, 1), or several in increasing order.
        shared: Whether all levels use one weight set. By default each level has its own.
        pool: How weights combine the forecasts. "quantile" averages them level by level. "linear"
            gives the quantiles of the weighted mixture of the experts' distributions, which is
            wider where they disagree; it needs at least two levels, and implies `shared`. Each
            expert's quantile function is taken as linear in Φ⁻¹(τ), between and beyond the levels.

    >>> float(Pinball(0.75)(3, 5))
    1.5
    """

    name: ClassVar[str] = "pinball"
    form = "kinked"
    plain_rate = 0.0
    levels: tuple[float, ...]
    shared: bool
    # The default also applies to a pickle that has no such field.
    pool: Pool = "quantile"

    def __init__(
        self,
        levels: float | Sequence[float] | ArrayLike,
        shared: bool = False,
        *,
        pool: Pool = "quantile",
    ) -> None:
        if not isinstance(pool, str):
            raise TypeError(f"pool must be 'quantile' or 'linear', got {pool!r}")
        if pool not in get_args(Pool):
            raise ValueError(f"pool must be 'quantile' or 'linear', got {pool!r}")
        levels = _validate_increasing("levels", levels, 1)
        if pool == "linear" and len(levels) < 2:
            raise ValueError(f"pool='linear' requires at least 2 levels, got {levels}")
        self._set_fields(levels=levels, shared=bool(shared) or pool == "linear", pool=pool)
        for level in self.levels:
            validation.validate_real("each element of levels", level, gt=0, lt=1)

    @property
    def kind(self) -> Kind:
        return "point" if len(self.levels) == 1 else "quantile"

    @property
    def points(self) -> tuple[float, ...]:
        return self.levels

    def _build_level_specs(self) -> list[Spec]:
        spec = self._build_spec()
        return [spec] if self.shared else [spec | {"levels": [level]} for level in self.levels]


@dataclass(frozen=True, init=False)
class CRPS(Loss):
    """∫(F(z) − 1[y ≤ z])² dz, for a CDF F given at the points of a grid.

    F is a step function that reaches 1 at the last point, so this is the exact CRPS of a
    distribution on the grid. The outcome may be any number.

    Args:
        grid: At least two points, in increasing order.

    >>> float(CRPS([0, 1, 2])([0.5, 0.5, 1], 1))
    0.5
    """

    name: ClassVar[str] = "crps"
    form = "quadratic"
    grid: tuple[float, ...]

    def __init__(self, grid: Sequence[float] | ArrayLike) -> None:
        self._set_fields(grid=_validate_increasing("grid", grid, 2))
        validation.validate_real(
            "the span of grid", self.grid[-1] - self.grid[0], ge=1e-290, le=1e290
        )

    @property
    def kind(self) -> Kind:
        return "cdf"

    @property
    def points(self) -> tuple[float, ...]:
        return self.grid

    @property
    def plain_rate(self) -> float:
        return 2 / (self.grid[-1] - self.grid[0])


class LogDensity(Loss):
    """The log score of a density. A forecast is the log density at the outcome, and so is the
    prediction, that of the linear pool. No outcomes are needed.

    A density above 1 has a negative loss, which only the plain sum accepts.

    >>> float(LogDensity()(-1.5))
    1.5
    """

    name: ClassVar[str] = "log_density"
    form = "logarithmic"
    plain_rate = 1.0

    @property
    def kind(self) -> Kind:
        return "density"


resolve = Loss.resolve
