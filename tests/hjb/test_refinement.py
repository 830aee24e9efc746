import math

import problems
import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.methods.hjb import refinement
from torchrl_fe.methods.hjb.schemes import semi_lagrangian
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.statement.user_functions import final_clearance_function


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_a_tree_split_everywhere_is_the_uniform_mesh(device, dimension):
    domain = fe.Box([-1] * dimension, [2] * dimension, ["periodic", "wall", "exit"][:dimension])
    tree, uniform = TreeMesh(fe.KuhnMesh(domain, 3, device)), fe.KuhnMesh(domain, 12, device)
    for _ in range(2):
        tree = tree.split(tree.leaves)
    points = problems.uniform([-2] * dimension, [3] * dimension).to(device)
    values = uniform.states().sum(1).sin()
    torch.testing.assert_close(tree.states(), uniform.states())
    torch.testing.assert_close(tree.interpolate(values, points), uniform.interpolate(values, points))


def test_an_uneven_tree_fills_the_box_and_interpolates_linear_functions_exactly(device):
    tree = TreeMesh(fe.KuhnMesh(fe.Box([0, 0, 0], [1, 2, 3], "wall"), [2, 1, 3], device))
    for _ in range(4):
        tree = tree.split(tree.leaves[::5])
    points = problems.uniform([0, 0, 0], [1, 2, 3]).to(device)
    assert tree.leaf_boxes()[1].prod(1).sum().item() == pytest.approx(6)
    assert (tree.corners(points)[1] >= 0).all()
    torch.testing.assert_close(tree.interpolate(tree.states(), points), points)


def test_refinement_beats_a_uniform_mesh_of_four_times_the_vertices(real_device):
    problem, x, exact = problems.double_integrator()
    refined = fe.solve_hjb(problem, 16, max_vertices=129**2 // 4, device=real_device)
    assert 0.9 * 129**2 / 4 < refined.report["vertices"] <= 129**2 // 4
    assert (refined.value(x).cpu() - exact).abs().mean() < (
        fe.solve_hjb(problem, 128).value(x) - exact
    ).abs().mean()
    assert [panel.get_title() for panel in fe.plot_policy(refined).axes[:3]] == ["Value", "Action", "Cells"]


def test_the_line():
    policy = fe.solve_hjb(fe.systems.line(1, gamma=0.9), 4, max_vertices=60)
    assert policy.act([[0.25], [0.75]]).tolist() == [-1, 1]
    assert policy.value([0.5]).item() == pytest.approx(0.948683, abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"max_vertices": 20}, {"method": "paper"}, {"horizon": 1, "final_clearance": lambda x: x[:, 0]}],
)
def test_what_it_cannot_do_is_refused(options):
    with pytest.raises(ValueError, match="max_vertices"):
        fe.solve_hjb(fe.systems.pendulum(), 8, **{"max_vertices": 200} | options)


def drift(**changes):
    """Everything moves right through a reward that is as rough in one place as in another."""
    problem = fe.ControlProblem(
        lambda x, u: u[:, None],
        [1.0],
        fe.Box([0], [1], "exit"),
        0.9,
        lambda x, u: (4 * math.pi * x[:, 0]).sin(),
    )
    return problem.replace(**changes)


def share_left_of(place, problem):
    vertices = fe.solve_hjb(problem, 32, max_vertices=150).mesh.states()[:, 0]
    return (vertices < place).double().mean()


def test_cells_go_where_trajectories_lead():
    """With no influence the two halves would be alike, but three times as many starts pass through the right."""
    assert share_left_of(0.5, drift()) < 0.46
    assert share_left_of(0.5, drift(actions=[-1.0])) > 0.54


def test_cells_go_where_the_starts_lead():
    assert share_left_of(0.7, drift(starts=[[0.75], [0.8]])) < share_left_of(0.7, drift()) - 0.05


def test_a_leaf_counts_double_where_its_corners_disagree(monkeypatch):
    problem = fe.systems.line(1, gamma=0.9)  # go left below 0.5, and right above
    task = EquationTask(problem.as_problem(), None, final_clearance_function(None), None, False, None)
    mesh = TreeMesh(fe.KuhnMesh(problem.domain, 5))
    scheme = semi_lagrangian(task, mesh).scheme
    arguments = task, mesh, scheme, *refinement.rough_backups(task, scheme, torch.zeros(6).double())
    scores = refinement.leaf_scores(*arguments)
    monkeypatch.setattr(refinement, "disagreement", lambda mesh, actions: 0)
    assert (scores / refinement.leaf_scores(*arguments)).tolist() == [1, 1, 2, 1, 1]
