"""Solving Mθ + c = ∇p(θ), for a regulariser p."""

from collections.abc import Callable

import jax
import numpy as np
import scipy.linalg

from gtdjax.rules.regularizers import Regularizer
from gtdjax.theory.basis import pseudo_inverse
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.host import on_host

NEWTON_STEPS = 300

gradient = on_host(lambda regularizer, theta: regularizer.gradient(theta))
hessian = on_host(lambda regularizer, theta: jax.jacfwd(regularizer.gradient)(theta))


def ridge_weight(regularizer: Regularizer | None) -> float | None:
    """The w for which p = ½w‖θ‖², or None if p is not known to be of that form."""
    if regularizer is None:
        return 0.0
    if regularizer.power_law is None:
        return None
    weight, exponent = regularizer.power_law
    return float(weight) if weight == 0 or exponent == 2 else None


def balance(M: np.ndarray, c: np.ndarray, regularizer: Regularizer | None) -> np.ndarray:
    """A θ with Mθ + c = ∇p(θ)."""
    identity = np.eye(len(c))
    if (weight := ridge_weight(regularizer)) is not None:
        return pseudo_inverse(weight * identity - M) @ c
    if regularizer is not None and regularizer.power_law is not None:
        # ∇p has infinite slope at 0, but its inverse is smooth, so solve for u = ∇p(θ).
        scale, power = map(float, regularizer.power_law)
        exponent = 1 / (power - 1)

        def theta(u: np.ndarray) -> np.ndarray:
            return np.sign(u) * np.abs(u / scale) ** exponent

        def jacobian(u: np.ndarray) -> np.ndarray:
            return M * (exponent / scale * np.abs(u / scale) ** (exponent - 1)) - identity

        return theta(_newton(lambda u: M @ theta(u) + c - u, jacobian, 0 * c, float(np.linalg.norm(c))))
    return _newton(
        lambda theta: M @ theta + c - gradient(regularizer, theta),
        lambda theta: M - np.nan_to_num(hessian(regularizer, theta), nan=1e12, posinf=1e12, neginf=-1e12),
        np.linalg.lstsq(1e-3 * np.abs(M).max() * identity - M, c)[0],
        float(np.linalg.norm(c) + np.linalg.norm(gradient(regularizer, 0 * c))),
    )


def _newton(
    function: Callable[..., np.ndarray], jacobian: Callable[..., np.ndarray], point: np.ndarray, scale: float
) -> np.ndarray:
    def size(point: np.ndarray) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            return float(np.nan_to_num(np.linalg.norm(function(point)), nan=np.inf))

    for _ in range(NEWTON_STEPS):
        error = size(point)
        slope = jacobian(point)
        # Scaling the columns keeps a steep coordinate from hiding the others.
        norms = np.maximum(np.linalg.norm(slope, axis=0), 1e-10 * np.abs(slope).max(initial=1e-290).clip(max=1))
        step = -np.linalg.lstsq(slope / norms, function(point))[0] / norms
        length = next((t for t in 0.5 ** np.arange(60) if size(point + t * step) < (1 - t / 4) * error), None)
        if length is None:
            break
        point = point + length * step
    if size(point) > 1e-7 * scale + 1e-14:
        raise NotCovered("no optimum of J + p was found: regularizer must be convex and differentiable")
    return point


def flat_directions(regularizer: Regularizer | None, theta: np.ndarray, null: np.ndarray) -> np.ndarray:
    """The orthonormal directions among the rows of ``null`` along which p is flat too."""
    if regularizer is None or ridge_weight(regularizer) == 0:
        return null
    if regularizer.power_law is not None or not len(null):
        return null[:0]
    reach = 1 + np.linalg.norm(theta)
    curvature = np.nan_to_num(hessian(regularizer, theta), nan=1.0, posinf=1.0, neginf=1.0)
    candidates = scipy.linalg.null_space(curvature @ null.T, rcond=1e-10).T @ null
    if np.abs(curvature @ null.T).max() <= 1e-12 * np.abs(curvature).max():
        candidates = null
    # A Hessian can vanish at one point, as that of θ⁴ does, so look further out as well.
    at = gradient(regularizer, theta)
    flat = [
        all(np.allclose(gradient(regularizer, theta + side * reach * row), at, 1e-9, 1e-12) for side in (-1, 1))
        for row in candidates
    ]
    return candidates[np.array(flat, bool)]
