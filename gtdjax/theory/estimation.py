"""Seeded means over the stationary state-trace process, for the cases with no closed form."""

import dataclasses
import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from gtdjax.engine.backends import Backend, on_cpu
from gtdjax.engine.lanes import Lanes, conform
from gtdjax.engine.randomness import BLOCK
from gtdjax.engine.sources import Position, RandomWalk, random_walk
from gtdjax.problems.problem import Problem
from gtdjax.rules.traces import Sample, Traces, TraceState
from gtdjax.theory.basis import once_per_problem

BATCHES = 32
"""Independent chains, each of which gives one batch mean."""

FIRST_SEED = 2**62
"""Far from the seeds of simulations, so that an estimate is independent of the runs that it measures."""

MAX_BURN_IN = 100_000
SUM_CHAINS = 2048
SUM_BLOCKS = 32


class Term(Protocol):
    """A pytree that picks from the sample of each step, taken in ``state``, what is to be summed."""

    def keep(self, z: Sample, state: Array) -> PyTree: ...


class Summand(Term, Protocol):
    """A term that is summed a block at a time: ``total`` is given what was kept, with the steps on the first axis."""

    def total(self, kept: PyTree, /) -> PyTree: ...


class _Chain(NamedTuple):
    position: Position
    traces: TraceState


class _Process(NamedTuple):
    """The state-trace process on many chains, which are its lanes."""

    lanes: Lanes
    walk: RandomWalk
    traces: Traces
    seeds: Array

    def start(self) -> _Chain:
        first = self.lanes.map(lambda seed: _Chain(*self.walk.start(self.traces, seed, jnp.int32(0))), self.seeds)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leaf.shape[:-1], len(self.seeds))), first)

    def draw(self, block: Array) -> PyTree:
        return self.lanes.map(lambda seed: self.walk.draw(None, seed, block), self.seeds)

    def step(self, term: Term, chains: _Chain, draws: PyTree) -> tuple[_Chain, PyTree]:
        def one_chain(chain: _Chain, draw: PyTree) -> tuple[_Chain, PyTree]:
            position, (traces, z) = self.walk.step(self.traces, chain.position, chain.traces, draw)
            return _Chain(position, traces), term.keep(z, chain.position.row)

        following, kept = self.lanes.map(one_chain, chains, draws)
        wide = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leaf.shape[:-1], len(self.seeds))), kept)
        return conform(following, chains), wide


def batch_means(problem: Problem, traces: Traces, summand: Summand, samples: int) -> PyTree:
    """For each batch, on the first axis, the mean of a summand."""
    walk, burn_in = _stationary_walk(problem)
    blocks = max(math.ceil(samples / BATCHES / BLOCK), burn_in)
    sums = _batch_sums(walk, traces, summand, np.int64(burn_in), np.int64(blocks))
    return jax.tree.map(lambda total: np.asarray(total) / (blocks * BLOCK), sums)


def long_sums(problem: Problem, traces: Traces, term: Term) -> tuple[np.ndarray, int]:
    """The sum of a vector on many independent chains, which are the columns, and over how many steps it runs."""
    walk, burn_in = _stationary_walk(problem)
    blocks = SUM_BLOCKS * max(burn_in, 1)
    lengths = (np.int64(burn_in), np.int64(blocks))
    sums = [_long_sums(walk, traces, term, *lengths, np.int64(first)) for first in range(0, SUM_CHAINS, BATCHES)]
    return np.hstack(sums), blocks * BLOCK


@once_per_problem
def _stationary_walk(problem: Problem) -> tuple[RandomWalk, int]:
    """A walk that starts from ξ, and the blocks after which a trace has forgotten its start (Proposition 2.2)."""
    remembered = problem.xi
    blocks = 0
    while remembered.sum() > 1e-6 and blocks * BLOCK < MAX_BURN_IN:
        for _ in range(BLOCK):
            remembered = problem.discounted_target_matrix.T @ remembered
        blocks += 1
    return random_walk([dataclasses.replace(problem, start=problem.xi)]), blocks


@on_cpu
def _batch_sums(
    backend: Backend, walk: RandomWalk, traces: Traces, summand: Summand, burn_in: np.int64, blocks: np.int64
) -> PyTree:
    process = _Process(backend.lanes(1), walk, traces, FIRST_SEED + jnp.arange(BATCHES))

    def run_block(chains: _Chain, block: Array) -> tuple[_Chain, PyTree]:
        return lax.scan(lambda chains, draws: process.step(summand, chains, draws), chains, process.draw(block))

    @jax.jit
    def sum_block(chains: _Chain, block: Array) -> tuple[_Chain, PyTree]:
        chains, kept = backend.fuse(run_block)(chains, block)
        return chains, jax.vmap(summand.total, -1)(kept)

    def add_block(block: Array, loop: tuple[_Chain, PyTree]) -> tuple[_Chain, PyTree]:
        chains, sums = sum_block(loop[0], block)
        return chains, jax.tree.map(lambda total, new: total + (block >= burn_in) * new, loop[1], sums)

    first = process.start()
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_block, first, burn_in)[1])
    return lax.fori_loop(jnp.int64(0), burn_in + blocks, add_block, (first, zeros))[1]


@on_cpu
def _long_sums(
    backend: Backend, walk: RandomWalk, traces: Traces, term: Term, burn_in: np.int64, blocks: np.int64, first: np.int64
) -> Array:
    process = _Process(backend.lanes(1), walk, traces, FIRST_SEED + first + jnp.arange(BATCHES))

    def step(loop: tuple[_Chain, Array], draws: PyTree) -> tuple[tuple[_Chain, Array], None]:
        chains, added = process.step(term, loop[0], draws)
        return (chains, loop[1] + added), None

    def run_block(block: Array, loop: tuple[_Chain, Array]) -> tuple[_Chain, Array]:
        chains, sums = loop
        return lax.scan(step, (chains, jnp.where(block == burn_in, 0, sums)), process.draw(block))[0]

    def run(chains: _Chain) -> Array:
        one_draw = jax.tree.map(lambda column: column[0], process.draw(jnp.int64(0)))
        zeros = jnp.zeros_like(jax.eval_shape(lambda: process.step(term, chains, one_draw)[1]))
        return lax.fori_loop(0, burn_in + blocks, run_block, (chains, zeros))[1]

    return backend.fuse(run)(process.start())
