"""The steps at which a run is recorded."""

import numpy as np
from numpy.typing import ArrayLike

from gtdjax.core.checks import real_array, require, whole
from gtdjax.core.memory import require_memory


def read_at(at: ArrayLike, steps: int) -> np.ndarray:
    """Step 0 and the ends of ``at`` even intervals, or the steps listed, in ascending order."""
    if np.ndim(at) == 0:
        intervals = min(whole("at", at, 1), max(steps, 1))
        require_memory(32 * intervals, f"recording at {intervals:,} steps", "lower at")
        marks = np.arange(intervals + 1)
        return (marks * (steps // intervals) + marks * (steps % intervals) // intervals)[: steps + 1]
    marks = real_array("at", at)
    if marks.ndim != 1 or not marks.size:
        raise ValueError("at must be a number of intervals or a list of steps; use record=() to record nothing")
    require("at", marks, (marks == marks.round()) & (marks >= 0) & (marks <= steps), f"whole steps from 0 to {steps:,}")
    return np.unique(marks.astype(np.int64))
