"""``check``: which theorems of Yu's report cover an algorithm on a problem."""

import dataclasses
import functools
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gtdjax.core.sweeps import select
from gtdjax.problems.instances import Instances
from gtdjax.rules.gtd import TD, GTDa, GTDb
from gtdjax.theory import conditions as c
from gtdjax.theory import fields, tails
from gtdjax.theory.conditions import Case, Condition, Finding
from gtdjax.theory.limit_sets import Dynamics
from gtdjax.theory.solution import bound_evaluator

MEAN = "in mean and in probability"
SMALL = "in probability, as the stepsizes shrink"
AVERAGED = "of the averaged iterates, as the stepsizes shrink"
WEAK = "in mean for diminishing stepsizes; in probability as constant ones shrink"
SURE = "almost surely"
NEAR = "a neighbourhood of {}, which shrinks as K grows"


class Theorem(NamedTuple):
    """``concerns`` is given the rule's class and whether it is mirrored, biased and composite."""

    concerns: Callable[[type, bool, bool, bool], bool]
    mode: str
    limit: str
    conditions: tuple[Condition, ...]


_GTD = (c.traces_ergodic, c.convex_regularizer, c.x0_in_span, c.constrained)
_TWO = (*_GTD, c.two_scales, c.separated)
_SURE = (*_GTD, c.diminishing, c.square_summable, c.bounded_traces)
_BIASED = (c.state_dependent, c.admissible_clip)
_MIRROR = (c.level_large_enough, c.x_ball_covers, c.unique_optimum)
_SADDLE = "the saddle points of (4.31)"


def _plain(*rules: type, biased: bool | None = False, composite: bool | None = None) -> Callable[..., bool]:
    return lambda rule, m, b, parts: rule in rules and not m and biased in (None, b) and composite in (None, parts)


def _mirrored(rule: type, mirrored: bool, biased: bool, composite: bool) -> bool:
    return rule in (GTDa, GTDb) and mirrored and not biased


def theorems(algorithm: Any) -> dict[str, Theorem]:
    x_ball = c.x_opt_inside if type(algorithm) is GTDa else c.x_ball_covers
    biased = algorithm.trace_clip is not None
    bias, near = (_BIASED, NEAR.format) if biased else ((), str)
    first = _plain(GTDa, composite=False)
    return {
        "3.1": Theorem(first, MEAN, "Θ_opt", (*_GTD, c.diminishing, c.x_ball_covers)),
        "3.2": Theorem(first, SMALL, "Θ_opt", (*_GTD, c.constant, c.separated, c.x_ball_covers)),
        "3.3": Theorem(first, AVERAGED, "Θ_opt", (*_GTD, c.constant, c.separated, c.x_ball_covers)),
        "3.4": Theorem(_plain(GTDb, composite=False), WEAK, "Θ_opt", (*_TWO, c.x_ball_covers)),
        "3.5": Theorem(_plain(GTDa, GTDb, biased=True), WEAK, near("Θ_opt"), (*_TWO, *_BIASED, c.x_ball_covers)),
        "3.6": Theorem(_plain(GTDa, GTDb, composite=True), WEAK, "Θ_opt", (*_TWO, c.x_ball_covers)),
        "4.1": Theorem(_mirrored, WEAK, "θ_opt", (*_TWO, *_MIRROR)),
        "4.2": Theorem(
            lambda rule, mirrored, biased, composite: rule is TD and not biased and algorithm.regularizer is None,
            WEAK,
            "θ_TD",
            (c.traces_ergodic, c.constrained, c.one_scale, c.negative_definite, c.level_large_enough),
        ),
        "4.3": Theorem(_plain(GTDa), WEAK, _SADDLE, (*_GTD, c.one_scale)),
        "4.4": Theorem(_plain(GTDa, biased=True), WEAK, near(_SADDLE), (*_GTD, c.one_scale, *_BIASED)),
        "4.5": Theorem(_plain(GTDa, biased=None), WEAK, near("Θ_opt"), (*_TWO, *bias, c.x_opt_inside)),
        "5.1": Theorem(_plain(GTDa, GTDb), SURE, "Θ_opt", (*_SURE, x_ball)),
        "5.2": Theorem(_mirrored, SURE, "θ_opt", (*_SURE, *_MIRROR)),
        "5.3": Theorem(_plain(GTDa), SURE, _SADDLE, (*_GTD, c.one_scale, c.square_summable, c.bounded_traces)),
        "5.4": Theorem(_plain(GTDa, biased=None), SURE, near(_SADDLE), (*_GTD, c.harmonic, *_BIASED)),
        "5.5": Theorem(
            _plain(GTDa),
            SURE,
            "Θ_opt",
            (*_GTD[:3], c.unconstrained, c.one_scale, c.square_summable, c.bounded_traces, c.coercive),
        ),
    }


