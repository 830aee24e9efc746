"""Functions that have no graph, and the reason that each is given."""

import random
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from graph.runners import uniform

from torchrl_fe.graph.tracing import KeepsState, Untraceable, refusals, trace
from torchrl_fe.support.tracing import current_tracer

X = uniform(12, 3)
WIDE = uniform(3, 2000)
calls = 0


def reason_for(function, x=X):
    with pytest.raises(Untraceable) as refusal:
        trace(lambda x: (function(x),), [x])
    assert current_tracer.get() is None
    return str(refusal.value)


def assigned(target, key, value):
    target[key] = value
    return target


def swallowing(attempt):
    def function(x):
        with suppress(Exception):
            attempt(x)
        return x

    return function


def written_behind_numpy(x):
    flags = np.zeros(len(x))
    torch.from_numpy(flags)[x[:, 0] > 100] = 1.0
    return flags


def written_after_a_view(x):
    array = x.numpy()
    columns = array.T
    array[array > 100] = 0.0
    return columns.T


def written_after_asarray(x):
    array = np.asarray(x)
    x.clamp_(max=100)
    return array


def table_written_after_use(x):
    table = torch.zeros(2)
    found = table[(x > 100).long()]
    table[1] = 1.0
    return found


# No row of X exceeds 100, so the comparison with the function cannot be what refuses those that test for it.
REFUSED = {
    refusals.TO_PYTHON: [
        lambda x: x * x[0, 0].item(),
        lambda x: -x if (x > 100).any() else x,
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.stack([max(row[0], row[1]) for row in x]),
        lambda x: -x if torch.equal(x, -x) else x,
        swallowing(lambda x: bool(x[0, 0] > 100)),
    ],
    refusals.RANDOM: [
        lambda x: x + 0 * torch.randn_like(x),
        lambda x: x * (torch.rand((), generator=torch.Generator()) < 2),
        lambda x: torch.nn.functional.dropout(x, 1e-9),
        lambda x: x * (np.random.rand() < 2),
        lambda x: x * (random.random() < 2),
        partial(lambda generator, x: x * (generator.random() < 2), np.random.default_rng(0)),
        partial(lambda generator, x: x * (generator.rand() < 2), np.random.RandomState(0)),
        partial(lambda generator, x: x * (generator.random() < 2), random.Random(0)),
        swallowing(torch.rand_like),
    ],
    refusals.MIXES_ROWS: [
        lambda x: x - x.mean(0),
        lambda x: x.flip(0),
        lambda x: x.cumsum(0),
        lambda x: x[:1].expand_as(x),
        lambda x: x * (x.max() < 100),
        lambda x: torch.nn.functional.batch_norm(x, None, None, training=True),
        lambda x: x.numpy() / np.linalg.norm(x.numpy()),
        lambda x: x.numpy()[::-1],
    ],
    refusals.VARIES: [
        lambda x: x if len(x) > 2 else -x,
        lambda x: x / len(x),
        lambda x: x + torch.arange(len(x))[:, None],
        lambda x: x + np.random.default_rng().random(),
        lambda x: x if len(x) < 10 else x[:, :1],
    ],
    "gives other results than its trace": [
        lambda x: x if len(x) < 10 else x + 1e-8,
        lambda x: assigned(x, slice(7, None), 0.0),
    ],
    refusals.SHAPED_BY_DATA: [
        lambda x: x[x[:, 0] < 100],
        lambda x: assigned(x, x > 100, 2 * x[x > 100]),
        lambda x: (x < 100).nonzero(),
        lambda x: x.unique(dim=0),
        lambda x: x.tensor_split((x[0, :1] > 100).long(), 1)[1],
        lambda x: torch.nn.functional.one_hot((x < 100).long()),
        lambda x: x.numpy()[x.numpy()[:, 0] < 100],
    ],
    refusals.TO_PLAIN_ARRAY: [
        lambda x: assigned(np.zeros((len(x), 2)), np.s_[:, 0], x[:, 0] > 100),
        lambda x: assigned(np.zeros((len(x), 2)), np.s_[:, 0], x.numpy()[:, 0] > 100),
        lambda x: np.add(x.numpy(), 1, out=np.zeros(x.shape)),
        lambda x: np.asarray(x, dtype=float),
        swallowing(lambda x: assigned(np.zeros(x.shape), ..., x.numpy())),
        lambda x: -x if np.any(x.numpy() > 100) else x,
        lambda x: np.array([float(row[0]) for row in x.numpy()]),
        lambda x: np.where(np.asarray(x) > 100, 1.0, 0.0),
        swallowing(lambda x: int(x.numpy()[0, 0])),
        lambda x: np.asarray(x > 100).sum(1),
        written_behind_numpy,
    ],
    refusals.TOO_LARGE: [
        lambda x: x @ WIDE,
        lambda x: sum(x * n for n in range(refusals.MOST_OPERATIONS)),
    ],
    "writes to a tensor after": [written_after_a_view, written_after_asarray, table_written_after_use],
    "writes over entries": [
        lambda x: (y := x * (x > 100)).add_(y[:, :1]),
        lambda x: assigned(y := x * (x > 100), np.s_[:, 1:], y[:, :-1]),
    ],
    "read-only": [lambda x: assigned(np.asarray(x), np.s_[:, 0], 0.0)],
    "hands the memory of a tensor to other code": [lambda x: x * bool(x.data_ptr()), np.from_dlpack],
    "which has no rule": [
        torch.lgamma,
        lambda x: x.topk(2).indices,
        lambda x: np.median(x.numpy(), axis=1),
        lambda x: np.add.reduce(x.numpy(), axis=1),
        lambda x: x.numpy().view(np.int64),
        lambda x: x.numpy().sum(1, initial=0.0),
        lambda x: np.interp(x.numpy(), [2, 0, 1], [0, 1, 2]),
        lambda x: np.interp(x.numpy(), [0, 1], [0, 1], period=2),
        lambda x: assigned(x.numpy()[:, None, None].copy(), np.s_[:, 0, :, [0]], 0.0),
        lambda x: x.numpy() * np.ma.masked_array(np.ones(3)),
        swallowing(lambda x: np.cbrt(x.numpy())),
    ],
    "computes in": [torch.Tensor.half, lambda x: x * 1j, lambda x: np.sin(x.numpy() > 0)],
    "views a tensor as another type": [lambda x: x.view(torch.int64)],
    "does not return a row for each": [lambda x: x.sum(), lambda x: None, lambda x: x.T],
    "raises": [lambda x: x[:, 3], lambda x: torch.from_numpy(x.numpy())],
    "is being traced": [lambda x: trace(lambda x: (x,), [x])],
}


