"""What the tests share: short command lines, and readers of a run's output."""

import contextlib
import csv
import hashlib
import io
import json
import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(path.stem for path in (ROOT / "algos").glob("*.py"))
REFERENCES = [name for name in SCRIPTS if name != "speedrun_atari"]  # they take vector tasks, and have presets
CPU = torch.device("cpu")
SEEDED = {"derandomize": True, "deadline": None, "database": None}  # settings for Hypothesis
STAND_IN = ROOT / "tests/tools/stand_in.py"


def is_atari(script):
    return script.__name__.endswith("_atari")


def is_speedrun(script):
    return script.__name__ == "speedrun_atari"


def is_dqn(script):
    return hasattr(script, "ReplayBuffer")


def is_ddpg(script):
    return script.__name__ == "ddpg_continuous"


def off_policy(script):
    return hasattr(script.Args, "learning_starts")


def main_loss(script):
    names = {"ddpg_continuous": "qf1_loss", "sacd_rnn_pomdp": "qf_loss"}
    return names.get(script.__name__, "td_loss" if off_policy(script) else "value_loss")


def small(script):
    """Flags for a quick run on the full-sized network. One environment gives an update of 4 rows every 4 steps."""
    flags = "--device cpu --threads 1 --precision fp32 --eval-episodes 0 --num-envs 1"
    if not off_policy(script):
        return f"{flags} --num-steps 4 --update-epochs 1 --num-minibatches 1"
    flags += " --batch-size 4 --buffer-size 2000 --learning-starts 0 --train-frequency 4"
    return flags + " --gradient-steps 1" * is_dqn(script) + " --window 2 --burn-in 1" * hasattr(script.Args, "window")


def tiny(script):
    """Flags for a tiny network on a vector task: CartPole, or Pendulum for DDPG and PPO for control."""
    flags = f"{small(script)} --hidden-sizes 8" + " --preset classic" * is_atari(script)
    return flags + " --memory-size 8" * hasattr(script.Args, "memory")


def without_memory(flags):
    """SAC-discrete refuses the flags of a memory that it lacks, unless they are 0."""
    return re.sub(r"--(memory-size|window|burn-in) \d+", "", flags) + " --memory none"


def tiny_atari(script):
    if is_speedrun(script):
        return small(script).replace(" --gradient-steps 1", "") + " --n-step 1"
    return f"{small(script)} --convs 4 8 4 --hidden-sizes 8" + " --num-quantiles 3" * hasattr(script.Args, "kappa")


def counter(script, **kwargs):
    """Flags for a tiny run on the counter environment."""
    kwargs = ({"bounds": [[-1], [1]]} if is_ddpg(script) else {}) | kwargs
    return f"{tiny(script)} --env-id toy_envs:Counter-v0 --env-kwargs '{json.dumps(kwargs)}'"


def odd(script, task, **kwargs):
    """Flags for a tiny run on one of odd_tasks.py."""
    kwargs = ({"bound": 1} if is_ddpg(script) else {}) | kwargs
    return f"{tiny(script)} --env-id odd_tasks:Odd{task}-v0 --env-kwargs '{json.dumps(kwargs)}'"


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
    env = os.environ | options.pop("env", {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, script.__file__, *flags], env=env, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def start_tool(name, flags):
    """A program of benchmark_scripts/ as a real process, in a process group of its own as in a terminal."""
    command = [sys.executable, ROOT / "benchmark_scripts" / f"{name}.py", *flags.split()]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
    return subprocess.Popen(command, **options)


def run_main(program, *flags):
    with mock.patch.object(sys, "argv", [str(program), *flags]):
        runpy.run_path(str(program), run_name="__main__")


def run_here(program, flags, *more):
    """Stands in for `toolkit.machine.run`, without a process."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        run_main(program, *flags.split(), *more)
    return json.loads(out.getvalue().splitlines()[-1]) | {"peak_gib": 0}


def replay_buffer(script, size, num_envs, obs_shape, dtype=torch.float32, device=CPU):
    return script.ReplayBuffer(script.Args(buffer_size=size, num_envs=num_envs), obs_shape, dtype, device)


def started(script, args, seeds):
    """Environments that are ready for their first step."""
    envs = script.Environments(args)
    envs.start(np.array(seeds, np.int32))
    return envs


def stacked(rows):
    """SAC-discrete's rows of single environments, as one row of them all."""
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def assert_same_ppo_metrics(ours, peer):
    """Compare an update's metrics with the log of Stable-Baselines3's last one, whose value loss lacks our half."""
    log = peer.logger.name_to_value
    theirs = {"policy_loss": log["train/policy_gradient_loss"], "value_loss": log["train/value_loss"] / 2}
    theirs |= {"entropy": -log["train/entropy_loss"], "approx_kl": log["train/approx_kl"]}
    theirs |= {"clipfrac": log["train/clip_fraction"]}
    assert {name: x.item() for name, x in ours.items()} == pytest.approx(theirs, rel=1e-3, abs=1e-6)
