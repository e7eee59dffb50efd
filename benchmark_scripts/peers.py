"""Train a script's peer at the reference settings, and print its steps a second as JSON. speed.py runs this."""

import json
import time
from typing import Any, Literal

import ale_py
import gymnasium as gym
import numpy as np
import torch
import tyro
from sb3_contrib import QRDQN
from stable_baselines3 import DDPG, DQN, PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize


def main(
    algorithm: Literal["qrdqn", "dqn", "ppo", "control", "ddpg"],
    total_timesteps: int,
    timed_steps: int,
    threads: int,
    device: str,
    num_envs: int,
    learning_starts: int = 0,
    buffer_size: int = 100_000,
    num_steps: int = 128,
    num_minibatches: int = 4,
    env_id: str | None = None,
) -> None:
    """Only the last `timed_steps` are timed. Epsilon is at its final 0.01, as it is for most of a full run."""
    gym.register_envs(ale_py)
    torch.set_num_threads(threads)
    options: dict[str, Any] = {"device": device, "seed": 1}
    if algorithm not in ("ddpg", "control"):
        env = VecFrameStack(make_atari_env(env_id or "PongNoFrameskip-v4", num_envs, seed=1), 4)
        options |= {"policy": "CnnPolicy", "env": env}
    model: PPO | DQN | QRDQN | DDPG
    if algorithm == "ddpg":
        options |= {"buffer_size": buffer_size, "learning_starts": learning_starts, "gradient_steps": num_envs}
        options |= {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1)), "learning_rate": 3e-4}
        options |= {"policy_kwargs": {"net_arch": [256, 256]}}
        model = DDPG("MlpPolicy", make_vec_env(env_id or "Pendulum-v1", num_envs), **options)
    elif algorithm == "control":
        options |= {"n_steps": num_steps, "batch_size": num_steps * num_envs // num_minibatches}
        envs = VecNormalize(make_vec_env(env_id or "Pendulum-v1", num_envs))
        model = PPO("MlpPolicy", envs, **options, clip_range_vf=0.2, vf_coef=0.25)
    elif algorithm == "ppo":
        options |= {
            "learning_rate": 2.5e-4,
            "n_steps": num_steps,
            "batch_size": num_steps * num_envs // num_minibatches,
            "n_epochs": 4,
        }
        model = PPO(**options, clip_range=0.1, clip_range_vf=0.1, ent_coef=0.01, vf_coef=0.25)
    else:
        options |= {"buffer_size": buffer_size, "learning_starts": learning_starts}
        options |= {"exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
        options |= {"train_freq": max(1, 4 // num_envs), "gradient_steps": max(1, num_envs // 4)}  # in vector steps
        model = DQN(**options, target_update_interval=1000) if algorithm == "dqn" else QRDQN(**options)
    model.learn(total_timesteps - timed_steps)
    updates, start = [], time.monotonic()
    optimizer = model.actor.optimizer if isinstance(model, DDPG) else model.policy.optimizer
    optimizer.register_step_post_hook(lambda *_: updates.append(1))
    model.learn(timed_steps, reset_num_timesteps=False)
    print(json.dumps({"steps_per_second": timed_steps / (time.monotonic() - start), "updates": len(updates)}))


if __name__ == "__main__":
    tyro.cli(main)
