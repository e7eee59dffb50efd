"""Train sb3-contrib's QR-DQN on CartPole at the settings of `--preset classic`, and print each seed's score as CSV."""

import torch
import tyro
from sb3_contrib import QRDQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def main(seeds: tuple[int, ...] = (1, 2, 3, 4, 5), total_timesteps: int = 50_000, eval_episodes: int = 100) -> None:
    """A score is the mean return of the final greedy policy."""
    torch.set_num_threads(1)
    print("seed,evaluation")
    for seed in seeds:
        model = QRDQN(
            "MlpPolicy",
            "CartPole-v1",
            learning_rate=2.3e-3,
            buffer_size=100_000,
            batch_size=64,
            learning_starts=1_000,
            train_freq=256,
            gradient_steps=128,
            target_update_interval=10,  # once between bursts of updates, like our 256
            exploration_fraction=0.16,
            exploration_final_eps=0.04,
            policy_kwargs={"net_arch": [256, 256], "n_quantiles": 10},
            device="cpu",
            seed=seed,
        ).learn(total_timesteps)
        mean, _ = evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=1000 * seed), eval_episodes)
        print(f"{seed},{mean:.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
