"""A subclass of a loss, a generator or a rule equals its built-in base class or is rejected."""

import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quasisum as qs
from quasisum import generators, losses, rules

FAMILIES = {"loss": losses.Loss, "generator": generators.Generator, "rule": rules.Rule}


@pytest.fixture(autouse=True)
def isolate_registries(monkeypatch):
    for family in FAMILIES.values():
        monkeypatch.setattr(family, "_registry", dict(family._registry))


def make_aggregator(**definitions):
    return qs.Aggregator(**{"loss": "brier"} | definitions)


def run_predictions(aggregator):
    rng = np.random.default_rng(0)
    return aggregator.run(rng.dirichlet([1, 1], (20, 3)), rng.integers(0, 2, 20)).predictions


@pytest.mark.parametrize("uses_mixin", [False, True])
@pytest.mark.parametrize(
    ("parameter", "base", "attribute"),
    [
        ("loss", losses.Square, "__call__"),
        ("loss", losses.Brier, "gradient"),
        ("loss", losses.Brier, "plain_rate"),
        ("loss", losses.Log, "floor"),
        ("generator", generators.Sum, "__call__"),
        ("generator", generators.Focal, "inverse"),
        ("generator", generators.Sum, "aggregate"),
        ("generator", generators.Sum, "profile"),
        ("rule", rules.EWA, "eta"),
        ("rule", rules.BOA, "forget"),
        ("rule", rules.Auto, "has_c"),
    ],
)
def test_ignored_override_raises_type_error(parameter, base, attribute, uses_mixin):
    overrides = {attribute: 0.25}
    bases = (type("Mixin", (), overrides), base) if uses_mixin else (base,)
    subclass = type("Variant", bases, {"name": "variant"} | ({} if uses_mixin else overrides))
    with pytest.raises(TypeError, match=f"Variant overrides {attribute}.*{base.__name__}"):
        make_aggregator(**{parameter: subclass()})
    assert "variant" not in FAMILIES[parameter].names()


@pytest.mark.parametrize("parameter", FAMILIES)
def test_subclass_without_kernel_raises_and_is_not_listed(parameter):
    family = FAMILIES[parameter]
    for definition_class in (family, type("Variant", (family,), {"name": "variant"})):
        with pytest.raises(TypeError, match="no compiled kernel"):
            make_aggregator(**{parameter: definition_class()})
    with pytest.raises(ValueError, match=r"choose from (?!.*variant)"):
        make_aggregator(**{parameter: "variant"})


@pytest.mark.parametrize("namespace", [{}, {"name": "variant"}], ids=["unnamed", "named"])
@pytest.mark.parametrize(
    ("parameter", "builtin"),
    [
        ("loss", losses.Brier()),
        ("loss", losses.Log(0)),
        ("generator", generators.Power(2)),
        ("rule", rules.BOA(forget=0.1)),
        ("rule", rules.Mean()),
    ],
)
def test_supported_subclass_runs_and_saves_as_builtin(parameter, builtin, namespace, tmp_path):
    def initialize(self):
        type(builtin).__init__(self, **dataclasses.asdict(builtin))

    subclass = type("Variant", (type(builtin),), namespace | {"__init__": initialize, "tag": 1})
    settings = {"generator": generators.Power(1.5)}
    actual = make_aggregator(**settings | {parameter: subclass()})
    expected = make_aggregator(**settings | {parameter: builtin})
    assert_array_equal(run_predictions(actual), run_predictions(expected))
    actual.save(tmp_path / "state")
    expected_predictions = run_predictions(expected)
    for restored in (qs.load(tmp_path / "state"), pickle.loads(pickle.dumps(actual))):
        assert getattr(restored, parameter) == builtin
        assert_array_equal(run_predictions(restored), expected_predictions)


def test_dataclass_subclass_changes_defaults_and_adds_fields():
    @dataclasses.dataclass(frozen=True)
    class FastEWA(rules.EWA):
        name = "fast_ewa"
        eta: float = 0.25
        description: str = "fixed rate"

    assert rules.step("fast-ewa") == rules.step(rules.EWA(0.25))
    assert pickle.loads(pickle.dumps(make_aggregator(rule=FastEWA()))).rule == rules.EWA(0.25)


@pytest.mark.parametrize("name", ["square", "Square"])
def test_subclass_does_not_replace_builtin_name(name):
    type("Variant", (losses.Absolute,), {"name": name})
    assert losses.resolve(name) == losses.Square()
