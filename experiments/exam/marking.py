"""How a seed is marked. A family is a function `family(seed) -> (passed, detail)`."""


class OracleError(Exception):
    """A known answer failed its own check. It stops the run, so that a failed seed is the library's."""


def require(condition, message):
    if not condition:
        raise OracleError(message)


def mark_seed(family, seed):
    """Whether the seed passed, and a line that says why. To refuse a sound problem is to fail it."""
    try:
        passed, detail = family(seed)
    except (ValueError, RuntimeError, MemoryError) as error:
        return False, f"raised {type(error).__name__}: {error}"
    return bool(passed), detail


def accuracy_claim(policy):
    """The cells that the library chose, and what it said of them."""
    said = "claimed 1%" if policy.report["accuracy_reached"] else "warned"
    return f"{policy.report['cells']} cells, {said}"


def wrong_and_kept(accepted, room, slack=0.0):
    """How many lost states are accepted, and what share of the safe ones.

    `room` is negative outside the true set, whose edge is known to within `slack`.
    """
    return (accepted & (room < -slack)).sum(), accepted[room >= 0].mean()
