"""What a sheet means: its numbers, each with the labels of its state, action and next state."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from gtdjax.core.checks import whole
from gtdjax.problems import columns, headings, layouts
from gtdjax.problems.columns import BY_TRANSITION, POLICIES, Columns, Known
from gtdjax.problems.labels import Labels, spell_any
from gtdjax.problems.sheets import Sheet, counts_up, number, word
from gtdjax.problems.spaces import some
from gtdjax.problems.tables import MOST_ROUNDING, PROBABILITIES


@dataclasses.dataclass(frozen=True)
class Listing:
    """The codes of ``keys`` broadcast with ``values``, which are NaN where a cell of ``sheet`` is blank.

    A list has a row for each transition, and may have ``payoffs`` in further columns. Without keys, it is just values.
    """

    keys: dict[str, Labels]
    values: np.ndarray
    sheet: Sheet | None = None
    is_list: bool = False
    payoffs: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


def of_sheet(name: str, sheet: Sheet, known: Known, layout: str | None, outcome: object) -> Listing:
    sheet = _with_counting_header(name, sheet, known.n_states)
    found = columns.sorted_out(name, sheet, known)
    if "next_state" in found.keys:
        return _of_list(name, sheet, found, known, outcome)
    if name in (*POLICIES, "terminal", "start") and not found.values:
        return _of_choices(name, sheet, found, known)
    body = _numbers(name, sheet, found.values)
    rows, width = body.numbers.shape
    if name == "transitions" or (name in headings.PAYOFFS and known.has_actions and _is_stacked(body, found, known)):
        return _of_stacked_rows(sheet, body, columns.stacked_keys(sheet, found, known), layout)
    if "action" in found.keys and width == 1:
        named = {} if "state" in found.keys else {"state": columns.naming(sheet, found.texts, known.states)}
        chosen = found.keys | {key: column for key, column in named.items() if column is not None}
        return Listing(_row_labels(sheet, chosen), body.numbers, body)
    if "action" in found.keys or sheet.across == "state":
        if "state" in found.keys:
            raise ValueError("beside columns of states and actions, it must have one of numbers, or one for each state")
        down = found.keys.get("action", next(iter(found.texts), None))
        return _of_states_across(name, sheet, body, down)
    label = columns.state_column(sheet, found, known.states | _own_states(name, body, known))
    is_vector = name != "features" and rows == 1 < width and known.n_states != 1
    if is_vector or _has_states_across(name, sheet, body, label, known):
        return _of_states_across(name, sheet, body, label)
    _refuse_unnamed_index(name, body, label)
    if label is None and name in ("terminal", "theta0", "start", *headings.PAYOFFS) and width == 1:
        return _as_it_stands(body)
    dimension = "feature" if name == "theta0" else "state"
    keys = {dimension: _counted(rows)} if label is None else _row_labels(sheet, {dimension: label})
    if across := sheet.across if sheet.across in headings.KEYS else _across(name, body, keys[dimension], known):
        keys[across] = _header_labels(body.header, may_repeat=across == "feature")
    return Listing(keys, body.numbers, body)


def _roles_of(array: xr.DataArray) -> list[str | None]:
    return [headings.role(str(dim), even_short=True) for dim in array.dims]


def has_labels(name: str, array: xr.DataArray) -> bool:
    """Whether its dimensions or its coordinates say anything."""
    says_something = bool(array.indexes) or set(_roles_of(array)) <= set(headings.KEYS)
    return says_something and 0 < array.ndim <= 3 and name != "theta0" and array.dtype.kind in "biuf"


def of_xarray(name: str, array: xr.DataArray, has_actions: bool | None, layout: str | None) -> Listing:
    roles = _roles_of(array)
    by_role = len(set(roles) & set(headings.KEYS)) == array.ndim
    if name == "features":
        roles = ["feature", "state"] if roles[1:] == ["state"] else ["state", "feature"]
    elif array.ndim == 3 and not by_role:
        roles = [headings.KEYS[axis] for axis in layouts.LAYOUTS[layout or layouts.DEFAULT]]
    elif not by_role or (array.ndim == 1 and name in ("entry_rewards", "discount") and roles == ["next_state"]):
        roles = ["state", "action" if has_actions else "next_state"]
    keys = {}
    for axis, (role, dim) in enumerate(zip(roles, array.dims, strict=False)):
        labels = _header_labels(list(map(word, array[dim].values)), may_repeat=role == "feature")
        codes = labels.codes.reshape([-1 if each == axis else 1 for each in range(array.ndim)])
        keys[str(role)] = dataclasses.replace(labels, codes=codes)
    return Listing(keys, array.values)


def _with_counting_header(name: str, sheet: Sheet, states: int) -> Sheet:
    """A header 0, 1, 2, … is told from a row of numbers by the number of rows."""
    first = sheet.numbers[0][~np.isnan(sheet.numbers[0])]
    if any(sheet.header) or not sheet.source or name == "theta0" or not counts_up(first):
        return sheet
    rows = len(sheet.cells) - 1
    is_stacked = name in BY_TRANSITION and states in (0, len(first)) and 1 < len(first) <= rows
    is_square = is_stacked and rows % len(first) == 0 and (states or name in ("transitions", "behavior"))
    is_one_row = rows == 1 and len(first) == states > 2
    return sheet.headed_by(0) if rows == states > 0 or is_square or is_one_row else sheet


def _numbers(name: str, sheet: Sheet, chosen: list[int]) -> Sheet:
    """The columns that must hold numbers. A blank probability is 0 if the others leave nothing for it."""
    if not chosen:
        raise ValueError(f"it holds no rows of numbers; {sheet.place(0)} is {some(sheet.words_in(0))}")
    body = sheet.columns(chosen)
    body.refuse_short_lines()
    bad = body.is_text
    if name in PROBABILITIES and (name == "start" or len(chosen) > 1) and not bad.any():
        sums = np.nansum(body.numbers, None if name == "start" else 1, keepdims=True)
        bad = ~body.filled & (np.minimum(sums, np.abs(sums - 1)) > MOST_ROUNDING)
    if bad.any():
        raise body.not_a_number(*map(int, np.argwhere(bad)[0]))
    body.refuse_grouped_digits()
    return body


def _as_it_stands(body: Sheet) -> Listing:
    if not body.filled.all():
        raise body.not_a_number(*map(int, np.argwhere(~body.filled)[0]))
    return Listing({}, body.numbers)


def _counted(size: int) -> Labels:
    return Labels(np.arange(size)[:, None], size)


def _as_names(words: Sequence[str]) -> list[str]:
    """Whole numbers in one spelling, if all of them are such."""
    numbers = np.array(list(map(number, words)))
    is_whole = (np.abs(numbers) < 2**53).all() and (numbers % 1 == 0).all()
    return [str(int(each)) for each in numbers] if is_whole else list(words)


def _header_labels(header: Sequence[str], may_repeat: bool = False) -> Labels:
    codes = np.arange(len(header))[None]
    names = _as_names(header)
    is_distinct = all(names) and len(set(names)) == len(names)
    is_title = len(header) > 1 and not any(header[1:])
    if not any(names) or is_title or names == list(map(str, range(len(names)))) or (may_repeat and not is_distinct):
        return Labels(codes, len(header))
    if not is_distinct:
        raise ValueError(f"its header, {some(header)}, must give each column of numbers a name of its own")
    return Labels(codes, len(header), tuple(names))


def _column_labels(sheet: Sheet, column: int, may_be_merged: bool) -> Labels:
    cells = sheet.cells.iloc[:, column]
    filled = sheet.filled[:, column]
    if not filled.all():
        if not (may_be_merged and filled[0]):
            raise ValueError(f"{sheet.place(int(np.argmin(filled)))}, column {cells.name}: the label is blank")
        # A spreadsheet gives a merged cell in its first row only.
        cells = cells.iloc[np.maximum.accumulate(np.arange(len(filled)) * filled)]
    codes, distinct = pd.factorize(cells)
    merged, names = pd.factorize(np.array(_as_names(list(map(word, distinct))), object))
    if damaged := [at for at, each in enumerate(distinct) if word(each).startswith("#") and word(each)[-1] in "!?A"]:
        row = int(np.argmax(codes == damaged[0]))
        raise ValueError(f"{sheet.place(row)}, column {cells.name}: the label is the error {sheet.word(row, column)}")
    return Labels(merged[codes][:, None], len(names), tuple(names))


def _row_labels(sheet: Sheet, keys: dict[str, int], shares: np.ndarray | None = None) -> dict[str, Labels]:
    """Labels may repeat only if the rows have ``shares``, which sum to 1 for each state and action."""
    if sheet.word(-1, min(keys.values())).casefold().rstrip(":") in ("total", "sum"):
        raise ValueError(f"{sheet.place(-1)} is a total, which is no state; remove it")
    last = max(keys.values())
    found = {key: _column_labels(sheet, column, may_be_merged=column < last) for key, column in keys.items()}
    for key in [key for key in found if key != "next_state"]:
        # Case tells two names apart only if each has rows of its own.
        merged = found | {key: found[key].without_case()}
        if merged[key].size < found[key].size and _totals(merged, shares).max() < 1.5:
            found = merged
    if shares is None:
        repeats = pd.DataFrame({key: labels.codes.ravel() for key, labels in found.items()}).duplicated()
        if repeats.any():
            row = int(repeats.argmax())
            which = ", ".join(f"{key} {sheet.word(row, column)!r}" for key, column in keys.items())
            hint = "; if another column tells them apart, head it action or next_state" * (len(keys) == 1)
            raise ValueError(f"{sheet.place(row)} is a second row for {which}{hint}")
    return {key: dataclasses.replace(labels, is_ordered=_is_sorted_by(key, found)) for key, labels in found.items()}


def _totals(keys: dict[str, Labels], shares: np.ndarray | None) -> np.ndarray:
    """For each row, the sum of the shares of its state and action. Without shares, the rows with its labels."""
    rows = [labels.codes.ravel() for key, labels in keys.items() if key != "next_state" or shares is None]
    return pd.Series(np.ones(len(rows[0])) if shares is None else shares).groupby(rows).transform("sum").to_numpy()


def _is_sorted_by(key: str, found: dict[str, Labels]) -> bool:
    """Whether the rows keep to the order in which the key's labels first appear, at least within the other key's."""
    steps = {each: np.diff(labels.codes.ravel()) for each, labels in found.items() if each != "next_state"}
    if key not in steps:
        return False
    falls = steps.pop(key) < 0
    return not falls.any() or any((other >= 0).all() and other[falls].all() for other in steps.values())


def _of_list(name: str, sheet: Sheet, found: Columns, known: Known, outcome: object) -> Listing:
    has_actions = name == "transitions" or (name not in POLICIES and bool(known.has_actions or "action" in found.keys))
    wanted = ["state", *["action"] * has_actions, "next_state"]
    keys = {key: column for key, column in found.keys.items() if key != "outcome"}
    body = _numbers("list", sheet, found.values)
    main = "probability" if name in PROBABILITIES else name
    roles = [headings.role(each, even_short=True) for each in body.header] if len(found.values) > 1 else [main]
    allowed = [main, *headings.PAYOFFS * (name in PROBABILITIES)]
    if set(keys) != set(wanted) or main not in roles or len(set(roles) & set(allowed)) < len(roles):
        raise ValueError(
            f"a list has the columns {', '.join([*wanted, main])}"
            + (", and may have reward, reward_std, discount, outcome and notes" if name in PROBABILITIES else "")
            + f"; this one has {', '.join(filter(None, sheet.header))}"
        )
    values = body.numbers[:, roles.index(main)]
    labels = _row_labels(sheet, keys, values if name in PROBABILITIES else None)
    is_blank = ~body.filled & (values != 0)[:, None]
    if is_blank.any():
        raise body.not_a_number(*map(int, np.argwhere(is_blank)[0]))
    if "outcome" in found.keys:
        values = values * _weights(_column_labels(sheet, found.keys["outcome"], False), labels, values, outcome)
    elif outcome is not None and name == "transitions":
        raise ValueError("outcome is given, but it has no column of outcomes")
    payoffs = {str(role): body.numbers[:, column] for column, role in enumerate(roles) if role != main}
    return Listing(labels, values[:, None], is_list=True, payoffs=payoffs)


def _weights(outcomes: Labels, keys: dict[str, Labels], chances: np.ndarray, wanted: object) -> np.ndarray | float:
    """Outcomes either share a transition's probability, or each of them is a whole model."""
    names = outcomes.names or ()
    codes = outcomes.codes.ravel()
    if wanted not in (None, "mean"):
        label = wanted if isinstance(wanted, str) else str(whole("outcome", wanted))
        if label not in names:
            raise ValueError(f'it has no outcome {label}; give outcome="mean", or one of {some(names)}')
        return codes == names.index(label)
    if _totals(keys, chances).max() < 1.5:
        return 1.0
    if wanted is None:
        raise ValueError(
            f"it is ambiguous, since each of its {len(names)} outcomes is a whole model; "
            f'pick one, as in outcome={names[0]}, or mix them equally with outcome="mean"'
        )
    rows = [labels.codes.ravel() for key, labels in keys.items() if key != "next_state"]
    return 1 / pd.Series(codes).groupby(rows).transform("nunique").to_numpy()


