"""Repeat classic_control.toml's runs in Stable-Baselines3 or sb3-contrib, and print their scores as CSV.

python benchmark_scripts/classic_peer.py --tasks CartPole-v1 --names QR-DQN
"""

import sys
from typing import Any, Literal

import torch
import tyro
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from toolkit import experiment
from toolkit.machine import HOME

FILE = HOME / "experiments/classic_control.toml"


def peer_of(args: Any) -> DQN | QRDQN:
    """The peer with a script's settings. Its loss, gradient clipping and Adam's epsilon stay its own."""
    options: dict[str, Any] = {
        "learning_rate": lambda left: args.learning_rate * (left if args.anneal_lr else 1),
        "buffer_size": args.buffer_size,
        "batch_size": args.batch_size,
        "learning_starts": args.learning_starts,
        "gamma": args.gamma,
        "train_freq": args.train_frequency,
        "gradient_steps": args.gradient_steps,
        "target_update_interval": args.target_network_frequency,
        "exploration_fraction": args.exploration_fraction,
        "exploration_final_eps": args.end_e,
        "policy_kwargs": {"net_arch": list(args.hidden_sizes)},
        "device": "cpu",
        "seed": args.seed,
    }
    if args.algorithm == "dqn_atari":
        return DQN("MlpPolicy", args.env_id, **options)
    options["policy_kwargs"]["n_quantiles"] = args.num_quantiles
    return QRDQN("MlpPolicy", args.env_id, **options)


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
            args = experiment.import_script(run.script).parse_args([*run.flags, *flags.split(), "--seed", str(seed)])
            model = peer_of(args).learn(args.total_timesteps)
            mean, _ = evaluate_policy(model, make_vec_env(run.task, 10, seed=1000 * seed), args.eval_episodes)
            print(f"{run.name},{run.task},{seed},{model.num_timesteps},{mean:.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
