"""The panel that `hub.panel` returns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from quasisum._inputs import frames
from quasisum._storage.persistent import Arrays, Header
from quasisum.hub._parts import HubOptions, Part, PartRegistry, select_output_types
from quasisum.hub._task_ids import Target, TaskColumns
from quasisum.panel import Observed, Panel
from quasisum.results import Certificate


class HubPanel(Panel):
    """A `Panel` for a hub. Create it with `hub.panel`.

    It has one part for each output type and set of levels or categories. With one part, all its
    methods are those of `Panel`. With several, `weights`, `summary`, `experts` and `pending` cover
    them all, `settings`, `labels` and `schema` describe the first, and the methods that take a wide
    table raise `ValueError`.
    """

    _kind = "hub_panel"

    # The inherited attributes are the first part, so that the inherited methods apply to it.
    _output_type: str
    _targets: tuple[Target, ...]
    _other_parts: tuple[Part, ...]
    _options: HubOptions

    def __init__(self, registry: PartRegistry) -> None:
        super().__init__(registry.settings.config.loss)
        self._store_registry(registry)

    @property
    def parts(self) -> list[tuple[str, tuple[Target, ...], Panel]]:
        """For each part: its output type, its targets, and a copy of its panel."""
        parts = self._copy_registry().parts
        return [(part.output_type, part.targets, part.panel) for part in parts]

    @property
    def experts(self) -> tuple[str, ...]:
        """The models seen so far."""
        others = [name for part in self._other_parts for name in part.panel.experts]
        return tuple(dict.fromkeys([*super().experts, *others]))

    @property
    def pending(self) -> int:
        """The number of forecasts that have no outcome yet."""
        return super().pending + sum(part.panel.pending for part in self._other_parts)

    def fresh(self) -> Self:
        """Return a panel with the same settings and parts, and no history."""
        registry = self._copy_registry()
        registry.parts = [part._replace(panel=part.panel.fresh()) for part in registry.parts]
        return type(self)(registry)

    def backtest(self, *args: Any, **kwargs: Any) -> Any:
        """As `Panel.backtest`, on a table from `hub.to_wide`.

        Args:
            args, kwargs: The arguments of `Panel.backtest`.
        """
        self._require_one_part("hub.backtest")
        return super().backtest(*args, **kwargs)

    def issue(self, *args: Any, **kwargs: Any) -> Any:
        """As `Panel.issue`, on a table from `hub.to_wide`.

        Args:
            args, kwargs: The arguments of `Panel.issue`.
        """
        self._require_one_part("hub.issue")
        return super().issue(*args, **kwargs)

    def observe(self, frame: Any) -> Observed:
        """As `Panel.observe`.

        Args:
            frame: The series, time and target of the outcomes.
        """
        self._require_one_part("hub.observe")
        return super().observe(frame)

    def certificate(self) -> Certificate:
        """As `Panel.certificate`. Losses of different parts cannot be added."""
        self._require_one_part("certificate() on each panel in .parts")
        return super().certificate()

    def weights(self, *, backend: str | None = None) -> Any:
        """As `Panel.weights`. With several parts, the first column is `output_type`.

        Args:
            backend: "pandas", "polars" or "pyarrow"; by default that of the last frame.
        """
        return self._concatenate_reports(lambda panel: panel.weights(backend=backend))

    def summary(self, *, per_group: bool = False, backend: str | None = None) -> Any:
        """As `Panel.summary`. With several parts, `output_type` and the targets identify each.

        Args:
            per_group: Repeat the table for each set of weights, after the `by` columns.
            backend: As for `weights`.
        """
        return self._concatenate_reports(
            lambda panel: panel.summary(per_group=per_group, backend=backend)
        )

    def __repr__(self) -> str:
        return "\n".join(repr(part.panel) for part in self._copy_registry().parts)

    def _require_one_part(self, alternative: str) -> None:
        if self._other_parts:
            raise ValueError(
                f"the panel has {len(self._other_parts) + 1} parts, one for each output type and "
                f"set of levels or categories; call {alternative} instead"
            )

    def _concatenate_reports(self, build_report: Callable[[Panel], Any]) -> Any:
        parts, nw = self._copy_registry().parts, frames.import_narwhals()
        if len(parts) == 1:
            return build_report(parts[0].panel)
        target_ids, reports = TaskColumns.from_settings(self.settings).target_ids, []
        for part in [part for part in parts if part.panel.experts] or parts:
            report = frames.wrap_frame(build_report(part.panel))
            keys = {"output_type": part.output_type}
            for name, values in zip(target_ids, zip(*part.targets, strict=True), strict=False):
                if name not in report.columns:
                    keys[name] = ", ".join(dict.fromkeys(values))
            report = report.with_columns(**{name: nw.lit(value) for name, value in keys.items()})
            first = dict.fromkeys(["output_type", *target_ids, *report.columns])
            reports.append(report.select([name for name in first if name in report.columns]))
        # A key is text in a part where it has nulls, and may be numeric in another.
        schemas = [report.schema for report in reports]
        text_names = {name for schema in schemas for name in schema if schema[name] == nw.String}
        reports = [
            report.with_columns(nw.col(n).cast(nw.String) for n in text_names if n in schema)
            for report, schema in zip(reports, schemas, strict=True)
        ]
        return nw.maybe_reset_index(nw.concat(reports, how="diagonal")).to_native()

    def _copy_registry(self) -> PartRegistry:
        """Return the parts as plain panels, which can be updated without changing this one."""
        parts = [Part(self, self._output_type, self._targets), *self._other_parts]
        copies = []
        for part in parts:
            panel = Panel(part.panel.settings.config.loss)
            _copy_attributes(part.panel, panel, names=vars(panel))
            # A part counts as saved if the whole panel is.
            panel._tokens = self._tokens
            copies.append(part._replace(panel=panel))
        return PartRegistry(copies, self._options, is_extensible=True)

    def _store_registry(self, registry: PartRegistry) -> None:
        (first_panel, self._output_type, self._targets), *other_parts = registry.parts
        _copy_attributes(first_panel, self, names=vars(first_panel))
        self._other_parts, self._options = tuple(other_parts), registry.options

    def _export_state(self) -> tuple[Header, Arrays]:
        part_headers: list[Header] = []
        arrays: Arrays = {}
        for index, (panel, output_type, targets) in enumerate(self._copy_registry().parts):
            header, part_arrays = panel._export_state()
            part_headers.append({"output_type": output_type, "targets": targets, "panel": header})
            arrays |= {f"part{index}.{name}": array for name, array in part_arrays.items()}
        return {"options": self._options.to_json(), "parts": part_headers}, arrays

    def _import_state(self, header: Header, arrays: Arrays) -> None:
        parts = []
        for index, saved in enumerate(header["parts"]):
            prefix, panel = f"part{index}.", Panel("square")
            part_arrays = {
                name.removeprefix(prefix): array
                for name, array in arrays.items()
                if name.startswith(prefix)
            }
            panel._import_state(saved["panel"], part_arrays)
            parts.append(Part(panel, saved["output_type"], tuple(map(tuple, saved["targets"]))))
        options = HubOptions.from_json(header["options"])
        self._store_registry(PartRegistry(parts, options, is_extensible=True))


@contextmanager
def update_parts(panel: Panel, output_types: list[str]) -> Iterator[PartRegistry]:
    """Yield the parts of any panel. A `HubPanel` changes only if the block succeeds.

    Args:
        panel: The panel. A plain `Panel` is its own single part.
        output_types: Those of the model output, or an empty list for target data alone.
    """
    if isinstance(panel, HubPanel):
        with panel._lock:
            registry = panel._copy_registry()
            yield registry
            panel._store_registry(registry)
    else:
        loss = validate_panel(panel).settings.config.loss
        part = Part(panel, select_output_types(loss, output_types)[0])
        options = HubOptions(None, {part.output_type: loss}, panel.settings.classes)
        yield PartRegistry([part], options, is_extensible=False)


def validate_panel(panel: object) -> Panel:
    if not isinstance(panel, Panel):
        raise TypeError(f"panel must be a Panel, got {type(panel).__name__}; call hub.panel")
    return panel


def _copy_attributes(source: Panel, destination: Panel, names: dict[str, Any]) -> None:
    """Share a panel's settings and state, which are immutable, but not its lock or its files."""
    for name in names.keys() - {"_lock", "_tokens"}:
        setattr(destination, name, getattr(source, name))
