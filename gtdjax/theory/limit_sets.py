"""The set that an algorithm aims at: the rest points of its projected mean ODE."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize

from gtdjax.theory import penalties
from gtdjax.theory.dynamics import Dynamics, affine
from gtdjax.theory.fields import Field
from gtdjax.theory.forms import not_covered
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.host import on_host
from gtdjax.theory.subject import Aim

SINGULAR = 1e-12


class LimitSet(NamedTuple):
    """The points ``theta`` + nullᵀz with ‖z‖ ≤ ``slack``. ``theta`` is the one of least norm."""

    theta: np.ndarray
    null: np.ndarray
    slack: float
    x: np.ndarray


def limit_set(aim: Aim, field: Field, dynamics: Dynamics) -> LimitSet:
    """Θ_opt (3.17), the saddle points of (4.31) if the x-ball binds, or the rule's own fixed points."""
    if not field.basis.is_resolved:
        raise NotCovered(
            "some features differ only in states so rare, or by so little, that rounding decides the limit; "
            "explore more evenly, or merge those features"
        )
    found = _rest(aim, field, dynamics, 0.0)
    radius = aim.x_radius
    if radius is None or np.linalg.norm(found.x) <= radius:
        return found

    def excess(pressure: float) -> float:
        return float(np.linalg.norm(_rest(aim, field, dynamics, pressure).x) - radius)

    return _rest(aim, field, dynamics, _least_multiplier(excess, float(np.linalg.norm(dynamics.G, 2))))


def _rest(aim: Aim, field: Field, dynamics: Dynamics, pressure: float) -> LimitSet:
    slow = dynamics.slow(pressure)
    M = slow[:, :-1]
    c = slow[:, -1]
    theta, null = _free_rest(aim, field, dynamics, M, c)
    excess = _constraint(aim)
    radius = aim.theta_radius
    slack = np.inf if radius is None else np.sqrt(max(float(radius) ** 2 - theta @ theta, 0))
    if excess(theta) > 0 and not (radius is None and _meets(excess, theta, null)):
        # On the boundary of a ball or a level set, the reflection is a multiple of θ (Section 4.1.1).
        def pushed(multiplier: float) -> np.ndarray:
            return penalties.balance(M - multiplier * np.eye(len(c)), c, aim.regularizer)

        theta = pushed(_least_multiplier(lambda mu: excess(pushed(mu)), 2 * float(np.linalg.norm(M, 2))))
        null = null[:0]
        slack = 0.0
    return LimitSet(theta, null, slack, dynamics.tracker(pressure) @ affine(dynamics.pull, theta))


def _free_rest(
    aim: Aim, field: Field, dynamics: Dynamics, M: np.ndarray, c: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The least-norm θ with Mθ + c = ∇p(θ), and the directions along which the solutions extend."""
    # The field's own factors keep the digits that M, which may hold A twice, has lost.
    theta, null = least_squares(field) if dynamics.rests_at_td_solution else _zeros_of(M, c, field)
    if penalties.ridge_weight(aim.regularizer) != 0:
        try:
            theta = penalties.balance(M, c, aim.regularizer)
            null = penalties.flat_directions(aim.regularizer, theta, null)
        except NotCovered:
            if aim.theta_radius is None:
                raise
            # J + p may have no minimum but on the ball.
            return np.full(len(c), np.inf), null[:0]
    elif len(null) > len(field.basis.null) and np.linalg.norm(M @ theta + c) > 1e-9 * np.linalg.norm(c):
        if not dynamics.rests_at_td_solution:
            raise not_covered(aim.name, "its mean direction is nowhere zero")
        # Aθ + b = 0 has no solution, and this algorithm weighs the residual otherwise than J does.
        theta = np.linalg.lstsq(M, -c, rcond=SINGULAR)[0]
    return (theta - null.T @ (null @ theta) if len(null) else theta), null


def _zeros_of(M: np.ndarray, c: np.ndarray, field: Field) -> tuple[np.ndarray, np.ndarray]:
    """A least-squares solution of Mθ + c = 0, and orthonormal rows that span the null space of M."""
    scaling = np.vstack([field.basis.whiten, field.basis.null / np.linalg.norm(field.basis.color)])
    left, values, right = np.linalg.svd(scaling @ M @ scaling.T)
    kept = values > SINGULAR * values[0]
    theta = -scaling.T @ right[kept].T @ (left[:, kept].T @ scaling @ c / values[kept])
    return theta, np.linalg.qr((right[~kept] @ scaling).T)[0].T


def least_squares(field: Field) -> tuple[np.ndarray, np.ndarray]:
    """A minimiser of J, and orthonormal rows that span the directions in which J is flat."""
    own = field.basis
    whiten = own.whiten
    balanced = own.balanced(field.A)
    # Emphasis can weigh a rare state far more than ξ does.
    weights = np.maximum(np.abs(balanced).max(1), 1)
    balanced /= weights[:, None]
    strengths = np.linalg.svd(balanced, compute_uv=False)
    kept = strengths > SINGULAR * max(strengths[0], 1)
    if kept.all():
        return (whiten.T * own.sizes) @ np.linalg.solve(balanced, -field.b / own.sizes / weights), own.null
    left, values, right = np.linalg.svd(field.A)
    theta = -whiten.T @ right[kept].T @ (left[:, kept].T @ field.b / values[kept])
    return theta, np.vstack([field.basis.null, np.linalg.qr((right[~kept] @ whiten).T)[0].T])


_mirror_value = on_host(lambda mirror, theta: mirror.evaluate(mirror.to_dual(theta))[0])


def _constraint(aim: Aim) -> Callable[[np.ndarray], float]:
    """A function of θ that is positive outside the constraint set."""
    radius = aim.theta_radius
    mirror = aim.mirror
    if mirror is not None and mirror.level is not None and mirror.level < np.inf:
        level = float(mirror.level)
        return lambda theta: float(_mirror_value(mirror, theta)) - level
    return lambda theta: -1.0 if radius is None else float(np.linalg.norm(theta) - radius)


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
