"""Optional dependencies, imported on first use."""

import importlib
from typing import Any


def import_optional(module: str, *, extra: str) -> Any:
    """Import a module, or raise `ImportError` with the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this needs {module.partition('.')[0]}, which comes with the extra {extra!r}: "
            f'pip install "quasisum[{extra}]" (or ".[{extra}]" in a checkout)'
        ) from error
