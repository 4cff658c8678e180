"""EWA, BOA and MLpol against NumPy and numba loops, and other rules against BOA or AA."""

from functools import partial

from quasisum import rules

from ..model import (
    BenchmarkCase,
    Job,
    compare_to_reference,
    format_shape,
    limit_cost_ratio,
    require_speedup,
)
from .workloads import EWA_RATE, FEW_EXPERTS, MANY_EXPERTS, BatchWorkload, truncate_rounds

LOOP_SHAPES = [(100_000, 5), (100_000, 10), (10_000, 100), (2_000, 1_000), (50, 100_000)]
MAX_NUMPY_ROUNDS = 2_000
RULES_WITH_BASELINES = {"EWA": rules.EWA(eta=EWA_RATE), "BOA": rules.BOA(), "MLpol": rules.MLpol()}
OTHER_RULES = {
    "EWA self-tuned": rules.EWA(),
    "FixedShare": rules.FixedShare(eta=EWA_RATE, alpha=0.01),
    "FixedShare self-tuned": rules.FixedShare(),
    "BOA without gradient": rules.BOA(gradient=False),
    "BOA forgetting": rules.BOA(forget=0.02),
    "MLprod": rules.MLprod(),
    "MLewa": rules.MLewa(),
    "AdaHedge": rules.AdaHedge(),
    "NormalHedge": rules.NormalHedge(),
    "OGD": rules.OGD(),
    "Mean": rules.Mean(),
}
AA_VARIANTS = {
    "difference": rules.AA(eta=0.5, substitution="difference"),
    "mean": rules.AA(eta=0.5, substitution="mean"),
    "share": rules.AA(eta=0.5, share=0.01),
    "self-tuned": rules.AA(),
}
AUTO_SHAPES = {
    "square": [(20_000, 10), (5_000, 100), (500, 1_000), (20, 100_000)],
    "log": [(10_000, 9, 4), (300, 1_000, 4), (500, 3, 1_000)],
}


def prepare_loop(workload, rule_name, library):
    from ..baselines import point

    x, y = truncate_rounds(workload.load_input(), MAX_NUMPY_ROUNDS if library == "NumPy" else None)
    run_baseline = getattr(point, f"run_{rule_name}_{library}".lower())
    return Job(partial(run_baseline, x, y, *([EWA_RATE] if rule_name == "EWA" else [])), x.size)


def list_loop_cases():
    for shape in LOOP_SHAPES:
        for rule_name, rule in RULES_WITH_BASELINES.items():
            workload = BatchWorkload(shape, "square", rule)
            baselines = {
                library: partial(prepare_loop, workload, rule_name, library)
                for library in ("NumPy", "numba")
            }
            name, target = f"{rule_name} {format_shape(shape)}", 2 if shape[1] >= 100 else 1
            yield BenchmarkCase(
                "loops", name, workload, baselines, targets=(require_speedup(target),)
            )


def compare_rules(variants, reference_name, reference, name_prefix=""):
    for label, rule in variants.items():
        name = f"{name_prefix}{label} {format_shape(reference.shape)}"
        workload = reference.replace_fields(rule=rule)
        yield compare_to_reference("rules", name, workload, reference_name, reference)


def list_other_rule_cases():
    for shape in [(20_000, 10), (500, 1_000)]:
        yield from compare_rules(OTHER_RULES, "BOA", BatchWorkload(shape, "square", "boa"))
    for shape in [(20_000, 10), (2_000, 100)]:
        yield from compare_rules({"Ridge": "ridge"}, "BOA", BatchWorkload(shape, "square", "boa"))
    for workload, shape in [(FEW_EXPERTS, (20_000, 9, 4)), (MANY_EXPERTS, (500, 1_000, 4))]:
        yield from compare_rules(AA_VARIANTS, "AA", workload.replace_fields(shape=shape), "AA ")


def list_auto_cases():
    for loss, shapes in AUTO_SHAPES.items():
        for shape in shapes:
            workload = BatchWorkload(shape, loss, "auto")
            yield BenchmarkCase(
                "auto",
                f"{loss} {format_shape(shape)}",
                workload,
                {},
                {"BOA": workload.replace_fields(rule="boa")},
                (limit_cost_ratio(6, "BOA"),),
            )


def list_cases():
    return [*list_loop_cases(), *list_other_rule_cases(), *list_auto_cases()]
