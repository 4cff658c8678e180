"""Unaligned buffers, and values at the limits of float64."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest

import quasisum as qs


def copy_unaligned(raw):
    return memoryview(bytearray(b"." + bytes(raw)))[1:]


def unpickle_unaligned(original):
    buffers = []
    payload = pickle.dumps(original, 5, buffer_callback=buffers.append)
    return pickle.loads(payload, buffers=[copy_unaligned(buffer.raw()) for buffer in buffers])


def test_generator_accepts_unaligned_array():
    losses = np.frombuffer(copy_unaligned(np.array([1.0, 2, 3]).tobytes()))
    assert not losses.flags.aligned
    assert qs.generators.Power(2)(losses) == pytest.approx([1, 4, 9])


def test_states_unpickle_from_unaligned_buffers():
    frame = pd.DataFrame(
        {"cutoff": [0, 1, 2], "ds": [1, 2, 3], "y": [1.0, 2, 3], "a": 1.0, "b": 3.0}
    )
    aggregator, panel = qs.Aggregator("square"), qs.Panel("square")
    aggregator.run(frame[["a", "b"]], frame["y"])
    panel.backtest(frame)
    assert unpickle_unaligned(aggregator).weights.tolist() == aggregator.weights.tolist()
    pd.testing.assert_frame_equal(unpickle_unaligned(panel).weights(), panel.weights())


@pytest.mark.parametrize("grid", [[0, 1e-320, 2e-320], [-1e308, 0, 1e308]])
def test_crps_rejects_grid_span_that_underflows_or_overflows(grid):
    with pytest.raises(ValueError, match="grid"):
        qs.losses.CRPS(grid)


@pytest.mark.filterwarnings("error")
def test_custom_generator_accepts_scalar_function_without_warning():
    generator = qs.generators.Custom(lambda x: x + math.log1p(x))
    assert generator(1) == pytest.approx(1 + math.log(2))
    assert generator([1]) == pytest.approx([1 + math.log(2)])
