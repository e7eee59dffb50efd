"""A script's peer in Stable-Baselines3, sb3-contrib or SBX, with the script's settings.

As a program it trains one, and prints its steps a second as JSON. speed.py and waits.py run it so.
"""

import json
import time
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
import tyro
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

Library = Literal["stable_baselines3", "sbx"]


def environments(args: Any) -> Any:
    if "NoFrameskip" in args.env_id:
        import_module("ale_py")
        return VecFrameStack(make_atari_env(args.env_id, args.num_envs, args.seed, env_kwargs=args.env_kwargs), 4)
    envs = make_vec_env(args.env_id, args.num_envs, args.seed)
    scaled: Any = {f"norm_{name}": getattr(args, f"normalize_{name}", False) for name in ("obs", "reward")}
    return VecNormalize(envs, **scaled, gamma=args.gamma) if any(scaled.values()) else envs


def on_policy(args: Any) -> dict[str, Any]:
    options = {"n_steps": args.num_steps, "batch_size": args.num_steps * args.num_envs // args.num_minibatches}
    options |= {"n_epochs": args.update_epochs, "gae_lambda": args.gae_lambda, "ent_coef": args.ent_coef}
    options |= {"clip_range": args.clip_coef, "clip_range_vf": args.clip_coef if args.clip_vloss else None}
    return options | {"vf_coef": args.vf_coef / 2}  # our value loss is half the squared error


def off_policy(args: Any) -> dict[str, Any]:
    """The peer counts its period in steps of all environments together."""
    period, burst = args.train_frequency, getattr(args, "gradient_steps", 1)
    options = {"train_freq": max(1, period // args.num_envs), "gradient_steps": burst * max(1, args.num_envs // period)}
    options |= {name: getattr(args, name) for name in ("buffer_size", "batch_size", "learning_starts")}
    if args.algorithm == "ddpg_continuous":
        return options | {"tau": args.tau, "action_noise": NormalActionNoise(np.zeros(1), args.exploration_noise)}
    options |= {"exploration_fraction": args.exploration_fraction or 1e-9, "exploration_final_eps": args.end_e}
    return options | {"target_update_interval": args.target_network_frequency}


def peer_of(args: Any, library: Library = "stable_baselines3") -> Any:
    """Its loss, gradient clipping and Adam's epsilon stay its own."""
    name, atari = args.algorithm.split("_")[0].upper(), "NoFrameskip" in args.env_id
    options = on_policy(args) if name == "PPO" else off_policy(args)
    network: dict[str, Any] = {} if atari else {"net_arch": list(args.hidden_sizes)}  # on Atari, the paper's
    network |= {"n_quantiles": args.num_quantiles} if name == "QRDQN" else {}
    falls = getattr(args, "anneal_lr", False)
    options["learning_rate"] = lambda left: args.learning_rate * (left if falls else 1)
    options |= {"gamma": args.gamma, "seed": args.seed, "device": args.device, "policy_kwargs": network}
    kind = getattr(import_module("sb3_contrib" if name == "QRDQN" else library), name)
    return kind("CnnPolicy" if atari else "MlpPolicy", environments(args), **options)


def updates_of(model: Any) -> int:
    """As the optimiser counted them."""
    if state := getattr(policy := model.policy, "qf_state", getattr(policy, "actor_state", None)):  # SBX's
        return int(state.step)
    optimizer = getattr(model, "critic", policy).optimizer
    return max((int(state["step"]) for state in optimizer.state.values()), default=0)


def main(settings: str, /, timed_steps: int, library: Library = "stable_baselines3") -> None:
    """`settings` are a script's, as JSON. Only the last `timed_steps` are timed."""
    args = SimpleNamespace(**json.loads(settings))
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.allow_tf32 = False  # as in the scripts
    model = peer_of(args, library).learn(args.total_timesteps - timed_steps)
    before, start = updates_of(model), time.monotonic()
    updates = updates_of(model.learn(timed_steps, reset_num_timesteps=False)) - before
    print(json.dumps({"steps_per_second": timed_steps / (time.monotonic() - start), "updates": updates}))


if __name__ == "__main__":
    tyro.cli(main)
