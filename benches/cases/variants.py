"""Other inputs, generators, losses and sizes, each against the most similar base workload."""

import numpy as np

import quasisum as qs
from quasisum.generators import Custom, Focal, Power
from quasisum.rules import AA

from .. import inputs
from ..model import compare_to_reference, format_shape
from .workloads import (
    BAYES,
    BOA_FEW_EXPERTS,
    BOA_MANY_EXPERTS,
    FEW_EXPERTS,
    MANY_EXPERTS,
    VERY_MANY_EXPERTS,
    BatchWorkload,
)

BASE_WORKLOADS = {
    "AA": [FEW_EXPERTS, MANY_EXPERTS.replace_fields(shape=(1_000, 1_000, 4))],
    "Bayes": [BAYES.replace_fields(shape=(50, 100_000, 4))],
    "BOA": [BOA_FEW_EXPERTS, BOA_MANY_EXPERTS],
    "Auto": [BatchWorkload((5_000, 9, 4), "log", "auto")],
}


def compare_input(label, variant, reference_name, reference, max_cost_ratio=None):
    name = f"{label} {format_shape(variant.shape)}"
    return compare_to_reference("inputs", name, variant, reference_name, reference, max_cost_ratio)


def list_input_variants(rule_name, base):
    def replace_input(make_input):
        return base.replace_fields(make_input=make_input)

    spread = replace_input(inputs.make_spread)
    # The value is (variant, reference name, reference, maximum cost ratio).
    variants = {
        "float32": (replace_input(inputs.make_float32), "float64", base, 1),
        "Fortran": (replace_input(inputs.make_fortran), "C order", base, None),
        "missing": (replace_input(inputs.make_missing), "clean", base, 2),
        "delay": (base.replace_fields(delay=7), "clean", base, 2),
        "concentrated": (replace_input(inputs.make_concentrated), "spread", spread, 2),
    }
    if len(base.shape) == 3:
        variants["zeros"] = replace_input(inputs.make_zeros), "clean", base, 2
    return [compare_input(f"{label} {rule_name}", *row) for label, row in variants.items()]


def list_input_cases():
    for rule_name, workloads in BASE_WORKLOADS.items():
        for workload in workloads:
            yield from list_input_variants(rule_name, workload)
    delayed = FEW_EXPERTS.replace_fields(make_input=inputs.make_missing, delay=7)
    yield compare_input("missing and delay AA", delayed, "clean", FEW_EXPERTS, 2)
    bayes = BASE_WORKLOADS["Bayes"][0]
    for class_count in (3, 5):
        variant = bayes.replace_fields(shape=(*bayes.shape[:2], class_count))
        yield compare_input("odd classes Bayes", variant, "four classes", bayes)
    # At this rate all weights stay significant, which is the worst case for missing forecasts.
    slow_rate = FEW_EXPERTS.replace_fields(shape=(20_000, 9, 4), rule=AA(eta=0.003))
    masked = slow_rate.replace_fields(make_input=inputs.make_missing)
    yield compare_input("missing AA at a slow rate", masked, "clean", slow_rate, 2)


def list_generator_cases():
    custom_formulas = {
        "power2": (Power(2), lambda x: x**2),
        "focal2": (Focal(2), lambda x: np.expm1(-x) ** 2 * x),
    }
    for workload in BASE_WORKLOADS["AA"]:
        shape = format_shape(workload.shape)
        for name, (built_in, u) in custom_formulas.items():
            # The table is built once, outside the timing.
            def prepare_custom(workload=workload, u=u):
                return workload.replace_fields(generator=Custom(u))()

            reference = workload.replace_fields(generator=built_in)
            yield compare_to_reference(
                "generators", f"Custom {name} {shape}", prepare_custom, name, reference, 3
            )
        variants = {
            "power10": workload.replace_fields(generator=Power(10), rule=AA(eta=0.001)),
            "power0.3": workload.replace_fields(generator=Power(0.3)),
            "focal1.5": workload.replace_fields(generator=Focal(1.5)),
        }
        for name, variant in variants.items():
            yield compare_to_reference("generators", f"{name} {shape}", variant, "power2", workload)
    for workload in (BOA_FEW_EXPERTS, BOA_MANY_EXPERTS):
        for name, generator in {"power0.5": Power(0.5), "focal2": Focal(2)}.items():
            name = f"{name} BOA {format_shape(workload.shape)}"
            yield compare_to_reference(
                "generators", name, workload.replace_fields(generator=generator), "sum", workload
            )


