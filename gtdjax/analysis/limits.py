"""Constant-stepsize limit studies (Theorems 3.2, 3.3, 3.5 and 4.3)."""

import dataclasses
import math
from typing import Any

import numpy as np
import scipy.linalg
import xarray as xr

from gtdjax.analysis import intervals
from gtdjax.analysis.trends import extrapolate, scaling
from gtdjax.core.checks import plain_number
from gtdjax.core.memory import require_memory
from gtdjax.core.sweeps import Sweep, select
from gtdjax.engine import threads
from gtdjax.engine.randomness import MAX_STEPS
from gtdjax.problems.instances import read_seeds
from gtdjax.rules.functions import has_user_code
from gtdjax.rules.learner import Learner
from gtdjax.simulation import simulate
from gtdjax.simulation.request import Request, read_levels
from gtdjax.storage import files
from gtdjax.storage.fingerprints import fingerprint
from gtdjax.storage.folder import Folder
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.linearisation import linearise
from gtdjax.theory.solution import Solution
from gtdjax.theory.subject import Subject, first_values

__all__ = ["extrapolate", "scaling", "study"]

STATISTICS = ("theta_mean", "theta_cov", "max_distance", "mean_squared_distance")
MIXING_TIMES = 5
"""The burn-in must last this many times the slowest mode's time constant."""


def study(
    problem: Any,
    algorithm: Learner,
    *,
    burn_in: float,
    horizon: float,
    seeds: Any,
    epsilon: Any,
    confidence: float = 0.95,
    dtype: Any = "float64",
    out: Any = None,
    client: Any = None,
    shard: tuple[int, int] | None = None,
    progress: bool | None = None,
) -> Any:
    """What the iterates do in the long run, for each pair of constant stepsizes.

    Times are in ODE units: a run lasts (burn_in + horizon)/α steps, and is measured after burn_in/α. Errors are
    measured to the nearest point of the optimal set. Most variables come with ``…_low`` and ``…_high``.

    - ``escape_probability``: that of (3.33), of leaving the ε-neighbourhood within the horizon, for each ``epsilon``.
    - ``bias`` and ``bias_norm``, which raw and averaged iterates share.
    - ``covariance``, ``variance`` (its trace) and ``mse`` of the raw iterates, and ``averaged_…`` of their averages.
    - ``diverged``: the share of runs. Any such run makes its cell's moments ``inf``.
    - ``mixed``: whether the burn-in has outlasted the transient. Where it has not, the moments are NaN.
    - the variables of ``scaling`` and, where it is valid, of ``extrapolate``.

    >>> import gtdjax as gj
    >>> algorithm = gj.GTDb(gj.axis("alpha", [0.005, 0.01]), eta=4)
    >>> found = study(gj.problems.two_state(), algorithm, burn_in=150, horizon=500, seeds=32, epsilon=[0.5, 1])
    >>> (4 * found.bias_norm).values.round()  # 0.25 and 0.5
    array([1., 2.])
    """
    plan = Plan.of(problem, algorithm, burn_in, horizon, seeds, epsilon, dtype)
    confidence, folders = intervals.read_confidence(confidence), _folders(out, plan)
    with threads.progress_bar(progress) as bar:
        bar.announce(plan.updates)
        parts = [
            simulate.run(plan.subject.instances, each, request, bar, folder, client, shard)
            for (each, request), folder in zip(plan.simulations, folders, strict=True)
        ]
    if any(part is None for part in parts):
        return None
    result = _analysed(plan, parts, confidence)
    if out is not None:
        files.write_dataset(Folder(out).path / "limits.nc", result)
    return result


