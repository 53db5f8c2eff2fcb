"""The one exception for what the theory does not cover."""


class NotCovered(ValueError):
    """The theory has no answer for this algorithm on this problem. The message says why, and what to use instead."""
