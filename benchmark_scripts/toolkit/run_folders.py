"""Read run folders, finished or not, and sort them into experiments whose runs differ only in their seeds."""

import glob
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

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
    file: str = ""  # the experiment that last listed it
    removed: bool = False  # from that file


class Settings(pydantic.BaseModel, extra="allow"):
    env_id: str
    seed: int
    exp_name: str = "runs"


class Config(pydantic.BaseModel):
    settings: Settings
    protocol: dict[str, Any] = {}


class Result(pydantic.BaseModel, strict=True):
    steps: float
    seconds: float
    updates: float | None = None
    eval_mean: float | None = None
    eval_cut: int = 0


Entries, Configs = pydantic.TypeAdapter(dict[str, Entry]), pydantic.TypeAdapter(Config)


def damaged(path: Path, error: pydantic.ValidationError) -> NoReturn:
    fault = error.errors()[0]
    sys.exit(f"error: {path} is damaged: {' '.join(map(str, [*fault['loc'], fault['msg']]))}")


def read_json(path: Path, kind: pydantic.TypeAdapter, sibling: str) -> Any:
    """None if the file is missing, or is another program's. One of ours has a `sibling`, and must at least be JSON."""
    try:
        return kind.validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf")) if path.is_file() else None
    except pydantic.ValidationError as error:
        if error.errors()[0]["type"] == "json_invalid" and path.with_name(sibling).exists():
            damaged(path, error)
        return None


def read_config(folder: Path, name: str = "config.json") -> Config | None:
    return read_json(folder / name, Configs, "episodes.csv")


def read_sweep(folder: Path) -> dict[str, Entry]:
    return read_json(folder / "sweep.json", Entries, ".lock") or {}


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
        self.episodes, saved = read_episodes(self.folder), read_result(self.folder)
        self.finished = saved is not None
        self.status = "finished" if self.finished else "unfinished" if self.folder.exists() else "not started"
        steps, seconds = self.episodes[-1, :2].tolist() if len(self.episodes) else (0, 0)
        try:
            result = Result.model_validate(saved) if self.finished else Result(steps=steps, seconds=seconds)
        except pydantic.ValidationError as error:
            damaged(self.folder / "result.json", error)
        self.steps, self.seconds = result.steps, result.seconds
        self.evaluation, self.cut = result.eval_mean, result.eval_cut
        self.training = sum(last_ten) / len(last_ten) if (last_ten := self.episodes[-10:, 2].tolist()) else math.nan
        self.score = self.training if self.evaluation is None else self.evaluation
        if result.updates == 0:  # its score is that of its first weights
            self.score, self.left_out = math.nan, self.left_out or "made no update"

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
    """The keys whose values are not the same throughout.

    Runs of release 0.1.0 have no `script`. They are compared with later ones only in the settings that both have.
    """
    releases = [[each for each in settings if ("script" in each) == later] for later in (False, True)]
    known = [{key for each in release for key in each} for release in releases]
    found = []
    for key in dict.fromkeys(key for each in settings for key in each):
        values = [
            each.get(key) for keys, release in zip(known, releases, strict=True) if key in keys for each in release
        ]
        if any(value != values[0] for value in values[1:]):
            found.append(key)
    return found


def below(root: Path, name: str) -> list[Path]:
    """The folders that hold a file of this name, through links, but for hidden ones."""
    return sorted((root / path).parent for path in glob.glob(f"**/{name}", root_dir=root, recursive=True))


def planned_runs(root: Path) -> Iterator[tuple[Path, str, Entry]]:
    """The folder, name and entry of each run under `root` that a sweep planned, also a sweep that `root` is part of."""
    for out in below(root, "sweep.json"):
        sweep = " ".join(out.relative_to(root).parts)  # two sweeps may use one name
        yield from ((out / place, f"{sweep} {run.name}".strip(), run) for place, run in read_sweep(out).items())
    for out in (inside := root.resolve()).parents[:3]:
        for place, run in read_sweep(out).items():
            if (out / place).is_relative_to(inside):
                yield root / (out / place).relative_to(inside), run.name, run


def find_runs(root: Path) -> list[Record]:
    """The runs that sweeps planned under `root`, and then any other run folder there."""
    runs, planned = {}, {}
    for folder, name, run in planned_runs(root):
        labels = planned[repr(read_config(folder))] = name, run.task, run.seed
        runs[folder] = Record(*labels, folder, "no longer in the experiment's file" * run.removed)
    for folder in below(root, "config.json"):
        if folder not in runs and (config := read_config(folder)):
            own = config.settings.exp_name, config.settings.env_id, config.settings.seed
            runs[folder] = Record(*planned.get(repr(config), own), folder)  # a copy keeps its original's name
    return list(runs.values())


def read_runs(root: Path) -> list[Record]:
    """Runs of one name and task get names of their own if their settings differ, and count once for each seed."""
    runs, groups, keys = find_runs(root), defaultdict(list), defaultdict[str, dict](dict)
    for run in runs:
        if not run.left_out:
            groups[run.name, run.task].append(run)
    for (name, _), group in groups.items():  # a name is split in the same way on every task
        keys[name] |= dict.fromkeys(differences([run.settings for run in group if run.settings]))
    for (name, _), group in groups.items():
        counted: dict[tuple[str, int], Record] = {}
        for run in sorted(group, key=lambda run: (not run.finished, -run.steps)):
            run.name += "".join(f" {key}={run.settings[key]}" for key in keys[name] if key in run.settings)
            if (first := counted.setdefault((run.name, run.seed), run)) is not run:
                run.left_out = f"repeats the seed of {first.folder.relative_to(root)}"
    return runs
