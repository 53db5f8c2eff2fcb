"""What all algorithms, and all that evaluate a policy, have in common."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.parts import Part
from gtdjax.core.sweeps import swept_leaves
from gtdjax.problems.instances import Instances
from gtdjax.problems.problem import Problem
from gtdjax.rules import clips, lambdas, regularizers
from gtdjax.rules.traces import Sample, Traces
from gtdjax.rules.transition import Transition


class Algorithm(Part):
    """Anything that ``simulate`` can run."""

    problem_type: ClassVar[type]
    matrices: ClassVar[int] = 0
    """How many d × d matrices a run keeps."""

    def bind(self, problem: Any) -> Self:
        """The algorithm, checked against a problem and completed from it, for instance with its θ₀."""
        return self._bind(Instances.of(problem, None, self.problem_type))

    def _bind(self, instances: Instances) -> Self:
        return self

    def stepsizes(self, count: Array, dtype: Any = float) -> dict[str, Array]:
        """The stepsizes of update number ``count``, by name."""
        return {}

    def iterates(self, state: Any) -> tuple[Array, ...]:
        """The arrays that must stay finite for a run not to have diverged."""
        return state.theta, state.x

    def hyperparameters(self) -> dict[str, Any]:
        """The swept hyperparameters as resolved, by name."""
        return swept_leaves(self)

    def shared_settings(self) -> Any:
        """The settings in which runs must agree to share work other than the trajectory."""
        return None

    def _refuse_sweeps(self) -> None:
        if names := list(swept_leaves(self)):
            raise ValueError(f"init and step handle one run, but {names[0]} is swept; use simulate, replay or jax.vmap")


class MeanField(NamedTuple):
    """Stationary means (Proposition 2.1, (4.46)), with e the trace as the algorithm uses it.

    A = E[e·ρ(γφ′ − φ)ᵀ], b = E[e·ρR], C = E[φφᵀ] and D = E[e·ρ(1 − λ′)γφ′ᵀ]. Without clipping or
    emphasis, D = A + C. ``behavior_A`` is the A of the behaviour policy, for the algorithms that ask for it.
    """

    A: np.ndarray
    b: np.ndarray
    C: np.ndarray
    D: np.ndarray
    behavior_A: np.ndarray | None = None


class Aim(NamedTuple):
    """The constraints that shape an algorithm's limit. ``x_radius`` is set if it solves the minimax problem (4.31)."""

    theta_radius: Any = None
    mirror: Any = None
    x_radius: Any = None


class Evaluator(Algorithm):
    """An algorithm that evaluates a target policy with linear features and eligibility traces."""

    problem_type = Problem
    uses_behavior_trace: ClassVar[bool] = False

    _: dataclasses.KW_ONLY
    lam: Any = 0.0
    trace_clip: Any = None
    regularizer: Any = None

    def __post_init__(self) -> None:
        self._set(
            lam=lambdas.read(self.lam),
            trace_clip=clips.read(self.trace_clip),
            regularizer=regularizers.read(self.regularizer),
        )

    def _bind(self, instances: Instances) -> Self:
        parts = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return self._with(**{name: part.bind(instances) for name, part in parts.items() if hasattr(part, "bind")})

    @property
    def traces(self) -> Traces:
        return Traces(self.lam, self.trace_clip)

    def shared_settings(self) -> Any:
        return self.traces

    def init(self, features: Any, state: Any = 0, interest: Any = 1.0) -> Any:
        """The state of a run that starts in ``state``, whose features (d,) and interest are given."""
        self._refuse_sweeps()
        features = jnp.asarray(features)
        features = features.astype(jnp.result_type(features, 1.0))
        if not features.ndim:
            raise ValueError("init needs the feature vector of the first state")
        state = jnp.asarray(state, jnp.int32) + jnp.zeros((1,) * (features.ndim - 1), jnp.int32)
        count = jnp.zeros((1,) * (features.ndim - 1), int)
        return self.start(features, self.traces.init(features, state, interest), count)

    def step(self, state: Any, transition: Transition) -> Any:
        """The state after one transition. Its ``theta`` and ``x`` are the iterates."""
        like = state.traces.parts[0]
        arrays = (jnp.asarray(value, like.dtype) for value in transition[:5])
        transition = transition._replace(**dict(zip(Transition._fields, arrays, strict=False)))
        vectors = [like, transition.features, transition.next_features]
        chex.assert_equal_rank(vectors, custom_message="features and next_features must be shaped as at init")
        chex.assert_equal_shape_prefix(vectors, 1, custom_message="the number of features must be as at init")
        chex.assert_rank(transition[2:5], {0, like.ndim - 1}, custom_message="reward, discount and rho are numbers")
        traces, sample = self.traces.step(state.traces, transition)
        return self.update(state, sample)._replace(traces=traces, count=state.count + 1)

    def start(self, features: Array, traces: Any, count: Array) -> Any:
        """The first state: a NamedTuple with ``theta``, ``x`` and the given ``traces`` and ``count``."""
        raise TypeError(f"{type(self).__name__} must define start(features, traces, count)")

    def update(self, state: Any, z: Sample) -> Any:
        """``state`` with the next iterates."""
        raise TypeError(f"{type(self).__name__} must define update(state, z)")

    def mean_directions(self, m: MeanField, residual: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean directions of θ and x, which are linear in ``residual`` = Aθ + b and in x."""
        raise ValueError(f"{type(self).__name__} defines no mean_directions, so its theory is unknown")

    @property
    def has_mean_directions(self) -> bool:
        return type(self).mean_directions is not Evaluator.mean_directions

    @property
    def aim(self) -> Aim:
        return Aim()

    def limit_settings(self) -> Self:
        """The algorithm without the settings that cannot move its limit."""
        return self
