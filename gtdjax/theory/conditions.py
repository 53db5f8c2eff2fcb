"""The conditions of Yu's theorems, each decided for one setting of an algorithm."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from gtdjax.problems.problem import Problem
from gtdjax.rules import clips, mirrors, regularizers, stepsizes
from gtdjax.theory import penalties, tails
from gtdjax.theory.basis import basis
from gtdjax.theory.fields import Field, field
from gtdjax.theory.limit_sets import Dynamics, LimitSet, least_squares, limit_set


class Finding(NamedTuple):
    """``holds`` is None if the condition could not be checked."""

    holds: bool | None
    text: str


@dataclasses.dataclass(frozen=True)
class Case:
    problem: Problem
    algorithm: Any

    @property
    def field(self) -> Field:
        return field(self.problem, self.algorithm.traces)

    def optimum(self, **changes: Any) -> LimitSet:
        """Of the unbiased algorithm with no ball on x."""
        unbiased = self.algorithm._with(trace_clip=None, x_radius=None, **changes)
        return limit_set(unbiased, field(self.problem, unbiased.traces))


class Condition(NamedTuple):
    """``reads`` gives the settings on which the finding depends, so that it is made once for each of their values."""

    name: str
    decide: Callable[[Case], Finding]
    reads: Callable[[Any], Any]


def _condition(name: str, *fields: str) -> Callable[[Callable[[Case], Finding]], Condition]:
    return lambda decide: Condition(name, decide, lambda algorithm: [getattr(algorithm, f, None) for f in fields])


STEPS = ("alpha", "beta", "eta")
LIMIT = ("lam", "trace_clip", "regularizer", "theta_radius", "mirror", "x_radius")


def _exponents(algorithm: Any) -> list[float | None]:
    """Of α and β: 0 for a constant, and None for a schedule that cannot be analysed."""
    beta = algorithm.alpha if getattr(algorithm, "beta", None) is None else algorithm.beta
    return [
        rate.exponent if isinstance(rate, stepsizes.Power) else None if isinstance(rate, stepsizes.Schedule) else 0.0
        for rate in (algorithm.alpha, beta)
    ]


def _stepsize_condition(name: str, test: Callable[[float, float], bool], needs: str) -> Condition:
    def decide(case: Case) -> Finding:
        a, b = _exponents(case.algorithm)
        if a is None or b is None:
            return Finding(None, f"needs {needs}, and a user's schedule cannot be analysed")
        rates = [getattr(case.algorithm, name, None) for name in STEPS]
        if any(getattr(rate, "scale", rate) == 0 for rate in rates):
            return Finding(False, "a stepsize is zero")
        found = f"α is {_decay(a)}" + (f" and β is {_decay(b)}" if hasattr(case.algorithm, "beta") else "")
        return Finding(True, found) if test(a, b) else Finding(False, f"needs {needs}, but {found}")

    return _condition(name, *STEPS)(decide)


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


@_condition("α ≪ β", *STEPS)
def separated(case: Case) -> Finding:
    algorithm = case.algorithm
    if isinstance(algorithm.alpha, stepsizes.Schedule) or isinstance(algorithm.beta, stepsizes.Schedule):
        return Finding(True, "follows from the schedules")
    beta = algorithm.beta if algorithm.eta is None else algorithm.eta * algorithm.alpha
    ratio = algorithm.alpha / beta if beta else np.inf
    return Finding(ratio < 1, f"α/β = {ratio:.3g}, and the theorem describes the limit β → 0, α/β → 0")


@_condition("Assumption 2.1", "lam")
def traces_ergodic(case: Case) -> Finding:
    if all(rule.edge_only or rule.trace_bound is not None for rule in case.algorithm.traces.rules):
        return Finding(True, "the behaviour is irreducible and covers the target, and the λ rule is admissible")
    return Finding(None, "Conditions 2.2 and 2.3 cannot be decided for a user's λ rule")


@_condition("state-dependent λ", "lam")
def state_dependent(case: Case) -> Finding:
    edge_only = case.algorithm.traces.edge_only
    return Finding(edge_only, "λ depends on the " + ("transition alone" if edge_only else "trace"))


@_condition("bounded traces", "lam")
def bounded_traces(case: Case) -> Finding:
    bounded = tails.traces_bounded(case.problem, case.algorithm.traces)
    if bounded is False:
        return Finding(
            False,
            f"the traces are unbounded, with tail index {tails.tail_index(case.problem, case.algorithm.traces):.4g}",
        )
    return Finding(bounded, "the traces are bounded" if bounded else "a user's λ rule may not bound the traces")


@_condition("(3.50)-(3.51)", "trace_clip")
def admissible_clip(case: Case) -> Finding:
    clip = case.algorithm.trace_clip
    if isinstance(clip, clips.Componentwise):
        independent = not len(basis(case.problem).null)
        return Finding(independent, "truncating components keeps the span only if the features are independent")
    if isinstance(clip, clips.Clip) and not isinstance(clip, clips.Rescale):
        return Finding(None, "a user's h must be bounded and Lipschitz, and keep the span of the features")
    return Finding(True, "the trace is not clipped" if clip is None else "rescaling is admissible")


@_condition("convex regulariser")
def convex_regularizer(case: Case) -> Finding:
    if isinstance(case.algorithm.regularizer, regularizers.Ridge | regularizers.Power | None):
        return Finding(True, "p is convex and differentiable")
    return Finding(None, "a user's p must be convex and differentiable")


def _in_span(case: Case, name: str) -> Finding:
    first = getattr(case.algorithm, name, None)
    outside = 0.0 if first is None else float(np.linalg.norm(basis(case.problem).null @ first))
    holds = first is None or outside <= 1e-9 * np.linalg.norm(first)
    return Finding(
        bool(holds), f"{name} lies " + ("in" if holds else f"{outside:.3g} from") + " the span of the features"
    )


x0_in_span = _condition("x₀ in the span", "x0")(lambda case: _in_span(case, "x0"))


def _missing_bounds(algorithm: Any) -> list[str]:
    own = {"theta_radius": algorithm.theta_radius} if algorithm.mirror is None else {"level": algorithm.mirror.level}
    bounds = own | ({"x_radius": algorithm.x_radius} if hasattr(algorithm, "x_radius") else {})
    return [name for name, bound in bounds.items() if bound is None or bound == np.inf]


@_condition("constraints", "theta_radius", "x_radius", "mirror")
def constrained(case: Case) -> Finding:
    missing = _missing_bounds(case.algorithm)
    return Finding(
        not missing, f"needs a finite {' and '.join(missing)}" if missing else "the iterates are constrained"
    )


@_condition("no constraints", "theta_radius", "x_radius")
def unconstrained(case: Case) -> Finding:
    free = len(_missing_bounds(case.algorithm)) == 2
    return Finding(free, "there is no projection" if free else "it concerns the algorithm without projections")


def largest_x(case: Case, radius: float) -> float:
    """The greatest ‖x_θ‖ over ‖θ‖ ≤ radius."""
    dynamics = Dynamics.of(case.algorithm, case.field)
    M, c = dynamics.tracker() @ dynamics.A, dynamics.tracker() @ dynamics.b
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
    mirror = case.algorithm.mirror
    if _missing_bounds(case.algorithm)[:1] in (["theta_radius"], ["level"]):
        return np.inf, np.inf
    if mirror is None:
        return case.algorithm.theta_radius, case.algorithm.theta_radius
    if not isinstance(mirror, mirrors.QNorm):
        return None
    stretch = case.problem.n_features ** (1 / mirror.q - 0.5)
    return np.sqrt(2 * mirror.level) * min(1, stretch), np.sqrt(2 * mirror.level) * max(1, stretch)


@_condition("(3.16)", *LIMIT)
def x_ball_covers(case: Case) -> Finding:
    radii, given = _euclidean_radii(case), case.algorithm.x_radius or np.inf
    if radii is None or radii[0] == np.inf or case.field.leaves_span:
        return Finding(None, "B_x must hold x_θ for every θ in the constraint set")
    least, most = (largest_x(case, radius) for radius in radii)
    needs = _about(case, most) if least == most else f"between {least:.4g} and {most:.4g}"
    holds = True if given >= most else False if given < least else None
    return Finding(holds, f"to hold every x_θ, x_radius must be at least {needs}; it is {given:g}")


@_condition("x_opt inside B_x", *LIMIT)
def x_opt_inside(case: Case) -> Finding:
    needed, given = float(np.linalg.norm(case.optimum().x)), case.algorithm.x_radius or np.inf
    return Finding(needed < given, f"x_radius must exceed ‖x_opt‖ = {_about(case, round(needed, 12))}; it is {given:g}")


@_condition("Assumption 4.1(i)", *LIMIT)
def level_large_enough(case: Case) -> Finding:
    radii, needed = _euclidean_radii(case), float(np.linalg.norm(case.optimum(mirror=None, theta_radius=None).theta))
    if radii is None or radii[0] == np.inf:
        return Finding(None, f"‖θ‖₂ must be at least {needed:.6g} all over the boundary of the constraint set")
    if (mirror := case.algorithm.mirror) is None:
        return Finding(radii[0] >= needed, f"theta_radius must be at least {needed:.6g}; it is {radii[0]:g}")
    level = mirror.level * (needed / radii[0]) ** 2
    return Finding(bool(radii[0] >= needed), f"level must be at least {_about(case, level)}; it is {mirror.level:g}")


@_condition("unique optimum", *LIMIT)
def unique_optimum(case: Case) -> Finding:
    flat = len(case.optimum(mirror=None).null)
    return Finding(
        not flat, f"J + p is flat in {flat} direction(s); add a regulariser" if flat else "J + p has one minimum"
    )


@_condition("Assumption 4.2", "lam", "trace_clip")
def negative_definite(case: Case) -> Finding:
    A = case.field.raw.A
    largest = float(np.linalg.eigvalsh(A + A.T)[-1]) / 2
    holds = largest < 0 and not len(least_squares(case.field)[1])
    return Finding(holds, f"A must be negative definite; its symmetric part has eigenvalues up to {largest:.4g}")


@_condition("Assumption 5.5", "lam", "regularizer", "theta0")
def coercive(case: Case) -> Finding:
    regularizer = case.algorithm.regularizer
    weight, flat = penalties.ridge_weight(regularizer), len(least_squares(case.field)[1])
    if weight is None:
        known = isinstance(regularizer, regularizers.Power)
        return Finding(False if known else None, "∇p must be Lipschitz, and J + p must grow in every direction")
    if weight > 0 or not flat:
        return Finding(True, "J + p grows in every direction")
    if flat > len(basis(case.problem).null):
        return Finding(False, "A is singular on the span of the features; add a ridge")
    start = _in_span(case, "theta0")
    return Finding(start.holds, f"the features are dependent, so (c′) needs θ₀ in their span: {start.text}")
