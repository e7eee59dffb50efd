"""What the tests share: short command lines, and readers of a run's output."""

import csv
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(path.stem for path in (ROOT / "algos").glob("*.py"))
CPU = torch.device("cpu")


def has_replay(script):
    return hasattr(script, "ReplayBuffer")


def main_loss(script):
    return "td_loss" if has_replay(script) else "value_loss"


def small(script):
    """Flags for a quick run on the full-sized network. One environment gives an update of 4 rows every 4 steps."""
    flags = "--device cpu --threads 1 --precision fp32 --eval-episodes 0 --num-envs 1"
    if has_replay(script):
        return f"{flags} --batch-size 4 --buffer-size 2000 --learning-starts 0 --train-frequency 4 --gradient-steps 1"
    return f"{flags} --num-steps 4 --update-epochs 1 --num-minibatches 1"


def tiny(script):
    return f"{small(script)} --preset classic --hidden-sizes 8"


def tiny_atari(script):
    return f"{small(script)} --convs 4 8 4 --hidden-sizes 8" + " --num-quantiles 3" * hasattr(script.Args, "kappa")


def counter(script, **kwargs):
    """Flags for a tiny run on the counter environment."""
    return f"{tiny(script)} --env-id toy_envs:Counter-v0 --env-kwargs '{json.dumps(kwargs)}'"


def table(folder, name):
    with open(Path(folder, f"{name}.csv")) as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def column(folder, name, key):
    return [row[key] for row in table(folder, name)]


def checkpoint(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def weight_hash(folder):
    """Of the networks and the optimiser's moments."""
    agent = checkpoint(folder)["agent"]
    groups = [agent["online"], agent.get("target", {}), *agent["optimizer"]["state"].values()]
    return hashlib.sha256(b"".join(x.numpy().tobytes() for group in groups for x in group.values())).hexdigest()


def held(buffer, n_step=1, gamma=1.0):
    """Every transition that the replay can sample, oldest first."""
    return buffer.gather(torch.arange(len(buffer) - (n_step - 1) * buffer.num_envs), n_step, gamma)


def start(script, flags, **options):
    """The script as a real process, which can import toy_envs. `flags` is a list of words."""
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | options.pop("env", {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, script.__file__, *flags], env=env, **options)
