"""Linear algebra and graph searches on sparse Markov chains."""

from typing import TypeAlias

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import eigs, gmres, splu

Matrix: TypeAlias = scipy.sparse.csr_array

DENSE_STATES = 1000
ELIMINATION_STATES = 400


def reachable(matrix: Matrix, sources: np.ndarray) -> np.ndarray:
    """A mask of the states that nonzero entries lead to from the mask ``sources``, those included."""
    if sources.all() or not sources.any():
        return sources.copy()
    steps = csgraph.dijkstra(matrix > 0, indices=np.flatnonzero(sources), unweighted=True, min_only=True)
    return np.isfinite(steps)


def unreachable_pair(matrix: Matrix, states: np.ndarray) -> tuple[int, int] | None:
    """Two states of the closed set ``states`` such that the first never leads to the second, if there are any."""
    labels = csgraph.connected_components(matrix, connection="strong")[1]
    first = int(np.argmax(states))
    if (labels[states] == labels[first]).all():
        return None
    missed = states & ~reachable(matrix, np.arange(len(states)) == first)
    if missed.any():
        return first, int(np.argmax(missed))
    return int(np.argmax(states & (labels != labels[first]))), first


def solve(matrix: Matrix, right: np.ndarray) -> np.ndarray:
    """The solution of (I − matrix) y = right."""
    size = matrix.shape[0]
    if not matrix.count_nonzero():
        return right
    if size <= DENSE_STATES or matrix.nnz > size * size // 10:
        return np.linalg.solve(np.eye(size) - matrix.toarray(), right)
    system = scipy.sparse.eye_array(size, format="csr") - matrix
    # Random graphs fill in when factorised but mix fast; grids and lines are the other way round.
    columns = []
    for column in right.reshape(size, -1).T:
        solution = gmres(system, column, rtol=1e-14, restart=40, maxiter=6)[0]
        scale = np.linalg.norm(column) + np.linalg.norm(solution)
        if np.linalg.norm(system @ solution - column) > 1e-14 * scale:
            return splu(system.tocsc()).solve(right)
        columns.append(solution)
    return np.stack(columns, 1).reshape(right.shape)


def spectral_radius(matrix: Matrix) -> float:
    """Of a matrix with no negative entry."""
    size = matrix.shape[0]
    if size <= ELIMINATION_STATES or not matrix.count_nonzero():
        return float(np.abs(np.linalg.eigvals(matrix.toarray())).max()) if matrix.count_nonzero() else 0.0
    return float(eigs(matrix, 1, which="LR", v0=np.ones(size), ncv=60, tol=1e-11, maxiter=100 * size)[0][0].real)


def stationary(matrix: Matrix) -> np.ndarray:
    """The stationary distribution of an irreducible chain."""
    size = matrix.shape[0]
    if size <= ELIMINATION_STATES:
        return _stationary_by_elimination(matrix.toarray())
    # Expected visits between returns to a state. A well-visited one keeps the system well conditioned.
    occupancy = np.full(size, 1 / size)
    for _ in range(200):
        occupancy = (occupancy + occupancy @ matrix) / 2
    for _ in range(2):
        home = np.argmax(occupancy)
        others = scipy.sparse.diags_array((np.arange(size) != home).astype(float))
        occupancy = np.abs(solve((matrix @ others).T.tocsr(), np.eye(1, size, int(home))[0]))
        if occupancy.max() < 1e3 * occupancy[home]:
            break
    return occupancy / occupancy.sum()


def _stationary_by_elimination(matrix: np.ndarray) -> np.ndarray:
    # The method of Grassmann, Taksar and Heyman never subtracts, so tiny probabilities keep their digits.
    size = len(matrix)
    for last in range(size - 1, 0, -1):
        matrix[:last, last] /= matrix[last, :last].sum()
        matrix[:last, :last] += np.outer(matrix[:last, last], matrix[last, :last])
    weights = np.ones(size)
    for state in range(1, size):
        weights[state] = weights[:state] @ matrix[:state, state]
        weights[: state + 1] /= weights[: state + 1].sum()
    return weights
