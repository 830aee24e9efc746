"""With a clock and no gamma, the result does not depend on the clock's unit."""

import pytest
import torch

import torchrl_fe as fe

LEARNERS = pytest.mark.parametrize("learn", [fe.fit_vrl, fe.learn_ferl])


def log(dt):
    problem = fe.systems.pendulum()
    data = fe.System(problem.simulator(0.1), problem.actions, problem.domain, 0.9).sample(2000)
    return data.replace(durations=data.durations * dt / 0.1)


@LEARNERS
@pytest.mark.parametrize("dt", [1e-8, 50, 1800, 1.8e12])
def test_the_default_discount_is_for_each_usual_step(learn, dt, tmp_path):
    x = log(1).states
    expected = learn(log(1), gamma=0.99).q_values(x)
    learn(log(dt)).save(tmp_path / "policy")
    torch.testing.assert_close(fe.load(tmp_path / "policy").q_values(x), expected, rtol=1e-4, atol=1e-4)


def test_a_step_function_with_a_clock_gets_the_same_default():
    def learn(dt):
        def step(x, u):
            return fe.Step((x + 0.05 * u[:, None]).clamp(0, 1), x[:, 0], False, dt)

        return fe.learn_ferl(step, 8, 2000, domain=fe.Box([0], [1], "wall"), actions=[-1, 1]).values

    torch.testing.assert_close(learn(1e-6), learn(1), rtol=1e-5, atol=0)


def test_a_learner_on_a_tiny_unit_is_saved_whole(tmp_path):
    from torchrl_fe.support.discounting import discount_for_steps

    learner = fe.FERL(fe.Box([0], [1], "wall"), [0], discount_for_steps(None, 1e-8), 2)
    learner.observe(fe.Transitions([0.5], [0], [1], [0.5], durations=1e-8))
    learner.save(tmp_path / "learner")
    assert fe.FERL.load(tmp_path / "learner").policy().value([0.5]).item() == pytest.approx(99.499, abs=1e-3)


@LEARNERS
def test_a_gamma_that_leaves_next_to_nothing_is_refused(learn):
    with pytest.raises(ValueError, match=r"a step lasts 1800, so only 1.4e-08 is left.*gamma = 0.99999441"):
        learn(log(1800), gamma=0.99)


def test_a_learner_refuses_such_a_gamma_at_its_first_segments():
    with pytest.raises(ValueError, match="a step lasts 1800"):
        fe.FERL(fe.Box([0], [1], "wall"), [0], 0.99, 4).observe(
            fe.Transitions([0], [0], [1], [0], durations=1800)
        )
