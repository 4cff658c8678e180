"""Ensembles for forecast hubs, in the hubverse's long format.

Model output has the columns `model_id`, `output_type`, `output_type_id` and `value`; all its
other columns are task ids. These functions reshape it for a `Panel`, and the result back.
"""

from quasisum.hub._operations import backtest, issue, observe, panel, to_wide
from quasisum.hub._panel import HubPanel

__all__ = ["HubPanel", "backtest", "issue", "observe", "panel", "to_wide"]
