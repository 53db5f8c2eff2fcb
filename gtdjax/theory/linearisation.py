"""The mean dynamics near the limit, which set the rate of convergence and the stationary spread."""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg

from gtdjax.rules.linear import LinearAlgorithm
from gtdjax.rules.stepsizes import Schedule
from gtdjax.theory import penalties
from gtdjax.theory.fields import Field
from gtdjax.theory.limit_sets import Dynamics, LimitSet


def constant_stepsizes(algorithm: Any, purpose: str) -> tuple[Any, Any]:
    """α and β, which is None if there is no x. Either may be swept."""
    if not isinstance(algorithm, LinearAlgorithm):
        raise ValueError(f"{purpose} needs an algorithm with stepsizes; {type(algorithm).__name__} has none")
    alpha, beta, eta = algorithm.alpha, getattr(algorithm, "beta", None), getattr(algorithm, "eta", None)
    if isinstance(alpha, Schedule) or isinstance(beta, Schedule) or algorithm.optimizer is not None:
        raise ValueError(f"{purpose} needs constant stepsizes and no optimizer; use simulate for schedules")
    return alpha, beta if eta is None else alpha * eta


class Linearisation(NamedTuple):
    """In the coordinates z = frame·(θ − θ*, x − x*), the mean update is z ← z + diag(rates)·jacobian·z.

    The rows of ``frame`` span the directions that move, those of θ first. ``binding`` says that a constraint acts.
    """

    frame: np.ndarray
    jacobian: np.ndarray
    is_theta: np.ndarray
    binding: bool

    def rates(self, alpha: float, beta: float | None) -> np.ndarray:
        return np.where(self.is_theta, alpha, beta or 0.0)

    def generator(self, alpha: float, beta: float | None) -> np.ndarray:
        """The matrix of the mean ODE, in which one step lasts α."""
        return self.rates(1.0, (beta or 0.0) / alpha)[:, None] * self.jacobian

    def slowest_rate(self, alpha: float, beta: float | None) -> float:
        """The decay rate of the slowest mode of the mean ODE. It is negative if the limit is unstable."""
        return -float(np.linalg.eigvals(self.generator(alpha, beta)).real.max(initial=-np.inf))


_mirror_slope = penalties.on_host(
    lambda mirror, theta: jax.jacfwd(lambda v: mirror.evaluate(v)[1])(mirror.to_dual(theta))
)


def linearise(algorithm: Any, field: Field, limit: LimitSet) -> Linearisation:
    dynamics, size = Dynamics.of(algorithm, field), len(limit.theta)
    residual = dynamics.A @ limit.theta + dynamics.b
    own, push = dynamics.P @ dynamics.A, dynamics.P @ residual + dynamics.Q @ limit.x
    if algorithm.regularizer is not None:
        own = own - np.nan_to_num(penalties.hessian(algorithm.regularizer, limit.theta), nan=1e12, posinf=1e12)
        push = push - penalties.gradient(algorithm.regularizer, limit.theta)
    scale = float(np.linalg.norm(dynamics.b) + np.linalg.norm(dynamics.A) * np.linalg.norm(limit.theta))
    theta_rows, theta_binds = _reflected(np.hstack([own, dynamics.Q]), 0, limit.theta, push, scale)
    x_push = residual - dynamics.G @ limit.x if dynamics.G.any() else 0 * residual
    x_rows, x_binds = _reflected(np.hstack([dynamics.A, -dynamics.G]), size, limit.x, x_push, scale)
    if algorithm.mirror is not None:
        theta_rows = np.nan_to_num(_mirror_slope(algorithm.mirror, limit.theta), nan=0.0, posinf=1e12) @ theta_rows

    # On a boundary, the constraint holds the iterate's radial part still.
    theta_frame = _complement([*limit.null, *([limit.theta] if theta_binds else [])], size)
    x_frame = _complement([*field.basis.null, *([limit.x] if x_binds else [])], size)[: None if dynamics.G.any() else 0]
    frame = scipy.linalg.block_diag(theta_frame, x_frame)
    jacobian = frame @ np.vstack([theta_rows, x_rows]) @ frame.T
    return Linearisation(frame, jacobian, np.arange(len(frame)) < len(theta_frame), theta_binds or x_binds)


def _reflected(
    rows: np.ndarray, first: int, point: np.ndarray, push: np.ndarray, scale: float
) -> tuple[np.ndarray, bool]:
    """The rows with the pull −μ·point of a boundary that cancels ``push``, and whether there is one."""
    if np.linalg.norm(push) <= 1e-6 * scale or not point.any():
        return rows, False
    return rows - push @ point / (point @ point) * np.eye(len(point), rows.shape[1], first), True


def _complement(vectors: list[np.ndarray], size: int) -> np.ndarray:
    return scipy.linalg.null_space(np.array(vectors)).T if vectors else np.eye(size)
