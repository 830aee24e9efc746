"""Pictures. They are plain matplotlib figures, made without pyplot, so no backend is touched."""

from torchrl_fe.plots.check import plot_check
from torchrl_fe.plots.figures import save_figure
from torchrl_fe.plots.learning import plot_coverage, plot_learning
from torchrl_fe.plots.long_run import plot_long_run
from torchrl_fe.plots.over_time import plot_over_time
from torchrl_fe.plots.policy import plot_policy
from torchrl_fe.plots.safety import plot_safe_set
from torchrl_fe.plots.trajectories import plot_trajectories

__all__ = [
    "plot_check",
    "plot_coverage",
    "plot_learning",
    "plot_long_run",
    "plot_over_time",
    "plot_policy",
    "plot_safe_set",
    "plot_trajectories",
    "save_figure",
]
