"""The set that an algorithm aims at: the rest points of its projected mean ODE."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize

from gtdjax.rules.algorithm import Evaluator
from gtdjax.rules.gtd import GTDa
from gtdjax.theory import penalties
from gtdjax.theory.fields import Field

SINGULAR = 1e-12


class LimitSet(NamedTuple):
    """The points ``theta`` + nullᵀz with ‖z‖ ≤ ``slack``. ``theta`` is the one of least norm."""

    theta: np.ndarray
    null: np.ndarray
    slack: float
    x: np.ndarray


class Dynamics(NamedTuple):
    """With r = Aθ + b, the mean directions are P·r + Q·x for θ and r − G·x for x. G is zero if there is no x."""

    A: np.ndarray
    b: np.ndarray
    P: np.ndarray
    Q: np.ndarray
    G: np.ndarray
    whiten: np.ndarray

    @classmethod
    def of(cls, algorithm: Evaluator, field: Field) -> "Dynamics":
        m, identity = field.raw, np.eye(field.basis.span.shape[1])
        P = algorithm.mean_directions(m, identity, 0 * identity)[0]
        Q, decay = algorithm.mean_directions(m, 0 * identity, identity)
        return cls(m.A, m.b, P, Q, -decay, field.basis.whiten)

    def tracker(self, pressure: float = 0.0) -> np.ndarray:
        """The map from r to the x at which x rests, when its ball pushes back with ``pressure`` · x."""
        decay = self.G + pressure * np.eye(len(self.G))
        return self.whiten.T @ np.linalg.pinv(self.whiten @ decay @ self.whiten.T) @ self.whiten

    def slow_gain(self, pressure: float = 0.0) -> np.ndarray:
        """The map from r to the direction of θ, once x is at rest."""
        return self.P + self.Q @ self.tracker(pressure)


def limit_set(algorithm: Evaluator, field: Field) -> LimitSet:
    """Θ_opt (3.17), the saddle points of (4.31) if the x-ball binds, or the TD fixed points.

    For a user's algorithm that does not state its mean directions, it is Θ_opt.
    """
    if field.leaves_span:
        raise ValueError(
            "trace_clip moves traces out of the span of the features, which breaks (3.51) and leaves no known limit; "
            "clip by rescaling, or use independent features"
        )
    dynamics, radius = (
        Dynamics.of(algorithm if algorithm.has_mean_directions else GTDa(0, 0), field),
        algorithm.aim.x_radius,
    )
    found = _rest(algorithm, field, dynamics, 0.0)
    if radius is None or np.linalg.norm(found.x) <= radius:
        return found

    def excess(pressure: float) -> float:
        return float(np.linalg.norm(_rest(algorithm, field, dynamics, pressure).x) - radius)

    return _rest(algorithm, field, dynamics, _least_multiplier(excess, float(np.linalg.norm(dynamics.G, 2))))


def _rest(algorithm: Evaluator, field: Field, dynamics: Dynamics, pressure: float) -> LimitSet:
    gain, regularizer = dynamics.slow_gain(pressure), algorithm.regularizer
    M, c = gain @ dynamics.A, gain @ dynamics.b
    theta, null = least_squares(field)
    if penalties.ridge_weight(regularizer) != 0:
        try:
            theta = penalties.balance(M, c, regularizer)
            null = penalties.flat_directions(regularizer, theta, null)
        except ValueError:
            if algorithm.aim.theta_radius is None:
                raise
            # J + p may have no minimum but on the ball.
            theta, null = np.full(len(c), np.inf), null[:0]
    elif len(null) > len(field.basis.null) and np.linalg.norm(M @ theta + c) > 1e-9 * np.linalg.norm(c):
        # Aθ + b = 0 has no solution, and this algorithm weighs the residual otherwise than J does.
        theta = np.linalg.lstsq(M, -c, rcond=SINGULAR)[0]
    theta = theta - null.T @ (null @ theta) if len(null) else theta

    excess, radius = _constraint(algorithm), algorithm.aim.theta_radius
    slack = np.sqrt(max(radius**2 - theta @ theta, 0)) if radius is not None else np.inf
    if excess(theta) > 0 and not (radius is None and _meets(excess, theta, null)):
        # On the boundary of a ball or a level set, the reflection is a multiple of θ (Section 4.1.1).
        def pushed(multiplier: float) -> np.ndarray:
            return penalties.balance(M - multiplier * np.eye(len(c)), c, regularizer)

        theta = pushed(_least_multiplier(lambda mu: excess(pushed(mu)), 2 * float(np.linalg.norm(M, 2))))
        null, slack = null[:0], 0.0
    return LimitSet(theta, null, slack, dynamics.tracker(pressure) @ (dynamics.A @ theta + dynamics.b))


def least_squares(field: Field) -> tuple[np.ndarray, np.ndarray]:
    """A minimiser of J, and orthonormal rows that span the directions in which J is flat."""
    left, values, right = np.linalg.svd(field.A)
    kept, whiten = values > SINGULAR * max(values[0], 1), field.basis.whiten
    theta = -whiten.T @ right[kept].T @ (left[:, kept].T @ field.b / values[kept])
    return theta, np.vstack([field.basis.null, np.linalg.qr((right[~kept] @ whiten).T)[0].T])


_mirror_value = penalties.on_host(lambda mirror, theta: mirror.evaluate(mirror.to_dual(theta))[0])


def _constraint(algorithm: Evaluator) -> Callable[[np.ndarray], float]:
    """A function of θ that is positive outside the constraint set."""
    radius, mirror, _ = algorithm.aim
    if mirror is not None and mirror.level is not None and mirror.level < np.inf:
        return lambda theta: float(_mirror_value(mirror, theta)) - mirror.level
    return lambda theta: -1.0 if radius is None else float(np.linalg.norm(theta)) - radius


def _meets(excess: Callable[[np.ndarray], float], theta: np.ndarray, null: np.ndarray) -> bool:
    """Whether some other optimum lies in a mirror's level set, which the one of least norm does not."""
    return bool(len(null)) and scipy.optimize.minimize(lambda z: excess(theta + z @ null), np.zeros(len(null))).fun <= 0


def _least_multiplier(excess: Callable[[float], float], guess: float) -> float:
    """The multiplier at which a constraint holds with equality. ``excess`` is negative for large ones."""
    high = guess or 1.0
    while excess(high) > 0:
        high *= 4
        if high > 1e250:
            raise ValueError("no point satisfies the constraints; a mirror's level set must hold the minimum of ψ*")
    low = high / 2
    while excess(low) <= 0:
        if low < 1e-18 * (guess or 1.0):
            return low
        low, high = low / 2, low
    return scipy.optimize.brentq(excess, low, high, xtol=1e-300, rtol=1e-15)
