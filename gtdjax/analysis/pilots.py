"""A few runs that measure how much constraints, a mirror or a regulariser slow the way to the limit.

The mean dynamics cannot tell, since a constraint cuts noisy steps more than it cuts their mean.
"""

import math

import numpy as np
import xarray as xr

from gtdjax.analysis.mixing import MIXING_TIMES, Transient
from gtdjax.problems.problem import Problem
from gtdjax.rules.iterates import Iterates
from gtdjax.rules.learner import Learner
from gtdjax.simulation.simulate import simulate
from gtdjax.theory import penalties
from gtdjax.theory.limit_sets import LimitSet
from gtdjax.theory.subject import first_values

SEEDS = 4
MARKS = 200
MOST_STEPS = 10**7
"""How long a pilot goes on, unless its first try or the study's own burn-in is longer."""

LONGER = 4.0 ** np.arange(12)
CHAOTIC_AFTER = 64
"""A gap that has not closed in this many times the first try is taken never to."""

FORGOTTEN = (1e-1, 1e-4)
"""The time constant is taken while the gap between two runs on one trajectory falls between these shares."""

MERGED = 1e-2
"""Within this share of their distance from the limit, runs on one trajectory count as the same."""

MARGIN = 1.3


def is_needed(iterates: Iterates) -> bool:
    radii = (iterates.theta.radius, iterates.x.radius)
    is_bounded = any(radius is not None and radius < np.inf for radius in radii)
    return is_bounded or iterates.theta.mirror is not None or penalties.ridge_weight(iterates.regularizer) is None


def is_affordable(linear: Transient, iterates: Iterates, burn_in: float | None) -> bool:
    """Where it is not, the theory alone shows that the burn-in is too short."""
    is_brief = MIXING_TIMES * linear.time_constant <= MOST_STEPS / 3 * float(np.asarray(iterates.alpha))
    return is_brief or burn_in is None or linear.has_settled(burn_in)


def measured(
    linear: Transient, problem: Problem, algorithm: Learner, iterates: Iterates, limit: LimitSet, burn_in: float
) -> Transient:
    """``linear`` with the slowdown and delay of one setting's runs. ``burn_in`` is the study's, or 0 if it is open."""
    alpha = float(np.asarray(iterates.alpha))
    first = first_values(iterates.theta.first, len(limit.theta))
    size = linear.size or float(np.linalg.norm(first)) or 1.0
    aside = np.cos(np.arange(1, len(first) + 1))
    # The third start is near the limit, and within any ball that holds it.
    starts = [first, limit.theta, 0.75 * limit.theta + size / 8 * aside / np.linalg.norm(aside)]
    from_each = algorithm._with(theta0=xr.DataArray(np.transpose(starts), dims=("feature", "_start")))
    shortest = 3 * MIXING_TIMES * linear.time_constant
    longest = max(shortest, MOST_STEPS * alpha, burn_in)
    for time in np.unique(np.minimum(LONGER * shortest, longest)):
        steps = max(math.ceil(time / alpha), MARKS)
        runs = simulate(problem, from_each, steps=steps, seeds=SEEDS, record="theta", at=MARKS, progress=False)
        if runs.diverged.any():
            return linear
        times = alpha * runs.step.values
        errors = runs.theta.values - limit.theta
        own, near, aside = errors - errors @ limit.null.T @ limit.null
        # Runs from the limit itself show how far from it they come to lie.
        reach = 1.5 * max(np.sqrt(np.mean(_lengths(near)[:, MARKS // 2 :] ** 2)), 1e-3 * size)
        has_arrived = _lengths(own).mean(0) <= reach
        has_merged = _lengths(own - near).max(0) <= MERGED * reach
        gaps = _lengths(aside - near).mean(0)
        has_forgotten = has_merged[-1] and gaps[-1] <= FORGOTTEN[1] * gaps[0]
        if has_forgotten or (has_arrived.any() and time >= CHAOTIC_AFTER * shortest):
            break
    if has_merged[-1]:
        has_arrived = np.logical_and.accumulate(has_merged[::-1])[::-1]
        reach *= MERGED
    slowing = _time_constant(times, gaps) / linear.time_constant
    slowed = linear._replace(slowdown=linear.slowdown * MARGIN * slowing) if slowing > MARGIN else linear
    if not has_arrived.any():
        return slowed._replace(delay=np.inf)
    arrival = times[np.argmax(has_arrived)] / slowed.slowdown
    expected = next((time for time in np.linspace(0, arrival, 50) if slowed.distance_at(time) <= reach), arrival)
    return slowed._replace(delay=MARGIN * (arrival - expected) if arrival > MARGIN * expected else 0.0)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=-1)


def _time_constant(times: np.ndarray, gaps: np.ndarray) -> float:
    """It is 0 for a gap that has stopped falling, as in a chaotic setting, which tells nothing."""
    if gaps[-1] <= FORGOTTEN[1] * gaps[0]:
        begins, ends = (times[gaps > share * gaps[0]].max(initial=0) for share in FORGOTTEN)
        return float((ends - begins) / np.log(FORGOTTEN[0] / FORGOTTEN[1]))
    earlier, later = (quarter.mean() for quarter in np.array_split(gaps, 4)[1::2])
    return float(times[-1] / 2 / np.log(earlier / later)) if later < 0.7 * earlier else 0.0
