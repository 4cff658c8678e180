"""The summary of a command, as text or JSON."""

import json
import math
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from quasisum._utils.formatting import (
    MAX_DISPLAYED_EXPERTS,
    escape_control_characters,
    format_table,
)
from quasisum.cli._option_values import format_definition

# The demo imports this module, and must not need polars.
if TYPE_CHECKING:
    import polars as pl

    from quasisum.cli._job import Job
    from quasisum.cli._key_inference import Keys
    from quasisum.panel import Panel

type Summary = dict[str, Any]

_MAX_LISTED_NAMES = 30
_CLIPPED_COUNT_KEYS = ("clipped_forecasts", "clipped_outcomes")
_NON_EXPERT_ROW_COUNT = 3  # The header, the combination and the plain mean.


def format_json(value: Any) -> str:
    """Return strict JSON, which has no literals for NaN and infinity.

    >>> format_json(float("nan")), format_json(float("-inf"))
    ('null', '"-Infinity"')
    """
    constants = {"NaN": None, "Infinity": "Infinity", "-Infinity": "-Infinity"}
    return json.dumps(json.loads(json.dumps(value), parse_constant=constants.get), indent=2)


def build_summary(panel: Panel, keys: Keys, **details: Any) -> Summary:
    """Return the settings and results of a panel, under the keys of the JSON output."""
    settings, experts = panel.settings, panel.experts
    weights = panel.weights(backend="polars")[:, -len(experts) :].to_numpy().mean(axis=0).tolist()
    combined, baseline, *models = panel.summary(backend="polars").rows(named=True)
    certificate = panel.certificate()
    bound = {"learner": certificate.learner, "bound": certificate.bound}
    return {
        **{
            k: format_definition(getattr(settings.config, k)) for k in ("loss", "generator", "rule")
        },
        "target": settings.target_col,
        **keys._asdict(),
        "steps_ahead": None if keys.cutoff or details.get("as_of") else settings.steps_ahead or 1,
        "lag": str(settings.lag) if settings.lag else None,
        "expire": None if settings.expire is None else str(settings.expire),
        "revision_window": settings.revision_window,
        "experts": experts,
        "labels": panel.labels,
        **details,
        "weight_sets": panel.schema.weight_sets,
        "scored": combined["rounds"],
        "pending": panel.pending,
        "mean_loss": combined["mean_loss"],
        "plain_mean_loss": baseline["mean_loss"],
        **{key: combined[key] for key in _CLIPPED_COUNT_KEYS},
        "certificate": bound if certificate.bound is not None and combined["rounds"] else None,
        "models": [model | {"weight": w} for model, w in zip(models, weights, strict=True)],
    }


def build_job_summary(job: Job, added: pl.DataFrame, **details: Any) -> Summary:
    """Return the result of `build_summary`, and how the job's table was read."""
    return build_summary(
        job.panel,
        job.keys,
        **details,
        kept=job.selection.exclusion_reasons,
        rows=len(job.table),
        uncombined=added[:, 0].null_count(),
    )


def format_settings(summary: Summary) -> dict[str, str]:
    """Return the lines that describe the settings and the columns, by caption."""
    timing = summary["time"] or "the table's order"
    if summary["cutoff"]:
        timing += f", forecast at {summary['cutoff']}"
    elif steps_ahead := summary["steps_ahead"]:
        timing += ", one step ahead" if steps_ahead == 1 else f", {steps_ahead} steps ahead"
    timing += f", lag {summary['lag']}" if summary["lag"] else ""
    names_by_reason = defaultdict(list)
    for name, reason in summary.get("kept", {}).items():
        names_by_reason[reason].append(name or "the unnamed column")
    counts = [f"{summary['rows']:,} read"] if "rows" in summary else []
    counts += [f"{summary['scored']:,} scored"]
    for key, caption in [("pending", "without an outcome"), ("uncombined", "not combined")]:
        counts += [f"{summary[key]:,} {caption}"] if summary.get(key) else []
    set_count, certificate = summary["weight_sets"], summary["certificate"]
    lines = {
        "settings": "loss {loss}, generator {generator}, rule {rule}".format(**summary),
        "target": summary["target"],
        "experts": _format_truncated(summary["experts"]),
        "labels": _format_truncated(summary["labels"]),
        "kept": "; ".join(f"{_format_truncated(n)} ({r})" for r, n in names_by_reason.items()),
        "series": _format_truncated(summary["ids"]) or "one",
        "time": timing,
        "horizon": summary["horizon"],
        "rows": ", ".join(counts) + (f"; {set_count:,} sets of weights" if set_count > 1 else ""),
        "clipped": any(summary[key] for key in _CLIPPED_COUNT_KEYS)
        and "{clipped_forecasts:,} forecasts, {clipped_outcomes:,} outcomes".format(**summary),
        "bound": certificate
        and "quasi-sum {learner:.6g} <= {bound:.6g}, proved".format(**certificate),
    }
    return {caption: line for caption, line in lines.items() if line}


def build_loss_table(summary: Summary) -> list[list[Any]]:
    """Return a header, the combination, the plain mean, and the experts from best to worst."""

    def compute_excess_loss(model: Summary) -> float:
        # Experts are awake in different rounds, so each is compared with the combination there.
        excess_loss: float = model["mean_loss"] - model["combined_loss"]
        return math.inf if math.isnan(excess_loss) else excess_loss

    mean_caption = "mean loss" if summary["generator"] == "sum" else "quasi-mean"
    return [
        ["", "rounds", mean_caption, "combined there", "weight"],
        ["combined", summary["scored"], summary["mean_loss"], "", ""],
        ["plain mean", summary["scored"], summary["plain_mean_loss"], "", ""],
        *(
            [m["model"], m["rounds"], m["mean_loss"], m["combined_loss"], f"{m['weight']:.4f}"]
            for m in sorted(summary["models"], key=compute_excess_loss)
        ),
    ]


def print_summary(summary: Summary, args: Namespace, *, include_losses: bool = True) -> None:
    if args.json:
        print(format_json(summary))
        return
    settings = format_settings(summary)
    lines = [f"{caption:9}{escape_control_characters(line)}" for caption, line in settings.items()]
    if include_losses:
        rows = build_loss_table(summary)[: _NON_EXPERT_ROW_COUNT + MAX_DISPLAYED_EXPERTS]
        lines += ["", format_table(rows)]
        if (omitted_count := len(summary["models"]) - MAX_DISPLAYED_EXPERTS) > 0:
            lines.append(f"... and {omitted_count:,} more experts; --json lists them all")
    print(*lines, sep="\n", file=sys.stderr if getattr(args, "out", None) == "-" else sys.stdout)


def _format_truncated(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
