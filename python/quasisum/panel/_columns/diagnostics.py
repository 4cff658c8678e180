"""Errors and warnings about columns, in a form that lets each front end word the remedy."""

from collections.abc import Iterable
from enum import StrEnum, auto


class Problem(StrEnum):
    """The cause of a `ColumnError` or a `ColumnWarning`."""

    EQUALS_TARGET = auto()
    FAR_FROM_TARGET = auto()
    NOT_PROBABILITY = auto()
    NO_MODELS = auto()
    MISSING_MODELS = auto()
    MISSING_CLASS_COLUMNS = auto()
    AMBIGUOUS_LEVELS = auto()
    UNKNOWN_CLASS = auto()
    OUTPUT_EXISTS = auto()
    UNREAD_COLUMNS = auto()
    NEW_MODELS = auto()


_SELECT_MODELS = "drop each column that is not a forecast, or list the models in experts="
_PYTHON_REMEDIES = {
    Problem.EQUALS_TARGET: _SELECT_MODELS,
    Problem.FAR_FROM_TARGET: _SELECT_MODELS,
    Problem.NOT_PROBABILITY: _SELECT_MODELS,
    Problem.NO_MODELS: "rename or convert the forecast columns, or list the models in experts=",
    Problem.MISSING_MODELS: "correct the names in experts=",
    Problem.MISSING_CLASS_COLUMNS: (
        "if each column is the probability of one of two classes, "
        "pass classes=(negative_class, positive_class)"
    ),
    Problem.AMBIGUOUS_LEVELS: "drop or rename one of them",
    Problem.UNKNOWN_CLASS: "pass classes= to list all the classes",
    Problem.OUTPUT_EXISTS: "drop it or choose output_col=",
    Problem.UNREAD_COLUMNS: "convert or rename them, or list the models in experts=",
    Problem.NEW_MODELS: "a panel with experts= accepts no new models",
}


class _ColumnDiagnostic(Exception):
    """A problem with the named columns. `description` mentions no parameter or option."""

    def __init__(self, problem: Problem, description: str, columns: Iterable[str] = ()) -> None:
        self.problem, self.description, self.columns = problem, description, tuple(columns)
        # Unpickling calls the class with `args`.
        super().__init__(problem, description, self.columns)

    def __str__(self) -> str:
        return f"{self.description}; {_PYTHON_REMEDIES[self.problem]}"


class ColumnError(_ColumnDiagnostic, ValueError):
    """The columns of a table cannot be read unambiguously."""


class ColumnWarning(_ColumnDiagnostic, UserWarning):
    """The columns of a table were read, but possibly not as intended."""
