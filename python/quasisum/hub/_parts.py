"""One panel for each output type and set of labels, and the assignment of targets to them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from quasisum import losses
from quasisum._utils.formatting import format_class_label, format_names, format_number_label
from quasisum.hub._labels import normalize_label
from quasisum.hub._model_output import POINT_OUTPUT_TYPES, TaskGroup
from quasisum.hub._rounds import HorizonUnit
from quasisum.hub._task_ids import Target, TaskColumns
from quasisum.panel import Panel
from quasisum.panel._columns import aliases
from quasisum.panel._settings import Settings

_DEFAULT_LOSSES = {"pmf": "log", "mean": "square", "median": "absolute"}


class Part(NamedTuple):
    """A panel, and the targets and the output type that it combines."""

    panel: Panel
    output_type: str
    targets: tuple[Target, ...] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        """The levels or categories. Empty for point forecasts, or if they are not yet known."""
        settings = self.panel.settings
        if self.output_type == "quantile":
            return tuple(map(format_number_label, settings.config.loss.points))
        return self.panel.labels or tuple(map(format_class_label, settings.classes or ()))

    def configure_outcomes(self) -> None:
        """Make the panel match outcomes as the hubverse does, also if it predates those rules."""
        settings = self.panel.settings
        self.panel._configure_outcome_keys(
            optional_id_cols=TaskColumns.from_settings(settings).optional_ids,
            match_horizon=True,
            as_of_col=settings.as_of_col or aliases.VERSION_COLUMN_NAME,
        )

    def list_key_values(self, name: str) -> list[Any]:
        """Return the values of a key column among the forecasts that the panel remembers."""
        keys = {} if self.panel._state is None else self.panel._state.rows.keys
        return keys[name].values.tolist() if name in keys else []


@dataclass(frozen=True)
class HubOptions:
    """The arguments of `hub.panel` that differ between parts, or that `Panel` does not have."""

    horizon_unit: HorizonUnit | None = None
    loss_by_output_type: Mapping[str, losses.Loss] = field(default_factory=dict)
    classes: tuple[str, ...] | None = None
    # False if the model output has no column of target dates and `horizon_unit` is None.
    has_target_dates: bool = True

    @classmethod
    def validate(
        cls,
        groups: Sequence[TaskGroup],
        loss: losses.Loss | str | None,
        classes: Iterable[Any] | None,
        horizon_unit: Any,
    ) -> Self:
        """Check the arguments of `hub.panel` against the targets of its model output."""
        loss_by_output_type = {}
        if loss is not None:
            loss, present = losses.resolve(loss), [*dict.fromkeys(g.output_type for g in groups)]
            loss_by_output_type = dict.fromkeys(select_output_types(loss, present), loss)
        if "quantile" in loss_by_output_type:
            levels = map(format_number_label, loss_by_output_type["quantile"].points)
            given = {label for group in groups for label in group.label_shares}
            if absent := [level for level in levels if normalize_label(level) not in given]:
                raise ValueError(f"no model gives the levels {format_names(absent)} of loss")
        options = cls(
            None if horizon_unit is None else HorizonUnit.parse(horizon_unit),
            loss_by_output_type,
            None if classes is None else tuple(map(str, classes)),
        )
        if options.classes is not None and options.classes not in map(
            options.select_classes, groups
        ):
            categories = {k for group in groups if group.output_type == "pmf" for k in group.labels}
            raise ValueError(
                f"classes must include all categories of a 'pmf' target, got "
                f"[{format_names(options.classes)}] for [{format_names(sorted(categories))}]"
            )
        return options

    def select_loss(self, group: TaskGroup) -> losses.Loss:
        if group.output_type in self.loss_by_output_type:
            return self.loss_by_output_type[group.output_type]
        if group.output_type == "quantile":
            return losses.Pinball([float(label) for label in group.labels])
        return losses.resolve(_DEFAULT_LOSSES[group.output_type])

    def select_classes(self, group: TaskGroup) -> tuple[str, ...] | None:
        """Return `classes` if it includes the target's categories, and otherwise those."""
        if group.output_type != "pmf":
            return None
        is_covered = {*map(normalize_label, group.labels)} <= {
            *map(normalize_label, self.classes or ())
        }
        return self.classes if is_covered else group.labels

    def to_json(self) -> dict[str, Any]:
        loss_json = {name: loss.to_json() for name, loss in self.loss_by_output_type.items()}
        return vars(self) | {"loss_by_output_type": loss_json}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(
            saved["horizon_unit"] and HorizonUnit(*saved["horizon_unit"]),
            {
                name: losses.Loss.from_json(loss)
                for name, loss in saved["loss_by_output_type"].items()
            },
            saved["classes"] and tuple(saved["classes"]),
            saved["has_target_dates"],
        )


@dataclass
class PartRegistry:
    """The parts of a panel during one call. Only a `HubPanel` can store further parts."""

    parts: list[Part]
    options: HubOptions
    is_extensible: bool

    @property
    def settings(self) -> Settings:
        """The settings of the first part. The others differ only in their loss and classes."""
        return self.parts[0].panel.settings

    def assign_group(self, group: TaskGroup) -> int:
        """Return the index of the part that combines a target, after adding one if needed."""
        candidates = {
            index: part
            for index, part in enumerate(self.parts)
            if part.output_type == group.output_type
        }
        for index, part in candidates.items():
            if group.target in part.targets:
                return index
        if not (candidates or self.is_extensible):
            raise ValueError(
                f"the panel combines output_type {self.parts[0].output_type!r}, got "
                f"{group.output_type!r}; filter the rows, or create the panel with hub.panel"
            )
        new_part = self.create_part(group) if self.is_extensible else self.parts[0]
        labels = [*map(normalize_label, new_part.labels)]
        for index, part in candidates.items():
            if sorted(map(normalize_label, part.labels)) == sorted(labels):
                self.parts[index] = part._replace(targets=(*part.targets, group.target))
                return index
        self.parts.append(new_part)
        return len(self.parts) - 1

    def create_part(self, group: TaskGroup) -> Part:
        """Return a part for a target, with no history. It is not added to the registry."""
        config = self.settings.config
        panel = Panel(self.options.select_loss(group), generator=config.generator, rule=config.rule)
        classes = self.options.select_classes(group)
        panel._settings = replace(self.settings, config=panel.settings.config, classes=classes)
        return Part(panel, group.output_type, (group.target,))


def select_output_types(loss: losses.Loss, present: list[str]) -> list[str]:
    """Return the output types that a loss applies to. Raises if none of them is `present`."""
    is_pinball = isinstance(loss, losses.Pinball)
    if is_pinball and (loss.kind == "quantile" or "quantile" in present or not present):
        supported: tuple[str, ...] = ("quantile",)
    else:
        supported = {"class": ("pmf",), "point": POINT_OUTPUT_TYPES}.get(loss.kind, ())
    if not supported or (present and not set(supported) & set(present)):
        raise ValueError(
            f"{loss.name} loss does not apply to output_type {format_names(present)}; "
            "call hub.panel without loss= to get the default for each output type"
        )
    return [name for name in supported if name in present or not present]
