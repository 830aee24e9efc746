from . import logs, systems
from .evaluation.certificate import certify
from .evaluation.check import check
from .evaluation.check_results import Check
from .evaluation.episodes import Score, evaluate
from .evaluation.lookahead import lookahead
from .evaluation.rollout import rollout
from .evaluation.sparsity import sparsity
from .geometry.box import Box
from .geometry.kuhn import KuhnMesh
from .identification.diagnosis import diagnose
from .identification.system import identify
from .interop.collection import collect
from .methods.dp.solver import solve_dp
from .methods.ferl.learner import FERL
from .methods.ferl.learning import learn_ferl
from .methods.held_out import estimate_return
from .methods.hjb.solver import solve_hjb
from .methods.long_run import LongRun, long_run
from .methods.safety.solver import solve_safety
from .methods.vrl.fit import fit_vrl
from .plots import (
    plot_check,
    plot_coverage,
    plot_learning,
    plot_long_run,
    plot_over_time,
    plot_policy,
    plot_safe_set,
    plot_trajectories,
)
from .policies.base import Policy
from .policies.loading import load
from .policies.mesh import MeshPolicy
from .policies.networks import ClonePolicy, RiccatiPolicy
from .policies.safety import SafeSet
from .policies.trajectories import Trajectories
from .policies.voronoi import VoronoiPolicy
from .problems.control import ControlProblem
from .problems.safety import SafetyProblem
from .problems.system import System
from .problems.transitions import Transitions, read_log
from .statement.interval import Interval
from .statement.point_sets import points_in_ball, points_in_box
from .statement.shocks import Shocks
from .statement.steps import Step
from .support.checkpoints import Checkpoint
from .support.errors import NotConverged
from .support.progress import show_progress
from .version import __version__

__all__ = [
    "FERL",
    "Box",
    "Check",
    "Checkpoint",
    "ClonePolicy",
    "ControlProblem",
    "Interval",
    "KuhnMesh",
    "LongRun",
    "MeshPolicy",
    "NotConverged",
    "Policy",
    "RiccatiPolicy",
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
    "logs",
    "long_run",
    "lookahead",
    "plot_check",
    "plot_coverage",
    "plot_learning",
    "plot_long_run",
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
