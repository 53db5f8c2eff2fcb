from . import problems as problems
from . import theory as theory
from .core.sweeps import axis as axis
from .engine.trajectories import Trajectory as Trajectory
from .engine.trajectories import sample as sample
from .problems import features as features
from .problems.problem import Problem as Problem
from .rules import clips as clips
from .rules import lambdas as lambdas
from .rules import mirrors as mirrors
from .rules import regularizers as regularizers
from .rules import stepsizes as stepsizes
from .rules.gtd import TD as TD
from .rules.gtd import GTDa as GTDa
from .rules.gtd import GTDb as GTDb
from .rules.lanes import dot as dot
from .rules.linear import GradientTD as GradientTD
from .rules.linear import LinearAlgorithm as LinearAlgorithm
from .rules.transition import Transition as Transition
from .simulation.simulate import replay as replay
from .simulation.simulate import simulate as simulate

__version__: str
