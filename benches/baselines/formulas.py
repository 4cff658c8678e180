"""The losses and generators of AA-QS, written once over `xp`: math, numpy or jax.numpy."""

from typing import NamedTuple

from numba.extending import register_jitable

LOG, BRIER, SPHERICAL, LINEAR = range(4)
SUM, POWER, FOCAL, EXPONENTIAL = range(4)
LOSSES = ("log", "brier", "spherical", "linear")
GENERATORS = ("sum", "power", "focal", "exponential")

# The search stops once |V| is this small, which gives predictions accurate to about 1e-9.
TOLERANCE = 1e-10
MAX_STEPS = 50
# Log weights are clamped to this before exp, so that subnormal numbers slow no baseline.
MIN_LOG_WEIGHT = -500.0
# Up to this many rounds, no weight underflows if Bayes' rule multiplies probabilities directly.
MAX_ROUNDS_FOR_PRODUCTS = 5_000

# Plain Python when called from Python; compiled into the caller under numba.
force_inline = register_jitable(fastmath=True, error_model="numpy", forceinline=True)


class Game(NamedTuple):
    """Numeric fields only, so that numba accepts it and JAX can hash it. Focal has gamma = 2."""

    loss: int
    generator: int
    parameter: float
    eta: float

    @classmethod
    def from_names(cls, loss, generator, parameter, eta):
        return cls(LOSSES.index(loss), GENERATORS.index(generator), float(parameter), float(eta))


@force_inline
def is_bayes(game):
    return game.loss == LOG and game.generator == SUM and game.eta == 1.0


@force_inline
def apply_generator(xp, game, x):
    a = game.parameter
    if game.generator == SUM:
        return x
    if game.generator == POWER:
        if a == 2.0:
            return x * x
        return xp.sqrt(x) if a == 0.5 else xp.exp(a * xp.log(x))
    if game.generator == FOCAL:
        complement = 1.0 - xp.exp(-x)
        return complement * complement * x
    return (xp.exp(a * x) - 1.0) * (1.0 / a)


@force_inline
def compute_cost_and_derivative(xp, game, x):
    """Return u(x) and u′(x) for focal and exponential. The search under a power needs neither."""
    if game.generator == FOCAL:
        probability = xp.exp(-x)
        complement = 1.0 - probability
        return complement * complement * x, complement * (complement + 2.0 * probability * x)
    derivative = xp.exp(game.parameter * x)
    return (derivative - 1.0) * (1.0 / game.parameter), derivative


@force_inline
def estimate_budget(xp, game, y):
    """Return u⁻¹(y). For focal it is an estimate, which the search refines along with c."""
    a = game.parameter
    if game.generator == SUM:
        return y
    if game.generator == POWER:
        if a == 2.0:
            return xp.sqrt(y)
        return y * y if a == 0.5 else xp.exp(xp.log(y) * (1.0 / a))
    if game.generator == FOCAL:
        return xp.exp(xp.log(y) * (1.0 / 3.0)) / (1.0 + 0.6 * y) + y
    return xp.log(1.0 + a * y) * (1.0 / a)


@force_inline
def compute_exponent(xp, game, p, square_sum):
    """Return −η u(λ) for probability `p` of a forecast whose squares sum to `square_sum`."""
    if game.loss == LOG:
        ln = xp.log(p)
        if game.generator == SUM:
            return game.eta * ln
        if game.generator == POWER and game.parameter == 2.0:
            ln *= ln
            ln *= -game.eta
            return ln
        if game.generator == FOCAL:
            complement = 1.0 - p
            complement *= complement
            ln *= complement
            ln *= game.eta
            return ln
        loss = -ln
    elif game.loss == BRIER:
        loss = -2.0 * p
        loss += square_sum + 1.0
    elif game.loss == SPHERICAL:
        loss = p * (-1.0 / xp.sqrt(square_sum))
        loss += 1.0
    else:
        loss = 1.0 - p
    loss = apply_generator(xp, game, loss)
    loss *= -game.eta
    return loss


@force_inline
def needs_square_sum(game):
    return game.loss == BRIER or game.loss == SPHERICAL
