"""Which computation should I run next, or should I stop and decide?"""

from .core.actions import STOP, WAIT, Stop
from .core.errors import (
    ArgumentError,
    BayesmetaError,
    HistoryError,
    InferenceError,
    LimitError,
    ModelError,
    PolicyError,
)
from .core.estimates import Estimate, Values
from .core.history import History
from .core.losses import LogLoss, ZeroOne
from .core.objectives import Budget, Certificate, Price
from .core.problem import Problem
