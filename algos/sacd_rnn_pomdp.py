# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13,<3", "gymnasium>=1.4,<2", "numpy>=2", "tyro>=1.0.17,<2", "tensorboard>=2.20",
#     "tqdm>=4.66", "filelock"]
# ///
"""Recurrent SAC-discrete (Christodoulou, arXiv 1910.07207), with the memory of Ni et al. (arXiv 2110.05038).

    V(h) = sum_a pi(a|h) * (min_i Q_i(h, a) - alpha * log pi(a|h)), where h is the episode so far
    the critics regress on r + gamma * V_target(h'), and the actor maximises V(h)

    python sacd_rnn_pomdp.py --env-id CartPole-V
    python sacd_rnn_pomdp.py --preset fast --env-id DelayedCatch --env-kwargs '{"runs": 10}' --run-dir runs/catch
    python sacd_rnn_pomdp.py --evaluate runs/catch --capture-video

Departures from the papers: the actor, critics and temperature take their steps together from one forward pass, and
an episode longer than --window is learnt from in pieces. The memory sees asinh of the reward.

Shapes: T steps, B windows in a batch, E environments, A actions, F features.
"""

import argparse
import copy
import ctypes
import importlib.util
import io
import json
import math
import os
import platform
import random
import re
import shlex
import signal
import subprocess
import sys
import time
import traceback
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, BinaryIO, ClassVar, Literal, NamedTuple, NoReturn

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

FORMAT_VERSION = 1


class UsageError(Exception):
    """A mistake that the user can mend: `main` prints it as one line."""


def parse_count(words: list[str]) -> int:
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(float(words[0]))


Spec = tyro.constructors.PrimitiveConstructorSpec
Count = Annotated[int, Spec(1, "INT", parse_count, lambda n: isinstance(n, int), lambda n: [str(n)])]  # accepts 1e6
Json = Annotated[Any, Spec(1, "JSON", lambda words: json.loads(words[0]), lambda _: True, lambda x: [json.dumps(x)])]

# fmt: off
LANDER = {"total_timesteps": 205_000, "learning_starts": 5_000, "train_frequency": 5, "gamma": 0.99,
          "target_entropy": 0.5}
LONG = {"learning_rate": 2e-3, "default_windows": 12, "train_frequency": 32, "value_scale": 10.0}  # for long episodes
FAST_LANDER = LONG | {"total_timesteps": 400_000, "td_lambda": 0.3, "tau": 0.2, "huber": 5.0, "final_entropy": 0.1,
                      "obs_scale": 4.0, "memory_size": 48, "memory_span": 200, "burn_in": 100, "anneal_lr": True}
BY_TASK: dict[tuple[str, str], dict[str, Any]] = {
    ("reference", "LunarLander-V"): LANDER,
    ("reference", "LunarLander-P"): LANDER,
    ("reference", "CartPole-v1"): {"total_timesteps": 101_000, "gamma": 0.99},
    ("reference", "LunarLander-v3"): {"total_timesteps": 505_000, "learning_starts": 5_000, "gamma": 0.99},
    ("reference", "DelayedCatch"): {"total_timesteps": 400_000, "learning_starts": 345, "train_frequency": 4,
                                    "gamma": 0.99, "alpha": 0.1, "embedding_size": 100},
    ("fast", "LunarLander-V"): FAST_LANDER,
    ("fast", "LunarLander-P"): FAST_LANDER,
    # A small replay forgets the early crashes, which otherwise keep the lander hovering.
    ("fast", "LunarLander-v3"): {"total_timesteps": 300_000, "buffer_size": 20_000, "train_frequency": 8,
                                 "learning_rate": 2e-3, "anneal_lr": True, "muon": False, "huber": 2.0,
                                 "initial_alpha": 0.1, "final_entropy": 0.1, "hidden_sizes": (128, 128),
                                 "value_scale": 1.0, "obs_scale": 2.0, "num_envs": 8},
    ("fast", "DelayedCatch"): LONG | {"total_timesteps": 1_000_000, "gamma": 0.997, "td_lambda": 0.95, "alpha": 0.02,
                                      "memory_span": 1_000, "value_scale": 3.0, "hidden_sizes": (64,),
                                      "layer_norm": False, "window": 300, "train_frequency": 16, "learning_rate": 3e-3},
}
# fmt: on


@dataclass(frozen=True)
class Args:
    """Train, resume or evaluate SAC-discrete. A step is one action in one environment; periods count all of them."""

    algorithm: ClassVar[str] = "sacd_rnn_pomdp"  # a checkpoint opens only in a script of the same algorithm
    by_task: ClassVar[dict[tuple[str, str], dict[str, Any]]] = BY_TASK  # (preset, env id): the defaults that differ

    total_timesteps: Count = 11_000  # steps to train for
    learning_rate: float = 3e-4  # Adam's step size, for the actor, the critics and the temperature
    anneal_lr: bool = False  # lower the learning rate linearly to 0 at the last step
    muon: bool = False  # train the hidden and recurrent weights with Muon, at the same rate, and the rest with Adam
    gamma: float = 0.9  # discount per step
    td_lambda: float = 0.0  # weight per step of later TD errors in a window; 0 is the one-step target
    huber: float | None = None  # a TD error beyond this, in units of return, counts linearly; None is the squared error
    tau: float = 0.005  # share of the way that the target critic moves to the critic in each update
    alpha: float | None = None  # a fixed temperature, in reward per nat; None tunes it to --target-entropy
    initial_alpha: float = 1.0  # where a tuned temperature starts, in reward per nat
    target_entropy: float = 0.7  # what a tuned temperature aims for, as a share of log(actions)
    final_entropy: float | None = None  # that share falls linearly to this one at the last step; None keeps it
    memory: Literal["lstm", "gru", "none"] = "lstm"  # none sees only the current observation
    memory_size: Count = 128  # units of the recurrent layer
    memory_span: Count = 0  # the recurrent units start out remembering from 1 to this many steps; 0 has no such start
    shared_memory: bool = False  # the actor reads the critic's features, and has no recurrent layer of its own
    window: Count = 300  # most steps of an episode that are learnt from in one piece
    burn_in: Count = 40  # steps before a window that only fill the memory
    buffer_size: Count = 1_000_000  # observations in the replay
    batch_size: Count | None = None  # windows per update; None is --default-windows, or 256 with --memory none
    default_windows: Count = 32  # where presets set the batch, so that --memory none keeps its 256 transitions
    learning_starts: Count = 1_000  # steps of random play before the first update
    train_frequency: Count = 1  # steps between updates
    convs: tuple[tuple[int, int, int], ...] = ((8, 2, 1), (16, 2, 1))  # channels, kernel, stride; leave empty for none
    embedding_size: Count = 32  # units of each embedding of the observation
    hidden_sizes: tuple[int, ...] = (128, 128)  # units of each hidden layer of a head
    layer_norm: bool = False  # LayerNorm after each hidden layer of a head
    dueling: bool = False  # separate value and advantage outputs
    value_scale: float = 1.0  # units of return for each unit of the critics' output (with --dueling, of the value's)
    obs_scale: float = 1.0  # factor on the observation

    env_id: str = "CartPole-V"  # CartPole-V, -P, LunarLander-V, -P, DelayedCatch, a Gymnasium id, or module:Id
    env_kwargs: Json = field(default_factory=dict)  # JSON object for gym.make
    num_envs: Count = 1  # environments that step together

    preset: Literal["reference", "fast"] = "reference"  # defaults that other flags override
    seed: Count = 1  # governs weights, exploration, sampling and environments
    exp_name: str = algorithm  # part of the default run folder's name
    run_dir: str | None = None  # a new or empty folder for the run; None makes one under runs/
    resume: str | None = None  # run folder to continue
    evaluate: str | None = None  # run folder whose agent to evaluate, without training
    target_return: float | None = None  # stop when the last 10 training episodes average this score
    eval_episodes: Count = 10  # episodes per evaluation; 0 skips it
    eval_frequency: Count = 0  # steps between evaluations; 0 evaluates only at the end
    capture_video: bool = False  # write evaluation episodes to videos/ in the run folder
    checkpoint_frequency: Count = 5_000  # steps between checkpoints
    log_frequency: Count = 1_000  # steps between rows of the log
    track: bool = False  # mirror the log to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # project for --track
    device: str = "auto"  # cpu, cuda, cuda:1, mps; auto tries CUDA, then MPS, then the CPU
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is fp32; bf16 applies to the heads' hidden layers
    threads: Count | Literal["auto"] = "auto"  # cores to use; auto is all that the process may use
    compile: bool = False  # run the loss through torch.compile
    cuda_graphs: bool = False  # replay each update as one CUDA graph

    def __post_init__(self) -> None:
        sizes = "total_timesteps memory_size window batch_size default_windows embedding_size num_envs"
        scales = "learning_rate huber initial_alpha value_scale obs_scale"
        periods = "train_frequency checkpoint_frequency log_frequency"
        amounts = "alpha memory_span burn_in learning_starts eval_episodes eval_frequency"
        require(self, f"{sizes} {scales} {periods}", "above 0", lambda x: x is None or 0 < x < math.inf)
        require(self, amounts, "0 or more", lambda x: x is None or 0 <= x < math.inf)
        require(self, "gamma td_lambda", "between 0 and 1", lambda x: 0 <= x <= 1)
        require(self, "tau", "above 0 and at most 1", lambda x: 0 < x <= 1)
        require(self, "target_entropy final_entropy", "a share of log(actions)", lambda x: x is None or 0 < x < 1)
        require(self, "convs hidden_sizes", "positive numbers", lambda x: np.all(np.array(x) > 0).item())
        least = self.num_envs * (2 if self.memory == "none" else self.burn_in + self.window + 1)
        require(self, "buffer_size", f"at least {least}, a window for each environment", lambda x: x >= least)
        require(self, "seed", "between 0 and 2**32 - 1", lambda x: 0 <= x < 2**32)
        require(self, "threads", "auto or above 0", lambda x: x == "auto" or x > 0)
        require(self, "target_return", "a finite number", lambda x: x is None or math.isfinite(x))
        require(self, "env_kwargs", "a JSON object", lambda x: isinstance(x, dict))
        require(self, "run_dir resume evaluate", "a folder", lambda x: x != "")
        if sum(folder is not None for folder in (self.run_dir, self.resume, self.evaluate)) > 1:
            raise UsageError("give only one of --run-dir, --resume and --evaluate")


