"""Prediction with expert advice: combine forecasts online, nearly as well as the best of them."""

import importlib
from typing import TYPE_CHECKING

from quasisum import generators, losses, rules, scoring, simd
from quasisum._native import VERSION
from quasisum.aggregator import Aggregator
from quasisum.class_pools import ClassPools
from quasisum.results import Certificate, Run, Summary
from quasisum.substitution import substitute

if TYPE_CHECKING:
    from quasisum import density, hub, oracles, plot, theory
    from quasisum import panel as panel
    from quasisum import report as report
    from quasisum import river as river
    from quasisum import sklearn as sklearn
    from quasisum._loading import load
    from quasisum.panel import Panel

__version__ = VERSION
__all__ = [
    "Aggregator",
    "Certificate",
    "ClassPools",
    "Panel",
    "Run",
    "Summary",
    "density",
    "generators",
    "hub",
    "load",
    "losses",
    "oracles",
    "plot",
    "rules",
    "scoring",
    "simd",
    "substitute",
    "theory",
]

# These are imported on first access, to keep `import quasisum` fast.
_LAZY_MODULES = (
    "density",
    "hub",
    "oracles",
    "panel",
    "plot",
    "report",
    "river",
    "sklearn",
    "theory",
)
_LAZY_ATTRIBUTE_MODULES = {"Panel": "panel", "load": "_loading"}

# A type checker that sees a module's `__getattr__` accepts every misspelled attribute.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"quasisum.{name}")
        if name in _LAZY_ATTRIBUTE_MODULES:
            module = importlib.import_module(f"quasisum.{_LAZY_ATTRIBUTE_MODULES[name]}")
            return getattr(module, name)
        raise AttributeError(f"module 'quasisum' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES})