def _of_choices(name: str, sheet: Sheet, found: Columns, known: Known) -> Listing:
    """A column of states, or of the action of each state."""
    is_policy = name in POLICIES
    column = found.keys.get("action" if is_policy else "state")
    if column is None and len(sheet.cells) == 1:
        return Listing({}, np.array([sheet.word(0, each) for each in found.texts], object))
    if column is None:
        column = columns.naming(sheet, found.texts, known.actions if is_policy else known.states)
    if column is None and not found.texts:
        raise ValueError(f"it has no column of {'actions' if is_policy else 'states'}")
    column = found.texts[-1 if is_policy else 0] if column is None else column
    has_names = sheet.is_text[:, column].any()
    picks = np.array(list(map(word, sheet.cells.iloc[:, column])), object) if has_names else sheet.numbers[:, column]
    if not is_policy:
        return Listing({}, picks)
    others = found._replace(texts=[each for each in found.texts if each != column])
    label = columns.state_column(sheet, others, known.states)
    keys = {"state": _counted(len(picks))} if label is None else _row_labels(sheet, {"state": label})
    return Listing(keys, picks[:, None])


def _is_stacked(body: Sheet, found: Columns, known: Known) -> bool:
    rows, width = body.numbers.shape
    by_keys = {"state", "action"} <= found.keys.keys()
    return width > 1 and (by_keys or (width == known.n_states < rows and rows % width == 0))


