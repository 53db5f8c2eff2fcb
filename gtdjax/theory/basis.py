"""The span of the features, and coordinates in which they are orthonormal under ξ."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gtdjax.problems.problem import Problem

T = TypeVar("T")


def once_per_problem(function: Callable[[Problem], T]) -> Callable[[Problem], T]:
    """Keep the result for as long as the problem lives."""
    results: weakref.WeakKeyDictionary[Problem, T] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(problem: Problem) -> T:
        if problem not in results:
            results[problem] = function(problem)
        return results[problem]

    return cached


@dataclasses.dataclass(frozen=True)
class Basis:
    """C = ΦᵀΞΦ = spanᵀ diag(scales²) span. The rows of ``span`` and ``null`` together are orthonormal.

    Working with the features Ψ = Φ·whitenᵀ, for which C = I, avoids squaring the condition number of Φ.
    """

    span: np.ndarray
    scales: np.ndarray
    null: np.ndarray

    @property
    def whiten(self) -> np.ndarray:
        return self.span / self.scales[:, None]

    @property
    def color(self) -> np.ndarray:
        """The map from θ to the weights of Ψ."""
        return self.span * self.scales[:, None]


@once_per_problem
def basis(problem: Problem) -> Basis:
    weighted = np.sqrt(problem.xi)[:, None] * problem.features
    _, scales, directions = np.linalg.svd(np.linalg.qr(weighted, mode="r"))
    rank = np.sum(scales > scales[0] * max(weighted.shape) * np.finfo(float).eps)
    return Basis(directions[:rank], scales[:rank], directions[rank:])


@once_per_problem
def value_error_map(problem: Problem) -> np.ndarray:
    """A triangular matrix M with ‖M(θ, 1)‖² = Σ w (φᵀθ − v_π)², where w ∝ ξ · interest sums to 1."""
    weights = (problem.xi * problem.interest)[problem.visited]
    rows = np.column_stack([problem.features, -problem.v])[problem.visited]
    return np.asarray(np.linalg.qr(np.sqrt(weights / weights.sum())[:, None] * rows, mode="r"))
