"""Generators: how strongly large losses count.

A generator u is continuous, increasing and unbounded, with u(0) = 0. Losses accumulate as the
quasi-sum u⁻¹(Σ u(x)), and an expert's weight is multiplied by the profile exp(−η·u(x)). A convex u
emphasizes large losses, and a concave u emphasizes differences between small ones.
"""

import binascii
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from quasisum import _native
from quasisum._definitions.base import Definition, Spec
from quasisum._utils import validation
from quasisum._utils.validation import FloatArray

__all__ = ["Custom", "Exponential", "Focal", "Generator", "Power", "Sum", "resolve"]


class Generator(Definition):
    """The base class of generators. Methods return a scalar for a scalar, and otherwise an array.

    The formula is a compiled kernel, so a subclass that overrides it, or has none, is rejected with
    `TypeError`. `Custom` takes any function.
    """

    def _build_spec(self) -> Spec:
        raise TypeError(self._describe_unsupported())

    @property
    def is_sum(self) -> bool:
        """Whether u(x) = x."""
        return False

    def _apply_operation(
        self, operation: Literal["value", "inverse", "slope"], x: ArrayLike
    ) -> FloatArray:
        values = validation.as_contiguous_float64(validation.as_real_array("losses", x))
        if self.is_sum and operation != "slope":
            return values.copy()[()]
        if not self.is_sum and (values < 0).any():
            raise ValueError(
                f"negative losses require generator='sum', got {np.nanmin(values)} under {self!r}"
            )
        results = _native.transform(self._build_spec(), operation, values.ravel())
        return results.reshape(values.shape)[()]

    @overload
    def __call__(self, x: float) -> np.float64: ...
    @overload
    def __call__(self, x: ArrayLike) -> FloatArray: ...
    def __call__(self, x: ArrayLike) -> FloatArray | np.float64:
        """Return u(x) for the losses `x`."""
        return self._apply_operation("value", x)

    @overload
    def inverse(self, y: float) -> np.float64: ...
    @overload
    def inverse(self, y: ArrayLike) -> FloatArray: ...
    def inverse(self, y: ArrayLike) -> FloatArray | np.float64:
        """Return u⁻¹(y) for the costs `y`."""
        return self._apply_operation("inverse", y)

    @overload
    def slope(self, x: float) -> np.float64: ...
    @overload
    def slope(self, x: ArrayLike) -> FloatArray: ...
    def slope(self, x: ArrayLike) -> FloatArray | np.float64:
        """Return u′(x) for the losses `x`."""
        return self._apply_operation("slope", x)

    @overload
    def profile(self, x: float, eta: float = 1) -> np.float64: ...
    @overload
    def profile(self, x: ArrayLike, eta: float = 1) -> FloatArray: ...
    def profile(self, x: ArrayLike, eta: float = 1) -> FloatArray | np.float64:
        """Return exp(−η·u(x)), the factor by which a loss multiplies an expert's weight.

        Args:
            x: The losses.
            eta: The learning rate η.
        """
        return np.exp(-validation.validate_real("eta", eta, gt=0) * self(x))

    @overload
    def aggregate(self, losses: Sequence[float], axis: int = -1) -> np.float64: ...  # type: ignore[overload-overlap]
    @overload
    def aggregate(self, losses: ArrayLike, axis: int = -1) -> FloatArray: ...
    def aggregate(self, losses: ArrayLike, axis: int = -1) -> FloatArray | np.float64:
        """Return the quasi-sum u⁻¹(Σ u(x)).

        Args:
            losses: The terms x.
            axis: The axis to reduce.
        """
        values = np.atleast_1d(validation.as_real_array("losses", losses))
        return self._compute_quasi_sum(values, axis)

    def _compute_quasi_sum(self, values: FloatArray, axis: int) -> FloatArray:
        total: FloatArray = self.inverse(np.sum(self(values), axis=axis))
        if self.is_sum:
            return total
        # If u overflows or underflows, the maximum loss dominates the sum.
        max_loss = np.max(values, axis=axis, initial=0)
        total = np.where(np.isinf(total) | (total == 0), max_loss, total)
        return total[()]


class Sum(Generator):
    """u(x) = x: the plain sum.

    >>> float(Sum().aggregate([3, 4]))
    7.0
    """

    name: ClassVar[str] = "sum"

    def _build_spec(self) -> Spec:
        return {"name": "power", "p": 1}

    @property
    def is_sum(self) -> bool:
        return True


