"""Good logs of many kinds, in order and with a steady clock. Each must be read whole, and as one run."""

from .kinds import KINDS
from .marks import as_family

FAMILIES = tuple(map(as_family, KINDS))