@dataclasses.dataclass(frozen=True)
class Plan:
    """One simulation for each α, so that large stepsizes do not wait for small ones."""

    subject: Subject
    algorithm: Learner
    burn_in: float
    horizon: float
    epsilon: np.ndarray
    simulations: list[tuple[Learner, Request]]

    @classmethod
    def of(
        cls,
        problem: Any,
        algorithm: Learner,
        burn_in: Any,
        horizon: Any,
        seeds: Any,
        epsilon: Any,
        dtype: Any = "float64",
    ) -> "Plan":
        burn_in, horizon = plain_number("burn_in", burn_in), plain_number("horizon", horizon, 0, np.inf, "()")
        if callable(problem):
            raise ValueError("a limit study needs one problem, since a bias is a mean over seeds; call the function")
        subject = Subject.of(problem, algorithm)
        bound = algorithm.bind(problem)
        seeds = read_seeds(seeds)
        sweep = subject.sweep
        intervals.require_seeds(len(seeds))
        alpha, beta = subject.constant_stepsizes("a limit study")
        if np.min(alpha) <= 0 or (beta is not None and np.min(beta) <= 0):
            raise ValueError("a limit study needs positive stepsizes, since a run lasts (burn_in + horizon)/α steps")
        if (longest := (burn_in + horizon) / float(np.min(alpha))) > MAX_STEPS:
            raise ValueError(f"(burn_in + horizon)/α is {longest:.3g} steps, and the limit is {MAX_STEPS:.3g}")
        if clash := {"epsilon", "stepsize", "quantity"} & set(sweep.dims):
            raise ValueError(f"the axis name {clash.pop()!r} clashes with a dimension of the study; choose another")
        covariances = 40 * sweep.size * len(seeds) * subject.instances.first.n_features**2
        require_memory(covariances, "a covariance for every run", "use fewer seeds or settings")
        # A bias is measured from the rule's limit, and its mean dynamics tell when runs have mixed.
        _ = Solution(subject).theta
        simulations = []
        for cell in Sweep.of(alpha).cells():
            first, length = (math.ceil(round(time / select(alpha, cell), 6)) for time in (burn_in, horizon))
            window = (first, first + length + 1)
            request = Request.read(
                steps=first + length, seeds=seeds, record=(), window=window, statistics=STATISTICS, dtype=dtype
            )
            simulations.append((select(algorithm, cell), request))
        return cls(subject, bound, burn_in, horizon, read_levels("epsilon", epsilon), simulations)

    @property
    def updates(self) -> int:
        return sum(Sweep.of(each).size * len(request.seeds) * request.steps for each, request in self.simulations)


def _folders(out: Any, plan: Plan) -> list[Any]:
    if out is None:
        return [None] * len(plan.simulations)
    folder, settings = Folder(out), {"burn_in": plan.burn_in, "horizon": plan.horizon, "parts": len(plan.simulations)}
    if folder.manifest() is None and folder.plans():
        raise folder.refuse("it is a simulation")
    identity = fingerprint([plan.subject.instances.problems, plan.algorithm, settings])
    description = {"problem": repr(plan.subject.instances.first), "algorithm": repr(plan.algorithm), **settings}
    folder.add_manifest("limits", description | {"identity": identity, "identity_omits_code": True})
    manifest = folder.manifest() or {}
    # Each part checks the users' code. An identity that includes it cannot be worked out again.
    left_to_parts = has_user_code(plan.algorithm) and "identity_omits_code" not in manifest
    if not (description.items() <= manifest.items() if left_to_parts else manifest.get("identity") == identity):
        raise folder.refuse("its problem, algorithm, burn_in or horizon differs")
    return [part.path for part in folder.parts(manifest)]


