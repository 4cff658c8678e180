"""Migrates state format 1 to format 2, with NumPy alone."""

from typing import Any

from numpy.typing import NDArray

from quasisum._storage.format1_engine import migrate_config, migrate_engine
from quasisum._storage.format1_panel import migrate_panel

type Header = dict[str, Any]
type Arrays = dict[str, NDArray[Any]]


def migrate_format1(kind: str, header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Return the header and arrays of an "aggregator" or a "panel" in format 2."""
    return (migrate_panel if kind == "panel" else _migrate_aggregator)(header, arrays)


def _migrate_aggregator(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    header, arrays = dict(header), dict(arrays)
    config, width = migrate_config(header.pop("setup")), header.pop("width")
    if "state" in arrays:
        arrays |= migrate_engine(arrays.pop("state"), config, len(arrays["prior"]), width)
    return header | {"config": config, "forecast_width": width, "reserved_experts": []}, arrays
