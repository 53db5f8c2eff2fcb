"""``stationary_moments``: the exact constant-stepsize mean and covariance at λ = 0."""

import dataclasses

import numpy as np
import xarray as xr

from gtdjax.core.sweeps import select
from gtdjax.problems.problem import Problem
from gtdjax.rules.description import Description
from gtdjax.rules.iterates import Iterates
from gtdjax.rules.learner import Learner
from gtdjax.theory.basis import basis
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.jump_systems import JumpSystem
from gtdjax.theory.solution import Solution
from gtdjax.theory.subject import Problems, Seeds, Subject, first_values
from gtdjax.theory.unit_systems import unit_system

VARIABLES = {
    "theta_mean": ["feature"],
    "theta_cov": ["feature", "feature2"],
    "x_mean": ["feature"],
    "spectral_radius": [],
}


def stationary_moments(problem: Problems, algorithm: Learner, *, seeds: Seeds = None) -> xr.Dataset:
    """The exact stationary moments for constant stepsizes, λ = 0 and no projection, with no simulation.

    (θ, x) then follows a Markov jump linear system. Its second moments obey a linear recursion, whose
    ``spectral_radius`` is below 1 exactly where it is mean-square stable. ``theta_mean``, ``theta_cov``,
    ``x_mean`` and ``bias`` (from the optimal set) are ``inf`` elsewhere.
    The part of θ₀ that dependent features freeze is kept.

    >>> import gtdjax as gj
    >>> exact = stationary_moments(gj.problems.two_state(), gj.GTDb(0.01, eta=4))
    >>> round(exact.theta_mean.item(), 7), round(exact.theta_cov.item(), 7)
    (-1.9740706, 0.0487843)
    """
    return moments_of(Subject.of(problem, algorithm, seeds))


def moments_of(subject: Subject) -> xr.Dataset:
    stepsizes = subject.constant_stepsizes("stationary_moments")
    aim = subject.aim
    _refuse_nonlinear(subject.description)
    shared = subject.sweep_of(aim)
    results = []
    systems: dict[tuple[int, ...], JumpSystem] = {}
    for cell in subject.sweep.cells():
        problem = subject.instances.at(cell)
        iterates = select(subject.description.iterates, cell)
        key = tuple(cell[dim] for dim in shared.dims)
        if key not in systems:
            # A system can be large, so only a few are kept.
            systems = systems if shared.size < 8 else {}
            systems[key] = unit_system(problem, select(aim, cell), iterates.has_x)
        rates = [float(rate) for rate in select(stepsizes, cell) if rate is not None]
        results.append(_moments(problem, iterates, rates, systems[key]))
    columns = zip(VARIABLES.items(), zip(*results, strict=True), strict=True)
    variables = {name: subject.sweep.stack(values, *dims) for (name, dims), values in columns}
    mean = variables["theta_mean"]
    stable = variables["spectral_radius"] < 1
    with np.errstate(invalid="ignore"):
        bias = (mean - Solution(subject).unbiased.project(mean)).where(stable, np.inf)
    return subject.labelled(variables | {"bias": bias, "stable": stable})


def _refuse_nonlinear(description: Description) -> None:
    iterates = description.iterates
    constraints = {
        "theta_radius": iterates.theta.radius,
        "x_radius": iterates.x.radius,
        "mirror": iterates.theta.mirror,
    }
    for name, constraint in constraints.items():
        if constraint is not None:
            raise NotCovered(
                f"stationary_moments needs a linear update, but {name} is set; leave it out, "
                "or use gtdjax.limits.study for the constrained algorithm"
            )
    if description.traces.emphasis is not None or description.stepping != "exactly":
        raise NotCovered(
            f"stationary_moments does not cover {description.name}, whose update depends on more than "
            "one transition; use gaussian_moments or gtdjax.limits.study"
        )


def _moments(
    problem: Problem, iterates: Iterates, stepsizes: list[float], unit: JumpSystem
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    own = basis(problem)
    size = problem.n_features
    rank = len(own.span)
    rates = np.repeat(stepsizes, rank)
    system = dataclasses.replace(unit, keep=1 + rates * unit.keep, u=unit.u * rates)
    # Outside the span an iterate only shrinks, or stays as it began.
    outside = [keep for keep in system.keep[::rank] if keep != 1 and len(own.null)]
    radius = max([system.spectral_radius() if rates.all() else 1.0, *np.square(outside)])
    if not radius < 1:
        return np.full(size, np.inf), np.full((size, size), np.inf), np.full(size, np.inf), radius
    mean, covariance = system.stationary()
    means = [np.zeros(size), np.zeros(size)]
    for block, iterate in enumerate((iterates.theta, iterates.x)[: len(stepsizes)]):
        means[block] = mean[block * rank : (block + 1) * rank] @ own.span
        if system.keep[block * rank] == 1:
            means[block] += own.null @ first_values(iterate.first, size) @ own.null
    return means[0], own.span.T @ covariance[:rank, :rank] @ own.span, means[1], radius
