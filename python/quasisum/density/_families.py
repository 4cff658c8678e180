"""Evaluation of many components in one SciPy call, whose overhead dominates on few points."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quasisum._utils.imports import import_optional
from quasisum._utils.validation import FloatArray
from quasisum.density._component import Component


class Family(NamedTuple):
    """Classic distributions that differ only in their parameters, which are stacked in arrays."""

    indices: list[int]
    generic: Any
    args: list[FloatArray]
    kwds: dict[str, FloatArray]

    def evaluate_method(self, method: str, x: ArrayLike) -> FloatArray:
        """Return `method(x)` for each member, with the members on axis 0."""
        shape = (-1, *[1] * np.ndim(x))
        args = [values.reshape(shape) for values in self.args]
        kwds = {name: values.reshape(shape) for name, values in self.kwds.items()}
        result: FloatArray = getattr(self.generic, method)(x, *args, **kwds)
        return result


def group_families(components: Sequence[Component]) -> list[Family]:
    """Return the families that have more than one member."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index, component in enumerate(components):
        members[_get_family_key(component)].append(index)
    return [
        _build_family(indices, [components[index].distribution for index in indices])
        for key, indices in members.items()
        if key is not None and len(indices) > 1
    ]


def _get_family_key(component: Component) -> Hashable:
    """Return None unless the distribution is built in, since a subclass may have other state."""
    frozen = component.distribution
    if component.is_discrete or component.shape or not hasattr(frozen, "kwds"):
        return None
    generic = getattr(import_optional("scipy.stats", extra="scipy"), frozen.dist.name or "", None)
    if type(generic) is not type(frozen.dist) or not (frozen.args or frozen.kwds):
        return None
    # Built-in distributions have settings too, such as the parameterization of levy_stable.
    settings = [item for item in vars(frozen.dist).items() if isinstance(item[1], str | Real)]
    parameters = [*enumerate(frozen.args), *frozen.kwds.items()]
    return frozenset(settings + [(key, np.asarray(value).dtype) for key, value in parameters])


def _build_family(indices: list[int], frozen: list[Any]) -> Family:
    args = [np.array(values) for values in zip(*(member.args for member in frozen), strict=True)]
    kwds = {name: np.array([member.kwds[name] for member in frozen]) for name in frozen[0].kwds}
    return Family(indices, frozen[0].dist, args, kwds)
