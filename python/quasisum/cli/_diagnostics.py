"""Errors and warnings on standard error, with options in place of Python parameters."""

import re
import sys

from quasisum._utils.formatting import escape_control_characters
from quasisum.panel._columns.diagnostics import ColumnError, ColumnWarning, Problem

_SELECT_MODELS = (
    "pass each column that is no forecast to --exclude, or list the models in --experts"
)
_REMEDIES = {
    Problem.EQUALS_TARGET: _SELECT_MODELS,
    Problem.FAR_FROM_TARGET: _SELECT_MODELS,
    Problem.NOT_PROBABILITY: _SELECT_MODELS,
    Problem.MISSING_CLASS_COLUMNS: (
        "if each column is the probability of one of two classes, pass --classes NEGATIVE,POSITIVE"
    ),
    Problem.NEW_MODELS: "without --join, a job accepts no new models",
}
_PARAMETERS = "|".join(
    [
        *("id_col", "time_col", "cutoff_col", "horizon_col", "target_col", "output_col", "by"),
        *("experts", "classes", "prior", "threads", "steps_ahead", "lag", "expire"),
        *("revision_window", "replace", "overwrite"),
    ]
)
# The library writes a parameter as `name=` or `name=value`, or as the subject of its message.
# Quoted text comes from the user's table, and is matched only so that it is skipped.
_PARAMETER_PATTERN = re.compile(
    rf"(?<!\w)'[^']*'|^(?P<subject>{_PARAMETERS})(?= )"
    rf"|(?<= )(?P<keyword>{_PARAMETERS})=(?P<value>True|None|(?=[^\s,;.]))?"
)
_VALUE_TEXTS = {"None": " none", "": " "}


def print_diagnostic(severity: str, diagnostic: object) -> None:
    text = str(diagnostic) or type(diagnostic).__name__
    if isinstance(diagnostic, ColumnError | ColumnWarning) and diagnostic.problem in _REMEDIES:
        text = f"{diagnostic.description}; {_REMEDIES[diagnostic.problem]}"
    line = " ".join(name_options(text).split())
    print(f"quasisum: {severity}: {escape_control_characters(line)}", file=sys.stderr)


def name_options(message: str) -> str:
    """Return a message of the library with each parameter written as its option.

    >>> name_options("lag is negative in 'a lag=1'; pass steps_ahead=2, by= or cutoff_col=None")
    "--lag is negative in 'a lag=1'; pass --steps-ahead 2, --by or --cutoff none"
    """

    def format_option(match: re.Match[str]) -> str:
        if not (parameter := match["subject"] or match["keyword"]):
            return match[0]
        name = "output_column" if parameter == "output_col" else parameter.removesuffix("_col")
        return f"--{name.replace('_', '-')}{_VALUE_TEXTS.get(match['value'], '')}"

    return _PARAMETER_PATTERN.sub(format_option, message)
