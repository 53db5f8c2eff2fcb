"""What the name of a column says that it holds."""

import re
from collections.abc import Sequence

KEYS = ("state", "action", "next_state")
PAYOFFS = ("rewards", "reward_std", "discount")

_PLAIN = {
    "state": "state states idstate stateid idstatefrom statefrom fromstate currentstate stateno statenumber statename",
    "action": "action actions idaction actionid",
    "next_state": "nextstate nextstates idstateto stateto tostate statenext",
    "outcome": "outcome idoutcome",
    "probability": "probability probabilities",
    "rewards": "reward rewards",
    "cost": "cost costs loss penalty",
    "reward_std": "rewardstd",
    "discount": "discount",
    "index": "index id row node unnamed0",
    "notes": "note notes comment comments description remark remarks",
    "title": "terminal terminals terminalstate terminalstates start startstate policy target behavior behaviour",
}
_SHORT = {
    "state": "s from source",
    "action": "a",
    "next_state": "s' sp sprime snext next to successor destination",
    "probability": "p pr prob",
    "rewards": "r",
    "discount": "gamma",
}
"""Each of these may as well be the name of a state, an action or a feature."""

_ROLES = {word: role for role, words in _PLAIN.items() for word in words.split()}
_SHORT_ROLES = {word: role for role, words in _SHORT.items() for word in words.split()}


def _bare(name: str) -> str:
    return re.sub(r"[\s_.:#-]", "", name.casefold()).replace("\N{PRIME}", "'").replace("’", "'")


def role(name: str, even_short: bool = False) -> str | None:
    return _ROLES.get(_bare(name)) or (_SHORT_ROLES.get(_bare(name)) if even_short else None)


def is_list(header: Sequence[str]) -> bool:
    """Whether it heads a row for each transition."""
    roles = {role(name, even_short=True) for name in header}
    has_values = bool(roles & {"probability", *PAYOFFS})
    return "next_state" in map(role, header) or ({"state", "next_state"} <= roles and has_values)


def is_header(row: Sequence[str]) -> bool:
    """Whether a row is surely a header."""
    roles = {role(name) for name in row if name}
    return bool(roles & set(KEYS)) or roles == {"title"} or is_list(row)
