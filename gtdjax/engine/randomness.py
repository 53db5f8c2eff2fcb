"""Counter-based random numbers. What a seed draws at a step depends on that seed and step alone."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gtdjax.rules import hints

GENERATOR = "philox4x32"
BLOCK = 128
"""Steps drawn at a time. Changing it would change every trajectory."""

MAX_STEPS = BLOCK * 2**32


class Stream(enum.IntEnum):
    START = 0
    EDGES = 1
    REWARDS = 2
    ACTIONS = 3


def _draw(seeds: Array, stream: Stream, block: Any, sample: Callable[[Array], Array]) -> Array:
    def key_of(seed: Array) -> Array:
        key = jax.random.key(seed, impl=GENERATOR)
        return jax.random.key_data(jax.random.fold_in(jax.random.fold_in(key, int(stream)), block))

    keys = hints.once(jax.vmap(key_of, out_axes=-1)(seeds.ravel()))
    draws = jax.vmap(lambda key: sample(jax.random.wrap_key_data(key, impl=GENERATOR)), -1, -1)(keys)
    return draws.reshape(draws.shape[:-1] + seeds.shape)


def first_bits(seeds: Array) -> Array:
    """The 64 bits that choose each seed's first state."""
    return _draw(seeds, Stream.START, 0, lambda key: jax.random.bits(key, (), jnp.uint64))


def edge_bits(seeds: Array, block: Array) -> Array:
    """64 bits for each step of a block and each seed."""
    return _draw(seeds, Stream.EDGES, block, lambda key: jax.random.bits(key, (BLOCK,), jnp.uint64))


def reward_noise(seeds: Array, block: Array) -> Array:
    """Standard normal numbers. They are float64 in any run, since float32 would draw different ones."""
    return _draw(seeds, Stream.REWARDS, block, lambda key: jax.random.normal(key, (BLOCK,), jnp.float64))


def action_uniforms(seeds: Array, block: Array, count: int) -> Array:
    """``count`` numbers in [0, 1) for each step of a block and each seed."""
    return _draw(seeds, Stream.ACTIONS, block, lambda key: jax.random.uniform(key, (BLOCK, count), jnp.float64))
