# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11,<3", "gymnasium>=1.4,<2", "numpy>=2", "tyro>=1.0.17,<2", "tensorboard>=2.22",
#     "tqdm>=4.66", "filelock>=3.14"]
# ///
"""DDPG: Continuous Control with Deep Reinforcement Learning (Lillicrap et al., arXiv 1509.02971).

    the critic Q(s, a) regresses on r + gamma * Q_target(s', mu_target(s'))
    the actor mu(s) maximises Q(s, mu(s))

Departures from the paper, as in CleanRL: Gaussian noise by default, a random warm-up, the actor and the targets move
every second update, the action joins the critic's first layer, and there is no batch norm or weight decay.

Shapes: B batch, E environments, A action dimensions, F features. Inside the agent, actions lie between -1 and 1.
"""

from __future__ import annotations

import copy
import csv
import json
import os
import random
import re
import shlex
import signal
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, get_args, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass(frozen=True)
class Args:
    """Train, resume or evaluate DDPG. A step is one action in one environment; periods count all environments."""

    # A type holds its flag's range. Free flags may change on --resume and --evaluate, EvalFree ones on --evaluate.
    algorithm: ClassVar[str] = "ddpg_continuous"  # a checkpoint opens only in a script of the same algorithm
    by_task: ClassVar[dict[tuple[str, str], dict[str, Any]]] = {  # (preset, env id): the defaults that differ there
        ("fast", "MountainCarContinuous-v0"): {"noise": "ou", "ou_theta": 0.02, "exploration_noise": 0.15,
                                               "gamma": 0.995},
    }  # fmt: skip

    env_id: str = "Pendulum-v1"  # a Gymnasium id with a bounded Box of actions, or module:Id
    preset: Literal["reference", "fast"] = "reference"  # defaults that other flags override
    run_dir: str | None = None  # a new or empty folder for the run; None makes one under runs/
    resume: Free[str | None] = None  # run folder to continue
    evaluate: Free[str | None] = None  # run folder, or its best.pt, whose agent to evaluate, without training
    init_from: str | None = None  # run folder, or its best.pt, from whose weights a new run starts

    total_timesteps: Free[Size] = 1_000_000  # steps to train for
    learning_rate: Positive = 3e-4  # Adam's step size, for the actor and the critic
    gamma: Share = 0.99  # discount per step
    tau: Rate = 0.005  # share of the way that the targets move in each update of the actor
    buffer_size: Size = 1_000_000  # transitions in the replay
    batch_size: Size = 256  # transitions per update
    learning_starts: Count = 25_000  # steps of random play before the first update
    train_frequency: Size = 1  # steps between updates of the critic
    policy_frequency: Size = 2  # updates of the critic for each one of the actor and the targets
    noise: Literal["gaussian", "ou"] = "gaussian"  # independent at each step, or an Ornstein-Uhlenbeck process
    exploration_noise: Amount = 0.1  # deviation of the noise that a step adds, in half-ranges of the action
    ou_theta: Rate = 0.15  # share of the Ornstein-Uhlenbeck noise that fades in a step
    hidden_sizes: tuple[Size, ...] = (256, 256)  # units of each hidden layer
    layer_norm: bool = False  # LayerNorm after each hidden layer of the critic
    normalize_obs: bool = False  # standardise each input by its running mean and deviation

    num_envs: Size = 4  # environments that step together
    env_kwargs: EvalFree[Json] = field(default_factory=dict)  # JSON object for gym.make

    seed: EvalFree[Count] = 1  # governs weights, exploration, sampling and environments
    exp_name: str = algorithm  # part of the default run folder's name
    target_return: Free[Real | None] = None  # stop when the last 10 training episodes average this score
    eval_episodes: Free[Count] = 10  # episodes per evaluation; 0 skips it
    eval_frequency: Free[Count] = 0  # steps between evaluations; 0 is only the last. best.pt keeps the best
    capture_video: Free[bool] = False  # film each evaluation episode to videos/
    checkpoint_frequency: Free[Size] = 20_000  # steps between checkpoints
    log_frequency: Free[Size] = 2_000  # steps between rows of the log
    track: Free[bool] = False  # mirror the log to Weights & Biases
    wandb_project_name: Free[str] = "onefile-rl"  # project for --track
    device: Free[str] = "auto"  # cpu, cuda, cuda:1, mps; auto is CUDA if there is one, else the CPU
    precision: Free[Literal["auto", "fp32", "bf16"]] = "auto"  # auto is fp32; bf16 applies to the hidden layers
    threads: Free[Size | Literal["auto"]] = "auto"  # cores to use; auto is PyTorch's choice
    compile: Free[bool] = False  # run the updates through torch.compile
    cuda_graphs: Free[bool] = False  # replay acting and learning as CUDA graphs


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast", total_timesteps=20_000, learning_rate=1e-3, gamma=0.98, tau=0.02, batch_size=128,
        learning_starts=1_000, train_frequency=2, hidden_sizes=(128, 128), normalize_obs=True,
    ),
}  # fmt: skip


# ---- Training ----
def train(args: Args) -> dict[str, Any]:
    """Train a new agent, or continue or evaluate a saved one, and return the result."""
    envs = Environments(args)
    agent = make_agent(args, envs)
    if args.evaluate:
        return evaluate_saved(args, envs, agent, Path(args.evaluate))
    buffer = FlatReplay(args.buffer_size, envs.obs_size, envs.action_size, agent.device, envs.dtype)
    update = graphed(partial(learn, args, agent, buffer), agent, buffer.device)
    warm_up, noise = max(args.learning_starts, args.num_envs), np.zeros((args.num_envs, envs.action_size))

    with Run(args, envs, agent, buffer, warm_up) as run:
        while not run.finished():
            if isinstance(agent.normalizer, Normalizer):
                agent.normalizer.observe(torch.as_tensor(envs.obs, device=agent.device))
            if run.step < args.learning_starts:
                action: Any = run.rng.uniform(-1, 1, noise.shape)
            else:
                noise = next_noise(args, noise, run.rng)
                action = (agent.play(envs.obs) + noise).clip(-1, 1)

            # Learn before stepping, so that a GPU works while the environments do. No period depends on E.
            steps = run.next_steps()  # E of them, or none while a resume refills the replay
            for step in steps:
                if step > warm_up and step % args.train_frequency == 0:
                    with_actor = (run.updates + 1) % args.policy_frequency == 0
                    run.record_update(update(with_actor))

            transition, episodes = envs.step(action)
            buffer.add(transition)
            noise[[i for i, _, _ in episodes]] = 0
            run.step += len(steps)
            run.record_step(episodes)  # logs, evaluates and saves
        return run.finish()


