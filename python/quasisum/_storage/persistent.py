"""Saving, loading, pickling and copying, all through one exported state."""

import importlib
import os
from _thread import allocate_lock  # threading's own lock, without its import time
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from quasisum._storage.state_file import StateFile

Header = dict[str, Any]
Arrays = dict[str, NDArray[Any]]


class PersistentMixin:
    _kind: ClassVar[str]

    def __init__(self) -> None:
        self._lock = allocate_lock()
        # By resolved path: the file's token when this object last read or wrote it. Copies and
        # pickles inherit the tokens, so the first of them to save a file makes the others stale.
        self._tokens: dict[str, str] = {}

    def _export_state(self) -> tuple[Header, Arrays]:
        raise NotImplementedError

    def _import_state(self, header: Header, arrays: Arrays) -> None:
        raise NotImplementedError

    def _acquire_lock(self) -> AbstractContextManager[object]:
        return self._lock

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the state for `quasisum.load`. The file is replaced atomically.

        Args:
            path: The state file. An empty file counts as absent.
            overwrite: Whether to replace a file that this object has never read or written.

        Raises:
            FileExistsError: `path` is such a file and `overwrite` is False. This error is also a
                `RuntimeError`.
            RuntimeError: Another job saved the file after this object last read or wrote it,
                whatever `overwrite` is. Load it again and repeat the job.
            TimeoutError: Another process that saves this file held its lock for 30 seconds.
        """
        # Imported on first use, to keep `import quasisum` fast.
        from quasisum._storage.state_file import write_state

        resolved_path = os.path.realpath(path)
        with self._acquire_lock():
            self._tokens[resolved_path] = write_state(
                path,
                self._kind,
                *self._export_state(),
                expected_token=self._tokens.get(resolved_path),
                overwrite=overwrite,
            )

    def __getstate__(self) -> tuple[Header, Arrays, dict[str, str]]:
        from quasisum._storage.state_file import FORMAT

        header, arrays = self._export_state()
        return {**header, "format": FORMAT}, arrays, dict(self._tokens)

    def __setstate__(self, state: tuple[Header, Arrays, dict[str, str]]) -> None:
        PersistentMixin.__init__(self)
        header, arrays, self._tokens = state
        # Pickle's out-of-band buffers may have any alignment.
        arrays = {name: np.require(array, None, ["C", "A"]) for name, array in arrays.items()}
        # Pickles of format 1 have no format number.
        if header.get("format", 1) == 1:
            from quasisum._storage.format1 import migrate_format1

            header, arrays = migrate_format1(self._kind, header, arrays)
        self._import_state(header, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Like `quasisum.load`, but raise `ValueError` if the file holds another class.

        Args:
            path: The state file.
        """
        from quasisum._storage.state_file import read_state

        return cls._restore(read_state(path), path)

    @classmethod
    def _restore(cls, state_file: StateFile, path: str | os.PathLike[str]) -> Self:
        # A subclass may have its own kind, as the panel of a hub does, and not be imported yet.
        if state_file.kind != cls._kind:
            importlib.import_module("quasisum._loading")
        classes_by_kind = {candidate._kind: candidate for candidate in (*cls.__subclasses__(), cls)}
        if state_file.kind not in classes_by_kind:
            raise ValueError(
                f"{path} holds a state of kind {state_file.kind!r}, expected {cls._kind!r}"
            )
        restored = object.__new__(classes_by_kind[state_file.kind])
        tokens = {os.path.realpath(path): state_file.token}
        try:
            header = {**state_file.header, "format": state_file.format_number}
            restored.__setstate__((header, state_file.arrays, tokens))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ValueError(f"{path} is a damaged state file ({error!r})") from error
        return restored
