"""`quasisum run`: backtest a table."""

import contextlib
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import polars as pl

from quasisum._storage.atomic_write import write_atomically
from quasisum._storage.state_file import StaleStateError
from quasisum._utils.imports import import_optional
from quasisum.aggregator import MAX_KEPT_WEIGHT_COUNT
from quasisum.cli import _job, _output, _table_io
from quasisum.cli._key_inference import Keys
from quasisum.cli._time_parsing import convert_to_ticks

PROGRESS_BAR_DELAY_SECONDS = 0.5


def execute_run(args: Namespace) -> None:
    _check_options(args)
    table = _table_io.read_table(args, [args.target or ""])
    _job.check_wide_format(table)
    job = _job.create_job(table, args)
    keep_weights, keep_losses = args.weights or bool(args.report), args.losses or bool(args.report)
    if keep_weights and len(table) * len(job.selection.forecasts) > MAX_KEPT_WEIGHT_COUNT:
        raise ValueError(f"--weights and --report keep at most {MAX_KEPT_WEIGHT_COUNT:,} weights")
    with _show_progress(len(table)) as progress:
        result = job.panel.backtest(
            job.frame,
            experts=job.selection.experts,
            keep_weights=keep_weights,
            keep_losses=keep_losses,
            progress=progress,
        )
    added, output_name = job.get_added_columns(result), job.panel.settings.output_col
    summary = _output.build_job_summary(job, added, delay=(job.panel.settings.steps_ahead or 1) - 1)
    if summary["weight_sets"] >= len(table) > 1:
        message = "every row has weights of its own, so nothing was learned; see --id and --by"
        warnings.warn(message, stacklevel=1)
    elif not summary["scored"]:
        warnings.warn("no row has both a forecast and an outcome", stacklevel=1)

    weight_names = [name for name in added.columns if name.startswith(f"{output_name}_weight_")]
    if args.out:
        report_only_names = set() if args.weights else set(weight_names)
        if keep_losses and not args.losses:
            report_only_names.add(f"{output_name}_loss")
        requested = pl.DataFrame(
            [column for column in added if column.name not in report_only_names]
        )
        _table_io.write_table(job.build_output(requested, args.out), table.raw_names, args.out)
    if args.report:
        title = Path(_table_io.get_input_name(args)).name
        page = _render_report(title, job, result, len(weight_names), summary)
        with write_atomically(args.report) as path:
            path.write_text(page, encoding="utf-8")
    if args.state:
        try:
            job.panel.save(args.state, overwrite=args.overwrite)
        except StaleStateError:
            raise ValueError(f"another job created {args.state} during this run") from None
    _output.print_summary(summary, args)


def _check_options(args: Namespace) -> None:
    _table_io.check_paths(args)
    if args.overwrite and not args.state:
        raise ValueError("--overwrite applies to the state file, so it needs --state")
    if args.state and _table_io.has_state(args.state) and not args.overwrite:
        raise ValueError(
            f"{args.state} exists, and a run would discard its history; continue it with "
            "`quasisum observe` and `quasisum issue`, or pass --overwrite"
        )
    if (args.weights or args.losses) and not args.out:
        raise ValueError("--weights and --losses add columns to the table, so they need --out")
    if args.report:
        import_optional("matplotlib", extra="cli")


@contextlib.contextmanager
def _show_progress(row_count: int) -> Iterator[Callable[[int], object] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    tqdm = import_optional("tqdm", extra="cli").tqdm
    delay = PROGRESS_BAR_DELAY_SECONDS
    with tqdm(total=row_count, unit=" rows", unit_scale=True, delay=delay, leave=False) as bar:
        yield lambda processed_count: bar.update(processed_count - bar.n)


def _render_report(
    title: str, job: _job.Job, result: pl.DataFrame, weight_count: int, summary: _output.Summary
) -> str:
    from quasisum import report

    panel, settings, keys = job.panel, job.panel.settings, Keys.from_panel(job.panel)
    # A repeated row counts once.
    rows = result.unique(pl.selectors.by_name(keys.columns), keep="first", maintain_order=True)
    ticks = convert_to_ticks(rows[keys.time or ""])
    order = ticks.argsort(kind="stable")
    rows = rows[order]
    weights = rows[:, -weight_count:].to_numpy().reshape(len(rows), len(panel.experts), -1)
    return report.page(
        title,
        facts=_output.format_settings(summary),
        table=_output.build_loss_table(summary),
        experts=panel.experts,
        weights=weights.mean(axis=2),
        losses=rows[f"{settings.output_col}_loss"].to_numpy(),
        expert_losses=panel.model_losses(rows[:, : job.frame.width], experts=job.selection.experts),
        times=ticks[order],
        generator=settings.config.generator,
        certificate=panel.certificate(),
    )
