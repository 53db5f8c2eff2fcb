"""The Rooms task of Ghiassian and Sutton."""

import numpy as np
from scipy.sparse import csgraph

from gtdjax.core.checks import whole
from gtdjax.problems.features import aggregation
from gtdjax.problems.problem import Problem

SIZE = 11
MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))
RIGHT, LEFT = 1, 3
HALLWAYS = ((5, 1), (1, 5), (5, 8), (8, 4))
ROOMS = (
    (range(5), range(5), (0, 1)),
    (range(5), range(6, SIZE), (1, 2)),
    (range(6, SIZE), range(5, SIZE), (2, 3)),
    (range(6, SIZE), range(4), (3, 0)),
)
"""Each room's columns, rows and two hallways."""

CELLS = sorted({(x, y) for columns, rows, _ in ROOMS for x in columns for y in rows} | set(HALLWAYS))
"""The (x, y) of each state."""


def rooms(target: int = 0, *, high_variance: bool = False) -> Problem:
    """Four rooms on an 11 × 11 grid, for one of eight targets. All eight see the same trajectory for a seed.

    Target t takes shortest paths to hallway t % 2 of room t // 2, where it is paid 1. It is active in that room
    and its other hallway. Elsewhere the features and the interest are zero, so nothing is learned or counted.
    γ = 0.9, and 0 on leaving the active states. The behaviour is uniform; with ``high_variance`` it takes one
    action with probability 0.97 in one cell of each room. The features are three 2 × 2 tilings.
    """
    columns, rows, hallways = ROOMS[whole("target", target, 0, 7) // 2]
    goal, entrance = (CELLS.index(HALLWAYS[hallways[(target + side) % 2]]) for side in (0, 1))
    number = {cell: state for state, cell in enumerate(CELLS)}
    successors = np.array([[number.get((x + dx, y + dy), number[x, y]) for dx, dy in MOVES] for x, y in CELLS])
    transitions = np.eye(len(CELLS))[successors]
    active = np.array([x in columns and y in rows for x, y in CELLS])
    active[entrance] = True

    behavior = np.full(successors.shape, 1 / 4)
    if high_variance:
        for cell, action in (((1, 1), LEFT), ((1, 8), LEFT), ((8, 1), RIGHT), ((8, 8), RIGHT)):
            behavior[number[cell]] = np.where(np.arange(4) == action, 0.97, 0.01)
    distance = csgraph.dijkstra((transitions.sum(1) * active[:, None]).T, indices=goal, unweighted=True)
    closer = np.where(active[:, None], distance[successors] < distance[:, None], behavior)
    tiles = np.hstack([aggregation((np.array(CELLS) >= split) @ [2, 1]) for split in (10, 7, 4)])
    return Problem.from_mdp(
        transitions=transitions,
        target=closer / closer.sum(1, keepdims=True),
        behavior=behavior,
        rewards=active[:, None] & (successors == goal),
        discount=0.9 * transitions * active[:, None, None] * active,
        features=tiles * active[:, None],
        start=number[0, 0],
        interest=active,
        name=f"rooms({target}{', high_variance' * high_variance})",
    )
