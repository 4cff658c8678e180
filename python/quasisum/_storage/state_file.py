"""The state file: an uncompressed .npz, without pickle, whose `header` holds JSON."""

import contextlib
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quasisum._storage.atomic_write import PathLike, write_atomically

FORMAT = 2
_HEADER_MEMBER = "header.npy"


class StateFile(NamedTuple):
    kind: str
    header: dict[str, Any]
    arrays: dict[str, NDArray[Any]]
    # A random identifier that changes on every write.
    token: str
    format_number: int


class StaleStateError(RuntimeError):
    """Saving would replace contents that this object has not read."""


class UnreadStateError(StaleStateError, FileExistsError):
    """Saving would replace a file that this object has never read or written."""


def write_state(
    path: PathLike,
    kind: str,
    header: Mapping[str, Any],
    arrays: Mapping[str, NDArray[Any]],
    *,
    expected_token: str | None,
    overwrite: bool,
) -> str:
    """Replace the file atomically, and return its new token.

    Args:
        path, kind, header, arrays: The destination and its contents.
        expected_token: The file's token when the caller last read or wrote it, or None if it never
            has. If the file now has another token, `StaleStateError` is raised.
        overwrite: Whether to replace a file that the caller has never read or written.
    """
    token = os.urandom(16).hex()
    # A zip's central directory has no checksum, so the header lists the arrays that must be there.
    metadata = {"quasisum_format": FORMAT, "kind": kind, "token": token, "arrays": list(arrays)}
    header_text = json.dumps({**metadata, "state": header}, default=_to_json_scalar)

    def check_existing() -> None:
        # A damaged or foreign file has no token, so it counts as one that was never read.
        current_token = None if expected_token is None else _read_token(path)
        if current_token is None and not overwrite:
            raise UnreadStateError(
                f"{path} already exists, and this object has not read or written it, so saving "
                "could lose the state of another job; continue from it with quasisum.load(path), "
                "choose another path, or pass overwrite=True to replace it"
            )
        if current_token not in (None, expected_token):
            raise StaleStateError(
                f"{path} was saved by another job or object after this one last read or wrote it, "
                "and saving would lose that update; load it again and repeat this job, or delete "
                "the file to discard the update (overwrite=True does not)"
            )

    with write_atomically(path, check_existing) as temporary_path:
        _write_archive(temporary_path, header_text, arrays)
    return token


def _to_json_scalar(value: object) -> object:
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    raise TypeError(f"a name must be a string, a number or a tuple to be saved, got {value!r}")


def _write_archive(path: PathLike, header_text: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    members = {"header": np.frombuffer(header_text.encode(), np.uint8), **arrays}
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), (2, 0), allow_pickle=False)


@contextlib.contextmanager
def _open_archive(path: PathLike) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any], int]]:
    """Yield the archive, its metadata and the file size. Errors in the block become ValueError."""
    with open(path, "rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        try:
            with zipfile.ZipFile(file) as archive:
                metadata = json.loads(_read_array(archive, _HEADER_MEMBER, file_size).tobytes())
                yield archive, metadata, file_size
        # The zip and npy readers raise many exception types on invalid bytes.
        except Exception as error:
            raise ValueError(
                f"{path} is not a quasisum state file, or is cut off or damaged ({error!r})"
            ) from error


def _read_token(path: PathLike) -> str | None:
    """Return the token of a state file of any format, or None for any other file."""
    try:
        with _open_archive(path) as (_, metadata, _):
            return str(metadata["token"])
    except ValueError:
        return None


def _read_array(archive: zipfile.ZipFile, name: str, file_size: int) -> NDArray[Any]:
    npy = np.lib.format
    with archive.open(name) as member:
        is_version_1 = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
    if math.prod(shape) * max(dtype.itemsize, 1) > file_size:
        raise ValueError(f"{name} has the shape {shape}, more than the file can hold")
    with archive.open(name) as member:
        array: NDArray[Any] = npy.read_array(member, allow_pickle=False)
        # The CRC is checked only when the end of the member is read.
        member.read(1)
    return array


def read_state(path: PathLike) -> StateFile:
    """Read a state file. Raise `ValueError` if it is damaged, foreign or in a newer format."""
    with _open_archive(path) as (archive, metadata, file_size):
        format_number = metadata["quasisum_format"]
        if format_number <= FORMAT:
            arrays = {
                name.removesuffix(".npy"): _read_array(archive, name, file_size)
                for name in archive.namelist()
                if name != _HEADER_MEMBER
            }
            listed_names = metadata.get("arrays", ()) if format_number == 1 else metadata["arrays"]
            if missing_names := set(listed_names) - arrays.keys():
                raise ValueError(f"the arrays {sorted(missing_names)} are missing")
            return StateFile(
                metadata["kind"], metadata["state"], arrays, metadata["token"], format_number
            )
    raise ValueError(
        f"{path} has state format {format_number}, from a newer quasisum; "
        f"this version reads up to format {FORMAT}, so upgrade it"
    )
