"""`predict` and `update` from a Python loop. An entry is a round."""

from functools import partial

import numpy as np

from quasisum import rules

from ..model import BenchmarkCase, Job, compare_to_reference, require_speedup
from .batch import build_game
from .workloads import BAYES, EWA_RATE, FEW_EXPERTS, STREAMED_EWA, StreamWorkload

MAX_SKTIME_ROUNDS = 100


def convert_to_dict(x):
    return {f"expert{n}": value for n, value in enumerate(x.tolist())}


def convert_to_nested_dict(x):
    return {name: dict(enumerate(row)) for name, row in convert_to_dict(x).items()}


def prepare_river(workload):
    from river.base import Regressor
    from river.ensemble import EWARegressor

    class ColumnRegressor(Regressor):
        """An expert of minimal cost: its forecast is one of the features."""

        def __init__(self, name):
            self.name = name

        def predict_one(self, x):
            return x[self.name]

        def learn_one(self, x, y):
            pass

    rounds = workload.replace_fields(convert_forecasts=convert_to_dict).list_rounds()

    def run_stream():
        model = EWARegressor(map(ColumnRegressor, rounds[0][0]), learning_rate=EWA_RATE)
        # river's weights start at 1, so its first prediction would be a sum.
        model.weights, predictions = [1 / len(model)] * len(model), []
        for x, y in rounds:
            predictions.append(model.predict_one(x))
            model.learn_one(x, y)
        return predictions

    return Job(run_stream, len(rounds))


def prepare_sktime(workload):
    from sktime.forecasting.online_learning import NormalHedgeEnsemble

    rounds = workload.list_rounds()[:MAX_SKTIME_ROUNDS]

    def run_stream():
        # The gradient trick: sktime receives the slope of the square loss as the outcome.
        model = NormalHedgeEnsemble(workload.shape[1], loss_func=lambda x, slope: x[0] * slope[0])
        predictions = []
        for x, y in rounds:
            predictions.append(prediction := model.weights @ x)
            model.update(x[:, None], [2 * (prediction - y)])
        return predictions

    return Job(run_stream, len(rounds))


def prepare_numpy_aa(workload):
    from ..baselines.aa_numpy import process_round

    rounds, game = workload.list_rounds(), build_game(workload)

    def run_stream():
        log_weights = np.zeros(workload.shape[1])
        return [process_round(game, log_weights, x, y) for x, y in rounds]

    return Job(run_stream, len(rounds))


def prepare_numpy_ewa(workload):
    from ..baselines.point import run_ewa_numpy

    x, y = workload.load_input()
    return Job(partial(run_ewa_numpy, x, y, EWA_RATE), len(y))


def build_case(name, workload, library, prepare_baseline, min_speedup=None):
    baselines = {library: partial(prepare_baseline, workload)}
    targets = (require_speedup(min_speedup),)
    return BenchmarkCase("streaming", name, workload, baselines, targets=targets)


def make_class_stream(batch_workload, shape):
    return StreamWorkload(shape, batch_workload.loss, batch_workload.rule, batch_workload.generator)


def list_cases():
    yield build_case("EWA 10 experts", STREAMED_EWA, "river", prepare_river, 10)
    normal_hedge = STREAMED_EWA.replace_fields(rule=rules.NormalHedge())
    yield build_case("NormalHedge 10 experts", normal_hedge, "sktime", prepare_sktime)
    for label, template, shape, min_speedup in [
        ("AA-QS", FEW_EXPERTS, (2_000, 10, 4), 15),
        ("AA-QS", FEW_EXPERTS, (500, 1_000, 4), None),
        ("Bayes", BAYES, (2_000, 10, 4), None),
        ("AA-QS", FEW_EXPERTS, (300, 3, 1_000), None),
        ("Bayes", BAYES, (300, 3, 1_000), None),
        ("Bayes", BAYES, (20, 1_000_000, 2), None),
    ]:
        name, workload = f"{label} {shape[1]}x{shape[2]}", make_class_stream(template, shape)
        yield build_case(name, workload, "NumPy", prepare_numpy_aa, min_speedup)
    for shape in [(500, 10_000), (30, 1_000_000)]:
        workload = StreamWorkload(shape, "square", rules.EWA(eta=EWA_RATE))
        yield build_case(f"EWA {shape[1]} experts", workload, "NumPy", prepare_numpy_ewa)
    for name, changes in {
        "BOA 10 experts": {"rule": "boa"},
        "Auto 10 experts": {"rule": "auto"},
        "EWA on lists": {"convert_forecasts": np.ndarray.tolist},
        "EWA on dicts": {"convert_forecasts": convert_to_dict},
    }.items():
        workload = STREAMED_EWA.replace_fields(**changes)
        yield compare_to_reference("streaming", name, workload, "EWA on arrays", STREAMED_EWA)
    on_arrays = make_class_stream(BAYES, (500, 10, 4))
    on_dicts = on_arrays.replace_fields(convert_forecasts=convert_to_nested_dict)
    yield compare_to_reference(
        "streaming", "Bayes on dicts of dicts", on_dicts, "Bayes on arrays", on_arrays
    )
