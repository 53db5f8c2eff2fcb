"""The conditions of Yu's theorems, each decided for one setting of an algorithm."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
from jaxtyping import PyTree

from gtdjax.core.parts import Number, Part
from gtdjax.problems.problem import Problem
from gtdjax.rules import clips, stepsizes
from gtdjax.rules.iterates import Iterate, Iterates
from gtdjax.rules.traces import Traces
from gtdjax.theory import penalties, tails
from gtdjax.theory.basis import basis
from gtdjax.theory.dynamics import Dynamics
from gtdjax.theory.edge_traces import edge_lambdas, simplified
from gtdjax.theory.fields import Field, field
from gtdjax.theory.limit_sets import LimitSet, least_squares, limit_set
from gtdjax.theory.solution import dynamics_of
from gtdjax.theory.subject import Aim


class Finding(NamedTuple):
    """``holds`` is None if the condition could not be checked."""

    holds: bool | None
    text: str


class Settings(Part):
    """What the conditions are about."""

    iterates: Iterates
    aim: Aim


@dataclasses.dataclass(frozen=True)
class Case:
    """One setting on one problem."""

    problem: Problem
    iterates: Iterates
    aim: Aim

    @property
    def traces(self) -> Traces:
        return self.aim.traces

    @property
    def field(self) -> Field:
        return field(self.problem, self.traces)

    @property
    def dynamics(self) -> Dynamics:
        return dynamics_of(self.problem, self.aim, self.field)

    @property
    def x_radius(self) -> float:
        return np.inf if self.iterates.x.radius is None else float(self.iterates.x.radius)

    def optimum(self, **changes: None) -> LimitSet:
        """Of the unbiased algorithm with no ball on x."""
        aim = self.aim._with(traces=self.traces._with(clip=None), x_radius=None, **changes)
        unbiased = dataclasses.replace(self, aim=aim)
        return limit_set(aim, unbiased.field, unbiased.dynamics)


class Condition(NamedTuple):
    """``reads`` gives the settings on which the finding depends, so that it is made once for each of their values."""

    name: str
    decide: Callable[[Case], Finding]
    reads: Callable[[Settings], PyTree]


def _condition(name: str, reads: Callable[[Settings], PyTree]) -> Callable[[Callable[[Case], Finding]], Condition]:
    return lambda decide: Condition(name, decide, reads)


def _steps(settings: Settings) -> PyTree:
    return settings.iterates.alpha, settings.iterates.beta, settings.iterates.eta


def _lam(settings: Settings) -> PyTree:
    return settings.aim.traces.lam


def _bounds(settings: Settings) -> PyTree:
    return settings.iterates.theta.radius, settings.iterates.x.radius, settings.iterates.theta.mirror


def _limit(settings: Settings) -> PyTree:
    return settings.aim, _bounds(settings)


def _stepsize_condition(name: str, test: Callable[[float, float], bool], needs: str) -> Condition:
    def decide(case: Case) -> Finding:
        iterates = case.iterates
        of_alpha = stepsizes.power_law(iterates.alpha)
        of_beta = of_alpha if iterates.beta is None else stepsizes.power_law(iterates.beta)
        if of_alpha is None or of_beta is None:
            return Finding(None, f"needs {needs}, and a user's schedule cannot be analysed")
        if 0 in (of_alpha[0], of_beta[0], iterates.eta):
            return Finding(False, "a stepsize is zero")
        a = float(of_alpha[1])
        b = float(of_beta[1])
        found = f"α is {_decay(a)}" + (f" and β is {_decay(b)}" if iterates.has_x else "")
        return Finding(True, found) if test(a, b) else Finding(False, f"needs {needs}, but {found}")

    return Condition(name, decide, _steps)


def _decay(exponent: float) -> str:
    return f"of order n^−{exponent:g}" if exponent else "constant"


diminishing = _stepsize_condition("Assumption 3.1", lambda a, b: 0 < b < a <= 1, "α ~ n^−a and β ~ n^−b, 0 < b < a ≤ 1")
constant = _stepsize_condition("constant stepsizes", lambda a, b: a == b == 0, "constant stepsizes")
two_scales = _stepsize_condition(
    "two time scales", lambda a, b: a == b == 0 or 0 < b < a <= 1, "constants, or exponents 0 < b < a ≤ 1"
)
one_scale = _stepsize_condition("one time scale", lambda a, b: a == b <= 1, "one sequence, constant or n^−a with a ≤ 1")
square_summable = _stepsize_condition("square-summable stepsizes", lambda a, b: min(a, b) > 0.5, "exponents above ½")
harmonic = _stepsize_condition("Assumption 5.4", lambda a, b: a == b == 1, "stepsizes of order 1/n")


@_condition("α ≪ β", _steps)
def separated(case: Case) -> Finding:
    iterates = case.iterates
    of_alpha = stepsizes.power_law(iterates.alpha)
    of_beta = of_alpha if iterates.beta is None else stepsizes.power_law(iterates.beta)
    if of_alpha is None or of_beta is None:
        return Finding(None, "α/β must tend to 0, and a user's schedule cannot be analysed")
    if of_alpha[1] != of_beta[1]:
        falls = bool(of_alpha[1] > of_beta[1])
        return Finding(falls, f"α/β tends to {'0' if falls else '∞'}")
    beta = of_beta[0] * (1 if iterates.eta is None else iterates.eta)
    ratio = float(of_alpha[0] / beta) if beta else np.inf
    if of_alpha[1]:
        return Finding(False, f"α/β tends to {ratio:.3g}, not to 0")
    return Finding(ratio < 1, f"α/β = {ratio:.3g}, and the theorem describes the limit β → 0, α/β → 0")


@_condition("Assumption 2.1", _lam)
def traces_ergodic(case: Case) -> Finding:
    """Each λ must be a function of the state entered, or bound its trace (Condition 2.3)."""
    for rule in case.traces.rules:
        if not rule.edge_only and rule.trace_bound is None:
            return Finding(None, "Conditions 2.2 and 2.3 cannot be decided for a user's λ rule")
        alone = Traces(rule)
        if not _depends_on_state(case.problem, alone) and not tails.traces_bounded(case.problem, alone):
            return Finding(False, "λ is not a function of the state, and does not bound the traces (Condition 2.3)")
    return Finding(True, "the behaviour is irreducible and covers the target, and the λ rule is admissible")


def _depends_on_state(problem: Problem, traces: Traces) -> bool:
    """Whether λ is a function of the state entered, on the steps that carry a trace over."""
    traces = simplified(traces)
    if not traces.edge_only:
        return False
    edges = problem.edges
    carries = problem.visited[edges.state] & (edges.discount * edges.rho > 0)
    entered = edges.next_state[carries]
    for lam in edge_lambdas(problem, traces):
        by_state = np.zeros(problem.n_states)
        by_state[entered] = lam[carries]
        if not np.allclose(by_state[entered], lam[carries], rtol=1e-12, atol=0):
            return False
    return True


@_condition("state-dependent λ", _lam)
def state_dependent(case: Case) -> Finding:
    holds = _depends_on_state(case.problem, case.traces)
    return Finding(holds, "λ depends on " + ("the state alone" if holds else "more than the state entered"))


@_condition("bounded traces", _lam)
def bounded_traces(case: Case) -> Finding:
    bounded = tails.traces_bounded(case.problem, case.traces)
    if bounded is False:
        return Finding(
            False,
            f"the traces are unbounded, with tail index {tails.tail_index(case.problem, case.traces):.4g}",
        )
    return Finding(bounded, "the traces are bounded" if bounded else "a user's λ rule may not bound the traces")


@_condition("(3.50)-(3.51)", lambda settings: settings.aim.traces.clip)
def admissible_clip(case: Case) -> Finding:
    if case.traces.clip is None:
        return Finding(True, "the trace is not clipped")
    keeps = clips.as_clip(case.traces.clip).keeps
    if keeps == "axes":
        independent = not len(basis(case.problem).null)
        return Finding(independent, "truncating components keeps the span only if the features are independent")
    if keeps is None:
        return Finding(None, "a user's h must be bounded and Lipschitz, and keep the span of the features")
    return Finding(True, "rescaling is admissible")


@_condition("convex regulariser", lambda _: None)
def convex_regularizer(case: Case) -> Finding:
    if case.aim.regularizer is None or case.aim.regularizer.power_law is not None:
        return Finding(True, "p is convex and differentiable")
    return Finding(None, "a user's p must be convex and differentiable")


def _in_span(case: Case, iterate: Iterate) -> Finding:
    first = iterate.first
    outside = 0.0 if first is None else float(np.linalg.norm(basis(case.problem).null @ first))
    holds = first is None or outside <= 1e-9 * np.linalg.norm(first)
    place = "in" if holds else f"{outside:.3g} from"
    return Finding(bool(holds), f"{iterate.name}0 lies {place} the span of the features")


@_condition("x₀ in the span", lambda settings: settings.iterates.x.first)
def x0_in_span(case: Case) -> Finding:
    return _in_span(case, case.iterates.x)


def _missing_bounds(iterates: Iterates) -> list[str]:
    theta = iterates.theta
    bounds: dict[str, Number | None] = (
        {"theta_radius": theta.radius} if theta.mirror is None else {"level": theta.mirror.level}
    )
    if iterates.has_x:
        bounds["x_radius"] = iterates.x.radius
    return [name for name, bound in bounds.items() if bound is None or bound == np.inf]


@_condition("constraints", _bounds)
def constrained(case: Case) -> Finding:
    if missing := _missing_bounds(case.iterates):
        return Finding(False, f"needs a finite {' and '.join(missing)}")
    return Finding(True, "the iterates are constrained")


@_condition("no constraints", _bounds)
def unconstrained(case: Case) -> Finding:
    free = len(_missing_bounds(case.iterates)) == 2
    return Finding(free, "there is no projection" if free else "it concerns the algorithm without projections")


def largest_x(case: Case, radius: float) -> float:
    """The greatest ‖x_θ‖ over ‖θ‖ ≤ radius."""
    dynamics = case.dynamics
    tracking = dynamics.tracker() @ dynamics.pull
    M = tracking[:, :-1]
    c = tracking[:, -1]
    squares, directions = np.linalg.eigh(M.T @ M)
    pulls = (directions.T @ M.T @ c) ** 2

    def dual(log_gap: float) -> float:
        # Maximising a quadratic on a ball has no duality gap.
        multiplier = squares[-1] + np.exp(log_gap)
        return multiplier * radius**2 + c @ c + np.sum(pulls / (squares[-1] - squares + np.exp(log_gap)))

    widest = np.log(np.sqrt(pulls.sum()) / radius + 1e-14 * squares[-1] + 1e-200)
    return float(
        np.sqrt(scipy.optimize.minimize_scalar(dual, bounds=(widest - 60, widest + 1), options={"xatol": 1e-9}).fun)
    )


def _about(case: Case, figure: float) -> str:
    return f"about {figure:.3g}" if case.field.resamples else f"{figure:.6g}"


def _euclidean_radii(case: Case) -> tuple[float, float] | None:
    """The least and greatest ‖θ‖₂ on the boundary of the constraint set, if they are known."""
    mirror = case.aim.mirror
    if {"theta_radius", "level"} & set(_missing_bounds(case.iterates)):
        return np.inf, np.inf
    if mirror is None:
        radius = float(case.aim.theta_radius or np.inf)
        return radius, radius
    if mirror.norm_exponent is None:
        return None
    stretch = case.problem.n_features ** (1 / float(mirror.norm_exponent) - 0.5)
    radius = np.sqrt(2 * _level(case))
    return radius * min(1, stretch), radius * max(1, stretch)


def _level(case: Case) -> float:
    assert case.aim.mirror is not None and case.aim.mirror.level is not None
    return float(case.aim.mirror.level)


@_condition("(3.16)", _limit)
def x_ball_covers(case: Case) -> Finding:
    radii = _euclidean_radii(case)
    given = case.x_radius
    if radii is None or radii[0] == np.inf or case.field.leaves_span:
        return Finding(None, "B_x must hold x_θ for every θ in the constraint set")
    least, most = (largest_x(case, radius) for radius in radii)
    needs = _about(case, most) if least == most else f"between {least:.4g} and {most:.4g}"
    holds = True if given >= most else False if given < least else None
    return Finding(holds, f"to hold every x_θ, x_radius must be at least {needs}; it is {given:g}")


@_condition("x_opt inside B_x", _limit)
def x_opt_inside(case: Case) -> Finding:
    needed = float(np.linalg.norm(case.optimum().x))
    given = case.x_radius
    return Finding(needed < given, f"x_radius must exceed ‖x_opt‖ = {_about(case, round(needed, 12))}; it is {given:g}")


@_condition("Assumption 4.1(i)", _limit)
def level_large_enough(case: Case) -> Finding:
    radii = _euclidean_radii(case)
    needed = float(np.linalg.norm(case.optimum(mirror=None, theta_radius=None).theta))
    if radii is None or radii[0] == np.inf:
        return Finding(None, f"‖θ‖₂ must be at least {needed:.6g} all over the boundary of the constraint set")
    if case.aim.mirror is None:
        return Finding(radii[0] >= needed, f"theta_radius must be at least {needed:.6g}; it is {radii[0]:g}")
    level = _level(case) * (needed / radii[0]) ** 2
    return Finding(bool(radii[0] >= needed), f"level must be at least {_about(case, level)}; it is {_level(case):g}")


@_condition("unique optimum", _limit)
def unique_optimum(case: Case) -> Finding:
    flat = len(case.optimum(mirror=None).null)
    return Finding(
        not flat, f"J + p is flat in {flat} direction(s); add a regulariser" if flat else "J + p has one minimum"
    )


@_condition("Assumption 4.2", lambda settings: settings.aim.traces)
def negative_definite(case: Case) -> Finding:
    A = case.field.raw.A
    largest = float(np.linalg.eigvalsh(A + A.T)[-1]) / 2
    holds = largest < 0 and not len(least_squares(case.field)[1])
    return Finding(holds, f"A must be negative definite; its symmetric part has eigenvalues up to {largest:.4g}")


@_condition("Assumption 5.5", lambda settings: (settings.aim, settings.iterates.theta.first))
def coercive(case: Case) -> Finding:
    regularizer = case.aim.regularizer
    weight = penalties.ridge_weight(regularizer)
    flat = len(least_squares(case.field)[1])
    if weight is None:
        known = regularizer is not None and regularizer.power_law is not None
        return Finding(False if known else None, "∇p must be Lipschitz, and J + p must grow in every direction")
    if weight > 0 or not flat:
        return Finding(True, "J + p grows in every direction")
    if flat > len(basis(case.problem).null):
        return Finding(False, "A is singular on the span of the features; add a ridge")
    start = _in_span(case, case.iterates.theta)
    return Finding(start.holds, f"the features are dependent, so (c′) needs θ₀ in their span: {start.text}")
