"""Mirror maps (Section 4.1).

The update moves a dual iterate θ*, projects it on the level set {ψ* ≤ level} (Assumption 4.1), and sets
θ = ∇ψ*(θ*), as in (4.3)-(4.4).
"""

import abc
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from gtdjax.core.checks import between, number
from gtdjax.core.parts import Number, Part, checked, claim
from gtdjax.core.sweeps import Sweep, select
from gtdjax.problems.instances import Instances
from gtdjax.problems.problem import Problem
from gtdjax.rules import roots
from gtdjax.rules.constraints import beyond_rounding
from gtdjax.rules.functions import Function, known_now
from gtdjax.rules.primitives import power
from gtdjax.rules.shapes import Flag, Index, Scalar, Vector

__all__ = ["Custom", "Mirror", "QNorm"]


def _read_level(name: str, value: object) -> Number | None:
    level = number(name, value, -np.inf, np.inf, "(]")
    return None if isinstance(level, float) and level == np.inf else level


class Mirror(Part):
    """Base of mirror maps. A ``level`` of None leaves θ* unconstrained."""

    behaviour: ClassVar[tuple[str, ...]] = ("evaluate",)

    level: Number | None = checked(_read_level, default=None, kw_only=True)

    @abc.abstractmethod
    def evaluate(self, dual: Vector) -> tuple[Scalar, Vector]:
        """ψ*(θ*) and θ = ∇ψ*(θ*)."""

    @abc.abstractmethod
    def to_dual(self, theta: Vector) -> Vector:
        """A θ* with ∇ψ*(θ*) = θ."""

    @abc.abstractmethod
    def nearest(self, dual: Vector, level: Number, outside: Flag) -> Vector:
        """The Euclidean projection on the level set. Unless θ* is ``outside`` it, no search is made."""

    @property
    def norm_exponent(self) -> Number | None:
        """The q, if ψ* is known to be ½‖θ*‖_q²."""
        return None

    def bind(self, instances: Instances[Problem]) -> Self:
        return self

    def constrain(self, dual: Vector, count: Index) -> tuple[Vector, Vector, Index]:
        """The projected θ*, its θ, and ``count`` raised by one where the projection acts."""
        value, theta = self.evaluate(dual)
        if (level := self.level) is None:
            return dual, theta, count
        outside = value > level

        def project(dual: Vector, _: Vector, count: Index) -> tuple[Vector, Vector, Index]:
            nearest = self.nearest(dual, level, outside).astype(dual.dtype)
            theta = self.evaluate(nearest)[1].astype(dual.dtype)
            return nearest, theta, count + beyond_rounding(value, level).astype(count.dtype)

        return lax.cond(outside, project, lambda *unchanged: unchanged, dual, theta.astype(dual.dtype), count)


def _norm_and_gradient(vector: Vector, q: Number) -> tuple[Scalar, Vector]:
    """‖v‖_q and ∇½‖v‖_q². Dividing by the largest entry keeps the powers in range."""
    largest = jnp.max(jnp.abs(vector))
    relative = jnp.abs(vector) * (1 / jnp.where(largest == 0, 1, largest))
    weights = power(relative, q - 1)
    mass = jnp.where(largest == 0, 1, weights @ relative)
    root = power(mass, 1 / q)
    return largest * root, jnp.copysign(weights, vector) * (largest * root * root / mass)


