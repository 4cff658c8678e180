"""The validated arguments of a panel."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from quasisum._engine.config import LearnerConfig
from quasisum.panel._durations import Span

# A frame may lack a column that has its default name. A name that the user chose is required.
ID, CUTOFF, HORIZON = "unique_id", "cutoff", "horizon"


@dataclass(frozen=True)
class Settings:
    config: LearnerConfig
    id_cols: tuple[str, ...]
    time_col: str | None
    cutoff_col: str | None
    horizon_col: str
    target_col: str
    output_col: str
    as_of_col: str | None
    by: tuple[str, ...] | None
    experts: tuple[str, ...] | None
    classes: tuple[str, ...] | None
    prior: tuple[float, ...] | None
    steps_ahead: int | None
    lag: Span
    has_explicit_lag: bool
    expire: Span | None
    revision_window: int
    threads: int | None
    # Id columns that an outcome table may omit or leave null, to match all their values.
    optional_id_cols: tuple[str, ...] = ()
    # Whether outcomes may depend on the horizon column, which is then an optional id too.
    match_horizon: bool = False

    def __post_init__(self) -> None:
        key_names = [*self.id_cols, self.time_col, self.cutoff_col, self.horizon_col]
        value_names = [self.as_of_col, self.target_col, self.output_col]
        validate_names("the column names", filter(None, key_names + value_names))
        for name in self.by or ():
            if name in (self.time_col, self.cutoff_col, self.target_col):
                raise ValueError(
                    f"by cannot hold {name!r}: it takes attributes of a series, and the horizon"
                )
        if self.steps_ahead is not None and self.cutoff_col not in (CUTOFF, None):
            raise ValueError(
                f"steps_ahead={self.steps_ahead} is for a table with no cutoff, but "
                f"cutoff_col={self.cutoff_col!r} was given; omit steps_ahead="
            )
        if self.experts is not None:
            if not self.experts:
                raise ValueError("experts is empty; name at least one model")
            if self.target_col in self.experts:
                raise ValueError(f"the target {self.target_col!r} cannot be an expert")
        if self.classes is not None:
            if self.config.loss.kind != "class":
                raise ValueError(
                    "classes is supported only for losses with kind='class', "
                    f"got loss={self.config.loss.name!r}"
                )
            if len(self.classes) < 2:
                raise ValueError(f"classes needs at least two labels, got {self.classes!r}")

    @property
    def reserved(self) -> set[str | None]:
        """The columns that are never experts."""
        names = (self.time_col, self.cutoff_col, self.horizon_col, self.target_col, self.as_of_col)
        return {*self.id_cols, *names, *(self.by or ())}

    @property
    def is_timing_stated(self) -> bool:
        """Whether the arguments say when the forecasts of a table with no cutoff were made."""
        is_one_step = self.cutoff_col is None or self.time_col is None
        return is_one_step or self.steps_ahead is not None or self.has_explicit_lag

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        spans = {name: asdict(span) for name, span in values.items() if isinstance(span, Span)}
        return values | spans | {"config": self.config.to_json()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Settings:
        values = convert_lists_to_tuples(saved)
        values["config"] = LearnerConfig.from_json(saved["config"])
        values |= {name: Span(**saved[name]) for name in ("lag", "expire") if saved[name]}
        return cls(**values)


def convert_lists_to_tuples(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}


def validate_names(parameter: str, value: str | Iterable[Any]) -> tuple[str, ...]:
    if not isinstance(value, Iterable):
        raise TypeError(f"{parameter} must be a name or a list of names, got {value!r}")
    names = (value,) if isinstance(value, str) else tuple(map(str, value))
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"{duplicate!r} appears twice in {parameter}")
    return names


def validate_count(parameter: str, value: object, *, minimum: int) -> int:
    if isinstance(value, bool | np.timedelta64) or not isinstance(value, int | np.integer):
        raise TypeError(f"{parameter} must be an integer, got {value!r}")
    if not minimum <= value < 2**31:
        raise ValueError(f"{parameter} must be in the range [{minimum}, 2**31), got {value!r}")
    return int(value)