class Verdict(NamedTuple):
    """``status`` is "applies", "fails", "not checked", or "other algorithm". ``findings`` is by condition."""

    status: str
    mode: str
    limit: str
    findings: dict[str, Finding]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """``report["3.1"]`` is the verdict on Theorem 3.1. A theorem applies if it does so in every swept setting."""

    title: str
    verdicts: dict[str, Verdict]
    facts: tuple[str, ...]

    def __getitem__(self, theorem: str) -> Verdict:
        return self.verdicts[theorem]

    @property
    def applies(self) -> list[str]:
        """The numbers of the theorems whose conditions all hold."""
        return [number for number, verdict in self.verdicts.items() if verdict.status == "applies"]

    def __repr__(self) -> str:
        lines = [self.title, *self.facts, ""]
        for status in ("applies", "not checked", "fails"):
            for number, verdict in ((n, v) for n, v in self.verdicts.items() if v.status == status):
                promise = "" if status == "fails" else f": convergence to {verdict.limit}, {verdict.mode}"
                lines.append(f"Theorem {number} {'does not apply' if status == 'fails' else status}{promise}")
                for name, (holds, text) in verdict.findings.items():
                    if holds is (False if status == "fails" else None) or (status == "applies" and " must " in text):
                        lines.append(f"    {name} {_WORDS[holds]}: {text}")
        others = [number for number, verdict in self.verdicts.items() if verdict.status == "other algorithm"]
        if len(others) == len(self.verdicts):
            lines.append("No theorem of Yu's report concerns this algorithm.")
        else:
            lines.append(f"Theorems {', '.join(others)} concern other algorithms.")
        return "\n".join(textwrap.fill(line, 110, subsequent_indent=" " * 8) for line in lines)


_WORDS = {True: "holds", False: "fails", None: "not checked"}


def check(problem: Any, algorithm: Any, *, seeds: Any = None) -> Report:
    """Which of Theorems 3.1 to 5.5 apply, in which mode of convergence, and which conditions fail.

    >>> import gtdjax as gj
    >>> report = check(gj.problems.baird(), gj.GTDa(0.001, 0.01, theta_radius=20, x_radius=0.5))
    >>> report.applies, report["3.2"].status
    (['4.3', '4.5'], 'fails')
    """
    instances, bound = bound_evaluator(problem, algorithm, seeds)
    rule = type(bound) if getattr(bound, "optimizer", None) is None else object
    kind = (rule, bound.aim.mirror is not None, bound.trace_clip is not None, bound.traces.is_composite)
    decide = functools.cache(functools.partial(_decide, instances, bound))
    verdicts = {}
    for number, theorem in theorems(bound).items():
        findings = {each.name: decide(each) for each in theorem.conditions} if theorem.concerns(*kind) else {}
        outcomes = {finding.holds for finding in findings.values()}
        status = "fails" if False in outcomes else "not checked" if None in outcomes else "applies"
        verdicts[number] = Verdict(status if findings else "other algorithm", theorem.mode, theorem.limit, findings)
    facts = tuple(decide(fact).text for fact in (_trace_variance, _mean_stability))
    return Report(f"{algorithm!r} on {instances.first!r}", verdicts, facts)


def _decide(instances: Instances, algorithm: Any, condition: Condition) -> Finding:
    """The worst finding over the settings."""
    sweep, first = instances.sweep(condition.reads(algorithm)), dict.fromkeys(instances.sweep(algorithm).dims, 0)
    cells = list(sweep.cells())
    findings = [condition.decide(Case(instances.at(cell), select(algorithm, first | cell))) for cell in cells]
    findings = [Finding(None if holds is None else bool(holds), text) for holds, text in findings]
    worst = min(range(len(cells)), key=lambda index: [False, None, True].index(findings[index].holds))
    holds, text = findings[worst]
    if len(set(findings)) > 1:
        place = ", ".join(f"{dim} = {sweep.axes[dim][index]:g}" for dim, index in cells[worst].items())
        alike = sum(finding.holds is holds for finding in findings)
        text += f" (at {place}" + (")" if holds else f"; so in {alike} of {len(cells)} settings)")
    return Finding(holds, text)


def _describe_traces(case: Case) -> Finding:
    index = tails.tail_index(case.problem, case.algorithm.traces)
    if index is None:
        return Finding(None, "Traces: the tail of a user's λ rule is not checked")
    tail = "no heavy tail" if index == np.inf else f"tail index {index:.6g}"
    return Finding(index > 2, f"Traces: {tail}, so {'finite' if index > 2 else 'infinite'} variance")


def _describe_stability(case: Case) -> Finding:
    algorithm = case.algorithm
    field = fields.field(case.problem, algorithm.traces, behavior=algorithm.uses_behavior_trace)
    if not algorithm.has_mean_directions:
        return Finding(None, "Mean dynamics: not checked, since the algorithm defines no mean_directions")
    if not algorithm.matrices:
        span, dynamics = field.basis.span, Dynamics.of(algorithm, field)
        rate = -np.linalg.eigvals(span @ dynamics.slow_gain() @ dynamics.A @ span.T).real.max()
        trend = f"decays at rate {rate:.3g}" if rate > 0 else f"grows at rate {-rate:.3g}, so they are unstable"
        return Finding(rate > 0, f"Mean dynamics, without constraints or regulariser: the slowest mode {trend}")
    return Finding(True, "Mean dynamics: none, since θ comes from a linear solve")


_trace_variance = Condition("traces", _describe_traces, lambda algorithm: algorithm.traces)
_mean_stability = Condition("stability", _describe_stability, lambda algorithm: algorithm.limit_settings())
