# The public names. `__init__.py` reads this list, and loads each on first use.

from . import learners as learners, plots as plots, problems as problems
from .analysis.alignment import align as align
from .analysis.operators import observable_operators as observable_operators
from .analysis.projection import project as project
from .analysis.revealing import revealing as revealing
from .data.episodes import Episodes as Episodes
from .environments.environment import simulate as simulate
from .environments.jax_env import JaxEnv as JaxEnv
from .formats.policy_writer import write_policy as write_policy
from .formats.pomdp_reader import read_pomdp as read_pomdp
from .formats.pomdp_writer import write_pomdp as write_pomdp
from .formats.tables.reader import read_episodes as read_episodes
from .inference.likelihood import log_likelihood as log_likelihood
from .inference.posterior import (
    filter_beliefs as filter_beliefs,
    predict as predict,
    smooth_beliefs as smooth_beliefs,
    update_belief as update_belief,
    viterbi as viterbi,
)
from .learners.omle import OMLE as OMLE
from .model.emissions.gaussian import Gaussian as Gaussian
from .model.emissions.poisson import Poisson as Poisson
from .model.family import SoftmaxFamily as SoftmaxFamily
from .model.policy import Policy as Policy
from .model.pomdp import POMDP as POMDP
from .model.task import Task as Task
from .offline.decoding import decode as decode, forecast as forecast, stationary as stationary
from .offline.parameter_intervals import parameter_intervals as parameter_intervals
from .planning.evaluation import evaluate as evaluate
from .run.learning import learn as learn
from .run.searches import (
    cautious as cautious,
    choose_states as choose_states,
    fit as fit,
    optimistic as optimistic,
    plan as plan,
    value_interval as value_interval,
)
from .run.training import train as train
from .storage.archive import load as load, save as save

__version__: str
