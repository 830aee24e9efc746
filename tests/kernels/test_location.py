import pytest
import torch
from problems import uniform

import torchrl_fe as fe
from torchrl_fe.bellman.induction import solve_backwards
from torchrl_fe.bellman.operators import Expectation
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.geometry.curved import Curved


def make_mesh(dimension, **options):
    boundary = ["periodic", "wall", "exit", "periodic", "wall"][:dimension]
    return fe.KuhnMesh(
        fe.Box([-1] * dimension, [2] * dimension, boundary), [3, 6, 2, 1, 4][:dimension], **options
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dimension", [1, 4])
def test_tuned_location_and_compact_backups_equal_the_reference(tuned, dimension, dtype):
    mesh, plain = make_mesh(dimension, **tuned), make_mesh(dimension, backend="torch")
    points = uniform([-2] * dimension, [3] * dimension, 3 * 2 * plain.size)
    points[::2] = (4 * points[::2]).round() / 4  # on faces and diagonals
    first, codes = mesh.locate(points.to(mesh.device), dtype)
    for found, expected in zip((first, codes), plain.locate(points, dtype), strict=True):
        assert torch.equal(found.cpu(), expected)
    shape = (mesh.size, 1, 3, 2)
    noise = points[:, 0].to(mesh.device).reshape(shape)
    rows = Rows(noise.sum(3), first.view(shape), noise.abs() / 4, codes.view(*shape, -1), mesh.moves)
    found, expected = (solve_backwards(Expectation(rows, name), 4).values for name in (mesh.backend, "torch"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("dimension", [1, 2, 3, 5])
def test_corners_are_a_kuhn_simplex_around_the_point(device, dimension):
    mesh = fe.KuhnMesh(fe.Box([-1] * dimension, [2] * dimension, "wall"), [3, 6, 2, 1, 4][:dimension], device)
    points = uniform([-1.5] * dimension, [2.5] * dimension, 500).clamp(-1, 2).to(device)
    vertices, weights = mesh.corners(points)
    assert (weights >= 0).all()
    torch.testing.assert_close(
        (weights[..., None] * mesh.states(vertices)).sum(1), points, rtol=0, atol=1e-14
    )
    edges = (mesh.states(vertices).diff(dim=1) / mesh.widths).round()
    assert (edges.sum(1) == 1).all()
    assert (edges.abs().sum(2) == 1).all()


def test_interpolation_crosses_a_seam_and_reaches_the_upper_face():
    mesh = fe.KuhnMesh(fe.Box([0, 0], [4, 1], ["periodic", "wall"]), [4, 1])
    values = mesh.states() @ torch.tensor([1, 10.0], dtype=torch.float64)
    points = torch.tensor([[3.5, 0], [-0.5, 0], [4, 1], [2, 1], [2, 7]])
    assert mesh.interpolate(values, points).tolist() == [1.5, 1.5, 10, 12, 12]


@pytest.mark.parametrize("dimension", [1, 3])
def test_tuned_accumulation_equals_the_reference_and_loses_nothing(tuned, dimension):
    points, columns = uniform([-1] * dimension, [2] * dimension, 333), torch.arange(333) % 2
    amounts = torch.stack([points[:, 0] * 1e9, points[:, 0] * 0, points[:, -1].exp()])
    results = []
    for mesh in (make_mesh(dimension, **tuned), make_mesh(dimension, backend="torch")):
        sums = mesh.widths.new_ones(mesh.size, 2, 3)
        mesh.credit(sums, *(field.to(mesh.device) for field in (points, columns, amounts)))
        results.append(sums.cpu() - 1)
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-12)
    torch.testing.assert_close(results[0].sum(0)[1], amounts[:, 1::2].sum(1))


@pytest.mark.parametrize("dimension", [1, 4])
def test_the_tuned_curved_interpolant_equals_the_reference(tuned, dimension):
    points = uniform([-2] * dimension, [3] * dimension, 300)
    results = []
    for mesh in (make_mesh(dimension, **tuned), make_mesh(dimension, backend="torch")):
        values = uniform([0], [1], mesh.size)[:, 0].to(mesh.device)
        results.append(Curved(mesh, values).at(*mesh.locate(points.to(mesh.device), torch.int32)).cpu())
    torch.testing.assert_close(*results, rtol=0, atol=1e-13)


def test_the_curved_interpolant_is_exact_for_a_quadratic():
    def rising(x):
        return x.sum(1) ** 2 + x[:, 0] * x[:, 2] + 3 * x[:, 1] ** 2

    mesh = fe.KuhnMesh(fe.Box([0, 0, 0], [5, 4, 3], "wall"), [5, 8, 7], backend="torch")
    points = uniform([1, 1, 1], [4, 3, 2], 200)
    torch.testing.assert_close(Curved(mesh, rising(mesh.states())).at(*mesh.locate(points)), rising(points))
