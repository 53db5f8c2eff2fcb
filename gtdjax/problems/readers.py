"""A problem's tables from .npy, .npz, MATLAB .mat and CSV files. Nothing is executed or unpickled."""

import re
import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from gtdjax.core.checks import one_of, require
from gtdjax.problems import delimited
from gtdjax.problems.tables import MAX_ENTRIES

TABLES = (
    "transitions",
    "behavior",
    "target",
    "rewards",
    "discount",
    "features",
    "reward_std",
    "start",
    "interest",
    "terminal",
    "theta0",
)
VECTORS = ("rewards", "discount", "reward_std", "start", "interest", "terminal", "theta0")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


def read_tables(folder: Any = ".", **sources: Any) -> dict[str, Any]:
    """Keywords for ``Problem.from_mdp``, ``from_chains`` or ``ControlProblem``, with file names replaced by tables.

    A name such as ``"mdp.npz:P"`` picks one array of a .npz or .mat file. By default that is the array named as the
    keyword, or the only one. Names are relative to ``folder``, and other values pass through.
    """
    reader = _Reader(Path(folder))
    order = [
        name for name in TABLES if isinstance(sources.get(name), str | Path) or name in ("transitions", "behavior")
    ]
    for name in (name for name in order if name in sources):
        reader.read(name, sources[name], is_mdp="transitions" in sources)
    if reader.listed_rewards is not None and "rewards" in sources:
        raise ValueError("rewards is given twice: as a keyword, and as a column of the transitions")
    return sources | reader.tables | ({} if reader.listed_rewards is None else {"rewards": reader.listed_rewards})


def place_of(folder: Path, source: str) -> tuple[Path, str | None]:
    """The file, and the array in it if one is named."""
    named = re.fullmatch(r"(.*?\.(?:npz|mat)):(.+)", source, re.IGNORECASE | re.DOTALL)
    file, key = (source, None) if named is None else named.groups()
    return folder / Path(file).expanduser(), key