def require(args: Args, names: str, rule: str, holds: Callable[[Any], bool]) -> None:
    for name in names.split():
        if not holds(getattr(args, name)):
            raise UsageError(f"--{name.replace('_', '-')} must be {rule}, not {getattr(args, name)!r}")


# fmt: off
PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast", total_timesteps=100_000, learning_rate=4e-3, muon=True, gamma=0.99, td_lambda=0.8, tau=0.1,
        initial_alpha=0.5, target_entropy=0.5, memory_size=32, memory_span=20, shared_memory=True, window=200,
        train_frequency=16, convs=(), hidden_sizes=(64, 64), layer_norm=True, dueling=True, value_scale=3.0,
        num_envs=16, log_frequency=5_000, checkpoint_frequency=20_000,
    ),
}
# fmt: on


# ---- Environment ----

PARTIAL_VIEWS = {  # id: the whole task, its time limit, and the indices of its observation that are kept
    "CartPole-V": ("CartPole-v1", 200, [1, 3]),
    "CartPole-P": ("CartPole-v1", 200, [0, 2]),
    "LunarLander-V": ("LunarLander-v3", 1000, [2, 3, 5, 6, 7]),
    "LunarLander-P": ("LunarLander-v3", 1000, [0, 1, 4, 6, 7]),
}


