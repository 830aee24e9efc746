"""A checkpoint is tied to what it was made from, is never a saved file, and is announced when it is resumed."""

import pytest
import torch

import torchrl_fe as fe


class Killed(Exception):
    pass


def kill(policy):
    raise Killed


@pytest.fixture
def checkpoint(tmp_path):
    return fe.Checkpoint(tmp_path / "checkpoint", seconds=0)


def interrupted(solve):
    with pytest.raises(fe.NotConverged):
        solve()


def test_a_solve_resumes_and_says_so(checkpoint, caplog):
    problem = fe.systems.pendulum()
    whole = fe.solve_hjb(problem, 64, tol=1e-9)
    sweeps = whole.report["sweeps"]
    interrupted(lambda: fe.solve_hjb(problem, 64, tol=1e-9, max_sweeps=sweeps - 10, checkpoint=checkpoint))
    assert not caplog.text
    resumed = fe.solve_hjb(problem, 64, tol=1e-9, checkpoint=checkpoint.path)
    assert f"Resuming from the checkpoint {checkpoint.path}" in caplog.text
    assert resumed.report["resumed_from"] == str(checkpoint.path)
    assert resumed.report["sweeps"] < sweeps / 2
    torch.testing.assert_close(resumed.values, whole.values, rtol=0, atol=2e-9)


@pytest.mark.parametrize(
    ("cells", "changes"), [(32, {}), (64, {"gamma": 0.8}), (64, {"actions": [-1, 0, 0.9]})]
)
def test_another_problem_starts_afresh_and_gets_its_own_checkpoint(cells, changes, checkpoint):
    fe.solve_hjb(fe.systems.pendulum(), 64, checkpoint=checkpoint)
    other = fe.systems.pendulum().replace(**changes)
    first, second = (fe.solve_hjb(other, cells, checkpoint=checkpoint) for _ in range(2))
    assert "resumed_from" not in first.report
    assert torch.equal(first.values, fe.solve_hjb(other, cells).values)
    assert second.report["sweeps"] < first.report["sweeps"] / 2


def test_every_solve_of_a_call_resumes(checkpoint):
    first, second = (fe.solve_hjb(fe.systems.dubins_car(), 12, checkpoint=checkpoint) for _ in range(2))
    for name in ("sweeps", "obstacle_sweeps"):
        assert second.report[name] < first.report[name]


def test_backward_induction_resumes_only_for_the_same_problem(checkpoint):
    data = fe.systems.car_on_the_hill().sample(300)
    fe.fit_vrl(data, horizon=6, checkpoint=checkpoint)
    for gamma, sweeps in ((1, 3), (0.9, 8)):
        resumed = fe.fit_vrl(data, horizon=9, gamma=gamma, checkpoint=checkpoint.path)
        assert resumed.report["sweeps"] == sweeps
        assert torch.equal(resumed.values, fe.fit_vrl(data, horizon=9, gamma=gamma).values)


def test_another_final_reward_starts_afresh(checkpoint):
    def solve(sign, **options):
        return fe.solve_hjb(
            fe.systems.pendulum(), 8, horizon=2, final_reward=lambda x: sign * x[:, 1], **options
        )

    solve(1, checkpoint=checkpoint)
    assert torch.equal(solve(-1, checkpoint=checkpoint).values, solve(-1).values)


def log(sign):
    data = fe.systems.car_on_the_hill().sample(500)
    return data.replace(rewards=sign * data.rewards)


def pendulum(sign):
    return fe.systems.pendulum().replace(running_reward=lambda x, u: sign * x[:, 0].cos())


def environment(sign):
    import gymnasium

    return gymnasium.make("Pendulum-v1", g=10 + sign)


@pytest.mark.parametrize("source", [log, pendulum, environment])
@pytest.mark.parametrize("sign", [1, -1])
def test_ferl_resumes_only_from_the_same_source(source, sign, checkpoint):
    with pytest.raises(Killed):
        fe.learn_ferl(source(1), 4, 1500, checkpoint=checkpoint, score=kill)
    assert 0 < fe.FERL.load(checkpoint.path).segments < 1500
    policy = fe.learn_ferl(source(sign), 4, 1500, checkpoint=checkpoint)
    assert policy.report["segments"] == 1500
    assert ("resumed_from" in policy.report) == (sign == 1)
    assert not checkpoint.path.exists()
    if sign == -1:
        assert torch.equal(policy.values, fe.learn_ferl(source(sign), 4, 1500).values)


def test_a_log_that_was_read_before_the_kill_is_not_read_twice(checkpoint):
    with pytest.raises(Killed):
        fe.learn_ferl(log(1), 4, checkpoint=checkpoint, score=kill)
    assert fe.learn_ferl(log(1), 4, checkpoint=checkpoint).report["segments"] == 500


def test_a_saved_learner_is_never_taken_for_a_checkpoint(tmp_path):
    problem, path = fe.systems.line(), tmp_path / "learner"
    fe.FERL(problem.domain, problem.actions, problem.gamma, 4).save(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="checkpoint: will not overwrite"):
        fe.learn_ferl(problem, total_steps=100, learner=fe.FERL.load(path), checkpoint=path)
    assert path.read_bytes() == before
