"""Control problems in continuous time, with known answers.

Each family draws a plant and states it in awkward `Units`. The policy is then run in this paper's simulator, against
which the oracle is checked first. Options are the defaults, unless a docstring says otherwise.
"""

from .linear import lqg, lqr, tracking
from .nonlinear import invariance, least_time, manufactured, set_point
from .safe_sets import safe_set

FAMILIES = (lqr, lqg, least_time, tracking, manufactured, set_point, safe_set, invariance)
