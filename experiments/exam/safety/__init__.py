"""Safety problems whose true sets are known.

Each family draws a plant and states it in awkward `Units`. Options are the defaults, apart from `cells`. To pass, no
start that the library accepts may break a limit in this paper's simulator, and a stated share of the true set must be
kept, so that an empty set does not pass. Each oracle is checked against that simulator first.
"""

from .constrained_policies import limited_regulator, mixed_units
from .empty_sets import doomed
from .filters import discs, following, runaway

FAMILIES = (runaway, discs, following, mixed_units, doomed, limited_regulator)
