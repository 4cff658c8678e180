"""A float that records whether it is a closed form or an estimate."""

from typing import Self


class Value(float):
    """A float with an `exact` attribute. Arithmetic on it returns plain floats.

    Args:
        value: The number.
        exact: True for a closed form, False for a numerical estimate.

    >>> rate = Value(2.0, exact=True)
    >>> rate, rate.exact, rate / 4
    (2.0, True, 0.5)
    """

    exact: bool

    def __new__(cls, value: float, exact: bool = False) -> Self:
        self = super().__new__(cls, value)
        self.exact = exact
        return self