@pytest.mark.parametrize(
    ("reason", "function"),
    [(reason, function) for reason, functions in REFUSED.items() for function in functions],
    ids=[f"{reason[:24]} {place}" for reason, each in REFUSED.items() for place in range(len(each))],
)
def test_the_reason(reason, function):
    assert reason in reason_for(function)


class Filter:
    """Keeps its last argument, in whatever form `kept` gives."""

    def __init__(self, kept):
        self.kept = kept
        self.last = 0.0

    def __call__(self, x):
        x = self.kept(x)
        self.last, before = x, self.last
        return x + 0 * before


@pytest.mark.parametrize("kept", [lambda x: x, lambda x: 2 * x, lambda x: x.numpy()])
def test_state_that_is_made_from_the_arguments(kept):
    function = Filter(kept)
    with pytest.raises(KeepsState):
        trace(lambda x: (function(x),), [X])


def test_state_that_is_kept_for_each_size_of_batch():
    lasts = {}

    def function(x):
        before = lasts.get(len(x), x)
        lasts[len(x)] = x
        return (x.where(before < 100, before),)

    with pytest.raises(KeepsState):
        trace(function, [X])


def test_state_in_a_buffer():
    most = torch.zeros((), dtype=torch.float64)
    with pytest.raises(KeepsState):
        trace(lambda x: (x * (most < 100), most.copy_(x.max()).expand(len(x)))[:1], [X])


@pytest.mark.parametrize("kept", [lambda x: x, lambda x: x.numpy()])
def test_what_a_refused_function_kept_is_of_use_to_its_later_calls(kept):
    function = Filter(kept)
    function.kept = lambda x: kept(x[:1])
    reason_for(function)
    last = np.asarray(function.last)
    assert last.dtype == np.float64
    assert function.last.sum() == last.sum()
    np.testing.assert_array_equal(function(X), X[:1])


class Clock:
    def __init__(self, time):
        self.time = time

    def gusty(self, x):
        self.time += 1
        return x + 1 if self.time > 100 else x


def counting_in_a_global(x):
    global calls
    calls += 1
    return x + (calls > 100)


def counting_in_a_closure():
    history = []

    def function(x):
        history.append(None)
        return x + (len(history) > 100)

    return function


@pytest.mark.parametrize(
    "function",
    [
        *(Clock(time).gusty for time in (0, 0.0, np.zeros(1), torch.zeros(()))),
        counting_in_a_global,
        counting_in_a_closure(),
    ],
)
def test_a_counter_that_acts_only_later(function):
    assert reason_for(function) == refusals.CHANGES_A_VARIABLE
