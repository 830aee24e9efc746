"""Triton builds its launchers against Python's headers, which many systems leave out."""

import sysconfig

import pytest
import torch

from torchrl_fe import kernels

GPU = torch.device("cuda", 0)


@pytest.fixture
def headers(pretended, tmp_path, monkeypatch):
    """An empty folder, as the only place for them."""
    monkeypatch.setattr(sysconfig, "get_path", lambda name, scheme: str(tmp_path / scheme))
    monkeypatch.setattr(sysconfig, "get_default_scheme", lambda: "posix_local")
    monkeypatch.delenv("CPATH", raising=False)
    monkeypatch.delenv("C_INCLUDE_PATH", raising=False)
    kernels._falling_back.cache_clear()
    kernels._has_python_headers.cache_clear()
    yield tmp_path
    kernels._has_python_headers.cache_clear()


def test_without_python_h_torch_is_used_with_a_warning(headers, caplog):
    assert kernels.resolve_backend("auto", GPU) == "torch"
    assert "Python.h" in caplog.text
    with pytest.raises(ValueError, match="needs Python's C headers"):
        kernels.resolve_backend("triton", GPU)


def test_debians_headers_are_found(headers):
    (headers / "posix_prefix").mkdir()
    (headers / "posix_prefix" / "Python.h").touch()
    assert kernels.resolve_backend("auto", GPU) == "triton"


@pytest.mark.parametrize("variable", ["CPATH", "C_INCLUDE_PATH"])
def test_headers_on_the_compilers_path_are_found(headers, variable, monkeypatch):
    (headers / "Python.h").touch()
    monkeypatch.setenv(variable, f"{headers / 'other'}:{headers}")
    assert kernels.resolve_backend("auto", GPU) == "triton"