class _Reader:
    """The first table tells the number of states, which resolves the layouts of the others."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.tables = folder, dict[str, Any]()
        self.states: int | None = None
        self.labels: tuple[Path, list[str]] | None = None
        self.listed_rewards: Any = None

    def read(self, name: str, source: Any, is_mdp: bool) -> None:
        if not isinstance(source, str | Path):
            if self.states is None and isinstance(source, list | np.ndarray) and len(source):
                self.states = len(source)
            return
        path, key = place_of(self.folder, str(source))
        try:
            table = self._text(name, path, is_mdp) if path.suffix.lower() in TEXT_SUFFIXES else _binary(name, path, key)
            self.tables[name] = self._arranged(name, table)
        except UnicodeDecodeError:
            raise ValueError(f"{name}: {path} is not UTF-8 text; save it as CSV UTF-8") from None
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, scipy.io.matlab.MatReadError) as error:
            raise ValueError(f"{name}: cannot read {path}: {getattr(error, 'strerror', None) or error}") from error

    def _text(self, name: str, path: Path, is_mdp: bool) -> Any:
        text = path.read_text(encoding="utf-8-sig")
        sheet = delimited.parse(text, name, None if name in ("terminal", "theta0") else self.states)
        if sheet.columns and "next_state" in map(delimited.normal_name, sheet.columns):
            return self._from_list(name, sheet)
        rows, columns = sheet.values.shape
        stacked = is_mdp and (name == "transitions" or (columns == self.states and rows > columns + 1))
        if (self.states is None or stacked) and columns > 1 and rows % columns == 1:
            sheet = delimited.parse(text, name, rows - 1)
        elif sheet.values.shape == (2, self.states) and name in VECTORS and self.states != 2:
            sheet = delimited.parse(text, name, 1)
        if sheet.labels and not stacked and len(sheet.labels) > 1:
            self._check_labels(path, sheet)
        return sheet.values

    def _check_labels(self, path: Path, sheet: delimited.Sheet) -> None:
        labels = sheet.labels or []
        self.labels = self.labels or (path, labels)
        if labels != self.labels[1] and sorted(labels) == sorted(self.labels[1]):
            raise ValueError(f"its rows are in another order than those of {self.labels[0].name}; use one order")
        if sheet.columns and sheet.columns != labels and sorted(sheet.columns) == sorted(labels):
            raise ValueError("its columns are in another order than its rows; use one order")

    def _from_list(self, name: str, sheet: delimited.Sheet) -> Any:
        """From rows (state, action, next_state, probability, reward), in which only two names are required."""
        known = ("state", "action", "next_state", "probability", "reward")
        columns = dict(
            zip(
                (one_of("column", delimited.normal_name(c), known) for c in sheet.columns or ()),
                sheet.values.T,
                strict=True,
            )
        )
        wanted = ("state", *(["action"] if name == "transitions" else []), "next_state", "probability")
        if name not in ("transitions", "target", "behavior") or not set(wanted) <= set(columns) <= {*wanted, "reward"}:
            raise ValueError(f"a list of transitions has the columns {', '.join(wanted)}, and may have reward")
        for key in wanted[:-1]:
            require(
                key,
                columns[key],
                (columns[key] >= 0) & (columns[key] < MAX_ENTRIES) & (columns[key] % 1 == 0),
                "whole numbers from 0",
            )
        index = tuple(columns[key].astype(np.int64) for key in wanted[:-1])
        if min(index[0].min(), index[-1].min()) > 0:
            raise ValueError("it never mentions state 0; states and actions are numbered from 0")
        states = self.states or int(max(index[0].max(), index[-1].max())) + 1
        shape = (states, *(int(actions.max()) + 1 for actions in index[1:-1]), states)
        distinct, counts = np.unique(np.column_stack(index), axis=0, return_counts=True)
        if counts.max() > 1:
            raise ValueError(f"it lists the transition {tuple(distinct[np.argmax(counts)].tolist())} more than once")
        if "reward" in columns:
            self.listed_rewards = scipy.sparse.coo_array((columns["reward"], index), shape)
        return scipy.sparse.coo_array((columns["probability"], index), shape)

    def _arranged(self, name: str, table: Any) -> Any:
        shape = table.shape
        if self.states is None:
            self.states = int(np.argmax(np.bincount(shape))) if len(shape) == 3 else shape[-1] if shape else 0
        states = self.states
        if len(shape) == 3 and shape[0] != shape[2] and shape.count(states) == 2:
            # MATLAB's MDP toolbox has the action last, and pymdptoolbox has it first.
            table = table.transpose((0, 2, 1) if shape[0] == states else (1, 0, 2))
        elif (
            len(shape) == 2
            and shape[1] == states
            and states
            and shape[0] % states == 0
            and (name == "transitions" or (shape[0] > states and name != "features"))
        ):
            table = table if scipy.sparse.issparse(table) else table.reshape(states, -1, states)
        elif name in VECTORS and len(shape) <= 2 and np.prod(shape) == max(shape, default=1):
            table = (table.toarray() if scipy.sparse.issparse(table) else table).ravel()
            table = table.item() if table.size == 1 and name not in ("terminal", "theta0", "interest") else table
            if name == "terminal" and len(table) == states > 2 and np.isin(table, (0, 1)).all():
                table = table.astype(bool)
        elif name == "features" and len(shape) == 1:
            table = table[:, None]
        return table


def _binary(name: str, path: Path, key: str | None) -> Any:
    suffix = one_of("file type", path.suffix.lower(), (".npy", ".npz", ".mat", *TEXT_SUFFIXES))
    try:
        if suffix == ".mat":
            return _matlab(name, path, key)
        stored = np.load(path, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            return (
                scipy.sparse.load_npz(path)
                if {"format", "shape", "data"} <= set(stored)
                else stored[_chosen(name, key, stored)]
            )
    except ValueError as error:
        if "pickle" in str(error):
            raise ValueError("it holds Python objects, which are never unpickled; save arrays of numbers") from None
        raise


def _matlab(name: str, path: Path, key: str | None) -> Any:
    if not h5py.is_hdf5(path):
        with path.open("rb") as stream:
            arrays = {label: value for label, value in scipy.io.loadmat(stream).items() if not label.startswith("__")}
        found = arrays[_chosen(name, key, arrays)]
        if found.dtype == object:
            # A cell array of one matrix for each action.
            return np.stack([each.toarray() if scipy.sparse.issparse(each) else each for each in found.ravel()], 1)
        return found
    with h5py.File(path, "r") as file:
        found = file[_chosen(name, key, [label for label in file if not label.startswith("#")])]
        if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "biuf":
            raise ValueError("version 7.3 files must hold full numeric arrays; save others with -v7")
        return found[()].T


def _chosen(name: str, key: str | None, available: Any) -> str:
    names = list(available)
    if key is None and len(names) == 1:
        return names[0]
    matches = [each for each in names if each == (key or name)] or [
        each for each in names if each.lower() == (key or name).lower()
    ]
    if len(matches) != 1:
        raise ValueError(
            f"it has no array {key or name!r}; add :NAME to the file's name, with one of {', '.join(names)}"
        )
    return matches[0]
