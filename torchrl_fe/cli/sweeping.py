"""Carries out a config with a `[sweep]`: each of its points, then their table and their figure."""

import functools
import json
import random
import time
from pathlib import Path
from typing import Any

import torch

from torchrl_fe.cli.config import Config, ConfigFile, Point
from torchrl_fe.cli.experiment import describe_machine
from torchrl_fe.cli.run_outputs import RECORD_FILE, checkpoint_path
from torchrl_fe.cli.run_sources import Subject, crc_of_file, data_of, learn, open_subject, text_key
from torchrl_fe.cli.scoring import score
from torchrl_fe.cli.sweep_outputs import SweepFiles
from torchrl_fe.methods.held_out import estimate_return
from torchrl_fe.policies.base import Policy
from torchrl_fe.support.archives import checksum
from torchrl_fe.support.checkpoints import Checkpoint
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.outputs import replacing
from torchrl_fe.support.progress import counted
from torchrl_fe.support.ranks import Ranks
from torchrl_fe.version import __version__

Row = dict[str, Any]

_FROM_THE_REPORT = ("gain", "safe_share", "verdict", "coverage", "vertices", "accuracy_reached")


def run_sweep(study: ConfigFile, folder: Path, out: Path, device: torch.device, group: Any) -> dict[str, Any]:
    """Ranks share the points that are not yet done. Only rank 0 writes the results, and returns their record."""
    ranks = Ranks(group)
    files = SweepFiles(out)
    if ranks.rank == 0:
        files.require_room()
    crc_of = functools.cache(crc_of_file)
    keys = [text_key(point.config, folder, crc_of) + _key_of(point.config, device) for point in study.points]
    places = [out / "points" / f"{key}.json" for key in keys]
    rows = _joined(
        ranks.from_each({number: _saved(place) for number, place in enumerate(places) if place.is_file()})
    )
    waiting = [number for number in range(len(places)) if number not in rows]
    random.Random(0).shuffle(waiting)  # or one rank might get all the largest
    own = waiting[ranks.rank :: ranks.size]
    done = {
        own[i]: _run(study.points[own[i]], folder, places[own[i]], device)
        for i in counted("Sweeping", len(own))
    }
    rows |= _joined(ranks.from_each(done))
    if ranks.rank != 0:
        return {}
    table = [point.values | rows[number] for number, point in enumerate(study.points)]
    record = {"settings": study.stated, **describe_machine(device), "points": len(table)}
    record |= {"resumed": len(table) - len(waiting), "failed": sum("error" in row for row in table)}
    return files.write(study, table, record)


def _joined(parts: list[dict[int, Row]]) -> dict[int, Row]:
    return {number: row for part in parts for number, row in part.items()}


def _key_of(config: Config, device: torch.device) -> str:
    """Changes with what a point's result depends on besides its learning. A default that is stated may count."""
    stated = config.evaluation.model_dump_json(exclude_unset=True)
    return checksum({}, __version__ + device.type + stated)


def _saved(place: Path) -> Row:
    if not RECORD_FILE.is_in(place):
        raise ValueError(f"{place} has been edited since its point was run; delete it")
    return json.loads(place.read_bytes())["results"]


def _run(point: Point, folder: Path, place: Path, device: torch.device) -> Row:
    """A point that fails loses no other, and is tried again the next time."""
    config = point.config
    checkpoint = Checkpoint(checkpoint_path(place.parent, place.stem), config.checkpoint_seconds)
    try:
        subject = open_subject(config, folder, device)
        started = time.perf_counter()
        policy = learn(config, subject, checkpoint=checkpoint)
        seconds = time.perf_counter() - started
        row = _results(config, subject, policy.obeying(subject.allowed)) | {"seconds": seconds}
    except (ValueError, OSError, NotConverged) as error:
        return {"error": " ".join(str(error).split())}
    with replacing(place, RECORD_FILE) as draft:
        draft.write_text(
            json.dumps({"point": point.values, "results": row}, indent=2) + "\n", encoding="utf-8"
        )
    Path(checkpoint.path).unlink(missing_ok=True)
    return _saved(place)


def _results(config: Config, subject: Subject, policy: Policy) -> Row:
    results = score(config, subject, policy, None)[0]
    if not results and config.source.log is not None:
        options: Any = {"periods": subject.options.get("periods"), "reward": subject.options.get("reward")}
        results = {
            "estimated_return": estimate_return(data_of(config, subject), policy=policy, **options).mean
        }
    return results | {name: policy.report[name] for name in _FROM_THE_REPORT if name in policy.report}
