"""Combine the model columns of a forecast table, for many series, without look-ahead."""

from quasisum.panel._columns.parse import quantile_levels
from quasisum.panel._observe import Observed
from quasisum.panel._panel import Panel, backtest_partition
from quasisum.panel._reports import Schema

__all__ = ["Observed", "Panel", "Schema", "backtest_partition", "quantile_levels"]
