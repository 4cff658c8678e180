"""A compatible loss, generator and rule, and the spec from which an engine is built."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from quasisum import generators, losses, rules
from quasisum._definitions.base import Spec
from quasisum._utils.validation import FloatArray

# Under a named rule, an expert that is missing in the first rounds has been asleep, as in the
# rule's formula. One that stays missing for this many rounds starts at its prior share instead.
WARMUP_ROUND_COUNT = 16


class LearnerConfig(NamedTuple):
    loss: losses.Loss
    generator: generators.Generator
    rule: rules.Rule
    # The rule with its defaults resolved. It is saved, so a state is not affected when they change.
    rule_spec: Spec | None = None

    @classmethod
    def from_arguments(
        cls, loss: losses.Loss | str, generator: generators.Generator | str, rule: rules.Rule | str
    ) -> Self:
        config = cls(losses.resolve(loss), generators.resolve(generator), rules.resolve(rule))
        config.rule._validate_support(config.loss, config.generator)
        return config

    def with_rule_spec(self, forecast_width: int) -> LearnerConfig:
        if self.rule_spec is not None:
            return self
        return _resolve_rule_spec(self.loss, self.generator, self.rule, forecast_width)

    def with_shared_weights(self, forecast_width: int) -> LearnerConfig:
        """Learn the rows that a cutoff brings as one round, unless the rule is already resolved."""
        if self.rule_spec is not None:
            return self
        rule_spec = self.rule._build_spec(self.loss, self.generator, forecast_width)
        return self._replace(rule_spec=rule_spec | {"learns_per_cutoff": True})

    def build_engine_spec(self, forecast_width: int, *, has_warmup: bool) -> Spec:
        """Return the settings of a native engine. An ensemble never has warm-up rounds."""
        rule_spec = self.with_rule_spec(forecast_width).rule_spec
        loss_specs = self.loss._build_level_specs()
        assert rule_spec is not None
        if len(loss_specs) not in (1, forecast_width):
            raise ValueError(
                f"forecasts must have one entry for each of {len(loss_specs)} levels, "
                f"got {forecast_width}"
            )
        has_warmup = has_warmup and rule_spec["name"] not in ("ensemble", "clipped")
        return {
            "losses": loss_specs,
            "generator": self.generator._build_spec(),
            "rule": rule_spec,
            "warmup_round_count": WARMUP_ROUND_COUNT if has_warmup else 0,
            "forecast_width": forecast_width,
            "learns_per_cutoff": rule_spec.get("learns_per_cutoff", False),
        }

    def get_weight_shape(self, expert_count: int) -> tuple[int, ...]:
        level_count = len(self.loss._build_level_specs())
        return (expert_count,) if level_count == 1 else (expert_count, level_count)

    def to_json(self) -> dict[str, Any]:
        return {
            "loss": self.loss.to_json(),
            "generator": self.generator.to_json(),
            "rule": self.rule.to_json(),
            "rule_spec": self.rule_spec,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(
            losses.Loss.from_json(data["loss"]),
            generators.Generator.from_json(data["generator"]),
            rules.Rule.from_json(data["rule"]),
            data["rule_spec"],
        )


@lru_cache(maxsize=64)
def _resolve_rule_spec(
    loss: losses.Loss, generator: generators.Generator, rule: rules.Rule, forecast_width: int
) -> LearnerConfig:
    return LearnerConfig(loss, generator, rule, rule._build_spec(loss, generator, forecast_width))


def extend_prior(prior: FloatArray, expert_count: int) -> FloatArray:
    """Return a prior for `expert_count` experts, in which each new one has the others' mean."""
    return np.append(prior, np.full(expert_count - len(prior), 1 / len(prior)))
