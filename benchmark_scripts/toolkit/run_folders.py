"""Read run folders, finished or not, and sort them into experiments whose runs differ only in their seeds."""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from toolkit.job import digest, read_result
from toolkit.tables import read_series

# Settings that do not make a run another experiment.
INCIDENTAL = {"seed", "run_dir", "resume", "evaluate", "track", "wandb_project_name", "capture_video", "exp_name"}
INCIDENTAL |= {"device", "threads", "split_cores", "compile", "cuda_graphs", "env_id"}
INCIDENTAL |= {"log_frequency", "checkpoint_frequency", "eval_frequency", "eval_episodes"}


class Entry(pydantic.BaseModel):
    """A run in sweep.json."""

    name: str
    task: str
    seed: int
    script: str = ""
    flags: list[str] = []
    file: str = ""  # the name of the experiment that last listed it
    removed: bool = False  # from that file


class Settings(pydantic.BaseModel, extra="allow"):
    env_id: str
    seed: int
    exp_name: str = "runs"


class Config(pydantic.BaseModel):
    settings: Settings
    protocol: dict[str, Any] = {}


Entries, Configs = pydantic.TypeAdapter(dict[str, Entry]), pydantic.TypeAdapter(Config)


def read_json(path: Path, kind: pydantic.TypeAdapter, ours: bool) -> Any:
    """None if the file is missing, or is another program's. One that is known to be `ours` must be whole."""
    try:
        return kind.validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf")) if path.is_file() else None
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        if ours:
            sys.exit(f"error: {path} is damaged: {' '.join(map(str, [*fault['loc'], fault['msg']]))}")
        return None


def read_config(folder: Path, name: str = "config.json") -> Config | None:
    return read_json(folder / name, Configs, ours=(folder / "episodes.csv").exists())


def read_sweep(folder: Path) -> dict[str, Entry]:
    return read_json(folder / "sweep.json", Entries, ours=(folder / ".lock").exists()) or {}


def read_episodes(folder: Path) -> np.ndarray:
    """[episodes, 3]: step, seconds and return."""
    return read_series(folder / "episodes.csv", "return")


@dataclass
class Record:
    name: str
    task: str
    seed: int
    folder: Path
    left_out: str = ""  # why it does not count

    def __post_init__(self) -> None:
        self.episodes, self.result = read_episodes(self.folder), read_result(self.folder)
        self.finished = self.result is not None
        self.status = "finished" if self.finished else "unfinished" if self.folder.exists() else "not started"
        last = self.episodes[-1, :2] if len(self.episodes) else (0, 0.0)
        self.steps, self.seconds = map(float, (self.result["steps"], self.result["seconds"]) if self.result else last)
        self.evaluation, self.cut = (self.result or {}).get("eval_mean"), (self.result or {}).get("eval_cut", 0)
        self.training = sum(last_ten) / len(last_ten) if (last_ten := self.episodes[-10:, 2].tolist()) else math.nan
        self.score = self.training if self.evaluation is None else self.evaluation

        config, first = read_config(self.folder), read_config(self.folder, "config.first.json")
        self.settings = config.settings.model_dump(exclude=INCIDENTAL) if config else {}
        self.seed, self.protocol = (config.settings.seed, config.protocol) if config else (self.seed, {})
        self.stickiness = self.protocol.get("repeat_action_probability", self.protocol.get("sticky_actions"))
        if scripts := [path for name in ("script.first.py", "script.py") if (path := self.folder / name).exists()]:
            self.settings["script"] = "+".join(dict.fromkeys(map(digest, scripts)))
        if config and first and (began := first.settings.model_dump().get("total_timesteps")):
            now = self.settings.get("total_timesteps")
            self.name += f" (resumed from {began} to {now} steps)" * (began != now)


def differences(settings: list[dict[str, Any]]) -> list[str]:
    """The keys whose values are not the same throughout."""
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]


def find_runs(root: Path) -> list[Record]:
    """The runs that sweeps planned under `root`, and then any other run folder there."""
    runs, planned = {}, {}
    for path in sorted(root.rglob("sweep.json")):
        sweep = " ".join(path.parent.relative_to(root).parts)  # two sweeps may use one name
        for place, run in read_sweep(path.parent).items():
            folder, reason = path.parent / place, "no longer in the experiment's file" * run.removed
            labels = planned[repr(read_config(folder))] = f"{sweep} {run.name}".strip(), run.task, run.seed
            runs[folder] = Record(*labels, folder, reason)
    for path in sorted(root.rglob("config.json")):
        hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
        if path.parent not in runs and not hidden and (config := read_config(path.parent)):
            own = config.settings.exp_name, config.settings.env_id, config.settings.seed
            runs[path.parent] = Record(*planned.get(repr(config), own), path.parent)  # a copy keeps its original's name
    return list(runs.values())


def read_runs(root: Path) -> list[Record]:
    """Runs of one name and task get names of their own if their settings differ, and count once for each seed."""
    runs, groups = find_runs(root), defaultdict(list)
    for run in runs:
        if not run.left_out:
            groups[run.name, run.task].append(run)
    for group in groups.values():
        keys = differences([run.settings for run in group if run.settings])
        counted: dict[tuple[str, int], Record] = {}
        for run in sorted(group, key=lambda run: (not run.finished, -run.steps)):
            run.name += "".join(f" {key}={run.settings[key]}" for key in keys if key in run.settings)
            if (first := counted.setdefault((run.name, run.seed), run)) is not run:
                run.left_out = f"repeats the seed of {first.folder.relative_to(root)}"
    return runs
