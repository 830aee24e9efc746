import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
    settings.load_profile("seeded")


@pytest.fixture
def pretended():
    """A pretend GPU, for a test that counts its launches and waits."""
    pytest.importorskip("triton")
    from pretend_cuda import pretend_cuda

    with pretend_cuda():
        yield "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Without a GPU, "cuda" is the pretend one."""
    is_real = request.param == "cpu" or torch.cuda.is_available()
    return request.param if is_real else request.getfixturevalue("pretended")


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def real_device(request):
    """For work that is too long for the pretend GPU."""
    return request.param


@pytest.fixture(params=["numba", "triton"])
def tuned(request):
    """Options that select a tuned backend. Without a GPU, Triton runs in its interpreter."""
    if request.param == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    on_gpu = request.param == "triton" and torch.cuda.is_available()
    return {"backend": request.param, "device": torch.device("cuda" if on_gpu else "cpu")}


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def store_no_table(monkeypatch):
    """From its call on, solvers behave as on a mesh whose rows would not fit in memory."""
    from torchrl_fe.methods.on_mesh.scheme import Scheme

    return lambda: monkeypatch.setattr(Scheme, "_should_store", lambda *_: False)
