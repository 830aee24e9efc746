"""The launches and waits of kernels on the pretend GPU."""

import pytest
import torch
from graph import pendulums
from graph.runners import uniform
from pretend_cuda import counting

from torchrl_fe.graph.control import call, repeat, require, when
from torchrl_fe.graph.kernel import Kernel, Whole
from torchrl_fe.graph.operations import REAL

BACKENDS = ["auto", "torch"]


def halved(x, is_pure=True):
    return call(lambda x: [x / 2], [x], [(REAL, ())], is_pure)[0]


def of_triton(tally):
    return sum(count for line, count in tally.launches.items() if "emitters.triton" in line)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rollout_waits_only_to_hear_of_failed_checks(pretended, backend):
    starts = 3 * uniform(37, 2)
    table = pendulums.table_for(2)
    record = torch.full((3, 2, 37), torch.nan, dtype=torch.float64, device=pretended)
    arguments = starts.to(pretended), 3, 0.2, Whole(table.to(pretended)), Whole(record)
    with counting() as tally:
        found = Kernel(pendulums.rollout, backend)(*arguments)
    assert tally.waits.total() == 1
    assert of_triton(tally) == (backend == "auto")
    assert all(each.is_cuda for each in found)
    expected = pendulums.rollout_in_torch(starts, 3, 0.2, table)
    torch.testing.assert_close([each.cpu() for each in (*found, record)], expected, equal_nan=True)


@pytest.mark.parametrize("is_pure", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_host_loop_waits_once_in_32_rounds(pretended, backend, is_pure):
    def step(_, x):
        require(x > 0, (x,), pytest.fail)
        return halved(x, is_pure)

    x = torch.tensor([0.5, 2.0**10, 2.0**70], dtype=torch.float64, device=pretended)
    with counting() as tally:
        found = Kernel(lambda x: repeat(1000, step, x, lambda x: x > 1), backend)(x)
    assert found.tolist() == [0.5, 1, 1]
    assert tally.waits.total() == 3 + 1  # before rounds 32, 64 and 96, and for the check
    assert of_triton(tally) == (1 + 96 * 2 + 1 if backend == "auto" else 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_branch_with_a_call_waits_to_find_its_rows(pretended, backend):
    def function(x):
        def branch(x):
            require(x < 9, (x,), pytest.fail)
            return halved(x)

        return when(x > 1, branch, x)

    x = torch.tensor([1.0, 4.0, 6.0], device=pretended)
    with counting() as tally:
        found = Kernel(function, backend)(x)
    assert found.tolist() == [1, 2, 3]
    assert tally.waits.total() <= 2 + 1


def test_a_table_left_on_the_host_is_caught(pretended):
    kernel = Kernel(lambda index, table: table[index])
    with pytest.raises(AssertionError, match="on the host"):
        kernel(torch.zeros(3, dtype=torch.int64, device=pretended), Whole(uniform(3)))
