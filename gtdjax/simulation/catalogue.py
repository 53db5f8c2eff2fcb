"""The records and statistics that can be asked for by name."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from gtdjax.core.checks import one_of
from gtdjax.core.sweeps import Sweep, select
from gtdjax.engine.probes import Probe
from gtdjax.engine.worlds import World, random_walk
from gtdjax.problems.instances import Instances
from gtdjax.simulation import measures, statistics
from gtdjax.simulation.request import DEFAULT_RECORD, DEFAULT_STATISTICS, Request
from gtdjax.theory.solution import Solution

Builders = dict[str, Callable[[], Probe]]


class Catalogue:
    """The probes of one algorithm. A subclass serves one kind of problem. Only what is asked for is built."""

    default_record: ClassVar[tuple[str, ...]]
    default_statistics: ClassVar[tuple[str, ...]]

    def __init__(self, instances: Instances, algorithm: Any, request: Request) -> None:
        self.instances, self.algorithm, self.request = instances, algorithm, request
        self.record = dict.fromkeys(self.default_record) if request.record is None else request.record
        self.statistics = self.default_statistics if request.statistics is None else request.statistics
        for name, function in self.record.items():
            if function is None:
                one_of("record", name, self.record_builders())
        for name in self.statistics:
            one_of("statistic", name, self.statistic_builders())

    def records(self) -> dict[str, Probe]:
        builders = self.record_builders()
        return {
            name: builders[name]() if function is None else measures.UserMeasure.of(name, function, self.example_state)
            for name, function in self.record.items()
        }

    def finals(self) -> dict[str, Probe]:
        builders = self.statistic_builders()
        return self.last_values() | {name: builders[name]() for name in self.statistics}

    @functools.cached_property
    def example(self) -> tuple[World, Any]:
        """The world and the algorithm of one run."""
        algorithm = select(self.algorithm, dict.fromkeys(Sweep.of(self.algorithm).dims, 0))
        return self.world(Instances(self.instances.problems[:1])), algorithm

    @functools.cached_property
    def example_state(self) -> Any:
        """Zeros shaped like one run's state."""
        with jax.enable_x64():
            shapes = jax.eval_shape(lambda w, a, seed: w.start(a, seed, jnp.int32(0))[1], *self.example, np.int64(0))
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def record_builders(self) -> Builders:
        theta = measures.Vector("theta")
        return {"theta": lambda: theta, "theta_average": lambda: statistics.Average(theta)}

    def statistic_builders(self) -> Builders:
        return {"theta_mean": lambda: statistics.Mean(measures.Vector("theta")), "theta_cov": statistics.Covariance}

    def last_values(self) -> dict[str, Probe]:
        return {"final_theta": measures.Vector("theta")}

    def reference_values(self) -> dict[str, xr.DataArray]:
        """Values from the theory that the result should keep."""
        return {}

    @staticmethod
    def world(instances: Instances) -> World:
        raise TypeError("a catalogue must define world")

    @property
    def width(self) -> int:
        raise TypeError("a catalogue must define width")

    @property
    def gain(self) -> float:
        """The size of an update, relative to its stepsize and to the error that it corrects."""
        return 1.0


class EvaluationCatalogue(Catalogue):
    """Errors and distances use the Bellman operator of the algorithm's λ without clipping, so that a bias shows."""

    default_record = DEFAULT_RECORD
    default_statistics = DEFAULT_STATISTICS

    @staticmethod
    def world(instances: Instances) -> World:
        return random_walk(instances.problems)

    @property
    def width(self) -> int:
        return self.instances.first.n_features

    @property
    def gain(self) -> float:
        return min(float(problem.xi @ np.sum(problem.features**2, 1)) for problem in self.instances.problems)

    @functools.cached_property
    def solution(self) -> Solution:
        return Solution(self.instances, self.algorithm)

    def rmspbe(self) -> measures.Error:
        return measures.Error(measures.Affine.of(self.solution.unbiased.bellman_error_map))

    def rmsve(self) -> measures.Error:
        return measures.Error(measures.Affine.of(self.solution.value_error_map))

    def distance(self) -> measures.Distance:
        return measures.Distance.to(self.solution.unbiased)

    def tracking_error(self) -> measures.TrackingError:
        return measures.TrackingError(measures.Affine.of(self.solution.tracking_map))

    def record_builders(self) -> Builders:
        return super().record_builders() | {
            "x": lambda: measures.Vector("x"),
            "rmspbe": self.rmspbe,
            "rmsve": self.rmsve,
            "objective": lambda: measures.Objective(self.rmspbe(), self.algorithm.regularizer),
            "distance": self.distance,
            "trace_norm": measures.TraceNorm,
            "tracking_error": self.tracking_error,
            "x_average": lambda: statistics.Average(measures.Vector("x")),
            "average_distance": lambda: statistics.AverageDistance(measures.Vector("theta"), self.distance()),
        }

    def statistic_builders(self) -> Builders:
        return super().statistic_builders() | {
            "x_mean": lambda: statistics.Mean(measures.Vector("x")),
            "max_distance": lambda: statistics.Largest(self.distance()),
            "mean_squared_distance": lambda: statistics.Mean(measures.Squared(self.distance())),
            "mean_rmsve": lambda: statistics.Mean(self.rmsve()),
            "mean_rmspbe": lambda: statistics.Mean(self.rmspbe()),
            "mean_tracking_error": lambda: statistics.Mean(self.tracking_error()),
            "time_within": lambda: statistics.TimeWithin(self.distance(), self._option("epsilon", "time_within")),
            "segments_within": lambda: statistics.SegmentsWithin(
                self.distance(), self._option("epsilon", "segments_within"), self._option("segment", "segments_within")
            ),
            "theta_projected": lambda: statistics.Rate("theta_projections"),
            "x_projected": lambda: statistics.Rate("x_projections"),
            "trace_tail": lambda: statistics.Tail(measures.TraceNorm(), self.request.thresholds),
        }

    def _option(self, name: str, statistic: str) -> Any:
        if (value := getattr(self.request, name)) is None:
            raise ValueError(f"the statistic {statistic!r} needs the argument {name}")
        return value

    def last_values(self) -> dict[str, Probe]:
        return super().last_values() | {"final_x": measures.Vector("x")}

    def reference_values(self) -> dict[str, xr.DataArray]:
        """The optimum that errors were measured from, with its standard error, where it had to be estimated."""
        uses_field = {"rmspbe", "objective", "distance", "average_distance", "tracking_error"}
        asked = (*self.record, *self.statistics)
        if not any(name in uses_field or name.endswith((*uses_field, "within")) for name in asked):
            return {}
        solution = self.solution.unbiased
        if not solution.estimated:
            return {}
        return {
            "theta_opt": solution.theta,
            "theta_opt_se": solution.theta_se,
            "A_se": solution.A_se,
            "b_se": solution.b_se,
        }
