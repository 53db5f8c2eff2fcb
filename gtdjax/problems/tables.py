"""Users' arrays, dense or sparse, read through one interface and checked."""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from gtdjax.core.checks import in_range, real_array, whole

ROW_SUM_TOLERANCE = 3e-5
"""Admits probabilities rounded to float32 or to five digits. Rows are then rescaled to sum to 1."""

MAX_ENTRIES = 100_000_000


@dataclasses.dataclass(frozen=True)
class Table:
    """The nonzero entries of an array, in row-major order."""

    name: str
    shape: tuple[int, ...]
    positions: np.ndarray
    values: np.ndarray

    @classmethod
    def read(cls, name: str, array: Any) -> "Table":
        """From an array-like, a sparse array, or a list of one sparse (S, S) matrix for each action."""
        if isinstance(array, list | tuple) and array and all(map(scipy.sparse.issparse, array)):
            if len({matrix.shape for matrix in array}) > 1:
                raise ValueError(f"{name} must hold matrices of one shape; got {[m.shape for m in array]}")
            shape = (array[0].shape[0], len(array), array[0].shape[1])
            return dataclasses.replace(cls.read(name, scipy.sparse.hstack(array)), shape=shape)
        if scipy.sparse.issparse(array):
            entries = scipy.sparse.coo_array(array, copy=True)
            entries.sum_duplicates()
            positions = np.ravel_multi_index(entries.coords, entries.shape)
            order = np.argsort(positions)
            order = order[entries.data[order] != 0]
            return cls(name, entries.shape, positions[order], real_array(name, entries.data[order]))
        dense = real_array(name, array)
        positions = np.flatnonzero(dense)
        return cls(name, dense.shape, positions, dense.ravel()[positions])

    def shaped(self, *allowed: tuple[int, ...]) -> "Table":
        """Refuse a shape that is not one of ``allowed``."""
        if self.shape not in allowed:
            shapes = " or ".join(str(shape) if shape else "one number" for shape in allowed)
            raise ValueError(f"{self.name} has shape {self.shape}, but must be {shapes}")
        return self

    def within(self, low: float = -np.inf, high: float = np.inf) -> "Table":
        """Refuse an entry that is not finite or lies outside [low, high]."""
        good = np.isfinite(self.values) & (self.values >= low) & (self.values <= high)
        if not good.all():
            first = np.argmin(good)
            index = ", ".join(map(str, np.unravel_index(self.positions[first], self.shape))) if self.shape else ""
            limits = f"in [{low:g}, {high:g}]" if high < np.inf else "finite and not negative" if low == 0 else "finite"
            place = f"{self.name}[{index}]" if index else self.name
            raise ValueError(f"{self.name} must be {limits}, but {place} is {self.values[first]:.10g}")
        return self

    def stochastic(self, needed: np.ndarray | bool = True) -> "Table":
        """Refuse rows (along the last axis) that are not distributions. A row that is not ``needed`` may be empty."""
        self.within(0)
        rows = self.positions // self.shape[-1]
        sums = np.bincount(rows, self.values, int(np.prod(self.shape[:-1])))
        bad = (np.abs(sums - 1) > ROW_SUM_TOLERANCE) & (np.ravel(needed) | (sums != 0))
        if bad.any():
            row = np.argmax(bad)
            index = np.unravel_index(row, self.shape[:-1]) if self.shape[:-1] else ()
            place = ", ".join(f"{kind} {at}" for kind, at in zip(("state", "action"), index, strict=False))
            whose = f"the row of {self.name} for {place}" if place else self.name
            raise ValueError(f"{whose} sums to {sums[row]:.10g}, not to 1")
        return dataclasses.replace(self, values=self.values / sums[rows])

    @property
    def index(self) -> tuple[np.ndarray, ...]:
        return np.unravel_index(self.positions, self.shape)

    def at(self, *index: np.ndarray) -> np.ndarray:
        """The entries at the given indices. Indices beyond the table's own axes are ignored."""
        if not self.values.size or not self.shape:
            return np.full(len(index[0]), self.values.sum())
        wanted = np.ravel_multi_index(index[: len(self.shape)], self.shape)
        found = np.minimum(np.searchsorted(self.positions, wanted), len(self.positions) - 1)
        return np.where(self.positions[found] == wanted, self.values[found], 0.0)

    def dense(self) -> np.ndarray:
        array = np.zeros(self.shape)
        array.ravel()[self.positions] = self.values
        return array


def read_transitions(transitions: Any) -> Table:
    """An (S, A, S) table. A sparse matrix may be (S·A, S), with each state's actions in adjacent rows."""
    table = Table.read("transitions", transitions)
    shape = table.shape
    if scipy.sparse.issparse(transitions) and len(shape) == 2 and shape[1] and shape[0] % shape[1] == 0:
        table = dataclasses.replace(table, shape=(shape[1], shape[0] // shape[1], shape[1]))
    if len(table.shape) != 3 or table.shape[0] != table.shape[2] or 0 in table.shape:
        raise ValueError(f"transitions has shape {shape}, but must be (states, actions, states)")
    return table


def read_features(features: Any, n_states: int, name: str = "features") -> np.ndarray:
    shape = features.shape if scipy.sparse.issparse(features) else (features := real_array(name, features)).shape
    if len(shape) != 2 or shape[0] != n_states or not shape[1]:
        raise ValueError(f"{name} has shape {shape}, but must be ({n_states}, d): one row for each state")
    if shape[0] * shape[1] > MAX_ENTRIES:
        raise ValueError(f"{name} has {shape[0]:,} × {shape[1]:,} entries; the limit is {MAX_ENTRIES:,}")
    dense = real_array(name, features.toarray()) if scipy.sparse.issparse(features) else features
    in_range(name, dense, -np.inf, np.inf, "()")
    return dense


def read_start(start: Any, n_states: int) -> np.ndarray | None:
    """The distribution of the first state, from a state or a distribution."""
    if start is None:
        return None
    if np.ndim(start) == 0:
        return np.eye(1, n_states, whole("start", start, 0, n_states - 1))[0]
    return Table.read("start", start).shaped((n_states,)).stochastic().dense()


def read_terminal(terminal: Any, n_states: int) -> np.ndarray:
    """A mask of the terminal states, from their numbers or from a mask."""
    given = np.atleast_1d(sorted(terminal) if isinstance(terminal, set | frozenset) else terminal)
    if given.dtype == bool:
        return Table.read("terminal", given).shaped((n_states,)).dense() > 0
    mask = np.zeros(n_states, bool)
    mask[[whole("a state in terminal", state, 0, n_states - 1) for state in given]] = True
    return mask
