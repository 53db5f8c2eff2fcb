"""The checker that jaxtyping applies to each function of the rules during the tests."""

from typing import Annotated, Generic, Self

import beartype
from beartype.vale import Is


def check(function):
    # A constructor takes whatever users write, and has checks of its own. beartype knows Self only when it is given
    # a whole class, and the methods that return it take no arrays.
    if function.__name__ == "__init__" or function.__annotations__.get("return") is Self:
        return function
    function.__annotations__ = {name: _supported(hint) for name, hint in function.__annotations__.items()}
    return beartype.beartype(function)


def _supported(hint):
    """beartype refuses a generic NamedTuple, such as State, so that is tested by its class."""
    if isinstance(hint, type) and issubclass(hint, tuple) and Generic in hint.__mro__:
        return Annotated[tuple, Is[lambda value: isinstance(value, hint)]]
    return hint