def learn(args: Args, agent: Agent, buffer: FlatReplay, with_actor: bool) -> dict[str, Tensor]:
    """One update. It stays on the device, so that it can be a CUDA graph: one with the actor, and one without."""
    batch = buffer.sample(args.batch_size, agent.device)
    metrics = agent.update(batch)
    if with_actor:
        metrics["actor_loss"] = agent.update_actor(batch)
    return metrics


def next_noise(args: Args, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Exploration noise [E, A]. Gaussian noise is the Ornstein-Uhlenbeck process that forgets everything each step."""
    kept = 1 - args.ou_theta if args.noise == "ou" else 0
    return kept * noise + rng.normal(0, args.exploration_noise, noise.shape)


# ---- Agent, losses and networks ----
class Batch(NamedTuple):
    obs: Tensor  # [B, F]
    action: Tensor  # [B, A]
    reward: Tensor  # [B]
    next_obs: Tensor  # [B, F]
    terminated: Tensor  # [B], 1 or 0. A time limit is 0, so its target bootstraps from the final observation


class Agent:
    """The networks and their optimiser. Every module, optimiser and tensor that is set here is saved with the run."""

    def __init__(self, args: Args, obs_size: int, action_size: int, device: torch.device):
        self.args, self.device = args, device
        self.online = ActorAndCritic(args, obs_size, action_size).to(device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.normalizer = Normalizer(obs_size, args.device).to(device) if args.normalize_obs else nn.Identity()
        weights = self.online.parameters()  # one Adam serves both networks: a step passes over those without a gradient
        self.optimizer = torch.optim.Adam(weights, args.learning_rate, fused=True, capturable=args.cuda_graphs)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.online.mu(self.normalizer(obs))

    def play(self, obs: np.ndarray) -> np.ndarray:
        action = self.act(torch.as_tensor(obs, device=self.device)).cpu().numpy()
        if np.isnan(action).any():  # the environment would get the blame
            raise UsageError("the actor is not finite: scale rewards and observations, or lower --learning-rate")
        return action

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The critic's loss, and the mean value of the actions taken."""
        next_obs = self.normalizer(batch.next_obs)
        next_q = self.target.q(next_obs, self.target.mu(next_obs))
        q = self.online.q(self.normalizer(batch.obs), batch.action)
        return critic_loss(q, batch.reward, batch.terminated, next_q, self.args.gamma), q.detach().mean()

    def actor_loss(self, batch: Batch) -> Tensor:
        obs = self.normalizer(batch.obs)
        return -self.online.q(obs, self.online.mu(obs)).mean()

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """One step of the critic. Whatever this returns is logged, as its mean."""
        self.optimizer.zero_grad()
        loss, q_values = self.loss(batch)
        loss.backward()
        loss = loss.detach()  # before the step, so that --compile can join the loss with its gradient
        self.optimizer.step()
        return {"qf1_loss": loss, "qf1_values": q_values}

    def update_actor(self, batch: Batch) -> Tensor:
        """One step of the actor, and of both targets."""
        self.optimizer.zero_grad()
        loss = self.actor_loss(batch)
        loss.backward(inputs=list(self.online.actor.parameters()))  # the critic's weights get no gradient
        loss = loss.detach()
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.target.parameters()], [*self.online.parameters()], self.args.tau)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {name: x.detach() if isinstance(x, Tensor) else x.state_dict() for name, x in parts_of(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in parts_of(self).items():
            if isinstance(part, Tensor):
                part.data = state[name].to(part.device)
            elif isinstance(part, torch.optim.Optimizer):  # its settings belong to this run and this device
                part.load_state_dict(part.state_dict() | {"state": state[name]["state"]})
            else:
                part.load_state_dict(state[name])


def critic_loss(q: Tensor, reward: Tensor, terminated: Tensor, next_q: Tensor, gamma: float) -> Tensor:
    """The mean squared error of `q` against the one-step target. All are [B]."""
    assert q.shape == reward.shape == terminated.shape == next_q.shape, (q.shape, reward.shape, next_q.shape)
    return nn.functional.mse_loss(q, reward + gamma * (1 - terminated) * next_q)


class ActorAndCritic(nn.Module):
    def __init__(self, args: Args, obs_size: int, action_size: int):
        super().__init__()
        self.actor = MLP(args, obs_size, action_size, layer_norm=False)
        self.critic = MLP(args, obs_size + action_size, 1, args.layer_norm)

    def mu(self, obs: Tensor) -> Tensor:
        return self.actor(obs).tanh()

    def q(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critic(torch.cat([obs, action], 1)).squeeze(1)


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
    """Standardises each input by the mean and variance of all that it has observed. One that never varied gives 0."""

    def __init__(self, size: int, device: str = "cpu"):
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean, self.variance = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))
        self.to(torch.float32 if device == "mps" else torch.float64)  # float32 would round a clock's seconds away

    def observe(self, x: Tensor) -> None:
        x = x.to(self.mean.dtype)
        mean = x[0] + (x - x[0]).mean(0)  # exact for an input that is constant, which rounding would turn into noise
        shift, share = mean - self.mean, len(x) / self.count.add_(len(x)).to(x.dtype)
        self.variance.lerp_((x - mean).square().mean(0) + (1 - share) * shift**2, share)
        self.mean.lerp_(mean, share)

    def forward(self, x: Tensor) -> Tensor:
        floor = 1e-36 if self.mean.dtype == torch.float64 else 1e-8  # float32 is a Mac's GPU, or release 0.2.0's run
        scale = self.variance.sign() * (self.variance + floor).rsqrt()
        return ((x.to(scale.dtype) - self.mean) * scale).clamp(-10, 10).float()


# ---- Buffer ----
class FlatReplay:
    """A ring with one row for each transition, so that a batch is a single lookup. On the GPU if it fits there."""

    def __init__(self, size: int, obs_size: int, action_size: int, device: torch.device, dtype: Any = np.float32):
        self.widths, self.rows_added = [obs_size, action_size, 1, obs_size, 1], 0
        self.gib = np.dtype(dtype).itemsize * size * sum(self.widths) / 2**30
        self.device = buffer_device(self.gib, device, "lower --buffer-size")
        self.rows = torch.empty(
            (size, sum(self.widths)), dtype=getattr(torch, np.dtype(dtype).name), device=self.device
        )
        self.held = torch.zeros((), dtype=torch.int64, device=self.device)  # a tensor, so that a graph sees it grow

    def __len__(self) -> int:
        return min(self.rows_added, len(self.rows))

    def add(self, t: Transition) -> None:
        rows = np.column_stack([t.obs, t.action, t.reward, t.next_obs, t.terminated])
        slots = (self.rows_added + np.arange(len(rows))) % len(self.rows)
        self.rows[slots] = torch.as_tensor(rows, dtype=self.rows.dtype, device=self.device)
        self.rows_added += len(rows)
        self.held.fill_(len(self))

    def sample(self, batch_size: int, device: torch.device) -> Batch:
        index = torch.randint(2**62, (batch_size,), device=self.device) % self.held  # randint takes no tensor as bound
        rows = self.rows.index_select(0, index)
        obs, action, reward, next_obs, terminated = rows.to(device).split(self.widths, 1)
        return Batch(obs, action.float(), reward[:, 0].float(), next_obs, terminated[:, 0].float())

    def state_dict(self) -> dict[str, Any]:
        return {"rows": pieces(self.rows[: self.rows_added]), "added": self.rows_added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fill_from(state["rows"], self.rows)
        self.rows_added = state["added"]
        self.held.fill_(len(self))


# ---- Environment ----
class Transition(NamedTuple):
    obs: np.ndarray  # [E, F]
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray  # the true successor, also where the environment was then reset
    terminated: np.ndarray


def make_control_task(args: Args, **kwargs: Any) -> gym.Env:
    """One environment with flat observations [F] and flat actions [A] between -1 and 1. Add your own wrappers here."""
    env = gym.make(args.env_id, **args.env_kwargs | kwargs)
    box = env.action_space
    if not isinstance(box, gym.spaces.Box) or not np.issubdtype(box.dtype, np.floating):
        raise UsageError(f"{args.env_id} has the discrete or mixed actions {box}; DDPG needs a Box of floats")
    if np.abs([box.low, box.high]).max() > np.float32(1e30):  # the largest float32 often stands for infinity
        raise UsageError(f"{args.env_id} has the unbounded actions {box}; give its Box a finite low and high")
    conform(env.observation_space, env.observation_space)  # raises at a part that cannot be flattened
    env = gym.wrappers.FlattenObservation(Checked(env))
    env = gym.wrappers.TransformAction(env, partial(rescale, box), gym.spaces.Box(-1, 1, (box.low.size,)))
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, row_dtype(args, env.observation_space))
    return gym.wrappers.TransformObservation(env, lambda obs: obs.astype(space.dtype), space)


def rescale(box: Any, action: np.ndarray) -> np.ndarray:
    low, high = box.low.astype(float), box.high.astype(float)
    return (low + (action.reshape(low.shape) + 1) / 2 * (high - low)).clip(low, high).astype(box.dtype)


class Checked(gym.Wrapper):
    """Stops at an observation or a reward that would spoil the run. Drops `info`, whose values may not stack."""

    @property
    def task_spaces(self) -> tuple[gym.Space, gym.Space]:
        return self.observation_space, self.action_space

    def reset(self, **options: Any) -> Any:
        return conform(self.observation_space, self.env.reset(**options)[0]), {}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        if not np.isfinite(np.float32(reward := np.asarray(reward).item())):
            raise UsageError(f"the reward is not finite: {reward}")
        return conform(self.observation_space, obs), reward, terminated, truncated, {}


def conform(space: Any, value: Any, name: str = "observation") -> Any:
    """`value` in the shape and dtype of its space. It may overstep a Box, as in many tasks, but no category's range."""
    if isinstance(space, gym.spaces.Dict):
        return {key: conform(part, value[key], f"{name}.{key}") for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(conform(part, value[i], f"{name}.{i}") for i, part in enumerate(space))
    if not isinstance(space, (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)):
        raise UsageError(f"the {name} is {space}; only Box and discrete spaces work, alone or in Dicts and Tuples")
    if value is space:  # a check of the space alone
        return value
    with suppress(TypeError, ValueError):  # not numbers, or too few or too many
        given = np.asarray(value).squeeze()
        x = given.astype(space.dtype).reshape(space.shape)
        intact = np.isfinite(x.astype(np.float32)).all() if x.dtype.kind == "f" else (x.squeeze() == given).all()
        in_range = isinstance(space, gym.spaces.Box) or x in space
        if intact and in_range and x.squeeze().shape == given.shape:
            return x
    raise UsageError(f"the {name} is not finite, or does not fit {space}: {value!r:.200}")


def row_dtype(args: Args, space: gym.Space) -> Any:
    """A task's 64-bit numbers stay so until they are standardised, except on a Mac's GPU, which lacks them."""
    exact = args.normalize_obs and args.device != "mps"
    return np.result_type(np.float32, gym.spaces.flatten_space(space).dtype if exact else np.float32)


class Environments:
    """E environments that start their next episode as soon as one ends."""

    def __init__(self, args: Args, eval_cap: int = 0):
        """In evaluation, a task with no time limit of its own is cut at `eval_cap` steps."""
        sys.path.append(os.getcwd())  # a module:Id may name a file in the working folder
        try:
            env: Any = make_control_task(args)
        except (gym.error.Error, ModuleNotFoundError) as error:  # an unknown id, or a missing package
            raise UsageError(error) from error
        env.close()
        extra = all(map(util.find_spec, ["imageio", "imageio_ffmpeg", "pygame"]))
        if args.capture_video and not (extra and "rgb_array" in env.metadata.get("render_modes", [])):
            raise UsageError("--capture-video needs a task that renders, and `pip install imageio[ffmpeg] pygame-ce`")
        self.cap = 0 if env.spec.max_episode_steps else eval_cap
        options: Any = {"max_episode_steps": self.cap} if self.cap else {}
        options |= {"render_mode": "rgb_array"} if eval_cap and args.capture_video else {}
        self.make = partial(make_control_task, args, **options)
        (self.obs_size,), (self.action_size,) = env.observation_space.shape, env.action_space.shape
        (self.space, self.actions), self.dtype = env.get_wrapper_attr("task_spaces"), env.observation_space.dtype
        self.protocol = {"obs_size": self.obs_size, "actions": as_text(env.unwrapped.action_space)}
        self.spaces = {"observations": env.unwrapped.observation_space, "actions": env.unwrapped.action_space}
        self.spaces |= {"wrapped observations": self.space, "wrapped actions": self.actions}

    def encode(self, observation: Any, action_mask: None = None) -> np.ndarray:
        """One observation of the task, as a batch for the network. A Box of actions has no mask."""
        return np.array([gym.spaces.flatten(self.space, conform(self.space, observation))], self.dtype)

    def start(self, seeds: np.ndarray) -> closing:
        self.vector: Any = gym.vector.SyncVectorEnv([self.make] * len(seeds), autoreset_mode="Disabled")
        self.obs, _ = self.vector.reset(seed=seeds.tolist())
        self.scores, self.lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
        return closing(self.vector)

    def step(self, action: np.ndarray) -> tuple[Transition, list[tuple[int, float, int]]]:
        """Also returns (environment, score, length) for each episode that ended."""
        next_obs, reward, terminated, truncated, _ = self.vector.step(action)
        transition = Transition(self.obs, action, reward, next_obs, terminated)
        self.scores, self.lengths, ended = self.scores + reward, self.lengths + 1, terminated | truncated
        episodes = [(i, float(self.scores[i]), int(self.lengths[i])) for i in np.flatnonzero(ended).tolist()]
        self.scores[ended] = self.lengths[ended] = 0
        self.obs = self.vector.reset(options={"reset_mask": ended})[0] if episodes else next_obs
        return transition, episodes


# ---- Run support: evaluation, the machine, the run folder and the command line. No algorithm lies below. ----
class UsageError(Exception):
    """A mistake that the user can mend: `main` prints it as one line."""


def evaluate(args: Args, agent: Agent, folder: Path, step: int, longest: int, stop: Callable = lambda: None) -> dict:
    """The true scores of whole episodes, in fresh environments. `longest` is the length of training's longest."""
    count = max(1, min(args.num_envs, args.eval_episodes))
    quota = (args.eval_episodes + np.arange(count)) // count  # taking the first to finish would favour short episodes
    envs, seeds = Environments(args, 1 + max(5_000, 2 * longest)), env_seeds(args.seed, 0, count, evaluation=True)
    returns, film, cut = list[float](), defaultdict[int, Any](ExitStack), 0
    bar = tqdm(desc="evaluating", total=args.eval_episodes, delay=2, mininterval=2, miniters=0, leave=False)
    with envs.start(seeds), bar, ExitStack() as exits:
        for module in networks_of(agent).modules():  # each goes back to its own mode
            exits.callback(setattr, module, "training", module.training)
        networks_of(agent).eval()
        while quota.any():
            stop()
            bar.update(len(returns) - bar.n)  # with miniters=0, its clock runs between the ends of episodes too
            for i in np.flatnonzero(quota).tolist() if args.capture_video else []:
                if envs.lengths[i] == 0:
                    film[i].close()
                    (path := folder / f"videos/step{step}-{i}-{time.time_ns()}.mp4").parent.mkdir(exist_ok=True)
                    film[i] = exits.enter_context(import_module("imageio").get_writer(path, fps=30, macro_block_size=2))
                film[i].append_data(envs.vector.envs[i].render())
            for i, score, length in envs.step(agent.play(envs.obs))[1]:
                if quota[i] > 0:
                    quota[i] -= 1
                    returns.append(score)
                    cut += length == envs.cap
    if cut:
        print(f"{cut} episodes were cut at {envs.cap} steps; set max_episode_steps in --env-kwargs", file=sys.stderr)
    mean = float(np.mean(returns)) if returns else None
    return {"steps": step, "eval_returns": returns, "eval_mean": mean, "eval_cut": cut}


def env_seeds(seed: int, step: int, count: int, evaluation: bool = False) -> np.ndarray:
    """Hashed rather than seed + i, so that neighbouring runs, resumes and evaluations share no environment."""
    return np.random.default_rng([seed, step, evaluation]).integers(2**31, size=count, dtype=np.int32)


def make_agent(args: Args, envs: Environments) -> Agent:
    """Seed the generators, tune the machine, and give the agent what each `auto` means on it."""
    name = ("cuda" if torch.cuda.is_available() else "cpu") if args.device == "auto" else args.device
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"PyTorch cannot use {name} ({error!s:.100}); try --device cpu") from error
    if name.startswith("cuda"):
        torch.cuda.set_stream(torch.cuda.Stream(name))  # the default stream cannot be captured
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False  # repeatable, and true fp32
    elif args.cuda_graphs:
        raise UsageError("no CUDA device is in use; give --no-cuda-graphs")
    precision = "fp32" if args.precision == "auto" else args.precision
    torch.set_num_threads(CORES if args.threads == "auto" else args.threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to denormals, which slow its step tenfold
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    args = replace(args, device=name, precision=precision, threads=torch.get_num_threads())
    agent = Agent(args, envs.obs_size, envs.action_size, torch.device(name))
    return compiled(agent) if args.compile else agent


def compiled(agent: Any) -> Agent:
    def check(optimizer: Any, *_: Any) -> None:  # or a backward() that follows a graph break is silently dropped
        if all(weight.grad is None for group in optimizer.param_groups for weight in group["params"]):
            raise UsageError("--compile lost a gradient at a graph break: a print() in a loss, or zero_grad() after it")

    for optimizer in (part for part in parts_of(agent).values() if isinstance(part, torch.optim.Optimizer)):
        optimizer.register_step_pre_hook(check)
    torch._dynamo.config.trace_autograd_ops = True  # so that a loss and its gradient compile together
    options: Any = {"cpp_wrapper": agent.device.type == "cpu"}
    agent.update = torch.compile(agent.update, options=options)
    agent.update_actor = torch.compile(agent.update_actor, options=options)
    return agent


def buffer_device(gib: float, device: torch.device, cure: str) -> torch.device:
    if device.type == "cuda" and gib + 2 < torch.cuda.mem_get_info(device)[0] / 2**30:
        return device
    if os.name == "posix" and gib + 1 > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30):
        raise UsageError(f"the buffer needs {gib:.1f} GiB and the memory is {memory:.1f} GiB; {cure}")
    return torch.device("cpu")


def graphed(function: Callable, agent: Agent, device: torch.device) -> Callable:
    """With --cuda-graphs and its data on the GPU, a function's work is replayed without Python from its fourth call."""
    if not agent.args.cuda_graphs or device != agent.device:
        return function
    calls, graphs, pool, networks = Counter[str](), {}, torch.cuda.graph_pool_handle(), networks_of(agent)
    torch.compiler.config.force_cudagraph_gc = True  # freeing an earlier run's graph would break a capture
    warnings.filterwarnings("ignore", ".*capturable=True")  # Adam objects to the plain calls that come first

    def replay(*inputs: Any) -> Any:
        key = repr((tree_map_only(Tensor, Tensor.size, inputs), [x.training for x in networks.children()]))
        calls[key] += 1  # other shapes, values or modes get another graph
        if calls[key] <= 3 or torch.cuda.is_current_stream_capturing():  # a part of a larger one needs none
            return function(*tree_map_only(Tensor, torch.clone, inputs))  # the layout that the capture will get
        if key not in graphs:
            fixed = tree_map_only(Tensor, torch.clone, inputs)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, torch.cuda.current_stream()):
                graphs[key] = graph, fixed, function(*fixed)
        graph, fixed, result = graphs[key]
        tree_map(lambda old, new: old.copy_(new) if isinstance(old, Tensor) else None, fixed, inputs)
        graph.replay()
        return tree_map_only(Tensor, torch.clone, result)

    return replay


