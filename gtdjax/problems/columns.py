"""Which columns of a sheet label its rows, which hold its numbers, and which are notes."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from gtdjax.problems import headings
from gtdjax.problems.sheets import Sheet, counts_up, word

POLICIES = ("target", "behavior")
BY_TRANSITION = ("transitions", *POLICIES, *headings.PAYOFFS)
"""The tables that may depend on more than one state."""

MARKS = {"yes", "no", "y", "n", "x", "t", "f"}
"""A column of these is no note, but data that is not in numbers."""


@dataclasses.dataclass(frozen=True)
class Known:
    """What the other tables tell: the names that they use, in lower case, and the number of states, or 0."""

    states: frozenset[str] = frozenset()
    actions: frozenset[str] = frozenset()
    n_states: int = 0
    has_actions: bool | None = None


class Columns(NamedTuple):
    """``keys`` are by dimension. ``texts`` and ``indices`` may be labels or notes, which their headings do not say."""

    keys: dict[str, int]
    values: list[int]
    texts: list[int]
    indices: list[int]


def words_of(sheet: Sheet, column: int) -> list[str]:
    """Each distinct one."""
    return [each for each in dict.fromkeys(map(word, pd.unique(sheet.cells.iloc[:, column]))) if each]


def share_in(words: Sequence[str], names: frozenset[str]) -> float:
    return sum(each.casefold() in names for each in words) / max(len(words), 1)


def folded(names: Iterable[str]) -> frozenset[str]:
    """Those that are not mere numbers, in lower case."""
    return frozenset(name.casefold() for name in names if name and not name.lstrip("-").isdigit())


def names_each_row(sheet: Sheet, column: int) -> bool:
    return len(words_of(sheet, column)) == len(sheet.cells)


def sorted_out(name: str, sheet: Sheet, known: Known) -> Columns:
    found = Columns({}, [], [], [])
    for column, role in enumerate(_roles(name, sheet)):
        if role in (*headings.KEYS, "outcome"):
            if found.keys.setdefault(role, column) != column:
                first = sheet.header[found.keys[role]]
                raise ValueError(f"both {first!r} and {sheet.header[column]!r} head a column of {role}s")
        elif role == "index":
            (found.texts if sheet.is_text[:, column].any() else found.indices).append(column)
        elif role != "notes":
            (found.values if _holds_values(name, sheet, column, known) else found.texts).append(column)
    return found


def _roles(name: str, sheet: Sheet) -> list[str | None]:
    header = sheet.header
    is_list = name in BY_TRANSITION and headings.is_list(header)
    roles = [headings.role(each, even_short=is_list) for each in header]
    first = next((column for column, each in enumerate(header) if each and roles[column] != "index"), len(header))
    short = [headings.role(each, even_short=True) for each in header[first : first + 2]]
    if "state" not in roles and short[:1] == ["state"] and _can_label(sheet, first):
        roles[first] = "state"
        # In a table of one row for each state, an action may well be called a.
        is_long = name == "transitions" or len(header) == first + 2 or not names_each_row(sheet, first)
        if short[1:] == ["action"] and is_long:
            roles[first + 1] = "action"
    if name == "entry_rewards":
        roles = ["state" if role == "next_state" else role for role in roles]
    allowed = (*headings.KEYS, *["outcome"] * is_list) if name in BY_TRANSITION else ("state",) * (name != "theta0")
    return [
        "index" if _is_index(sheet, column, role) else role if role in (*allowed, "notes") else None
        for column, role in enumerate(roles)
    ]


def _can_label(sheet: Sheet, column: int) -> bool:
    return bool(sheet.is_text[:, column].all() or (sheet.numbers[:, column] % 1 == 0).all())


def _is_index(sheet: Sheet, column: int, role: str | None) -> bool:
    """Whether it stands under the blank corner of a header, or has a heading such as id and tells the rows apart."""
    if role == "index":
        is_coordinate = sheet.header[column].casefold() == "row" and any(sheet.header[:column])
        return not is_coordinate and _can_label(sheet, column) and names_each_row(sheet, column)
    is_from_pandas = int(sheet.cells.columns[column]) < 1
    is_corner = any(sheet.header) and not any(sheet.header[: column + 1])
    return not sheet.header[column] and (is_corner or is_from_pandas)


def _holds_values(name: str, sheet: Sheet, column: int, known: Known) -> bool:
    if not sheet.is_text[:, column].any():
        return True
    if sheet.has_numbers(column):
        return share_in(words_of(sheet, column), known.states | known.actions) <= 0.5
    if name in ("features", "terminal") and {each.casefold() for each in words_of(sheet, column)} <= MARKS:
        return share_in(words_of(sheet, column), known.states) <= 0.5
    is_damaged = sheet.header[column].casefold() in known.states | known.actions
    return is_damaged and share_in(words_of(sheet, column), known.states) <= 0.5


def naming(sheet: Sheet, columns: Sequence[int], names: frozenset[str]) -> int | None:
    """The column that best matches ``names``, if most of it does."""
    shares = {column: share_in(words_of(sheet, column), names) for column in columns}
    return max((column for column in shares if shares[column] > 0.5), key=shares.__getitem__, default=None)


def state_column(sheet: Sheet, found: Columns, states: frozenset[str]) -> int | None:
    """Of a sheet with one row for each state. Names that other tables use are preferred to numbers."""
    headed = found.keys.get("state")
    if headed is not None and sheet.is_text[:, headed].any():
        return headed
    distinct = [column for column in found.texts if names_each_row(sheet, column)]
    # A column that names no known state is taken for notes, unless it stands where labels do.
    leading = [column for column in distinct if not states or column < min(found.values, default=column + 1)]
    shuffled = [column for column in found.indices if not counts_up(sheet.numbers[:, column])]
    candidates = [naming(sheet, found.texts, states), headed, *shuffled[::-1], *leading]
    return next((column for column in candidates if column is not None), None)


def stacked_keys(sheet: Sheet, found: Columns, known: Known) -> dict[str, int]:
    """Of a sheet with a row for each state and action. Labels that cannot be placed are refused."""
    keys = dict(found.keys)
    width = len(found.values)
    states = known.states | folded(sheet.header[column] for column in found.values)
    shuffled = [column for column in found.indices if not counts_up(sheet.numbers[:, column])]
    free = [column for column in (*found.texts, *shuffled) if sheet.filled[:, column].all()]
    sizes = {"state": width, "action": len(sheet.cells) / width}
    for dimension, names in (("state", states), ("action", known.actions)):
        if dimension not in keys and (column := naming(sheet, free, names)) is not None:
            keys[dimension] = column
            free.remove(column)
    for dimension in [each for each in sizes if each not in keys]:
        fitting = [column for column in free if len(words_of(sheet, column)) == sizes[dimension]]
        if len(fitting) == 1 and (keys or sizes["state"] != sizes["action"]):
            keys[dimension] = fitting[0]
            free.remove(fitting[0])
    if free and len(keys) < 2:
        raise ValueError(
            f"column {sheet.cells.columns[free[0]]} may label the rows, but it is not clear with what; "
            "head one column state and another action, and head any notes notes"
        )
    return keys


def seen_names(sheet: Sheet) -> frozenset[str]:
    """The states that a sheet plainly names, before anything is known of the others."""
    headed = [column for column, name in enumerate(sheet.header) if headings.role(name) == "state"]
    if headed:
        return folded(words_of(sheet, headed[0]))
    is_labelled = np.all(sheet.is_text[:, 0]) and headings.role(sheet.header[0]) in (None, "index")
    has_numbers = not np.isnan(sheet.numbers).all()
    return folded(words_of(sheet, 0)) if is_labelled and has_numbers and names_each_row(sheet, 0) else frozenset()
