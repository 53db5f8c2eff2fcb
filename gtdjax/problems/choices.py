"""Tables that pick states or actions, by name or by number: ``terminal``, ``start``, and a deterministic policy."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gtdjax.core.checks import whole
from gtdjax.problems.sheets import word
from gtdjax.problems.spaces import Space

Origin: TypeAlias = Literal["call", "sheet", "matlab", "numpy"]
Way: TypeAlias = Literal[0, 1, "name"]
"""To read a number: as a position counted from 0 or from 1, or as a name."""

_CALLED = {"terminal": "a state in terminal", "target": "an action in target", "behavior": "an action in behavior"}


class Choice(NamedTuple):
    """``picks`` holds names or numbers. A policy's may be blank, as NaN or "", where no action is taken."""

    name: str
    picks: np.ndarray
    space: Space
    origin: Origin


def is_mask(terminal: np.ndarray, states: Space) -> bool:
    """As a list of states, a 0 or a 1 for each state would name one twice, or leave no state that is not terminal."""
    if terminal.dtype.kind not in "iuf":
        return terminal.dtype.kind == "b"
    is_binary = bool(np.isin(terminal, (0, 1)).all())
    if is_binary and terminal.size != states.size and terminal.size > len(np.unique(terminal)):
        raise ValueError(f"terminal looks like a mask, but has {terminal.size} entries for {states.size} states")
    return is_binary and terminal.size == states.size


def read_index_base(index_base: object) -> int | None:
    return None if index_base is None else whole("index_base", index_base, 0, 1)


def resolved(choices: Mapping[str, Choice], index_base: int | None) -> dict[str, np.ndarray]:
    """The positions that each picks, and −1 for a blank. Tables of one origin are taken to count alike."""
    readings = {name: _readings(choice, index_base) for name, choice in choices.items()}
    found = {}
    for name, choice in choices.items():
        ways = readings[name]
        peers = [readings[other] for other, each in choices.items() if _count_alike(each, choice)]
        shared = [way for way in ways if all(way in theirs for theirs in peers)]
        first, *others = (ways[way] for way in shared or ways)
        if any(not np.array_equal(first, other) for other in others):
            raise _ambiguous(choice)
        found[name] = first
    return found


def require_from_0(choice: Choice, index_base: int | None) -> None:
    """Refuse numbers that are passed on as they are, for want of a size, if they may count from 1."""
    if choice.picks.dtype.kind in "iuf" and len(_ways(choice, index_base)) > 1 and choice.picks.all():
        raise _ambiguous(choice)


def _count_alike(one: Choice, other: Choice) -> bool:
    are_numbers = one.picks.dtype.kind in "iuf" and other.picks.dtype.kind in "iuf"
    return are_numbers and one.origin == other.origin and (one.origin == "matlab" or one.space is other.space)


def _ways(choice: Choice, index_base: int | None) -> list[Way]:
    space = choice.space
    if choice.origin == "sheet" and space.is_numbered and index_base is None:
        return ["name"]
    if index_base is not None:
        return [1 if index_base else 0]
    if space.is_numbered and space.own_names is not None:
        return [0, "name"]
    return [0, 1] if choice.origin == "matlab" or (choice.origin, space.kind) == ("sheet", "action") else [0]


def _readings(choice: Choice, index_base: int | None) -> dict[Way, np.ndarray]:
    """Those that stay within the space. It is an error if there is none."""
    picks = np.ravel(choice.picks)
    ways: list[Way] = _ways(choice, index_base) if picks.dtype.kind in "iuf" else ["name"]
    may_be_blank = choice.space.kind == "action"
    is_blank = may_be_blank & (np.isnan(picks) if picks.dtype.kind in "iuf" else np.isin(list(map(word, picks)), [""]))
    readings: dict[Way, np.ndarray] = {}
    errors = []
    for way in ways:
        try:
            readings[way] = np.full(len(picks), -1)
            readings[way][~is_blank] = _positions(choice, picks[~is_blank], way)
        except ValueError as error:
            del readings[way]
            errors.append(error)
    if not readings:
        raise errors[-1] if "name" in ways else errors[0]
    return readings


def _positions(choice: Choice, picks: np.ndarray, way: Way) -> np.ndarray:
    space = choice.space
    called = _CALLED.get(choice.name, choice.name)
    if way == "name":
        names = list(map(word, picks))
        if ((found := space.find(names)) < 0).any():
            raise ValueError(f"{called}: {space.unknown(names[np.argmax(found < 0)])}")
        return found
    for pick in picks[~np.isin(picks, np.arange(space.size) + way)][:1]:
        try:
            whole(called, pick.item(), way, space.size - 1 + way)
        except ValueError as error:
            counts_from_1 = bool(not way and picks.min() >= 1 and picks.max() == space.size)
            raise ValueError(f"{error}{'. If it counts from 1, give index_base=1' * counts_from_1}") from None
    if picks.size and space.doubt is not None:
        raise ValueError(f"{called} is a number, but the order of the {space.kind}s is ambiguous, since {space.doubt}")
    return (picks - way).astype(np.int64)


def _ambiguous(choice: Choice) -> ValueError:
    kind = choice.space.kind
    if choice.origin == "call":
        first = (choice.space.names or ("",))[0]
        return ValueError(
            f"{choice.name} is ambiguous, since the {kind}s have numbers for names, from {first}: it may hold those, "
            "or positions from 0. Put a name in quotes, or give index_base=1 to count from 1, or index_base=0"
        )
    return ValueError(f"{choice.name} is ambiguous: it may count the {kind}s from 0 or 1; give index_base=0 or 1")