def parts_of(agent: Agent) -> dict[str, Any]:
    """The modules, optimisers and tensors that are set on `agent`, alone or in lists and dicts."""
    found = {name + keystr(path): x for name, part in vars(agent).items() for path, x in tree_leaves_with_path(part)}
    return {name: x for name, x in found.items() if isinstance(x, Tensor) or hasattr(x, "state_dict")}


def networks_of(agent: Agent) -> nn.Module:
    return nn.ModuleList(x for x in parts_of(agent).values() if isinstance(x, nn.Module))


class Run(ExitStack):
    """The run folder, the counters and the stop signals. If its `with` block is left early, it saves everything."""

    def __init__(self, args: Args, envs: Environments, agent: Any, buffer: Any, warm_up: int):
        super().__init__()
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 10**6}")
        self.dir, self.rng = Path(args.resume or args.run_dir or f"runs/{name}"), np.random.default_rng(args.seed)
        self.args, self.envs, self.agent, self.buffer = args, envs, agent, buffer
        self.id, self.planned, self.seconds = os.urandom(16).hex(), args.total_timesteps, 0.0
        self.result, self.idle = dict[str, Any](), False  # what a finished run left; a resume may have nothing to add
        self.step = self.updates = self.evaluated = self.longest = 0  # `longest` is an episode's length
        self.returns, self.signals, self.columns = list[float](), list[int](), dict[str, list[str]]()
        self.totals, self.counts = defaultdict[str, Any](int), Counter[str]()  # of metrics since the last log row
        with ExitStack() as exits:
            lock = filelock.FileLock(self.dir / ".lock", blocking=False)
            if args.resume:
                exits.enter_context(lock)
                self.restore()
                if self.idle:
                    return
            elif args.init_from is not None:
                init_from(agent, Path(args.init_from))
            exits.enter_context(envs.start(env_seeds(args.seed, self.step, args.num_envs)))
            self.open_folder(lock, exits)
            hangup = os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # nohup ignores it
            with suppress(ValueError):  # only the main thread can have handlers
                for number in [signal.SIGINT, signal.SIGTERM] + ([signal.SIGHUP] if hangup else []):
                    exits.callback(signal.signal, number, signal.signal(number, self.note_signal))
            exits.push(self.suspend)
            self.push(exits.pop_all())
        agent.act, agent.update = graphed(agent.act, agent, agent.device), graphed(agent.update, agent, agent.device)
        self.began, self.reported, self.refill = self.step, self.step, min(self.step, warm_up)
        if not self.next_steps() and not self.finished():
            print(f"No saved replay of step {self.step}: refilling it with {self.refill} steps, off the count.")
        self.logged, self.clock = (self.step, self.seconds), time.perf_counter() - self.seconds

    def open_folder(self, lock: Any, exits: ExitStack) -> None:
        args, envs, buffer = self.args, self.envs, self.buffer
        if not args.resume and any(self.dir.glob("[!.]*")):
            raise UsageError(f"{self.dir} is not empty; choose another --run-dir, or continue it with --resume")
        if args.track and not util.find_spec("wandb"):
            raise UsageError("--track needs `pip install wandb`")
        exits.enter_context(lock)  # a resume has it already; a new run gets a folder only once its task has started
        exits.callback((self.dir / "saving.partial").unlink, missing_ok=True)  # what a failed save leaves
        if args.track:
            options = {"project": args.wandb_project_name, "name": str(self.dir), "config": asdict(args)}
            tracked = import_module("wandb").init(id=self.id, resume="allow", sync_tensorboard=True, **options)
            exits.push(lambda _, error, __: tracked.finish(int(isinstance(error, Exception))))  # a stop is no failure
        for table, columns in {"episodes": ["return", "length"], "evaluations": ["eval_mean"], "progress": []}.items():
            try:
                self.rewrite(table, ["step", "seconds", *columns])
            except (ValueError, KeyError) as error:
                raise UsageError(f"{self.dir / table}.csv is damaged ({error}); mend it, or move it away") from error
        self.keep_if_best(self.result.get("eval_mean"))  # release 0.2.0 left no best.pt without --eval-frequency
        self.checkpoint()  # on a resume too, which may bring a new length
        machine = {name: getattr(self.agent.args, name) for name in ("device", "precision", "threads")}
        libraries = [name for name in ("torch", "gymnasium", "numpy", "ale_py", "mujoco") if name in sys.modules]
        versions = {name: sys.modules[name].__version__ for name in libraries}
        config = {"settings": asdict(args), "protocol": envs.protocol, "machine": machine, "versions": versions}
        for name, text in {"config.json": json.dumps(config, indent=2).encode(), "script.py": SOURCE}.items():
            if (self.dir / name).exists() and not (first := self.dir / name.replace(".", ".first.")).exists():
                (self.dir / name).rename(first)
            with atomic(self.dir / name, "wb") as file:
                file.write(text)
        print(f"{self.dir}: {machine}, with {buffer.gib:.2g} GiB of buffer on {buffer.device}. Task: {envs.protocol}")
        self.board = exits.enter_context(SummaryWriter(self.dir, purge_step=self.step + 1))
        self.bar = exits.enter_context(tqdm(total=args.total_timesteps, initial=self.step, disable=None, delay=1))

    def note_signal(self, number: int, _: object) -> None:
        self.signals.append(number)  # so that the loop stops where its state is whole
        if self.signals.count(signal.SIGINT) >= 3:  # unless a step hangs
            raise KeyboardInterrupt

    def stop_if_signalled(self) -> None:
        if self.signals:
            sys.exit(128 + self.signals[0])

    def finished(self) -> bool:
        target = self.args.target_return
        reached = target is not None and len(self.returns) == 10 and sum(self.returns) / 10 >= target
        return reached or self.step >= self.args.total_timesteps

    def record_update(self, metrics: dict[str, Any]) -> None:
        self.updates += 1
        for name, value in metrics.items():  # summed on the device, so that nothing waits for it
            self.totals[name] += (value := torch.as_tensor(value)).detach().sum(dtype=torch.float32)
            self.counts[name] += value.numel()

    def next_steps(self) -> range:
        """The number of each environment's coming step. None counts while a resume refills the replay that it lost."""
        return range(self.step + 1, self.step + 1 + self.args.num_envs if self.buffer.rows_added >= self.refill else 0)

    def record_step(self, episodes: list[tuple[int, float, int]], **schedules: Any) -> None:
        """Log, evaluate and save, as far as these have fallen due. An episode is its place, score and length."""
        args, last, steps = self.args, self.reported, self.step - self.reported
        self.reported, self.seconds = self.step, time.perf_counter() - self.clock
        if self.step == self.began + steps:  # only now is an earlier result out of date
            (self.dir / "result.json").unlink(missing_ok=True)
        self.bar.update(steps)
        for i, score, length in episodes if steps else []:
            self.write("episodes", last + 1 + i, {"charts/episodic_return": score, "charts/episodic_length": length})
            self.returns, self.longest = [*self.returns[-9:], score], max(self.longest, length)
            self.bar.set_postfix_str(f"return {np.mean(self.returns):.1f}", refresh=False)
        if self.step % args.log_frequency < steps or self.finished():
            self.log(schedules)
        due = args.eval_frequency and self.step // args.eval_frequency > self.evaluated // args.eval_frequency
        if due and args.eval_episodes:
            self.write("evaluations", self.step, {"eval/eval_mean": self.judge()["eval_mean"]})
            self.clock, self.evaluated = time.perf_counter() - self.seconds, self.step  # evaluation is off the clock
        if self.step % args.checkpoint_frequency < steps or self.finished():
            self.checkpoint()
        self.stop_if_signalled()

    def log(self, schedules: dict[str, Any]) -> None:
        self.check_finite()
        speed = (self.step - self.logged[0]) / (self.seconds - self.logged[1] or np.nan)  # a clock may be coarse
        charts = {"updates": self.updates, "SPS": speed} | schedules
        scalars = {f"charts/{name}": x.item() if isinstance(x, Tensor) else x for name, x in charts.items()}
        scalars |= {f"losses/{name}": float(total) / self.counts[name] for name, total in self.totals.items()}
        self.write("progress", self.step, scalars)
        if self.bar.disable and self.returns:  # there is no terminal for the bar
            print(f"step {self.step}, {speed:.0f} steps/s, return {np.mean(self.returns):.1f}", flush=True)
        self.totals, self.counts, self.logged = defaultdict(int), Counter(), (self.step, self.seconds)

    def write(self, table: str, step: int, scalars: dict[str, float]) -> None:
        row = {"step": step, "seconds": round(self.seconds, 3)}
        for tag, value in scalars.items():
            self.board.add_scalar(tag, value, step)
            row[tag.partition("/")[2].removeprefix("episodic_")] = value
        if row.keys() - self.columns[table]:
            self.rewrite(table, list(row))
        with (self.dir / f"{table}.csv").open("a") as file:
            print(*(row.get(name, "nan") for name in self.columns[table]), sep=",", file=file)

    def rewrite(self, table: str, columns: list[str]) -> None:
        """Give a CSV file the columns that it lacks, and drop what a killed run logged after its last checkpoint."""
        (path := self.dir / f"{table}.csv").touch()
        old = csv.DictReader(path.read_text("utf-8-sig").strip().splitlines())
        self.columns[table] = list(dict.fromkeys([*columns, *(old.fieldnames or [])]))
        with atomic(path, "w") as file:
            new = csv.DictWriter(file, self.columns[table], restval="nan", lineterminator="\n")
            new.writeheader()
            new.writerows(row for row in old if None not in row.values() and float(row["step"] or "nan") <= self.step)

    def judge(self) -> dict[str, Any]:
        scores = evaluate(self.args, self.agent, self.dir, self.step, self.longest, self.stop_if_signalled)
        self.keep_if_best(scores["eval_mean"])
        return scores

    def keep_if_best(self, score: float | None) -> None:
        best = load(path) if (path := self.dir / "best.pt").exists() else None
        if score is not None and (not best or (score, self.step) > (best["eval_mean"], best["counters"]["step"])):
            self.checkpoint(path.name, eval_mean=score)

    def check_finite(self) -> None:
        losses = [total for name, total in self.totals.items() if name.endswith("loss")]
        if not all(x.isfinite().all() for x in (*losses, *networks_of(self.agent).parameters())):
            raise UsageError(f"the loss is not finite by step {self.step}; check the task, or lower --learning-rate")

    def checkpoint(self, name: str = "checkpoint.pt", **notes: Any) -> None:
        self.check_finite()
        spaces = {name: as_text(space) for name, space in self.envs.spaces.items()}
        state = {"settings": asdict(self.args), "spaces": spaces, "agent": self.agent.state_dict()}
        counters = ("id", "planned", "step", "updates", "evaluated", "seconds", "longest", "returns")
        state["counters"] = {name: getattr(self, name) for name in counters}
        state["generators"] = {"numpy": self.rng.bit_generator.state, "torch": torch.get_rng_state()}
        with atomic(self.dir / name, "wb") as file:
            torch.save(FORMAT | state | notes, file)
            torch.load(file.name, "cpu")  # fail now, and not at a resume, at state that cannot be read back

    def suspend(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.checkpoint()
            with atomic(self.dir / "replay.pt", "wb") as file:
                torch.save(FORMAT | {"id": self.id, "step": self.step} | self.buffer.state_dict(), file)
            print(f"Saved at step {self.step}. Continue with --resume {shlex.quote(str(self.dir))}")

    def restore(self) -> None:
        saved = load_agent(self.envs, self.agent, self.dir)
        vars(self).update(saved["counters"])
        if self.args.total_timesteps < min(self.step - self.args.num_envs + 1, saved["settings"]["total_timesteps"]):
            raise UsageError(f"--total-timesteps must be at least the {self.step} steps done")
        torch.manual_seed(self.args.seed + (self.step << 32))  # a fresh stream for a GPU
        torch.set_rng_state(saved["generators"]["torch"])
        self.rng.bit_generator.state = saved["generators"]["numpy"]
        with suppress(FileNotFoundError, ValueError):  # the run has not finished
            self.result = json.loads((self.dir / "result.json").read_bytes())
            self.idle = self.finished() and (self.result["eval_mean"] is not None or not self.args.eval_episodes)
        if (path := self.dir / "replay.pt").exists():
            replay = load(path, replay=True)
            if replay["id"] != self.id or replay["step"] > self.step:
                raise UsageError(f"{path} is from another run; move it away")
            self.buffer.load_state_dict(replay)

    def finish(self) -> dict[str, Any]:
        if self.idle:
            goal = "--total-timesteps" if self.step >= self.args.total_timesteps else "--target-return"
            print(f"Nothing to do: {self.dir} has reached its {goal}. Raise that, or use --evaluate.")
            return self.result
        self.envs.vector.close()  # some tasks allow only one open instance
        result = summary(vars(self)) | {"seconds": self.seconds}
        result |= self.judge() if self.args.eval_episodes else {"eval_returns": [], "eval_mean": None, "eval_cut": 0}
        with atomic(self.dir / "result.json", "w") as file:
            print(json.dumps(result, indent=2), file=file)
        (self.dir / "replay.pt").unlink(missing_ok=True)
        return result


def summary(counters: dict[str, Any]) -> dict[str, Any]:
    if not counters["updates"]:
        print(f"This run made no update in its {counters['step']} steps, so it has learnt nothing.", file=sys.stderr)
    mean = float(np.mean(counters["returns"])) if counters["returns"] else None
    return {"steps": counters["step"], "updates": counters["updates"], "train_mean": mean}


@contextmanager
def atomic(path: Path, mode: str) -> Iterator[Any]:
    with path.with_name("saving.partial").open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    path.with_name("saving.partial").replace(path)  # until this line the previous file stays whole


def pieces(x: Tensor) -> list[Tensor]:
    """Views of about 64 MiB with storages of their own, which torch.save fetches from a GPU one at a time."""
    return [torch.from_dlpack(piece) for piece in x.chunk(1 + x.nbytes // 2**26)]


def fill_from(saved: Any, x: Tensor) -> None:
    for piece in tree_leaves(saved):
        x[tuple(map(slice, piece.shape))] = piece
        x = x[len(piece) :]


def load(path: Path, replay: bool = False) -> dict[str, Any]:
    path = path / "checkpoint.pt" if path.is_dir() or not path.suffix else path
    try:
        state = torch.load(path, map_location="cpu", mmap=replay)
        algorithm, version = state["algorithm"], state["format_version"]
    except Exception as error:
        raise UsageError(f"{path} is missing, damaged or not from one of these scripts") from error
    if algorithm != Args.algorithm or version > FORMAT["format_version"]:
        raise UsageError(f"{path} is from {algorithm}, in format {version}; open it with the script that wrote it")
    if version < FORMAT["format_version"]:
        raise UsageError(f"{path} is too old; run: python benchmark_scripts/migrate.py {shlex.quote(str(path.parent))}")
    if not replay and "agent" not in state:
        raise UsageError(f"{path} holds no agent")
    return state


def as_text(space: Any) -> str:
    with np.printoptions(precision=8, suppress=False, linewidth=75, threshold=sys.maxsize):  # whatever the user set
        return str(copy.deepcopy(space))  # a Box remembers how it was first printed


def load_agent(envs: Environments, agent: Agent, path: Path) -> dict[str, Any]:
    """Give `agent` its saved state, and return the whole checkpoint."""
    saved = load(path)
    for name, space in envs.spaces.items():
        old, new = saved["spaces"].get(name), as_text(space)
        if old and old not in (new, str(copy.deepcopy(space))):  # release 0.2.0 printed it under the user's options
            i = max(0, len(os.path.commonprefix([old, new])) - 150)  # noqa: RUF071  (a space can fill pages)
            raise UsageError(f"the {name} changed from {old[i:]:.300} to {new[i:]:.300}; undo that, or use --init-from")
    if any(x.dtype == torch.float32 for x in saved["agent"].get("normalizer", {}).values()):
        agent.normalizer.float()  # it must go on rounding as it did in training
    own, theirs = agent.state_dict(), saved["agent"]
    if odd := [name for name in own.keys() ^ theirs.keys() if name in own or isinstance(theirs[name], dict)]:
        raise UsageError(f"only one of Agent and {path} has {odd}; use the run's script.py, or --init-from")
    agent.load_state_dict(saved["agent"])
    return saved


def evaluate_saved(args: Args, envs: Environments, agent: Agent, path: Path) -> dict[str, Any]:
    counters, folder = load_agent(envs, agent, path)["counters"], path if path.is_dir() else path.parent
    return summary(counters) | evaluate(args, agent, folder, counters["step"], counters["longest"])


def init_from(agent: Agent, path: Path) -> None:
    """Give `agent` each layer of a saved one that has the same name and shapes. The optimisers stay fresh."""
    saved, parts = load(path), [name for name, part in parts_of(agent).items() if isinstance(part, nn.Module)]
    own = {f"{part}.{name}": x for part in parts for name, x in agent.state_dict()[part].items()}
    theirs = {f"{part}.{name}": x for part in parts for name, x in saved["agent"].get(part, {}).items()}
    layer = {name: re.sub(r"\.(weight\w*|bias\w*|count|mean|variance)$", "", name) for name in own | theirs}
    fresh = {layer[name] for name in own if name not in theirs or theirs[name].shape != own[name].shape}
    for name in own:
        if layer[name] not in fresh:
            own[name].copy_(theirs[name])
    if isinstance(agent.normalizer, Normalizer) and agent.normalizer.count:
        refit(agent.normalizer, agent)
    for title, layers in {"left fresh": fresh, "had no place for": {layer[x] for x in theirs.keys() - own}}.items():
        names = sorted(name.removeprefix("online.") for name in layers if not name.startswith("target."))
        print(f"--init-from {title}: {', '.join(names) or 'nothing'}")


def refit(normalizer: Normalizer, agent: Agent) -> None:
    """Renew the statistics that would hide an input in a short play. The weights depend on the rest, which stay."""
    envs, fresh = Environments(agent.args), Normalizer(len(normalizer.mean), agent.args.device).to(agent.device)
    with envs.start(env_seeds(agent.args.seed, 0, 1)):
        seen = [envs.step(agent.play(envs.obs))[0].obs[0] for _ in range(500)]
        seen += [envs.vector.reset()[0][0] for _ in range(50)]  # some inputs vary only between episodes
    fresh.observe(torch.tensor(np.array(seen)[:, : envs.obs_size], device=agent.device))
    moved = (fresh.mean - normalizer.mean).abs() > 5 * normalizer.variance.sqrt()
    shrunk = (fresh.variance > 0) & (fresh.variance < 1e-4 * normalizer.variance)
    if (unfit := moved | shrunk).any():
        normalizer.mean[unfit], normalizer.variance[unfit] = fresh.mean[unfit], fresh.variance[unfit]
        normalizer.count.clamp_(max=5_000)  # so that the new task soon outweighs so short a sample
        print(f"--init-from renewed the statistics of the inputs {unfit.nonzero().flatten().tolist()}")


class Policy:
    """The agent of a run folder, or of its best.pt, on the CPU. Call it with an observation for its best action."""

    def __init__(self, run_dir: str | Path):
        self.envs = envs = Environments(args := parse_args([f"--evaluate={run_dir}"]))
        self.agent = Agent(args, envs.obs_size, envs.action_size, torch.device("cpu"))
        load_agent(envs, self.agent, Path(run_dir))
        networks_of(self.agent).eval()

    def reset(self) -> None:
        """Start an episode. This agent has nothing to forget."""

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: float | None = None) -> Any:
        return rescale(self.envs.actions, self.agent.play(self.envs.encode(observation))[0])


def number(kind: type, rule: str, holds: Callable[[float], bool]) -> Any:
    def parse(words: list[str]) -> Any:
        if not np.isfinite(value := float(words[0])) or kind(value) != value or not holds(value):
            raise ValueError(f"{words[0]} is not {rule}")
        return kind(value)  # so that 1e6 is a whole number

    return Spec(1, kind.__name__.upper(), parse, lambda x: isinstance(x, int | float), lambda x: [str(x)])


FORMAT: dict[str, Any] = {"algorithm": Args.algorithm, "format_version": 2}
SOURCE, CORES = Path(__file__).read_bytes(), torch.get_num_threads()
load_policy = Policy
Spec = tyro.constructors.PrimitiveConstructorSpec
Size = Annotated[int, number(int, "a whole number above 0", lambda x: x > 0)]
Count = Annotated[int, number(int, "a whole number, 0 or more", lambda x: x >= 0)]
Real = Annotated[float, number(float, "a finite number", lambda x: True)]
Positive = Annotated[float, number(float, "a number above 0", lambda x: x > 0)]
Amount = Annotated[float, number(float, "a number, 0 or more", lambda x: x >= 0)]
Share = Annotated[float, number(float, "between 0 and 1", lambda x: 0 <= x <= 1)]
Rate = Annotated[float, number(float, "above 0 and at most 1", lambda x: 0 < x <= 1)]
Json = Annotated[Any, Spec(1, "JSON", lambda x: dict(json.loads(x[0])), lambda _: True, lambda x: [json.dumps(x)])]
T = TypeVar("T")
Free = Annotated[T, "resume", "evaluate"]
EvalFree = Annotated[T, "evaluate"]


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Flags override the preset or, with --resume and --evaluate, the saved settings."""
    args, _ = tyro.cli(Args, args=argv, add_help=False, return_unknown_args=True)
    if "" in (folders := [args.run_dir, args.resume, args.evaluate]) or folders.count(None) < 2:
        raise UsageError("give only one of --run-dir, --resume and --evaluate, and name a folder")
    if not (folder := args.resume or args.evaluate):
        by_task = Args.by_task.get((args.preset, args.env_id), {})
        return in_effect(tyro.cli(Args, args=argv, default=replace(PRESETS[args.preset], **by_task)), argv)
    if args.resume and Path(folder).is_file():
        raise UsageError("--resume takes a run's folder; --init-from starts a new run from a file")
    settings = load(Path(folder))["settings"] | {"run_dir": None, "resume": None}
    if unknown := settings.keys() - asdict(args):
        raise UsageError(f"this script lacks the settings {sorted(unknown)}; open {folder} with the run's script.py")
    if args.evaluate:
        settings |= {"device": "auto", "cuda_graphs": False, "capture_video": False}
        settings["eval_episodes"] = settings["eval_episodes"] or Args.eval_episodes
    args, hints = tyro.cli(Args, args=argv, default=Args(**settings)), get_type_hints(Args, include_extras=True)
    args = replace(args, env_kwargs=settings["env_kwargs"] | args.env_kwargs)
    for name, value in asdict(Args(**settings)).items():
        if asdict(args)[name] != value and ("resume" if args.resume else "evaluate") not in get_args(hints[name]):
            raise UsageError(f"--{name.replace('_', '-')} cannot change: the run in {folder} has {value}")
    return in_effect(args, argv, **settings)


def in_effect(args: Args, argv: Sequence[str] | None, **saved: Any) -> Args:
    """Refuse a flag that the others leave without effect, unless it turns something off or repeats a saved value."""
    changed = [name.replace("_", "-") for name, value in vars(args).items() if value and value != saved.get(name)]
    given = [word.split("=")[0].replace("_", "-") for word in (sys.argv if argv is None else argv)]
    for idle, when, flags in [
        (args.noise != "ou", "without --noise ou", "ou-theta"),
        (not args.hidden_sizes, "without --hidden-sizes", "layer-norm"),
        (not args.eval_episodes, "without --eval-episodes", "eval-frequency capture-video"),
        (not args.track, "without --track", "wandb-project-name"),
        (args.evaluate, "with --evaluate", "total-timesteps target-return track compile cuda-graphs"),
        (args.evaluate, "with --evaluate", "eval-frequency log-frequency checkpoint-frequency"),
    ]:
        if idle and (unused := [flag for flag in flags.split() if flag in changed and f"--{flag}" in given]):
            raise UsageError(f"--{unused[0]} has no effect {when}")
    return args


def main() -> None:
    try:
        print(json.dumps(train(parse_args())))
    except (UsageError, filelock.Timeout) as error:
        sys.exit(f"error: {error}".replace("\n", " "))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
