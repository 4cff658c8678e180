"""The text of summaries and reprs."""

import pickle

import numpy as np
import pytest

import quasisum as qs
from quasisum.generators import Custom


@pytest.mark.parametrize("name", ["\x1b[31mred", "two\nlines", "\x9b2J", "a\rb", "\u202eright"])
def test_summary_escapes_control_characters(name):
    aggregator = qs.Aggregator("square", experts=[name, "other"])
    summary = aggregator.run(np.tile([1.0, 2.0], (3, 1)), np.ones(3)).summary()
    assert summary.replace("\n", "").isprintable()
    assert summary.count(repr(name)[1:-1]) == 2
    assert summary.best_expert == name


def test_custom_repr_identifies_function():
    # The last two are equal at both points that the repr prints.
    functions = [lambda x: x**3, lambda x: x, lambda x: np.maximum(x, 2 * x - 10)]
    generators = [Custom(function) for function in functions]
    assert len(set(map(repr, generators))) == 3
    assert "u(2)=8" in repr(generators[0])
    assert repr(pickle.loads(pickle.dumps(generators[0]))) == repr(generators[0])