def _of_stacked_rows(sheet: Sheet, body: Sheet, chosen: dict[str, int], layout: str | None) -> Listing:
    """A row for each state and action, and a column for each next state."""
    rows, width = body.numbers.shape
    rows_of_label = width if "action" in chosen else rows / width
    shares = None if len(chosen) == 2 else np.full(rows, 1 / rows_of_label)
    keys = _row_labels(sheet, chosen, shares) if chosen else {}
    if len(keys) < 2 and rows % width:
        raise ValueError(
            f"it has {rows} rows of {width} numbers, but must have a row for each state and action, and a column for "
            "each next state; a list of transitions needs a header such as state, action, next_state, probability"
        )
    if not keys:
        states, actions = layouts.stacked_rows(width, rows // width, layout)
        keys = {"state": Labels(states[:, None], width), "action": Labels(actions[:, None], rows // width)}
    elif len(keys) == 1:
        ((key, labels),) = keys.items()
        if len(set(np.bincount(labels.codes.ravel()))) > 1:
            raise ValueError(f"some {key}s have more rows than others; head one column state, and another action")
        turns = pd.Series(labels.codes.ravel()).groupby(labels.codes.ravel()).cumcount().to_numpy()
        other = Labels(turns[:, None], rows // labels.size)
        is_ordered = _is_sorted_by(key, {key: labels, "turn": other})
        keys = {key: dataclasses.replace(labels, is_ordered=is_ordered), "action" if key == "state" else "state": other}
    return Listing(keys | {"next_state": _header_labels(body.header)}, body.numbers, body)


def _own_states(name: str, body: Sheet, known: Known) -> frozenset[str]:
    """The header of a chain's matrix names states too."""
    return columns.folded(body.header) if name in BY_TRANSITION and not known.has_actions else frozenset()


def _has_states_across(name: str, sheet: Sheet, body: Sheet, label: int | None, known: Known) -> bool:
    """Whether it is the other way round, with a column for each state."""
    if columns.share_in(body.header, known.states) <= 0.5 or (name in BY_TRANSITION and not known.has_actions):
        return False
    if name != "features" and label is None:
        raise ValueError("its header names states, and its rows have no labels; head a column state or action")
    return label is None or columns.naming(sheet, [label], known.states) is None


def _of_states_across(name: str, sheet: Sheet, body: Sheet, label: int | None) -> Listing:
    across = {"feature" if name == "theta0" else "state": _header_labels(body.header)}
    if len(body.cells) == 1 and name != "features" and "action" not in map(headings.role, sheet.header):
        is_plain = name in ("terminal", "theta0") and not any(labels.names for labels in across.values())
        return _as_it_stands(body) if is_plain else Listing(across, body.numbers, body)
    dimension = "feature" if name == "features" else "action"
    down = {dimension: _counted(len(body.cells))} if label is None else _row_labels(sheet, {dimension: label})
    return Listing(across | down, body.numbers, body)


def _across(name: str, body: Sheet, rows: Labels, known: Known) -> str | None:
    """What the columns of numbers stand for, beside a row for each state."""
    width = len(body.header)
    if name == "features":
        return "feature"
    if name not in BY_TRANSITION:
        if width > 1:
            raise ValueError(f"it has {width} columns of numbers, but must have one; head the labels state")
        return None
    if width == 1:
        return "action" if body.header[0].casefold() in known.actions else None
    if known.has_actions is not None:
        return "action" if known.has_actions else "next_state"
    header = _header_labels(body.header)
    states = known.states | columns.folded(rows.names or ())
    names_others = header.names and header.rank == 0 and states and not spell_any(header, sorted(states))
    return "action" if names_others or width != rows.size else "next_state"


def _refuse_unnamed_index(name: str, body: Sheet, label: int | None) -> None:
    is_open = name in ("rewards", "reward_std", "features") and label is None and not any(body.header[1:])
    if not (is_open and body.source and len(body.cells) > 2 and counts_up(np.sort(body.numbers[:, 0]))):
        return
    if any(mark in word(cell) for cell in body.cells.iloc[:, 1:].to_numpy().flat for mark in ".,"):
        raise ValueError(
            "its first column counts the rows, and may be an index or data; add a header, with 'state' for an index"
        )
