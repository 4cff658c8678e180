"""The commands and their options."""

import argparse
import io
import textwrap
from typing import Any, NoReturn

import quasisum
from quasisum.cli._option_values import list_choices
from quasisum.generators import Generator
from quasisum.losses import Loss
from quasisum.rules import Rule

_RUN_DESCRIPTION = """\
Replay a table of forecasts, and combine each row with weights learned from earlier outcomes.

Each numeric column is an expert, unless it is an id, a time or a row number. Quantiles and
classes take a column for each model and level or class (ets_0.1, forest_rain). The summary
reports how every column was used. A table with times and no cutoff column needs --steps-ahead.

examples:
  quasisum run load.csv --target load --steps-ahead 1 --out combined.csv --report report.html
  quasisum run load.csv --target load --steps-ahead 5 --rule boa:forget=0.02
  quasisum run rain.csv --target weather --loss log --generator power:2 --rule aa:eta=0.5
  quasisum run sales.parquet --target y --id store --cutoff made --loss pinball:0.1,0.5,0.9"""

_ISSUE_DESCRIPTION = """\
Combine new forecasts, and store them until `quasisum observe` provides their outcomes.

The first job needs --target, and creates the state file; so does `quasisum run --state`. Later
jobs take their settings from that file. Repeating a job gives the same table and counts once,
until a later job has learned its outcomes; after that its rows can no longer be combined.

example:
  quasisum observe outcomes.csv --state job.npz
  quasisum issue forecasts.csv --state job.npz --out combined.csv"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter_class = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter_class, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"quasisum: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="quasisum",
        description="Combine forecasts online, nearly as well as the best of them.",
        epilog="Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"quasisum {quasisum.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def add_command(name: str, module_name: str, summary: str, usage: str) -> _Parser:
        command = commands.add_parser(
            name,
            help=summary,
            usage=f"%(prog)s {usage}[options]",
            description=f"{summary[0].upper()}{summary[1:]}.",
        )
        command.set_defaults(handler=(module_name, f"execute_{name}"))
        command.add_argument("--json", action="store_true", help="print the summary as JSON")
        return command

    demo = add_command("demo", "_demo", "compare five generators on simulated forecasts", "")
    demo.add_argument("--rounds", type=_parse_count, default=2000, help="days (default: 2000)")
    demo.add_argument("--seed", type=_parse_count, default=0, help="the random seed (default: 0)")

    usage = "FILE --target COLUMN "
    _configure_run(add_command("run", "_run", "combine the forecasts in a table", usage))
    usage = "FILE --state FILE "
    _configure_issue(add_command("issue", "_daily", "daily job: combine new forecasts", usage))
    observe = add_command("observe", "_daily", "daily job: learn from outcomes", usage)
    _add_state_option(observe)
    _add_input_options(observe)
    summary = "daily job: show settings, losses and weights"
    _add_state_option(add_command("status", "_daily", summary, "--state FILE "))
    return parser


def _configure_run(command: _Parser) -> None:
    command.description, command.epilog = _RUN_DESCRIPTION, _format_choices()
    command.set_defaults(as_of=None, join=False)
    add = command.add_argument
    add("--out", metavar="FILE", help="the table with `combined`: .csv, .tsv, .parquet, .xlsx or -")
    add("--weights", action="store_true", help="add each row's weights to the table")
    add("--losses", action="store_true", help="add each row's loss to the table")
    add("--report", metavar="FILE", help="write an HTML page with figures")
    add("--state", metavar="FILE", help="start a daily job in this new file")
    add("--overwrite", action="store_true", help="replace the --state file if it exists")
    _add_input_options(command)
    _add_column_options(command)
    _add_timing_options(command)
    _add_learning_options(command)


def _configure_issue(command: _Parser) -> None:
    command.description, command.epilog = _ISSUE_DESCRIPTION, _format_choices()
    _add_state_option(command)
    add = command.add_argument
    add("--out", metavar="FILE", help="the output table (default: standard output, unless --json)")
    add("--weights", action="store_true", help="add each row's weights to the table")
    add("--as-of", metavar="TIME", help="the cutoff, if no column holds it")
    add("--join", action="store_true", help="add new numeric columns as experts")
    add("--replace", action="store_true", help="replace issued rows whose outcome is not learned")
    _add_input_options(command)
    _add_column_options(command)
    _add_timing_options(command)
    _add_learning_options(command)


def _add_state_option(command: _Parser) -> None:
    command.add_argument("--state", metavar="FILE", required=True, help="the job's state file")


def _add_input_options(command: _Parser) -> None:
    add = command.add_argument_group("input").add_argument
    add("file", metavar="FILE", help="a CSV, .xlsx or .parquet table, or - for standard input")
    add("--format", metavar="SUFFIX", help="in place of the file's suffix: csv.gz, xlsx, parquet")
    add("--encoding", type=_parse_codec, default="utf-8", metavar="CODEC", help="default: utf-8")
    add("--separator", type=_parse_separator, metavar="CHAR", help="default: , ; | or tab")
    add("--decimal", choices=[".", ","], metavar="MARK", help=". or , (default: from the cells)")
    add("--date-format", metavar="FORMAT", help="for ambiguous dates, such as %%d/%%m/%%Y")
    add("--skip-rows", type=_parse_count, metavar="N", help="lines above the header")
    add("--skip-footer", type=_parse_count, metavar="N", help="lines below the table")
    add("--sheet", metavar="NAME", help="the worksheet (default: the one with the target)")


def _add_column_options(command: _Parser) -> None:
    description = "Lists are separated by commas. --id, --time, --cutoff and --by also take `none`."
    add = command.add_argument_group("columns", description).add_argument
    as_list: dict[str, Any] = {"type": _split_names, "action": "extend", "metavar": "LIST"}
    add("--target", metavar="COLUMN", help="the outcome; empty where it is not known")
    add("--experts", **as_list, help="the models to combine (default: the numeric columns)")
    add("--exclude", **as_list, help="columns or models that are not experts")
    add("--id", **as_list, help="the columns that identify a series (default: unique_id)")
    add("--time", metavar="COLUMN", help="the time forecast (default: ds, or the dates)")
    add("--cutoff", metavar="COLUMN", help="when each forecast was made (default: cutoff)")
    add("--horizon", metavar="COLUMN", help="how many steps ahead it is (default: horizon)")
    add("--by", **as_list, help="independent groups that each share one set of weights")
    add("--classes", **as_list, help="all the classes (default: from the table)")
    add("--output-column", metavar="NAME", help="the added column (default: combined)")


def _add_timing_options(command: _Parser) -> None:
    group = command.add_argument_group("timing")
    as_count: dict[str, Any] = {"type": _parse_count, "metavar": "N"}
    add = group.add_mutually_exclusive_group().add_argument
    add("--steps-ahead", **as_count, help="each forecast was made N rows of its series earlier")
    add("--delay", **as_count, help="outcomes arrive N rows late; equals --steps-ahead N+1")
    add = group.add_argument
    add("--lag", metavar="DURATION", help="the reporting lag of an outcome: 12h, 2d, 1w, 1mo, 3")
    add("--expire", metavar="DURATION", help="how long a daily job waits for an overdue outcome")
    add("--revision-window", **as_count, help="cutoffs for which a learned outcome can be revised")


def _add_learning_options(command: _Parser) -> None:
    add = command.add_argument_group("learning").add_argument
    add("--loss", help="how forecasts are scored (default: square)")
    add("--generator", help="how losses are aggregated (default: sum)")
    add("--rule", help="how weights are learned (default: auto)")
    add("--prior", type=_split_names, metavar="LIST", help="the initial weights, such as a=3,b=1")
    add("--threads", type=_parse_count, metavar="N", help="default: all cores")


def _format_choices() -> str:
    lines = ["Settings follow a colon, and the first needs no name. They are shown with defaults;"]
    lines.append("a rate of `none` tunes itself.")
    for family in (Loss, Generator, Rule):
        lines += ["", f"--{family.__name__.lower()}"]
        lines += textwrap.wrap(
            "   ".join(list_choices(family)), 88, initial_indent="  ", subsequent_indent="  "
        )
    return "\n".join(lines)


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**62:
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, got {text!r}")
    return int(text)


def _parse_codec(text: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(), text).encoding
    except LookupError:
        message = f"expected a text codec such as cp1252 or utf-16, got {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _parse_separator(text: str) -> str:
    separator = "\t" if text in ("tab", r"\t") else text
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one ASCII character or `tab`, got {text!r}")
    return separator
