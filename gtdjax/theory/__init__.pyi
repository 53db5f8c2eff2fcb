from .gaussian import gaussian_moments as gaussian_moments
from .moments import stationary_moments as stationary_moments
from .paths import mean_path as mean_path
from .solution import Solution as Solution
from .solution import solve as solve
from .tails import trace_tail_index as trace_tail_index
from .theorems import Report as Report
from .theorems import check as check
