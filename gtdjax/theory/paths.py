"""``mean_path``: where the iterates would go without noise."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import xarray as xr
from jax import Array, lax

from gtdjax.core.checks import one_of, whole
from gtdjax.core.memory import require_memory
from gtdjax.core.steps import read_at
from gtdjax.core.sweeps import Sweep, select
from gtdjax.engine import cpu
from gtdjax.engine.tile import conform
from gtdjax.problems.control import ControlProblem
from gtdjax.problems.instances import Instances
from gtdjax.rules import hints
from gtdjax.rules.actor_critic import Controller
from gtdjax.rules.lanes import total
from gtdjax.rules.linear import LinearAlgorithm, State
from gtdjax.theory import control, odes, penalties
from gtdjax.theory.limit_sets import Dynamics
from gtdjax.theory.solution import Solution, bound_evaluator

KINDS = ("discrete", "ode", "slow")
WORK_PER_CALL = 10**9


def mean_path(
    problem: Any, algorithm: Any, *, steps: int, at: Any = 100, kind: str | None = None, seeds: Any = None
) -> xr.Dataset:
    """The path of the mean dynamics, with the axes, steps and variable names of a simulation.

    Args:
        kind: ``"discrete"`` (the default), the iteration with each update replaced by its stationary mean;
            ``"ode"``, the projected mean ODE of θ and x together, (4.27) or (4.21), at the times Σα; or
            ``"slow"``, the ODE of θ with x at rest, (3.15) or (4.10). An actor-critic has only ``"ode"``.

    >>> import gtdjax as gj
    >>> path = mean_path(gj.problems.baird(), gj.GTDb(0.005, 0.05), steps=1000)
    >>> round(float(path.rmsve[-1]), 7)
    1.9354645
    """
    steps = whole("steps", steps)
    marks = read_at(at, steps)
    if isinstance(algorithm, Controller):
        one_of("kind for an actor-critic", kind or "ode", ["ode"])
        return _control_path(Instances.of(problem, seeds, ControlProblem), algorithm, marks)
    instances, algorithm = bound_evaluator(problem, algorithm, seeds)
    if not isinstance(algorithm, LinearAlgorithm) or algorithm.optimizer is not None:
        raise ValueError("mean_path needs an algorithm that steps along its directions, so not LSTD or an optimizer")
    solution, sweep, size = Solution(instances, algorithm), instances.sweep(algorithm), instances.first.n_features
    require_memory(
        8 * sweep.size * size * (6 * len(marks) + 8 * size), "this mean path", "use fewer settings, or lower at"
    )
    cells = [(select(algorithm, cell), solution.field_at(cell)) for cell in sweep.cells()]
    dynamics = [Dynamics.of(*cell) for cell in cells]
    if one_of("kind", kind or "discrete", KINDS) == "discrete":
        paths = _iterate([each for each, _ in cells], dynamics, marks)
    else:
        paths = np.array(
            [_integrate(each, d, marks, kind == "slow") for (each, _), d in zip(cells, dynamics, strict=True)]
        )
    paths = np.where(np.isfinite(paths), paths, np.inf)
    theta, x = (sweep.stack(half, "step", "feature") for half in np.split(paths, 2, -1))
    measures = {name: getattr(solution.unbiased, name)(theta) for name in ("rmspbe", "rmsve", "objective", "distance")}
    return labelled({"theta": theta, "x": x} | measures, algorithm, sweep).assign_coords(step=marks)


def _control_path(instances: Instances, algorithm: Controller, marks: np.ndarray) -> xr.Dataset:
    bound = algorithm._bind(instances)
    sweep = instances.sweep(bound)
    paths = [control.mean_ode(instances.at(cell), select(bound, cell), marks) for cell in sweep.cells()]
    dims = {"theta": ["feature"], "critic": ["critic_feature"]}
    variables = {name: sweep.stack((path[name] for path in paths), "step", *dims.get(name, ())) for name in paths[0]}
    return labelled(variables, algorithm, sweep).assign_coords(step=marks)


def labelled(variables: dict[str, Any], algorithm: Any, sweep: Sweep) -> xr.Dataset:
    """A Dataset that also carries the swept hyperparameters, as a simulation does."""
    resolved = {name: value.variable for name, value in algorithm.hyperparameters().items() if name not in sweep.axes}
    return xr.Dataset(variables).assign_coords({k: v for k, v in resolved.items() if set(v.dims) <= set(sweep.dims)})


def _first_state(algorithm: Any, like: Array) -> State:
    return algorithm.start(like, None, jnp.zeros((1,) * (like.ndim - 1), int))._replace(extra=None)


def _iterate(algorithms: list[Any], dynamics: list[Dynamics], marks: np.ndarray) -> np.ndarray:
    """(cell, step, θ then x), with the cells as lanes."""
    lanes = jax.tree.map(lambda *leaves: np.stack(leaves, -1), *algorithms)
    affine = np.stack([_affine_field(each).T for each in dynamics], -1)
    size, chunk = len(dynamics[0].b), max(1, WORK_PER_CALL // affine.size)
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        lanes, affine = jax.device_put((lanes, affine))
        state, done, path = _widened(lanes, np.zeros((size, len(algorithms)))), 0, []
        for mark in marks:
            while done < mark:
                state = _stepper()(lanes, affine, state, count := min(mark - done, chunk))
                done += count
            path.append(np.concatenate([state.theta, state.x]))
    return np.transpose(path, (2, 0, 1))


def _affine_field(d: Dynamics) -> np.ndarray:
    """F with (direction of θ, direction of x) = F(θ, x, 1)."""
    residual = np.column_stack([d.A, 0 * d.A, d.b])
    x = np.eye(len(d.b), residual.shape[1], len(d.b))
    return np.vstack([d.P @ residual + d.Q @ x, residual * d.G.any() - d.G @ x])


@jax.jit
def _widened(algorithm: Any, like: Array) -> State:
    state = _first_state(algorithm, like)
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leaf.shape[:-1], like.shape[-1])), state)


@functools.cache
def _stepper() -> Callable[..., State]:
    def advance(algorithm: Any, affine: Array, state: State, count: Array) -> State:
        def step(_: Array, state: State) -> State:
            point = hints.once(jnp.concatenate([state.theta, state.x]))
            to_theta, to_x = jnp.split(hints.once(total(affine[:-1] * point[:, None]) + affine[-1]), 2)
            rates = algorithm.stepsizes(state.count)
            directions = [[(1.0, to_theta), *algorithm.penalty(state.theta)], [(1.0, to_x)]]
            moved = algorithm.apply(state, directions, (rates["alpha"], rates.get("beta", 0.0)))
            return conform(moved._replace(count=state.count + 1), state)

        return lax.fori_loop(0, count, step, state)

    return jax.jit(cpu.one_kernel(advance), compiler_options=cpu.compiler_options())


_start = penalties.on_host(_first_state)
_stepsizes = penalties.on_host(lambda algorithm, counts: algorithm.stepsizes(counts))
_mirror = penalties.on_host(lambda mirror, dual: mirror.evaluate(dual))


def _integrate(algorithm: Any, d: Dynamics, marks: np.ndarray, slow: bool) -> np.ndarray:
    """(step, θ then x) for one cell. The state of the ODE is θ, or θ* under a mirror, and x."""
    size, first, counts = len(d.b), _start(algorithm, d.b), odes.sample_counts(marks[-1])
    rates = {name: np.broadcast_to(rate, counts.shape) for name, rate in _stepsizes(algorithm, counts).items()}
    pace = rates["alpha"] + (0 if slow else rates.get("beta", 0))
    clock, shares = odes.elapsed(pace, counts), rates["alpha"] / np.where(pace > 0, pace, 1)
    field, x_radius = _affine_field(d), getattr(algorithm, "x_radius", None)
    speed, resting = float(np.linalg.norm(field[:, :-1], 2)), _resting_x(d, x_radius)

    def primal(point: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """θ, x and the excess of θ's constraint, whose gradient is θ."""
        if algorithm.mirror is None:
            theta, radius = point[:size], algorithm.theta_radius
            excess = (theta @ theta - (np.inf if radius is None else radius**2)) / 2
        else:
            value, theta = _mirror(algorithm.mirror, point[:size])
            excess = value - (np.inf if algorithm.mirror.level is None else algorithm.mirror.level)
        return theta, resting(theta) if slow else point[size:], excess

    def velocity(time: float, point: np.ndarray) -> np.ndarray:
        theta, x, excess = primal(point)
        to_theta, to_x = np.split(field @ np.concatenate([theta, x, [1]]), 2)
        if algorithm.regularizer is not None:
            to_theta = to_theta - penalties.gradient(algorithm.regularizer, theta)
        if x_radius is not None:
            to_x = odes.reflect(to_x, (x @ x - x_radius**2) / 2, x, speed)
        share = np.interp(time, clock, shares)
        return np.concatenate([share * odes.reflect(to_theta, excess, theta, speed), (1 - share) * to_x])

    start = np.concatenate([first.theta if first.dual is None else first.dual, first.x])
    path = odes.integrate(velocity, start, np.interp(marks, counts, clock))
    return np.array([np.concatenate(primal(point)[:2]) if np.isfinite(point).all() else point for point in path])


def _resting_x(d: Dynamics, radius: float | None) -> Callable[[np.ndarray], np.ndarray]:
    """θ ↦ x_θ, or x̃(θ) of (4.62) where that lies outside the ball."""
    tracker = d.tracker()

    def resting(theta: np.ndarray) -> np.ndarray:
        residual = d.A @ theta + d.b
        if radius is None or np.linalg.norm(tracker @ residual) <= radius:
            return tracker @ residual

        def pressed(pressure: float) -> np.ndarray:
            return np.linalg.solve(d.G + pressure * np.eye(len(d.G)), residual) if pressure else tracker @ residual

        most = 2 * np.linalg.norm(residual) / radius
        return pressed(scipy.optimize.brentq(lambda nu: np.linalg.norm(pressed(nu)) - radius, 0, most, xtol=1e-15))

    return resting
