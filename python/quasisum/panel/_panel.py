"""The `Panel` class."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from quasisum._engine.config import LearnerConfig
from quasisum._inputs import frames
from quasisum._inputs.labels import align_prior
from quasisum._storage.persistent import Arrays, Header, PersistentMixin
from quasisum._utils import validation
from quasisum._utils.diagnostics import emit_warning
from quasisum._utils.validation import FloatArray
from quasisum.panel import _dask, _operations, _reports, _serialization
from quasisum.panel._durations import Duration, parse_duration
from quasisum.panel._observe import Observed, observe_initial
from quasisum.panel._operations import FrameOptions, Partition
from quasisum.panel._outcome_store import InitialOutcomes
from quasisum.panel._reports import Schema
from quasisum.panel._settings import CUTOFF, HORIZON, ID, Settings, validate_count, validate_names
from quasisum.panel._state import PanelState
from quasisum.results import Certificate

if TYPE_CHECKING:
    from quasisum.generators import Generator
    from quasisum.losses import Loss
    from quasisum.rules import Rule


class Panel(PersistentMixin):
    """Combine the model columns of a long forecast table, learning weights as time passes.

    A row holds the forecasts for one series and time, made at one cutoff. It is combined with
    weights that have seen only the outcomes with `time + lag <= cutoff`. Frames may be pandas,
    polars or Arrow, in any row order, and the result has the same type.

    Point forecasts take a column for each model. Quantiles and classes take one for each model
    and level or class (`ETS_0.1`, `ETS-lo-80`, `forest_rain`); with two classes, one column
    with the probability of the second suffices. A missing forecast sleeps.

    Args:
        loss, generator, rule, threads: As for `Aggregator`.
        id_col: The column, or columns, that name the series. Without `unique_id` the table
            is one series.
        time_col: The time that is forecast: dates, periods, integers or ISO text. `None` takes
            each series' rows in the table's order, oldest first, for backtests only.
        cutoff_col: The last time whose data the forecast could use. `None` states that the
            forecasts are one step ahead.
        steps_ahead: For a table with no cutoff: each forecast was made this many rows of its
            series before its own, so the time of that row is its cutoff.
        target_col: The outcome; missing where it is not known.
        as_of_col: The column of an outcome table that says when each version was published.
        by: The columns whose values each get their own, independent weights. `["horizon"]` shares
            weights among series, and `[]` among all rows. By default each series and horizon has
            its own, which under the default rule also learn from the rest of the table.
        horizon_col: The horizon. Without `horizon` it is derived from the two times.
        output_col: The name of the added column, and the prefix of the other added columns.
        experts: The models to combine. By default all that the numeric columns hold, but for
            integers named like a key; one that first appears later joins with a warning.
        classes: All the classes. By default they are read from the first frame.
        prior: Starting weights by model name, which also sets `experts`; or in their order.
        lag: How long after its time an outcome is reported: an integer for integer times, and
            otherwise a `timedelta`, a pandas offset, or text such as "2d", "3bd" or "1mo". Days,
            weeks and months are calendar units in the time column's zone.
        expire: How long a forecast waits for an overdue outcome before it is dropped, in the
            units of `lag`. By default there is no limit.
        revision_window: The number of cutoffs for which a learned outcome can still be revised.

    >>> import polars as pl
    >>> frame = pl.DataFrame({"ds": [1, 2, 3], "y": [10, 10, 10], "a": [10] * 3, "b": [20] * 3})
    >>> Panel("square", rule="mlpol", steps_ahead=1).backtest(frame)["combined"].to_list()
    [15.0, 10.0, 10.0]
    """

    _kind = "panel"
    _initial: InitialOutcomes

    def __init__(
        self,
        loss: Loss | str,
        *,
        id_col: str | Sequence[str] | None = ID,
        time_col: str | None = "ds",
        cutoff_col: str | None = CUTOFF,
        steps_ahead: int | None = None,
        target_col: str = "y",
        as_of_col: str | None = None,
        by: str | Sequence[str] | None = None,
        horizon_col: str = HORIZON,
        output_col: str = "combined",
        generator: Generator | str = "sum",
        rule: Rule | str = "auto",
        experts: Sequence[str] | None = None,
        classes: Sequence[Any] | None = None,
        prior: Any = None,
        lag: Duration | None = None,
        expire: Duration | None = None,
        revision_window: int = 8,
        threads: int | None = None,
    ) -> None:
        if hasattr(prior, "keys"):
            prior = {str(name): weight for name, weight in dict(prior).items()}
        elif prior is not None and experts is None:
            raise TypeError("prior must map each model's name to its weight, or go with experts=")
        models, weights = align_prior(_validate_optional_names("experts", experts), prior)
        if steps_ahead is not None:
            steps_ahead = validate_count("steps_ahead", steps_ahead, minimum=1)
        settings = Settings(
            config=LearnerConfig.from_arguments(loss, generator, rule),
            id_cols=_validate_optional_names("id_col", id_col) or (),
            time_col=time_col,
            cutoff_col=cutoff_col,
            horizon_col=horizon_col,
            target_col=target_col,
            output_col=output_col,
            as_of_col=as_of_col,
            by=_validate_optional_names("by", by),
            experts=_validate_optional_names("experts", models),
            classes=_validate_optional_names("classes", classes),
            prior=None if weights is None else tuple(weights.tolist()),
            steps_ahead=steps_ahead,
            lag=parse_duration("lag", 0 if lag is None else lag),
            has_explicit_lag=lag is not None,
            expire=None if expire is None else parse_duration("expire", expire),
            revision_window=validate_count("revision_window", revision_window, minimum=0),
            threads=validation.validate_thread_count(threads),
        )
        self._initialize(settings)

    @property
    def settings(self) -> Settings:
        """The validated arguments, read-only."""
        return self._settings

    @property
    def schema(self) -> Schema:
        """The keys that the frames so far had, and that later ones must have."""
        return _reports.build_schema(self._require_state())

    @property
    def experts(self) -> tuple[str, ...]:
        """The models seen so far."""
        return self._state.layout.experts if self._state else ()

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes or levels, as they are spelled in the output columns' names."""
        return self._state.layout.labels if self._state else ()

    @property
    def pending(self) -> int:
        """The number of forecasts that have no outcome yet."""
        return int(np.isnan(self._state.rows.outcomes).sum()) if self._state else 0

    def fresh(self) -> Self:
        """Return a panel with the same settings that has seen nothing."""
        panel = object.__new__(type(self))
        panel._initialize(self._settings)
        return panel

    def backtest[Frame](
        self,
        frame: Frame,
        outcomes: Any = None,
        *,
        experts: Sequence[str] | None = None,
        keep_weights: bool = False,
        keep_losses: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Frame:
        """Replay a history from the prior, and return the frame with a `combined` column.

        Quantiles, CDFs and classes add `combined_<level, point or class>`, and `combined` is then
        the median or the most probable class. The panel is left at the end of the history,
        ready for `weights`, `summary` and `issue`; a Dask frame leaves it as it was.
        A panel whose history was saved, loaded or added to raises; use `fresh()`.
        A table that has times but no cutoff needs `steps_ahead`, `lag` or `cutoff_col=None`.

        Args:
            frame: The forecasts, with their outcomes unless `outcomes` has them.
            outcomes: A separate table of series, time and target. With `as_of_col`, each cutoff
                knows the versions that were published by then.
            experts: The models of this frame, which are then not inferred. Unlike with
                `Panel(experts=)`, later frames may add others.
            keep_weights: Add the weights that each row used, as `combined_weight_<model>`
                (followed by `_<level>` where each level has its own).
            keep_losses: Add each row's loss, as `combined_loss`.
            progress: Called periodically with the number of rows done.
        """
        options = FrameOptions(
            keep_weights, keep_losses, _validate_optional_names("experts", experts)
        )
        if _dask.is_dask(frame):
            return cast("Frame", _dask.backtest(frame, outcomes, self._settings, options))
        with self._lock:
            if self._state and (self._state.has_incremental_updates or self._tokens):
                raise ValueError(
                    "a backtest starts from the prior, which would discard this panel's history; "
                    "continue with observe and issue, or call panel.fresh().backtest(...)"
                )
            result = _operations.backtest(
                frame, outcomes, self._settings, options, initial=self._initial, progress=progress
            )
            self._commit_state(result.state, result.warnings)
        return cast("Frame", result.frame)

    def issue[Frame](
        self,
        frame: Frame,
        *,
        cutoff: Any = None,
        replace: bool = False,
        experts: Sequence[str] | None = None,
        keep_weights: bool = False,
    ) -> Frame:
        """Combine new forecasts, store them, and return the frame as `backtest` does.

        A target column is not read. A row that was issued before gets the same result and counts
        once. A row that is no longer stored, and whose cutoff is more than `revision_window`
        cutoffs old, gets NaN and a warning if its weights have learned a later outcome.

        Args:
            frame: The forecasts.
            cutoff: The cutoff of every row, for a frame with no such column.
            replace: Let other forecasts for an issued row replace it, unless its outcome has
                been learned. By default they are an error.
            experts, keep_weights: As for `backtest`.
        """
        options = FrameOptions(keep_weights, experts=_validate_optional_names("experts", experts))
        with self._lock:
            result = _operations.issue(
                frame,
                cutoff,
                self._settings,
                self._state,
                self._initial,
                options,
                may_replace=replace,
            )
            self._commit_state(result.state, result.warnings)
        return cast("Frame", result.frame)

    def observe(self, frame: Any) -> Observed:
        """Match outcomes to forecasts by series and time, and count what became of them.

        An outcome is learned at the first cutoff that is not before `time + lag`, and can be
        revised for `revision_window` cutoffs. One that precedes its forecast waits for it.

        Args:
            frame: The series, time and target. Two values for one series and time are an error,
                unless they differ in `as_of_col`; the latest version is then used.
        """
        outcome_frame = frames.wrap_frame(frame)
        if not len(outcome_frame):
            return Observed()
        with self._lock:
            if self._state is None:
                self._initial, counts = observe_initial(
                    self._initial, outcome_frame, self._settings
                )
            else:
                state, counts, pending_warnings = _operations.observe(outcome_frame, self._state)
                self._commit_state(state, pending_warnings)
        return counts

    def weights(self, *, backend: str | None = None) -> Any:
        """The weights after every outcome so far: the `by` columns, then one for each model.

        Where each quantile level has its own weights, there is a row for each `quantile`.

        Args:
            backend: "pandas", "polars" or "pyarrow"; by default that of the last frame.
        """
        state = self._require_state()
        return frames.build_frame(_reports.build_weight_table(state), backend or state.backend)

    def summary(self, *, per_group: bool = False, backend: str | None = None) -> Any:
        """Mean losses so far: a row for the combination, the plain mean and each model.

        The columns are `model`, `rounds` (scored forecasts), `mean_loss`, and `combined_loss`,
        the combination's mean loss on those same rounds. Under a generator u the means are
        u⁻¹(mean u(loss)). In the combination's row, `clipped_forecasts` and `clipped_outcomes`
        count the outliers that the default rule clipped.

        Args:
            per_group: Repeat the table for each set of weights, after the `by` columns.
            backend: As for `weights`.
        """
        state = self._require_state()
        return frames.build_frame(
            _reports.build_summary_table(state, per_group), backend or state.backend
        )

    def certificate(self) -> Certificate:
        """The guarantees of all the sets of weights, added up."""
        return _reports.build_certificate(self._require_state())

    def model_columns(
        self, frame: Any, experts: Sequence[str] | None = None
    ) -> dict[str, list[str]]:
        """The columns of a frame that would be read as each model's forecasts.

        Args:
            frame, experts: As for `backtest`.
        """
        return _operations.find_model_columns(frame, self._settings, self._state, experts)

    def model_losses(self, frame: Any, experts: Sequence[str] | None = None) -> FloatArray:
        """Each model's loss in each row of a frame with outcomes: rows × models.

        Args:
            frame, experts: As for `backtest`.
        """
        return _operations.compute_model_losses(frame, self._settings, self._state, experts)

    def __repr__(self) -> str:
        config, group_count = self._settings.config, self.schema.weight_sets if self._state else 0
        return (
            f"<Panel: {config.loss.name} loss, {config.rule.name} rule, "
            f"{len(self.experts)} models, {group_count} sets of weights, "
            f"{self.pending} forecasts pending>"
        )

    def _initialize(self, settings: Settings) -> None:
        PersistentMixin.__init__(self)
        self._settings = settings
        self._initial = InitialOutcomes()
        self._state: PanelState | None = None
        # Saved with the panel for a front end, such as the command line's date format.
        self._metadata: dict[str, str] = {}

    def _configure_outcome_keys(
        self, *, optional_id_cols: Sequence[str], match_horizon: bool, as_of_col: str | None = None
    ) -> None:
        """Set how outcome tables are matched, for a hub. See `Settings`."""
        self._settings = dataclasses.replace(
            self._settings,
            optional_id_cols=tuple(optional_id_cols),
            match_horizon=match_horizon,
            as_of_col=as_of_col or self._settings.as_of_col,
        )
        if self._state is not None:
            self._state = dataclasses.replace(self._state, settings=self._settings)

    def _commit_state(self, state: PanelState | None, pending_warnings: Iterable[Warning]) -> None:
        # A warning filter may raise, which must leave the state as it was.
        for warning in pending_warnings:
            emit_warning(warning)
        self._state = state
        if state is not None:
            self._initial = InitialOutcomes()

    def _require_state(self) -> PanelState:
        if self._state is None:
            raise ValueError("the panel has seen no forecasts yet; call backtest or issue first")
        return self._state

    def _export_state(self) -> tuple[Header, Arrays]:
        header, arrays = _serialization.export_panel(self._settings, self._state, self._initial)
        return header | {"metadata": dict(self._metadata)}, arrays

    def _import_state(self, header: Header, arrays: Arrays) -> None:
        self._settings, self._state, self._initial = _serialization.import_panel(header, arrays)
        self._metadata = dict(header["metadata"])


def backtest_partition(
    frame: Any,
    panel: Panel,
    *,
    calendar: Any = None,
    keep_weights: bool = False,
    keep_losses: bool = False,
) -> Any:
    """Backtest one part of a table with a panel's settings, leaving the panel as it is.

    Rows that learn from each other must be in one partition. Under the default rule with no `by`,
    that is the whole table, so pass `by`, or pass a Dask frame to `Panel.backtest`. Give the panel
    its `classes`, if it has any, so that all partitions write the same columns.

    Args:
        frame: The partition.
        panel: The settings.
        calendar: A frame with the distinct cutoffs and times of the whole table, so that a
            partition with missing rows finds the same horizons and withholds the same times.
        keep_weights, keep_losses: As for `Panel.backtest`.
    """
    options, partition = FrameOptions(keep_weights, keep_losses), Partition(calendar)
    return _operations.backtest(frame, None, panel.settings, options, partition=partition).frame


def _validate_optional_names(parameter: str, value: Iterable[Any] | None) -> tuple[str, ...] | None:
    return None if value is None else validate_names(parameter, value)
