"""`diagnose`: what about a log would mislead a planner."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torchrl_fe.identification.counts import Counts
from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.feedback import ClosedLoop
from torchrl_fe.identification.findings import (
    HiddenState,
    Oversampled,
    find_hidden_state,
    find_hidden_state_in_a_table,
    find_oversampling,
)
from torchrl_fe.identification.glitches import Outliers, find_outliers, without
from torchrl_fe.identification.simulators import LogSimulator
from torchrl_fe.identification.study import Study
from torchrl_fe.models.step_rewards import StepReward
from torchrl_fe.problems.transitions import Transitions, require_transitions
from torchrl_fe.support.devices import ignoring_the_default_device

TOO_SMALL = "the log is too small for a model"


@dataclass(frozen=True)
class Diagnosis:
    """Each finding is None, or its evidence, which prints as a sentence."""

    closed_loop: ClosedLoop | None = None
    hidden_state: HiddenState | None = None
    oversampled: Oversampled | None = None
    outliers: Outliers | None = None

    def in_words(self) -> dict[str, str]:
        """Those that were found."""
        return {name: str(finding) for name, finding in vars(self).items() if finding}


class Examination:
    """The model of a log without glitches, and the findings that rest on it, each worked out once."""

    def __init__(self, study: Study, reward: StepReward | None = None, backend: str = "auto") -> None:
        self.is_table = study.is_table
        self.study = study if self.is_table else study.of_a_sample()
        self._reward = reward
        self._backend = backend

    @cached_property
    def model(self) -> LogSimulator | None:
        """None if the log is too small for one."""
        if self.is_table:
            return Counts(self.study, self._backend)
        return FittedDynamics(self.study, self._reward, self._backend) if self.study.is_large_enough else None

    @cached_property
    def models_of_halves(self) -> list[LogSimulator]:
        """Each from other rows than the other, where the log is large enough for that."""
        half = self.study.sequences.share_of_blocks(0.5)
        parts = [self.study.of_part(own) for own in (half, ~half)]
        return [FittedDynamics(part, self._reward, self._backend) for part in parts if part.is_large_enough]

    @property
    def doubt(self) -> str | None:
        """Why no return in the model can be believed."""
        if self.model is None:
            return TOO_SMALL
        hidden = self.diagnosis.hidden_state
        return str(hidden) if hidden else self.model.doubt

    @cached_property
    def diagnosis(self) -> Diagnosis:
        if not self.study.is_large_enough:
            return Diagnosis()
        if not isinstance(self.model, FittedDynamics):
            return Diagnosis(
                self.study.feedback,
                None if self.model and self.model.is_exact else find_hidden_state_in_a_table(self.study),
            )
        hidden = find_hidden_state(self.study, self.model)
        # Without its speeds a system seems to stand still.
        slow = None if hidden else find_oversampling(self.study, self.model)
        return Diagnosis(self.study.feedback, hidden, slow)


@ignoring_the_default_device
def diagnose(data: Transitions, *, periods: Any = None) -> Diagnosis:
    """Test a log for a controller in the loop, for hidden state, for oversampling and for glitches.

    Args:
        periods: the axes that wrap, as in `fit_vrl`. An angle in radians or degrees is found unasked.
    """
    require_transitions(data)
    outliers = find_outliers(data)
    found = Examination(Study(without(outliers, data), periods)).diagnosis
    return Diagnosis(found.closed_loop, found.hidden_state, found.oversampled, outliers)
