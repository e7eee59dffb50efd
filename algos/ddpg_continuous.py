# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13,<3", "gymnasium>=1.4,<2", "numpy>=2", "tyro>=1.0.17,<2", "tensorboard>=2.20",
#     "tqdm>=4.66", "filelock"]
# ///
"""DDPG: Continuous Control with Deep Reinforcement Learning (Lillicrap et al., arXiv 1509.02971).

    the critic Q(s, a) regresses on r + gamma * Q_target(s', mu_target(s'))
    the actor mu(s) maximises Q(s, mu(s))

    python ddpg_continuous.py --env-id HalfCheetah-v5
    python ddpg_continuous.py --preset fast --run-dir runs/pendulum
    python ddpg_continuous.py --evaluate runs/pendulum --capture-video

Departures from the paper, as in CleanRL: Gaussian noise by default, a random warm-up, the actor and the targets move
every second update, the action joins the critic's first layer, and there is no batch norm or weight decay.

Shapes: B batch, E environments, A action dimensions, F features. Inside the agent, actions lie between -1 and 1.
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
    """Train, resume or evaluate DDPG. A step is one action in one environment; periods count all environments."""

    algorithm: ClassVar[str] = "ddpg_continuous"  # a checkpoint opens only in a script of the same algorithm
    by_task: ClassVar[dict[tuple[str, str], dict[str, Any]]] = {  # (preset, env id): the defaults that differ there
        ("fast", "MountainCarContinuous-v0"): {"noise": "ou", "ou_theta": 0.02, "exploration_noise": 0.15,
                                               "gamma": 0.995},
    }  # fmt: skip

    total_timesteps: Count = 1_000_000  # steps to train for
    learning_rate: float = 3e-4  # Adam's step size, for the actor and the critic
    gamma: float = 0.99  # discount per step
    tau: float = 0.005  # share of the way that the targets move in each update of the actor
    buffer_size: Count = 1_000_000  # transitions in the replay
    batch_size: Count = 256  # transitions per update
    learning_starts: Count = 25_000  # steps of random play before the first update
    train_frequency: Count = 1  # steps between updates of the critic
    policy_frequency: Count = 2  # updates of the critic for each one of the actor and the targets
    noise: Literal["gaussian", "ou"] = "gaussian"  # independent at each step, or an Ornstein-Uhlenbeck process
    exploration_noise: float = 0.1  # deviation of the noise that a step adds, in half-ranges of the action
    ou_theta: float = 0.15  # share of the Ornstein-Uhlenbeck noise that fades in a step
    hidden_sizes: tuple[int, ...] = (256, 256)  # units of each hidden layer
    layer_norm: bool = False  # LayerNorm after each hidden layer of the critic
    normalize_obs: bool = False  # standardise each input by its running mean and deviation

    env_id: str = "Pendulum-v1"  # a Gymnasium id with a bounded Box of actions, or module:Id
    env_kwargs: Json = field(default_factory=dict)  # JSON object for gym.make
    num_envs: Count = 4  # environments that step together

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
    checkpoint_frequency: Count = 20_000  # steps between checkpoints
    log_frequency: Count = 2_000  # steps between rows of the log
    track: bool = False  # mirror the log to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # project for --track
    device: str = "auto"  # cpu, cuda, cuda:1, mps; auto tries CUDA, then MPS, then the CPU
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is fp32; bf16 applies to the hidden layers
    threads: Count | Literal["auto"] = "auto"  # cores to use; auto is all that the process may use
    compile: bool = False  # run the losses and their gradients through torch.compile
    cuda_graphs: bool = False  # replay each update as one CUDA graph

    def __post_init__(self) -> None:
        sizes = "total_timesteps batch_size num_envs learning_rate"
        periods = "train_frequency policy_frequency checkpoint_frequency log_frequency"
        amounts = "exploration_noise learning_starts eval_episodes eval_frequency"
        require(self, f"{sizes} {periods}", "above 0", lambda x: 0 < x < math.inf)
        require(self, amounts, "0 or more", lambda x: 0 <= x < math.inf)
        require(self, "gamma", "between 0 and 1", lambda x: 0 <= x <= 1)
        require(self, "tau ou_theta", "above 0 and at most 1", lambda x: 0 < x <= 1)
        require(self, "hidden_sizes", "positive numbers", lambda x: np.size(x) > 0 and np.min(x) > 0)
        require(self, "buffer_size", "at least --num-envs", lambda x: x >= self.num_envs)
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
        preset="fast", total_timesteps=20_000, learning_rate=1e-3, gamma=0.98, tau=0.02, batch_size=128,
        learning_starts=1_000, train_frequency=2, hidden_sizes=(128, 128), normalize_obs=True,
    ),
}
# fmt: on


# ---- Environment ----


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


def make_control_task(args: Args, **kwargs: Any) -> gym.Env:
    """One environment with flat observations [F] and flat actions [A] between -1 and 1. Add your own wrappers here."""
    env = gym.make(args.env_id, **args.env_kwargs | kwargs)
    box, space = env.action_space, env.observation_space
    if not isinstance(box, gym.spaces.Box) or not np.issubdtype(box.dtype, np.floating):
        raise UsageError(f"{args.env_id} has the discrete or mixed actions {box}; DDPG needs a Box of floats")
    low, high = box.low.astype(float), box.high.astype(float)
    if np.abs([low, high]).max() > 1e30:  # the largest float32 often stands for infinity
        raise UsageError(f"{args.env_id} has the unbounded actions {box}; give its Box a finite low and high")

    def rescale(action: np.ndarray) -> np.ndarray:
        return (low + (action.reshape(low.shape) + 1) / 2 * (high - low)).clip(low, high).astype(box.dtype)

    def flatten(obs: Any) -> np.ndarray:
        parts: list[Any] = [gym.spaces.flatten(part, x) for _, part, x in leaves(space, obs)]
        return np.concatenate(parts, dtype=np.float32)

    width = sum(gym.spaces.flatdim(part) for _, part, _ in leaves(space, space))
    env = gym.wrappers.TransformAction(RequireFinite(env), rescale, gym.spaces.Box(-1, 1, (low.size,)))
    return gym.wrappers.TransformObservation(env, flatten, gym.spaces.Box(-np.inf, np.inf, (width,)))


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
    obs: Tensor  # [B, F]
    action: Tensor  # [B, A]
    reward: Tensor  # [B]
    next_obs: Tensor  # [B, F]
    terminated: Tensor  # [B], 1 or 0. A time limit is 0, so its target bootstraps from the final observation


class FlatReplay:
    """A ring with one row for each transition, so that a batch is a single lookup. On the GPU if it fits there."""

    def __init__(self, size: int, obs_size: int, action_size: int, device: torch.device):
        self.widths, self.added = [obs_size, action_size, 1, obs_size, 1], 0
        self.gib = 4 * size * sum(self.widths) / 2**30
        if device.type != "cuda" or self.gib + 2 > torch.cuda.mem_get_info(device)[0] / 2**30:
            require_memory(self.gib, "lower --buffer-size")
            device = torch.device("cpu")
        self.rows = torch.empty((size, sum(self.widths)), device=device)

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, steps: Sequence[Step]) -> None:
        for s in steps:
            row = np.concatenate([s.obs, s.action, [s.reward], s.next_obs, [s.terminated]], dtype=np.float32)
            self.rows[self.added % len(self.rows)] = torch.from_numpy(row)
            self.added += 1

    def sample(self, batch_size: int, device: torch.device) -> Batch:
        rows = self.rows.index_select(0, torch.randint(len(self), (batch_size,), device=self.rows.device))
        obs, action, reward, next_obs, terminated = rows.to(device).split(self.widths, 1)
        return Batch(obs, action, reward[:, 0], next_obs, terminated[:, 0])

    def state_dict(self) -> dict[str, Any]:
        # The trip through NumPy keeps torch.save from writing the unused rest of the tensor.
        return {"rows": torch.from_numpy(self.rows[: self.added].cpu().numpy()), "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows[: state["added"]], self.added = state["rows"], state["added"]


# ---- Networks ----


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


class Normalizer(nn.Module):
    """Standardises each input by the mean and variance of all that it has observed."""

    def __init__(self, size: int):
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean, self.variance = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))

    def observe(self, obs: Tensor) -> None:
        share, shift = len(obs) / self.count.add_(len(obs)), obs.mean(0) - self.mean
        self.variance.lerp_(obs.var(0, correction=0) + (1 - share) * shift**2, share)
        self.mean.add_(share * shift)

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-10, 10)


class ActorAndCritic(nn.Module):
    def __init__(self, args: Args, obs_size: int, action_size: int):
        super().__init__()
        self.actor = MLP(args, obs_size, action_size, layer_norm=False)
        self.critic = MLP(args, obs_size + action_size, 1, args.layer_norm)

    def mu(self, obs: Tensor) -> Tensor:
        return self.actor(obs).tanh()

    def q(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critic(torch.cat([obs, action], 1)).squeeze(1)


# ---- Losses ----


def critic_loss(q: Tensor, reward: Tensor, terminated: Tensor, next_q: Tensor, gamma: float) -> Tensor:
    """The mean squared error of `q` against the one-step target. All are [B]."""
    assert q.shape == reward.shape == terminated.shape == next_q.shape, (q.shape, reward.shape, next_q.shape)
    return nn.functional.mse_loss(q, reward + gamma * (1 - terminated) * next_q)


# ---- Agent ----


class Agent:
    """The networks and their optimiser. `act`, the losses and the updates neither read from the device nor upload."""

    def __init__(self, args: Args, obs_size: int, action_size: int, device: torch.device):
        self.args, self.device = args, device
        self.online = ActorAndCritic(args, obs_size, action_size).to(device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.normalizer = Normalizer(obs_size).to(device) if args.normalize_obs else nn.Identity()
        self.weights, self.target_weights = (list[Tensor](x.parameters()) for x in (self.online, self.target))
        self.actor_weights, self.critic_weights = (list(x.parameters()) for x in self.online.children())
        lr = torch.tensor(args.learning_rate, device=device)
        # One Adam serves both networks: a step passes over the weights that have no gradient.
        self.optimizer = torch.optim.Adam(self.weights, lr, fused=True, capturable=args.cuda_graphs)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.online.mu(self.normalizer(obs))

    def policy(self) -> Callable[[list[np.ndarray]], np.ndarray]:
        """A player without noise."""

        def play(obs: list[np.ndarray]) -> np.ndarray:
            actions = self.act(torch.as_tensor(np.array(obs), device=self.device)).cpu().numpy()
            if np.isnan(actions).any():  # the environment would get the blame
                raise UsageError("the actor is not finite: scale rewards and observations, or lower --learning-rate")
            return actions

        return play

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The critic's loss, and the mean value of the actions taken."""
        next_obs = self.normalizer(batch.next_obs)
        next_q = self.target.q(next_obs, self.target.mu(next_obs))
        q = self.online.q(self.normalizer(batch.obs), batch.action)
        return critic_loss(q, batch.reward, batch.terminated, next_q, self.args.gamma), q.detach().mean()

    def actor_loss(self, batch: Batch) -> Tensor:
        obs = self.normalizer(batch.obs)
        return -self.online.q(obs, self.online.mu(obs)).mean()

    def critic_gradients(self, batch: Batch) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        loss, q_values = self.loss(batch)
        return torch.autograd.grad(loss, self.critic_weights), {"qf1_loss": loss.detach(), "qf1_values": q_values}

    def actor_gradients(self, batch: Batch) -> tuple[tuple[Tensor, ...], Tensor]:
        loss = self.actor_loss(batch)
        return torch.autograd.grad(loss, self.actor_weights), loss.detach()  # none for the critic's own weights

    def descend(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.contiguous()  # fused Adam ignores strides
        self.optimizer.step()
        for weight in weights:
            weight.grad = None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """One step of the critic."""
        gradients, losses = self.critic_gradients(batch)
        self.descend(self.critic_weights, gradients)
        return losses

    def update_actor(self, batch: Batch) -> Tensor:
        """One step of the actor, and of both targets."""
        gradients, loss = self.actor_gradients(batch)
        self.descend(self.actor_weights, gradients)
        with torch.no_grad():
            torch._foreach_lerp_(self.target_weights, self.weights, self.args.tau)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("online", "target", "normalizer", "optimizer")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("online", "target", "normalizer"):
            getattr(self, name).load_state_dict(state[name])
        groups = self.optimizer.state_dict()["param_groups"]  # the saved ones belong to the device that saved them
        self.optimizer.load_state_dict(state["optimizer"] | {"param_groups": groups})


def next_noise(args: Args, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Exploration noise [E, A]. Gaussian noise is the Ornstein-Uhlenbeck process that forgets everything each step."""
    kept = 1 - args.ou_theta if args.noise == "ou" else 0
    return kept * noise + rng.normal(0, args.exploration_noise, noise.shape)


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
    with probe(args, make_control_task) as (env, protocol):
        obs_size, action_size = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
        protocol |= {"obs_size": obs_size, "actions": str(env.unwrapped.action_space)}
    device, precision = set_up_machine(args, atari=False)
    agent = Agent(replace(args, precision=precision), obs_size, action_size, device)
    rng, folder = np.random.default_rng(args.seed), args.resume or args.evaluate
    c = restore(folder, agent, rng) if folder else Counters(args.total_timesteps, learned=args.learning_starts)

    def evaluation(folder: Path, stop: Sequence[int] = ()) -> dict[str, Any]:
        video = folder / f"videos/step{c.step}"
        return play_episodes(args, make_control_task, protocol["max_eval_steps"], agent, video, stop)

    if args.evaluate:
        return {"steps": c.step} | evaluation(Path(args.evaluate))
    require(args, "total_timesteps", f"at least the {c.step} steps done", lambda x: x + args.num_envs > c.step)

    buffer = FlatReplay(args.buffer_size, obs_size, action_size, device)
    if folder and (path := Path(folder, "replay.pt")).exists():
        buffer.load_state_dict(load(path, "delete it to resume without", mmap=True))
    if args.compile:
        torch._dynamo.config.trace_autograd_ops = True  # so that a loss and its gradient are one graph
        for name in ("critic_gradients", "actor_gradients"):
            setattr(agent, name, torch.compile(getattr(agent, name), options={"cpp_wrapper": device.type == "cpu"}))
    update, update_actor, policy = agent.update, agent.update_actor, agent.policy()
    if args.cuda_graphs:
        graphed = importlib.import_module("tensordict.nn").CudaGraphModule
        update, update_actor = graphed(update, warmup=5), graphed(update_actor, warmup=5)
    noise, actor_loss = np.zeros((args.num_envs, action_size)), None

    envs = Tasks(lambda: make_control_task(args), env_seeds(args.seed, c.step, args.num_envs))
    with closing(envs), ExitStack() as exits:
        run_dir = claim_folder(args, protocol, exits, device=str(device), precision=precision)
        run = Run(args, run_dir, c, "", "qf1_loss qf1_values actor_loss", exits)
        run.banner(protocol, device, precision, f"replay: {buffer.gib:.2g} GiB on {buffer.rows.device}")
        if not args.resume:
            run.checkpoint(agent, rng)
        elif not len(buffer) and not run.finished():
            c.learned = c.step + args.learning_starts
            print(f"No saved replay: the saved policy refills it for {args.learning_starts} steps before it learns.")

        while not run.finished() and not run.signals:
            if isinstance(agent.normalizer, Normalizer):
                agent.normalizer.observe(torch.as_tensor(np.array(envs.obs), device=device))
            if c.step < args.learning_starts:
                actions = rng.uniform(-1, 1, noise.shape)
            else:
                noise = next_noise(args, noise, rng)
                actions = (policy(envs.obs) + noise).clip(-1, 1)
            run.lap("act")

            steps, episodes = envs.step(actions)
            buffer.add(steps)
            noise[[i for i, _, _ in episodes]] = 0
            c.step += args.num_envs
            run.lap("env")

            while c.learned < c.step:  # counted off singly, so that no period depends on E
                c.learned += 1
                if c.learned % args.train_frequency == 0:
                    losses = update(batch := buffer.sample(args.batch_size, device))
                    if (c.updates + 1) % args.policy_frequency == 0:
                        actor_loss = update_actor(batch)
                    elif actor_loss is None:  # for the log, until the actor's first step
                        actor_loss = agent.actor_loss(batch).detach()
                    run.record_update(losses | {"actor_loss": actor_loss})
            run.lap("learn")

            run.record_step(episodes)
            if run.due(args.log_frequency) or run.finished():
                run.log()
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
