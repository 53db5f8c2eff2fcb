"""Seeded means over the stationary state-trace process, for the cases with no closed form."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gtdjax.engine import cpu
from gtdjax.engine.randomness import BLOCK
from gtdjax.engine.tile import conform
from gtdjax.engine.worlds import RandomWalk, random_walk
from gtdjax.problems.problem import Problem
from gtdjax.rules.traces import Sample, Traces
from gtdjax.rules.transition import Transition
from gtdjax.theory.basis import once_per_problem

BATCHES = 32
"""Independent chains, each of which gives one batch mean."""

FIRST_SEED = 2**62
"""Far from the seeds of simulations, so that an estimate is independent of the runs that it measures."""

MAX_BURN_IN = 100_000
SUM_CHAINS = 2048
SUM_BLOCKS = 32


class _TracesOnly(NamedTuple):
    """An algorithm with no iterates, whose state is its traces and its last sample."""

    traces: Traces

    def init(self, features: Array, state: Array, interest: Array) -> Any:
        return self.traces.init(features, state, interest), None

    def step(self, state: Any, transition: Transition) -> Any:
        return self.traces.step(state[0], transition)


def batch_means(problem: Problem, traces: Traces, outlook: np.ndarray, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """For each batch, the means of (e − φ(S))·outlook[S]ᵀ and of ργ(1 − λ′)e·φ′ᵀ."""
    walk, burn_in = _stationary_walk(problem)
    blocks = max(math.ceil(samples / BATCHES / BLOCK), burn_in)
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        sums = _compiled(_sums)(walk, _as_lanes(traces), outlook, np.int64(burn_in), np.int64(blocks))
        means = tuple(np.asarray(total) / (blocks * BLOCK) for total in sums)
    if not all(np.isfinite(mean).all() for mean in means):
        raise ValueError(
            "the traces are not finite: lam must stay in [0, 1], and trace_clip must return finite numbers"
        )
    return means[0], means[1]


def long_sums(problem: Problem, summing: Any) -> tuple[np.ndarray, int]:
    """What an algorithm whose state ends in a sum adds to it on many independent chains, and over how many steps."""
    walk, burn_in = _stationary_walk(problem)
    blocks = SUM_BLOCKS * max(burn_in, 1)
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        arguments = jax.device_put((walk, _as_lanes(summing), np.int64(burn_in), np.int64(blocks)))
        sums = [_compiled(_long_sums)(*arguments, np.int64(first)) for first in range(0, SUM_CHAINS, BATCHES)]
        return np.hstack(sums), blocks * BLOCK


def _as_lanes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[..., None], tree)


@once_per_problem
def _stationary_walk(problem: Problem) -> tuple[RandomWalk, int]:
    """A walk that starts from ξ, and the blocks after which a trace has forgotten its start (Proposition 2.2)."""
    remembered, blocks = problem.xi, 0
    while remembered.sum() > 1e-6 and blocks * BLOCK < MAX_BURN_IN:
        for _ in range(BLOCK):
            remembered = problem.discounted_target_matrix.T @ remembered
        blocks += 1
    return random_walk([dataclasses.replace(problem, start=problem.xi)]), blocks


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=cpu.compiler_options())


def _sums(walk: RandomWalk, traces: Traces, outlook: Array, burn_in: Array, blocks: Array) -> tuple[Array, Array]:
    algorithm, seeds = _TracesOnly(traces), FIRST_SEED + jnp.arange(BATCHES)

    def step(carry: Any, draw: Any) -> tuple[Any, tuple[Array, ...]]:
        z: Sample
        position, (following, z) = walk.step(algorithm, carry[0], (carry[1], None), draw)
        return conform((position, following), carry), (carry[0].row, z.e - z.phi, z.rho * z.gamma * z.cut_e, z.next_phi)

    @cpu.one_kernel
    def run_block(carry: Any, block: Array) -> Any:
        return lax.scan(step, carry, walk.draw(algorithm, seeds, block))

    def add_block(block: Array, loop: Any) -> Any:
        carry, (rows, added, cut, following) = run_block(loop[0], block)
        sums = jnp.einsum("tib,tbj->bij", added, outlook[rows]), jnp.einsum("tib,tjb->bij", cut, following)
        return carry, jax.tree.map(lambda total, new: total + (block >= burn_in) * new, loop[1], sums)

    position, (first, _) = _start(walk, algorithm, seeds)
    size = len(position.features)
    zeros = jnp.zeros((BATCHES, size, outlook.shape[1])), jnp.zeros((BATCHES, size, size))
    return lax.fori_loop(0, burn_in + blocks, add_block, ((position, first), zeros))[1]


def _start(walk: RandomWalk, algorithm: Any, seeds: Array) -> Any:
    first = walk.start(algorithm, seeds, jnp.zeros(BATCHES, jnp.int32))
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leaf.shape[:-1], BATCHES)), first)


def _long_sums(walk: RandomWalk, algorithm: Any, burn_in: Array, blocks: Array, first_chain: Array) -> Array:
    seeds = FIRST_SEED + first_chain + jnp.arange(BATCHES)

    def run_block(block: Array, carry: Any) -> Any:
        position, (state, sums) = carry
        carry = position, (state, jnp.where(block == burn_in, 0, sums))
        draws = walk.draw(algorithm, seeds, block)

        def step(carry: Any, draw: Any) -> tuple[Any, None]:
            position, state = carry
            return conform(walk.step(algorithm, position, state, draw), carry), None

        return lax.scan(step, carry, draws)[0]

    @cpu.one_kernel
    def run(carry: Any) -> Any:
        return lax.fori_loop(0, burn_in + blocks, run_block, carry)

    return run(_start(walk, algorithm, seeds))[1][1]
