"""The Triton emitter, on the PTX that it compiles to for an H100."""

import inspect
import math
from unittest.mock import patch

import pytest
import torch
from graph import pendulums, test_control, test_kernel, test_operations
from graph.runners import Runner, uniform
from ptx_on_cpu import on_ptx

import torchrl_fe as fe
from torchrl_fe.graph.kernel import Kernel, Whole
from torchrl_fe.simulation import closed_loop

RUN = Runner("triton")


def run_the_tests_of_each_emitter():
    tests = [
        function
        for module in (test_operations, test_control, test_kernel)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if name.startswith("test_") and list(inspect.signature(function).parameters) == ["run"]
    ]
    for test in tests:
        test(RUN)
    return len(tests)


def test_the_tests_of_each_emitter_pass_with_no_shared_memory_or_barrier():
    count, usages = on_ptx(run_the_tests_of_each_emitter)
    assert count > 20
    assert not any(usage.shared_bytes or "bar.sync" in usage.ptx for usage in usages)


def roll_out(batches):
    results = []
    for starts in batches:
        size = starts.shape[1]
        record = torch.full((6, size, len(starts)), math.nan, dtype=torch.float64)
        results.append(
            (*RUN(pendulums.rollout, starts, 6, 0.2, Whole(pendulums.table_for(size)), Whole(record)), record)
        )
    return results


def test_rollouts_do_not_spill():
    batches = [3 * uniform(70, size) for size in (2, 4, 6)]
    results, usages = on_ptx(roll_out, batches)
    for starts, found, usage in zip(batches, results, usages, strict=True):
        expected = pendulums.rollout_in_torch(starts, 6, 0.2, pendulums.table_for(starts.shape[1]))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-13, equal_nan=True)
        assert usage.stack_bytes == 0
        assert usage.registers <= 168  # so that a multiprocessor holds 12 warps


def public_rollouts():
    found = []
    for make in (fe.systems.pendulum, fe.systems.dubins_car, fe.systems.cart_pole):
        problem = make()
        starts = problem.domain.sample(70, torch.Generator().manual_seed(0))
        found.append(vars(fe.rollout(fe.solve_hjb(problem, 8), problem.simulator(0.1), starts, 12, 0.9)))
    shop = fe.systems.inventory()
    return [*found, vars(fe.rollout(fe.solve_dp(shop), shop, [[3.0]] * 70, 12, 0.9))]


def public_rollouts_in_triton():
    with patch.object(closed_loop, "Kernel", lambda function, backend: Kernel(function, "triton")):
        return public_rollouts()


def test_public_rollouts_are_one_kernel_each_that_does_not_spill():
    results, usages = on_ptx(public_rollouts_in_triton)
    assert [usage.stack_bytes for usage in usages] == [0] * 4
    for found, expected in zip(results, public_rollouts(), strict=True):
        assert found.pop("untraced") == expected.pop("untraced") == {}
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def scale_and_read_past_a_table(x):
    # Triton would specialise a 1, a multiple of 16, a number of 64 bits and an aligned address.
    scaled = [
        RUN(test_kernel.scaling_by(0.3, 1), x[:16], 0.0),
        RUN(test_kernel.scaling_by(-1.7, 16), x[1:2], 5e-324),
        RUN(test_kernel.scaling_by(1e300, 0), x, -2.5),
    ]
    with pytest.raises(AssertionError, match="out of bounds"):
        Kernel(lambda index, table: table[index], "triton")(torch.tensor([4]), Whole(x[:4]))
    return scaled


def test_other_values_reuse_the_kernel_and_a_stray_read_is_caught():
    x = uniform(21)
    (once, _, never), usages = on_ptx(scale_and_read_past_a_table, x)
    assert len(usages) == 2
    assert torch.equal(once, x[:16] * 0.3)
    assert torch.equal(never, x)
