"""Read run folders, finished or not, for reports and for tuning."""

import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from job import read_result

# Settings that do not make a run another experiment.
INCIDENTAL = "seed run_dir resume evaluate track wandb_project_name capture_video device threads split_cores compile"
INCIDENTAL += " cuda_graphs log_frequency checkpoint_frequency eval_frequency eval_episodes"


def read_episodes(folder: Path) -> np.ndarray:
    """[episodes, 3]: step, seconds and return. A live run may be halfway through a row."""
    path = folder / "episodes.csv"
    rows = path.read_text().split("\n")[1:-1] if path.exists() else []
    return np.array([row.split(",")[:3] for row in rows], float).reshape(-1, 3)


@dataclass
class Record:
    name: str
    task: str
    seed: int
    folder: Path

    def __post_init__(self) -> None:
        try:
            self.episodes, self.result = read_episodes(self.folder), read_result(self.folder)
        except ValueError as error:
            sys.exit(f"error: {self.folder / 'episodes.csv'} is damaged: {error}")
        self.finished = self.result is not None
        self.status = "finished" if self.finished else "unfinished" if self.folder.exists() else "not started"
        last = self.episodes[-1, :2] if len(self.episodes) else (0, 0.0)
        self.steps, self.seconds = map(float, (self.result["steps"], self.result["seconds"]) if self.result else last)
        self.evaluation = (self.result or {}).get("eval_mean")
        self.training = float(self.episodes[-10:, 2].mean()) if len(self.episodes) else math.nan
        self.score = self.training if self.evaluation is None else self.evaluation


def read_runs(root: Path) -> list[Record]:
    """The runs that sweeps planned under `root`, and any other run folder there."""
    planned = {}
    for path in sorted(root.rglob("sweep.json")):
        sweep = " ".join(path.parent.relative_to(root).parts)  # two sweeps may use one name
        for folder, run in json.loads(path.read_text()).items():
            planned[path.parent / folder] = f"{sweep} {run['name']}".strip(), run["task"], run["seed"]
    others: dict[Path, dict[str, Any]] = {}
    for path in sorted(root.rglob("config.json")):
        if path.parent not in planned and not any(part.startswith(".") for part in path.relative_to(root).parts):
            try:
                config = json.loads(path.read_text())
            except ValueError as error:
                sys.exit(f"error: {path} is damaged: {error}")
            if "settings" in config:
                others[path.parent] = config["settings"]
    for folder, settings in others.items():  # runs with other settings are not seeds of one experiment
        peers = [x for x in others.values() if all(x[key] == settings[key] for key in ("exp_name", "env_id"))]
        keys = [k for k in settings if k not in INCIDENTAL.split() and any(x.get(k) != settings[k] for x in peers)]
        name = " ".join([settings["exp_name"], *(f"{key}={settings[key]}" for key in keys)])
        planned[folder] = name, settings["env_id"], settings["seed"]
    return [Record(*labels, folder) for folder, labels in planned.items()]
