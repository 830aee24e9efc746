"""Nothing on a GPU may depend on the order in which its blocks finish."""

import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.identification.sequences import Sequences
from torchrl_fe.identification.trials import course_of


def test_a_logs_returns_have_the_bits_of_the_cpu(device):
    generator = torch.Generator().manual_seed(0)
    rewards = torch.randn(50_000, generator=generator, dtype=torch.float64)
    rows = torch.arange(len(rewards))
    data = fe.Transitions(rows.double(), rows % 2, rewards, rows.double() + 1, episodes=rows // 100)
    found, expected = (
        course_of(Sequences(log), lambda longest, is_limit: longest).returns
        for log in (data.to(device), data)
    )
    assert found.device.type == device
    assert torch.equal(found.cpu(), expected)
    torch.testing.assert_close(expected, rewards.view(-1, 100).sum(1))


def test_the_pretend_gpu_refuses_only_a_scan_of_one_long_row_of_floats(pretended):
    ones = torch.ones(1000, device=pretended)
    for scan in (lambda: ones.cumsum(0), lambda: ones[None].cumsum(-1), lambda: ones[:, None].cumprod(0)):
        with pytest.raises(RuntimeError, match="other bits in each run"):
            scan()
    assert ones.long().cumsum(0)[-1] == 1000
    assert ones.view(2, 500).cumsum(1)[1, -1] == 500
    assert ones[:33].cumsum(0)[-1] == 33
