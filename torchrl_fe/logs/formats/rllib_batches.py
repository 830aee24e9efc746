"""RLlib's JSON output, which has a batch of steps on each line."""

import base64
import io
import pickle
from typing import Any

import numpy as np

from torchrl_fe.logs.formats.stored import Refusal, reading

Record = dict[str, Any]

_POLICIES = "policy_batches/"
_OF_THE_NETWORK = ("state_in", "state_out", "seq_lens", "infos")


def is_a_batch(record: Record) -> bool:
    """Whether a line says that it is one."""
    return record.get("type") in ("SampleBatch", "MultiAgentBatch")


def steps_of(subject: str, batch: Record) -> Record:
    """The columns of one line, each with an entry for each step."""
    with reading(subject):
        policies = {name.split("/")[1] for name in batch if name.startswith(_POLICIES)}
        if len(policies) > 1:
            raise Refusal(
                f"holds the steps of several policies, {sorted(policies)!r:.80}; write each to its own file"
            )
        prefix = "".join(f"{_POLICIES}{policy}/" for policy in policies)
        columns = {
            name.removeprefix(prefix): _unpacked(value) if isinstance(value, str) else value
            for name, value in batch.items()
            if name not in ("type", "count") and not name.removeprefix(prefix).startswith(_OF_THE_NETWORK)
        }
        count = len(columns["actions"])
    if "agent_index" in columns:  # agents share an episode's id, but each has its own run
        columns["run_id"] = columns.pop("agent_index")
    return {
        name: column
        for name, column in columns.items()
        if isinstance(column, list | np.ndarray) and len(column) == count
    }


def _unpacked(text: str) -> np.ndarray:
    """Observations are a pickled array in an LZ4 frame in Base64. Only the array's bytes are taken from it."""
    import pyarrow

    stream = pyarrow.input_stream(pyarrow.py_buffer(base64.b64decode(text)), compression="lz4")
    found = _ArrayReader(io.BytesIO(stream.read())).load()
    return found.array if isinstance(found, _Array) else np.asarray(found)


class _Type:
    def __init__(self, code: str, *flags: Any) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for both ways in which NumPy has an array rebuilt."""

    def __init__(self, content: Any, kind: Any, shape: Any, order: str | None = None, *axes: Any) -> None:
        if order is not None:
            self.array = np.frombuffer(content, kind.dtype).reshape(shape, order=order)  # type: ignore[call-overload]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, content = state
        self.array = np.frombuffer(content, kind.dtype).reshape(shape, order="F" if is_fortran else "C")


class _ArrayReader(pickle.Unpickler):
    """It imports nothing, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in ("dtype", "ndarray", "_reconstruct", "_frombuffer", "_numpy_frombuffer"):
            raise Refusal(f"holds a pickled {name!r:.40}, which is never loaded; write plain arrays")
        return _Type if name == "dtype" else _Array
