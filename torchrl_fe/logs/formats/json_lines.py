"""JSON Lines: one object for each step."""

import io
import json
from pathlib import Path

import numpy as np

from torchrl_fe.logs.formats.compression import read_bytes
from torchrl_fe.logs.formats.frames import series_table
from torchrl_fe.logs.formats.stored import flattened
from torchrl_fe.logs.table import Table, one_line

_MEMORY_PER_BYTE = 16


def read_json_lines(path: Path) -> Table:
    try:
        text = read_bytes(path, _MEMORY_PER_BYTE).decode("utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    records = {}
    # Line by line, since pandas neither names a damaged line nor reads every float exactly.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError(f"it holds {line.strip()!r:.40}")
            records[number] = dict(flattened(record))
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else one_line(error)
            raise ValueError(
                f"{path}: line {number} is not a JSON object ({cause}); write one whole object on each line"
            ) from None
    if not records:
        raise ValueError(f"{path}: the file has no rows")
    names = list(dict.fromkeys(name for record in records.values() for name in record))

    def values(name: str) -> list[object]:
        return [record.get(name) for record in records.values()]

    return series_table(str(path), "JSON Lines", names, values, np.array(list(records)))
