"""Option text to objects. Losses, generators and rules are built from their signatures."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

from quasisum._definitions.base import Definition
from quasisum.panel import _durations

_CONSTANTS = {"true": True, "false": False, "none": None}


def is_none(value: str | list[str] | None) -> bool:
    """Return whether an option was passed as `none`, as opposed to omitted."""
    return value in ("none", ["none"])


def list_choices(family: type[Definition]) -> Iterator[str]:
    """Yield the option text of each member of a family, with the defaults of its settings."""
    for name, member in _get_members(family).items():
        settings = ",".join(
            f"{p.name}={'...' if _is_required(p) else _format_value(p.default)}"
            for p in _get_parameters(member)
        )
        yield f"{name}:{settings}" if settings else name


def parse_definition(family: type[Definition], text: str, **defaults: Any) -> Any:
    """Return the object for `name`, `name:value` or `name:setting=value,...`.

    >>> from quasisum.losses import Loss
    >>> parse_definition(Loss, "pinball:0.1,0.9,shared=true").levels
    (0.1, 0.9)
    """
    option = f"--{family.__name__.lower()}"
    name, _, settings_text = text.partition(":")
    member, members = family.named(name), _get_members(family)
    if member is None or member not in members.values():
        raise ValueError(f"{option} has no {name!r}; choose from {', '.join(members)}")
    parameters = {parameter.name: parameter for parameter in _get_parameters(member)}
    values: dict[str, list[Any]] = {}
    key = next(iter(parameters), "")
    for item in filter(None, settings_text.split(",")):
        if "=" in item:
            key, item = map(str.strip, item.split("=", 1))
        if key not in parameters:
            raise ValueError(f"{option} {text}: its settings are {', '.join(parameters) or 'none'}")
        values.setdefault(key, []).append(_parse_value(item.strip()))
    settings = {key: value for key, value in defaults.items() if key in parameters and value}
    settings |= {key: items if len(items) > 1 else items[0] for key, items in values.items()}
    for key, parameter in parameters.items():
        if _is_required(parameter) and key not in settings:
            raise ValueError(f"{option} {name} needs a setting: {option} {name}:{key}=...")
        if isinstance(parameter.default, bool) and isinstance(settings.get(key), str):
            raise ValueError(f"{option} {text}: {key} must be true or false")
    try:
        return member(**settings)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{option} {text}: {error}") from None


def format_definition(definition: Definition) -> str:
    """Return the text from which `parse_definition` builds `definition`."""
    settings = ",".join(
        f"{parameter.name}={_format_value(value)}"
        for parameter in _get_parameters(type(definition))
        if (value := getattr(definition, parameter.name)) != parameter.default
    )
    return f"{definition.name}:{settings}" if settings else definition.name


def parse_duration(option: str, text: str, *, has_dates: bool) -> int | str:
    """Return the argument for `Panel`, which has a unit if and only if the times are dates."""
    if text == "0" or (text.isdecimal() and not has_dates):
        return int(text)
    if has_dates and not text.isdecimal():
        with contextlib.suppress(ValueError):
            _durations.parse_duration(option, text)
            return text
    expected = "a duration such as 30min, 12h, 2d, 1w or 1mo" if has_dates else "an integer"
    times = "dates" if has_dates else "integers"
    raise ValueError(f"the times are {times}, so {option} must be {expected}, got {text}")


def parse_prior(items: list[str]) -> dict[str, float]:
    """Return the weights in items of the form `name=weight`."""
    try:
        return {name: float(weight) for name, weight in (item.rsplit("=", 1) for item in items)}
    except ValueError:
        raise ValueError("--prior takes a weight for each expert, such as a=3,b=1") from None


def _get_members(family: type[Definition]) -> dict[str, type[Any]]:
    # A field without a repr, such as a function's lookup table, has no option text.
    members = {name: member for name in family.names() if (member := family.named(name))}
    return {n: m for n, m in members.items() if all(f.repr for f in dataclasses.fields(m))}


def _get_parameters(member: type[Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(member).parameters.values())


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty


def _parse_value(text: str) -> Any:
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return _CONSTANTS.get(text.lower(), text)


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_format_value, value))
    return str(value).lower().removesuffix(".0")
