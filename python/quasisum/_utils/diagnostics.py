"""Warnings that are attributed to the user's code."""

import os
import warnings

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


def emit_warning(warning: str | Warning) -> None:
    """Warn at the innermost caller outside this package."""
    warnings.warn(warning, skip_file_prefixes=(_PACKAGE_DIRECTORY,), stacklevel=2)
