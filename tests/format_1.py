"""The studies in data/format-1, as release 0.1.0 stored them. Those folders are never written again."""

from pathlib import Path

import jax.numpy as jnp
import optax

import gtdjax as gj

FOLDER = Path(__file__).parent / "data" / "format-1"
ALPHA = gj.axis("alpha", [0.01, 0.03, 0.1])


def simulation(seeds=3, **options):
    algorithms = {
        "GTDb": gj.GTDb(ALPHA, eta=2, lam=gj.axis("lam", [0, 0.8])),
        "TD": gj.TD(ALPHA, regularizer=lambda w: w[0] ** 2 / 8),
    }
    return gj.simulate(
        gj.problems.two_state(), algorithms, steps=200, seeds=seeds, at=2, window=(0, 200), tile=(2, 6), **options
    )


def limit_study(seeds=4, **options):
    algorithm = gj.GTDb(gj.axis("alpha", [0.01, 0.02]), eta=2, theta_radius=20)
    return gj.limits.study(
        gj.problems.two_state(), algorithm, burn_in=150, horizon=20, seeds=seeds, epsilon=1, **options
    )


def unfinished(seeds=4, **options):
    """Stored with one piece finished, and a checkpoint of the next."""
    algorithm = gj.GTDa(gj.stepsizes.Power(0.05, 0.3), eta=2, lam=gj.lambdas.Scaled(2), theta_radius=5)
    problem = gj.problems.four_loops()
    return gj.simulate(problem, algorithm, steps=100_000, seeds=seeds, at=4, record="rmsve", tile=(2, 1), **options)


def control(seeds=2, **options):
    algorithms = {"cycles": gj.ActorCritic(0.01), "online": gj.OnlineActorCritic(0.01, lam=0.5)}
    return gj.simulate(gj.problems.control_garnet(states=4), algorithms, steps=300, seeds=seeds, at=2, **options)


class PartlyCorrected(gj.GradientTD):
    weight: float = 0.5

    def theta_direction(self, z, state):
        correction = z.rho * z.gamma * gj.dot(z.cut_e, state.x)
        return [(z.delta(state.theta), z.e), (-self.weight * correction, z.next_phi)]


def own_functions(seeds=2, strength=0.1, power=2, **options):
    algorithms = {
        "own p": gj.TD(ALPHA, regularizer=lambda theta: strength * jnp.sum(theta**4)),
        "Adam": gj.TD(optax.linear_schedule(0.02, 0.01, 100), optimizer=optax.adam),
        "own rule": PartlyCorrected(ALPHA, eta=2, lam=0.5),
    }
    record = ("rmsve", {"size": lambda theta: jnp.sum(theta**power)})
    return gj.simulate(gj.problems.four_loops(), algorithms, steps=200, seeds=seeds, at=2, record=record, **options)
