"""What each transition pays, and how it discounts."""

from collections.abc import Mapping

import numpy as np

from gtdjax.core.checks import spelt
from gtdjax.problems.tables import Table


def payoffs(tables: Mapping[str, object], moves: Table, used: np.ndarray) -> dict[str, np.ndarray]:
    """The reward, its noise and the discount of the entries of ``moves`` that are ``used``."""
    if "rewards" not in tables and "entry_rewards" not in tables:
        raise ValueError("rewards must hold real numbers, unless entry_rewards or a column of the transitions does")
    if "discount" not in tables:
        raise ValueError("discount is required, unless a column of the transitions gives it")
    entered = moves.positions[used] % moves.shape[-1]
    by_state = moves.spaces[:1]
    reward = paid(of_moves("rewards", tables.get("rewards", 0), moves), moves, used)
    if "entry_rewards" in tables:
        on_entry = Table.read("entry_rewards", tables["entry_rewards"]).over(by_state).within(-np.inf)
        reward = reward + on_entry.at(entered)
    noise = of_moves("reward_std", tables.get("reward_std", 0), moves)
    discount = Table.read("discount", tables["discount"]).over((), by_state, moves.spaces).within(0, 1)
    return {
        "reward": reward,
        "reward_std": _along(noise.within(0), moves, used),
        "discount": discount.at(entered) if len(discount.shape) == 1 else _along(discount, moves, used),
    }


def of_moves(name: str, array: object, moves: Table) -> Table:
    """A table over the first axes of ``moves``: none, the state left, that and the action, or all."""
    return Table.read(name, array).over(*(moves.spaces[:rank] for rank in range(len(moves.shape) + 1)))


def paid(rewards: Table, moves: Table, used: np.ndarray) -> np.ndarray:
    """The rewards of the ``used`` moves. Only those need be finite."""
    values = _along(rewards, moves, used)
    if not (finite := np.isfinite(values)).all():
        first = np.argmin(finite)
        index = np.unravel_index(moves.positions[used][first], moves.shape)
        taken = ", and the policy can take that action" if len(moves.shape) == 3 and len(rewards.shape) > 1 else ""
        raise ValueError(f"rewards must be finite, but {rewards.place(*index)} is {spelt(values[first])}{taken}")
    return values


def _along(table: Table, moves: Table, used: np.ndarray) -> np.ndarray:
    if table.has_entries_of(moves):
        return table.values[used]
    return table.at(*np.unravel_index(moves.positions[used], moves.shape))


def refuse_unpaid(tables: Mapping[str, object], moves: Table, terminal: np.ndarray) -> None:
    """Refuse a reward for leaving a terminal state, unless all states have it, as they have a cost for each step."""
    if not terminal.any():
        return
    rewards = of_moves("rewards", tables.get("rewards", 0), moves)
    if _is_the_same_in_every_state(rewards):
        return
    if len(rewards.shape) == len(moves.shape):
        leaves = terminal[moves.index[0]]
        index = np.unravel_index(moves.positions[leaves], moves.shape)
        values = _along(rewards, moves, leaves)
    else:
        index = rewards.index
        values = np.where(terminal[index[0]], rewards.values, 0)
    if (is_lost := np.isfinite(values) & (values != 0)).any():
        first = np.argmax(is_lost)
        state = moves.spaces[0].describe(index[0][first])
        raise ValueError(
            f"{rewards.place(*(axis[first] for axis in index))} is {values[first]:.10g}, but {state} is terminal and "
            "is never left, so that would never be paid. Set it to 0, and give in entry_rewards what entering is "
            "worth: that reward if it is paid once on arrival, or γ/(1 − γ) times it if it is paid for ever after"
        )


def _is_the_same_in_every_state(table: Table) -> bool:
    if not table.shape:
        return True
    states = table.shape[0]
    if len(table.values) % states or table.has_repeats:
        return False
    places = table.positions % int(np.prod(table.shape[1:]))
    return all((rows == rows[0]).all() for rows in (places.reshape(states, -1), table.values.reshape(states, -1)))
