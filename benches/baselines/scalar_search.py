"""The Newton search for one round, on lists in Python and on arrays under numba."""

import math

from numba.extending import overload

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
    force_inline,
)


def sort_ascending(values, scratch):
    return sorted(values)


@overload(sort_ascending)
def _sort_without_allocating(values, scratch):
    def sort_into_scratch(values, scratch):
        if len(values) > 32:
            scratch[:] = values
            scratch.sort()
            return scratch
        for k in range(len(values)):
            index = k
            while index and scratch[index - 1] > values[k]:
                scratch[index] = scratch[index - 1]
                index -= 1
            scratch[index] = values[k]
        return scratch

    return sort_into_scratch


@force_inline
def compute_infeasibility(loss, budgets, gamma):
    """Write the unnormalized minimizer to `gamma`, and return V(budgets) and its sum."""
    total = 0.0
    if loss == LOG:
        for k in range(len(budgets)):
            gamma[k] = term = math.exp(-budgets[k])
            total += term
        return math.log(total), total
    threshold, count, budget_sum, budget_square_sum = 1e300, 0.0, 0.0, 0.0
    for budget in sort_ascending(budgets, gamma):
        if budget >= threshold:
            break
        count += 1.0
        budget_sum += budget
        if loss == SPHERICAL:
            budget_square_sum += budget * budget
            threshold = (
                budget_sum + math.sqrt(budget_sum * budget_sum - count * (budget_square_sum - 1.0))
            ) / count
        else:
            threshold = (budget_sum + (2.0 if loss == BRIER else 1.0)) / count
    gamma_square_sum = 0.0
    for k in range(len(budgets)):
        gamma[k] = term = threshold - budgets[k] if budgets[k] < threshold else 0.0
        total += term
        gamma_square_sum += term * term
    return 1.0 - threshold + (0.25 * gamma_square_sum if loss == BRIER else 0.0), total


@force_inline
def substitute(game, psi, gamma, budgets, scaled_costs, scaled_psi):
    """Write the minimax prediction for Ψ = `psi` to `gamma`. The last three are scratch."""
    class_indices = range(len(psi))
    for k in class_indices:
        budgets[k] = estimate_budget(math, game, psi[k])
    total, is_smooth = 1.0, game.loss != LINEAR
    for _ in range(MAX_STEPS):
        v, total = compute_infeasibility(game.loss, budgets, gamma)
        sensitivity_sum = weighted_psi = weighted_cost = step_norm = 0.0
        if game.generator <= POWER:
            if abs(v) < TOLERANCE:
                break
            for k in class_indices:
                sensitivity = gamma[k] if is_smooth else 1.0 * (gamma[k] > 0.0)
                sensitivity_sum += sensitivity
                weighted_psi += sensitivity * budgets[k]
            scale = 1.0 + v * sensitivity_sum / weighted_psi
            for k in class_indices:
                budgets[k] *= scale
            continue
        for k in class_indices:
            cost, derivative = compute_cost_and_derivative(math, game, budgets[k])
            scaled_psi[k], scaled_costs[k] = psi[k] / derivative, cost / derivative
            sensitivity = gamma[k] if is_smooth else 1.0 * (gamma[k] > 0.0)
            sensitivity_sum += sensitivity
            weighted_psi += sensitivity * scaled_psi[k]
            weighted_cost += sensitivity * scaled_costs[k]
        c = (v * sensitivity_sum + weighted_cost) / weighted_psi
        for k in class_indices:
            step = c * scaled_psi[k] - scaled_costs[k]
            budgets[k] += step
            step_norm += abs(step)
        if step_norm < TOLERANCE:
            break
    for k in class_indices:
        gamma[k] /= total


def substitute_list(game, psi):
    gamma = psi[:]
    substitute(game, psi, gamma, psi[:], psi[:], psi[:])
    return gamma
