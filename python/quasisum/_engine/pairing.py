"""Pairs outcomes with outstanding predictions by their features, for the river adapters."""

import itertools
import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Any, NamedTuple, Self

# A running transformer changes x by roughly delay / outcome_count between a prediction and its
# outcome. Distances are meaningful only once outcome_count / delay has reached this ratio.
_MIN_OUTCOMES_PER_DELAY = 20
# The oldest round is skipped only if its features are at least this far from the outcome's...
_MIN_UNRELATED_DISTANCE = 0.25
# ...and one of the latest rounds is at most this far.
_MAX_RELATED_DISTANCE = 0.025
_MAX_COMPARED_ROUNDS = 256


class _Round(NamedTuple):
    key: Hashable
    # A copy of x, or an empty dict if x is not a dict.
    features: dict[Any, Any]


class OutstandingRounds:
    """The rounds that have a prediction but no outcome, oldest first, by round number."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rounds: OrderedDict[int, _Round] = OrderedDict()
        # Each value is an ordered set of round numbers.
        self._numbers_by_key: dict[Hashable, dict[int, None]] = {}
        # The keys of the first `capacity` evicted rounds, as an ordered set. They are the first
        # whose outcomes arrive if the delay exceeds the capacity.
        self._evicted_keys: dict[Hashable, None] = {}
        self._next_number = 0
        self._outcome_count = 0
        # The number of outstanding rounds at the first paired outcome.
        self._initial_delay = 0
        # Rounds with smaller numbers were issued before the transformation of x last changed.
        self._first_comparable_number = 0
        # The latest prediction as (number, method), until the next outcome.
        self._last_prediction: tuple[int, str] | None = None
        # The key of the latest outcome, if that outcome had no prediction.
        self._last_unpaired_key: Hashable = None

    @classmethod
    def from_keys(cls, capacity: int, keys: Iterable[Hashable]) -> Self:
        """Return outstanding rounds with these keys, numbered from 0."""
        rounds = cls(capacity)
        for key in keys:
            rounds._insert_round(rounds.allocate_number(), _Round(key, {}))
        return rounds

    def allocate_number(self) -> int:
        self._next_number += 1
        return self._next_number - 1

    def add_round(self, number: int, x: Any, round_id: Hashable, method: str) -> list[int]:
        """Add a prediction made by `method`. Return the numbers of the rounds that this removes."""
        key = _build_key(x, round_id)
        numbers = self._numbers_by_key.get(key, {})
        removed_numbers = list(numbers) if round_id is not None else []
        last_number, last_method = self._last_prediction or (None, method)
        self._last_prediction = number, method
        if round_id is None and last_number in numbers and last_method != method:
            # The label and the probabilities of one x, requested in turn, are one round.
            removed_numbers, self._last_prediction = [last_number], None
        for removed_number in removed_numbers:
            self._remove_round(removed_number)
        self._insert_round(number, _Round(key, dict(x) if isinstance(x, dict) else {}))
        if len(self._rounds) > self._capacity:
            removed_numbers.append(next(iter(self._rounds)))
            evicted_key = self._remove_round(removed_numbers[-1])
            if len(self._evicted_keys) < self._capacity:
                self._evicted_keys[evicted_key] = None
        return removed_numbers

    def find_round(
        self, x: Any, round_id: Hashable, *, is_transformed: Callable[[], bool]
    ) -> int | None:
        """Return the number of the round that an outcome belongs to, or None if it has none.

        Args:
            x, round_id: As passed with the outcome.
            is_transformed: Returns whether `x` may differ from the `x` of its prediction.
        """
        key = _build_key(x, round_id)
        if key in self._numbers_by_key:
            number = next(iter(self._numbers_by_key[key]))
            if round_id is not None:
                return number
            oldest_number = next(iter(self._rounds))
            if oldest_number < min(number, self._first_comparable_number):
                # A recurring x can match a later round while its own has an outdated key.
                return self._find_transformed_round(x)
            if key in self._evicted_keys:
                self._report_eviction()
            return number
        if round_id is not None:
            raise ValueError(
                f"round_id={round_id!r} has no outstanding prediction: it was never predicted, "
                f"already has its outcome, or is older than the latest memory={self._capacity}"
            )
        if key in self._evicted_keys:
            raise ValueError(self._describe_eviction("was"))
        if self._rounds and is_transformed():
            return self._find_transformed_round(x)
        if self._evicted_keys:
            self._warn_on_eviction()
        return None

    def complete_round(self, number: int, x: Any, round_id: Hashable) -> None:
        """Record that round `number`, which need not be outstanding, has its outcome."""
        key = _build_key(x, round_id)
        self._outcome_count += 1
        self._last_prediction = self._last_unpaired_key = None
        if number in self._rounds:
            self._initial_delay = self._initial_delay or len(self._rounds)
            if key not in self._numbers_by_key:
                self._first_comparable_number = self._next_number
            self._remove_round(number)
        else:
            self._last_unpaired_key = key

    def _find_transformed_round(self, x: Any) -> int | None:
        """Return the oldest round, unless its features show that the outcome is for another."""
        oldest_number, oldest = next(iter(self._rounds.items()))
        newest = next(reversed(self._rounds.values()))
        if newest.key == self._last_unpaired_key and self._last_prediction is not None:
            # The caller predicts each x after learning it, so no outcome is awaited.
            return None
        min_outcome_count = _MIN_OUTCOMES_PER_DELAY * (self._initial_delay or 1)
        if (
            isinstance(x, dict)
            and self._outcome_count >= min_outcome_count
            and _compute_distance(x, oldest.features) >= _MIN_UNRELATED_DISTANCE
        ):
            latest_rounds = itertools.islice(reversed(self._rounds.items()), _MAX_COMPARED_ROUNDS)
            distance, number = min((_compute_distance(x, r.features), n) for n, r in latest_rounds)
            if distance <= _MAX_RELATED_DISTANCE:
                return number
        if self._evicted_keys:
            # The oldest remaining round is not the oldest issued, so order identifies nothing.
            self._report_eviction()
            return None
        return oldest_number

    def _insert_round(self, number: int, new_round: _Round) -> None:
        self._rounds[number] = new_round
        self._numbers_by_key.setdefault(new_round.key, {})[number] = None

    def _remove_round(self, number: int) -> Hashable:
        key = self._rounds.pop(number).key
        del self._numbers_by_key[key][number]
        if not self._numbers_by_key[key]:
            del self._numbers_by_key[key]
        return key

    def _describe_eviction(self, verb: str) -> str:
        return (
            f"the prediction for this outcome {verb} evicted, because more than "
            f"memory={self._capacity} predictions were outstanding; increase memory, pass round_id "
            "when predicting and learning, or use memory=0 to score the current forecasts"
        )

    def _report_eviction(self) -> None:
        """Raise if the eviction preceded every paired outcome, as when the delay is too long."""
        if not self._initial_delay:
            raise ValueError(self._describe_eviction("may have been"))
        self._warn_on_eviction()

    def _warn_on_eviction(self) -> None:
        warnings.warn(self._describe_eviction("may have been"), RuntimeWarning, stacklevel=1)


def _build_key(x: Any, round_id: Hashable) -> Hashable:
    if round_id is not None:
        return ("round_id", round_id)
    # `repr` is used because features may be unhashable or NaN, and text models take a string.
    return frozenset(map(repr, x.items())) if isinstance(x, dict) else repr(x)


def _compute_distance(first: dict[Any, Any], second: dict[Any, Any]) -> float:
    """Return the maximum difference of a feature, relative if its magnitude exceeds 1."""
    distance = 0.0
    for name in first.keys() | second.keys():
        # An absent feature of a sparse x is zero.
        a, b = first.get(name, 0.0), second.get(name, 0.0)
        if isinstance(a, Real) and isinstance(b, Real) and math.isfinite(a) and math.isfinite(b):
            a, b = float(a), float(b)
            distance = max(distance, abs(a - b) / max(1, abs(a), abs(b)))
        elif repr(a) != repr(b):
            return math.inf
    return distance
