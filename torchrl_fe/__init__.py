"""Near-optimal controllers from logs, simulators and differential equations."""

from torchrl_fe import systems
from torchrl_fe.bellman.solution import NotConverged
from torchrl_fe.evaluation.certificate import certify
from torchrl_fe.evaluation.check import check
from torchrl_fe.evaluation.check_results import Check
from torchrl_fe.evaluation.episodes import Score, evaluate
from torchrl_fe.evaluation.lookahead import lookahead
from torchrl_fe.evaluation.rollout import rollout
from torchrl_fe.evaluation.sparsity import sparsity
from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.identification.diagnosis import diagnose
from torchrl_fe.identification.system import identify
from torchrl_fe.interop.collection import collect
from torchrl_fe.methods.dp.solver import solve_dp
from torchrl_fe.methods.ferl.learner import FERL
from torchrl_fe.methods.ferl.learning import learn_ferl
from torchrl_fe.methods.held_out import estimate_return
from torchrl_fe.methods.hjb.solver import solve_hjb
from torchrl_fe.methods.safety.solver import solve_safety
from torchrl_fe.methods.vrl.fit import fit_vrl
from torchrl_fe.models.interval import Interval
from torchrl_fe.models.point_sets import points_in_ball, points_in_box
from torchrl_fe.models.shocks import Shocks
from torchrl_fe.models.steps import Step
from torchrl_fe.plots import (
    plot_check,
    plot_coverage,
    plot_learning,
    plot_over_time,
    plot_policy,
    plot_safe_set,
    plot_trajectories,
)
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.clone import ClonePolicy
from torchrl_fe.policies.loading import load
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.policies.safety import SafeSet
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.problems.system import System
from torchrl_fe.problems.transitions import Transitions, read_log
from torchrl_fe.support.checkpoints import Checkpoint
from torchrl_fe.support.progress import show_progress
from torchrl_fe.version import __version__

__all__ = [
    "FERL",
    "Box",
    "Check",
    "Checkpoint",
    "ClonePolicy",
    "ControlProblem",
    "Interval",
    "KuhnMesh",
    "MeshPolicy",
    "NotConverged",
    "Policy",
    "SafeSet",
    "SafetyProblem",
    "Score",
    "Shocks",
    "Step",
    "System",
    "Trajectories",
    "Transitions",
    "VoronoiPolicy",
    "__version__",
    "certify",
    "check",
    "collect",
    "diagnose",
    "estimate_return",
    "evaluate",
    "fit_vrl",
    "identify",
    "learn_ferl",
    "load",
    "lookahead",
    "plot_check",
    "plot_coverage",
    "plot_learning",
    "plot_over_time",
    "plot_policy",
    "plot_safe_set",
    "plot_trajectories",
    "points_in_ball",
    "points_in_box",
    "read_log",
    "rollout",
    "show_progress",
    "solve_dp",
    "solve_hjb",
    "solve_safety",
    "sparsity",
    "systems",
]
