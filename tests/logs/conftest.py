import h5py
import numpy as np
import pandas as pd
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


@pytest.fixture
def save(tmp_path):
    """Writes arrays, with a row for each step, in the format that the name says."""

    def write(name, **arrays):
        path, arrays = tmp_path / name, {key: np.asarray(array) for key, array in arrays.items()}
        if name.endswith(".npz"):
            np.savez(path, **arrays)
        elif name.endswith(".hdf5"):
            with h5py.File(path, "w") as file:
                file.update(arrays)
        elif name.endswith(".parquet"):
            pd.DataFrame({key: list(array) for key, array in arrays.items()}).to_parquet(path)
        elif ".jsonl" in name:
            frame = pd.DataFrame({key: array.tolist() for key, array in arrays.items()})
            frame.to_json(path, orient="records", lines=True)
        else:
            columns = {}
            for key, array in arrays.items():
                columns |= (
                    {f"{key}_{i}": c for i, c in enumerate(array.T)} if array.ndim > 1 else {key: array}
                )
            pd.DataFrame(columns).to_csv(path, sep="\t" if ".tsv" in name else ",", index=False)
        return path

    return write
