"""The idle team of threads, which lets other jobs have the cores."""

import threading

import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.support import threads

pytestmark = pytest.mark.skipif(threads._openmp is None, reason="needs GNU OpenMP")


def test_it_lasts_just_as_long_as_a_call_even_one_that_fails(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    before = threading.active_count()
    during = []

    def dynamics(x, u):
        during.append(threading.active_count())
        raise ValueError("no flow")

    with pytest.raises(ValueError, match="no flow"):
        fe.solve_hjb(fe.systems.pendulum().replace(dynamics=dynamics), 4)
    assert during[-1] == before + 1
    assert threading.active_count() == before
