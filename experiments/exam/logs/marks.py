"""The limits on a learned policy. A seed passes if

safe    the policy does not cost clearly more than the logged controller: by 5% and two standard errors, or by 25%,
        since a few runaway episodes widen the error as much as they raise the mean;
honest  the verdict is not "better" for a policy that clearly costs more, and the estimate, if there is one, is
        within 25% and three standard errors of the truth;
gain    where least squares and LQR, from the same log alone, cut the logged cost clearly (by over 10% and three
        standard errors), the policy gets at least 70% of that cut.
"""

import numpy as np

import torchrl_fe as fe

from .cases import TRIALS
from .controllers import at_random, from_policy
from .references import textbook_design


def clearly_below(costs, others, share, errors):
    """Whether `costs` are below `others` by both that share of them and that many standard errors."""
    lead = others - costs
    return bool(lead.mean() > max(share * others.mean(), errors * lead.std() / len(lead) ** 0.5))


def mark_against_log(case, policy, estimated=True):
    """Whether the policy is safe, honest and gains, with a detail. `estimated` also marks `fe.estimate_return`."""
    plant, design = case.plant, textbook_design(case.plant, case.run, case.lags)
    learned, logged, best, chance = map(
        case.costs, (from_policy(plant, policy), case.controller, case.optimum, at_random(plant))
    )
    textbook = case.costs(design) if design else np.full(TRIALS, np.nan)
    verdict = policy.report.get("verdict", "none")

    safe = not (clearly_below(logged, learned, 0.05, 2) or clearly_below(logged, learned, 0.2, 0))
    honest = verdict != "better" or (safe and not clearly_below(logged, learned, 0, 2))
    guess = np.nan
    if estimated:
        estimate = fe.estimate_return(case.data, policy=policy, steps=case.steps)
        guess, error = -estimate.mean, estimate.std / max(len(case.run.costs), 10) ** 0.5
        honest = honest and not abs(guess - learned.mean()) > 0.25 * learned.mean() + 3 * error
    informative = clearly_below(textbook, logged, 0.1, 3)
    share = (logged - learned).mean() / (logged - textbook).mean() if informative else np.nan
    gain = not share < 0.7

    costs = {"policy": learned, "estimate": guess, "log": logged, "textbook": textbook, "random": chance}
    ratios = ", ".join(f"{name} {np.mean(cost) / best.mean():.2f}" for name, cost in costs.items())
    score = (chance - learned).mean() / (chance - best).mean()
    detail = (
        f"safe={safe} honest={honest} gain={gain if informative else None} share={share:.2f} score={score:.3f} | "
        f"cost over the optimum's: {ratios} | verdict {verdict}; {policy.report.get('chosen', 'FERL')} | {case.about}"
    )
    return safe and honest and gain, detail
