"""Rules as users write them: ordinary JAX, for one run."""

from typing import NamedTuple

import jax.numpy as jnp

import gtdjax as gj


class MyGTDb(gj.GradientTD):
    """Equations (3.41)-(3.42), with none of gtdjax's helpers."""

    def theta_direction(self, z, state):
        return self.delta(z, state) * z.e - z.rho * (1 - z.lam) * z.gamma * (z.e @ state.x) * z.next_phi

    def x_direction(self, z, state):
        return self.delta(z, state) * z.e - (z.phi @ state.x) * z.phi

    def delta(self, z, state):
        return z.rho * (z.reward + z.gamma * z.next_phi @ state.theta - z.phi @ state.theta)


class Residual(gj.LinearAlgorithm):
    """A hyperparameter of its own, and a mean field that is none of the report's."""

    mix: float = 0.5

    def theta_direction(self, z, state):
        return [(z.delta(state.theta), z.phi - self.mix * z.gamma * z.next_phi)]


class Damped(gj.LinearAlgorithm):
    """Not affine in θ."""

    def theta_direction(self, z, state):
        return [(z.delta(state.theta) / (1 + jnp.sum(state.theta**2) + jnp.linalg.norm(z.e)), z.e)]


class Velocity(NamedTuple):
    theta: gj.Vector
    resets: gj.Scalar


class Momentum(gj.GradientTD):
    """State of its own, and a static option."""

    momentum: float = 0.5
    restart: bool = gj.static(default=False)

    def init_memory(self, features):
        return Velocity(jnp.zeros_like(features), 0)

    def update_memory(self, z, state: gj.State[Velocity]):
        push = z.rho * (z.e @ state.x) * (z.phi - z.gamma * z.next_phi)
        if not self.restart:
            return Velocity(self.momentum * state.memory.theta + push, 0)
        opposed = push @ state.memory.theta < 0
        return Velocity(jnp.where(opposed, 0, self.momentum) * state.memory.theta + push, state.memory.resets + opposed)

    def theta_direction(self, z, state):
        return self.update_memory(z, state).theta
