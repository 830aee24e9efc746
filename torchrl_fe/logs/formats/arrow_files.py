"""Parquet and Arrow files, whose columns may hold lists and structs."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_fe.logs.formats.buffers import with_a_row_for_each_step
from torchrl_fe.logs.formats.frames import as_cells
from torchrl_fe.logs.formats.stored import Arrays, Refusal, Stored, in_memory, reading, stored_table
from torchrl_fe.logs.table import LogTable


def read_parquet(path: Path) -> LogTable:
    """A column for each field, with structs laid flat."""
    return stored_table(str(path), "Parquet", parquet_arrays(path))


def read_imitation_folder(path: Path) -> LogTable:
    """As imitation saves since 0.4: a Hugging Face dataset, with a row for each episode in streams of Arrow."""
    import pyarrow as pa

    with reading(f"{path}: the dataset"):
        names = [
            Path(each["filename"]).name
            for each in json.loads((path / "state.json").read_bytes())["_data_files"]
        ]
        episodes = pa.concat_tables(
            pa.ipc.open_stream((path / name).read_bytes()).read_all() for name in names
        )
        episodes.validate(full=True)
        if not {"obs", "acts", "terminal"} <= set(episodes.column_names):
            raise Refusal("lacks imitation's 'obs', 'acts' or 'terminal'; save its steps as Parquet")
        steps = {
            name: episodes[name].combine_chunks()
            for name in ("obs", "acts", "rews")
            if name in episodes.column_names
        }
        columns = {name: _cells(column.flatten()) for name, column in steps.items()}
        columns["indices"] = steps["acts"].value_lengths().to_numpy().cumsum()[:-1]
        columns["terminal"] = episodes["terminal"].to_numpy()
    return with_a_row_for_each_step(
        stored_table(str(path), "Arrow", {name: in_memory(each) for name, each in columns.items()})
    )


def parquet_arrays(path: Path) -> Arrays:
    """The columns of a Parquet file, each read when it is asked for."""
    import pyarrow.parquet as pq

    with reading(f"{path}: the Parquet file"), path.open("rb") as file:
        parquet = pq.ParquetFile(file)
        metadata = parquet.metadata
        schema = parquet.schema_arrow
        leaves = [parquet.schema.column(i) for i in range(metadata.num_columns)]
        # Words stay indices, since one long word on every row would otherwise be written out each time.
        words = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
        sizes: dict[str, int] = {}
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for i, leaf in enumerate(leaves):
                chunk = group.column(i)
                size = max(8, leaf.length) * max(chunk.num_values, group.num_rows)
                sizes[leaf.path] = sizes.get(leaf.path, 0) + max(size, chunk.total_uncompressed_size)

    def read(name: str) -> Any:
        with path.open("rb") as file:
            options = {"metadata": metadata, "read_dictionary": words, "page_checksum_verification": True}
            return pq.ParquetFile(file, **options).read([name], use_threads=False)

    def declared(name: str) -> int:
        return sum(size for leaf, size in sizes.items() if f"{leaf}.".startswith(f"{name}."))

    return _arrays(schema, read, declared)


def arrow_arrays(path: Path) -> Arrays:
    """The columns of an Arrow IPC file, each read when it is asked for."""
    import pyarrow as pa

    def read(name: str) -> Any:
        with pa.memory_map(str(path)) as file:
            table = pa.ipc.open_file(file).read_all()
        table.validate(full=True)  # the format is used in place, so damaged offsets would be followed
        return table

    with reading(f"{path}: the Arrow file"), pa.memory_map(str(path)) as file:
        return _arrays(pa.ipc.open_file(file).schema, read, lambda name: path.stat().st_size)


def _arrays(schema: Any, read: Callable[[str], Any], size: Callable[[str], int]) -> Arrays:
    def cells(route: tuple[str, ...]) -> np.ndarray:
        if schema.names.count(route[0]) > 1:
            raise Refusal("is one of several with that name; rename or remove all but one")
        column = read(route[0]).column(route[0]).combine_chunks()
        for name in route[1:]:
            column = column.flatten()[column.type.get_field_index(name)]
        return _cells(column)

    return {"/".join(route): Stored(size(route[0]), partial(cells, route)) for route in _routes(schema)}


def _routes(fields: Iterable[Any]) -> Iterator[tuple[str, ...]]:
    """The names that lead to each column, through any structs."""
    import pyarrow as pa

    for field in fields:
        for rest in _routes(field.type) if pa.types.is_struct(field.type) else [()]:
            yield (field.name, *rest)


def _cells(column: Any) -> np.ndarray:
    if hasattr(column, "value_lengths") and not column.null_count:  # full lists need no Python objects
        lengths = column.value_lengths().unique()
        values = column.flatten().to_numpy(zero_copy_only=False)
        if len(lengths) == 1 and values.dtype.kind in "biuf":
            return values.reshape(len(column), -1)
    return as_cells(column.to_pandas())
