import numpy as np
import pytest


@pytest.fixture
def csv(tmp_path):
    """Writes its arguments as the lines of a file."""

    def write(*lines, name="log.csv"):
        path = tmp_path / name
        path.write_bytes("".join(f"{line}\n" for line in lines).encode())
        return path

    return write


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez(tmp_path / "log.npz", **arrays)
        return tmp_path / "log.npz"

    return write
