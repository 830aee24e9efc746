"""`diagnose`: what about a log would mislead a planner."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from torchrl_fe.identification.counts import Counts
from torchrl_fe.identification.disorder import Disorder, find_disorder
from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.feedback import LoggedFeedback
from torchrl_fe.identification.findings import (
    TOO_NARROW,
    Confounded,
    HiddenState,
    Oversampled,
    find_confounding,
    find_hidden_state,
    find_hidden_state_in_a_table,
    find_oversampling,
    find_roughness,
    has_uneven_draws,
    is_range_too_narrow,
)
from torchrl_fe.identification.glitches import Outliers
from torchrl_fe.identification.jumps import Jumps
from torchrl_fe.identification.sifting import Sifted, sift
from torchrl_fe.identification.simulators import LogSimulator
from torchrl_fe.identification.small_logs import on_the_cpu_if_small
from torchrl_fe.identification.study import Study
from torchrl_fe.models.step_rewards import StepReward
from torchrl_fe.problems.transitions import Transitions, require_transitions
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.threads import yielding_the_cores

TOO_SMALL = "the log is too small for a model"


@dataclass(frozen=True)
class Diagnosis:
    """Each finding is None, or its evidence, which prints as a sentence."""

    closed_loop: LoggedFeedback | None = None
    hidden_state: HiddenState | None = None
    oversampled: Oversampled | None = None
    outliers: Outliers | None = None
    confounded: Confounded | None = None
    jumps: Jumps | None = None
    disorder: Disorder | None = None

    def with_findings_of(self, sifted: Sifted) -> "Diagnosis":
        return replace(self, outliers=sifted.outliers, jumps=sifted.jumps)

    def in_words(self) -> dict[str, str]:
        """Those that were found."""
        return {name: str(finding) for name, finding in vars(self).items() if finding}


class Examination:
    """The model of a log without glitches, and the findings that rest on it, each worked out once.

    Args:
        jumps: that were found in the log before it was sifted.

    Attributes:
        study: of the rows that the model is of, which for a large log are a sample.
    """

    def __init__(
        self,
        study: Study,
        reward: StepReward | None = None,
        backend: str = "auto",
        history: int | None = None,
        seed: int = 0,
        jumps: Jumps | None = None,
    ) -> None:
        self._resets = jumps if jumps and jumps.are_like_resets else None
        self.is_table = study.is_table
        self.study = study if self.is_table else study.of_a_sample()
        self._fit = partial(FittedDynamics, self.study, reward, backend, history, seed)
        self._backend = backend

    @cached_property
    def model(self) -> LogSimulator | None:
        """None if the log is too small for one."""
        if self.is_table:
            return Counts(self.study, self._backend)
        return self._fit() if self.study.is_large_enough else None

    @cached_property
    def doubt(self) -> str | None:
        """Why no return in the model can be believed."""
        if self.model is None:
            return TOO_SMALL
        if isinstance(self.model, FittedDynamics):
            confounded = self.diagnosis.confounded
            return str(confounded) if confounded else find_roughness(self.model)
        hidden = self.diagnosis.hidden_state
        return hidden and f"{hidden}; try history=1 or more"

    def caveat(self, limits: Tensor | None) -> str | None:
        """The same, or why returns in it may mislead even so, for a policy whose actions have these limits."""
        model = self.model
        if self._resets:
            return str(self._resets)
        if self.doubt or not isinstance(model, FittedDynamics):
            return self.doubt
        if is_range_too_narrow(model, limits):
            return TOO_NARROW
        # This catches only the plainest unlogged cause.
        if model.is_random and not self.study.feedback and has_uneven_draws(self.study):
            return "neither an even draw nor the state chose its actions, so something unlogged may have"
        return None

    @cached_property
    def diagnosis(self) -> Diagnosis:
        if not self.study.is_large_enough:
            return Diagnosis()
        model = self.model
        if not isinstance(model, FittedDynamics):
            is_exact = model is not None and model.is_exact
            return Diagnosis(
                self.study.feedback, None if is_exact else find_hidden_state_in_a_table(self.study)
            )
        hidden = find_hidden_state(model)
        # Without its speeds a system seems to stand still.
        slow = None if hidden else find_oversampling(model)
        return Diagnosis(self.study.feedback, hidden, slow, confounded=find_confounding(model))


@ignoring_the_default_device
@yielding_the_cores()
def diagnose(data: Transitions, *, periods: Any = None) -> Diagnosis:
    """Test a log for a controller in the loop, hidden state, oversampling, glitches, confounding, jumps and disorder.

    Args:
        periods: the axes that wrap, as in `fit_vrl`. An angle in radians or degrees is found unasked.
    """
    require_transitions(data)
    data = on_the_cpu_if_small(data)
    disorder = find_disorder(data)
    if disorder is not None:  # no other finding would mean anything
        return Diagnosis(disorder=disorder)
    sifted = sift(data, periods)
    return Examination(Study(sifted.data, periods)).diagnosis.with_findings_of(sifted)
