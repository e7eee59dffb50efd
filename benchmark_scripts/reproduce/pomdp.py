"""Steps and minutes until SAC-discrete, or sb3-contrib's RecurrentPPO, solves a task. Give each process its own core.

python benchmark_scripts/reproduce/pomdp.py solve --names cartpole_v catch_10 --runs runs/pomdp
python benchmark_scripts/reproduce/pomdp.py peer --runs runs/pomdp
python benchmark_scripts/reproduce/pomdp.py collect --runs runs/pomdp
python benchmark_scripts/reproduce/pomdp.py replay
"""

import importlib
import json
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import tyro
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

sys.path.append(str(Path(__file__).parent.parent))
from toolkit.machine import ALGOS, CORES, RESULTS, hardware
from toolkit.tables import Row, write_rows

sys.path.append(str(ALGOS))
sacd = importlib.import_module("sacd_rnn_pomdp")


class Task(NamedTuple):
    flags: str
    bar: float  # the mean return that counts as solved
    every: int  # steps between evaluations


CAPPED_CARTPOLE = """--env-id CartPole-v1 --env-kwargs {"max_episode_steps":200}"""
LANDER = "--preset fast --learning-rate 2e-3 --anneal-lr --target-entropy 0.3"
LANDER_NONE = f"""{LANDER} --total-timesteps 300000 --buffer-size 20000 --train-frequency 8 --huber 2 --num-envs 8
--initial-alpha 0.1 --hidden-sizes 128 128 --value-scale 1 --td-lambda 0"""
LANDER_V = f"""{LANDER} --total-timesteps 400000 --batch-size 12 --train-frequency 32 --huber 5 --td-lambda 0.3
--tau 0.2 --value-scale 10 --memory-size 48 --memory-span 200 --burn-in 100"""
TASKS = {
    "cartpole_v": Task("--env-id CartPole-V", 195, 500),
    "cartpole_v_none": Task("--env-id CartPole-V --memory none", 195, 500),
    "cartpole_v_fast": Task("--env-id CartPole-V --preset fast", 195, 1_000),
    "cartpole_p_fast": Task("--env-id CartPole-P --preset fast", 195, 1_000),
    "cartpole_p_none": Task("--env-id CartPole-P --preset fast --memory none", 195, 1_000),
    "cartpole_none": Task(f"{CAPPED_CARTPOLE} --memory none", 195, 500),
    "lander_none": Task(f"--env-id LunarLander-v3 --memory none {LANDER_NONE}", 200, 10_000),
    "lander_v": Task(f"--env-id LunarLander-V {LANDER_V}", 200, 10_000),
} | {
    f"catch_{n}": Task(f"""--env-id DelayedCatch --env-kwargs {{"runs":{n}}} --preset fast""", 0.98 * n, 500 * n)
    for n in (5, 10, 20, 40)
}


@dataclass
class Referee:
    """Solved means that 16 episodes reach the bar, and then 100 others that have never been played do too."""

    bar: float
    seed: int
    curve: list[tuple[int, float]] = field(default_factory=list)
    confirmed: float | None = None

    def solved(self, step: int, mean_return: Callable[[int, int], float]) -> bool:
        """`mean_return(episodes, seed)` plays the agent as it is at `step`."""
        self.curve.append((step, mean_return(16, self.seed)))
        if (
            self.curve[-1][1] >= self.bar
            and (score := mean_return(100, 1000 * self.seed + len(self.curve))) >= self.bar
        ):
            self.confirmed = score
        return self.confirmed is not None

    def save(self, path: Path, name: str, steps: int, seconds: float) -> None:
        row = {"name": name, "seed": self.seed, "solved": self.confirmed is not None, "steps": steps}
        row |= {"seconds": seconds, "score": self.curve[-1][1] if self.confirmed is None else self.confirmed}
        row |= {"best_of_16": max(score for _, score in self.curve), "hardware": hardware("cpu")}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(row))
        print(row, flush=True)


def solve_one(runs: Path, name: str, seed: int, flags: str) -> None:
    task, folder, play = TASKS[name], runs / f"{name}_{seed}", sacd.evaluate
    referee = Referee(task.bar, seed)

    def judged(args: Any, agent: Any, folder: Path, step: int, longest: int, stop: Callable) -> Row:
        def mean_return(episodes: int, seed: int) -> float:
            return play(replace(args, eval_episodes=episodes, seed=seed), agent, folder, step, longest)["eval_mean"]

        stop()
        if referee.solved(step, mean_return):
            signal.raise_signal(signal.SIGTERM)  # the script saves, as it would for a user
        return {"eval_mean": referee.curve[-1][1]}

    command = f"{task.flags} --seed {seed} --eval-frequency {task.every} --device cpu {flags} --run-dir"
    with mock.patch.object(sacd, "evaluate", judged):
        try:
            sacd.train(sacd.parse_args([*command.split(), str(folder)]))
        except SystemExit:
            if referee.confirmed is None:  # somebody else stopped it
                raise
    counters = sacd.load(folder / "checkpoint.pt")["counters"]
    referee.save(runs / f"{name}_{seed}.json", name, counters["step"], counters["seconds"])


