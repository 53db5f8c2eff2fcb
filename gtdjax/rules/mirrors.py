"""Mirror maps (Section 4.1).

The update moves a dual iterate θ*, projects it on the level set {ψ* ≤ level} (Assumption 4.1), and sets
θ = ∇ψ*(θ*), as in (4.3)-(4.4).
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gtdjax.core.checks import number
from gtdjax.core.parts import Number, Part
from gtdjax.core.sweeps import Sweep, select
from gtdjax.problems.instances import Instances
from gtdjax.rules import hints, roots
from gtdjax.rules.functions import Function
from gtdjax.rules.lanes import dot, power, total
from gtdjax.rules.projections import beyond_rounding

__all__ = ["Custom", "Mirror", "QNorm"]


class Mirror(Part):
    """Base of mirror maps. A ``level`` of None leaves θ* unconstrained."""

    level: Number = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        level = None if self.level is None else number("level", self.level, -np.inf, np.inf, "(]")
        self._set(level=None if isinstance(level, float) and level == np.inf else level)

    def evaluate(self, dual: Array) -> tuple[Array, Array]:
        """ψ*(θ*) and θ = ∇ψ*(θ*)."""
        raise TypeError(f"{type(self).__name__} must define evaluate(dual)")

    def to_dual(self, theta: Array) -> Array:
        """A θ* with ∇ψ*(θ*) = θ."""
        raise TypeError(f"{type(self).__name__} must define to_dual(theta)")

    def nearest(self, dual: Array, outside: Array) -> Array:
        """The Euclidean projection on the level set, in the lanes that are ``outside`` it."""
        raise TypeError(f"{type(self).__name__} must define nearest(dual, outside)")

    def bind(self, instances: Instances) -> Self:
        return self

    def constrain(self, dual: Array, count: Array) -> tuple[Array, Array, Array]:
        """The projected θ*, its θ, and ``count`` raised by one where the projection acts."""
        value, theta = self.evaluate(dual)
        if self.level is None:
            return dual, theta, count
        outside = value > self.level

        def project(point: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dual, theta, count = point
            dual = jnp.where(outside, self.nearest(dual, outside), dual)
            theta = jnp.where(outside, self.evaluate(dual)[1], theta)
            return dual, theta, count + beyond_rounding(value, self.level).astype(count.dtype)

        return hints.only_if(outside, project, (dual, theta, count))


def _norm_and_gradient(vector: Array, q: Any) -> tuple[Array, Array]:
    """‖v‖_q and ∇½‖v‖_q². Dividing by the largest entry keeps the powers in range."""
    largest = jnp.max(jnp.abs(vector), 0)
    relative = jnp.abs(vector) * hints.once(1 / jnp.where(largest == 0, 1, largest))
    weights = hints.once(power(relative, q - 1))
    mass = hints.once(jnp.where(largest == 0, 1, dot(weights, relative)))
    root = hints.once(power(mass, 1 / q))
    return largest * root, jnp.copysign(weights, vector) * hints.once(largest * root * root / mass)


class QNorm(Mirror):
    """ψ*(θ*) = ½‖θ*‖_q², for q > 1. At q = 2 the algorithm is the plain one, on a ball of radius √(2·level)."""

    q: Number

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(q=number("q", self.q, 1, np.inf, "()"))
        if self.level is not None:
            number("level", self.level, 0, np.inf, "(]")

    def evaluate(self, dual: Array) -> tuple[Array, Array]:
        size, theta = _norm_and_gradient(dual, self.q)
        return size * size / 2, theta

    def to_dual(self, theta: Array) -> Array:
        return _norm_and_gradient(theta, self.q / (self.q - 1))[1]

    def nearest(self, dual: Array, outside: Array) -> Array:
        # In units of the radius, the projection y of a = |θ*| solves y + μ·y^(q−1) = a with ‖y‖_q = 1.
        # Logarithms keep both equations well scaled for any q, however far outside θ* lies.
        radius = jnp.sqrt(2 * jnp.where(outside, self.level, 1))
        scaled = jnp.where(outside, jnp.abs(dual) / radius, 2)
        log_a = jnp.log(jnp.maximum(scaled, jnp.finfo(dual.dtype).tiny ** 0.5))
        log_mu, log_y = _solve_q_ball(*lax.stop_gradient((log_a, self.q)), ~outside)
        # These last Newton steps also carry the derivative, which the loops cannot.
        log_y = _refine(log_y, log_mu, log_a, self.q)[0]
        excess, slope = _excess(log_y, log_mu, log_a, self.q)
        log_y = _refine(log_y, log_mu - jnp.clip(excess / jnp.minimum(slope, -1e-30), -1e-3, 1e-3), log_a, self.q)[0]
        return jnp.sign(dual) * radius * jnp.exp(log_y)


def _refine(log_y: Array, log_mu: Array, log_a: Array, q: Any) -> tuple[Array, Array]:
    """A Newton step on log(y + μ·y^(q−1)) = log a, which is convex in log y; and d log y / d log μ."""
    own, pull = hints.once((jnp.exp(log_y - log_a), jnp.exp(log_mu + (q - 1) * log_y - log_a)))
    slope = own + (q - 1) * pull
    return log_y - jnp.log(own + pull) * (own + pull) / slope, -pull / slope


def _excess(log_y: Array, log_mu: Array, log_a: Array, q: Any) -> tuple[Array, Array]:
    """log ‖y‖_q and its derivative by log μ."""
    largest = jnp.max(log_y, 0)
    weights = jnp.exp(q * (log_y - largest))
    return largest + jnp.log(total(weights)) / q, dot(weights, _refine(log_y, log_mu, log_a, q)[1]) / total(weights)


def _solve_q_ball(log_a: Array, q: Any, done: Array) -> tuple[Array, Array]:
    def excess(log_mu: Array, _: Array) -> tuple[Array, Array, Array]:
        def advance(log_y: Array) -> tuple[Array, Array]:
            following = _refine(log_y, log_mu, log_a, q)[0]
            return following, ~jnp.any(jnp.abs(following - log_y) > roots.tolerance(log_y) * (1 + jnp.abs(log_y)), 0)

        log_y = roots.iterate(advance, jnp.minimum(log_a, (log_a - log_mu) / (q - 1)), done)
        return *_excess(log_y, log_mu, log_a, q), log_y

    # The guess moves along the normal at a, as far as a linear ψ* would need.
    size, normal = _norm_and_gradient(jnp.exp(log_a), q)
    guess = jnp.log(jnp.maximum(size - 1, jnp.finfo(size.dtype).eps) / dot(normal / size, normal / size))
    return roots.falling_root(excess, guess, log_a, done)


class Custom(Mirror):
    """A user's ψ*: a convex JAX function of one θ* (d,) that grows faster than linearly.

    >>> mirror = Custom(lambda dual: jnp.sum(jnp.cosh(dual)), level=100)
    """

    psi: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(psi=Function.of("mirror", self.psi))

    def evaluate(self, dual: Array) -> tuple[Array, Array]:
        return self.psi.in_lanes(dual.ndim - 1, dual), self.psi.gradient(dual)

    def to_dual(self, theta: Array) -> Array:
        return self.psi.mapped(_invert, theta.ndim - 1, theta)

    def nearest(self, dual: Array, outside: Array) -> Array:
        return self.psi.mapped(_project, dual.ndim - 1, self.level, dual, outside)

    def bind(self, instances: Instances) -> Self:
        origin = np.zeros(instances.first.n_features)
        bound = self._with(psi=self.psi.checked("mirror", (), origin))
        for cell in Sweep.of(bound).cells() if self.level is not None else ():
            mirror = select(bound, cell)
            with jax.enable_x64():
                # Most ψ* are least at the origin, which spares a search.
                least = float(mirror.psi(origin))
                least = least if least < mirror.level else float(mirror.psi(_invert(mirror.psi, jnp.asarray(origin))))
            if not mirror.level > least:
                raise ValueError(f"level must exceed the minimum of ψ*, which is {least:.6g}; got {mirror.level:.6g}")
        return bound


def _invert(psi: Function, theta: Array) -> Array:
    frozen, target = lax.stop_gradient((psi, theta))
    dual = roots.minimize(lambda dual: frozen.gradient(dual) - target, target / (1 + jnp.max(jnp.abs(target))))
    return dual - roots.solve_jacobian(frozen.gradient, dual, psi.gradient(dual) - theta)


def _project(psi: Function, level: Array, dual: Array, outside: Array) -> Array:
    """Solve y + μ∇ψ*(y) = θ* with ψ*(y) = level."""
    level = jnp.where(outside, level, 0)
    frozen, bound, start = lax.stop_gradient((psi, level, dual))

    def newton(mu: Array, point: Array, right: Array) -> Array:
        return roots.solve_jacobian(lambda y: y + mu * frozen.gradient(y), point, right)

    def excess(log_mu: Array, point: Array) -> tuple[Array, Array, Array]:
        mu = jnp.exp(log_mu)
        point = roots.minimize(lambda y: y + mu * frozen.gradient(y) - start, point)
        normal, scale = frozen.gradient(point), 1 + jnp.abs(bound)
        return (frozen(point) - bound) / scale, -mu * dot(normal, newton(mu, point, normal)) / scale, point

    # Where ψ* overflows at θ*, the search starts from a point on the way to it.
    near = roots.iterate(lambda y: (y / 2, jnp.abs(frozen(y / 2)) < 1e6 * (1 + jnp.abs(bound))), 2 * start, ~outside)
    normal = frozen.gradient(near)
    guess = jnp.log(jnp.maximum(jnp.abs(frozen(near) - bound) / dot(normal, normal), 1e-18))
    log_mu, point = roots.falling_root(excess, guess, near, ~outside)
    # This last Newton step on both equations also carries the derivative, which the loops cannot.
    mu, point = jnp.where(outside, jnp.exp(log_mu), 0), jnp.where(outside, point, start)
    normal = frozen.gradient(point)
    correction, along = newton(mu, point, dual - point - mu * psi.gradient(point)), newton(mu, point, normal)
    stride = (psi(point) - level + dot(normal, correction)) / jnp.where(outside, dot(normal, along), 1)
    return point + correction - stride * along


def read(mirror: Any) -> Mirror | None:
    if mirror is None or isinstance(mirror, Mirror):
        return mirror
    if not callable(mirror):
        raise ValueError(f"mirror must be gtdjax.mirrors.QNorm(q, level=…) or a function ψ*; got {mirror!r}")
    return Custom(mirror)
