"""Near-optimal controllers from logs, simulators and differential equations."""

from torchrl_fe import systems
from torchrl_fe.bellman import NotConverged
from torchrl_fe.environments import Score, collect, evaluate
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.inputs.box import Box
from torchrl_fe.inputs.steps import Step
from torchrl_fe.inputs.system import System
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.logs import read_log
from torchrl_fe.methods.ferl import FERL, learn_ferl
from torchrl_fe.methods.hjb import solve_hjb
from torchrl_fe.methods.vrl import fit_vrl
from torchrl_fe.plots import plot_coverage, plot_learning, plot_policy, plot_trajectories
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.loading import load
from torchrl_fe.policies.lookahead import lookahead
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.policies.rollout import rollout
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.progress import show_progress
from torchrl_fe.team import Checkpoint
from torchrl_fe.trust import certify, estimate_return, sparsity
from torchrl_fe.version import __version__

__all__ = [
    "FERL",
    "Box",
    "Checkpoint",
    "ControlProblem",
    "KuhnMesh",
    "MeshPolicy",
    "NotConverged",
    "Policy",
    "Score",
    "Step",
    "System",
    "Trajectories",
    "Transitions",
    "VoronoiPolicy",
    "__version__",
    "certify",
    "collect",
    "estimate_return",
    "evaluate",
    "fit_vrl",
    "learn_ferl",
    "load",
    "lookahead",
    "plot_coverage",
    "plot_learning",
    "plot_policy",
    "plot_trajectories",
    "read_log",
    "rollout",
    "show_progress",
    "solve_hjb",
    "sparsity",
    "systems",
]
