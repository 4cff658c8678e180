"""Tables from and to files."""

import bz2
import gzip
import io
import itertools
import lzma
import sys
import warnings
import zipfile
import zlib
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from compression import zstd
from pathlib import Path

import polars as pl

from quasisum._storage.atomic_write import write_atomically
from quasisum._utils.formatting import format_names
from quasisum.cli import _csv, _parquet, _spreadsheet
from quasisum.cli._formula_escaping import escape_formulas
from quasisum.cli._table import Table, to_text

_PARQUET_SUFFIXES = (".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TYPED_OUTPUT_SUFFIXES = (*_PARQUET_SUFFIXES, ".xlsx")
_OUTPUT_SEPARATORS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t"}
_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": lambda data: _decompress_streams(data, bz2.BZ2Decompressor),
    ".xz": lambda data: _decompress_streams(data, lzma.LZMADecompressor),
    ".zst": zstd.decompress,
}
_DECOMPRESSION_ERRORS = (
    *(OSError, EOFError, ValueError, zlib.error),
    *(lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile),
)


def get_input_name(args: Namespace) -> str:
    return "standard input" if args.file == "-" else str(args.file)


def read_table(args: Namespace, expected_names: Collection[str]) -> Table:
    """Read `args.file` without its blank rows. `expected_names` identify the header."""
    path = Path(args.file)
    if args.file != "-" and (path.is_dir() or not path.exists()):
        raise ValueError(f"there is no file {args.file}")
    data = sys.stdin.buffer.read() if args.file == "-" else path.read_bytes()
    try:
        data, suffix = _decompress(data, Path(f"input.{args.format}") if args.format else path)
        table = _parse_table(data, suffix, args, expected_names)
    except (ValueError, pl.exceptions.PolarsError) as error:
        raise ValueError(f"cannot read {get_input_name(args)}: {error}") from None
    if not len(table) and args.command != "observe":
        raise ValueError(f"{get_input_name(args)} has no rows below its header")
    for name in table.names:
        # Polars expressions treat these names as patterns.
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise ValueError(f"a column cannot be named {name!r}; rename it")
    return table


def _decompress(data: bytes, path: Path) -> tuple[bytes, str]:
    """Return the content of a file, and the suffix that identifies its format."""
    suffix = path.suffix.lower()
    try:
        if suffix in _DECOMPRESSORS:
            return _DECOMPRESSORS[suffix](data), Path(path.stem).suffix.lower()
        if suffix != ".zip":
            return data, suffix
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = [
                n for n in archive.namelist() if not n.startswith("__MACOSX/") and n[-1] != "/"
            ]
            if len(names) == 1:
                return archive.read(names[0]), Path(names[0]).suffix.lower()
    except _DECOMPRESSION_ERRORS as error:
        raise ValueError(f"the {suffix} data is corrupt or truncated ({error})") from None
    raise ValueError(f"the archive must hold one file, got {format_names(names) or 'none'}")


def _decompress_streams(
    data: bytes, decompressor_type: type[bz2.BZ2Decompressor | lzma.LZMADecompressor]
) -> bytes:
    """Like `bz2.decompress` and `lzma.decompress`, which ignore an error after the first stream."""
    chunks = []
    while data := data.lstrip(b"\0"):
        decompressor = decompressor_type()
        chunks.append(decompressor.decompress(data))
        if not decompressor.eof:
            raise EOFError("the end-of-stream marker is missing")
        data = decompressor.unused_data
    return b"".join(chunks)


