from .solution import Solution as Solution
from .solution import solve as solve
