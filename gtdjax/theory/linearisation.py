"""The mean dynamics near the limit, which set the rate of convergence and the stationary spread."""

from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg

from gtdjax.rules.iterates import Iterates
from gtdjax.theory import penalties
from gtdjax.theory.dynamics import Dynamics, affine
from gtdjax.theory.host import on_host
from gtdjax.theory.limit_sets import LimitSet

AT_A_KINK = 1e12
"""Stands in for an infinite slope."""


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

    def smooth_generator(self, alpha: float, beta: float | None) -> np.ndarray:
        """With the modes at a kink slowed. They are still over first, and no longer spoil an exponential."""
        generator = self.generator(alpha, beta)
        is_instant = np.abs(generator).max(1, keepdims=True, initial=0) > AT_A_KINK / 1e3
        return np.where(is_instant, generator / AT_A_KINK**0.5, generator)

    def slowest_rate(self, alpha: float, beta: float | None) -> float:
        """The decay rate of the slowest mode of the mean ODE. It is negative if the limit is unstable."""
        return -float(np.linalg.eigvals(self.generator(alpha, beta)).real.max(initial=-np.inf))


_mirror_slope = on_host(lambda mirror, theta: jax.jacfwd(lambda v: mirror.evaluate(v)[1])(mirror.to_dual(theta)))


def linearise(iterates: Iterates, dynamics: Dynamics, limit: LimitSet) -> Linearisation:
    size = len(limit.theta)
    own = dynamics.drive[:, :-1]
    push = affine(dynamics.drive, limit.theta) + dynamics.Q @ limit.x
    if iterates.regularizer is not None:
        own = own - np.nan_to_num(penalties.hessian(iterates.regularizer, limit.theta), nan=AT_A_KINK, posinf=AT_A_KINK)
        push = push - penalties.gradient(iterates.regularizer, limit.theta)
    scale = max(
        float(np.linalg.norm(each[:, -1]) + np.linalg.norm(each[:, :-1]) * np.linalg.norm(limit.theta))
        for each in (dynamics.drive, dynamics.pull)
    )
    theta_rows, theta_binds = _reflected(np.hstack([own, dynamics.Q]), 0, limit.theta, push, scale)
    x_push = affine(dynamics.pull, limit.theta) - dynamics.G @ limit.x
    x_rows, x_binds = _reflected(np.hstack([dynamics.pull[:, :-1], -dynamics.G]), size, limit.x, x_push, scale)
    if (mirror := iterates.theta.mirror) is not None:
        theta_rows = (
            np.nan_to_num(_mirror_slope(mirror, _off_the_axes(limit.theta)), nan=0.0, posinf=AT_A_KINK) @ theta_rows
        )

    # On a boundary, the constraint holds the iterate's radial part still.
    theta_frame = _complement([*limit.null, *([limit.theta] if theta_binds else [])], size)
    x_frame = _complement([*dynamics.basis.null, *([limit.x] if x_binds else [])], size)
    frame = scipy.linalg.block_diag(theta_frame, x_frame if dynamics.G.any() else x_frame[:0])
    jacobian = frame @ np.vstack([theta_rows, x_rows]) @ frame.T
    return Linearisation(frame, jacobian, np.arange(len(frame)) < len(theta_frame), theta_binds or x_binds)


def _off_the_axes(theta: np.ndarray) -> np.ndarray:
    """Where a component is 0, a mirror's slope is 0 or infinite. Noise keeps a run away from there."""
    least = 0.05 * (np.abs(theta).max() or 1.0)
    return np.where(np.abs(theta) < least, least, theta)


def _reflected(
    rows: np.ndarray, first: int, point: np.ndarray, push: np.ndarray, scale: float
) -> tuple[np.ndarray, bool]:
    """The rows with the pull −μ·point of a boundary that cancels ``push``, and whether there is one."""
    if np.linalg.norm(push) <= 1e-6 * scale or not point.any():
        return rows, False
    return rows - push @ point / (point @ point) * np.eye(len(point), rows.shape[1], first), True


def _complement(vectors: list[np.ndarray], size: int) -> np.ndarray:
    return scipy.linalg.null_space(np.array(vectors)).T if vectors else np.eye(size)