@dataclass(frozen=True)
class Power(Generator):
    """u(x) = xᵖ, whose quasi-sum is the p-norm.

    Args:
        p: The exponent, from 0.01 to 1000.

    >>> float(Power(2).aggregate([3, 4]))
    5.0
    """

    name: ClassVar[str] = "power"
    p: float

    def __post_init__(self) -> None:
        self._set_fields(p=validation.validate_real("p", self.p, ge=0.01, le=1000))

    def _build_spec(self) -> Spec:
        return {"name": "power", "p": self.p}

    @property
    def is_sum(self) -> bool:
        return self.p == 1

    def _compute_quasi_sum(self, values: FloatArray, axis: int) -> FloatArray:
        # A norm is homogeneous, so factor out a power of two to prevent overflow and underflow.
        values = values.astype(np.float64)
        exponent = np.frexp(np.max(values, axis=axis, initial=0, keepdims=True))[1]
        scaled_norm = super()._compute_quasi_sum(np.ldexp(values, -exponent), axis)
        return np.ldexp(scaled_norm, exponent.squeeze(axis))


@dataclass(frozen=True)
class Focal(Generator):
    """u(x) = (1 − e⁻ˣ)ᵞ·x, which turns log loss into focal loss.

    Args:
        gamma: The focusing exponent γ, from 0 to 100.

    >>> round(float(Focal(2)(np.log(2))), 4)  # (1/2)² ln 2
    0.1733
    """

    name: ClassVar[str] = "focal"
    gamma: float = 2

    def __post_init__(self) -> None:
        self._set_fields(gamma=validation.validate_real("gamma", self.gamma, ge=0, le=100))

    def _build_spec(self) -> Spec:
        return Sum()._build_spec() if self.is_sum else {"name": "focal", "gamma": self.gamma}

    @property
    def is_sum(self) -> bool:
        return self.gamma == 0


@dataclass(frozen=True)
class Exponential(Generator):
    """u(x) = (eᵃˣ − 1)/a.

    Args:
        a: The growth rate, which must be positive.

    >>> round(float(Exponential(1).inverse(1)), 4)  # ln 2
    0.6931
    """

    name: ClassVar[str] = "exponential"
    a: float

    def __post_init__(self) -> None:
        self._set_fields(a=validation.validate_real("a", self.a, ge=1e-100, le=1e100))

    def _build_spec(self) -> Spec:
        return {"name": "exponential", "a": self.a}


@dataclass(frozen=True, init=False)
class Custom(Generator):
    """A generator from any Python function.

    The function is validated and tabulated once, from 2⁻⁶⁴ to 2⁶⁴ or as far as it is finite, and
    extrapolated as a power. The kernels and saved states use only the table. A smooth u is accurate
    to about ten digits; a breakpoint is smoothed within 3% of its position.

    Args:
        u: A continuous, increasing and unbounded function of arrays or scalars, with u(0) = 0.
        inverse: The inverse of `u`. By default it is computed numerically.

    >>> g = Custom(lambda x: x + x**2)
    >>> round(float(g.aggregate([1, 1, 1])), 9)  # u(2) = 6
    2.0
    """

    name: ClassVar[str] = "custom"
    table: bytes = field(repr=False)

    def __init__(
        self, u: Callable[[Any], Any], inverse: Callable[[Any], Any] | None = None
    ) -> None:
        from quasisum._definitions.tabulation import build_table

        self._set_fields(table=build_table(u, inverse).astype("<f8").tobytes())

    @classmethod
    def from_profile(cls, profile: Callable[[Any], Any], eta: float = 1) -> Self:
        """Return the generator u = −ln(profile)/η.

        Args:
            profile: A weighting profile: a function of the loss that decreases from 1 to 0.
            eta: The learning rate η that the profile includes.
        """
        from quasisum._definitions.tabulation import vectorize_function

        eta = validation.validate_real("eta", eta, gt=0)
        compute_weight = vectorize_function("profile", profile)

        def u(x: FloatArray) -> FloatArray:
            weight = compute_weight(x)
            # Subnormal weights have too few digits to tabulate.
            return -np.log(np.where((weight >= 0) & (weight < 1e-300), 0, weight)) / eta

        return cls(u)

    def __repr__(self) -> str:
        # Two values describe the function, and the checksum separates those that agree on both.
        return (
            f"{type(self).__name__}(u(0.5)={self(0.5):.6g}, u(2)={self(2):.6g}, "
            f"crc32={binascii.crc32(self.table):08x})"
        )

    def _build_spec(self) -> Spec:
        from quasisum._definitions.tabulation import build_table_spec

        return build_table_spec(self.table)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "table": binascii.b2a_base64(self.table, newline=False).decode()
        }

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        custom = cls.__new__(cls)
        custom._set_fields(table=binascii.a2b_base64(fields["table"]))
        return custom


resolve = Generator.resolve
