"""Mixability, regret bounds and quasi-sum axioms, which do not depend on data."""

from quasisum.theory._axioms import AxiomReport, Check, Counterexample, check_axioms
from quasisum.theory._bound import bound
from quasisum.theory._constant import mixability_constant
from quasisum.theory._rate import max_eta
from quasisum.theory._recovery import recover_generator
from quasisum.theory._value import Value

__all__ = [
    "AxiomReport",
    "Check",
    "Counterexample",
    "Value",
    "bound",
    "check_axioms",
    "max_eta",
    "mixability_constant",
    "recover_generator",
]
