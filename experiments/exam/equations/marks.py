"""The limits on a policy's cost and value."""

import numpy as np

from ..marking import accuracy_claim


def mean_error(found, exact):
    return np.abs(found - exact).mean() / np.abs(exact).mean()


def mark_policy(policy, excess, most_excess, value_error):
    """Whether the excess cost is at most `most_excess` and the value is within 3%, with a detail.

    The value is excused if the policy's report admits that it is not within 1%.
    """
    claims = policy.report["accuracy_reached"]
    detail = f"cost {excess:+.2%}, value off {value_error:.2%}, {accuracy_claim(policy)}"
    return excess <= most_excess and (value_error <= 0.03 or not claims), detail
