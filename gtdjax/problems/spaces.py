"""A problem's states, or its actions: how many there are, and what they are called."""

import dataclasses
import difflib
import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np


class Names(tuple[str, ...]):
    """The names that ``read_tables`` found.

    ``doubt`` says why the files fix no order, if they do not. Only the tables ``matched`` by name are then safe.
    """

    doubt: str | None = None
    matched: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Space:
    """``kind`` is "state" or "action". The ``size`` is 0 while it is not known."""

    kind: str
    size: int
    names: tuple[str, ...] | None = None
    doubt: str | None = None
    is_case_sensitive: bool = False

    def label(self, position: int | np.integer) -> str:
        return str(position) if self.names is None else repr(self.names[position])

    def describe(self, position: int | np.integer) -> str:
        return f"{self.kind} {self.label(position)}"

    def key(self, name: str) -> str:
        """One spelling of a name, in which (1, 2) is (1,2), and 07 is 7."""
        plain = unicodedata.normalize("NFKC", name if self.is_case_sensitive else name.casefold()).replace(", ", ",")
        return (plain.lstrip("0") or "0") if plain.isdigit() and self.is_numbered else plain

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {self.key(name): position for position, name in enumerate(self.names or ())}

    def find(self, names: Sequence[str]) -> np.ndarray:
        """The position of each name, or −1."""
        return np.array([self._positions.get(self.key(name), -1) for name in names], np.int64)

    def unknown(self, name: str) -> ValueError:
        if self.names is None:
            return ValueError(f"{name!r} is a name, but no table names the {self.kind}s; list them as {self.kind}s=[…]")
        nearest = difflib.get_close_matches(name, self.names[:10_000], 1)
        hint = f"did you mean {nearest[0]!r}? They" if nearest else "they"
        return ValueError(f"{name!r} is not one of the {self.kind}s; {hint} are {some(self.names)}")

    def require_order(self) -> None:
        """Refuse a table that goes by position, if there is no one order for it to follow."""
        if self.doubt is not None:
            raise ValueError(
                f"it does not name its {self.kind}s, and their order is ambiguous, since {self.doubt}; "
                f"name them in it, or give their order as {self.kind}s=[…]"
            )

    @functools.cached_property
    def is_numbered(self) -> bool:
        return self.names is not None and whole_numbers(self.names) is not None

    @property
    def own_names(self) -> tuple[str, ...] | None:
        """The names, unless they are just the positions."""
        is_plain = self.names is None or all(name == str(position) for position, name in enumerate(self.names))
        return None if is_plain else self.names


def whole_numbers(names: Sequence[str]) -> np.ndarray | None:
    """The names as integers, if they all are."""
    is_whole = all(re.fullmatch(r"-?\d{1,18}", name) for name in names)
    return np.array(list(map(int, names)), np.int64) if is_whole else None


def some(names: Sequence[str], most: int = 6) -> str:
    return ", ".join([*names[:most], *["…"] * (len(names) > most)])
