"""What a fit says of its policy against the log's own controller, in one word and in plain sentences."""

from typing import Any, NamedTuple

from torchrl_fe.identification.trials import Runs
from torchrl_fe.methods.vrl.race import MOST_LOST, Standing


class Verdict(NamedTuple):
    """The entries of a report that say what was chosen, and how sure that is."""

    verdict: str  # "better", "no better" or "unknown"
    chosen: str
    reason: str
    race: dict[str, Any] | None = None


def unknown(chosen: str, why: str) -> Verdict:
    """Where there is no evidence to judge by."""
    return Verdict("unknown", chosen, f"There is no evidence to judge by: {why}.")


def judged(chosen: str, runs: Runs, against_the_log: Standing, evidence: dict[str, Any]) -> Verdict:
    """From a race in the model."""
    if runs.lost_share > MOST_LOST:
        why = f"in {runs.lost_share:.0%} of its simulated episodes it goes where the log never did"
        return unknown(chosen, why)._replace(race=evidence)
    lead, margin = against_the_log
    logged = "" if evidence["logged"] is None else f", where the log earned {evidence['logged']:.4g}"
    reason = (
        f"In a model of the log it earns {runs.mean:.4g} in up to {evidence['steps']} steps{logged}. "
        f"It is {abs(lead):.3g} {'ahead of' if lead >= 0 else 'behind'} the log's controller, "
        f"and chance and the model's error could account for {margin:.3g}."
    )
    return Verdict("better" if against_the_log.is_clear else "no better", chosen, reason, evidence)
