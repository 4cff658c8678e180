"""Conversion between the engine's flat states and named arrays."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quasisum._utils.validation import FloatArray

if TYPE_CHECKING:
    from quasisum._native import _StateDescription

# An expert that is added later has been asleep in every round so far.
_TOTALS_OF_NEW_EXPERTS = {
    "totals.asleep_count": "totals.round_count",
    "totals.learner_cost_while_asleep": "totals.learner_cost",
}


def get_array(
    arrays: Mapping[str, NDArray[Any]], name: str, shape: tuple[int, ...], dtype: type = np.float64
) -> NDArray[Any]:
    """Return `arrays[name]`. Raise `ValueError` unless it has this shape and dtype."""
    array = arrays[name]
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(
            f"the array {name!r} must have shape {shape} and dtype {np.dtype(dtype)}, "
            f"got {array.shape} and {array.dtype}"
        )
    return array


class StateLayout:
    """The fields of a flat state, which is the last axis of an array with any leading axes.

    A field's array has those leading axes, then an axis of levels if each level has its own
    weights, and then the field's own axes. The totals have no axis of levels.
    """

    def __init__(self, description: _StateDescription) -> None:
        self.record_length = description["record_length"]
        self._level_count = description["level_count"]
        self._level_fields = description["level_fields"]
        self._total_fields = description["total_fields"]
        level_length = sum(math.prod(shape) for _, shape, _ in self._level_fields)
        self.weight_state_length = self._level_count * level_length
        total_length = sum(math.prod(shape) for _, shape, _ in self._total_fields)
        self.state_length = self.weight_state_length + total_length

    def _iterate_fields(self, states: FloatArray) -> Iterator[tuple[str, FloatArray, float]]:
        """Yield each field's name, a writable view of it in `states`, and its initial value."""
        weight_states, totals = np.split(states, [self.weight_state_length], axis=-1)
        if self._level_count > 1:
            level_shape = self._level_count, self.weight_state_length // self._level_count
            weight_states = weight_states.reshape(*states.shape[:-1], *level_shape, copy=False)
        # A state without totals is a checkpoint.
        total_fields = self._total_fields if totals.shape[-1] else []
        for values, fields in (weight_states, self._level_fields), (totals, total_fields):
            end = 0
            for name, shape, initial_value in fields:
                start, end = end, end + math.prod(shape)
                view = values[..., start:end].reshape((*values.shape[:-1], *shape), copy=False)
                yield name, view, initial_value

    def split_states(self, states: FloatArray, prefix: str = "") -> dict[str, FloatArray]:
        return {prefix + name: view for name, view, _ in self._iterate_fields(states)}

    def join_states(
        self, arrays: Mapping[str, NDArray[Any]], shape: tuple[int, ...], prefix: str = ""
    ) -> FloatArray:
        """Return the flat states of this shape. It is the inverse of `split_states`."""
        states = np.empty(shape)
        for name, view, _ in self._iterate_fields(states):
            view[...] = get_array(arrays, prefix + name, view.shape)
        return states

    def add_experts(self, states: FloatArray, old_layout: StateLayout) -> FloatArray:
        """Convert states of `old_layout`, which has fewer experts. The others have not joined."""
        old_arrays = old_layout.split_states(states)
        has_totals = states.shape[-1] == old_layout.state_length
        length = self.state_length if has_totals else self.weight_state_length
        new_states = np.empty((*states.shape[:-1], length))
        for name, view, initial_value in self._iterate_fields(new_states):
            source_name = _TOTALS_OF_NEW_EXPERTS.get(name)
            view[...] = initial_value if source_name is None else old_arrays[source_name][..., None]
            view[tuple(map(slice, old_arrays[name].shape))] = old_arrays[name]
        return new_states
