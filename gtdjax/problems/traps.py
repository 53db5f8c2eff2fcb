"""Refusing a behaviour that can be trapped, with advice that leaves the values as they are."""

import numpy as np
from scipy.sparse import csgraph

from gtdjax.problems import markov
from gtdjax.problems.edges import Edges
from gtdjax.problems.spaces import Space


def refuse_reducible(chain: markov.Matrix, reached: np.ndarray, edges: Edges, states: Space) -> None:
    if (pair := markov.unreachable_pair(chain, reached)) is None:
        return
    trap = _closed_class(chain, pair[0])[: states.size]
    fact = f"{states.describe(pair[0])} never leads to {states.describe(pair[1])}"
    raise ValueError(f"behavior is reducible: {fact}. {_remedy(edges.take(trap[edges.state]), states)}")


def _closed_class(chain: markov.Matrix, state: int) -> np.ndarray:
    """A mask of one that ``state`` leads to."""
    classes = csgraph.connected_components(chain, connection="strong")[1]
    sources, targets = chain.nonzero()
    is_open = np.isin(classes, classes[sources[classes[sources] != classes[targets]]])
    ahead = markov.reachable(chain, np.arange(len(classes)) == state)
    return classes == classes[np.argmax(ahead & ~is_open)]


def _remedy(inside: Edges, states: Space) -> str:
    """From the edges of a closed class."""
    first = states.describe(inside.state[0])
    is_absorbing = inside.state[0] == inside.state[-1]
    if not inside.reward[inside.target > 0].any() and is_absorbing:
        return f"If episodes end in {first}, which is absorbing, name it in terminal and give a start"
    if not is_absorbing:
        return f"To study the states that {first} keeps to, give it as the start"
    reward = inside.target_probability @ inside.reward
    discount = inside.target_probability @ inside.discount
    pays = f"The absorbing {first} pays {reward:.10g} at every step, which terminal alone would drop"
    if discount >= 1 - 1e-12:
        return f"{pays}, and with a discount of 1 its value is not finite"
    return (
        f"{pays}. To keep the other values, name it in terminal, give a start, set its rewards to 0, "
        f"and add its discounted value, {discount * reward / (1 - discount):.10g}, to its entry_rewards"
    )
