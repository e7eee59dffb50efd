"""Repeat classic_control.toml's runs in Stable-Baselines3 or sb3-contrib, and print their scores as CSV.

python benchmark_scripts/reproduce/classic_peer.py --tasks CartPole-v1 --names QR-DQN
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
import tyro
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

sys.path.append(str(Path(__file__).parent.parent))
from peers import peer_of
from toolkit import experiment
from toolkit.machine import HOME
from toolkit.scripts import import_script

FILE = HOME / "experiments/classic_control.toml"


def main(
    tasks: tuple[str, ...] = ("CartPole-v1",),
    names: tuple[Literal["DQN", "QR-DQN"], ...] = ("DQN", "QR-DQN"),
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5),
    flags: str = "",
) -> None:
    """A score is the mean return of the final greedy policy. `flags` follow the file's, and are the scripts'."""
    torch.set_num_threads(1)
    runs = {(run.name, run.task): run for run in experiment.plan(experiment.read(FILE, experiment.Experiment), FILE)}
    if unknown := set(tasks) - {task for _, task in runs}:
        sys.exit(f"error: {FILE.name} has no runs on {', '.join(sorted(unknown))}")
    print("name,task,seed,steps,evaluation")
    for run in (runs[name, task] for task in tasks for name in names):
        for seed in seeds:
            args = import_script(run.script).parse_args([*run.flags, *flags.split(), "--seed", str(seed)])
            model = peer_of(replace(args, device="cpu")).learn(args.total_timesteps)
            mean, _ = evaluate_policy(model, make_vec_env(run.task, 10, seed=1000 * seed), args.eval_episodes)
            print(f"{run.name},{run.task},{seed},{model.num_timesteps},{mean:.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