class QNorm(Mirror):
    """ψ*(θ*) = ½‖θ*‖_q², for q > 1. At q = 2 the algorithm is the plain one, on a ball of radius √(2·level)."""

    q: Number = checked(between(1, np.inf, "()"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.level is not None:
            number("level", self.level, 0, np.inf, "(]")

    def evaluate(self, dual: Vector) -> tuple[Scalar, Vector]:
        size, theta = _norm_and_gradient(dual, self.q)
        return size * size / 2, theta

    def to_dual(self, theta: Vector) -> Vector:
        return _norm_and_gradient(theta, self.q / (self.q - 1))[1]

    def nearest(self, dual: Vector, level: Number, outside: Flag) -> Vector:
        # In units of the radius, the projection y of a = |θ*| solves y + μ·y^(q−1) = a with ‖y‖_q = 1.
        # Logarithms keep both equations well scaled for any q, however far outside θ* lies.
        radius = jnp.sqrt(2 * jnp.where(outside, level, 1))
        scaled = jnp.where(outside, jnp.abs(dual) / radius, 2)
        log_a = jnp.log(jnp.maximum(scaled, jnp.finfo(dual.dtype).tiny ** 0.5))
        log_mu, log_y = _solve_q_ball(*lax.stop_gradient((log_a, self.q)), ~outside)
        # These last Newton steps also carry the derivative, which the loops cannot.
        log_y = _refine(log_y, log_mu, log_a, self.q)[0]
        excess, slope = _excess(log_y, log_mu, log_a, self.q)
        log_y = _refine(log_y, log_mu - jnp.clip(excess / jnp.minimum(slope, -1e-30), -1e-3, 1e-3), log_a, self.q)[0]
        return jnp.sign(dual) * radius * jnp.exp(log_y)

    @claim
    def norm_exponent(self) -> Number:
        return self.q


def _refine(log_y: Vector, log_mu: Scalar, log_a: Vector, q: Number) -> tuple[Vector, Vector]:
    """A Newton step on log(y + μ·y^(q−1)) = log a, which is convex in log y; and d log y / d log μ."""
    own = jnp.exp(log_y - log_a)
    pull = jnp.exp(log_mu + (q - 1) * log_y - log_a)
    slope = own + (q - 1) * pull
    return log_y - jnp.log(own + pull) * (own + pull) / slope, -pull / slope


def _excess(log_y: Vector, log_mu: Scalar, log_a: Vector, q: Number) -> tuple[Scalar, Scalar]:
    """log ‖y‖_q and its derivative by log μ."""
    largest = jnp.max(log_y)
    weights = jnp.exp(q * (log_y - largest))
    mass = jnp.sum(weights)
    return largest + jnp.log(mass) / q, weights @ _refine(log_y, log_mu, log_a, q)[1] / mass


def _solve_q_ball(log_a: Vector, q: Number, done: Flag) -> tuple[Scalar, Vector]:
    def excess(log_mu: Scalar, _: Vector) -> tuple[Scalar, Scalar, Vector]:
        def advance(log_y: Vector) -> tuple[Vector, Flag]:
            following = _refine(log_y, log_mu, log_a, q)[0]
            return following, ~jnp.any(jnp.abs(following - log_y) > roots.tolerance(log_y) * (1 + jnp.abs(log_y)))

        log_y = roots.iterate(advance, jnp.minimum(log_a, (log_a - log_mu) / (q - 1)), done)
        return *_excess(log_y, log_mu, log_a, q), log_y

    # The guess moves along the normal at a, as far as a linear ψ* would need.
    size, normal = _norm_and_gradient(jnp.exp(log_a), q)
    guess = jnp.log(jnp.maximum(size - 1, jnp.finfo(size.dtype).eps) / jnp.sum((normal / size) ** 2))
    return roots.falling_root(excess, guess, log_a, done)


class Custom(Mirror):
    """A user's ψ*: a convex JAX function of one θ* (d,) that grows faster than linearly.

    >>> mirror = Custom(lambda dual: jnp.sum(jnp.cosh(dual)), level=100)
    """

    psi: Function = checked(lambda _, psi: Function.of("mirror", psi))

    def evaluate(self, dual: Vector) -> tuple[Scalar, Vector]:
        return self.psi(dual), self.psi.gradient(dual)

    def to_dual(self, theta: Vector) -> Vector:
        return _invert(self.psi, theta)

    def nearest(self, dual: Vector, level: Number, outside: Flag) -> Vector:
        return _project(self.psi, level, dual, outside)

    def bind(self, instances: Instances[Problem]) -> Self:
        origin = np.zeros(instances.first.n_features)
        bound = self._with(psi=self.psi.checked("mirror", (), origin))
        for cell in Sweep.of(bound).cells():
            select(bound, cell)._check_level(len(origin))
        return bound

    def _check_level(self, size: int) -> None:
        if (level := self.level) is None:
            return
        # Most ψ* are least at the origin, which spares a search.
        room = known_now(lambda: level - self.psi(jnp.zeros(size)))
        if room is not None and not room > 0:
            room = known_now(lambda: level - self.psi(self.to_dual(jnp.zeros(size))))
        if room is not None and not room > 0:
            raise ValueError(f"level must exceed the minimum of ψ*, which is {level - room:.6g}; got {level:.6g}")


def _invert(psi: Function, theta: Vector) -> Vector:
    frozen, target = lax.stop_gradient((psi, theta))
    dual = roots.minimize(lambda dual: frozen.gradient(dual) - target, target / (1 + jnp.max(jnp.abs(target))))
    return dual - roots.solve_jacobian(frozen.gradient, dual, psi.gradient(dual) - theta)


def _project(psi: Function, level: Number, dual: Vector, outside: Flag) -> Vector:
    """Solve y + μ∇ψ*(y) = θ* with ψ*(y) = level."""
    level = jnp.where(outside, level, 0)
    frozen, bound, start = lax.stop_gradient((psi, level, dual))

    def newton(mu: Scalar, point: Vector, right: Vector) -> Vector:
        return roots.solve_jacobian(lambda y: y + mu * frozen.gradient(y), point, right)

    def excess(log_mu: Scalar, point: Vector) -> tuple[Scalar, Scalar, Vector]:
        mu = jnp.exp(log_mu)
        point = roots.minimize(lambda y: y + mu * frozen.gradient(y) - start, point)
        normal = frozen.gradient(point)
        scale = 1 + jnp.abs(bound)
        return (frozen(point) - bound) / scale, -mu * (normal @ newton(mu, point, normal)) / scale, point

    # Where ψ* overflows at θ*, the search starts from a point on the way to it.
    near = roots.iterate(lambda y: (y / 2, jnp.abs(frozen(y / 2)) < 1e6 * (1 + jnp.abs(bound))), 2 * start, ~outside)
    normal = frozen.gradient(near)
    guess = jnp.log(jnp.maximum(jnp.abs(frozen(near) - bound) / (normal @ normal), 1e-18))
    log_mu, point = roots.falling_root(excess, guess, near, ~outside)
    # This last Newton step on both equations also carries the derivative, which the loops cannot.
    mu = jnp.where(outside, jnp.exp(log_mu), 0)
    point = jnp.where(outside, point, start)
    normal = frozen.gradient(point)
    correction = newton(mu, point, dual - point - mu * psi.gradient(point))
    along = newton(mu, point, normal)
    stride = (psi(point) - level + normal @ correction) / jnp.where(outside, normal @ along, 1)
    return point + correction - stride * along


def read(name: str, mirror: object) -> Mirror:
    if isinstance(mirror, Mirror):
        return mirror
    if not callable(mirror):
        raise ValueError(f"{name} must be gtdjax.mirrors.QNorm(q, level=…) or a function ψ*; got {mirror!r}")
    return Custom(mirror)  # type: ignore[arg-type]
