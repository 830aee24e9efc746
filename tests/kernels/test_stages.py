import math

import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.kernels import select
from torchrl_fe.kernels.stages import Stage, Substep

BOX = fe.Box(
    [-1, 0, 2, 0, -3], [1, 2, 5, 3, 0], ["periodic", ("wall", "exit"), "periodic", "wall", "exit"], [2, 3]
)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


@pytest.mark.parametrize("own", [1, 301])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_tuned_stages_and_probes_equal_the_reference(tuned, own, is_last):
    def results(backend, device):
        starts, ends, slopes = (2 * drawn(3, 301, 5)).to(device)
        rewards, rates = drawn(2, 301).to(device)
        steps, worths, shares = drawn(3, own).abs().to(device)
        shares[0] = 1
        substep, faces, kernels = (
            Substep(starts, steps, ends, rewards),
            BOX.faces_on(device),
            select(backend, device),
        )
        looks = kernels.probe(faces, substep, slopes, shares, starts.new_tensor([0, 0.3, 0.5]))
        slopes[:2, 1] = slopes.new_tensor([math.nan, math.inf])
        weights = Stage(starts.new_tensor([0.25, 0.5, 2]), worths, is_last)
        points, substep = kernels.stage(faces, substep, slopes, rates if is_last else None, weights)
        return [each.cpu() for each in (*looks, points, substep.ends, substep.rewards)]

    expected = results("torch", torch.device("cpu"))
    torch.testing.assert_close(results(**tuned), expected, rtol=1e-13, atol=1e-13, equal_nan=True)
    assert expected[-1].isnan().tolist() == [True] * 2 + [False] * 299
    assert BOX.holds(expected[2], torch.zeros(5)).all()


def test_a_probe_confines_as_the_box_does():
    states = 3 * drawn(500, 5)
    one = torch.ones(1, dtype=torch.float64)
    probe = select("torch", states.device).probe
    points, has_left = probe(
        BOX.faces_on(states.device), Substep(states, one, states, one), states, one, 0 * one
    )
    torch.testing.assert_close(points, BOX.confine_(states.clone()))
    assert torch.equal(has_left[0], BOX.has_left(states))