def list_loss_cases():
    point = BOA_FEW_EXPERTS.replace_fields(shape=(5_000, 100))
    vector = point.replace_fields(shape=(1_000, 50, 23))
    variants = {
        "absolute": point.replace_fields(loss="absolute"),
        "percentage": point.replace_fields(loss="percentage"),
        "pinball": point.replace_fields(loss=qs.losses.Pinball(0.9)),
        "log_density": point.replace_fields(
            loss="log_density", make_input=inputs.make_log_densities
        ),
        "quantiles": vector.replace_fields(
            loss=qs.losses.Pinball(np.linspace(0.01, 0.99, 23)), make_input=inputs.make_quantiles
        ),
        "crps": vector.replace_fields(
            loss=qs.losses.CRPS(np.linspace(0, 1, 23)), make_input=inputs.make_cdfs
        ),
        **{
            loss: point.replace_fields(loss=loss, shape=(2_000, 100, 4))
            for loss in ("log", "brier", "spherical", "linear")
        },
    }
    for name, workload in variants.items():
        yield compare_to_reference(
            "losses", f"{name} BOA {format_shape(workload.shape)}", workload, "square BOA", point
        )
    brier = BatchWorkload((5_000, 100, 2), "brier", AA(eta=1))
    unit_interval = brier.replace_fields(shape=point.shape, make_input=inputs.make_unit_interval)
    aa_variants = {
        "square bounded": unit_interval.replace_fields(loss=qs.losses.Square((0, 1))),
        "absolute bounded": unit_interval.replace_fields(loss=qs.losses.Absolute((0, 1))),
        "square unbounded": point.replace_fields(rule=AA()),
        "log_density": variants["log_density"].replace_fields(rule=AA(eta=1)),
        "crps": variants["crps"].replace_fields(rule=AA(eta=2)),
    }
    for name, workload in aa_variants.items():
        yield compare_to_reference(
            "losses", f"{name} AA {format_shape(workload.shape)}", workload, "Brier AA", brier
        )


def list_scaling_cases():
    """Ten times the size may take 12 times as long: 1.2 times the cost per entry."""
    auto = BOA_MANY_EXPERTS.replace_fields(rule="auto")
    large_workloads = [
        ("rounds AA", FEW_EXPERTS.replace_fields(shape=(1_000_000, 9, 4)), 0),
        ("experts AA", VERY_MANY_EXPERTS, 1),
        ("experts Bayes", BAYES.replace_fields(shape=(20, 1_000_000, 2)), 1),
        ("rounds BOA", BOA_MANY_EXPERTS.replace_fields(shape=(200_000, 100)), 0),
        ("experts BOA", BOA_MANY_EXPERTS.replace_fields(shape=(200, 100_000)), 1),
        ("rounds Auto", auto.replace_fields(shape=(200_000, 10)), 0),
        ("experts Auto", auto.replace_fields(shape=(50, 100_000)), 1),
    ]
    for name, workload, axis in large_workloads:
        tenth = workload.replace_fields(
            shape=tuple(n // 10 if i == axis else n for i, n in enumerate(workload.shape))
        )
        yield compare_to_reference(
            "tenfold",
            f"{name} {format_shape(workload.shape)}",
            workload,
            "a tenth the size",
            tenth,
            1.2,
        )


def list_cases():
    for list_group in (list_input_cases, list_generator_cases, list_loss_cases, list_scaling_cases):
        yield from list_group()
