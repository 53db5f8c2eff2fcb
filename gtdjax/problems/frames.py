"""Sheets from the labelled tables of Python: DataFrames, Series, dicts and lists of records."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from gtdjax.problems import headings
from gtdjax.problems.sheets import Sheet, word


def is_frame(value: object) -> bool:
    is_records = isinstance(value, list) and bool(value) and all(isinstance(row, Mapping) for row in value)
    return is_records or isinstance(value, pd.DataFrame | pd.Series | Mapping)


def as_sheet(name: str, table: object) -> Sheet:
    """The index becomes the first columns, as it does in a file."""
    if isinstance(table, Mapping):
        table = _of_dict(name, table)
    frame = table.to_frame(table.name or "") if isinstance(table, pd.Series) else pd.DataFrame(table)
    if frame.empty:
        raise ValueError("it holds no rows of numbers")
    if frame.columns.nlevels > 1:
        raise ValueError("its columns have several levels; stack all but one of them into the index")
    levels = frame.index.nlevels
    labels = pd.DataFrame({level: frame.index.get_level_values(level) for level in range(levels)})
    cells = pd.concat([labels, frame.reset_index(drop=True)], axis=1)
    cells = cells.set_axis(range(1 - levels, 1 + frame.shape[1]), axis=1).set_axis(cells.index + 1)
    try:
        sheet = Sheet.of("", cells)
    except TypeError:
        raise ValueError("each of its cells must be one number or name; give a row for each transition") from None
    header = tuple(map(word, (*frame.index.names, *frame.columns)))
    return dataclasses.replace(sheet, header=header, across=headings.role(word(frame.columns.name)))


def _of_dict(name: str, table: Mapping) -> pd.DataFrame:
    """Its keys are states. Three keys, nested or in a tuple, are a state, an action and a next state."""
    entries = list(_entries(table))
    if name in ("transitions", *headings.PAYOFFS):
        paths = [keys[0] if len(keys) == 1 and name == "transitions" else keys for keys, _ in entries]
        if all(isinstance(path, tuple) and len(path) == 3 for path in paths):
            listed = [(*path, value) for path, (_, value) in zip(paths, entries, strict=True)]
            return pd.DataFrame(listed, columns=[*headings.KEYS, "value"])
    if name == "transitions" or any(np.ndim(np.array(value, object)) > 1 for _, value in entries):
        raise ValueError(
            "a dict must be {state: value}, {state: row}, {state: {action: value}}, "
            "or for transitions {state: {action: {next_state: value}}}"
        )
    rows = [row if np.ndim(row) or isinstance(row, Mapping) else [row] for row in table.values()]
    return pd.DataFrame(rows, pd.Index(list(table), name=None if name == "theta0" else "state", tupleize_cols=False))


def _entries(table: Mapping) -> Iterator[tuple[tuple, object]]:
    for key, value in table.items():
        inner = _entries(value) if isinstance(value, Mapping) else [((), value)]
        yield from (((key, *keys), each) for keys, each in inner)
