"""Opens a state file as the class that wrote it."""

from typing import Any

from quasisum._storage.atomic_write import PathLike
from quasisum._storage.state_file import read_state
from quasisum.aggregator import Aggregator
from quasisum.hub import HubPanel
from quasisum.panel import Panel

_CLASSES_BY_KIND = {cls._kind: cls for cls in (Aggregator, Panel, HubPanel)}


def load(path: PathLike) -> Any:
    """Return the `Aggregator` or `Panel` that `save` wrote. It resumes exactly.

    `Aggregator.load` and `Panel.load` also check the class, and give type checkers its type.

    Args:
        path: The state file.
    """
    state_file = read_state(path)
    # An unknown kind is reported by `_restore`.
    return _CLASSES_BY_KIND.get(state_file.kind, Aggregator)._restore(state_file, path)
