"""The arrays of one run, by shape. The tests check these annotations as the rules are traced."""

from typing import TYPE_CHECKING, TypeAlias

import jax
from jaxtyping import Bool, Float, Integer, Real

if TYPE_CHECKING:
    Values: TypeAlias = jax.Array
else:
    # Outside a trace a rule may be given NumPy arrays and Python numbers.
    Values = jax.typing.ArrayLike

Scalar: TypeAlias = Real[Values, ""]
Index: TypeAlias = Integer[Values, ""]
Flag: TypeAlias = Bool[Values, ""]
Vector: TypeAlias = Float[Values, "d"]
Matrix: TypeAlias = Float[Values, "d d"]
PerAction: TypeAlias = Float[Values, "actions"]
Uniforms: TypeAlias = Float[Values, "draws"]
