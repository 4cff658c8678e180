"""Calendar dates from their spellings. The order of day and month is never guessed."""

import calendar
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date
from functools import cache
from typing import NamedTuple

# English, German, French, Spanish, Italian, Portuguese and Dutch. A unique prefix matches too.
_MONTH_NAMES = (
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)
_WEEKDAY_PATTERN = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+")
_FILLER_PATTERN = re.compile(r"(?<=\d)(st|nd|rd|th|er)\b| (de|of)(?= )")
# A range of days, as pandas writes a weekly period.
_RANGE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d/\d{4}-\d\d-\d\d")
_TOKEN_PATTERN = re.compile(r"[0-9]+|[a-zà-ÿ]+")
_DATE_CHARACTERS_PATTERN = re.compile(r"[0-9a-zà-ÿ\-/.,_' 年月日년월일]+")
_MIN_COMPACT_YEAR, _MAX_COMPACT_YEAR = 1900, 2100
_FIRST_TWO_DIGIT_YEAR = 1969  # as in POSIX strptime
_MAX_TWO_DIGIT_YEAR_SPAN = 90

# The field orders of each spelling. In a signature, `n` is a number of one or two digits,
# `Y` a number of four, and `b` a month name. In an order, `_` is a token that is not a field.
_FIELD_ORDERS = {
    "Ynn": ("ymd",),
    "Ybn": ("ymd",),
    "nnY": ("dmy", "mdy"),
    "nnn": ("dmy", "mdy", "ymd"),
    "nbY": ("dmy",),
    "nbn": ("dmy",),
    "bnY": ("mdy",),
    "bnn": ("mdy",),
    "Yn": ("ym",),
    "Yb": ("ym",),
    "Ymn": ("y_m",),
    "nY": ("my",),
    "bY": ("my",),
    "bn": ("my",),
    "Yqn": ("y_q",),
    "qnY": ("_qy",),
    "nqY": ("q_y",),
    "Ywn": ("y_w",),
    "Ywnn": ("y_wd",),
    "compact": ("ymd", "dmy", "mdy"),
}
_MONTHS_PER_PERIOD = {"m": 1, "q": 3}
# The key in `known_orders` that applies to each shape without an entry.
ANY_SHAPE = "*"


class DateError(ValueError):
    """A text that has no reading as a date, or several.

    Attributes:
        text: The text that could not be parsed.
        formats: If it has several readings, the strftime format of each.
    """

    def __init__(self, text: str, problem: str, formats: Sequence[str] = ()) -> None:
        super().__init__(problem)
        self.text = text
        self.formats = formats


class _Spelling(NamedTuple):
    text: str
    tokens: list[str]
    readings: dict[str, date]  # by field order


def normalize_dates(texts: Iterable[str], known_orders: dict[str, str]) -> dict[str, str]:
    """Return each day, week, month or quarter in the spelling that `Panel` reads.

    Texts of one shape, such as `n/n/Y`, share the field order that is valid for all of them.

    Args:
        texts: Distinct spellings.
        known_orders: The field order of each shape in earlier files, or "" if those disagree.
            It decides among several valid orders, and is updated in place.

    >>> list(normalize_dates(["1/2/2024", "13/2/2024", "Mar 2024"], {}).values())
    ['2024-02-01', '2024-02-13', '2024-03']
    """
    spellings_by_shape = defaultdict(list)
    for text in texts:
        shape, spelling = _read_spelling(text)
        if not spelling.readings:
            raise DateError(text, "is not a date")
        spellings_by_shape[shape].append(spelling)
    dates: dict[str, str] = {}
    for shape, spellings in spellings_by_shape.items():
        order = _select_order(shape, spellings, known_orders)
        dates |= {spelling.text: _format_period(spelling, order) for spelling in spellings}
        _check_two_digit_years(spellings, order)
    return dates


def _format_period(spelling: _Spelling, order: str) -> str:
    start = spelling.readings[order]
    if "d" in order:
        return spelling.text if _RANGE_PATTERN.fullmatch(spelling.text) else start.isoformat()
    if "q" in order:
        return f"{start.year}Q{(start.month + 2) // 3}"
    return start.strftime("%G-W%V" if "w" in order else "%Y-%m")


def get_field_order(date_format: str) -> str:
    """Return the order of the fields of a strftime format, such as "dmy" for %d/%m/%Y."""
    return "".join(re.findall(r"%-?([dmyY])", date_format)).lower()


def is_date(text: str) -> bool:
    return bool(_read_spelling(text)[1].readings)


