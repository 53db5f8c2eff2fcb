"""When a run has diverged: it is not finite, or it has blown up far past the scale of its problem."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from gtdjax.engine.probes import Health, all_finite
from gtdjax.rules.learner import Learner

BLOW_UP = 1e12


class Bounded(Health):
    """Each watched array that has ``weights`` must keep Σ weight · |entry| within ``factor`` times the problem's scale.

    That scale is the largest reward, or the same sum at the start if it is larger.
    """

    weights: dict[str, Array]
    firsts: dict[str, Array]
    reward: Array
    factor: Array

    def __call__(self, learner: Learner, state: PyTree) -> Array:
        watched = learner.watched(state)
        scale = self.reward
        for name, first in self.firsts.items():
            scale = jnp.maximum(scale, jnp.abs(first) @ self.weights[name])
        # With no reward and nothing to start from, there is no scale.
        bound = self.factor * jnp.where(scale > 0, scale, 1)
        healthy = all_finite(array for name, array in watched.items() if name not in self.weights)
        for name in sorted(watched.keys() & self.weights.keys()):
            healthy &= jnp.sum(jnp.abs(watched[name]) * self.weights[name]) < bound
        return healthy
