"""JSON Lines: one object for each step."""

import io
import json

import numpy as np

from torchrl_fe.logs.formats.frames import series_table
from torchrl_fe.logs.formats.rllib_batches import Record, is_a_batch, steps_of
from torchrl_fe.logs.formats.stored import flattened
from torchrl_fe.logs.table import CUT_OFF, LogTable, one_line
from torchrl_fe.support.memory import require_memory

# Every number becomes a Python object in a dictionary.
_MEMORY_PER_BYTE = 16


def json_lines_table(label: str, content: bytes) -> LogTable:
    """A column for each field. Nested fields get names such as `obs/angle`."""
    require_memory(_MEMORY_PER_BYTE * len(content), "cpu", label, "use a part of the file")
    records = {}
    left_out = {}
    # Line by line, since pandas neither names a damaged line nor reads every float exactly.
    for number, line in enumerate(map(bytes.decode, io.BytesIO(content)), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError(f"it holds {line.strip()!r:.40}")
            records[number] = dict(flattened(record))
        except (ValueError, RecursionError) as error:
            if records and line.startswith("{") and not line.endswith("\n"):
                left_out[CUT_OFF] = 1
                break
            cause = error.msg if isinstance(error, json.JSONDecodeError) else one_line(error)
            raise ValueError(
                f"{label}: line {number} is not a JSON object ({cause}); write one whole object on each line"
            ) from None
    if not records:
        raise ValueError(f"{label}: the file has no rows")
    if all(map(is_a_batch, records.values())):
        return _of_batches(label, records, left_out)
    names = list(dict.fromkeys(name for record in records.values() for name in record))

    def values(name: str) -> list[object]:
        return [record.get(name) for record in records.values()]

    return series_table(label, "JSON Lines", names, values, lines=np.array(list(records)), left_out=left_out)


def _of_batches(label: str, records: dict[int, Record], left_out: dict[str, int]) -> LogTable:
    batches = [steps_of(f"{label}: line {number}", record) for number, record in records.items()]
    names = [name for name in batches[0] if all(name in batch for batch in batches)]

    def values(name: str) -> list[object]:
        return [cell for batch in batches for cell in batch[name]]

    return series_table(label, "RLlib", names, values, left_out=left_out)
