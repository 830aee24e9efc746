"""CSV, TSV and other delimited text, parsed by pandas."""

import csv
import io
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchrl_fe.logs.formats.compression import read_bytes
from torchrl_fe.logs.formats.text_layout import Layout, find_layout
from torchrl_fe.logs.table import Table, one_line
from torchrl_fe.memory import require_memory

if TYPE_CHECKING:
    import pandas as pd

UNNAMED = "Unnamed: "  # as pandas calls a column without a name
_SAMPLE_LINES = 500
_MEMORY_PER_BYTE = 5
_MEMORY_PER_CELL = 24


def read_text(path: Path) -> Table:
    layout, frame = _parse(path)
    frame = frame.dropna(how="all")
    if frame.empty:
        raise ValueError(f"{path}: the file has no rows of numbers")
    lines = frame.index.to_numpy() + layout.rows_above_data + 1
    header = layout.header or [str(position) for position in range(layout.width)]
    names, positions = [], {}
    for position in frame.columns:
        name = header[int(position)] if int(position) < len(header) else None
        if not (name and layout.header) and frame[position].isna().all():
            continue  # left by a separator at the end of each line
        if name is None:
            raise ValueError(
                f"{path}: line {lines[frame[position].notna().argmax()]} has more cells than the header has "
                "names; name every column, and put quotes around cells that hold the separator"
            )
        name = name.removeprefix("#").strip() or f"{UNNAMED}{position}"  # numpy.savetxt adds the '#'
        names.append(name)
        positions[name] = position

    def load(name: str) -> np.ndarray:
        return frame[positions[name]].to_numpy()

    return Table(str(path), "delimited text", names, load, lines, layout.header is not None, layout.decimal)


def _parse(path: Path) -> tuple[Layout, "pd.DataFrame"]:
    import pandas as pd

    # From pandas 3.1 floats are always read exactly, and asking for it is deprecated.
    is_exact = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
    exact: dict[str, Any] = {} if is_exact else {"float_precision": "round_trip"}
    content = read_bytes(path, _MEMORY_PER_BYTE)
    try:
        with io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig") as file:
            sample = list(islice(file, _SAMPLE_LINES))
            if any("\0" in line for line in sample):
                raise UnicodeError
            layout = find_layout(sample)
            # Short rows are filled up to the widest, so the table can be far larger than the file.
            cell_count = layout.width * max(content.count(b"\n"), content.count(b"\r"))
            require_memory(_MEMORY_PER_CELL * cell_count, "cpu", str(path), "use a part of the file")
            file.seek(0)
            return layout, pd.read_csv(
                file,
                sep=layout.separator,
                decimal=layout.decimal,
                header=None,
                names=range(layout.width),
                skiprows=layout.rows_above_data,
                skip_blank_lines=False,  # so that the index counts lines
                skipinitialspace=True,
                keep_default_na=False,  # "None" may be the name of an action
                na_values=["", "nan", "NaN"],
                low_memory=False,
                **exact,
            )
    except UnicodeError:
        raise ValueError(f"{path}: the file is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except pd.errors.EmptyDataError:
        return layout, pd.DataFrame()
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path}: the table is damaged ({one_line(error)})") from None
