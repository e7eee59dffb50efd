# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13,<3", "gymnasium>=1.4,<2", "ale-py>=0.12.1,<0.13", "stable-baselines3>=2.9,<3",
#     "numpy>=2", "opencv-python-headless>=4.10", "tyro>=1.0.17,<2", "tensorboard>=2.20", "tqdm>=4.66", "filelock"]
# ///
"""DQN: Human-level control through deep reinforcement learning (Mnih et al. 2015), with its standard extensions.

    y    = r + gamma * Q_target(s', a*), where a* is best under Q_target, or under Q with --double
    loss = mean w * (y - Q(s, a))^2, where w is 1, or the importance weight with --prioritized

    python dqn_atari.py --env-id PongNoFrameskip-v4
    python dqn_atari.py --preset fast --target-return 18 --run-dir runs/pong
    python dqn_atari.py --double --dueling --n-step 3 --prioritized

Departures from the paper: the settings are CleanRL's (Adam, squared error, a target copy every 1,000 steps), several
environments step at once, and FIRE is pressed to start each life.

Shapes: B batch, E environments, A actions, F features, K stacked frames (1 for a vector task), H and W pixels.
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
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, BinaryIO, ClassVar, Literal, NamedTuple, NoReturn

import ale_py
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


@dataclass(frozen=True)
class Args:
    """Train, resume or evaluate DQN. A step is one action in one environment; periods count all environments."""

    algorithm: ClassVar[str] = "dqn_atari"  # a checkpoint opens only in a script of the same algorithm
    by_task: ClassVar[dict[tuple[str, str], dict[str, Any]]] = {}  # (preset, env id): the defaults that differ there

    total_timesteps: Count = 10_000_000  # steps to train for
    learning_rate: float = 1e-4  # Adam's step size
    anneal_lr: bool = False  # lower the learning rate linearly to 0 at the last step
    adam_eps: float = 1e-8  # Adam's epsilon, in units of the gradient
    weight_decay: float = 0.0  # each update shrinks the weights by this share, times the learning rate (AdamW)
    max_grad_norm: float | None = None  # scale longer gradients down to this norm
    muon: bool = False  # train the hidden layers' weights with Muon, at the same rate, and the rest with Adam
    gamma: float = 0.99  # discount per step
    huber: bool = False  # the Huber loss, linear beyond an error of 1, in place of the squared error
    n_step: Count = 1  # steps of real reward in a target
    double: bool = False  # the online network picks the target's action
    dueling: bool = False  # separate value and advantage outputs
    prioritized: bool = False  # sample transitions in proportion to their last error (arXiv 1511.05952)
    priority_alpha: float = 0.6  # exponent on that error; 0 is uniform
    priority_beta: float = 0.4  # exponent of the importance weights at step 0; it rises linearly to 1
    buffer_size: Count = 1_000_000  # transitions in the replay
    batch_size: Count = 32  # transitions per update
    learning_starts: Count = 80_000  # steps of random play before the first update
    train_frequency: Count = 4  # steps between bursts of updates
    gradient_steps: Count = 1  # updates per burst
    target_network_frequency: Count = 1_000  # steps between copies to the target network
    start_e: float = 1.0  # probability of a random action at step 0
    end_e: float = 0.01  # probability of a random action once exploration is over
    exploration_fraction: float = 0.1  # share of the steps over which that probability falls
    convs: tuple[tuple[int, int, int], ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride of each
    hidden_sizes: tuple[int, ...] = (512,)  # units of each hidden linear layer
    layer_norm: bool = False  # LayerNorm after each hidden linear layer
    center_frames: bool = False  # subtract the mean warm-up frame from pixel input, and amplify what moves

    env_id: str = "PongNoFrameskip-v4"  # a Gymnasium id with discrete actions, or module:Id
    env_kwargs: Json = field(default_factory=dict)  # JSON object for gym.make
    num_envs: Count = 8  # environments that step together
    env_backend: Literal["native", "sb3"] = "native"  # Atari in ale-py's C++ threads, or under Python wrappers
    obs_type: Literal["pixels", "ram"] = "pixels"  # what an Atari agent sees; RAM always uses the sb3 back end
    frame_size: Count = 84  # side of an Atari frame, in pixels
    sticky_actions: float | None = None  # probability that a frame repeats the last action; None keeps the id's own

    preset: Literal["reference", "fast", "classic"] = "reference"  # defaults that other flags override
    seed: Count = 1  # governs weights, exploration, sampling and environments
    exp_name: str = algorithm  # part of the default run folder's name
    run_dir: str | None = None  # a new or empty folder for the run; None makes one under runs/
    resume: str | None = None  # run folder to continue
    evaluate: str | None = None  # run folder whose agent to evaluate, without training
    target_return: float | None = None  # stop when the last 10 training episodes average this score
    eval_episodes: Count = 10  # episodes per evaluation; 0 skips it
    eval_frequency: Count = 0  # steps between evaluations; 0 evaluates only at the end
    eval_epsilon: float = 0.001  # probability of a random action in evaluation
    capture_video: bool = False  # write evaluation episodes to videos/ in the run folder
    checkpoint_frequency: Count = 100_000  # steps between checkpoints
    log_frequency: Count = 5_000  # steps between rows of the log
    track: bool = False  # mirror the log to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # project for --track
    device: str = "auto"  # cpu, cuda, cuda:1, mps; auto tries CUDA, then MPS, then the CPU
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is bf16 for Atari on a CPU that has it, else fp32
    threads: Count | Literal["auto"] = "auto"  # cores to use; auto is all that the process may use
    split_cores: bool = False  # keep the learner off half of the cores, where the emulators then run undisturbed
    compile: bool = False  # run the loss through torch.compile
    cuda_graphs: bool = False  # replay each update as one CUDA graph

    def __post_init__(self) -> None:
        sizes = "total_timesteps n_step batch_size train_frequency gradient_steps num_envs frame_size"
        periods = "target_network_frequency checkpoint_frequency log_frequency"
        amounts = "weight_decay learning_starts eval_episodes eval_frequency"
        shares = "gamma start_e end_e exploration_fraction eval_epsilon sticky_actions priority_alpha priority_beta"
        require(self, f"{sizes} {periods} learning_rate adam_eps", "above 0", lambda x: 0 < x < math.inf)
        require(self, "max_grad_norm", "above 0", lambda x: x is None or x > 0)
        require(self, amounts, "0 or more", lambda x: 0 <= x < math.inf)
        require(self, shares, "between 0 and 1", lambda x: x is None or 0 <= x <= 1)
        require(self, "convs hidden_sizes", "positive numbers", lambda x: np.size(x) > 0 and np.min(x) > 0)
        require(self, "buffer_size", "at least --num-envs times --n-step", lambda x: x >= self.num_envs * self.n_step)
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
        preset="fast", total_timesteps=1_000_000, learning_rate=1e-3, muon=True, gamma=0.97, n_step=6, dueling=True,
        double=True, prioritized=True, buffer_size=100_000, batch_size=64, learning_starts=4_000, train_frequency=32,
        num_envs=16, target_network_frequency=800, end_e=0.002, exploration_fraction=0.02, frame_size=64,
        center_frames=True, convs=((16, 4, 4), (32, 4, 2), (32, 3, 1)), hidden_sizes=(128,), layer_norm=True,
        split_cores=True,
    ),
    "classic": Args(
        preset="classic", env_id="CartPole-v1", total_timesteps=50_000, learning_rate=2.3e-3, huber=True,
        max_grad_norm=10, buffer_size=100_000, batch_size=64, learning_starts=1_000, train_frequency=256,
        gradient_steps=128, target_network_frequency=256, end_e=0.04, exploration_fraction=0.16,
        hidden_sizes=(256, 256), num_envs=1,
    ),
}
# fmt: on


# ---- Environment ----


def env_protocol(args: Args) -> dict[str, Any]:
    """Check that the task suits this script, and describe how it will be played."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if ":" in args.env_id and os.getcwd() not in sys.path:  # a module:Id may name a file in the working folder
        sys.path.append(os.getcwd())
    with blame(f"cannot make {args.env_id}"), ExitStack() as opened:
        env = opened.enter_context(gym.make(args.env_id, **args.env_kwargs))
        if not isinstance(env.unwrapped, ale_py.AtariEnv):  # the wrappers in `make_env` may change its spaces
            env = opened.enter_context(make_env(args, {"atari": False}))
        actions, spec = env.action_space, env.spec
        assert spec is not None
        if not isinstance(actions, gym.spaces.Discrete):
            raise UsageError(f"{args.env_id} has the actions {actions}; this script needs a task with Discrete actions")
        if args.capture_video and "rgb_array" not in env.metadata.get("render_modes", []):
            raise UsageError(f"{args.env_id} has no rgb_array render mode; drop --capture-video")
        protocol = {"atari": False, "num_actions": int(actions.n), "first_action": int(actions.start)}
        if not isinstance(env.unwrapped, ale_py.AtariEnv):
            require(args, "sticky_actions obs_type", "left unset outside Atari", lambda x: x in (None, 0, "pixels"))
            protocol["max_eval_steps"] = spec.max_episode_steps or 100_000  # evaluation must end even if the task won't
            return protocol | {"obs_shape": [1, gym.spaces.flatdim(env.observation_space)], "fire": False}
        kwargs, game = spec.kwargs, str(spec.kwargs.get("game"))
        if kwargs.get("frameskip", 4) not in (1, 4):
            name = game.title().replace("_", "")
            raise UsageError(f"Atari needs a frame skip of 4; use {name}NoFrameskip-v4 or ALE/{name}-v5")
        if len(env.observation_space.shape or ()) != 3:
            raise UsageError("Atari must be made with RGB frames; choose what the agent sees with --obs-type")
        known = {"game", "frameskip", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
        customised = kwargs.keys() - known or "game" not in kwargs or spec.max_episode_steps or spec.additional_wrappers
        if customised and args.env_backend == "native" and args.obs_type == "pixels":
            raise UsageError(f"the native back end takes only the settings {sorted(known)}; use --env-backend sb3")
        sticky = kwargs.get("repeat_action_probability", 0.25) if args.sticky_actions is None else args.sticky_actions
        return protocol | {
            "atari": True,
            "game": game,
            "obs_shape": [4, 128] if args.obs_type == "ram" else [4, args.frame_size, args.frame_size],
            "noop_max": 30,
            "sticky_actions": sticky,
            "full_action_space": kwargs.get("full_action_space", False),
            "max_frames": kwargs.get("max_num_frames_per_episode") or 108_000,
            "fire": env.unwrapped.get_action_meanings()[1] == "FIRE",
        }


def one_number(reward: Any) -> float:
    if np.asarray(reward).size != 1:
        raise UsageError(f"the reward {reward} is not one number; mend the environment")
    return np.asarray(reward).item()


def make_env(args: Args, protocol: dict[str, Any], video: bool = False) -> gym.Env:
    """One environment with observations [K, ...]. Add your own wrappers here; Atari then needs --env-backend sb3."""
    kwargs = args.env_kwargs | ({"render_mode": "rgb_array"} if video else {})
    if not protocol["atari"]:
        env: gym.Env = gym.wrappers.FlattenObservation(gym.make(args.env_id, **kwargs))
        env = gym.wrappers.TransformReward(env, one_number)
        space = gym.spaces.Box(-np.inf, np.inf, (1, gym.spaces.flatdim(env.observation_space)))
        return gym.wrappers.TransformObservation(env, lambda obs: obs.astype(np.float32).reshape(1, -1), space)
    from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, NoopResetEnv, WarpFrame  # slow to import

    kwargs["repeat_action_probability"] = protocol["sticky_actions"]
    kwargs["max_num_frames_per_episode"] = protocol["max_frames"]
    kwargs |= {"obs_type": "ram", "frameskip": 4} if args.obs_type == "ram" else {"frameskip": 1}
    env = gym.make(args.env_id, **kwargs)
    env = NoopResetEnv(env, protocol["noop_max"] // kwargs["frameskip"]) if protocol["noop_max"] else env
    if args.obs_type == "pixels":  # the maximum over two frames would garble bytes of RAM
        env = WarpFrame(MaxAndSkipEnv(env, skip=4), args.frame_size, args.frame_size)
        env = gym.wrappers.ReshapeObservation(env, (args.frame_size, args.frame_size))
    return gym.wrappers.FrameStackObservation(env, 4, padding_type="zero")


class Transition(NamedTuple):
    """One step of E environments, as the learner sees it."""

    obs: np.ndarray
    action: np.ndarray  # the one that was executed
    reward: np.ndarray  # its sign, on Atari
    next_obs: np.ndarray  # the true successor, also where the environment was then reset
    terminated: np.ndarray  # a lost life counts
    truncated: np.ndarray
    reset: np.ndarray  # the whole episode is over, so the next transition starts from a new observation


class Environments:
    """E environments of either back end, with lives, FIRE, reward signs and true scores handled in one place."""

    def __init__(self, args: Args, protocol: dict[str, Any], seeds: np.ndarray, video: bool = False):
        self.protocol = protocol
        self.native = protocol["atari"] and args.env_backend == "native" and args.obs_type == "pixels" and not video
        same_step = gym.vector.AutoresetMode.SAME_STEP  # the default mode invents a transition between episodes
        self.envs: Any
        if self.native:
            self.envs = ale_py.AtariVectorEnv(
                protocol["game"],
                len(seeds),
                num_threads=min(usable_cores(args), len(seeds)),
                autoreset_mode=same_step,
                img_height=args.frame_size,
                img_width=args.frame_size,
                noop_max=protocol["noop_max"],
                max_num_frames_per_episode=protocol["max_frames"],
                repeat_action_probability=protocol["sticky_actions"],
                full_action_space=protocol["full_action_space"],
                reward_clipping=False,  # it would lose the true score
                use_fire_reset=False,  # it would serve only the first life
            )
        else:
            makers = [lambda: make_env(args, protocol, video)] * len(seeds)
            self.envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=same_step)
        self.obs, info = self.envs.reset(seed=seeds if self.native else seeds.tolist())
        self.lives, self.must_fire = info.get("lives"), np.full(len(seeds), protocol["fire"])
        self.scores, self.lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)

    def send(self, action: np.ndarray) -> None:
        """Start a step. The native emulators work in the background until `recv`."""
        if action.min() < 0 or action.max() >= self.protocol["num_actions"]:  # the emulator would hang
            raise ValueError(f"actions out of range: {action}")
        self.action = np.where(self.must_fire, 1, action)
        if self.native:
            self.envs.send(self.action)

    def recv(self) -> tuple[Transition, list[tuple[int, float, int]]]:
        """Finish the step. Also returns (environment, true score, length) for each whole episode that ended."""
        result = self.envs.recv() if self.native else self.envs.step(self.action + self.protocol["first_action"])
        obs, reward, terminated, truncated, info = result
        self.scores += reward
        self.lengths += 1
        reset, next_obs, episodes = terminated | truncated, obs.copy(), []
        for i in np.flatnonzero(reset).tolist():
            next_obs[i] = info["final_obs"][i]
            episodes.append((i, float(self.scores[i]), int(self.lengths[i])))
            self.scores[i] = self.lengths[i] = 0
        if self.protocol["atari"]:
            lost_life = ~reset & (info["lives"] > 0) & (info["lives"] < self.lives)
            reward, terminated = np.sign(reward), terminated | lost_life
            self.lives, self.must_fire = info["lives"], (reset | lost_life) & self.protocol["fire"]
        transition = Transition(self.obs, self.action, reward, next_obs, terminated, truncated, reset)
        self.obs = obs
        return transition, episodes

    def close(self) -> None:
        self.envs.close()


