"""The order of the axes of a table of transitions, which its shape does not always tell."""

import numpy as np

from gtdjax.core.checks import one_of
from gtdjax.problems.tables import MOST_ROUNDING, Table

LAYOUTS = {"state-first": (0, 1, 2), "action-first": (1, 0, 2), "action-last": (0, 2, 1)}
"""Each transposition leads to (state, action, next state), and also back from there."""

DEFAULT = "state-first"

_OF_ARRAYS = {"state-first": "(S, A, S)", "action-first": "(A, S, S)", "action-last": "MATLAB's S × S × A"}
_OF_ROWS = {
    "state-first": "a state's actions in adjacent rows",
    "action-first": "a block of rows for each action",
}


def read_layout(layout: object) -> str | None:
    return None if layout is None else one_of("layout", layout, LAYOUTS)


def turned(table: Table, layout: str | None) -> Table:
    """As (S, A, S), from three axes or from S·A rows. Without a ``layout``, there must be just one way to do that."""
    readings = {name: reading for name in LAYOUTS if layout in (None, name) and (reading := _reading(table, name))}
    if not readings:
        raise _misshapen(table, layout)
    if table.name == "transitions" and len(readings) > 1:
        readings = {name: each for name, each in readings.items() if _is_stochastic(each)} or readings
    first, *others = readings.values()
    if any(not (first.has_entries_of(other) and np.array_equal(first.values, other.values)) for other in others):
        raise _ambiguous(list(readings), len(table.shape))
    return first


def stacked_rows(states: int, actions: int, layout: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The state and the action of each of S·A rows that have no labels."""
    if layout not in _OF_ROWS and min(states, actions) > 1:
        raise _ambiguous(list(_OF_ROWS), 2)
    rows = np.arange(states * actions)
    return (rows % states, rows // states) if layout == "action-first" else (rows // actions, rows % actions)


def _reading(table: Table, layout: str) -> Table | None:
    shape = table.shape
    if 0 in shape:
        return None
    if len(shape) == 2 and layout in _OF_ROWS and shape[0] % shape[1] == 0:
        sizes = (shape[1], shape[0] // shape[1], shape[1])
        table = table.reshaped(*(sizes[axis] for axis in LAYOUTS[layout]))
    if len(table.shape) != 3 or table.shape[LAYOUTS[layout][0]] != table.shape[LAYOUTS[layout][2]]:
        return None
    return table.transposed(LAYOUTS[layout])


def _is_stochastic(table: Table) -> bool:
    sums = np.bincount(table.positions // table.shape[-1], np.nan_to_num(table.values))
    return bool((np.minimum(sums, np.abs(sums - 1)) <= MOST_ROUNDING).all())


def _ambiguous(layouts: list[str], rank: int) -> ValueError:
    meanings = _OF_ARRAYS if rank == 3 else _OF_ROWS
    choices = ", or ".join(f'layout="{layout}" for {meanings[layout]}' for layout in layouts)
    cause = "there are as many states as actions" if rank == 3 else "its rows have no state and action columns"
    return ValueError(f"its layout is ambiguous, since {cause}; give {choices}")


def _misshapen(table: Table, layout: str | None) -> ValueError:
    wanted = "(states, actions, states)" if layout in (None, DEFAULT) else _OF_ARRAYS[layout or DEFAULT]
    fitting = [name for name in LAYOUTS if len(table.shape) == 3 and _reading(table, name)]
    hint = f'; if it is {_OF_ARRAYS[fitting[0]]}, give layout="{fitting[0]}"' if fitting else ""
    return ValueError(f"{table.name} has shape {table.shape}, but must be {wanted}{hint}")
