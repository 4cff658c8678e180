"""Atomic replacement of a file, optionally under a lock."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

LOCK_TIMEOUT_SECONDS = 30.0
_LOCK_POLL_INTERVAL_SECONDS = 0.005


@contextlib.contextmanager
def write_atomically(
    path: PathLike, check_existing: Callable[[], object] | None = None
) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    Args:
        path: The destination. A symbolic link is followed, and the file's mode is kept.
        check_existing: Called if the destination is a non-empty file, and may raise to keep it.
            A lock makes this check and the replacement one step.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        # A device or a pipe is written to, never replaced.
        yield Path(path)
        return
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary_path.open("xb") as file:
            yield temporary_path
            os.fsync(file.fileno())
        with _lock_file(target) if check_existing else contextlib.nullcontext():
            if target.exists():
                status = target.stat()
                # `mkstemp`, `touch` and `flock FILE` create empty files, which hold no data.
                if check_existing and status.st_size:
                    check_existing()
                temporary_path.chmod(status.st_mode)
            temporary_path.replace(target)
        _sync_directory(target.parent)
    except OSError as error:
        if error.errno:
            error.filename = os.fspath(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def _lock_file(target: Path) -> Iterator[None]:
    """Exclude other writers of `target`. Windows has no `flock`, so this does nothing there.

    The lock is on a separate file, because the caller may be running under `flock` on `target` or
    on its directory.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    lock_path = target.with_name(f".{target.name}.save-lock")
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with lock_path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The previous holder may have unlinked the file after it was opened here.
                is_locked = os.path.samestat(os.fstat(file.fileno()), lock_path.stat())
            except BlockingIOError, FileNotFoundError:
                is_locked = False
            if is_locked:
                try:
                    yield
                finally:
                    lock_path.unlink(missing_ok=True)
                return
        time.sleep(_LOCK_POLL_INTERVAL_SECONDS)
    raise TimeoutError(
        f"{target} was not saved, because another process has held the lock {lock_path} for "
        f"{LOCK_TIMEOUT_SECONDS:g} seconds; resume or end that process, then save again"
    )


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` durable. Windows cannot open a directory."""
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
