"""A policy is unchanged by whatever torch or multiprocessing does to a module."""

import copy
import io
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import torchrl_fe as fe


def log(seed=0, count=400):
    random = np.random.default_rng(seed)
    x, u = random.normal(size=(count, 2)), random.integers(2, size=count)
    return fe.Transitions(x, u, random.normal(size=count), 0.9 * x + 0.1 * u[:, None])


MAKERS = {
    "displacement": lambda seed=0: fe.fit_vrl(log(seed), gamma=0.9, displacement=True),
    "jumps": lambda seed=0: fe.fit_vrl(log(seed), gamma=0.9, displacement=False),
    "mesh": lambda seed=0: fe.solve_hjb(fe.systems.pendulum().replace(gamma=0.8 + seed / 10), 8),
}
every_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
X = log(5).states[:50]


def through_torch_save(policy):
    file = io.BytesIO()
    torch.save(policy, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def rebound(policy):
    for tensor in policy.buffers():
        tensor.data = tensor.clone()
    return policy


@every_kind
@pytest.mark.parametrize(
    "treat",
    [
        lambda policy: policy.share_memory(),
        lambda policy: pickle.loads(ForkingPickler.dumps(policy)),
        lambda policy: torch.nn.Sequential(policy).half().share_memory()[0],
        through_torch_save,
        rebound,
        copy.copy,
    ],
)
def test_moving_its_memory_changes_nothing(make, treat):
    policy = make()
    expected = policy.q_values(X)
    treated = treat(policy)
    scribbles = [
        torch.full_like(tensor, 7) for tensor in policy.buffers() for _ in range(4)
    ]  # into what was freed
    assert torch.equal(policy.q_values(X), expected)
    assert torch.equal(treated.q_values(X), expected)
    del scribbles


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes_acts_as_the_parent_does(method, tmp_path):
    (tmp_path / "pool.py").write_text(f"""
import multiprocessing, torch, torchrl_fe as fe
if __name__ == "__main__":
    torch.set_num_threads(2)
    data = fe.systems.car_on_the_hill().sample(40_000)
    policy = fe.fit_vrl(data, gamma=0.9, displacement=True)
    before = policy.act(data.states)
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        there = pool.apply_async(policy.act, [data.states]).get(timeout=200)
    print(torch.equal(there, before), torch.equal(policy.act(data.states), before))
""")
    done = subprocess.run([sys.executable, tmp_path / "pool.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "True"], done.stderr


@every_kind
def test_it_acts_from_the_tensors_that_it_holds_now(make):
    policy, other = make(), make(1)
    expected = make(1).act(X)
    before = policy.act(X)
    assert not torch.equal(before, expected)
    other.settings = policy.settings
    other.backend = "torch"  # which makes it read those settings
    assert torch.equal(torch.func.functional_call(policy, dict(other.named_buffers()), (X,)), other.act(X))
    assert torch.equal(policy.act(X), before)
    for own, new in zip(policy.buffers(), other.buffers(), strict=True):
        own.copy_(new)
    assert torch.equal(policy.act(X), other.act(X))


@every_kind
@pytest.mark.parametrize("strict", [True, False])
def test_a_state_dict_loads_whole_or_not_at_all(make, strict):
    policy, other = make(), make(1)
    sharing = policy.obeying(lambda x: torch.ones(len(x), len(policy.actions), dtype=torch.bool))
    expected = policy.q_values(X)
    state = other.state_dict()
    faulty = [
        fe.fit_vrl(log(1, count=300), gamma=0.5).state_dict(),
        {name: tensor for name, tensor in state.items() if name != "values"},
        {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in state.items()},
    ]
    for each in faulty:
        with pytest.raises(RuntimeError, match="nothing was loaded"):
            policy.load_state_dict(each, strict=strict)
        assert torch.equal(policy.q_values(X), expected)
    policy.load_state_dict(state, strict=strict)
    assert torch.equal(policy.q_values(X), other.q_values(X))
    assert policy.report == other.report
    torch.testing.assert_close(sharing.q_values(X), expected)


@every_kind
def test_modes_of_torch_change_nothing(make):
    expected = make().q_values(X.float())
    with torch.inference_mode():
        made_inside = make()
    with torch.autocast("cpu"):
        assert torch.equal(made_inside.q_values(X.float()), expected)


@pytest.mark.filterwarnings("ignore")  # torch's own, about its tracers
def test_compiling_works_and_tracing_is_refused():
    policy = MAKERS["displacement"]()
    assert torch.equal(torch.compile(policy, backend="eager")(X), policy(X))
    with pytest.raises(ValueError, match=r"policy\.export"):
        torch.jit.trace(policy, X)
