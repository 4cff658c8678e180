"""Losses, generators and the minimax substitution in plain Python."""

import math
from itertools import pairwise


def compute_dot(a, b):
    return math.fsum(p * q for p, q in zip(a, b, strict=True))


def normalize(weights):
    weight_sum = math.fsum(weights)
    return [weight / weight_sum for weight in weights]


def compute_softmax(exponents):
    maximum = max(exponents)
    return normalize([math.exp(exponent - maximum) for exponent in exponents])


def find_root(function, low, high):
    """Return the root above `low` of an increasing function. `high` is an initial estimate."""
    while function(high) < 0:
        low, high = high, high + 2 * (high - low)
    for _ in range(58):
        middle = (low + high) / 2
        low, high = (middle, high) if function(middle) < 0 else (low, middle)
    return high


def find_simplex_threshold(offsets, target_sum):
    """Return the s for which Σ (s − offset)₊ = `target_sum`."""
    offsets = sorted(offsets)
    return min((target_sum + sum(offsets[:n])) / n for n in range(1, len(offsets) + 1))


def evaluate_custom_generator(x):
    """Return u(x) for the `Custom` generator under test."""
    return x + x * x


def build_focal_functions(gamma):
    def u(x):
        return (-math.expm1(-x)) ** gamma * x

    def compute_derivative(x):
        complement = -math.expm1(-x)
        return complement**gamma + gamma * complement ** (gamma - 1) * math.exp(-x) * x

    def compute_inverse(y):
        x = y + 1.0
        for _ in range(100 if y > 0 else 0):
            # Newton's method on ln u against ln x, which is concave.
            step = math.log(u(x) / y) * u(x) / (compute_derivative(x) * x)
            x *= math.exp(-step)
            if abs(step) < 1e-9:
                return x
        return 0.0

    return u, compute_derivative, compute_inverse


# u, u′ and u⁻¹.
GENERATORS = {
    "sum": lambda g: (lambda x: x, lambda x: 1.0, lambda y: y),
    "power": lambda g: (lambda x: x**g.p, lambda x: g.p * x ** (g.p - 1), lambda y: y ** (1 / g.p)),
    "focal": lambda g: build_focal_functions(g.gamma),
    "exponential": lambda g: (
        lambda x: math.expm1(g.a * x) / g.a,
        lambda x: math.exp(g.a * x),
        lambda y: math.log1p(g.a * y) / g.a,
    ),
    "custom": lambda g: (
        evaluate_custom_generator,
        lambda x: 1 + 2 * x,
        lambda y: 2 * y / (1 + math.sqrt(1 + 4 * y)),
    ),
}


def get_sign(x):
    return (x > 0) - (x < 0)


class Cost:
    """u∘loss. A subclass defines `compute_loss` and `compute_gradient`."""

    def __init__(self, loss, generator):
        self.loss, self.generator = loss, generator
        self.u, self.u_derivative, self.u_inverse = GENERATORS[generator.name](generator)

    def __call__(self, x, y):
        return self.u(self.compute_loss(x, float(y)))

    def normalize_forecast(self, x):
        return normalize(x) if self.loss.kind == "class" else x

    def compute_mixture(self, weights, forecasts):
        """Return the weighted mean, clamped so that it is exact for equal forecasts."""
        return [
            min(max(compute_dot(weights, c), min(c)), max(c)) for c in zip(*forecasts, strict=True)
        ]

    def linearize_costs(self, prediction, forecasts, y):
        """Return the learner's and the experts' costs under the gradient trick."""
        scale = self.u_derivative(self.compute_loss(prediction, float(y)))
        gradient = [
            scale * derivative for derivative in self.compute_gradient(prediction, float(y))
        ]
        return compute_dot(gradient, prediction), [compute_dot(gradient, x) for x in forecasts]


class Log(Cost):
    def normalize_forecast(self, x):
        return normalize([max(p, self.loss.floor) for p in normalize(x)])

    def compute_loss(self, x, y):
        return math.log1p(math.fsum(p for k, p in enumerate(x) if k != y) / x[int(y)])

    def compute_gradient(self, x, y):
        return [-(k == y) / p for k, p in enumerate(x)]

    def fit_budgets(self, budgets):
        """Return the forecast with the minimum excess over `budgets`, and that excess."""
        return compute_softmax([-b for b in budgets]), math.log(
            sum(math.exp(-b) for b in budgets) + 1e-300
        )


