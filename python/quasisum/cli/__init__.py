"""The `quasisum` command."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from quasisum._utils.imports import import_optional
from quasisum.cli._arguments import build_parser
from quasisum.cli._diagnostics import print_diagnostic

__all__ = ["main"]

# Shells report 128 plus the number of the signal.
_SIGINT_STATUS, _SIGPIPE_STATUS = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status.

    Args:
        argv: The arguments after the program name; by default those of this process.
    """
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: print_diagnostic("warning", message)
            if args.command != "demo":
                for library in ("polars", "narwhals"):
                    import_optional(library, extra="cli")
            # Imported late, so that --help and the demo start quickly and need only NumPy.
            module_name, function_name = args.handler
            getattr(importlib.import_module(f"quasisum.cli.{module_name}"), function_name)(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # As after `| head`. The flush at exit would raise the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_STATUS
    except KeyboardInterrupt:
        print_diagnostic("error", "interrupted")
        return _SIGINT_STATUS
    except (ValueError, TypeError, OSError, ImportError, RuntimeError, MemoryError) as error:
        print_diagnostic("error", error)
        return 1
    return 0
