"""Whole functions, as users write them, through `trace`."""

import copy
import gc
import math
import threading
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from graph.runners import uniform, with_each_emitter
from graph.test_tracing_cases import run as run_traces
from torch import nn

from torchrl_fe.graph.kernel import Kernel
from torchrl_fe.graph.tracing import trace
from torchrl_fe.support.checks import as_tensor
from torchrl_fe.support.tracing import seldom_any

EXAMPLES = uniform(9, 3)
OTHERS = 3 * uniform(70, 3)
TABLE = uniform(5, 3)
TICKS = torch.tensor([-2.0, -0.5, 0.0, 1.0], dtype=torch.float64)


def traced(function, examples=EXAMPLES):
    return trace(lambda x: (function(x),), [examples])


def assert_agrees(found_trace, function):
    ([found], excluded), *_ = run_traces([found_trace], OTHERS)
    assert not excluded.any()
    expected = torch.as_tensor(function(OTHERS.clone())).detach()
    torch.testing.assert_close(found, expected.to(found.dtype), rtol=1e-12, atol=1e-13)


def writes_in_place(x):
    first = x[:, 0]
    x.mul_(2).clamp_(-4, 4)
    x[:, 1] += first.sin()
    torch.maximum(first, x[:, 2], out=x[:, 2])
    return x


def fills_a_new_tensor(x):
    rates = x.new_ones(len(x), 2, 2)
    rates.diagonal(0, 1, 2)[:] = x[:, :2]
    rates.view(-1, 4)[:, 1] -= x[:, 2]
    rates[:, 1, 1] = 7.0
    return rates.mT


def assigns_under_a_mask(x):
    x[x > 2] = 2.0
    x[x[:, 0] < -1, 1] = 0.5
    costs = torch.zeros(len(x))
    costs[x[:, 2].abs() > 1.5] = 0.1
    return x + costs[:, None]


def looks_up(x):
    gains = TABLE.to(x.device)[torch.bucketize(x[:, 0].contiguous(), TICKS.to(x.device))]
    best = x[torch.arange(len(x), device=x.device), gains.argmax(1)]
    return gains * best[:, None] + nn.functional.one_hot(x.argmin(1), 3)


def moves_a_rigid_body(x):
    inertia = torch.diag_embed(2 + x.cos()) + 0.1 * x[:, :, None] * x[:, None]
    torque = torch.linalg.cross(x, (inertia @ x[..., None])[..., 0])
    return torch.linalg.solve(inertia, torque[..., None])[..., 0] / inertia.det()[:, None]