class Brier(Cost):
    def compute_loss(self, x, y):
        return sum((p - (k == y)) ** 2 for k, p in enumerate(x))

    def compute_gradient(self, x, y):
        return [2 * (p - (k == y)) for k, p in enumerate(x)]

    def fit_budgets(self, budgets):
        threshold = find_simplex_threshold(budgets, 2)
        x = [max(threshold - b, 0) / 2 for b in budgets]
        return x, compute_dot(x, x) + 1 - threshold


class Spherical(Cost):
    def compute_loss(self, x, y):
        return 1 - x[int(y)] / math.hypot(*x)

    def compute_gradient(self, x, y):
        norm = math.hypot(*x)
        return [x[int(y)] * p / norm**3 - (k == y) / norm for k, p in enumerate(x)]

    def fit_budgets(self, budgets):
        offsets = sorted(budgets)
        for n in range(1, len(offsets) + 1):
            mean = sum(offsets[:n]) / n
            threshold = mean + math.sqrt((1 - sum((b - mean) ** 2 for b in offsets[:n])) / n)
            if n == len(offsets) or threshold <= offsets[n]:
                break
        return normalize([max(threshold - b, 0) for b in budgets]), 1 - threshold


class Linear(Cost):
    def compute_loss(self, x, y):
        return 1 - x[int(y)]

    def compute_gradient(self, x, y):
        return [-float(k == y) for k in range(len(x))]

    def fit_budgets(self, budgets):
        threshold = find_simplex_threshold(budgets, 1)
        return [max(threshold - b, 0) for b in budgets], 1 - threshold


class Square(Cost):
    power = 2

    def compute_loss(self, x, y):
        return abs(x[0] - y) ** self.power

    def compute_gradient(self, x, y):
        return [self.power * get_sign(x[0] - y) * abs(x[0] - y) ** (self.power - 1)]

    def fit_budgets(self, budgets, low, high):
        low_radius, high_radius = (b ** (1 / self.power) for b in budgets)
        return [low + low_radius], high - low - low_radius - high_radius


class Absolute(Square):
    power = 1


class Percentage(Cost):
    def compute_loss(self, x, y):
        return abs(x[0] - y) / abs(y)

    def compute_gradient(self, x, y):
        return [get_sign(x[0] - y) / abs(y)]


class Pinball(Cost):
    def compute_loss(self, x, y):
        return compute_dot(self.compute_gradient(x, y), [q - y for q in x])

    def compute_gradient(self, x, y):
        return [((y < q) - tau) / len(x) for q, tau in zip(x, self.loss.levels, strict=True)]


class CRPS(Cost):
    def iterate_cells(self, x, y):
        """Yield each grid cell's CDF value, and its lengths below and above `y`."""
        for f, (low, high) in zip(x, pairwise(self.loss.grid), strict=False):
            yield f, max(min(y, high) - low, 0), max(high - max(y, low), 0)

    def compute_loss(self, x, y):
        outside = max(self.loss.grid[0] - y, y - self.loss.grid[-1], 0)
        return outside + sum(
            f**2 * low + (1 - f) ** 2 * high for f, low, high in self.iterate_cells(x, y)
        )

    def compute_gradient(self, x, y):
        return [
            2 * f * below - 2 * (1 - f) * above for f, below, above in self.iterate_cells(x, y)
        ] + [0]


class LogDensity(Cost):
    def compute_loss(self, x, y):
        return -x[0]

    def compute_mixture(self, weights, forecasts):
        maximum = max(x[0] for x in forecasts)
        return [
            maximum
            + math.log(
                compute_dot(weights, [math.exp(x[0] - maximum) for x in forecasts]) / sum(weights)
            )
        ]

    def linearize_costs(self, prediction, forecasts, y):
        """The pool is linear in the densities, not in their logarithms."""
        scale = self.u_derivative(-prediction[0])
        return -scale, [-scale * math.exp(x[0] - prediction[0]) for x in forecasts]


def build_cost(loss, generator):
    return globals()[type(loss).__name__](loss, generator)


def solve_minimax(cost, psi, outcomes, method):
    """Return the prediction feasible for the minimum scaling or shift of `psi`."""
    bounds = () if cost.loss.kind == "class" else outcomes
    if bounds and bounds[0] == bounds[1]:
        return [bounds[0]]

    unit = 1 if method == "ratio" else max(psi)

    def fit_relaxed_budgets(relaxation):
        cost_budgets = [
            relaxation * p if method == "ratio" else p - min(psi) + relaxation * unit for p in psi
        ]
        return cost.fit_budgets([cost.u_inverse(a) for a in cost_budgets], *bounds)

    return fit_relaxed_budgets(
        find_root(lambda relaxation: -fit_relaxed_budgets(relaxation)[1], 0.0, 1.0)
    )[0]
