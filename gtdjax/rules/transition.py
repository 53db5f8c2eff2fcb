"""What an algorithm observes in one step."""

from typing import Any, NamedTuple

from jax import Array


class Transition(NamedTuple):
    """The step from Sₙ to Sₙ₊₁: φ(Sₙ), φ(Sₙ₊₁), Rₙ₊₁, γₙ₊₁ and ρₙ.

    Only some rules read the rest: Sₙ₊₁ (state-dependent and composite λ), the probabilities μ and π of the
    step (``TreeBackup``, ``ABTD``), and the interest in Sₙ₊₁ (emphasis).
    """

    features: Array
    next_features: Array
    reward: Any
    discount: Any
    rho: Any
    next_state: Any = None
    behavior: Any = None
    target: Any = None
    next_interest: Any = 1.0

    def required(self, field: str, reader: object) -> Any:
        if (value := getattr(self, field)) is None:
            raise ValueError(f"{type(reader).__name__} needs the transition's {field}")
        return value
