"""A description of many runs: every setting of a sweep on every seed."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from gtdjax.core.sweeps import Sweep
from gtdjax.engine.probes import Health, Probe
from gtdjax.engine.sources import Source
from gtdjax.rules.learner import Learner


class Operands(NamedTuple):
    """What may differ between runs. A leaf is a constant, or a DataArray over sweep axes and ``seed``."""

    algorithm: Learner
    records: dict[str, Probe]
    finals: dict[str, Probe]
    health: Health
    seed: PyTree
    instance: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """``records`` are read at the ascending steps ``at``, and ``finals`` after the last step.

    ``width`` is the length of the iterates, from which tiles are sized. ``state_size`` counts a run's numbers.
    """

    source: Source
    operands: Operands
    sweep: Sweep
    seeds: np.ndarray
    steps: int
    at: np.ndarray
    window: tuple[int, int]
    width: int
    state_size: int
    dtype: np.dtype

    @functools.cached_property
    def stops(self) -> np.ndarray:
        """The steps at which runs are inspected: ``at``, and the last."""
        return self.at if self.at.size and self.at[-1] == self.steps else np.append(self.at, self.steps)

    @property
    def updates(self) -> int:
        return self.sweep.size * len(self.seeds) * self.steps

    @property
    def compensated(self) -> bool:
        """Whether the iterates keep what rounding drops. Over fewer steps, it comes to less than 0.1% of them."""
        return self.dtype == np.float32 and self.steps > 2**14

    @property
    def scratch(self) -> int:
        return sum(probe.scratch for probe in self.operands.records.values())

    @functools.cached_property
    def group_dims(self) -> tuple[str, ...]:
        """The axes along which traces or measuring matrices differ. A tile is cheaper if it stays on one value."""
        shared = (self.operands.algorithm.shared_settings(), self.operands.records, self.operands.finals)
        return self.sweep.only(Sweep.of(shared).dims).dims

    @functools.cached_property
    def groups(self) -> int:
        return self.sweep.only(self.group_dims).size
