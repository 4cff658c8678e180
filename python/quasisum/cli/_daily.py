"""The daily job: `quasisum issue`, `observe` and `status`."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from quasisum._loading import load
from quasisum._storage import state_file
from quasisum._utils.formatting import format_names
from quasisum.cli import _job, _output, _table_io
from quasisum.cli._column_parsing import ColumnParser
from quasisum.cli._expert_selection import NOT_AN_EXPERT, classify_columns, select_experts
from quasisum.cli._job import Job
from quasisum.cli._key_inference import Keys
from quasisum.cli._option_values import is_none, parse_prior
from quasisum.cli._table import Table, find_column_name, fold_text, resolve_column_name, to_text
from quasisum.cli._table_io import has_state
from quasisum.panel import Observed, Panel
from quasisum.panel._columns.infer import Role

# Each failed attempt means that another job has saved, so this many jobs can run at once.
MAX_SAVE_ATTEMPTS = 50
_OUTCOME_COUNT_TEXTS = {
    "new": "new",
    "repeated": "repeated",
    "revised": "revised",
    "early": "stored until their forecast",
    "too_late": "revised after --revision-window",
    "ignored": "too old to match a forecast",
}


def execute_issue(args: Namespace) -> None:
    if args.out is None and not args.json:
        args.out = "-"
    _table_io.check_paths(args)
    is_new = not has_state(args.state) and (args.target or args.loss)
    expected_names = [args.target or "", args.time or ""]
    if not is_new:
        expected_names = Keys.from_panel(_load_panel(args.state)).columns
    table = _table_io.read_table(args, expected_names)
    _job.check_wide_format(table)

    def issue_forecasts() -> tuple[Panel, tuple[Job, pl.DataFrame, pl.DataFrame]]:
        if has_state(args.state) or not is_new:
            job = _resume_job(_load_panel(args.state), table, args)
        else:
            job = _job.create_job(table, args)
        result = job.panel.issue(
            job.frame,
            experts=job.selection.experts,
            replace=args.replace,
            keep_weights=args.weights,
        )
        added = job.get_added_columns(result)
        if not added[:, 0].count():
            raise ValueError("no row could be combined, so nothing was written")
        _warn_on_multiple_steps(job)
        return job.panel, (job, added, job.build_output(added, args.out or "-"))

    # The state is saved first: if the table cannot be written, repeating the job reproduces it.
    job, added, output = _update_state_file(args.state, issue_forecasts)
    if args.out:
        _table_io.write_table(output, table.raw_names, args.out)
    summary = _output.build_job_summary(job, added, as_of=args.as_of)
    if args.json:
        key_columns = {name: to_text(table[name]) for name in job.keys.columns}
        summary["forecasts"] = pl.DataFrame(key_columns | added.to_dict()).to_dicts()
    _output.print_summary(summary, args, include_losses=False)


def execute_observe(args: Namespace) -> None:
    table = _table_io.read_table(args, [_load_panel(args.state).settings.target_col])

    def observe_outcomes() -> tuple[Panel, tuple[Observed, int]]:
        panel = _load_panel(args.state)
        saved_keys, target = Keys.from_panel(panel), panel.settings.target_col
        # With a single series, outcomes need not name it.
        ids = tuple(name for name in saved_keys.ids if find_column_name(name, table.names))
        target_name = resolve_column_name(target, table.names, "the job's target")
        keys, spellings = _resolve_keys(Keys(ids, saved_keys.time, None, None), table)
        if not len(table):
            return panel, (Observed(), panel.pending)
        parser = ColumnParser(table, args, panel._metadata)
        columns = _job.parse_keys(parser, keys, keep_integers=not panel.schema.dated)
        columns = {name: columns[spelling] for name, spelling in spellings.items()}
        columns[target] = _job.parse_outcomes(parser, target_name, panel)
        panel._metadata |= parser.export_formats()
        return panel, (panel.observe(pl.DataFrame(columns)), panel.pending)

    counts, pending_count = _update_state_file(args.state, observe_outcomes)
    if args.json:
        print(_output.format_json({**counts._asdict(), "pending": pending_count}))
        return
    texts = (f"{getattr(counts, field)} {text}" for field, text in _OUTCOME_COUNT_TEXTS.items())
    print(f"outcomes: {', '.join(texts)}; forecasts without an outcome: {pending_count}")


def execute_status(args: Namespace) -> None:
    panel = _load_panel(args.state)
    _output.print_summary(_output.build_summary(panel, Keys.from_panel(panel)), args)


def _update_state_file[T](path: str, update: Callable[[], tuple[Panel, T]]) -> T:
    """Call `update` and save its panel; retry if another job has saved in the meantime."""
    for _ in range(MAX_SAVE_ATTEMPTS):
        panel, result = update()
        try:
            panel.save(path)
        except state_file.StaleStateError:
            continue
        return result
    raise RuntimeError(f"other jobs keep changing {path}, so this one saved nothing; repeat it")


def _load_panel(path: str) -> Panel:
    if not has_state(path):
        raise ValueError(
            f"there is no state file {path}; to start a job, pass --target to `quasisum issue`, "
            "or --state to `quasisum run`"
        )
    panel = load(path)
    if not isinstance(panel, Panel) or not panel.experts:
        raise ValueError(f"{path} is not a daily job, which is a Panel that has seen forecasts")
    return panel


def _resume_job(panel: Panel, table: Table, args: Namespace) -> Job:
    settings, saved_keys = panel.settings, Keys.from_panel(panel)
    _check_settings_unchanged(panel, table, args)
    cutoff = saved_keys.cutoff
    if args.as_of and cutoff is None:
        raise ValueError("this job was started without cutoffs, so --as-of has no meaning")
    if cutoff and not find_column_name(cutoff, table.names):
        if not args.as_of:
            raise ValueError(f"this job needs cutoffs: add a column {cutoff!r}, or pass --as-of")
        saved_keys = saved_keys._replace(cutoff=None)
    group_names = [name for name in settings.by or () if name != settings.horizon_col]
    keys, spellings = _resolve_keys(saved_keys, table, group_names)
    parser = ColumnParser(table, args, panel._metadata)
    columns = _job.parse_keys(
        parser,
        keys,
        [spellings[name] for name in group_names],
        as_of=(cutoff, args.as_of),
        keep_integers=not panel.schema.dated,
    )
    saved_names = {spelling: name for name, spelling in spellings.items()}
    columns = {saved_names.get(name, name): column for name, column in columns.items()}
    # A model may differ from the target only in letter case.
    target = find_column_name(
        settings.target_col, [n for n in table.names if n not in panel.experts]
    )
    other_names = [name for name in table.names if name not in saved_names and name != target]
    selection = select_experts(panel, columns, other_names, parser, args)
    job = Job(panel, table, keys, pl.DataFrame(columns | selection.numbers), selection)
    _warn_on_changed_models(job, parser, args)
    panel._metadata |= parser.export_formats()
    return job


def _resolve_keys(
    saved_keys: Keys, table: Table, group_names: Sequence[str] = ()
) -> tuple[Keys, dict[str, str]]:
    """Return a job's keys under the table's column names, and that name for each saved one."""
    spellings = {
        name: resolve_column_name(name, table.names, "a key of the job")
        for name in (*saved_keys.columns, *group_names)
    }
    time, cutoff, horizon = (None if name is None else spellings[name] for name in saved_keys[1:])
    return Keys(tuple(spellings[name] for name in saved_keys.ids), time, cutoff, horizon), spellings


def _warn_on_changed_models(job: Job, parser: ColumnParser, args: Namespace) -> None:
    models = job.panel.model_columns(job.frame, experts=job.selection.experts)
    if absent := [name for name in job.panel.experts if name not in models]:
        warnings.warn(f"no column for {format_names(absent)}, taken to be asleep", stacklevel=1)
    if args.experts or args.join:
        return
    unused = [n for n, reason in job.selection.exclusion_reasons.items() if reason == NOT_AN_EXPERT]
    reasons = classify_columns(job.panel, unused, parser)
    if new_names := [name for name, reason in reasons.items() if reason.role == Role.MODEL]:
        message = (
            f"{format_names(new_names)}: not among this job's experts; see --join and --exclude"
        )
        warnings.warn(message, stacklevel=1)


def _check_settings_unchanged(panel: Panel, table: Table, args: Namespace) -> None:
    """Options may repeat the saved settings, so that one command serves every day."""
    settings, keys = panel.settings, Keys.from_panel(panel)
    is_equal = {
        option: definition == getattr(settings.config, option)
        for option, definition in _job.parse_definitions(args, table.names).items()
    }
    timing = _job.parse_timing_options(args, has_dates=panel.schema.dated)
    prior = parse_prior(args.prior) if args.prior else None
    requested = Panel("square", prior=prior, **timing).settings
    for option in timing:
        value, saved_value = getattr(requested, option), getattr(settings, option)
        if option in ("lag", "expire"):
            is_equal[option] = saved_value is not None and value.is_equivalent(saved_value)
        else:
            is_equal[option] = value == (saved_value or int(option == "steps_ahead"))
    if prior:
        is_equal["prior"] = (requested.experts, requested.prior) == (
            settings.experts,
            settings.prior,
        )
    saved_names: dict[str, Any] = {
        "target": settings.target_col,
        "output_column": settings.output_col,
        "id": keys.ids,
        "time": keys.time,
        "cutoff": keys.cutoff,
        "horizon": keys.horizon,
        "by": (*keys.ids, settings.horizon_col) if settings.by is None else settings.by,
        "classes": settings.classes or panel.labels,
    }
    for option, saved in saved_names.items():
        if (names := getattr(args, option)) is not None:
            is_equal[option] = _fold_names(() if is_none(names) else names) == _fold_names(saved)
    if changed := [f"--{option.replace('_', '-')}" for option in is_equal if not is_equal[option]]:
        raise ValueError(
            f"{args.state} was started with another {' and '.join(changed)}; omit the option, or "
            "start a new state file (`quasisum status` shows the settings)"
        )


def _fold_names(names: str | Sequence[str] | None) -> list[str]:
    return [fold_text(name) for name in ([names] if isinstance(names, str) else names or ())]


def _warn_on_multiple_steps(job: Job) -> None:
    keys = Keys.from_panel(job.panel)
    series_count = job.frame.n_unique(pl.selectors.by_name(keys.ids)) if keys.ids else 1
    if not keys.cutoff and not job.panel.settings.steps_ahead and len(job.frame) > series_count:
        warnings.warn(
            "a series has several rows, each taken as one step ahead; if they were made together, "
            "start the job with --as-of or a cutoff column",
            stacklevel=1,
        )