def solve(
    runs: Path, names: tuple[str, ...] = tuple(TASKS), seeds: tuple[int, ...] = (1, 2, 3), flags: str = ""
) -> None:
    """Train on each task until it is solved or its steps run out. A run that has its result already is skipped."""
    if unknown := set(names) - TASKS.keys():
        sys.exit(f"error: no task is called {', '.join(unknown)}; choose from {', '.join(TASKS)}")
    for name in names:
        for seed in seeds:
            if not (runs / f"{name}_{seed}.json").exists():
                solve_one(runs, name, seed, flags)


def peer_one(runs: Path, seed: int, total_timesteps: int) -> None:
    def make() -> Any:
        return sacd.make_pomdp(sacd.Args(env_id="CartPole-V")).env  # without the wrapper that only ours needs

    torch.set_num_threads(CORES)
    envs = VecNormalize(make_vec_env(make, 8, seed=seed), gamma=0.98)
    network = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
    options: dict[str, Any] = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    options |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    model = RecurrentPPO("MlpLstmPolicy", envs, **options, policy_kwargs=network, seed=seed, device="cpu")
    referee, start, evaluating = Referee(195, seed), time.monotonic(), 0.0

    def mean_return(episodes: int, seed: int) -> float:
        fresh = VecNormalize(make_vec_env(make, 16, seed=10**6 + 16 * seed), training=False)
        fresh.obs_rms = envs.obs_rms
        return float(np.mean(evaluate_policy(model, fresh, episodes)[0]))

    def go_on(*_: Any) -> bool:
        nonlocal evaluating
        began = time.monotonic()
        solved = model.num_timesteps % 1024 == 8 and referee.solved(model.num_timesteps, mean_return)  # after an update
        evaluating += time.monotonic() - began
        return not solved

    model.learn(total_timesteps, go_on)
    seconds = time.monotonic() - start - evaluating
    referee.save(runs / f"cartpole_v_peer_{seed}.json", "cartpole_v_peer", model.num_timesteps, seconds)


def peer(runs: Path, seeds: tuple[int, ...] = (1, 2, 3), total_timesteps: int = 100_000) -> None:
    """RecurrentPPO on CartPole-V under the same rule, with the Zoo's CartPoleNoVel settings and a 64-unit LSTM."""
    for seed in seeds:
        peer_one(runs, seed, total_timesteps)


def collect(runs: Path, out: Path = RESULTS) -> None:
    """Gather the results in `runs` into one table."""
    if not (rows := [json.loads(path.read_text()) for path in sorted(runs.glob("*.json"))]):
        sys.exit(f"error: {runs} holds no result")
    write_rows(out / "sacd_solved.csv", rows)


def replay(steps: int = 20_000, out: Path = RESULTS) -> None:
    """Bytes that the replay's arrays take for each step of random play that they hold."""
    rows, rng = [], np.random.default_rng(1)
    for env_id in ("CartPole-V", "LunarLander-V", "DelayedCatch", "MiniGrid-LavaCrossingS9N1-v0"):
        args = sacd.Args(env_id=env_id, buffer_size=steps // 2)
        envs = sacd.Environments(args)
        buffer = sacd.SequenceReplay(args, envs.parts, torch.device("cpu"))
        with envs.start(np.ones(1, int)):
            while buffer.rows_added < steps or envs.lengths[0]:  # up to the end of an episode
                buffer.add(*envs.step(rng.integers(envs.num_actions, size=1))[0])
        observation = sum(x[0, 0].nbytes for name, x in buffer.data.items() if name.startswith("observation"))
        step = buffer.gib * 2**30 / int(buffer.data["age"].count_nonzero())
        rows.append({"env_id": env_id, "observation": observation, "step": step})
        print(rows[-1])
    write_rows(out / "sacd_replay_bytes.csv", rows)


if __name__ == "__main__":
    commands: dict[str, Any] = {"solve": solve, "peer": peer, "collect": collect, "replay": replay}
    tyro.extras.subcommand_cli_from_dict(commands, description=__doc__)
