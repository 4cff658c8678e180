"""One online learner over one stream of forecasts."""

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike, NDArray

from quasisum import _native, generators, losses, rules
from quasisum._engine.config import LearnerConfig
from quasisum._engine.engine_state import copy_issued_records
from quasisum._engine.single import AggregatorState
from quasisum._engine.totals import CostTotals
from quasisum._inputs.containers import is_named_row
from quasisum._inputs.labels import (
    AlignedForecasts,
    Labels,
    align_prior,
    check_run_indexes,
    validate_names,
)
from quasisum._storage.persistent import Arrays, Header, PersistentMixin
from quasisum._utils import validation
from quasisum._utils.validation import FloatArray
from quasisum.class_pools import ClassPools
from quasisum.results import Certificate, Run

if TYPE_CHECKING:
    from quasisum.density import LinearPool

# `keep_weights` is rejected above this many weights, which take 4 GiB.
MAX_KEPT_WEIGHT_COUNT = 2**29

# If the fast path raises one of these, the general path handles the input or reports the error.
_FAST_PATH_ERRORS = (ValueError, TypeError, KeyError, AttributeError)

type _Awake = NDArray[Any] | None
type _RoundId = SupportsIndex | str


class Aggregator(PersistentMixin):
    """Combines experts' forecasts online.

    A round's forecasts are an array with one entry, or one row, for each expert; or a dict or
    frame, whose experts and classes are matched by name. NaN, or a name left out, means that the
    expert sleeps. Sizes come from the first input. A call that fails leaves the state as it was.

    Args:
        loss: How forecasts are scored: an object of `quasisum.losses`, or its lower-case name.
        generator: The attitude to large losses, from `quasisum.generators`.
        rule: How weights are learned, from `quasisum.rules`.
        prior: The experts' initial weights, in any scale, in order or by name. Equal by default.
        experts: The experts' names. If given, forecasts under any other name are rejected;
            otherwise a new name joins.
        classes: The labels of the classes, in the order of the forecasts' last axis.
        threads: The maximum thread count of `run`; all cores by default. No result depends on it.

    >>> agg = Aggregator("log", rule="aa")
    >>> agg.update([[0.8, 0.2], [0.2, 0.8]], 0)
    >>> agg.weights.round(6).tolist()
    [0.8, 0.2]
    """

    _kind = "aggregator"

    def __init__(
        self,
        loss: losses.Loss | str,
        *,
        generator: generators.Generator | str = "sum",
        rule: rules.Rule | str = "auto",
        prior: ArrayLike | Mapping[Any, float] | None = None,
        experts: Iterable[Hashable] | None = None,
        classes: Iterable[Hashable] | None = None,
        threads: int | None = None,
    ) -> None:
        config = LearnerConfig.from_arguments(loss, generator, rule)
        if classes is not None and config.loss.kind != "class":
            raise ValueError(f"classes requires a class loss, got loss={config.loss.name!r}")
        names, weights = align_prior(validate_names("experts", experts), prior)
        labels = Labels(names, validate_names("classes", classes), closed=experts is not None)
        super().__init__()
        self._threads = validation.validate_thread_count(threads)
        self._commit(AggregatorState(config, labels, weights))

    def _commit(self, state: AggregatorState) -> None:
        self._state = state
        # The fast path calls this engine directly. It is None while the general path runs.
        self._engine = state.engine
        classes = state.labels.classes
        self._class_indices = classes and {label: index for index, label in enumerate(classes)}

    def __repr__(self) -> str:
        return f"Aggregator({self.loss!r}, generator={self.generator!r}, rule={self.rule!r})"

    @property
    def loss(self) -> losses.Loss:
        """The loss, as an object."""
        return self._state.config.loss

    @property
    def generator(self) -> generators.Generator:
        """The generator, as an object."""
        return self._state.config.generator

    @property
    def rule(self) -> rules.Rule:
        """The rule, as an object."""
        return self._state.config.rule

    @property
    def experts(self) -> tuple[Hashable, ...] | None:
        """The experts' names in the order of `weights`, if they have names."""
        return self._state.labels.experts

    @property
    def classes(self) -> tuple[Hashable, ...] | None:
        """The classes' labels in the order of a prediction, if they have labels."""
        return self._state.labels.classes

    @property
    def rounds(self) -> int:
        """The rounds learned from: those with an outcome and an expert awake."""
        return 0 if self._state.engine is None else self._state.engine.count_learned_rounds()

    @property
    def weights(self) -> FloatArray:
        """The next round's weights if all are awake; experts × levels if each level has its own.

        For classes under `Auto` and `LogLinear`, they are the experts' shares of the influence on
        the prediction, which is not a weighted mean. See `explain_pools`.
        """
        weights = self._state.require_engine().compute_weights()
        return weights.reshape(self._state.config.get_weight_shape(-1))

    @overload
    def predict(
        self, forecasts: NDArray[Any], *, awake: Any = None, round_id: _RoundId | None = None
    ) -> FloatArray: ...
    @overload
    def predict(
        self,
        forecasts: Sequence[float] | Mapping[Any, float],
        *,
        awake: Any = None,
        round_id: _RoundId | None = None,
    ) -> float: ...
    @overload
    def predict(
        self,
        forecasts: Sequence[Sequence[float]],
        *,
        awake: Any = None,
        round_id: _RoundId | None = None,
    ) -> FloatArray: ...
    @overload
    def predict(
        self, forecasts: object, *, awake: Any = None, round_id: _RoundId | None = None
    ) -> Any: ...
    def predict(
        self, forecasts: Any, *, awake: Any = None, round_id: _RoundId | None = None
    ) -> Any:
        """Return the prediction for one round, and record it for `update`. It changes no weight.

        Args:
            forecasts: One entry or row per expert, or a dict or frame by name.
            awake: Each expert's activation from 0 to 1, by which its weight is multiplied.
            round_id: An integer or a string that identifies this round in `update`. It replaces an
                outstanding prediction with the same id.
        """
        if (awake is None or type(awake) is ndarray) and self._engine is not None:
            try:
                x = (
                    forecasts
                    if type(forecasts) is ndarray
                    else self._convert_plain_round(forecasts)
                )
                return self._engine.predict(x, awake, round_id)
            except _FAST_PATH_ERRORS:
                pass
        return self._predict_aligned(forecasts, awake, round_id)

    def _predict_aligned(self, forecasts: Any, awake: Any, round_id: _RoundId | None) -> Any:
        """The general path. Inside `predict`, its closure would slow down the fast path."""

        def predict(engine: _native.Engine, aligned: AlignedForecasts, awake: _Awake) -> Any:
            prediction = engine.predict(aligned.forecasts, awake, round_id)
            # New experts join only in an update, so their engine is temporary.
            if self._state.engine is not None and engine is not self._state.engine:
                copy_issued_records(engine, self._state.engine)
                self._state = self._state._replace(reserved_experts=aligned.labels.experts or ())
            return aligned.format_output(prediction)

        return self._run_aligned(forecasts, awake, predict, commits=False)

    def update(
        self,
        forecasts: Any,
        outcome: Any = ...,
        prediction: Any = None,
        *,
        awake: Any = None,
        round_id: _RoundId | None = None,
    ) -> None:
        """Learn one round's outcome, which is scored on the prediction that was issued for it.

        Without `round_id`, that is the oldest outstanding prediction for these forecasts, which may
        have been rounded since. If there is none, it is the prediction under the current weights.

        Args:
            forecasts, awake: As they were passed to `predict`.
            outcome: A number or a class. With NaN or None, the round ends and nothing is learned.
                Log densities need none.
            prediction: What was issued, if it was changed after `predict` or came from elsewhere.
            round_id: The id that was passed to `predict`. An unknown id raises `ValueError`.
        """
        if (awake is None or type(awake) is ndarray) and self._engine is not None:
            try:
                x = (
                    forecasts
                    if type(forecasts) is ndarray
                    else self._convert_plain_round(forecasts)
                )
                y = outcome if self._class_indices is None else self._class_indices[outcome]
                return self._engine.update(x, y, prediction, awake, round_id)
            except _FAST_PATH_ERRORS:
                pass
        return self._update_aligned(forecasts, outcome, prediction, awake, round_id)

    def _update_aligned(
        self, forecasts: Any, outcome: Any, prediction: Any, awake: Any, round_id: _RoundId | None
    ) -> None:
        """The general path. Inside `update`, its closure would slow down the fast path."""
        if outcome is ... and self.loss.kind != "density":
            raise TypeError(f"update requires outcome under {self.loss.name} loss")
        has_outcome = outcome is not ... and (outcome is not None or self.loss.kind != "density")

        def update(engine: _native.Engine, aligned: AlignedForecasts, awake: _Awake) -> None:
            labels, round_index = aligned.labels, engine.count_learned_rounds()
            y = labels.encode_outcome(outcome, round_index) if has_outcome else 0.0
            issued = labels.encode_prediction(self.loss, prediction)
            engine.update(aligned.forecasts, y, issued, awake, round_id)

        return self._run_aligned(forecasts, awake, update)

    def discard(self, round_id: _RoundId) -> None:
        """Delete the record of a prediction whose outcome will never come.

        Args:
            round_id: The id that was passed to `predict`. An unknown id raises `ValueError`.
        """
        with self._acquire_lock():
            self._state.require_engine().discard(round_id)

    def pseudo_prediction(self, forecasts: Any, *, awake: Any = None) -> FloatArray:
        """Return AA's ψ in loss units: one entry per class, or per end of the interval.

        Args:
            forecasts, awake: As in `predict`.
        """

        def compute(engine: _native.Engine, aligned: AlignedForecasts, awake: _Awake) -> FloatArray:
            return engine.compute_pseudo_prediction(aligned.forecasts, awake)

        return self._run_aligned(forecasts, awake, compute, commits=False)

    @overload
    def run(
        self,
        forecasts: NDArray[Any] | Sequence[Sequence[Any]],
        outcomes: Any = None,
        *,
        delay: ArrayLike = 0,
        awake: Any = None,
        keep_weights: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Run[FloatArray]: ...
    @overload
    def run(
        self,
        forecasts: object,
        outcomes: Any = None,
        *,
        delay: ArrayLike = 0,
        awake: Any = None,
        keep_weights: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Run[Any]: ...
    def run(
        self,
        forecasts: Any,
        outcomes: Any = None,
        *,
        delay: ArrayLike = 0,
        awake: Any = None,
        keep_weights: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Run[Any]:
        """Predict and learn every round in turn, from the current state.

        Ctrl-C stops it and leaves the state as it was before the call.

        Args:
            forecasts: Rounds × experts, with a last axis for classes, levels or a grid. Or a frame
                with a column for each expert; or a dict of each expert's array or frame.
            outcomes: One for each round, NaN where unknown. Log densities need none.
            delay: Round t has seen the outcomes up to t − 1 − delay; an array gives it by round,
                and an outcome that a later round has not seen is kept from earlier ones too. At
                the end all are learned, but a further delayed run uses them only when due.
            awake: Activations from 0 to 1, rounds × experts.
            keep_weights: Keep the weights of every round.
            progress: Called about every 50 ms, and at the end, with the number of rounds done.
        """
        if outcomes is None and self.loss.kind != "density":
            raise TypeError(f"run requires outcomes under {self.loss.name} loss")
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function or None, got {progress!r}")
        check_run_indexes(forecasts, outcomes, awake, delay)
        delays = validation.validate_delay(delay)
        # An empty list has no sizes, so it must not fix those of this aggregator.
        if isinstance(forecasts, list | tuple) and not forecasts:
            empty = np.empty((0, *self._state.get_round_shape()))
            return copy.copy(self).run(empty, outcomes, delay=delay, keep_weights=keep_weights)

        def run(engine: _native.Engine, aligned: AlignedForecasts, awake: _Awake) -> Run[Any]:
            config, x = self._state.config, aligned.forecasts
            round_count, expert_count, *axis = x.shape
            shape = (round_count, *config.get_weight_shape(expert_count)) if keep_weights else ()
            if math.prod(shape) > MAX_KEPT_WEIGHT_COUNT:
                raise ValueError(
                    f"keep_weights would keep an array of shape {shape}, above the limit of "
                    f"{MAX_KEPT_WEIGHT_COUNT} weights; split the rounds over several runs"
                )
            y = (
                np.broadcast_to(0.0, round_count)
                if outcomes is None
                else aligned.encode_outcomes(outcomes)
            )
            if y.shape == (expert_count,) != (round_count,):
                raise ValueError(
                    f"there are {expert_count} outcomes, but forecasts of shape {x.shape}. "
                    "Rounds come first: use np.stack(forecasts, axis=1), or a dict by expert"
                )
            if awake is not None and awake.ndim == 1:
                awake = np.broadcast_to(awake, (round_count, len(awake)))
            # An engine that this call has created is dropped if the call fails.
            can_roll_back = engine is self._state.engine
            result = engine.run(
                x, y, delays, awake, keep_weights, can_roll_back, self._threads, progress
            )
            return Run(
                aligned.format_output(result["predictions"].reshape(round_count, *axis)),
                result["losses"],
                result["c"] if config.rule.has_c else None,
                result["weights"].reshape(shape) if keep_weights else None,
                aligned.labels.experts,
                config,
                CostTotals(**result["totals"]),
                result["bound_summary"],
                result["all_asleep_count"],
                result["clipped_counts"],
            )

        return self._run_aligned(forecasts, awake, run, one_round=False)

    def certificate(self) -> Certificate:
        """Return the guarantee for all the rounds learned so far."""
        totals, bound_summary = self._state.require_engine().get_totals()
        return Certificate.of(self.generator, self.experts, CostTotals(**totals), bound_summary)

    def explain_pools(self) -> ClassPools:
        """Return the share of each pool of class probabilities, and the learned exponents."""
        if self.loss.kind != "class":
            raise ValueError(
                f"explain_pools requires a loss on class probabilities, got loss={self.loss.name!r}"
            )
        with self._acquire_lock():
            return ClassPools.from_state(*self._state.export_rule_state())

    def add_expert(self, name: Hashable) -> None:
        """Append an expert, whose prior is the mean of the others' priors.

        Args:
            name: A name that no expert has yet.
        """
        with self._acquire_lock():
            state = self._state
            known = state.labels.experts or range(0 if state.prior is None else len(state.prior))
            labels = state.labels._replace(experts=validate_names("experts", [*known, name]))
            self._commit(state.with_labels(labels))

    def pool(self, components: Sequence[Any]) -> LinearPool:
        """Return the linear pool of the experts' distributions, under the next round's weights.

        Args:
            components: One SciPy distribution per expert.
        """
        from quasisum.density import LinearPool

        has_no_experts = self._state.prior is None and self.experts is None
        return LinearPool(
            components,
            np.full(len(components), 1 / len(components)) if has_no_experts else self.weights,
        )

    def _convert_plain_round(self, forecasts: Any) -> NDArray[Any]:
        """Convert a list, or a dict or series of all experts. Raise if names must be aligned."""
        if type(forecasts) is dict and len(forecasts) == len(self.experts or ()):
            forecasts = [forecasts[name] for name in self.experts or ()]
        if type(forecasts) is not list:
            if forecasts.dtype != np.float64 or tuple(forecasts.keys()) != self.experts:
                raise TypeError
            return np.asarray(forecasts)
        plain = np.array(forecasts)
        if plain.ndim > 1 and any(map(is_named_row, forecasts)):
            raise TypeError
        return plain

    @contextlib.contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        """Do not wait for another thread, since the order of their rounds would be arbitrary."""
        if not self._lock.acquire(blocking=False):
            raise RuntimeError(
                "this aggregator is in use by another call; give each thread its own"
            )
        try:
            self._engine = None
            yield
        finally:
            self._engine = self._state.engine
            self._lock.release()

    def _run_aligned[T](
        self,
        forecasts: Any,
        awake: Any,
        action: Callable[[_native.Engine, AlignedForecasts, _Awake], T],
        *,
        one_round: bool = True,
        commits: bool = True,
    ) -> T:
        """Align names, create or grow the engine, run `action`, and only then commit the state."""
        with self._acquire_lock():
            old_state = self._state
            aligned = old_state.align_forecasts(forecasts, one_round)
            state = old_state.with_labels(aligned.labels).with_engine(
                aligned.forecasts.shape, one_round
            )
            assert state.engine is not None
            activations = (
                None
                if awake is None
                else state.labels.align_activations(awake, one_round=one_round)
            )
            try:
                result = action(state.engine, aligned, activations)
            except _native.InputError as error:
                if state.labels.experts is None or error.expert is None:
                    raise
                name = state.labels.experts[error.expert]
                raise ValueError(
                    f"round {error.row}, expert {error.expert} ({name!r}): {error.reason}"
                ) from None
            if commits or old_state.engine is None:
                self._commit(state)
            return result

    def _export_state(self) -> tuple[Header, Arrays]:
        header, arrays = self._state.export_state()
        return {**header, "threads": self._threads}, arrays

    def _import_state(self, header: Header, arrays: Arrays) -> None:
        self._threads = validation.validate_thread_count(header["threads"])
        self._commit(AggregatorState.import_state(header, arrays))
