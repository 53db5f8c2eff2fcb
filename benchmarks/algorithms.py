"""Each algorithm, λ scheme and option on the grid workload, beside plain GTDb.

python benchmarks/algorithms.py [word ...]
"""

import sys
from functools import partial

import jax.numpy as jnp
import numba_loops
import numpy as np
import optax
from workloads import LAM, RADIUS, WORKLOADS, machine, timed

import gtdjax as gj

WORK = WORKLOADS["grid"]
ALPHA = gj.axis("alpha", WORK.alphas)
on_grid = WORK.algorithm


def one_iterate(kind, **options):
    return kind(ALPHA, lam=LAM, theta_radius=RADIUS, **options)


class OwnGTDb(gj.GradientTD):
    """GTDb as a user writes it: whole vectors and ``@``."""

    def theta_direction(self, z, state):
        return self.delta(z, state) * z.e - z.rho * z.gamma * (1 - z.lam) * (z.e @ state.x) * z.next_phi

    def x_direction(self, z, state):
        return self.delta(z, state) * z.e - (z.phi @ state.x) * z.phi

    def delta(self, z, state):
        return z.rho * (z.reward + (z.gamma * z.next_phi - z.phi) @ state.theta)


ALGORITHMS = {
    "GTDb": on_grid(),
    "own GTDb, with `@`": on_grid(OwnGTDb),
    "GTDa": on_grid(gj.GTDa),
    "TD": one_iterate(gj.TD),
    "unconstrained, η": on_grid(gj.GTDa, beta=None, eta=10, theta_radius=None, x_radius=None),
    "diminishing stepsizes": on_grid(alpha=gj.stepsizes.Power(ALPHA, 0.7), beta=gj.stepsizes.Power(10 * ALPHA, 0.6)),
    "λ by state": on_grid(lam=gj.lambdas.ByState(np.linspace(0, 1, 7))),
    "scaled λ": on_grid(lam=gj.lambdas.Scaled(2)),
    "Retrace": on_grid(lam=gj.lambdas.Retrace()),
    "truncated Retrace": on_grid(lam=gj.lambdas.TruncatedRetrace(2, 2)),
    "tree backup": on_grid(lam=gj.lambdas.TreeBackup()),
    "ABTD": on_grid(lam=gj.lambdas.ABTD(0.7)),
    "own history rule": on_grid(lam=gj.lambdas.History(lambda y, e: 1 / (1 + jnp.sum(e * e)))),
    "composite λ": on_grid(lam=gj.lambdas.Composite(np.arange(7) % 2, [0.2, gj.lambdas.Scaled(2)])),
    "rescaled trace": on_grid(trace_clip=2),
    "truncated trace": on_grid(trace_clip=gj.clips.Componentwise(1)),
    "ridge": on_grid(regularizer=gj.regularizers.Ridge(0.01)),
    "own regulariser": on_grid(regularizer=lambda theta: 0.01 * jnp.sum(theta**4)),
    "power regulariser": on_grid(regularizer=gj.regularizers.Power(0.01, 1.3)),
    "mirror, q = 1.6": on_grid(mirror=gj.mirrors.QNorm(1.6, level=RADIUS**2 / 2), theta_radius=None),
    "mirror, q = 3.5": on_grid(mirror=gj.mirrors.QNorm(3.5, level=RADIUS**2 / 2), theta_radius=None),
    "GTD2": on_grid(gj.GTD2),
    "ProximalGTD2": on_grid(gj.ProximalGTD2),
    "TDRC": on_grid(gj.TDRC),
    "HTD": on_grid(gj.HTD),
    "GTD0": on_grid(gj.GTD0),
    "ETD": one_iterate(gj.ETD),
    "TrueOnlineGTD": on_grid(gj.TrueOnlineGTD),
    "Adam": on_grid(optimizer=optax.adam),
    "sweep of 64 λ": on_grid(alpha=1e-3, beta=1e-2, lam=gj.axis("lam", np.linspace(0, 0.9, 64))),
}
OPTIONS = {
    "window statistics": {"window": (0, WORK.steps)},
    "float32": {"dtype": "float32"},
    "float32, compensated": {"dtype": "float32", "steps": 2 * WORK.steps},
}
NUMBA_OPTIONS = {
    "power regulariser": {"penalty": (0.01, 1.3)},
    "mirror, q = 1.6": {"mirror": 1.6},
    "mirror, q = 3.5": {"mirror": 3.5},
}


def main(words):
    print(f"{machine()}\n\n| variant | million updates/s | time / GTDb's | speed / its Numba loop | first call |")
    print("|---|---|---|---|---|")
    chains, plain = WORK.chains(), None
    simulate = partial(gj.simulate, chains.problem(), steps=WORK.steps, seeds=WORK.seeds)
    calls = {name: partial(simulate, algorithm) for name, algorithm in ALGORITHMS.items()}
    calls |= {name: partial(simulate, on_grid(), **options) for name, options in OPTIONS.items()}
    for name, call in calls.items():
        if plain and words and not any(word in name for word in words):
            continue
        ours, against_numba = timed(call, 3), ""
        ours = ours._replace(best=ours.best * WORK.steps / call.keywords["steps"])
        plain = plain or ours
        if name in NUMBA_OPTIONS:
            loop = partial(numba_loops.gtdb, *chains.tables(), *WORK.baseline_arguments(), **NUMBA_OPTIONS[name])
            against_numba = f"{timed(loop, 1).best / ours.best:.1f}×"
        rate = WORK.updates / ours.best / 1e6
        print(
            f"| {name} | {rate:.0f} | {ours.best / plain.best:.2f} | {against_numba} | {ours.first:.1f} s |", flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1:])
