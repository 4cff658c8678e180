"""An aggregator's state, and how it takes its sizes from the forecasts."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from quasisum import _native
from quasisum._definitions.base import Spec
from quasisum._engine.config import LearnerConfig, extend_prior
from quasisum._engine.engine_state import copy_with_new_experts, export_engine, import_engine
from quasisum._engine.state_layout import StateLayout
from quasisum._inputs.labels import AlignedForecasts, Labels, align_prior
from quasisum._storage.persistent import Arrays, Header
from quasisum._utils import validation
from quasisum._utils.validation import FloatArray

_AXIS_NAMES = {"class": ["classes"], "quantile": ["levels"], "cdf": ["grid points"]}


def _create_engine(config: LearnerConfig, prior: FloatArray, forecast_width: int) -> _native.Engine:
    spec = config.build_engine_spec(forecast_width, has_warmup=True)
    return _native.Engine(spec, config.loss.has_axis, prior)


class AggregatorState(NamedTuple):
    """Only the engine is mutated. A call that succeeds replaces the other fields."""

    config: LearnerConfig
    labels: Labels
    prior: FloatArray | None
    forecast_width: int = 1
    # None until the sizes are known.
    engine: _native.Engine | None = None
    # The names of the last prediction that had new ones. New experts join in this order, because an
    # issued record identifies its forecasts by position.
    reserved_experts: tuple[Hashable, ...] = ()

    def align_forecasts(self, forecasts: Any, one_round: bool) -> AlignedForecasts:
        loss, labels, started = self.config.loss, self.labels, self.engine is not None
        aligned = labels.align_forecasts(loss, forecasts, one_round=one_round, started=started)
        if self.reserved_experts and aligned.labels.experts != labels.experts:
            experts = tuple(dict.fromkeys((*(labels.experts or ()), *self.reserved_experts)))
            labels = labels._replace(experts=experts)
            aligned = labels.align_forecasts(loss, forecasts, one_round=one_round, started=started)
        return aligned

    def with_engine(self, shape: tuple[int, ...], one_round: bool) -> AggregatorState:
        """Return the state with an engine for forecasts of this shape."""
        loss, labels = self.config.loss, self.labels
        has_axis = loss.has_axis
        if len(shape) != 2 - one_round + has_axis or 0 in shape[not one_round :]:
            axes = ["rounds"] * (not one_round) + ["experts"] + _AXIS_NAMES.get(loss.kind, [])
            raise ValueError(
                f"forecasts under {loss.name} loss must be {' × '.join(axes)}, got shape {shape}"
            )
        expert_count, width = shape[not one_round], shape[-1] if has_axis else 1
        for axis_name, count, known in [
            ("experts", expert_count, labels.experts or self.prior),
            ("classes", width, labels.classes),
        ]:
            if known is not None and len(known) != count:
                raise ValueError(f"forecasts have {count} {axis_name}, but there are {len(known)}")
        if self.engine is not None:
            return self
        prior = np.full(expert_count, 1 / expert_count) if self.prior is None else self.prior
        config = self.config.with_rule_spec(width)
        return AggregatorState(config, labels, prior, width, _create_engine(config, prior, width))

    def with_labels(self, labels: Labels) -> AggregatorState:
        """Return the state with these labels. New experts get a new engine."""
        if labels is self.labels:
            return self
        expert_count = len(labels.experts or ())
        if self.prior is None or expert_count <= len(self.prior):
            return self._replace(labels=labels)
        prior = validation.normalize_weights("prior", extend_prior(self.prior, expert_count))
        engine, width = None, self.forecast_width
        if self.engine is not None:
            engine = _create_engine(self.config, prior, width)
            copy_with_new_experts(self.engine, engine, expert_count - len(self.prior), width)
        return self._replace(labels=labels, prior=prior, engine=engine)

    def get_round_shape(self) -> tuple[int, ...]:
        """Return the shape of one round's forecasts, with the minimum for an unknown size."""
        loss, experts = self.config.loss, self.labels.experts or self.prior
        width = self.forecast_width if self.engine else len(self.labels.get_axis_labels(loss)) or 2
        return (1 if experts is None else len(experts), width)[: 1 + loss.has_axis]

    def require_engine(self) -> _native.Engine:
        """Return the engine, or a temporary one if only the number of experts is known."""
        if self.labels.experts is None and self.prior is None:
            raise ValueError("the experts are not known yet: pass forecasts, prior= or experts=")
        engine = self.engine or self.with_engine(self.get_round_shape(), True).engine
        assert engine is not None
        return engine

    def export_rule_state(self) -> tuple[Spec, dict[str, FloatArray]]:
        """Return the rule's spec and its named arrays, without the pending rounds."""
        engine = self.require_engine()
        spec = self.config.with_rule_spec(self.get_round_shape()[-1]).rule_spec
        assert spec is not None
        return spec, StateLayout(engine.describe_state()).split_states(engine.export_state())

    def export_state(self) -> tuple[Header, Arrays]:
        header: Header = {"config": self.config.to_json(), "forecast_width": self.forecast_width}
        header["reserved_experts"] = self.reserved_experts
        arrays: Arrays = {}
        if self.prior is not None:
            arrays["prior"] = self.prior
            if self.engine is not None:
                arrays |= export_engine(self.engine, len(self.prior), self.forecast_width)
        return header | self.labels._asdict(), arrays

    @classmethod
    def import_state(cls, header: Header, arrays: Arrays) -> AggregatorState:
        config, width = LearnerConfig.from_json(header["config"]), header["forecast_width"]
        labels, engine = Labels.from_json(header), None
        align_prior(labels.experts, arrays.get("prior"))
        if width != 1 and not config.loss.has_axis:
            raise ValueError(f"forecast_width must be 1 under {config.loss.name} loss, got {width}")
        if config.rule_spec is not None:
            engine = _create_engine(config, arrays["prior"], width)
            import_engine(engine, arrays, len(arrays["prior"]), width)
        reserved = Labels.from_json(header | {"experts": header["reserved_experts"]}).experts
        return cls(config, labels, arrays.get("prior"), width, engine, reserved or ())
