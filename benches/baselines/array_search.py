"""The Newton search, vectorized over rounds in NumPy or JAX. Classes are on axis 0."""

import numpy as np

from .formulas import (
    BRIER,
    LINEAR,
    LOG,
    MAX_STEPS,
    POWER,
    SPHERICAL,
    TOLERANCE,
    compute_cost_and_derivative,
    estimate_budget,
)

# Up to this class count, comparing every pair of budgets is faster than sorting them.
MAX_CLASSES_FOR_PAIRWISE = 10


def sum_classes(xp, terms):
    # XLA fuses an unrolled sum with adjacent operations, but not a reduction.
    if xp is not np and len(terms) <= MAX_CLASSES_FOR_PAIRWISE:
        return sum(terms[1:], terms[0])
    return terms.sum(0)


def summarize_active_sets(xp, loss, budgets):
    """For each budget, return the max, mean, variance and 1/size of the budgets not above it."""
    if len(budgets) <= MAX_CLASSES_FOR_PAIRWISE:
        max_budget = budgets.copy()
        is_member = (budgets[:, None] <= max_budget).astype(float)
        member_budgets = is_member * budgets[:, None]
        inverse_size, budget_sum = 1.0 / sum_classes(xp, is_member), sum_classes(xp, member_budgets)
        square_sum = sum_classes(xp, member_budgets * member_budgets) if loss == SPHERICAL else None
    else:
        max_budget = xp.sort(budgets, axis=0)
        inverse_size = 1.0 / xp.arange(1, len(max_budget) + 1).reshape(
            -1, *[1] * (max_budget.ndim - 1)
        )
        budget_sum = max_budget.cumsum(0)
        square_sum = (max_budget * max_budget).cumsum(0) if loss == SPHERICAL else None
    mean = budget_sum * inverse_size
    return (
        max_budget,
        mean,
        square_sum * inverse_size - mean * mean if loss == SPHERICAL else None,
        inverse_size,
    )


def find_threshold(xp, loss, active_sets, scale=1.0):
    """Return the s at which (s − scale·b)₊ has the loss's norm: the minimum over the sets."""
    max_budget, mean, variance, inverse_size = active_sets
    if loss != SPHERICAL:
        return (scale * mean + (2.0 if loss == BRIER else 1.0) * inverse_size).min(0)
    threshold = scale * mean + xp.sqrt(xp.maximum(inverse_size - scale * scale * variance, 0.0))
    return xp.where(threshold >= scale * max_budget, threshold, np.inf).min(0)


def compute_infeasibility(xp, loss, budgets, threshold):
    """Return V(budgets), the minimizer and −∂V/∂b."""
    if loss == LOG:
        gamma = xp.exp(-budgets)
        total = sum_classes(xp, gamma)
        gamma *= 1.0 / total
        return xp.log(total), gamma, gamma
    gamma = xp.maximum(threshold - budgets, 0.0)
    if loss == LINEAR:
        active = xp.sign(gamma)
        return 1.0 - threshold, gamma, active / sum_classes(xp, active)
    gamma *= 0.5 if loss == BRIER else 1.0 / sum_classes(xp, gamma)
    return (
        1.0 - threshold + (sum_classes(xp, gamma * gamma) if loss == BRIER else 0.0),
        gamma,
        gamma,
    )


def run_python_while(condition, body, state):
    while condition(state):
        state = body(state)
    return state


def substitute(xp, game, psi, while_loop=run_python_while):
    """Return the minimax predictions for Ψ = `psi`.

    Under a power the budgets only scale. Otherwise each step linearizes V(b) = 0 and u(b) = cΨ
    together, so that no search for u⁻¹ is nested inside this one.
    """
    initial_budgets, loss = estimate_budget(xp, game, psi), game.loss
    # Scaling keeps the budgets in order, so one sort serves every step.
    active_sets = (
        summarize_active_sets(xp, loss, initial_budgets)
        if loss != LOG and game.generator <= POWER
        else None
    )
    initial_budget = initial_budgets[0].copy()

    def compute_threshold(budgets):
        if active_sets:
            return find_threshold(xp, loss, active_sets, budgets[0] / initial_budget)
        if loss == LOG:
            return None
        return find_threshold(xp, loss, summarize_active_sets(xp, loss, budgets))

    def take_newton_step(state):
        step_count, _, budgets, _ = state
        v, gamma, sensitivity = compute_infeasibility(xp, loss, budgets, compute_threshold(budgets))
        if game.generator <= POWER:
            budgets *= 1.0 + v / sum_classes(xp, sensitivity * budgets)
            return step_count + 1, abs(v).max(), budgets, gamma
        costs, derivative = compute_cost_and_derivative(xp, game, budgets)
        sensitivity = sensitivity / derivative
        c = (v + sum_classes(xp, sensitivity * costs)) / sum_classes(xp, sensitivity * psi)
        step = (c * psi - costs) / derivative
        return step_count + 1, abs(step).max(), budgets + step, gamma

    def is_unconverged(state):
        return (state[0] < MAX_STEPS) & (state[1] >= TOLERANCE)

    return while_loop(is_unconverged, take_newton_step, (0, 1.0, initial_budgets, psi))[-1]