def _analysed(plan: Plan, parts: list[Any], confidence: float) -> xr.Dataset:
    seeds = plan.simulations[0][1].seeds
    sweep = plan.subject.sweep
    stepsizes = plan.subject.constant_stepsizes("a limit study")
    by_alpha = Sweep.of(stepsizes[0])
    solution = Solution(plan.subject)
    others = sweep.only(set(sweep.dims) - set(by_alpha.dims))

    def gathered(name: str) -> xr.DataArray:
        dims = [*others.dims, *(dim for dim in parts[0][name].dims if dim not in sweep.dims)]
        stacked = by_alpha.stack((part[name].transpose(*dims).values for part in parts), *dims)
        return stacked.assign_coords(others.axes | {"seed": seeds}).transpose(*sweep.dims, ...)

    lost, means, optimum = gathered("diverged"), gathered("theta_mean").astype(float), solution.unbiased
    with np.errstate(all="ignore"):
        errors = (means - optimum.project(means)).where(~lost, np.inf)
        within = _across_the_set(gathered("theta_cov").astype(float), optimum).where(~lost, np.inf)
        centred = errors - errors.mean("seed", skipna=False)
        between = centred * centred.rename(feature="feature2") * len(seeds) / (len(seeds) - 1)
        runs = {
            "run_theta_mean": means,
            "run_error": errors,
            "run_variance": _trace(within),
            "run_squared_distance": gathered("mean_squared_distance").where(~lost, np.inf),
            "run_max_distance": gathered("max_distance"),
        }
        samples = {
            "bias": errors,
            "covariance": within + between,
            "variance": _trace(within + between),
            "mse": runs["run_squared_distance"],
            "averaged_covariance": between,
            "averaged_variance": _trace(between),
            "averaged_mse": (errors**2).sum("feature", skipna=False),
        }
    moments = intervals.of_norm(errors, confidence).named("bias_norm")
    for name, values in samples.items():
        moments |= intervals.of_mean(values, confidence).named(name)
    # A transient is negligible beside the bias, or beside its uncertainty.
    negligible = np.maximum(moments["bias_norm"] / 100, (moments["averaged_variance"] / len(seeds)) ** 0.5 / 4)
    mixing = _mixing(plan, solution, sweep)
    mixed = (mixing.slowest_rate * plan.burn_in >= MIXING_TIMES) & (mixing.transient <= negligible + 1e-10)
    epsilon = xr.DataArray(plan.epsilon, coords={"epsilon": plan.epsilon})
    variables: dict[Any, Any] = {
        **intervals.of_share(~(runs["run_max_distance"] <= epsilon), confidence).named("escape_probability"),
        **{name: values.where(mixed | lost.any("seed")) for name, values in moments.items()},
        **intervals.of_share(lost, confidence).named("diverged"),
        "mixed": mixed,
        **mixing,
        "steps": by_alpha.stack(request.steps for _, request in plan.simulations),
        "theta_opt": optimum.theta,
        **({"theta_opt_se": optimum.theta_se} if optimum.estimated else {}),
        **runs,
    }
    rates = zip(("stepsize_alpha", "stepsize_beta"), stepsizes, strict=True)
    result = plan.subject.labelled(variables).assign(
        {name: xr.DataArray(rate).variable for name, rate in rates if rate is not None}
    )
    attributes = {key: value for key, value in parts[0].attrs.items() if key not in ("steps", "window")}
    result.attrs = attributes | {
        "algorithm": repr(plan.algorithm),
        "burn_in": plan.burn_in,
        "horizon": plan.horizon,
        "confidence": confidence,
    }
    result = result.assign(scaling(result, confidence=confidence))
    try:
        return result.assign(extrapolate(result, confidence=confidence))
    except NotCovered as refusal:
        return result.assign_attrs(extrapolation=f"refused: {refusal}")


def _trace(matrices: xr.DataArray) -> xr.DataArray:
    diagonal = xr.DataArray(np.arange(matrices.sizes["feature"]), dims="diagonal")
    return matrices.isel(feature=diagonal, feature2=diagonal).sum("diagonal", skipna=False)


def _across_the_set(covariance: xr.DataArray, optimum: Solution) -> xr.DataArray:
    """The covariance without its part along the optimal set."""
    for dim in ("feature", "feature2"):
        null = optimum.null.rename(feature=dim)
        covariance = covariance - xr.dot(xr.dot(covariance, null, dim=dim), null, dim="component")
    return covariance


def _mixing(plan: Plan, solution: Solution, sweep: Sweep) -> xr.Dataset:
    """The slowest rate of the mean dynamics, and what is left of their transient in the mean over the horizon."""
    rates = []
    transients = []
    for cell in sweep.cells():
        iterates = select(plan.subject.description.iterates, cell)
        stepsizes = plan.subject.stepsizes_at(cell, "a limit study")
        limit = solution.set_at(cell)
        linear = linearise(iterates, solution.dynamics_at(cell), limit)
        rates.append(linear.slowest_rate(*stepsizes))
        firsts = [first_values(iterate.first, len(limit.theta)) for iterate in (iterates.theta, iterates.x)]
        gap = np.concatenate(firsts) - np.concatenate([limit.theta, limit.x])
        if not 0 < rates[-1] < np.inf:
            transients.append(np.inf if rates[-1] <= 0 else 0.0)
            continue
        generator = linear.generator(*stepsizes)
        early, late = (
            scipy.linalg.expm(generator * time) @ linear.frame @ gap
            for time in (plan.burn_in, plan.burn_in + plan.horizon)
        )
        left = np.linalg.solve(generator * plan.horizon, late - early)[linear.is_theta]
        transients.append(float(np.linalg.norm(left)))
    return xr.Dataset({"slowest_rate": sweep.stack(rates), "transient": sweep.stack(transients)})