def _parse_table(
    data: bytes, suffix: str, args: Namespace, expected_names: Collection[str]
) -> Table:
    if suffix in _PARQUET_SUFFIXES:
        if args.skip_rows or args.skip_footer:
            raise ValueError("--skip-rows and --skip-footer do not apply to Parquet")
        return _parquet.parse_parquet(data)
    margins = {"skip_rows": args.skip_rows, "skip_footer": args.skip_footer}
    if suffix in _WORKBOOK_SUFFIXES:
        return _spreadsheet.parse_workbook(data, expected_names, sheet_name=args.sheet, **margins)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), args.encoding).read()
    except UnicodeDecodeError as error:
        line_number = len(error.object[: error.start + 1].splitlines())
        raise ValueError(
            f"line {line_number} is not {args.encoding} text ({error.reason}); pass the file's "
            "codec with --encoding, such as cp1252 or utf-16, or --format if it is not CSV"
        ) from None
    text = text.removeprefix("\N{BYTE ORDER MARK}")
    return _csv.parse_csv(text, expected_names, separator=args.separator, **margins)


def check_paths(args: Namespace) -> None:
    """Reject, before any work, an output that cannot be written or would overwrite a file."""
    options = {f"--{name}": getattr(args, name, None) for name in ("state", "out", "report")}
    outputs = {option: Path(path) for option, path in options.items() if path not in (None, "-")}
    paths = outputs if args.file == "-" else {"the input": Path(args.file), **outputs}
    for (first_name, first), (second_name, second) in itertools.combinations(paths.items(), 2):
        is_linked = first.is_file() and second.is_file() and first.samefile(second)
        if is_linked or first.resolve() == second.resolve():
            raise ValueError(f"{second_name} {second} would overwrite {first_name}; rename it")
    for option, path in outputs.items():
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{option} must name a file in an existing directory, got {path}")
    suffixes = (*_OUTPUT_SEPARATORS, *_TYPED_OUTPUT_SUFFIXES)
    if "--out" in outputs and outputs["--out"].suffix.lower() not in suffixes:
        raise ValueError(f"--out must end in .csv, .tsv, .parquet or .xlsx, got {args.out}")
    if "-" in (options["--state"], options["--report"]):
        raise ValueError("only --out can be standard output")
    if options["--out"] == "-" and args.json:
        raise ValueError("--json and --out - cannot share standard output")


def has_state(path: str) -> bool:
    """Return whether a state file exists. An empty one, as `flock` creates, does not count."""
    return Path(path).exists() and Path(path).stat().st_size > 0


def is_parquet(path: str) -> bool:
    return Path(path).suffix.lower() in _PARQUET_SUFFIXES


def is_typed_output(path: str) -> bool:
    """Return whether the output format distinguishes numbers and dates from text."""
    return Path(path).suffix.lower() in _TYPED_OUTPUT_SUFFIXES


def write_table(frame: pl.DataFrame, raw_names: Mapping[str, str], output_path: str) -> None:
    """Write a table to a file, or to standard output for "-", under its original header."""
    frame = pl.DataFrame({raw_names.get(column.name, column.name): column for column in frame})
    suffix = Path(output_path).suffix.lower()
    try:
        if not is_typed_output(output_path):
            frame = _convert_for_csv(frame)
        if output_path == "-":
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8")
            for index, rows in enumerate(frame.iter_slices()):
                sys.stdout.write(rows.write_csv(include_header=not index))
            return
        with write_atomically(output_path) as path:
            if is_parquet(output_path):
                frame.write_parquet(path)
            elif suffix == ".xlsx":
                _spreadsheet.write_workbook(frame, path)
            else:
                frame.write_csv(path, separator=_OUTPUT_SEPARATORS[suffix])
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"cannot write {output_path}: {error}") from None


def _convert_for_csv(frame: pl.DataFrame) -> pl.DataFrame:
    """Write durations as text, and escape the cells and names that look like formulas."""
    names = escape_formulas(pl.Series(frame.columns))
    columns, escaped_names = {}, []
    for name, column in zip(names, frame, strict=True):
        escaped = escape_formulas(column)
        if escaped is not column or name != column.name:
            escaped_names.append(column.name)
        columns[name] = to_text(column) if column.dtype == pl.Duration else escaped
    if escaped_names:
        warnings.warn(
            f"text in {format_names(escaped_names)} that a spreadsheet would evaluate is written "
            "with a leading apostrophe; .xlsx and .parquet outputs keep it unchanged",
            stacklevel=1,
        )
    return pl.DataFrame(columns)
