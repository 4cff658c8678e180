"""The distinct values of key columns, compared by value instead of by spelling."""

import numbers
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Variable-width, so that one long id does not pad all the others.
TEXT_DTYPE = np.dtypes.StringDType()

# An exponent needs its sign, as R and Python write it: "12e3" is more likely a hexadecimal id.
_NUMBER_PATTERN = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+][0-9]{1,2})?")
_FLOAT_SPELLING_PATTERN = re.compile(r"-?(0|[1-9][0-9]*)(\.0+|(\.[0-9]+)?[eE]\+[0-9]{1,2})")
_MAX_EXACT_FLOAT = 2**53


def is_text_array(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "TU"


def normalize_key_text(text: str) -> str:
    """Return the spelling by which text keys are compared.

    Leading zeros and fractional digits are significant, as in codes and version numbers.

    >>> [normalize_key_text(text) for text in ("1.0", "1e+05", "01", "1.10")]
    ['1', '100000', '01', '1.10']
    """
    if not text.isascii():
        return unicodedata.normalize("NFC", text)
    if (".0" in text or "+" in text) and _FLOAT_SPELLING_PATTERN.fullmatch(text):
        return _format_number(Decimal(text))
    return text


def build_key_array(values: Sequence[Any]) -> NDArray[Any]:
    """Return Python objects as booleans, as numbers if that is exact, or else as text.

    Several spellings of one text key are all replaced by the first in sort order.
    """
    types = set(map(type, values))
    if types and types <= {bool, np.bool_}:
        return np.array(values, bool)
    if all(issubclass(value_type, float | np.floating) for value_type in types):
        return np.array(values, np.float64)
    if all(issubclass(value_type, numbers.Real | Decimal) for value_type in types):
        return _build_number_array([_to_decimal(value) for value in values])
    texts = values if types == {str} else [_format_key(value) for value in values]
    if not _are_normalized(texts):
        normalized = map(normalize_key_text, texts)
        spellings = dict(sorted(zip(normalized, texts, strict=True), reverse=True))
        texts = [spellings[normalize_key_text(text)] for text in texts]
    return np.array(texts, TEXT_DTYPE)


def format_key_values(values: NDArray[Any]) -> NDArray[Any]:
    """Return key values as text, with one spelling for each number."""
    if is_text_array(values) or values.dtype.kind == "M":
        return values.astype(TEXT_DTYPE)
    return np.array([_format_key(value) for value in values.tolist()], TEXT_DTYPE)


def concatenate_key_values(name: str, known: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    """Concatenate the distinct values of two columns, so that matching keys become equal.

    `known` keeps its sort order, unless `new` has a key that does not fit its dtype.
    """
    if is_text_array(known) and is_text_array(new):
        return np.array([*known.tolist(), *_match_texts(known.tolist(), new.tolist())], TEXT_DTYPE)
    if known.dtype.kind == new.dtype.kind:
        return np.concatenate([known, new])
    if "M" in (known.dtype.kind, new.dtype.kind):
        return _concatenate_dates(name, known, new)
    _check_has_numbers(name, known, new)
    if is_text_array(known):
        new_texts = _match_numbers(name, known.tolist(), _list_numbers(name, new))
        return np.array([*known.tolist(), *new_texts], TEXT_DTYPE)
    known_numbers = _list_numbers(name, known)
    if not is_text_array(new):
        return _build_number_array([*known_numbers, *_list_numbers(name, new)])
    new_numbers = [n for n in map(_parse_number, new.tolist()) if n is not None]
    if len(set(new_numbers)) == len(new):
        return _build_number_array([*known_numbers, *new_numbers])
    return np.array([*_match_numbers(name, new.tolist(), known_numbers), *new.tolist()], TEXT_DTYPE)


def _check_has_numbers(name: str, known: NDArray[Any], new: NDArray[Any]) -> None:
    """Raise `TypeError` if one column holds numbers, and the other only words."""
    for values, kinds in [(known, ("numbers", "text")), (new, ("text", "numbers"))]:
        words = list(filter(None, values.tolist())) if is_text_array(values) else []
        if words and all(_parse_number(word) is None for word in words):
            raise TypeError(
                f"column {name!r} holds {kinds[0]} here, but {kinds[1]} in the forecasts so far, "
                f"and {words[0]!r} is not a number; use the same ids in every table"
            )


def _are_normalized(texts: Sequence[str]) -> bool:
    """Return True only if `normalize_key_text` changes none of the texts; much faster than it."""
    joined = "\n".join(texts)
    return ".0" not in joined and "+" not in joined and unicodedata.is_normalized("NFC", joined)


def _match_texts(known: list[str], new: list[str]) -> list[str]:
    """Return `new` in the spellings of `known`."""
    if _are_normalized(known) and _are_normalized(new):
        return new
    unmatched = set(new).difference(known)
    spellings = {normalize_key_text(text): text for text in reversed(known)}
    return [spellings.get(normalize_key_text(t), t) if t in unmatched else t for t in new]


def _match_numbers(name: str, texts: list[str], values: list[Decimal]) -> list[str]:
    """Return each number as the text in `texts` that has its value, or in their style."""
    spellings: dict[Decimal | None, list[str]] = {}
    for text in texts:
        spellings.setdefault(_parse_number(text), []).append(text)
    for value in values:
        if len(spellings.get(value, ())) > 1:
            first, second = spellings[value][:2]
            raise ValueError(
                f"column {name!r}: the number {_format_number(value)} matches both {first!r} and "
                f"{second!r}; store the column as text in every table"
            )
    # Among zero-padded codes, a new number is padded too, so that its code matches it later.
    codes = [text for text in texts if text.isdecimal()]
    is_padded = len(set(map(len, codes))) == 1 and any(code.startswith("0") for code in codes)
    width = len(codes[0]) if is_padded else 0
    return [spellings[v][0] if v in spellings else _format_number(v).zfill(width) for v in values]


def _concatenate_dates(name: str, known: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    other = new if known.dtype.kind == "M" else known
    if not all(re.match(r"\d{4}-\d\d-\d\d", str(value)) for value in other.tolist()):
        raise TypeError(
            f"column {name!r} holds dates in one table, but {other.tolist()[0]!r} in another; "
            "store it with one dtype"
        )
    return np.concatenate([np.array(part.tolist(), "datetime64[us]") for part in (known, new)])


def _list_numbers(name: str, values: NDArray[Any]) -> list[Decimal]:
    if values.dtype.kind == "f" and (largest := np.abs(values).max()) >= _MAX_EXACT_FLOAT:
        raise ValueError(
            f"column {name!r} holds the float {largest}, which is too large to identify an "
            "integer exactly; store the column as integers or text"
        )
    return [_to_decimal(value) for value in values.tolist()]


def _build_number_array(values: list[Decimal]) -> NDArray[Any]:
    if all(value.is_finite() and value == value.to_integral_value() for value in values):
        integers = list(map(int, values))
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(integers) and max(integers) <= np.iinfo(dtype).max:
                return np.array(integers, dtype)
    elif all(_to_decimal(float(value)) == value for value in values):
        return np.array(values, np.float64)
    return np.array(list(map(_format_number, values)), TEXT_DTYPE)


def _to_decimal(value: Any) -> Decimal:
    """Convert exactly, except that a float becomes its shortest decimal representation."""
    return Decimal(int(value) if isinstance(value, numbers.Integral) else str(value))


def _parse_number(text: str) -> Decimal | None:
    if text.lower() in ("false", "true"):
        return Decimal(text.lower() == "true")
    return Decimal(text) if _NUMBER_PATTERN.fullmatch(text) else None


def _format_number(value: Decimal) -> str:
    text = f"{value:f}"
    return text.rstrip("0").removesuffix(".") if "." in text else text


def _format_key(value: object) -> str:
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool):
        return _format_number(_to_decimal(value))
    return value.decode() if isinstance(value, bytes) else str(value)
