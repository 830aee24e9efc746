"""The files of a sweep: its table, its figure and its record."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any

from torchrl_fe.cli.config import ConfigFile
from torchrl_fe.cli.output import as_json
from torchrl_fe.cli.run_outputs import RECORD_FILE
from torchrl_fe.plots.figures import PICTURE_FILE, save_figure
from torchrl_fe.plots.sweep import plot_sweep
from torchrl_fe.support.outputs import FileKind, publish, require_writable, workspace
from torchrl_fe.support.text import csv_line

_TABLE, _FIGURE, _RECORD = "results.csv", "results.png", "sweep.json"
_WORTH_DRAWING = ("loss", "gain", "mean_return", "estimated_return", "safe_share", "seconds")


@dataclasses.dataclass(frozen=True)
class SweepFiles:
    """A table has no room for a seal, so the record holds its checksum."""

    out: Path

    @property
    def _kinds(self) -> dict[str, FileKind]:
        table = FileKind("a table of results", ".csv".__eq__, ".csv", self._is_our_table)
        return {_FIGURE: PICTURE_FILE, _RECORD: RECORD_FILE, _TABLE: table}

    def _known_tables(self) -> list[int]:
        record = self.out / _RECORD
        return (
            json.loads(record.read_bytes())["tables"]
            if record.is_file() and RECORD_FILE.is_in(record)
            else []
        )

    def _is_our_table(self, path: Path) -> bool:
        return zlib.crc32(path.read_bytes()) in self._known_tables()

    def require_room(self) -> dict[str, Path]:
        """Refuse a folder in which one of the names is taken by something else."""
        return {name: require_writable(self.out / name, kind) for name, kind in self._kinds.items()}

    def write(self, study: ConfigFile, rows: list[dict[str, Any]], record: dict[str, Any]) -> dict[str, Any]:
        """Gives the record, with the names of the files."""
        targets = self.require_room()
        columns = sorted(dict.fromkeys(name for row in rows for name in row), key="error".__eq__)
        if not any("error" not in row for row in rows):
            raise ValueError(f"every point of the sweep failed; the first with: {rows[0]['error']}")
        plot = study.points[0].config.plot
        drawn = plot.y or next(name for name in _WORTH_DRAWING if name in columns)
        if drawn not in columns:
            raise ValueError(f"plot.y is {drawn!r}; use one of {', '.join(columns)}. The points are kept")
        with workspace(self.out) as drafts:
            lines = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
            (drafts / _TABLE).write_text("".join(csv_line(line) + "\n" for line in lines), encoding="utf-8")
            save_figure(plot_sweep(rows, study.swept, plot.x, drawn), drafts / _FIGURE)
            # The table comes last, so after a kill the record knows whichever one is there.
            tables = [path for path in (drafts / _TABLE, targets[_TABLE]) if path.exists()]
            record |= {"files": [str(self.out / name) for name in targets]}
            text = as_json(record | {"tables": [zlib.crc32(path.read_bytes()) for path in tables]})
            (drafts / _RECORD).write_text(text + "\n", encoding="utf-8")
            RECORD_FILE.seal(drafts / _RECORD)
            for name, target in targets.items():
                publish(drafts / name, target)
        return record


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value