def env_seeds(seed: int, step: int, count: int, evaluation: bool = False) -> np.ndarray:
    """Hashed rather than seed + i, so that neighbouring runs, resumes and evaluations share no environment."""
    return np.random.default_rng([seed, step, evaluation]).integers(2**31, size=count, dtype=np.int32)


# ---- Buffer ----


class Batch(NamedTuple):
    obs: Tensor  # [B, K, ...]
    action: Tensor  # [B]
    reward: Tensor  # [B], the discounted sum over up to n steps
    next_obs: Tensor  # [B, K, ...], after those steps
    discount: Tensor  # [B], gamma to the power of those steps, or 0 if they ended in termination


class ReplayBuffer:
    """A ring of frames, each stored once, and a ring of transitions that point into it.

    A transition names K + 1 frames: the first K are its observation and the last K the next one. Row i + E follows
    row i in the same environment. Frames are numbered from 1 as they arrive; 0 is the blank that pads a new stack.
    """

    def __init__(
        self, size: int, num_envs: int, obs_shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
    ):
        stack, *frame_shape = obs_shape
        self.num_envs, self.size, self.device = num_envs, size - size % num_envs, device
        self.capacity = self.size + 2 * num_envs * stack  # the oldest transitions still need their earlier frames
        self.data = {
            "frames": torch.empty((1 + self.capacity, *frame_shape), dtype=dtype, device=device),
            "slots": torch.empty((self.size, stack + 1), dtype=torch.int64, device=device),
            "action": torch.empty(self.size, dtype=torch.int64, device=device),
            "reward": torch.empty(self.size, dtype=torch.float32, device=device),
            "terminated": torch.empty(self.size, dtype=torch.bool, device=device),
            "truncated": torch.empty(self.size, dtype=torch.bool, device=device),
        }
        self.data["frames"][0].zero_()
        self.rows_added = self.frames_added = 0
        self.stacks = np.zeros((num_envs, stack), np.int64)  # frame numbers of each environment's observation
        self.oldest_frame: deque[int] = deque(maxlen=self.size // num_envs)  # for each step that can be sampled

    def __len__(self) -> int:
        return len(self.oldest_frame) * self.num_envs

    def slots(self, numbers: np.ndarray) -> np.ndarray:
        return np.where(numbers > 0, 1 + (numbers - 1) % self.capacity, 0)

    def add_frames(self, frames: np.ndarray) -> np.ndarray:
        numbers = self.frames_added + 1 + np.arange(len(frames))
        self.frames_added += len(frames)
        store = self.data["frames"]
        store[torch.from_numpy(self.slots(numbers)).to(self.device)] = torch.from_numpy(frames).to(store)
        return numbers

    def add(self, t: Transition) -> None:
        if (new := self.stacks[:, -1] == 0).any():
            self.stacks[new, -1] = self.add_frames(t.obs[new, -1])
        numbers = np.column_stack([self.stacks, self.add_frames(t.next_obs[:, -1])])  # [E, K + 1]
        self.stacks = np.where(t.reset[:, None], 0, numbers[:, 1:])
        row = self.rows_added % self.size
        for name in ("slots", "action", "reward", "terminated", "truncated"):
            value = self.slots(numbers) if name == "slots" else getattr(t, name)
            self.data[name][row : row + self.num_envs] = torch.from_numpy(value).to(self.data[name].dtype)
        self.rows_added += self.num_envs
        self.oldest_frame.append(int(numbers[numbers > 0].min()))
        while self.oldest_frame[0] <= self.frames_added - self.capacity:  # an episode takes one frame more than steps
            self.oldest_frame.popleft()

    def sample(self, batch_size: int, n_step: int, gamma: float) -> Batch:
        complete = len(self) - (n_step - 1) * self.num_envs  # the newest rows still wait for their later rewards
        return self.gather(torch.randint(complete, (batch_size,), device=self.device), n_step, gamma)

    def gather(self, index: Tensor, n_step: int, gamma: float) -> Batch:
        """The n-step transitions that start at `index`, counted from the oldest one held."""
        data, ahead = self.data, torch.arange(n_step, device=self.device)
        rows = (self.rows_added - len(self) + index[:, None] + ahead * self.num_envs) % self.size  # [B, n]
        ended = (data["terminated"][rows] | data["truncated"][rows]).long()
        within = ended.cumsum(1) == ended  # no episode ended before this step
        steps = within.sum(1)
        first, last = rows[:, 0], (rows[:, 0] + (steps - 1) * self.num_envs) % self.size
        slots = torch.stack([data["slots"][first, :-1], data["slots"][last, 1:]])  # [2, B, K]
        obs, next_obs = data["frames"].index_select(0, slots.flatten()).unflatten(0, slots.shape)
        reward = (data["reward"][rows] * gamma**ahead * within).sum(1)
        return Batch(obs, data["action"][first], reward, next_obs, gamma**steps * ~data["terminated"][last])

    def state_dict(self) -> dict[str, Any]:
        used = dict.fromkeys(self.data, self.rows_added) | {"frames": 1 + self.frames_added}
        # The trip through NumPy keeps torch.save from writing the unused rest of each tensor.
        data = {name: torch.from_numpy(x[: used[name]].cpu().numpy()) for name, x in self.data.items()}
        return {"data": data, "added": (self.rows_added, self.frames_added), "oldest_frame": list(self.oldest_frame)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state["data"].items():
            self.data[name][: len(saved)] = saved
        self.rows_added, self.frames_added = state["added"]
        self.oldest_frame.extend(state["oldest_frame"])
        newest = (self.rows_added - self.num_envs) % self.size
        self.data["truncated"][newest : newest + self.num_envs] = True  # a resumed run starts new episodes


def make_buffer(args: Args, protocol: dict[str, Any], device: torch.device) -> tuple[ReplayBuffer, float]:
    """The replay and its size in GiB: on the GPU if it fits there, otherwise in main memory."""
    layout = args.buffer_size, args.num_envs, protocol["obs_shape"], torch.uint8 if protocol["atari"] else torch.float32
    gib = sum(x.nbytes for x in ReplayBuffer(*layout, "meta").data.values()) / 2**30
    if device.type == "cuda" and gib + 2 < torch.cuda.mem_get_info(device)[0] / 2**30:
        return ReplayBuffer(*layout, device), gib
    require_memory(gib, "lower --buffer-size")
    return ReplayBuffer(*layout, "cpu"), gib


class Priorities:
    """Proportional sampling over the replay's rows, through a tree of sums: O(log n) a sample, a batch at a time.

    A node has 32 children, so that a million rows take 4 levels. Rows that cannot be sampled have priority 0.
    """

    def __init__(self, buffer: ReplayBuffer, n_step: int, alpha: float):
        self.buffer, self.n_step, self.alpha = buffer, n_step, alpha
        self.levels = [torch.zeros(math.ceil(buffer.size / 32), 32, device=buffer.device)]  # from the leaves up
        while len(self.levels[-1]) > 1:
            self.levels.append(torch.zeros(math.ceil(len(self.levels[-1]) / 32), 32, device=buffer.device))
        self.highest = torch.ones((), device=buffer.device)  # so far; every new row gets it
        self.first = self.end = 0  # the rows that have a priority, numbered as they arrived

    def write(self, rows: Tensor, priority: Tensor) -> None:
        for level in self.levels:
            level.view(-1)[rows] = priority
            rows = rows // 32
            priority = level[rows].sum(1)  # summed afresh, so rounding errors never build up

    def catch_up(self) -> None:
        """Drop the rows that have left the replay, and admit those whose n steps are complete."""
        b = self.buffer
        first, end = b.rows_added - len(b), b.rows_added - (self.n_step - 1) * b.num_envs
        gone, new = (self.first, min(first, self.end)), (max(first, self.end), end)
        for (start, stop), priority in ((gone, 0 * self.highest), (new, self.highest)):
            if start < stop:
                self.write(torch.arange(start, stop, device=b.device) % b.size, priority)
        self.first, self.end = first, end

    def sample(self, batch_size: int, beta: float) -> tuple[Tensor, Tensor]:
        """Indices for the replay's `gather`, and their importance weights, the largest of which is 1."""
        self.catch_up()
        rows = torch.zeros(batch_size, dtype=torch.int64, device=self.buffer.device)
        for level in reversed(self.levels):  # a child wins this race in proportion to its sum, and never with 0
            children = level[rows]
            rows = rows * 32 + (children / torch.empty_like(children).exponential_()).argmax(1)
        priority = self.levels[0].view(-1)[rows]
        return (rows - self.first) % self.buffer.size, (priority.min() / priority) ** beta

    def update(self, index: Tensor, td_error: Tensor) -> None:
        priority = (td_error.to(index.device).nan_to_num(1, 1, 1).abs() + 1e-6) ** self.alpha  # the log reports a NaN
        self.highest = torch.maximum(self.highest, priority.max())
        self.write((index + self.first) % self.buffer.size, priority)

    def state_dict(self) -> dict[str, Any]:
        return {"levels": self.levels, "highest": self.highest, "rows": (self.first, self.end)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for ours, saved in zip([*self.levels, self.highest], [*state["levels"], state["highest"]], strict=True):
            ours.copy_(saved)
        self.first, self.end = state["rows"]


# ---- Networks ----


class MotionConv2d(nn.Conv2d):
    """Damps what all stacked frames share to a tenth. Doing that to the kernel is cheaper than to the input."""

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight - 0.9 * self.weight.mean(1, keepdim=True), self.bias, self.stride)


class PixelEncoder(nn.Module):
    """Convolutions over uint8 frames [B, K, H, W]. This is the only place where pixels are scaled."""

    def __init__(self, obs_shape: Sequence[int], convs: Sequence[tuple[int, int, int]], centered: bool):
        super().__init__()
        channels, side, _ = obs_shape
        self.scale = 8 / 255 if centered else 1 / 255  # what moves is small and faint beside the background
        self.mean_frame = nn.Buffer(torch.zeros(side, side, channels)) if centered else None
        self.layers = nn.Sequential()
        for out_channels, kernel, stride in convs:
            if kernel > side:
                raise UsageError(f"a kernel of {kernel} meets a side of {side}; raise --frame-size or change --convs")
            conv = MotionConv2d if centered and not self.layers else nn.Conv2d
            self.layers.extend([conv(channels, out_channels, kernel, stride), nn.ReLU(inplace=True)])
            channels, side = out_channels, (side - kernel) // stride + 1
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.out_features = channels * side * side

    def forward(self, frames: Tensor) -> Tensor:
        x = torch.stack(frames.unbind(1), -1).float()  # [B, H, W, K]: convolutions are faster with channels last
        if self.mean_frame is not None:
            x -= self.mean_frame
        return self.layers(x.mul_(self.scale).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)


class VectorEncoder(nn.Module):
    """Flattens [B, K, ...]. Bytes are the console's RAM, and this is the only place where they are scaled."""

    def forward(self, obs: Tensor) -> Tensor:
        return (obs / 255 if obs.dtype == torch.uint8 else obs).flatten(1)


class Body(nn.Module):
    """Observations to features [B, F]: an encoder, then the hidden layers. Only this part may run in bf16."""

    def __init__(self, args: Args, obs_shape: Sequence[int]):
        super().__init__()
        self.bf16, pixels = args.precision == "bf16", len(obs_shape) == 3
        self.encoder = PixelEncoder(obs_shape, args.convs, args.center_frames) if pixels else VectorEncoder()
        self.width = self.encoder.out_features if isinstance(self.encoder, PixelEncoder) else math.prod(obs_shape)
        self.hidden = nn.Sequential()
        for size in args.hidden_sizes:
            norm = nn.LayerNorm(size) if args.layer_norm else nn.Identity()
            self.hidden.extend([nn.Linear(self.width, size), norm, nn.ReLU()])
            self.width = size
        for name, weight in self.named_parameters():
            if pixels and args.center_frames and name.endswith("bias"):  # random biases would drown what moves
                nn.init.zeros_(weight)

    def center(self, obs: Tensor) -> None:
        """Make the mean frame of `obs` the background that a centred pixel encoder subtracts."""
        if isinstance(self.encoder, PixelEncoder) and self.encoder.mean_frame is not None:
            self.encoder.mean_frame.copy_(obs[:, -1].float().mean(0)[..., None])

    def forward(self, obs: Tensor) -> Tensor:
        with torch.autocast(obs.device.type, torch.bfloat16, cache_enabled=False) if self.bf16 else nullcontext():
            return self.hidden(self.encoder(obs)).float()  # a head in bf16 would blur close actions


class QNetwork(nn.Module):
    """Observations to the value of each action, [B, A]."""

    def __init__(self, args: Args, obs_shape: Sequence[int], num_actions: int):
        super().__init__()
        self.dueling, self.body = args.dueling, Body(args, obs_shape)
        self.head = nn.Linear(self.body.width, num_actions + args.dueling)
        for weight in self.head.parameters():  # LayerNorm's large features would start the actions far apart
            weight.data *= 0.05 if args.layer_norm else 1

    def forward(self, obs: Tensor) -> Tensor:
        q = self.head(self.body(obs))
        if self.dueling:
            value, advantage = q[:, :1], q[:, 1:]
            return value + advantage - advantage.mean(1, keepdim=True)
        return q


# ---- Losses ----


def of_action(values: Tensor, action: Tensor) -> Tensor:
    """Each row's entry for its action: [B, A, ...] and [B] to [B, ...]."""
    assert action.shape == values.shape[:1], (action.shape, values.shape)
    return values[torch.arange(len(action), device=action.device), action]


def q_targets(reward: Tensor, discount: Tensor, next_q: Tensor, chooser: Tensor) -> Tensor:
    """Bellman targets [B] from `next_q` [B, A], at the action that is best under `chooser` [B, A]."""
    assert reward.shape == discount.shape == next_q.shape[:1], (reward.shape, discount.shape, next_q.shape)
    return reward + discount * of_action(next_q, chooser.argmax(1))


def td_loss(q: Tensor, targets: Tensor, weight: Tensor | None = None, huber: bool = False) -> Tensor:
    """The mean over rows of the squared or Huber error, each row times its importance weight. All are [B]."""
    weight = torch.ones_like(q) if weight is None else weight
    assert q.ndim == 1 and q.shape == targets.shape == weight.shape, (q.shape, targets.shape, weight.shape)
    return (weight * (F.huber_loss(q, targets, reduction="none") if huber else (q - targets) ** 2)).mean()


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

    def __init__(self, args: Args, obs_shape: Sequence[int], num_actions: int, device: torch.device):
        self.args, self.num_actions, self.device = args, num_actions, device
        self.online = QNetwork(args, obs_shape, num_actions).to(device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        lr = torch.tensor(args.learning_rate, device=device)  # a tensor, so that a CUDA graph sees it change
        self.momenta = {w: torch.zeros_like(w) for w in self.online.body.parameters() if args.muon and w.ndim > 1}
        rest = [w for w in self.online.parameters() if w not in self.momenta]
        self.optimizer = torch.optim.AdamW(
            rest, lr, eps=args.adam_eps, weight_decay=args.weight_decay, fused=True, capturable=args.cuda_graphs
        )

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.online(obs).argmax(1)

    def play(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The policy that is evaluated."""
        return epsilon_greedy(self, obs, self.args.eval_epsilon, rng)

    def loss(self, batch: Batch, weight: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, with the mean value of the actions taken and each row's error."""
        with torch.no_grad():
            next_q = self.target(batch.next_obs)
            chooser = self.online(batch.next_obs) if self.args.double else next_q
            targets = q_targets(batch.reward, batch.discount, next_q, chooser)
        q = of_action(self.online(batch.obs), batch.action)
        loss = td_loss(q, targets, weight, self.args.huber)
        return loss, {"td_loss": loss.detach(), "q_values": q.detach().mean(), "td_error": targets - q.detach()}

    def update(self, batch: Batch, weight: Tensor | None = None) -> dict[str, Tensor]:
        loss, metrics = self.loss(batch, weight)
        self.online.zero_grad()
        loss.backward()
        if self.args.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.online.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        lr = self.optimizer.param_groups[0]["lr"]
        for matrix, momentum in self.momenta.items():
            matrix.detach().mul_(1 - lr * self.args.weight_decay)
            muon_step(matrix, momentum, lr)
        return metrics

    def sync_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())

    def center_frames(self, obs: Tensor) -> None:
        self.online.body.center(obs)
        self.target.body.center(obs)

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


def epsilon_greedy(agent: Agent, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    explore, action = rng.random(len(obs)) < epsilon, rng.integers(agent.num_actions, size=len(obs))
    if explore.all():
        return action
    return np.where(explore, action, agent.act(torch.as_tensor(obs, device=agent.device)).cpu().numpy())


def epsilon_at(args: Args, step: int, planned: int) -> float:
    """`planned` is the length that the run began with: extending it must not raise epsilon again."""
    if step < args.learning_starts:
        return 1.0
    decay_steps = max(1, round(args.exploration_fraction * planned))
    return args.end_e + (args.start_e - args.end_e) * max(0.0, 1 - step / decay_steps)


def learning_rate_at(args: Args, step: int) -> float:
    return args.learning_rate * (max(0.0, 1 - step / args.total_timesteps) if args.anneal_lr else 1.0)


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


def evaluate(
    args: Args, protocol: dict[str, Any], agent: Agent, video: Path, stop: Sequence[int] = ()
) -> dict[str, Any]:
    """Play whole episodes with fresh environments and generators, until done or until `stop` holds a signal."""
    if args.eval_episodes == 0:
        return {"eval_returns": [], "eval_mean": None}
    if not protocol["atari"]:
        args = replace(args, env_kwargs=args.env_kwargs | {"max_episode_steps": protocol["max_eval_steps"]})
    count = 1 if args.capture_video else min(args.num_envs, args.eval_episodes)
    quota = (args.eval_episodes + np.arange(count)) // count  # taking the first to finish would favour short episodes
    seeds = env_seeds(args.seed, 0, count, evaluation=True)
    rng, returns, writer = np.random.default_rng(seeds), list[float](), None
    with closing(Environments(args, protocol, seeds, args.capture_video)) as envs, ExitStack() as open_video:
        while quota.any() and not stop:
            if args.capture_video:
                if writer is None or writer.closed:
                    video.parent.mkdir(exist_ok=True)
                    path = f"{video}-seed{args.seed}-sticky{protocol.get('sticky_actions', 0)}-{len(returns)}.mp4"
                    imageio = importlib.import_module("imageio.v2")
                    writer = open_video.enter_context(imageio.get_writer(path, fps=30, macro_block_size=2))
                writer.append_data(envs.envs.render()[0])
            envs.send(agent.play(envs.obs, rng))
            for i, score, _ in envs.recv()[1]:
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
    protocol = env_protocol(args)
    device, precision = set_up_machine(args, protocol["atari"])
    if args.split_cores:
        torch.set_num_threads(math.ceil(usable_cores(args) / 2))
    agent = Agent(replace(args, precision=precision), protocol["obs_shape"], protocol["num_actions"], device)
    rng, folder = np.random.default_rng(args.seed), args.resume or args.evaluate
    c = restore(folder, agent, rng) if folder else Counters(args.total_timesteps, learned=args.learning_starts)
    if args.evaluate:
        return {"steps": c.step} | evaluate(args, protocol, agent, Path(args.evaluate, f"videos/step{c.step}"))
    require(args, "total_timesteps", f"at least the {c.step} steps done", lambda x: x + args.num_envs > c.step)

    buffer, gib = make_buffer(args, protocol, device)
    priorities = Priorities(buffer, args.n_step, args.priority_alpha) if args.prioritized else None
    if folder and (path := Path(folder, "replay.pt")).exists():
        buffer.load_state_dict(saved := load(path, "delete it to resume without", mmap=True))
        if priorities:
            priorities.load_state_dict(saved["priorities"])
        saved.clear()  # lets go of the mapped file
    if args.compile:
        agent.loss = torch.compile(agent.loss)  # type: ignore[method-assign]
    update = agent.update
    if args.cuda_graphs:
        update = importlib.import_module("tensordict.nn").CudaGraphModule(update, warmup=5)

    def learn() -> dict[str, Tensor]:
        if not priorities:
            return update(Batch(*(x.to(device) for x in buffer.sample(args.batch_size, args.n_step, args.gamma))))
        beta = args.priority_beta + (1 - args.priority_beta) * min(1.0, c.step / c.planned)
        index, weight = priorities.sample(args.batch_size, beta)
        batch = buffer.gather(index, args.n_step, args.gamma)
        metrics = update(Batch(*(x.to(device) for x in batch)), weight.to(device))
        priorities.update(index, metrics["td_error"])
        return metrics

    envs = Environments(args, protocol, env_seeds(args.seed, c.step, args.num_envs))
    with closing(envs), ExitStack() as exits:
        run_dir = claim_folder(args, protocol, exits, device=str(device), precision=precision)
        run = Run(args, run_dir, c, "epsilon learning_rate", "td_loss q_values", exits)
        run.banner(protocol, device, precision, f"replay: {gib:.2g} GiB on {buffer.device}")
        if not args.resume:
            run.checkpoint(agent, rng)
        elif not len(buffer) and not run.finished():
            c.learned = c.step + args.learning_starts
            print(f"No saved replay: the saved policy refills it for {args.learning_starts} steps before it learns.")

        while not run.finished() and not run.signals:
            epsilon, learning_rate = epsilon_at(args, c.step, c.planned), learning_rate_at(args, c.step)
            envs.send(epsilon_greedy(agent, envs.obs, epsilon, rng))
            c.step += args.num_envs
            run.lap("act")

            # Learn while the emulators work. Steps are counted off singly, so no period depends on their number.
            agent.optimizer.param_groups[0]["lr"].fill_(learning_rate)
            while c.learned < c.step and len(buffer) >= args.n_step * args.num_envs:
                c.learned += 1
                if c.learned % args.train_frequency == 0:
                    if args.center_frames and c.updates == 0:
                        agent.center_frames(buffer.sample(1024, 1, args.gamma).next_obs)
                    for _ in range(args.gradient_steps):
                        run.record_update(learn())
                if c.learned % args.target_network_frequency == 0:
                    agent.sync_target()
            run.lap("learn")

            transition, episodes = envs.recv()
            buffer.add(transition)
            run.lap("env")

            run.record_step(episodes)
            if run.due(args.log_frequency) or run.finished():
                run.log(epsilon, learning_rate)
            if run.due(args.eval_frequency) and args.eval_episodes:
                scores = evaluate(args, protocol, agent, run.dir / f"videos/step{c.step}", run.signals)
                run.lap(None)
                if not run.signals:
                    run.write("evaluations", c.step, scores["eval_mean"])
            if run.due(args.checkpoint_frequency) or run.finished():
                run.checkpoint(agent, rng)

        run.bar.close()
        scores = evaluate(args, protocol, agent, run.dir / f"videos/step{c.step}", run.signals)
        if run.signals:
            run.checkpoint(agent, rng)
            run.suspend(buffer.state_dict() | {"priorities": priorities and priorities.state_dict()})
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