def differentiates(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        energy = (x[:, 0].cos() * x[:, 1] ** 2 + x.tanh().sum(1)).sum()
        return torch.autograd.grad(energy, x)[0]


def fills_an_array(x):
    x = x.numpy() if isinstance(x, torch.Tensor) else x
    assert isinstance(x, np.ndarray)
    rates = np.zeros_like(x)
    rates[:, 0] = np.interp(x[:, 1], TICKS.numpy(), [0.0, 1.0, 4.0, 2.0])
    rates[:, 1] -= np.sin(x[:, 0])
    rates[x[:, 2] > 2] = 0.5
    rates[:, 1:] = rates[:, :-1]
    rates *= 2
    return rates


def writes_through_numpy(x):
    array = x.numpy()
    before = copy.copy(array)
    array[array > 2] = 0.0
    return x + torch.as_tensor(before)


def loops_over_rows(x):
    rates = []
    for angle, speed, torque in x.numpy():
        before = speed
        speed += torque
        rates.append([before, speed - np.sin(angle)])
    return np.array(rates)


def fills_an_array_of_scalars(x):
    x = np.asarray(x)
    rates = np.zeros_like(x)
    rates[:, 0] = x[:, 1]
    rates[:, 1] -= np.sin(x[:, 0])
    return rates


def hands_a_filled_tensor_to_numpy(x):
    rates = torch.zeros(len(x), 2, dtype=x.dtype)
    rates[:, 0] = x[:, 1]
    return np.where(rates > 1, rates, 0.5)


def checks_its_result(x):
    return as_tensor("rates", [np.cos(row) for row in x.numpy()])


ON_TENSORS = [writes_in_place, fills_a_new_tensor, assigns_under_a_mask, looks_up, moves_a_rigid_body]
ON_ARRAYS = [fills_an_array, writes_through_numpy, loops_over_rows, fills_an_array_of_scalars]


@pytest.mark.parametrize(
    "function", [*ON_TENSORS, *ON_ARRAYS, differentiates, hands_a_filled_tensor_to_numpy, checks_its_result]
)
def test_a_trace_holds_for_other_rows(function):
    examples = EXAMPLES.clone()
    assert_agrees(traced(function, examples), function)
    assert torch.equal(examples, EXAMPLES)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", ON_TENSORS + ON_ARRAYS)
def test_with_no_gradients(function, mode):
    with mode():
        found = traced(function, EXAMPLES.clone())
    assert_agrees(found, function)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_small_network(mode):
    layers = nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(), nn.LayerNorm(6), nn.Linear(6, 2)
    network = nn.Sequential(*layers).double().eval()
    with mode():
        found = traced(network)
    assert_agrees(found, network)


@with_each_emitter
def test_each_emitter_runs_a_trace(run):
    (found,), excluded = run(lambda x: traced(looks_up).applied([x]), OTHERS)
    assert not excluded.any()
    torch.testing.assert_close(found, looks_up(OTHERS), rtol=1e-14, atol=0)


def by_way_of_the_host(x):
    return torch.as_tensor(np.tanh(x.cpu().numpy()), device=x.device)


@pytest.mark.parametrize("function", [writes_in_place, looks_up, moves_a_rigid_body, by_way_of_the_host])
def test_on_each_device(function, device):
    found_trace = traced(function, EXAMPLES.to(device))
    (found,), excluded = Kernel(lambda x: found_trace.applied([x]))(OTHERS.to(device))
    assert not excluded.any()
    torch.testing.assert_close(found.cpu(), function(OTHERS.clone()), rtol=1e-12, atol=1e-13)


def test_a_new_trace_sees_what_has_changed():
    gain = 2.0
    table = TABLE.clone()

    def function(x):
        return gain * table[x.argmax(1)] + table[0]

    first = traced(function)
    assert traced(function).recipe == first.recipe
    gain = -0.5
    table += 1
    assert traced(function).recipe != first.recipe
    assert_agrees(traced(function), function)


def test_a_cache_or_a_scratch_buffer_is_not_state():
    buffers = {}

    def function(x):
        buffer = buffers.setdefault(len(x), torch.empty_like(x))
        return torch.sin(x, out=buffer) * 2

    assert_agrees(traced(function), function)


def test_several_arguments_and_results_from_one_example():
    def function(x, gear, is_on):
        return x[:, 0] * gear, gear + 1, is_on & (x[:, 1] > 0), torch.ones(len(x), 2)

    columns = [OTHERS, OTHERS[:, 2].int(), OTHERS[:, 0] > 0]
    (found, _), *_ = run_traces([trace(function, [column[:1] for column in columns])], *columns)
    for result, expected in zip(found, function(*columns), strict=True):
        assert torch.equal(result, expected.to(result.dtype))


def test_rows_that_would_raise_are_excluded():
    def function(x):
        if seldom_any(x[:, :2] > 2):
            raise ValueError("too far")
        return TABLE[(2 * x[:, 2]).long()]

    (_, excluded), *_ = run_traces([traced(function)], OTHERS)
    assert torch.equal(excluded, (OTHERS[:, :2] > 2).any(1) | (OTHERS[:, 2] >= 2.5))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.exp() + 1e8) - 1e8,
        lambda x: (x.exp() - 1 - x) / x**2,
        lambda x: x.exp().log() >= x,
        lambda x: (x.float().sin() * 1e3).tan(),
        lambda x: x.log() + math.inf * (x > 0.5),
    ],
)
def test_rounding_is_no_reason_to_refuse(function):
    assert traced(function, 1e-2 * uniform(300, 3)).size


def test_another_thread_is_not_traced():
    found = []

    def function(x):
        thread = threading.Thread(target=lambda: found.__setitem__(slice(1), [torch.rand(2).shape]))
        thread.start()
        thread.join()
        return x + 1

    assert_agrees(traced(function), function)
    assert found == [(2,)]


def test_nothing_keeps_a_table_alive():
    table = TABLE.clone()
    storage = weakref.ref(table.untyped_storage())
    traced(lambda x, table=table: table[x.argmax(1)])
    del table
    gc.collect()
    assert storage() is None
