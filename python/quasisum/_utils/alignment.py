"""The check that pandas objects, whose rows are paired by position, have the same index."""

from collections.abc import Mapping
from typing import Any


def get_pandas_index(data: object) -> Any:
    """Return the index of a pandas frame or series, or None for any other object."""
    index = getattr(data, "index", None)
    return index if hasattr(index, "equals") else None


def has_default_labels(index: Any) -> bool:
    """Return whether the labels are the unnamed positions 0, 1, ..., n - 1."""
    if index.name is not None or index.dtype.kind not in "iu":
        return False
    return len(index) == 0 or (
        index[0] == 0 and index[-1] == len(index) - 1 and index.is_monotonic_increasing
    )


def check_row_indexes(**arguments: object) -> None:
    """Raise `ValueError` unless the pandas objects among `arguments` have the same index.

    Dicts are searched recursively. A default index has no labels to contradict, so it is
    accepted beside an index with which it shares no value.
    """
    indexes = _collect_row_indexes(arguments)
    if len(indexes) < 2:
        return
    reference_name = min(indexes, key=lambda name: has_default_labels(indexes[name]))
    reference = indexes[reference_name]
    for name, index in indexes.items():
        if index.equals(reference) or (
            has_default_labels(index) and not index.isin(reference).any()
        ):
            continue
        if difference := _describe_difference(index, reference):
            raise ValueError(
                f"{name} and {reference_name} must have the same index, got {difference}; align "
                "them with reindex(), or pass to_numpy() to pair the rows by position"
            )


def _collect_row_indexes(arguments: Mapping[Any, object], prefix: str = "") -> dict[str, Any]:
    """Return the index of each pandas object, under a name such as "forecasts['ets']"."""
    indexes: dict[str, Any] = {}
    for key, value in arguments.items():
        name = f"{prefix}[{key!r}]" if prefix else key
        if isinstance(value, Mapping):
            indexes |= _collect_row_indexes(value, name)
        elif (index := get_pandas_index(value)) is not None:
            indexes[name] = index
    return indexes


def _describe_difference(index: Any, reference: Any) -> str | None:
    """Return the first difference, or None for equal labels in another dtype or time zone."""
    if len(index) != len(reference):
        return f"{len(index)} and {len(reference)} rows"
    is_different = index.to_flat_index().astype(object) != reference.to_flat_index().astype(object)
    if not is_different.any():
        return None
    row = is_different.argmax()
    return f"{index[row : row + 1].item()!r} and {reference[row : row + 1].item()!r} in row {row}"
