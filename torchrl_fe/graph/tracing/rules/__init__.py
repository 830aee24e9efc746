"""What each of torch's operators does to codes. A rule also serves the forms that write to an argument."""

from torchrl_fe.graph.tracing.rules import linear_algebra, lookups, movement, pointwise, reductions

RULES = pointwise.RULES | reductions.RULES | movement.RULES | lookups.RULES | linear_algebra.RULES