class DelayedCatch(gym.Env):
    """Catch a falling ball `runs` times. The only reward is the number of catches, paid at the last step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, runs: int = 10, render_mode: str | None = None):
        if not isinstance(runs, int) or runs < 1:
            raise ValueError(f"runs must be a whole number above 0, not {runs!r}")
        self.observation_space, self.action_space = gym.spaces.Box(-1, 1, (1, 7, 7), np.int8), gym.spaces.Discrete(3)
        self.runs, self.render_mode = runs, render_mode

    def serve(self) -> None:
        self.ball, self.paddle = int(self.np_random.integers(6)), int(self.np_random.integers(1, 5))

    def board(self) -> np.ndarray:
        board = np.zeros((1, 7, 7), np.int8)
        board[0, self.steps % 7, self.ball] = -1
        board[0, 6, self.paddle] = 1
        return board

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.steps = self.catches = 0
        self.serve()
        return self.board(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.steps += 1
        if self.steps % 7 == 0:
            self.serve()
        else:
            self.paddle = min(max(self.paddle + action - 1, 0), 6)
            self.catches += int(self.steps % 7 == 6 and self.paddle == self.ball)
        over = self.steps == 7 * self.runs - 1
        return self.board(), float(over * self.catches), over, False, {}

    def render(self) -> Any:
        return np.kron(self.board()[0, :, :, None] + 1, np.full((32, 32, 3), 127)).astype(np.uint8)


def leaves(space: Any, value: Any, name: str = "observation") -> Iterator[tuple[str, Any, Any]]:
    """The name, space and value of each array in an observation, however its Dicts and Tuples are nested."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from leaves(part, value[key], f"{name}.{key}")
    elif isinstance(space, gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        yield name, space, value
    else:
        raise UsageError(f"the {name} is {space}; only Box and discrete spaces work, alone or in Dicts and Tuples")


def one_number(reward: Any) -> float:
    if np.asarray(reward).size != 1:
        raise UsageError(f"the reward {reward} is not one number; mend the environment")
    return np.asarray(reward).item()


class RequireFinite(gym.Wrapper):
    """Stops at a NaN or an infinity, and names it, before it can reach the replay."""

    def check(self, obs: Any, reward: Any = 0.0) -> None:
        for name, _, value in [*leaves(self.observation_space, obs), ("reward", None, reward)]:
            if not np.isfinite(value).all():
                raise UsageError(f"the {name} is not finite (NaN or infinite); mend the environment {self.unwrapped}")

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self.check(obs)
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, *rest = self.env.step(action)
        self.check(obs, reward := one_number(reward))
        return obs, reward, *rest


Row = dict[str, Any]  # the arrays of an observation, and the "action", "reward" and "terminated" that came with it


def stored_dtype(space: Any) -> str:
    """The space's own, unless PyTorch cannot index it or, on a Mac's GPU, hold it."""
    substitutes = {"float64": "float32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
    return substitutes.get(name := space.dtype.name, name)


class AsRows(gym.Wrapper):
    """Observations become rows, and actions count from 0. An episode's first row has the action -1."""

    def row(self, obs: Any, action: int, reward: Any, terminated: bool) -> Row:
        row = {}
        for name, space, x in leaves(self.observation_space, obs):  # copied, and with categories counted from 0
            row[name] = np.array(x - space.start if hasattr(space, "start") else x, stored_dtype(space))
        return row | {"action": np.int32(action), "reward": np.float32(reward), "terminated": np.bool_(terminated)}

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return self.row(obs, -1, 0, False), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action + getattr(self.action_space, "start", 0))
        return self.row(obs, action, reward, terminated), reward, terminated, truncated, info


def make_pomdp(args: Args, **kwargs: Any) -> gym.Env:
    """One environment. Add your own wrappers here."""
    kwargs, env_id = args.env_kwargs | kwargs, args.env_id.removeprefix("minigrid:")
    if env_id == "DelayedCatch":
        env = gym.make(gym.envs.registration.EnvSpec(env_id, DelayedCatch), **kwargs)  # type: ignore[arg-type]
    elif env_id in PARTIAL_VIEWS:
        whole, limit, kept = PARTIAL_VIEWS[env_id]
        env = gym.make(whole, **{"max_episode_steps": limit} | kwargs)
        env = gym.wrappers.TransformObservation(env, lambda x: x[kept], gym.spaces.Box(-np.inf, np.inf, (len(kept),)))
    elif env_id.startswith("MiniGrid-"):  # its cells are category codes, not brightness; the mission text is dropped
        with blame("MiniGrid needs an extra (pip install minigrid)"):
            importlib.import_module("minigrid")
        env = gym.make(env_id, **kwargs)
        side = env.get_wrapper_attr("agent_view_size")
        codes = gym.spaces.MultiDiscrete(np.full((side, side, 3), 11), np.uint8)
        env = gym.wrappers.TransformObservation(env, lambda x: x["image"], codes)
    else:
        env = gym.make(args.env_id, **kwargs)
    return AsRows(RequireFinite(env))


def pomdp_protocol(args: Args) -> dict[str, Any]:
    """Check that the task suits this script, and describe each array of its observation."""
    with probe(args, make_pomdp) as (env, protocol):
        if not isinstance(actions := env.action_space, gym.spaces.Discrete):
            raise UsageError(f"{args.env_id} has the actions {actions}; this script needs a task with Discrete actions")
        parts = {}
        for name, space, _ in leaves(env.observation_space, env.observation_space):
            counts = space.n if isinstance(space, gym.spaces.Discrete) else getattr(space, "nvec", 0)
            pixels = isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1
            parts[name] = {"shape": list(space.shape), "dtype": stored_dtype(space), "classes": int(np.max(counts))}
            parts[name]["divisor"] = max(1, int(space.high.max())) if pixels else 1
        return protocol | {"num_actions": int(actions.n), "observation": parts}


@contextmanager
def probe(args: Args, make: Callable[..., gym.Env]) -> Iterator[tuple[gym.Env, dict[str, Any]]]:
    """An environment to inspect and the start of its protocol. A failure here is reported as the user's mistake."""
    if ":" in args.env_id and os.getcwd() not in sys.path:  # a module:Id may name a file in the working folder
        sys.path.append(os.getcwd())
    with blame(f"cannot make {args.env_id}"), closing(make(args)) as env:
        if args.capture_video and "rgb_array" not in env.metadata.get("render_modes", []):
            raise UsageError(f"{args.env_id} has no rgb_array render mode; drop --capture-video")
        assert env.spec is not None
        yield env, {"max_eval_steps": env.spec.max_episode_steps or 100_000}  # evaluation must end if the task won't


class Step(NamedTuple):
    obs: Any
    action: Any
    reward: float
    next_obs: Any  # the true successor, also where the environment was then reset
    terminated: bool
    truncated: bool


class Tasks:
    """E environments that step in turn, and start their next episode as soon as one ends."""

    def __init__(self, make: Callable[[], gym.Env], seeds: np.ndarray):
        self.envs = [make() for _ in seeds]
        self.obs = [env.reset(seed=int(seed))[0] for env, seed in zip(self.envs, seeds, strict=True)]
        self.scores, self.lengths = [0.0] * len(seeds), [0] * len(seeds)

    def step(self, actions: np.ndarray) -> tuple[list[Step], list[tuple[int, float, int]]]:
        """Each environment's step, and (environment, score, length) for each episode that ended."""
        steps, episodes = [], []
        for i, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            obs, reward, terminated, truncated, _ = env.step(action)
            steps.append(Step(self.obs[i], action, float(reward), obs, bool(terminated), bool(truncated)))
            self.obs[i], self.scores[i], self.lengths[i] = obs, self.scores[i] + float(reward), self.lengths[i] + 1
            if terminated or truncated:
                episodes.append((i, self.scores[i], self.lengths[i]))
                self.obs[i], self.scores[i], self.lengths[i] = env.reset()[0], 0.0, 0
        return steps, episodes

    def close(self) -> None:
        for env in self.envs:
            env.close()


def env_seeds(seed: int, step: int, count: int, evaluation: bool = False) -> np.ndarray:
    """Hashed rather than seed + i, so that neighbouring runs, resumes and evaluations share no environment."""
    return np.random.default_rng([seed, step, evaluation]).integers(2**31, size=count, dtype=np.int32)


# ---- Buffer ----


class Batch(NamedTuple):
    rows: dict[str, Tensor]  # each [T + 1, B, ...]. Step t goes from row t to row t + 1, which holds its action
    mask: Tensor  # [T, B], false in the burn-in and the padding


def stack_rows(rows: Sequence[Row], device: torch.device | str) -> dict[str, Tensor]:
    return {name: torch.as_tensor(np.array([row[name] for row in rows]), device=device) for name in rows[0]}


def by_length(windows: np.ndarray) -> list[np.ndarray]:
    """Cut windows, longest first, into groups wherever that saves more padding than another pass costs."""
    saved = (windows[0, -1] - windows[:, -1]) * np.arange(len(windows), 0, -1)
    cut = saved.argmax()
    return [windows] if saved[cut] < 800 else by_length(windows[:cut]) + by_length(windows[cut:])


class SequenceReplay:
    """For each environment, a ring of rows and a ring of the windows into which its episodes are cut.

    An episode of n steps takes n + 1 rows. Every step is in exactly one window, so all are equally likely in a batch.
    """

    def __init__(self, args: Args, parts: dict[str, Any], device: torch.device | str):
        self.window, self.burn_in = (1, 0) if args.memory == "none" else (args.window, args.burn_in)
        self.size, self.device, lanes = args.buffer_size // args.num_envs, device, args.num_envs
        layout = {name: (part["shape"], part["dtype"]) for name, part in parts.items()}
        layout |= {"action": ([], "int32"), "reward": ([], "float32"), "terminated": ([], "bool")}
        self.data = {
            name: torch.empty((lanes, self.size, *shape), dtype=getattr(torch, dtype), device=device)
            for name, (shape, dtype) in layout.items()
        }
        self.windows = np.zeros((lanes, self.size, 3), np.int32)  # first row, steps of burn-in, all steps
        self.rows_added, self.oldest, self.newest = np.zeros((3, lanes), int)  # windows oldest to newest - 1 are held
        self.waiting: list[list[Row]] = [[] for _ in range(lanes)]  # the rows of each unfinished window
        self.stored = [0] * lanes  # rows of the current episode that are in the ring

    def __len__(self) -> int:
        return int((self.newest - self.oldest).sum())

    def add(self, steps: Sequence[Step]) -> None:
        for i, step in enumerate(steps):
            if not self.stored[i] and not self.waiting[i]:
                self.waiting[i].append(step.obs)
            self.waiting[i].append(step.next_obs)
            ended, episode_steps = step.terminated or step.truncated, self.stored[i] + len(self.waiting[i]) - 1
            if ended or episode_steps % self.window == 0:
                self.close_window(i, ended)

    def close_window(self, i: int, ended: bool) -> None:
        size, windows, count, head = self.size, self.windows[i], len(self.waiting[i]), self.rows_added[i]
        while self.oldest[i] < self.newest[i] and (windows[self.oldest[i] % size, 0] - head) % size < count:
            self.oldest[i] += 1  # its first row is about to be overwritten
        slots = torch.as_tensor((head + np.arange(count)) % size, device=self.device)
        for name, values in stack_rows(self.waiting[i], self.device).items():
            self.data[name][i, slots] = values
        earlier = min(self.stored[i], self.burn_in + 1)  # the burn-in, and the row that the first step starts from
        windows[self.newest[i] % size] = (head - earlier) % size, max(0, earlier - 1), earlier + count - 1
        self.newest[i] += 1
        self.rows_added[i] += count
        self.waiting[i], self.stored[i] = [], 0 if ended else self.stored[i] + count

    def locate(self, index: np.ndarray) -> np.ndarray:
        """The lane, first row, steps of burn-in and all steps, [B, 4], of the windows numbered `index`."""
        ends = (self.newest - self.oldest).cumsum()
        lane = ends.searchsorted(index, "right")
        return np.column_stack([lane, self.windows[lane, (self.newest[lane] - ends[lane] + index) % self.size]])

    def gather(self, windows: np.ndarray, length: int, device: torch.device) -> Batch:
        lane, first, burn_in, steps = torch.as_tensor(windows, device=self.device).T
        t = torch.arange(length + 1, device=self.device)[:, None]
        slots = lane * self.size + (first + t.minimum(steps)) % self.size  # the padding repeats the last row
        rows = {name: x.flatten(0, 1)[slots].to(device) for name, x in self.data.items()}
        return Batch(rows, ((burn_in <= t) & (t < steps))[:-1].to(device))

    def sample(self, size: int, rng: np.random.Generator, device: torch.device, length: int = 0) -> list[Batch]:
        """One batch. A CPU, which pays for padding, gets it in groups; a CUDA graph needs a fixed `length`."""
        windows = self.locate(rng.integers(len(self), size=size))
        windows = windows[np.argsort(-windows[:, -1], kind="stable")]
        groups = by_length(windows) if device.type == "cpu" and not length else [windows]
        return [self.gather(group, length or int(group[0, -1]), device) for group in groups]

    def state_dict(self) -> dict[str, Any]:
        for i, rows in enumerate(self.waiting):  # a resumed run starts new episodes
            if rows:
                self.close_window(i, ended=True)
        used = int(self.rows_added.max())  # the copies keep torch.save from writing the unused rest
        data = {name: x[:, :used].to("cpu", copy=used < self.size) for name, x in self.data.items()}
        counts = [x.tolist() for x in (self.rows_added, self.oldest, self.newest)]
        return {"data": data, "windows": torch.tensor(self.windows[:, :used]), "counts": counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows_added, self.oldest, self.newest = np.array(state["counts"])
        self.windows[:, : state["windows"].shape[1]] = state["windows"].numpy()
        for name, saved in state["data"].items():
            self.data[name][:, : saved.shape[1]] = saved


def make_sequence_replay(args: Args, parts: dict[str, Any], device: torch.device) -> tuple[SequenceReplay, float]:
    """The replay and its size in GiB: on the GPU if it fits there, otherwise in main memory."""
    sample = SequenceReplay(replace(args, buffer_size=2, num_envs=1, memory="none"), parts, "cpu")
    gib = args.buffer_size * (sum(x[0, 0].nbytes for x in sample.data.values()) + sample.windows[0, 0].nbytes) / 2**30
    if device.type == "cuda" and gib + 2 < torch.cuda.mem_get_info(device)[0] / 2**30:
        return SequenceReplay(args, parts, device), gib
    require_memory(gib, "lower --buffer-size")
    return SequenceReplay(args, parts, "cpu"), gib


# ---- Networks ----


def one_hot(x: Tensor, classes: int) -> Tensor:
    """All zeros for -1. F.one_hot would refuse that, and would read its input back from the device."""
    return (x[..., None] == torch.arange(classes, device=x.device)).float()


class PartEncoder(nn.Module):
    """One array of the observation to features [T, B, F]. An image has three axes, or two of pixels."""

    def __init__(self, convs: Sequence[tuple[int, int, int]], shape: list[int], classes: int, divisor: int, dtype: str):
        super().__init__()
        self.classes, self.divisor, self.convs = classes, divisor, nn.Sequential()
        self.width = math.prod(shape) * max(1, classes)
        self.shape = shape = [*shape, 1] if len(shape) == 2 and dtype == "uint8" and not classes else shape
        if len(shape) == 3:
            self.channel_axis = 1 if shape[0] < shape[2] and shape[0] != shape[1] else 3
            channels, *sides = shape if self.channel_axis == 1 else (shape[2], *shape[:2])
            channels *= max(1, classes)
            for out_channels, kernel, stride in convs:
                if kernel <= min(sides):
                    self.convs.extend([nn.Conv2d(channels, out_channels, kernel, stride), nn.ReLU(inplace=True)])
                    channels, sides = out_channels, [(side - kernel) // stride + 1 for side in sides]
            if (width := channels * math.prod(sides)) > 20_000:  # a batch holds thousands of images
                raise UsageError(f"an image of {shape} gives {width} features; use strides, as in --convs 16 8 4")
            self.width = width

    def forward(self, part: Tensor) -> Tensor:
        x = part.reshape(-1, *self.shape).movedim(self.channel_axis, 3) if self.convs else part
        x = one_hot(x, self.classes) if self.classes else x.float() / self.divisor
        if self.convs:
            x = self.convs(x.flatten(3).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x.reshape(*part.shape[:2], self.width)


class History(nn.Module):
    """Rows [T, B, ...] to features [T, B, F] of the episode so far or, without memory, of the observation alone."""

    def __init__(self, args: Args, parts: dict[str, Any], num_actions: int):
        super().__init__()
        encoders = [PartEncoder(args.convs, **part) for part in parts.values()]
        self.names, self.encoders, self.num_actions = list(parts), nn.ModuleList(encoders), num_actions
        self.width, self.obs_scale, self.rnn = sum(encoder.width for encoder in encoders), args.obs_scale, None
        if args.memory != "none":
            self.embed_obs, self.shortcut = (nn.Linear(self.width, args.embedding_size) for _ in range(2))
            self.embed_action, self.embed_reward = nn.Linear(num_actions, 8), nn.Linear(1, 8)
            self.rnn = {"lstm": nn.LSTM, "gru": nn.GRU}[args.memory](args.embedding_size + 16, args.memory_size)
            for name, weight in self.rnn.named_parameters():
                (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(weight)
            if args.memory_span:  # a gate with the bias log(n) keeps its state for about n steps (arXiv 1804.11188)
                gates = self.rnn.bias_ih_l0.data.view(-1, args.memory_size)
                gates[1] = torch.linspace(0, math.log(args.memory_span), args.memory_size)  # forget, or a GRU's update
                if args.memory == "lstm":
                    gates[0] = -gates[1]  # input
            self.width = args.memory_size + args.embedding_size

    def forward(self, rows: dict[str, Tensor], state: Any = None) -> tuple[Tensor, Any]:
        obs = torch.cat([encode(rows[name]) for name, encode in zip(self.names, self.encoders, strict=True)], 2)
        obs = obs * self.obs_scale
        if self.rnn is None:
            return obs, None
        action, reward = one_hot(rows["action"], self.num_actions), rows["reward"].asinh()[..., None]  # tames big ones
        inputs = torch.cat([self.embed_obs(obs), self.embed_action(action), self.embed_reward(reward)], 2)
        memory, state = self.rnn(inputs.relu_(), state)
        return torch.cat([memory, self.shortcut(obs).relu()], 2), state


class MLP(nn.Module):
    """Hidden layers, which alone may run in bf16, and a linear output."""

    def __init__(self, args: Args, width: int, outputs: int, layer_norm: bool):
        super().__init__()
        self.bf16, self.hidden = args.precision == "bf16", nn.Sequential()
        for size in args.hidden_sizes:
            self.hidden.extend([nn.Linear(width, size), *[nn.LayerNorm(size)] * layer_norm, nn.ReLU(inplace=True)])
            width = size
        self.output = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)  # an in-place ReLU on more axes would cost a copy in the backward pass
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False) if self.bf16 else nullcontext():
            rows = self.hidden(rows)
        return self.output(rows.float()).view(*x.shape[:-1], -1)


class TwinCritic(nn.Module):
    """Two heads on one history: features [T, B, F] to values [2, T, B, A]."""

    def __init__(self, args: Args, parts: dict[str, Any], num_actions: int):
        super().__init__()
        self.history = History(args, parts, num_actions)
        self.dueling, self.scale, outputs = args.dueling, args.value_scale, num_actions + args.dueling
        self.heads = nn.ModuleList(MLP(args, self.history.width, outputs, args.layer_norm) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        q = torch.stack([head(features) for head in self.heads])
        if self.dueling:
            value, advantage = q[..., :1], q[..., 1:]
            return self.scale * value + advantage - advantage.mean(3, keepdim=True)
        return self.scale * q


class SoftActorCritic(nn.Module):
    def __init__(self, args: Args, parts: dict[str, Any], num_actions: int):
        super().__init__()
        self.critic = TwinCritic(args, parts, num_actions)
        self.actor_history = None if args.shared_memory else History(args, parts, num_actions)
        self.actor = MLP(args, self.critic.history.width, num_actions, args.layer_norm)
        alpha = args.initial_alpha if args.alpha is None else args.alpha
        self.log_alpha = nn.Parameter(torch.tensor(max(alpha, 1e-30)).log(), requires_grad=args.alpha is None)


# ---- Losses ----


def soft_value(log_pi: Tensor, q: Tensor, alpha: Tensor) -> Tensor:
    """The expectation under the policy, not the mean over actions, of Q - alpha log pi: [..., A] to [...]."""
    assert log_pi.shape == q.shape, (log_pi.shape, q.shape)
    return (log_pi.exp() * (q - alpha * log_pi)).sum(-1)


def lambda_targets(one_step: Tensor, later_q: Tensor, mask: Tensor, decay: float) -> Tensor:
    """G(t) = one_step(t) + decay * (G(t + 1) - Q(t + 1, a(t + 1))), [T, B], up to each window's last step.

    `later_q` [T - 1, B] holds the target critic's values of the actions taken at steps 1 onwards.
    """
    assert one_step.shape == mask.shape and later_q.shape == mask[1:].shape, (one_step.shape, later_q.shape, mask.shape)
    errors = torch.where(mask[1:], one_step[1:] - later_q, 0)
    t = torch.arange(len(mask), device=mask.device, dtype=one_step.dtype)
    weights = (decay ** (t[1:] - t[:, None]).clamp(min=1)).triu()  # [T, T - 1]: unrolled, the recursion is one product
    return one_step + F.threshold(weights, 1e-10, 0) @ errors  # subnormal numbers are very slow on a CPU


def twin_loss(q: Tensor, targets: Tensor, huber: float | None) -> Tensor:
    """The squared errors of both critics' `q` [2, T, B], added up to [T, B]. Beyond `huber` they grow linearly."""
    assert q.shape == (2, *targets.shape), (q.shape, targets.shape)
    if huber is None:
        return (q - targets).square().sum(0)
    return 2 * F.huber_loss(q, targets.expand_as(q), reduction="none", delta=huber).sum(0)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target: Tensor | float) -> Tensor:
    """Descending it raises alpha while the entropy is below `target`, and lowers it above."""
    assert log_alpha.ndim == 0, log_alpha.shape
    return log_alpha * (entropy.detach() - target)


# ---- Agent ----


@torch.no_grad()
def muon_step(weight: Tensor, momentum: Tensor, lr: Tensor) -> None:
    """Nesterov momentum with its singular values pushed towards 1 (arXiv 2502.16982).

    torch.optim.Muon takes no convolutions and works in bf16, which many CPUs lack.
    """
    assert weight.grad is not None
    x = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9).flatten(1)
    x = x / (x.norm() + 1e-12)
    for _ in range(3):  # Newton-Schulz iterations; the usual 5 cost more here than they gain
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    weight -= x.view(weight.shape) * (lr * 0.2 * max(x.shape) ** 0.5)  # about the size of an Adam step


class Agent:
    """The networks and their optimiser. `act`, `loss` and `update` neither read from the device nor upload to it."""

    def __init__(self, args: Args, parts: dict[str, Any], num_actions: int, device: torch.device):
        self.args, self.num_actions, self.device = args, num_actions, device
        self.online = SoftActorCritic(args, parts, num_actions)
        self.target = copy.deepcopy(self.online.critic).requires_grad_(False).to(device)
        # These two are tensors, so that a CUDA graph sees them change.
        lr, self.target_entropy = (torch.tensor(x, device=device) for x in (args.learning_rate, args.target_entropy))
        hidden = [w for name, w in self.online.to(device).named_parameters() if w.ndim > 1 and "output" not in name]
        self.momenta = {w: torch.zeros_like(w) for w in hidden if args.muon}
        rest = [w for w in self.online.parameters() if w not in self.momenta]
        self.optimizer = torch.optim.Adam(rest, lr, fused=True, capturable=args.cuda_graphs)
        self.critics = [list[Tensor](critic.parameters()) for critic in (self.target, self.online.critic)]

    @torch.no_grad()
    def act(self, rows: dict[str, Tensor], state: Any = None) -> tuple[Tensor, Any]:
        """Logits [E, A] and the memory's next state, from one row [E, ...] of each environment."""
        going_on = rows["action"][:, None] >= 0  # a new episode starts with an empty memory
        if state is not None:
            state = tuple(x * going_on for x in state) if isinstance(state, tuple) else state * going_on
        history = self.online.actor_history or self.online.critic.history
        features, state = history({name: x[None] for name, x in rows.items()}, state)
        return self.online.actor(features[0]), state

    def policy(self, rng: np.random.Generator | None = None) -> Callable[[list[Row]], np.ndarray]:
        """A player with a memory of its own. It samples with `rng`, and without one takes the likeliest action."""
        state = None

        def play(rows: list[Row]) -> np.ndarray:
            nonlocal state
            logits, state = self.act(stack_rows(rows, self.device), state)
            return (logits.cpu().numpy() + (rng.gumbel(size=logits.shape) if rng else 0)).argmax(1)

        return play

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and the metrics, each summed over the valid steps."""
        args, net, (rows, mask) = self.args, self.online, batch
        alpha, taken = net.log_alpha.detach().exp(), one_hot(rows["action"][1:], self.num_actions)  # [T, B, A]
        features = net.critic.history(rows)[0]  # [T + 1, B, F]
        log_pi = net.actor(net.actor_history(rows)[0] if net.actor_history else features.detach()).log_softmax(2)
        with torch.no_grad():
            next_q = self.target(self.target.history(rows)[0][1:]).amin(0)  # [T, B, A]
            targets = rows["reward"][1:] + args.gamma * ~rows["terminated"][1:] * soft_value(log_pi[1:], next_q, alpha)
            if args.td_lambda > 0:
                targets = lambda_targets(targets, (next_q[:-1] * taken[1:]).sum(2), mask, args.gamma * args.td_lambda)
        q, log_pi = net.critic(features[:-1]), log_pi[:-1]
        q_taken, entropy = (q * taken).sum(3), -(log_pi.exp() * log_pi).sum(2).detach()
        terms = {
            "qf_loss": twin_loss(q_taken, targets, args.huber),
            "actor_loss": -soft_value(log_pi, q.detach().amin(0), alpha),
            "alpha_loss": temperature_loss(net.log_alpha, entropy, self.target_entropy * math.log(self.num_actions)),
            "q_values": q_taken.detach().mean(0),
            "entropy": entropy,
        }
        sums = {name: (x * mask).sum() for name, x in terms.items()}
        return sums["qf_loss"] + sums["actor_loss"] + sums.pop("alpha_loss"), sums

    def update(self, *groups: Batch) -> dict[str, Tensor]:
        """One step on the mean loss over the valid steps of all groups."""
        steps, metrics = sum(batch.mask.sum() for batch in groups), dict[str, Tensor]()
        self.online.zero_grad()
        for batch in groups:
            loss, sums = self.loss(batch)
            (loss / steps).backward()
            metrics = {name: metrics.get(name, 0) + x.detach() / steps for name, x in sums.items()}
        self.optimizer.step()
        for weight, momentum in self.momenta.items():
            muon_step(weight, momentum, self.optimizer.param_groups[0]["lr"])
        with torch.no_grad():
            torch._foreach_lerp_(self.critics[0], self.critics[1], self.args.tau)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in ("online", "target", "optimizer")}
        return parts | {"momenta": list(self.momenta.values())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.online.load_state_dict(state["online"])
        self.target.load_state_dict(state["target"])
        groups = self.optimizer.state_dict()["param_groups"]  # the saved ones belong to the device that saved them
        self.optimizer.load_state_dict(state["optimizer"] | {"param_groups": groups})
        for momentum, saved in zip(self.momenta.values(), state["momenta"], strict=True):
            momentum.copy_(saved)


def learning_rate_at(args: Args, step: int) -> float:
    return args.learning_rate * (max(0.0, 1 - step / args.total_timesteps) if args.anneal_lr else 1.0)


def target_entropy_at(args: Args, step: int, planned: int) -> float:
    """`planned` is the length that the run began with: extending it must not raise the entropy again."""
    return float(np.interp(step, [0, planned], [args.target_entropy, args.final_entropy or args.target_entropy]))


# ---- Run support: the machine, logs, checkpoints and evaluation. Skip to `train` for the algorithm. ----


@contextmanager
def blame(cause: str) -> Iterator[None]:
    """Report any failure inside the block as a UsageError that opens with `cause`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        yours = [x for x in frames if not x.filename.startswith((__file__, sys.prefix, sys.base_prefix, "<"))]
        if not yours and isinstance(error, NameError | AttributeError | LookupError | TypeError):
            yours = [x for x in frames if x.filename == __file__]  # it may be a slip in an edited copy of this file
        place = f" ({type(error).__name__} at {yours[-1].filename}:{yours[-1].lineno})" if yours else ""
        raise UsageError(f"{cause}: {error}{place}") from error


def container_limit(name: str) -> list[int]:
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]


def require_memory(gib: float, cure: str) -> None:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    memory = min([physical, *container_limit("memory.max")]) / 2**30
    if gib + 1 > memory:  # the rest of the process needs room too
        raise UsageError(f"the buffer needs {gib:.1f} GiB and the memory is {memory:.1f} GiB; {cure}")


def usable_cores(args: Args) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = container_limit("cpu.max") or (cores, 1)
    return max(1, min(cores, quota // period)) if args.threads == "auto" else args.threads


def set_up_machine(args: Args, atari: bool) -> tuple[torch.device, Literal["fp32", "bf16"]]:
    """Choose the device and precision, check for extras, and seed the global generators."""
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    with blame(f"--device {args.device} is not available (try --device {best})"):
        device = torch.device(best if args.device == "auto" else args.device)
        torch.zeros(1, device=device).item()
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    require(args, "cuda_graphs", "off without a CUDA device", lambda on: not on or device.type == "cuda")
    video = "imageio imageio_ffmpeg" if atari else "imageio imageio_ffmpeg pygame"
    for flag, modules in {"capture_video": video, "track": "wandb", "cuda_graphs": "tensordict"}.items():
        if getattr(args, flag) and not all(map(importlib.util.find_spec, modules.split())):
            packages = modules.replace("pygame", "pygame-ce")
            raise UsageError(f"--{flag.replace('_', '-')} needs an extra: pip install {packages}")
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to denormals, which slow its step tenfold
    torch.set_num_threads(usable_cores(args))
    if args.compile:  # it is lazy, and would otherwise fail only after the warm-up
        with blame("--compile does not work here (it needs a C++ compiler)"):
            torch.compile(torch.sin)(torch.zeros(1, device=device))
    if platform.libc_ver()[0] == "glibc":  # keep freed memory, or every update faults its large tensors in afresh
        for option, size in ((-1, 2**28), (-3, 2**25)):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, size)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    has_bf16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return device, ("bf16" if atari and has_bf16 else "fp32") if args.precision == "auto" else args.precision


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename: whatever happens, the previous file stays whole."""
    partial = path.with_suffix(".partial")
    with blame(f"cannot write {path} (is the disk full?)"), ExitStack() as cleanup:
        cleanup.callback(partial.unlink, missing_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def save(path: Path, state: dict[str, Any]) -> None:
    with atomic(path) as file:
        torch.save({"algorithm": Args.algorithm, "format_version": FORMAT_VERSION} | state, file)


def load(path: Path, cure: str = "give the folder of an intact run", mmap: bool = False) -> dict[str, Any]:
    with blame(f"{path} is missing or damaged ({cure})"), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load ignores the checksums
            raise ValueError("a checksum is wrong")
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    if not isinstance(state, dict) or state.get("algorithm") != Args.algorithm:
        raise UsageError(f"{path} was not written by {Args.algorithm}; open it with the script that wrote it")
    if state["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{path} has the newer format {state['format_version']}; upgrade this script")
    return state


@dataclass
class Counters:
    planned: int  # --total-timesteps when the run began
    step: int = 0
    updates: int = 0
    seconds: float = 0.0  # of training, without start-up and evaluation
    learned: int = 0  # the step up to which updates have been made, or waived during a warm-up
    returns: list[float] = field(default_factory=list)  # of the last 10 training episodes


def claim_folder(args: Args, protocol: dict[str, Any], exits: ExitStack, **machine: str) -> Path:
    """Make or reopen the run folder, hold it until `exits` closes, and write config.json."""
    name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 10**6}")
    folder = Path(args.resume or args.run_dir or f"runs/{name}")
    if not args.resume and folder.is_dir() and any(folder.iterdir()):
        raise UsageError(f"{folder} is not empty; choose another --run-dir, or continue it with --resume")
    if args.track:
        with blame("cannot start W&B (run `wandb login`, or set WANDB_MODE=offline)"):
            options = {"project": args.wandb_project_name, "name": str(folder), "config": asdict(args)}
            exits.enter_context(importlib.import_module("wandb").init(sync_tensorboard=True, **options))
    with blame(f"cannot use the run folder {folder} (it must be writable, and not held by a live run)"):
        folder.mkdir(parents=True, exist_ok=True)
        exits.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
    git = subprocess.run("git rev-parse --verify HEAD", shell=True, cwd=Path(__file__).parent, capture_output=True)
    config = {"settings": asdict(args), "protocol": protocol, "git_commit": git.stdout.decode().strip() or None}
    libraries = [x for x in ("torch", "gymnasium", "ale_py", "numpy", "mujoco", "Box2D") if x in sys.modules]
    config["machine"] = machine | {"threads": usable_cores(args)}  # what `auto` came to
    config["versions"] = {name: sys.modules[name].__version__ for name in libraries}
    path, first = folder / "config.json", folder / "config.first.json"
    if path.exists() and not first.exists():  # a resume keeps the record of how the run began
        path.rename(first)
    path.write_text(json.dumps(config, indent=2) + "\n")
    (folder / "result.json").unlink(missing_ok=True)
    return folder


class Run:
    """The run folder's logs and checkpoints, the progress display, the clock and the stop signals."""

    def __init__(self, args: Args, folder: Path, counters: Counters, schedules: str, losses: str, exits: ExitStack):
        """`schedules` names what `log` is given, and `losses` what is kept of each update."""
        self.args, self.dir, self.counters, self.logged = args, folder, counters, replace(counters)
        self.losses: dict[str, Any] = dict.fromkeys(losses.split(), 0.0)  # sums since the last row, on the device
        self.spent, self.clock = {"env": 0.0, "act": 0.0, "learn": 0.0}, time.monotonic()
        rates = [f"charts/{name}" for name in ("updates", "SPS", *schedules.split())]
        self.tags = {  # each CSV file's TensorBoard tags; a column is named by its tag's end
            "episodes": ["charts/episodic_return", "charts/episodic_length"],
            "evaluations": ["eval/eval_mean"],
            "progress": rates + [f"losses/{x}" for x in self.losses] + [f"time/{x}_share" for x in self.spent],
        }
        for table, tags in self.tags.items():
            path = folder / f"{table}.csv"
            rows = path.read_text().splitlines(keepends=True)[1:] if path.exists() else []
            rows = [row for row in rows if row.endswith("\n") and int(row.split(",")[0]) <= counters.step]
            header = ",".join(["step", "seconds", *(re.sub(r".*/(episodic_)?", "", tag) for tag in tags)])
            with atomic(path) as file:  # drops what a killed run logged after its last checkpoint
                file.write("".join([header, "\n", *rows]).encode())
        while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)  # TensorBoard orders its files by the second in their names, and this one must come last
        self.board = exits.enter_context(SummaryWriter(folder, purge_step=counters.step + 1))
        self.bar = exits.enter_context(tqdm(total=args.total_timesteps, initial=counters.step, disable=None, delay=1))
        self.signals: list[int] = []
        with suppress(ValueError):  # only the main thread can have handlers
            for n in (signal.SIGINT, signal.SIGTERM):
                exits.callback(signal.signal, n, signal.signal(n, self.note_signal))

    def note_signal(self, number: int, _: object) -> None:
        """The loop stops and saves between two steps. If a step hangs, a third Ctrl-C quits without saving."""
        self.signals.append(number)
        if self.signals.count(signal.SIGINT) >= 3:
            raise KeyboardInterrupt

    def banner(self, protocol: dict[str, Any], device: torch.device, precision: str, buffer: str) -> None:
        args, cores = self.args, usable_cores(self.args)
        print(f"{args.algorithm} on {args.env_id}, preset {args.preset}: {device}, {precision}, cores: {cores}")
        print(f"protocol: {json.dumps(protocol)}\n{buffer}\nrun folder: {self.dir}")
        if device.type == "cpu" and args.preset == "reference":
            sooner = "fast" if protocol.get("atari", True) else "classic"
            print(f"The reference settings are slow on a CPU; --preset {sooner} learns much sooner.")
        if self.finished():
            print("The run has reached its end; to go on, raise --total-timesteps or --target-return (None drops it).")

    def lap(self, phase: str | None) -> None:
        """Charge the time since the last lap to `phase`; None leaves it out of the training time."""
        elapsed, self.clock = time.monotonic() - self.clock, time.monotonic()
        if phase:
            self.spent[phase] += elapsed
            self.counters.seconds += elapsed

    def due(self, period: int) -> bool:
        return period > 0 and self.counters.step % period < self.args.num_envs

    def finished(self) -> bool:
        c, target = self.counters, self.args.target_return
        reached = target is not None and len(c.returns) == 10 and sum(c.returns) / 10 >= target
        return reached or c.step >= self.args.total_timesteps

    def write(self, table: str, step: int, *values: float) -> None:
        with (self.dir / f"{table}.csv").open("a") as file:
            print(step, round(self.counters.seconds, 3), *values, sep=",", file=file)
        for tag, value in zip(self.tags[table], values, strict=True):
            if not math.isnan(value):
                self.board.add_scalar(tag, value, step)

    def record_step(self, episodes: list[tuple[int, float, int]]) -> None:
        self.bar.update(self.args.num_envs)
        for i, score, length in episodes:  # environment i took step i + 1 of the last E
            self.write("episodes", self.counters.step - self.args.num_envs + i + 1, score, length)
            self.counters.returns = [*self.counters.returns[-9:], score]
            self.bar.set_postfix_str(f"return {np.mean(self.counters.returns):.1f}", refresh=False)

    def record_update(self, losses: dict[str, Tensor]) -> None:
        self.counters.updates += 1
        self.losses = {name: total + losses[name] for name, total in self.losses.items()}

    def check_finite(self, *weights: Tensor) -> None:
        if not all(torch.as_tensor(x).isfinite().all() for x in (*self.losses.values(), *weights)):
            cure = f"check rewards and observations, or lower --learning-rate; {self.dir} keeps a good checkpoint"
            raise UsageError(f"the loss is not finite by step {self.counters.step}: {cure}")

    def log(self, *schedules: float) -> None:
        self.check_finite()
        c, seconds = self.counters, sum(self.spent.values())
        speed, updates = (c.step - self.logged.step) / seconds, c.updates - self.logged.updates
        losses = [float(total) / updates if updates else math.nan for total in self.losses.values()]
        shares = [spent / seconds for spent in self.spent.values()]
        self.write("progress", c.step, c.updates, speed, *schedules, *losses, *shares)
        if self.bar.disable:
            left = max(0, self.args.total_timesteps - c.step) / speed
            score = f"return {np.mean(c.returns):.1f}" if c.returns else "no episode yet"
            print(f"step {c.step}, {speed:.0f} steps/s, {score}, {left / 60:.0f} min left", flush=True)
        self.losses, self.spent = dict.fromkeys(self.losses, 0.0), dict.fromkeys(self.spent, 0.0)
        self.logged = replace(c)

    def checkpoint(self, agent: Agent, rng: np.random.Generator) -> None:
        self.check_finite(*agent.optimizer.param_groups[0]["params"])
        self.board.flush()
        state = {"settings": asdict(self.args), "counters": asdict(self.counters), "agent": agent.state_dict()}
        state |= {"generators": {"numpy": rng.bit_generator.state, "torch": torch.get_rng_state()}}
        save(self.dir / "checkpoint.pt", state)
        (self.dir / "replay.pt").unlink(missing_ok=True)  # it belonged to the previous checkpoint

    def suspend(self, buffer: dict[str, Any]) -> NoReturn:
        """After a stop signal and a checkpoint: save the buffer too, and exit."""
        save(self.dir / "replay.pt", buffer)
        program = [sys.executable, sys.argv[0]] if sys.argv[0].endswith(".py") else sys.argv[:1]
        print(f"Saved at step {self.counters.step}. Continue with: {shlex.join([*program, '--resume', str(self.dir)])}")
        sys.exit(128 + self.signals[0])

    def finish(self, scores: dict[str, Any]) -> dict[str, Any]:
        if not (c := self.counters).updates:
            print("The run ended before its first update, so the agent has learnt nothing.")
        result = {"steps": c.step, "updates": c.updates, "seconds": c.seconds} | scores
        (self.dir / "result.json").write_text(json.dumps(result, indent=2) + "\n")
        return result


def restore(folder: str, agent: Agent, rng: np.random.Generator) -> Counters:
    with blame(f"the checkpoint in {folder} does not fit this script"):
        state = load(Path(folder, "checkpoint.pt"))
        agent.load_state_dict(state["agent"])
        torch.manual_seed(state["settings"]["seed"] + (state["counters"]["step"] << 32))  # a fresh stream for a GPU
        torch.set_rng_state(state["generators"]["torch"])
        rng.bit_generator.state = state["generators"]["numpy"]
        return Counters(**state["counters"])


def play_episodes(
    args: Args, make: Callable[..., gym.Env], limit: int, agent: Agent, video: Path, stop: Sequence[int] = ()
) -> dict[str, Any]:
    """Evaluate in fresh environments, cut at `limit` steps, until done or until `stop` holds a signal."""
    count = min(1 if args.capture_video else args.num_envs, args.eval_episodes)
    quota = (args.eval_episodes + np.arange(count)) // count  # taking the first to finish would favour short episodes
    options = {"max_episode_steps": limit} | ({"render_mode": "rgb_array"} if args.capture_video else {})
    envs = Tasks(lambda: make(args, **options), env_seeds(args.seed, 0, count, evaluation=True))
    policy, returns, writer = agent.policy(), list[float](), None
    with closing(envs), ExitStack() as open_video:
        while quota.any() and not stop:
            if args.capture_video:
                if writer is None or writer.closed:
                    video.parent.mkdir(exist_ok=True)
                    imageio, path = importlib.import_module("imageio.v2"), f"{video}-seed{args.seed}-{len(returns)}.mp4"
                    writer = open_video.enter_context(imageio.get_writer(path, fps=30, macro_block_size=2))
                writer.append_data(envs.envs[0].render())
            for i, score, _ in envs.step(policy(envs.obs))[1]:
                open_video.close()
                if quota[i] > 0:
                    quota[i] -= 1
                    returns.append(score)
    return {"eval_returns": returns, "eval_mean": float(np.mean(returns)) if returns else None}


def parse_flags(argv: Sequence[str] | None, defaults: Args) -> Args:
    try:
        with redirect_stderr(io.StringIO()) as box:
            return tyro.cli(Args, args=argv, default=defaults)
    except SystemExit as stop:
        if not stop.code:  # --help
            raise
        text = re.sub(r"(?m)\x1b\[[\d;]*m|\A.*\n|[│─╰╯]|-{3,}|^[|+]|[|+]$", "", box.getvalue())  # drops tyro's frame
        raise UsageError(re.split("Got errors|Argument helptext|For full", text)[0] + "(see --help)") from None


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Flags override the preset or, with --resume and --evaluate, the saved settings."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)  # these choose the others' defaults
    for flag in ("--preset", "--env-id --env_id", "--resume", "--evaluate"):
        peek.add_argument(*flag.split(), nargs="?")
    chosen = peek.parse_known_args(argv)[0]
    if not (folder := chosen.resume or chosen.evaluate):
        preset = PRESETS.get(chosen.preset, Args())
        return parse_flags(argv, replace(preset, **Args.by_task.get((preset.preset, chosen.env_id), {})))
    with blame(f"the settings in {folder} do not fit this script"):
        saved = Args(**load(Path(folder, "checkpoint.pt"))["settings"] | {"run_dir": None, "resume": None})
    free = "resume evaluate total_timesteps target_return log_frequency checkpoint_frequency track wandb_project_name"
    free += " eval_episodes eval_frequency eval_epsilon capture_video device precision threads split_cores"
    free += " compile cuda_graphs"
    if chosen.evaluate:
        free += " seed env_kwargs sticky_actions env_backend"
        saved = replace(saved, device="auto", compile=False, cuda_graphs=False, track=False, capture_video=False)
        saved = replace(saved, eval_episodes=saved.eval_episodes or Args.eval_episodes)
    args = parse_flags(argv, saved)
    for name, value in asdict(saved).items():
        if name not in free.split() and getattr(args, name) != value:
            raise UsageError(f"--{name.replace('_', '-')} cannot change: the run in {folder} has {value}")
    return args


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, resume or evaluate, as `args` says, and return the result."""
    protocol = pomdp_protocol(args)
    device, precision = set_up_machine(args, atari=False)
    agent = Agent(replace(args, precision=precision), protocol["observation"], protocol["num_actions"], device)
    rng, folder = np.random.default_rng(args.seed), args.resume or args.evaluate
    c = restore(folder, agent, rng) if folder else Counters(args.total_timesteps, learned=args.learning_starts)

    def evaluation(folder: Path, stop: Sequence[int] = ()) -> dict[str, Any]:
        return play_episodes(args, make_pomdp, protocol["max_eval_steps"], agent, folder / f"videos/step{c.step}", stop)

    if args.evaluate:
        return {"steps": c.step} | evaluation(Path(args.evaluate))
    require(args, "total_timesteps", f"at least the {c.step} steps done", lambda x: x + args.num_envs > c.step)

    buffer, gib = make_sequence_replay(args, protocol["observation"], device)
    if folder and (path := Path(folder, "replay.pt")).exists():
        buffer.load_state_dict(load(path, "delete it to resume without", mmap=True))
    if args.compile:
        agent.loss = torch.compile(agent.loss)  # type: ignore[method-assign]
    update, policy, length = agent.update, agent.policy(rng), 0
    if args.cuda_graphs:
        update = importlib.import_module("tensordict.nn").CudaGraphModule(update, warmup=5)
        length = min(buffer.burn_in + buffer.window, protocol["max_eval_steps"])
    batch_size = args.batch_size or (256 if args.memory == "none" else args.default_windows)

    envs = Tasks(lambda: make_pomdp(args), env_seeds(args.seed, c.step, args.num_envs))
    with closing(envs), ExitStack() as exits:
        metrics = "alpha learning_rate", "qf_loss actor_loss q_values entropy"
        run_dir = claim_folder(args, protocol, exits, device=str(device), precision=precision)
        run = Run(args, run_dir, c, *metrics, exits)
        run.banner(protocol, device, precision, f"replay: {gib:.2g} GiB on {buffer.device}")
        if not args.resume:
            run.checkpoint(agent, rng)
        elif not len(buffer) and not run.finished():
            c.learned = c.step + args.learning_starts
            print(f"No saved replay: the saved policy refills it for {args.learning_starts} steps before it learns.")

        while not run.finished() and not run.signals:
            learning_rate = learning_rate_at(args, c.step)
            agent.optimizer.param_groups[0]["lr"].fill_(learning_rate)
            agent.target_entropy.fill_(target_entropy_at(args, c.step, c.planned))
            actions = policy(envs.obs)  # in the warm-up too, so that its memory holds the whole episode
            if c.step < args.learning_starts:
                actions = rng.integers(agent.num_actions, size=args.num_envs)
            run.lap("act")

            steps, episodes = envs.step(actions)
            buffer.add(steps)
            c.step += args.num_envs
            run.lap("env")

            # Steps are counted off singly, so no period depends on E. Updates are owed until a first window closes.
            while c.learned < c.step and len(buffer) and not run.signals:
                c.learned += 1
                if c.learned % args.train_frequency == 0:
                    run.record_update(update(*buffer.sample(batch_size, rng, device, length)))
            run.lap("learn")

            run.record_step(episodes)
            if run.due(args.log_frequency) or run.finished():
                run.log(agent.online.log_alpha.exp().item(), learning_rate)
            if run.due(args.eval_frequency) and args.eval_episodes:
                scores = evaluation(run.dir, run.signals)
                run.lap(None)
                if not run.signals:
                    run.write("evaluations", c.step, scores["eval_mean"])
            if run.due(args.checkpoint_frequency) or run.finished():
                run.checkpoint(agent, rng)

        run.bar.close()
        scores = evaluation(run.dir, run.signals)
        if run.signals:
            run.checkpoint(agent, rng)
            run.suspend(buffer.state_dict())
        return run.finish(scores)


def main() -> None:
    try:
        print(json.dumps(train(parse_args())))
    except (UsageError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
