"""The algorithms of Yu's report. Its variants are these three with the options of ``GradientTD``."""

from gtdjax.rules.iterates import State
from gtdjax.rules.linear import Direction, GradientTD, LinearAlgorithm
from gtdjax.rules.traces import Sample


class GTDa(GradientTD):
    """GTDa, which is GTD2 at λ = 0. With δ = ρ(R + γφ′ᵀθ − φᵀθ), equations (3.1)-(3.2) are

        θ ← Π(θ + α ρ(φ − γφ′) eᵀx)
        x ← Π(x + β (eδ − φφᵀx))

    ``GradientTD`` and ``LinearAlgorithm`` describe the arguments.

    >>> GTDa(0.01, eta=4, lam=0.5)
    GTDa(alpha=0.01, lam=0.5, eta=4.0)
    """

    def theta_direction(self, z: Sample, state: State) -> Direction:
        return [(z.rho * (z.e @ state.x), z.phi - z.gamma * z.next_phi)]  # (3.1)


class GTDb(GradientTD):
    """GTDb, also known as TDC and GTD(λ). With δ = ρ(R + γφ′ᵀθ − φᵀθ), equations (3.41)-(3.42) are

        θ ← Π(θ + α (eδ − ρ(1 − λ′)γφ′ eᵀx))
        x ← Π(x + β (eδ − φφᵀx))

    ``GradientTD`` and ``LinearAlgorithm`` describe the arguments.

    >>> from gtdjax import Transition
    >>> algorithm = GTDb(alpha=0.5, beta=0.25)
    >>> state = algorithm.init([1.0, 0.0])
    >>> algorithm.step(state, Transition([1.0, 0.0], [0.0, 1.0], reward=1, discount=0.9, rho=2)).theta.tolist()
    [1.0, 0.0]
    """

    def theta_direction(self, z: Sample, state: State) -> Direction:
        return [(z.delta(state.theta), z.e), (-z.rho * z.gamma * (z.cut_e @ state.x), z.next_phi)]  # (3.41), (3.80)


class TD(LinearAlgorithm):
    """Off-policy TD(λ): θ ← Π(θ + α eδ), with δ = ρ(R + γφ′ᵀθ − φᵀθ). With a mirror it is MD-TD (4.19).

    ``LinearAlgorithm`` describes the arguments. Its x stays zero.
    """

    def theta_direction(self, z: Sample, state: State) -> Direction:
        return [(z.delta(state.theta), z.e)]  # (4.19)
