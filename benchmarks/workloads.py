"""The problems, algorithm and timer that the benchmarks share."""

import os
import platform
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import gtdjax as gj

GAMMA, LAM, RADIUS = 0.9, 0.5, 100.0


class Chains(NamedTuple):
    """A dense, random pair of chains."""

    behavior: np.ndarray
    target: np.ndarray
    rewards: np.ndarray
    phi: np.ndarray

    @classmethod
    def random(cls, states, features):
        rng = np.random.default_rng(0)
        behavior = rng.dirichlet(np.full(states, 3.0), states)
        target = 0.7 * behavior + 0.3 * rng.dirichlet(np.ones(states), states)
        phi = rng.normal(size=(states, features)) / np.sqrt(features)
        return cls(behavior, target, rng.normal(size=(states, states)), phi)

    def tables(self):
        """The arguments of the baselines."""
        return np.cumsum(self.behavior, 1)[:, :-1].copy(), self.target / self.behavior, self.rewards, self.phi

    def problem(self):
        return gj.Problem.from_chains(
            target=self.target, behavior=self.behavior, rewards=self.rewards, discount=GAMMA, features=self.phi
        )


class Workload(NamedTuple):
    states: int
    features: int
    seeds: int
    pairs: int
    steps: int

    @property
    def updates(self):
        return self.seeds * self.pairs * self.steps

    @property
    def alphas(self):
        return np.geomspace(1e-4, 1e-3, self.pairs)

    def chains(self):
        return Chains.random(self.states, self.features)

    def algorithm(self, kind=gj.GTDb, **options):
        alpha = gj.axis("alpha", self.alphas)
        settings = {"beta": 10 * alpha, "lam": LAM, "theta_radius": RADIUS, "x_radius": RADIUS}
        return kind(**({"alpha": alpha} | settings | options))

    def baseline_arguments(self):
        return self.alphas, 10 * self.alphas, self.seeds, self.steps


WORKLOADS = {
    "grid": Workload(7, 8, 64, 64, 10_000),
    "seeds": Workload(7, 8, 1024, 1, 20_000),
    "single": Workload(7, 8, 1, 1, 1_000_000),
    "medium": Workload(50, 32, 16, 64, 10_000),
    "wide": Workload(200, 128, 16, 64, 3_000),
    "odd": Workload(7, 7, 63, 60, 10_000),
}


class Timing(NamedTuple):
    first: float
    best: float

    @property
    def compilation(self):
        return max(self.first - self.best, 0)


def timed(call, repeats=5):
    """The seconds of the first call, which compiles, and of the best of the next few."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return Timing(times[0], min(times[1:]))


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor())
    return f"JAX {jax.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores of {model}"
