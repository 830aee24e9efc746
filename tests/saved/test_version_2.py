"""Files that the release of format version 2 wrote, and its answers. Every later release must give the same."""

import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

FOLDER = Path(__file__).with_name("version_2")
QUESTIONS = runpy.run_path(str(FOLDER.with_name("questions.py")))
NAMES = sorted(path.stem for path in FOLDER.glob("*.safetensors"))
ASKED = {"x", "t", "proposed", "longest_period", "observations"}
ACTIONS = {"act", "runner"}
# Such a file cannot test a proposal between its listed actions, so it gives the nearest of them that is safe.
FILTERED = {"safety": {"filter", "filter_held"}, "guarded": ACTIONS}
# A learner that replays holds no values. They are solved for when it is asked.
SOLVED = {"learner", "learner_interval", "learner_words"}


def test_no_file_is_lost():
    assert len(NAMES) == 63
    assert sorted(path.stem for path in (FOLDER / "answers").iterdir()) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_answers_of_the_release(name):
    policy = QUESTIONS["opened"](FOLDER / f"{name}.safetensors")
    stored = load_file(FOLDER / "answers" / f"{name}.safetensors")
    found = QUESTIONS["answers"](policy, stored)
    assert found.keys() == stored.keys() - ASKED
    tolerance = 1e-7 if name in SOLVED else 1e-12
    if name == "learner_interval":  # the search of an interval finds better actions than the release's did
        assert (found["value"] >= stored["value"] - 1e-5).all()
        tolerance = 1e-2  # half a percent of the interval
    for method in FILTERED.get(policy.kind, set()) & found.keys():
        _require_listed(policy, found.pop(method))
    for method, answer in found.items():
        is_discrete = method in ACTIONS and not policy.is_continuous
        within = 0 if is_discrete else tolerance
        torch.testing.assert_close({method: answer}, {method: stored[method]}, rtol=within, atol=within)


def _require_listed(policy, actions):
    listed = getattr(policy, "safe", policy).actions
    listed = listed.view(len(listed), -1)
    assert (actions.reshape(-1, 1, listed.shape[1]) == listed).all(2).any(1).all()


@pytest.mark.parametrize("name", ["safe_for_ever", "safe_horizon", "safe_target"])
def test_a_filter_passes_a_listed_action_only_if_its_own_values_say_that_is_safe(name):
    safe = QUESTIONS["opened"](FOLDER / f"{name}.safetensors")
    stored = load_file(FOLDER / "answers" / f"{name}.safetensors")
    x = stored["x"]
    q = safe.q_values(x)
    passes = torch.stack([~safe.filter(x, action, tell=True).intervened for action in safe.actions], 1)
    assert passes.any()
    assert (q[passes] >= safe.report["margin"]).all()
    none_passes = ~passes.any(1)
    assert torch.equal(safe.filter(x, stored["proposed"])[none_passes], safe.act(x)[none_passes].double())


@pytest.mark.parametrize("name", ["voronoi_words", "ferl_words", "learner_words"])
def test_words_are_kept(name):
    policy = QUESTIONS["opened"](FOLDER / f"{name}.safetensors")
    assert policy.action_names == (
        ["left", "right", "stay"] if "voronoi" in name else ["left", "stay", "right"]
    )
