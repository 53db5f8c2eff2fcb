"""The settings of a learner whose update at λ = 0 is linear, each with its jump system."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gtdjax.core.sweeps import select
from gtdjax.problems.problem import Problem
from gtdjax.rules.description import Description
from gtdjax.rules.iterates import Iterates
from gtdjax.theory import progress
from gtdjax.theory.basis import basis
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.jump_systems import JumpSystem
from gtdjax.theory.subject import Subject
from gtdjax.theory.unit_systems import unit_system


class LinearSetting(NamedTuple):
    """``unit`` is the change that a step makes at unit stepsizes."""

    cell: dict[str, int]
    problem: Problem
    iterates: Iterates
    unit: JumpSystem

    @property
    def stepsizes(self) -> np.ndarray:
        """α, and β if there is an x. They must be constant."""
        return np.array([self.iterates.alpha, self.iterates.constant_beta][: 1 + self.iterates.has_x], float)

    def system(self, stepsizes: np.ndarray) -> JumpSystem:
        rates = np.repeat(stepsizes, len(self.unit.keep) // len(stepsizes))
        return dataclasses.replace(self.unit, keep=1 + rates * self.unit.keep, u=self.unit.u * rates)

    def spectral_radius(self, stepsizes: np.ndarray) -> float:
        system = self.system(stepsizes)
        own = basis(self.problem)
        # Outside the span an iterate only shrinks, or stays as it began.
        outside = [keep**2 for keep in system.keep[:: len(own.span)] if keep != 1 and len(own.null)]
        return float(max([system.spectral_radius() if stepsizes.all() else 1.0, *outside]))


def linear_settings(subject: Subject, purpose: str) -> Iterator[LinearSetting]:
    """Each cell of the sweep. A learner whose update is not linear is refused."""
    aim = subject.aim
    _refuse_nonlinear(subject.description, purpose)
    shared = subject.sweep_of(aim)
    systems: dict[tuple[int, ...], JumpSystem] = {}
    for cell in progress.cells(subject.sweep):
        problem = subject.instances.at(cell)
        iterates = select(subject.description.iterates, cell)
        key = tuple(cell[dim] for dim in shared.dims)
        if key not in systems:
            # A system can be large, so only a few are kept.
            systems = systems if shared.size < 8 else {}
            systems[key] = unit_system(problem, select(aim, cell), iterates.has_x)
        yield LinearSetting(cell, problem, iterates, systems[key])


def _refuse_nonlinear(description: Description, purpose: str) -> None:
    iterates = description.iterates
    constraints = {
        "theta_radius": iterates.theta.radius,
        "x_radius": iterates.x.radius,
        "mirror": iterates.theta.mirror,
    }
    for name, constraint in constraints.items():
        if constraint is not None and (name == "mirror" or np.isfinite(np.asarray(constraint)).any()):
            raise NotCovered(
                f"{purpose} needs a linear update, but {name} is set; leave it out, "
                "or use gtdjax.limits.study for the constrained algorithm"
            )
    if description.traces.emphasis is not None or description.stepping != "exactly":
        raise NotCovered(
            f"{purpose} does not cover {description.name}, whose update depends on more than "
            "one transition; use gaussian_moments or gtdjax.limits.study"
        )