def _read_spelling(text: str) -> tuple[str, _Spelling]:
    """Return the shape of a text, and its reading under each valid field order."""
    cleaned = (
        text[:10] if _RANGE_PATTERN.fullmatch(text) else _WEEKDAY_PATTERN.sub("", text.lower())
    )
    cleaned = _FILLER_PATTERN.sub("", cleaned)
    tokens = _TOKEN_PATTERN.findall(cleaned) if _DATE_CHARACTERS_PATTERN.fullmatch(cleaned) else []
    if tokens == [cleaned] and cleaned.isdecimal() and len(cleaned) in (7, 8):
        shape = signature = "compact"
    else:
        signature = "".join(map(_classify_token, tokens))
        shape = _TOKEN_PATTERN.sub(lambda match: _classify_token(match[0]), cleaned)
    # 2024.1 and 1.2024 are decimal numbers.
    orders = () if shape in ("Y.n", "n.Y", "Y,n", "n,Y") else _FIELD_ORDERS.get(signature, ())
    readings = {}
    for order in orders:
        fields = _split_compact(cleaned, order) if signature == "compact" else tokens
        reading = _build_date(dict(zip(order, fields, strict=True)))
        if reading and (
            signature != "compact" or _MIN_COMPACT_YEAR <= reading.year <= _MAX_COMPACT_YEAR
        ):
            readings[order] = reading
    return shape, _Spelling(text, tokens, readings)


def _classify_token(token: str) -> str:
    if token.isdecimal():
        return {1: "n", 2: "n", 4: "Y"}.get(len(token), "?")
    return "b" if find_month(token) else token if token in ("m", "q", "w") else "?"


@cache
def find_month(token: str) -> int | None:
    """Return the number of the month that a lower-case name or abbreviation denotes."""
    months = [n for n, names in enumerate(_MONTH_NAMES, 1) if f" {token}" in f" {names}"]
    return months[0] if len(months) == 1 and len(token) >= 3 else None


def _split_compact(digits: str, order: str) -> list[str]:
    digits = digits.zfill(8)
    first, second = (4, 6) if order == "ymd" else (2, 4)
    return [digits[:first], digits[first:second], digits[second:]]


def _build_date(fields: Mapping[str, str]) -> date | None:
    year = int(fields["y"])
    if len(fields["y"]) == 1:
        return None
    if len(fields["y"]) == 2:
        year = _FIRST_TWO_DIGIT_YEAR + (year - _FIRST_TWO_DIGIT_YEAR) % 100
    day = int(fields.get("d", 1))
    try:
        if "w" in fields:
            return date.fromisocalendar(year, int(fields["w"]), day)
        unit = next(unit for unit in _MONTHS_PER_PERIOD if unit in fields)
        period = find_month(fields[unit]) or int(fields[unit])
        return date(year, (period - 1) * _MONTHS_PER_PERIOD[unit] + 1, day)
    except ValueError:
        return None


def _select_order(shape: str, spellings: list[_Spelling], known_orders: dict[str, str]) -> str:
    orders = list(spellings[0].readings)
    for spelling in spellings:
        orders = [order for order in orders if order in spelling.readings]
        if not orders:
            raise DateError(spelling.text, "has day and month in another order than earlier dates")
    if len(orders) > 1 and "ymd" in orders and _is_year_first_implausible(spellings):
        orders.remove("ymd")
    known_order = known_orders.get(shape, known_orders.get(ANY_SHAPE))
    if len(orders) == 1:
        known_orders[shape] = orders[0] if known_order in (None, orders[0]) else ""
        return orders[0]
    if known_order in orders:
        return known_order
    for spelling in spellings:
        if len(dates := sorted({spelling.readings[order] for order in orders})) > 1:
            problem = f"is ambiguous: it could be {' or '.join(map(str, dates))}"
            raise DateError(spelling.text, problem, [_build_format(spelling, o) for o in orders])
    return orders[0]


def _build_format(spelling: _Spelling, order: str) -> str:
    """Return the strftime format that reads a numeric spelling in a field order."""
    has_full_year = any(len(token) >= 4 for token in spelling.tokens)
    directives = iter(f"%{'Y' if field == 'y' and has_full_year else field}" for field in order)
    if len(spelling.tokens) == 1:
        return "".join(directives)
    return re.sub(r"[0-9]+", lambda match: next(directives, match[0]), spelling.text)


def _is_year_first_implausible(spellings: Collection[_Spelling]) -> bool:
    """Return whether 31/01/24 and its neighbors cannot be meant as 2031-01-24.

    Times fall on fewer days of the month than years only if they are month starts or ends.
    """
    dates = [spelling.readings["ymd"] for spelling in spellings]
    is_boundary = all(d.day in (1, calendar.monthrange(d.year, d.month)[1]) for d in dates)
    return not is_boundary and len({d.day for d in dates}) < len({d.year for d in dates})


def _check_two_digit_years(spellings: list[_Spelling], order: str) -> None:
    text, tokens, _ = spellings[0]
    if len(tokens) != len(order) or len(tokens[order.index("y")]) != 2:
        return
    dates = [spelling.readings[order] for spelling in spellings]
    years = {reading.year for reading in dates}
    if max(years) - min(years) > _MAX_TWO_DIGIT_YEAR_SPAN:
        raise DateError(text, "has an ambiguous century; write the years with four digits")
    if order == "my" and len(years) > len({reading.month for reading in dates}):
        problem = "is ambiguous: its number could be a year or a day"
        raise DateError(text, problem, [re.sub(r"\d+", "%y", re.sub(r"[^\W\d]+", "%b", text))])
