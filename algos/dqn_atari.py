# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11,<3", "gymnasium>=1.4,<2", "ale-py>=0.12.1,<0.13", "stable-baselines3>=2.9,<3",
#     "numpy>=2", "opencv-python-headless>=4.10.0.84", "tyro>=1.0.17,<2", "tensorboard>=2.22",
#     "tqdm>=4.66", "filelock>=3.14"]
# ///
"""DQN: Human-level control through deep reinforcement learning (Mnih et al. 2015), with its standard extensions.

    y    = r + gamma * Q_target(s', a*), where a* is best under Q_target, or under Q with --double
    loss = mean w * (y - Q(s, a))^2, where w is 1, or the importance weight with --prioritized

Departures from the paper: the settings are CleanRL's (Adam, squared error, a target copy every 1,000 steps), several
environments step at once, and FIRE is pressed to start each life.

Shapes: B batch, E environments, A actions, F features, K stacked frames (or 1), H and W pixels.
"""

from __future__ import annotations

import copy
import csv
import ctypes
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import time
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, get_args, get_type_hints

os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # or PyTorch's idle threads keep the emulators off their cores

import ale_py
import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, NoopResetEnv, WarpFrame
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass(frozen=True)
class Args:
    """Train, resume or evaluate DQN. A step is one action in one environment; periods count all environments."""

    # A type holds its flag's range. Free flags may change on --resume and --evaluate, EvalFree ones on --evaluate.
    algorithm: ClassVar[str] = "dqn_atari"  # a checkpoint opens only in a script of the same algorithm
    env_id: str = "PongNoFrameskip-v4"  # a Gymnasium id with discrete actions, or module:Id
    preset: Literal["reference", "fast", "classic"] = "reference"  # defaults that other flags override
    run_dir: str | None = None  # a new or empty folder for the run; None makes one under runs/
    resume: Free[str | None] = None  # run folder to continue
    evaluate: Free[str | None] = None  # run folder, or its best.pt, whose agent to evaluate, without training
    init_from: str | None = None  # run folder, or its best.pt, from whose weights a new run starts

    total_timesteps: Free[Size] = 10_000_000  # steps to train for
    learning_rate: Positive = 1e-4  # Adam's step size
    anneal_lr: bool = False  # lower the learning rate linearly to 0 at the last step
    adam_eps: Positive = 1e-8  # Adam's epsilon, in units of the gradient
    weight_decay: Amount = 0.0  # each update shrinks the weights by this share, times the learning rate (AdamW)
    max_grad_norm: Positive | None = None  # scale longer gradients down to this norm
    gamma: Share = 0.99  # discount per step
    huber: bool = False  # the Huber loss, linear beyond an error of 1, in place of the squared error
    n_step: Size = 1  # steps of real reward in a target
    double: bool = False  # the online network picks the target's action
    dueling: bool = False  # separate value and advantage outputs
    prioritized: bool = False  # sample transitions in proportion to their last error (arXiv 1511.05952)
    priority_alpha: Share = 0.6  # exponent on that error; 0 is uniform
    priority_beta: Share = 0.4  # exponent of the importance weights at step 0; it rises linearly to 1
    buffer_size: Size = 1_000_000  # transitions in the replay
    batch_size: Size = 32  # transitions per update
    learning_starts: Count = 80_000  # steps of random play before the first update
    train_frequency: Size = 4  # steps between bursts of updates
    gradient_steps: Size = 1  # updates per burst
    target_network_frequency: Size = 1_000  # steps between copies to the target network
    start_e: Share = 1.0  # probability of a random action from which its fall starts; the warm-up has 1
    end_e: Share = 0.01  # probability of a random action once exploration is over
    exploration_fraction: Share = 0.1  # share of the steps over which that probability falls
    convs: tuple[tuple[Size, Size, Size], ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride
    hidden_sizes: tuple[Size, ...] = (512,)  # units of each hidden linear layer
    layer_norm: bool = False  # LayerNorm after each hidden linear layer
    center_frames: bool = False  # subtract the mean frame of the first steps from pixels, and multiply the rest by 8

    num_envs: Size = 8  # environments that step together
    env_kwargs: EvalFree[Json] = field(default_factory=dict)  # JSON object for gym.make
    action_masks: Free[bool] = True  # obey the task's action_masks(), or an "action_mask" in its info or observation
    env_backend: EvalFree[Literal["native", "sb3"]] = "native"  # whose Atari frames: ale-py's, or Stable-Baselines3's
    obs_type: Literal["pixels", "ram"] = "pixels"  # what an Atari agent sees
    frame_size: Size = 84  # side of an Atari frame, in pixels
    sticky_actions: EvalFree[Share | None] = None  # probability that an Atari frame repeats an action; None is the id's

    seed: EvalFree[Count] = 1  # governs weights, exploration, sampling and environments
    exp_name: str = algorithm  # part of the default run folder's name
    target_return: Free[Real | None] = None  # stop when the last 10 training episodes average this score
    eval_episodes: Free[Count] = 10  # episodes per evaluation; 0 skips it
    eval_frequency: Free[Count] = 0  # steps between evaluations; 0 is only the last. best.pt keeps the best
    eval_epsilon: Free[Share] = 0.001  # probability of a random action in evaluation
    capture_video: Free[bool] = False  # film each evaluation episode to videos/
    checkpoint_frequency: Free[Size] = 100_000  # steps between checkpoints
    log_frequency: Free[Size] = 5_000  # steps between rows of the log
    track: Free[bool] = False  # mirror the log to Weights & Biases
    wandb_project_name: Free[str] = "onefile-rl"  # project for --track
    device: Free[str] = "auto"  # cpu, cuda, cuda:1, mps; auto is CUDA if there is one, else the CPU
    precision: Free[Literal["auto", "fp32", "bf16"]] = "auto"  # auto is bf16 for Atari on a CPU that has it, else fp32
    threads: Free[Size | Literal["auto"]] = "auto"  # cores to use; auto is PyTorch's choice
    compile: Free[bool] = False  # run the update through torch.compile
    cuda_graphs: Free[bool] = False  # replay acting and learning as CUDA graphs


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast", total_timesteps=500_000, learning_rate=7e-4, anneal_lr=True, gamma=0.97, n_step=10, dueling=True,
        prioritized=True, buffer_size=100_000, batch_size=64, learning_starts=4_000, train_frequency=16,
        target_network_frequency=800, end_e=0.002, exploration_fraction=0.04, num_envs=16, frame_size=64,
        convs=((16, 4, 4), (32, 4, 2), (32, 3, 1)), hidden_sizes=(128,), layer_norm=True, center_frames=True,
    ),
    "classic": Args(
        preset="classic", env_id="CartPole-v1", total_timesteps=50_000, learning_rate=2.3e-3, huber=True, num_envs=1,
        max_grad_norm=10.0, buffer_size=100_000, batch_size=64, learning_starts=1_000, hidden_sizes=(256, 256),
        train_frequency=256, gradient_steps=128, target_network_frequency=256, end_e=0.04, exploration_fraction=0.16,
    ),
}  # fmt: skip


# ---- Training ----
def train(args: Args) -> dict[str, Any]:
    """Train a new agent, or continue or evaluate a saved one, and return the result."""
    envs = Environments(args)
    agent = make_agent(args, envs)
    if args.evaluate:
        return evaluate_saved(args, envs, agent, Path(args.evaluate))
    buffer = (PrioritizedReplay if args.prioritized else ReplayBuffer)(args, envs.row_shape, envs.dtype, agent.device)
    burst = graphed(partial(learn, args, agent, buffer), agent, buffer.device)
    warm_up = max(args.learning_starts, args.n_step * args.num_envs)

    with Run(args, envs, agent, buffer, warm_up) as run:
        while not run.finished():
            epsilon = epsilon_at(args, run.step, run.planned)
            learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            action = epsilon_greedy(agent, envs, epsilon, run.rng)

            # Learn before stepping, so that a GPU works while the environments do. No period depends on E.
            steps = run.next_steps()  # E of them, or none while a resume refills the replay
            for step in steps:
                if step > warm_up and step % args.train_frequency == 0:
                    if args.center_frames and run.updates == 0:
                        frames = buffer.sample(1024, 1, args.gamma).next_obs
                        for encoder in (x for x in networks_of(agent).modules() if isinstance(x, Encoder)):
                            encoder.center(frames)
                    agent.optimizer.param_groups[0]["lr"].fill_(learning_rate)
                    beta = args.priority_beta + (1 - args.priority_beta) * min(1, step / run.planned)
                    for metrics in burst(torch.full((), beta, device=buffer.device)):
                        run.record_update(metrics)
                if step % args.target_network_frequency == 0:
                    agent.sync_target()

            transition, episodes = envs.step(action)
            buffer.add(transition)
            run.step += len(steps)
            run.record_step(episodes, epsilon=epsilon, learning_rate=learning_rate)  # logs, evaluates and saves
        return run.finish()


def learn(args: Args, agent: Agent, buffer: ReplayBuffer, beta: Tensor) -> list[dict[str, Tensor]]:
    """One burst of updates. It stays on the device, so that it can be a CUDA graph."""
    if not isinstance(buffer, PrioritizedReplay):  # no update changes the next one's draw, so all are drawn at once
        drawn = buffer.sample(args.gradient_steps * args.batch_size, args.n_step, args.gamma)
        return [agent.update(batch) for batch in map(Batch, *(x.split(args.batch_size) for x in drawn))]
    metrics = []
    for _ in range(args.gradient_steps):
        index, weight = buffer.draw(args.batch_size, beta)
        metrics.append(agent.update(buffer.gather(index, args.n_step, args.gamma), weight))
        buffer.prioritize(index, metrics[-1]["td_error"])
    return metrics


def epsilon_at(args: Args, step: int, planned: int) -> float:
    left = max(0.0, 1 - step / max(1, round(args.exploration_fraction * planned)))  # extending a run leaves `planned`
    return 1.0 if step < args.learning_starts else args.end_e + (args.start_e - args.end_e) * left


def epsilon_greedy(agent: Agent, envs: Environments, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    greedy = agent.act(torch.as_tensor(envs.obs, device=agent.device)).cpu().numpy()
    explore, count = rng.random(len(greedy)) < epsilon, envs.num_actions
    if envs.masked:  # the mask ends the observation
        return np.where(explore, (envs.obs[:, 0, -count:] + rng.random((len(greedy), count))).argmax(1), greedy)
    return np.where(explore, rng.integers(count, size=len(greedy)), greedy)


# ---- Agent, losses and networks ----
class Batch(NamedTuple):
    obs: Tensor  # [B, K, ...]
    action: Tensor  # [B]
    reward: Tensor  # [B], the discounted sum over up to n steps
    next_obs: Tensor  # [B, K, ...], after those steps
    discount: Tensor  # [B], gamma to the power of those steps, or 0 if they ended in termination


class Agent:
    """The networks and their optimiser. Every module, optimiser and tensor that is set here is saved with the run."""

    def __init__(self, args: Args, obs_shape: Sequence, num_actions: int, device: torch.device, white: float = 255):
        self.args, self.device = args, device
        self.online = QNetwork(args, obs_shape, num_actions, white).to(device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        lr = torch.tensor(args.learning_rate, device=device)  # a tensor, so that a CUDA graph sees it change
        options: Any = {"eps": args.adam_eps, "weight_decay": args.weight_decay, "capturable": args.cuda_graphs}
        self.optimizer = torch.optim.AdamW(self.online.parameters(), lr, fused=True, **options)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.online(obs).argmax(1)

    def loss(self, batch: Batch, weight: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad():
            next_q = self.target(batch.next_obs)
            chooser = self.online(batch.next_obs) if self.args.double else next_q
            targets = q_targets(batch.reward, batch.discount, next_q, chooser)
        q = of_action(self.online(batch.obs), batch.action)
        loss = td_loss(q, targets, weight, self.args.huber)
        return loss, {"td_loss": loss.detach(), "q_values": q.detach().mean(), "td_error": targets - q.detach()}

    def update(self, batch: Batch, weight: Tensor | None = None) -> dict[str, Tensor]:
        """One step of Adam. Whatever this returns is logged, as its mean."""
        self.optimizer.zero_grad()
        loss, metrics = self.loss(batch, weight)
        loss.backward()
        if self.args.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], self.args.max_grad_norm)
        self.optimizer.step()
        return metrics

    def sync_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())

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


def of_action(values: Tensor, action: Tensor) -> Tensor:
    """Each row's entry for its action: [B, A, ...] and [B] to [B, ...]."""
    assert action.shape == values.shape[:1], (action.shape, values.shape)
    return values.take_along_dim(action.view(-1, *[1] * (values.ndim - 1)), 1).squeeze(1)


def q_targets(reward: Tensor, discount: Tensor, next_q: Tensor, chooser: Tensor) -> Tensor:
    """Bellman targets [B] from `next_q` [B, A], at the action that is best under `chooser` [B, A]."""
    assert reward.shape == discount.shape == next_q.shape[:1], (reward.shape, discount.shape, next_q.shape)
    return reward + discount * of_action(next_q, chooser.argmax(1))


def td_loss(q: Tensor, targets: Tensor, weight: Tensor | None = None, huber: bool = False) -> Tensor:
    """The mean over rows of the squared or Huber error, each row times its importance weight. All are [B]."""
    weight = torch.ones_like(q) if weight is None else weight
    assert q.ndim == 1 and q.shape == targets.shape == weight.shape, (q.shape, targets.shape, weight.shape)
    return (weight * (F.huber_loss(q, targets, reduction="none") if huber else (q - targets) ** 2)).mean()


class QNetwork(nn.Module):
    """Observations to the value of each action, [B, A]."""

    def __init__(self, args: Args, obs_shape: Sequence[int], num_actions: int, white: float = 255):
        super().__init__()
        self.dueling, self.body = args.dueling, Body(args, obs_shape, white)
        self.head = nn.Linear(self.body.width, num_actions + args.dueling)

    def forward(self, obs: Tensor) -> Tensor:
        q = self.head(self.body(obs))
        q = q[:, :1] + q[:, 1:] - q[:, 1:].mean(1, keepdim=True) if self.dueling else q  # value + advantage
        return self.body.encoder.only_legal(q, obs)


class Body(nn.Module):
    """Observations to features [B, F]: the encoder, then the hidden layers. Only this part may run in bf16."""

    def __init__(self, args: Args, obs_shape: Sequence[int], white: float = 255):
        super().__init__()
        self.encoder, self.hidden = Encoder(args, obs_shape, white), nn.Sequential()
        self.width, self.bf16 = self.encoder.width, args.precision == "bf16"
        for size in args.hidden_sizes:
            norm = nn.LayerNorm(size) if args.layer_norm else nn.Identity()
            self.hidden.extend([nn.Linear(self.width, size), norm, nn.ReLU()])
            self.width = size

    def forward(self, obs: Tensor) -> Tensor:
        with torch.autocast(obs.device.type, torch.bfloat16, cache_enabled=False) if self.bf16 else nullcontext():
            return self.hidden(self.encoder(obs)).float()


class Encoder(nn.Module):
    """Observations to a flat vector, through convolutions if `obs_shape` is an image's. Only this scales pixels."""

    def __init__(self, args: Args, obs_shape: Sequence[int], white: float = 255):
        super().__init__()
        self.layers, channels, self.scale = nn.Sequential(), obs_shape[0], (8 if args.center_frames else 1) / white
        self.shape, self.size = tuple(obs_shape), math.prod(obs_shape)
        if len(obs_shape) == 3:
            self.mean_frame = nn.Buffer(torch.zeros(*obs_shape[1:], channels))
            for out_channels, kernel, stride in args.convs:
                self.layers.extend([nn.Conv2d(channels, out_channels, kernel, stride), nn.ReLU(inplace=True)])
                channels = out_channels
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.width = self(torch.zeros(1, *obs_shape)).shape[1]

    def seen(self, obs: Tensor) -> Tensor:
        return obs.flatten(1)[:, : self.size].unflatten(1, self.shape)  # an action mask may follow

    def only_legal(self, values: Tensor, obs: Tensor) -> Tensor:
        """Sink the `values` [B, A, ...] of the actions that the mask in `obs` forbids. Infinity would give NaNs."""
        mask = obs.flatten(1)[:, self.size :]
        return values.where(mask.view(*mask.shape, *[1] * (values.ndim - 2)) > 0, -1e20) if mask.numel() else values

    def center(self, obs: Tensor) -> None:
        """Set the mean frame, unless --init-from has. On Atari it is that of the newest frames in their stacks."""
        if len(self.shape) == 3:
            mean = (obs[:, -1:] if obs.ndim == 4 else self.seen(obs)).float().mean(0).permute(1, 2, 0)
            self.mean_frame.copy_(self.mean_frame.where(self.mean_frame.any(), mean))

    def forward(self, obs: Tensor) -> Tensor:
        x = self.seen(obs)
        if x.ndim < 4:
            return (x / 255 if x.dtype == torch.uint8 else x).flatten(1)  # bytes are the console's RAM
        x = torch.stack(x.unbind(1), -1).float()  # [B, H, W, K]: convolutions are faster with channels last
        x = x.sub_(self.mean_frame).mul_(self.scale)
        return self.layers(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)


# ---- Buffer ----
class ReplayBuffer:
    """A ring of frames, each stored once, and a ring of rows that point into it. Row i + E is the step after row i."""

    def __init__(self, args: Args, obs_shape: Sequence[int], dtype: torch.dtype, device: torch.device):
        if args.buffer_size < (least := args.num_envs * (2 * args.n_step - 1)):  # short episodes halve the rows held
            raise UsageError(f"--buffer-size must be at least {least} for this --num-envs and --n-step")
        self.num_envs, self.size = args.num_envs, args.buffer_size - args.buffer_size % args.num_envs
        stack, *frame_shape = obs_shape
        self.capacity = self.size + 2 * self.num_envs * stack  # the oldest rows still need their earlier frames
        self.gib = self.capacity * (math.prod(frame_shape) * dtype.itemsize + 8 * stack + 22) / 2**30
        self.learner, self.device = device, buffer_device(self.gib, device, "lower --buffer-size")
        with self.device:  # a row has K + 1 slots: the first K hold its observation, and the last K the next one
            self.data = {name: torch.empty(self.size, dtype=torch.bool) for name in ("terminated", "truncated")}
            self.data |= {"action": torch.empty(self.size, dtype=torch.int64), "reward": torch.empty(self.size)}
            self.data["slots"] = torch.empty((self.size, stack + 1), dtype=torch.int64)
            self.data["frames"] = torch.empty((1 + self.capacity, *frame_shape), dtype=dtype)
        self.data["frames"][0].zero_()  # the blank that pads a new stack; real frames are numbered from 1
        self.rows_added = self.frames_added = 0
        self.stacks = np.zeros((self.num_envs, stack), np.int64)  # frame numbers of each environment's observation
        self.oldest_frame: deque[int] = deque(maxlen=self.size // self.num_envs)  # for each step that can be sampled
        self.start, self.held = torch.zeros(2, dtype=torch.int64, device=self.device)  # tensors, for CUDA graphs

    def __len__(self) -> int:
        return len(self.oldest_frame) * self.num_envs

    def add_frames(self, frames: np.ndarray) -> np.ndarray:
        earlier = self.frames_added + np.arange(len(frames))
        put(self.data["frames"], 1 + earlier % self.capacity, frames)
        self.frames_added += len(frames)
        return 1 + earlier

    def add(self, t: Transition) -> None:
        if (new := self.stacks[:, -1] == 0).any():  # an episode's first frame
            self.stacks[new, -1] = self.add_frames(t.obs[new, -1])
        numbers = np.column_stack([self.stacks, self.add_frames(t.next_obs[:, -1])])  # [E, K + 1]
        self.stacks = np.where(t.reset[:, None], 0, numbers[:, 1:])
        columns = t._asdict() | {"slots": np.where(numbers > 0, 1 + (numbers - 1) % self.capacity, 0)}
        row = self.rows_added % self.size
        for name in columns.keys() & self.data.keys():
            put(self.data[name], slice(row, row + self.num_envs), columns[name])
        self.rows_added += self.num_envs
        self.oldest_frame.append(int(numbers[numbers > 0].min()))
        while self.oldest_frame[0] <= self.frames_added - self.capacity:  # an episode takes one frame more than steps
            self.oldest_frame.popleft()
        self.recount()

    def recount(self) -> None:
        self.start.fill_(self.rows_added - len(self))
        self.held.fill_(len(self))

    def sample(self, batch_size: int, n_step: int, gamma: float | Tensor) -> Batch:
        complete = self.held - (n_step - 1) * self.num_envs  # the newest rows still wait for their later rewards
        index = torch.randint(2**62, (batch_size,), device=self.device) % complete  # randint takes no tensor as bound
        return self.gather(index, n_step, gamma)

    def gather(self, index: Tensor, n_step: int, gamma: float | Tensor) -> Batch:
        """The n-step transitions that start at `index`, counted from the oldest row held."""
        data, ahead = self.data, torch.arange(n_step, device=self.device)
        rows = (self.start + index[:, None] + ahead * self.num_envs) % self.size  # [B, n]
        ended = (data["terminated"][rows] | data["truncated"][rows]).long()
        within = ended.cumsum(1) == ended  # no episode ended before this step
        steps = within.sum(1)
        first, last = rows[:, 0], (rows[:, 0] + (steps - 1) * self.num_envs) % self.size
        slots = torch.stack([data["slots"][first, :-1], data["slots"][last, 1:]])  # [2, B, K]
        obs, next_obs = data["frames"].index_select(0, slots.flatten()).unflatten(0, slots.shape)
        reward = (data["reward"][rows] * gamma**ahead * within).sum(1)
        discount = gamma**steps * ~data["terminated"][last]
        return Batch(*(x.to(self.learner) for x in (obs, data["action"][first], reward, next_obs, discount)))

    def state_dict(self) -> dict[str, Any]:
        data = {name: pieces(x[: 1 + self.frames_added]) for name, x in self.data.items()}
        return {"data": data, "added": (self.rows_added, self.frames_added), "oldest_frame": list(self.oldest_frame)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state["data"].items():
            fill_from(saved, self.data[name])
        width = tree_leaves(state["data"]["frames"])[0].shape[-1]
        self.data["frames"][..., width:] = 1  # a mask that release 0.2.0 did not obey
        self.rows_added, self.frames_added = state["added"]
        self.oldest_frame.extend(state["oldest_frame"])
        self.recount()
        newest = (self.rows_added - self.num_envs) % self.size
        self.data["truncated"][newest : newest + self.num_envs] = True  # a resumed run starts new episodes


class PrioritizedReplay(ReplayBuffer):
    """Draws rows in proportion to their priority, which is 0 until their n steps are complete and once they leave."""

    def __init__(self, args: Args, obs_shape: Sequence[int], dtype: torch.dtype, device: torch.device):
        super().__init__(args, obs_shape, dtype, device)
        self.alpha, self.waiting = args.priority_alpha, args.n_step * args.num_envs
        self.priority = self.data["priority"] = torch.zeros(256 * math.ceil(self.size / 256), device=self.device)
        self.highest = self.data["highest"] = torch.ones(1, device=self.device)  # so far; every new row gets it

    def add(self, t: Transition) -> None:
        oldest = self.rows_added - len(self)
        super().add(t)
        gone = torch.arange(oldest, self.rows_added - len(self), device=self.device)
        self.priority.index_fill_(0, gone % self.size, 0)
        if len(self) >= self.waiting:
            row = (self.rows_added - self.waiting) % self.size
            self.priority[row : row + self.num_envs] = self.highest

    def draw(self, batch_size: int, beta: float | Tensor) -> tuple[Tensor, Tensor]:
        """Indices for `gather`, and their importance weights, the largest of which is 1."""
        blocks = self.priority.view(-1, 256)  # first a block, then a row in it: much quicker than one draw from all
        block = blocks.sum(1).multinomial(batch_size, replacement=True)
        rows = 256 * block + blocks[block].multinomial(1)[:, 0]
        weight = (self.priority[rows].min() / self.priority[rows]) ** beta
        return (rows - self.start) % self.size, weight.to(self.learner)

    def prioritize(self, index: Tensor, td_error: Tensor) -> None:
        priority = (td_error.to(self.device).nan_to_num(1, 1, 1).abs() + 1e-6) ** self.alpha  # the log reports a NaN
        self.priority[(self.start + index) % self.size] = priority
        self.highest.clamp_(min=priority.max())


# ---- Environment ----
class Transition(NamedTuple):
    obs: np.ndarray  # [E, K, ...]
    action: np.ndarray  # the one that was executed
    reward: np.ndarray  # its sign, on Atari
    next_obs: np.ndarray  # the true successor, also where the environment was then reset
    terminated: np.ndarray  # a lost life counts
    truncated: np.ndarray
    reset: np.ndarray  # the whole episode is over, so the next transition starts from a new observation


def make_env(args: Args, masked: bool = False) -> gym.Env:
    """One environment, observing [K, ...]. Add your wrappers after `gym.make` or, for Atari alone, before `Checked`."""
    env = gym.make(args.env_id, **args.env_kwargs)
    if not isinstance(env.unwrapped, ale_py.AtariEnv):
        return Flat(Checked(env, args.action_masks, masked), images=bool(args.convs))
    if env.unwrapped.get_action_meanings()[0] == "NOOP":  # Backgammon and VideoCheckers have none
        env = NoopResetEnv(env, 7 if args.obs_type == "ram" else 30)
    size, axes = (args.frame_size, args.frame_size), len(env.observation_space.shape or ())
    if axes == 2:  # grey, as by default. This gives the very pixels of the native emulator
        env = gym.wrappers.ResizeObservation(MaxAndSkipEnv(env, skip=4), size)
    elif axes == 3:
        env = gym.wrappers.ReshapeObservation(WarpFrame(MaxAndSkipEnv(env, skip=4), *size), size)
    return gym.wrappers.FrameStackObservation(Checked(env), 4, padding_type="zero")


class Environments:
    """E environments, with Atari's lives, FIRE, reward signs and true scores in one place. `start` opens them."""

    def __init__(self, args: Args, eval_cap: int = 0):
        """In evaluation, a task with no time limit of its own is cut at `eval_cap` steps."""
        sys.path.append(os.getcwd())  # a module:Id may name a file in the working folder
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        try:
            env: Any = gym.make(args.env_id, **args.env_kwargs)
        except (gym.error.Error, ModuleNotFoundError) as error:  # an unknown id, or a missing package
            raise UsageError(error) from error
        env.close()
        extra = all(map(util.find_spec, ["imageio", "imageio_ffmpeg", "pygame"]))
        if args.capture_video and not (extra and "rgb_array" in env.metadata.get("render_modes", [])):
            raise UsageError("--capture-video needs a task that renders, and `pip install imageio[ffmpeg] pygame-ce`")
        self.atari, self.filming = isinstance(env.unwrapped, ale_py.AtariEnv), eval_cap and args.capture_video
        self.spaces = {"observations": env.observation_space, "actions": env.action_space}
        if not self.atari and (args.sticky_actions or args.obs_type == "ram"):
            raise UsageError("--sticky-actions and --obs-type are for Atari alone")
        self.cap = 0 if self.atari or env.spec.max_episode_steps else eval_cap
        rules = atari_rules(args, env) if self.atari else {"max_episode_steps": self.cap} if self.cap else {}
        fire = self.atari and env.unwrapped.get_action_meanings()[1] == "FIRE"  # held longer, the stickier the game
        self.presses = 1 + math.ceil(8 * rules["repeat_action_probability"]) if fire else 0
        self.args = replace(args, env_kwargs=args.env_kwargs | rules)
        with make_env(self.args) as env:  # its wrappers may change the spaces
            if not isinstance(actions := env.action_space, gym.spaces.Discrete):
                raise UsageError(f"{args.env_id} has the actions {actions}; this script needs Discrete ones")
            first = env.reset()[0]  # only that shows whether it has masks
        self.env, self.masked = env, env.get_wrapper_attr("mask") is not None
        self.space = (env if self.atari else env.get_wrapper_attr("checked")).observation_space
        self.spaces |= {"wrapped observations": self.space, "wrapped actions": actions, "use of masks": self.masked}
        space, self.native = env.observation_space, native_options(env) if self.atari else {}
        self.actions, self.num_actions = actions.start + np.arange(actions.n), int(actions.n)
        self.obs_shape = self.row_shape = space.shape  # what the network sees, and what is stored
        if not self.atari or isinstance(env, gym.ObservationWrapper) or first[:-1].any():  # no plain stack of frames
            self.row_shape = (1, math.prod(space.shape) + self.masked * self.num_actions)
        self.dtype = torch.uint8 if space.dtype == np.uint8 else torch.float32
        image = () if self.atari else env.get_wrapper_attr("image")
        if image and math.prod(image) == math.prod(space.shape):  # unless a later wrapper has changed the row
            self.obs_shape, space = image, self.space
            self.args = replace(self.args, convs=tuple(fit_convs(args.convs, np.array(image[1:]))))
        idle = ["convs", "center_frames"] * (len(self.obs_shape) < 3)
        idle += ["frame_size", "env_backend"] * (not self.atari or args.obs_type == "ram")
        for name in idle:  # a saved run may have them from release 0.2.0
            if not (args.resume or args.evaluate or vars(args)[name] in (vars(PRESETS[args.preset])[name], (), False)):
                raise UsageError(f"--{name.replace('_', '-')} has no effect on this task's observations")
        high = float(np.max(getattr(space, "high", 1)))
        self.white = high if 0 < high < 2**16 else 1  # the value of the brightest pixel
        self.protocol = {"obs_shape": self.obs_shape, "num_actions": self.num_actions, "atari": self.atari}
        self.protocol |= rules | {"action_masks": self.masked, "native": bool(self.native)}

    def start(self, seeds: np.ndarray) -> closing:
        count, same_step = len(seeds), gym.vector.AutoresetMode.SAME_STEP  # the default mode invents a transition
        if self.native:
            options: Any = self.native | {"num_threads": torch.get_num_threads(), "autoreset_mode": same_step}
            options |= {"num_envs": count, "reward_clipping": False, "use_fire_reset": False}  # `step` does those two
            self.vector: Any = ale_py.AtariVectorEnv(**options)
            if self.filming:  # these emulators cannot render, so twins play the same games in full size and colour
                self.twins = ale_py.AtariVectorEnv(**options | {"img_height": 210, "img_width": 160}, grayscale=False)
                self.pictures = self.twins.reset(seed=seeds)[0]
        else:
            kwargs = self.args.env_kwargs | ({"render_mode": "rgb_array"} if self.filming else {})
            make = partial(make_env, replace(self.args, env_kwargs=kwargs), self.masked)
            self.vector = gym.vector.SyncVectorEnv([make] * count, autoreset_mode=same_step)
        self.obs = self.vector.reset(seed=seeds if self.native else seeds.tolist())[0].reshape(-1, *self.row_shape)
        self.lives, self.must_fire = np.zeros(count), np.full(count, self.presses)  # for this many more steps
        self.scores, self.lengths = np.zeros(count), np.zeros(count, int)
        return closing(self.vector)

    def step(self, action: np.ndarray) -> tuple[Transition, list[tuple[int, float, int]]]:
        """The step as the learner sees it, and (environment, true score, length) of each whole episode that ended."""
        obs, action = self.obs, np.where(self.must_fire, 1, action)
        seen, reward, terminated, truncated, info = self.vector.step(self.actions[action])
        if self.native and self.filming:
            self.pictures = self.twins.step(action)[0]
        self.obs, self.scores, self.lengths = seen.reshape(obs.shape), self.scores + reward, self.lengths + 1
        reset, next_obs, episodes = terminated | truncated, self.obs.copy(), []
        for i in np.flatnonzero(reset).tolist():
            next_obs[i] = info["final_obs"][i].reshape(self.row_shape)
            episodes.append((i, float(self.scores[i]), int(self.lengths[i])))
            self.scores[i] = self.lengths[i] = 0
        if self.atari:
            if not self.native and (obs[:, 1:] != next_obs[:, :-1]).any():  # the buffer would lose the change
                raise UsageError("a wrapper changes stacked frames; make it the last, and a gym.ObservationWrapper")
            lives = info["lives"] if self.native else np.array([ale.lives() for ale in self.vector.get_attr("ale")])
            lost_life = ~reset & (lives > 0) & (lives < self.lives)
            reward, terminated, self.lives = np.sign(reward, dtype=np.float32), terminated | lost_life, lives
            self.must_fire = np.where(reset | lost_life, self.presses, np.maximum(self.must_fire - 1, 0))
        return Transition(obs, action, reward, next_obs, terminated, truncated, reset), episodes

    def encode(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """One observation of the task, as a batch for the network."""
        if self.atari:
            return conform(self.space, observation)[None]
        if self.masked and action_mask is None and (action_mask := mask_in(observation)) is None:
            raise UsageError("this task has action masks: call policy(observation, action_mask)")
        legal: Any = [] if action_mask is None else legal_actions(self.env.action_space, action_mask)
        return self.env.get_wrapper_attr("row")(conform(self.space, observation), legal)[None]


def atari_rules(args: Args, env: Any) -> dict[str, Any]:
    """The emulator's settings, which are the same in training and evaluation, natively or not."""
    spec, ale, asked = env.spec, env.unwrapped.ale, args.env_kwargs.get("obs_type")
    if spec.kwargs.get("frameskip", 4) not in (1, 4):
        raise UsageError("Atari needs a frame skip of 4, as in PongNoFrameskip-v4 or ALE/Pong-v5")
    if (len(env.observation_space.shape) != 3 and asked != "grayscale") or (asked and args.obs_type == "ram"):
        raise UsageError("Atari needs the game's own RGB or grey frames; for its RAM give only --obs-type ram")
    sticky = ale.getFloat("repeat_action_probability") if args.sticky_actions is None else args.sticky_actions
    if (frames := ale.getInt("max_num_frames_per_episode") or 108_000) < 4:  # every step would be truncated
        raise UsageError("max_num_frames_per_episode must be at least the 4 frames of a step")
    rules = {"repeat_action_probability": sticky, "max_num_frames_per_episode": frames, "frameskip": 1}
    if args.obs_type == "ram":  # the maximum over two frames would garble its bytes, so the emulator skips
        return rules | {"obs_type": "ram", "frameskip": 4}
    colour = asked or args.env_backend == "sb3" or spec.additional_wrappers  # a game's own wrappers may need it
    return rules if colour else rules | {"obs_type": "grayscale"}


def native_options(env: Any) -> dict[str, Any]:
    """What makes ale-py's C++ threads stand in for `env`. It is empty if they would leave out a wrapper or setting."""
    noops, kwargs = "<NoopResetEnv" * (env.unwrapped.get_action_meanings()[0] == "NOOP"), env.unwrapped.spec.kwargs
    stock = f"<Checked<ResizeObservation<MaxAndSkipEnv{noops}<OrderEnforcing<PassiveEnvChecker<AtariEnv<"
    known = {"game", "full_action_space", "repeat_action_probability", "max_num_frames_per_episode", "frameskip"}
    if not str(env).startswith(f"<FrameStackObservation{stock}") or kwargs.keys() != known | {"obs_type"}:
        return {}
    options = {name: kwargs[name] for name in known} | {"noop_max": env.get_wrapper_attr("noop_max") if noops else 30}
    options |= zip(["stack_num", "img_height", "img_width"], env.observation_space.shape, strict=True)
    return options | {"frameskip": env.get_wrapper_attr("_skip")}


# ---- Tasks other than Atari: checks, flat rows, images and action masks ----
class Checked(gym.Wrapper):
    """Stops at what would spoil the run. Of `info`, whose values may not stack, it keeps only the action mask."""

    def __init__(self, env: gym.Env, action_masks: bool = False, masked: bool = False):
        super().__init__(env)
        self.honours_masks, self.masked, self.legal = action_masks, masked, np.ones(0, np.int8)  # empty unless `masked`

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self.read_mask(obs, info, ended=False)
        return conform(self.observation_space, obs), {}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not np.isfinite(np.float32(reward := np.asarray(reward).item())):
            raise UsageError(f"the reward is not finite: {reward}")
        self.read_mask(obs, info, ended=terminated or truncated)
        if self.mask is not None and not self.masked:
            raise UsageError("the task has an action mask now, but had none at its first reset; give one there too")
        return conform(self.observation_space, obs), reward, terminated, truncated, {}

    def read_mask(self, obs: Any, info: dict[str, Any], ended: bool) -> None:
        self.mask = mask_in(info) if self.honours_masks else None
        if self.mask is None and self.honours_masks:
            self.mask = self.get_wrapper_attr("action_masks") if self.has_wrapper_attr("action_masks") else mask_in(obs)
            self.mask = self.mask() if callable(self.mask) else self.mask
        if self.masked:
            self.legal = legal_actions(self.action_space, self.mask, ended)


def mask_in(values: Any) -> Any:
    return values.get("action_mask") if isinstance(values, dict) else None


def legal_actions(space: Any, mask: Any, ended: bool = False) -> np.ndarray:
    """1 for each action that `mask` allows. Without a mask all are legal, as they are for an empty one at the end."""
    if mask is None or (ended and not np.any(mask)):
        return np.ones(space.n, np.int8)
    if not (legal := conform(gym.spaces.MultiBinary(int(space.n)), mask, "action mask")).any():
        raise UsageError("the action mask allows nothing, but the episode has not ended")
    return legal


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


class Flat(gym.ObservationWrapper):
    """Observes a row [1, F]: the task's numbers, and then its action mask. An image keeps its bytes."""

    def __init__(self, env: Any, images: bool):
        super().__init__(env)
        conform(space := env.observation_space, space)  # raises at a part that cannot be flattened
        bytewise = isinstance(space, gym.spaces.MultiBinary) or space.dtype in (np.uint8, bool)
        axes = len(space.shape) if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary) else 0
        is_image = images and (axes in (3, 4) or (axes == 2 and bytewise))
        self.checked, self.image = env, channels_first(np.empty(space.shape)).shape if is_image else ()
        shape = (1, gym.spaces.flatdim(space) + env.masked * gym.spaces.flatdim(env.action_space))
        low, high, dtype = (0, 255, np.uint8) if is_image and bytewise else (-np.inf, np.inf, np.float32)
        self.observation_space = gym.spaces.Box(low, high, shape, dtype)

    def observation(self, observation: Any) -> np.ndarray:
        return self.row(observation, self.checked.legal)

    def row(self, obs: Any, legal: Any) -> np.ndarray:
        numbers: Any = channels_first(obs) if self.image else gym.spaces.flatten(self.checked.observation_space, obs)
        return np.concatenate([numbers, legal], axis=None).astype(self.observation_space.dtype)[None]


def channels_first(image: np.ndarray) -> np.ndarray:
    """Two equal axes next to each other are the sides. Otherwise the shorter end holds the channels."""
    if image.ndim == 2:
        return image[None]
    if image.ndim == 4:  # a stack of frames
        return np.concatenate([channels_first(frame) for frame in image])
    first, second, last = image.shape
    return image if first != second and (second == last or first < last) else image.transpose(2, 0, 1)


def fit_convs(convs: Sequence[tuple[int, int, int]], sides: np.ndarray) -> Iterator[tuple[int, Any, Any]]:
    """Shrink kernels and strides for an image too small for them, and widen a kernel that would miss an edge."""
    for channels, full_kernel, full_stride in convs:
        stride = (sides // 6).clip(1, full_stride)
        kernel = np.where(stride < full_stride, (2 * stride).clip(3, max(3, full_kernel)), full_kernel).clip(max=sides)
        kernel += (sides - kernel) % stride
        sides = (sides - kernel) // stride + 1
        yield channels, tuple(kernel.tolist()), tuple(stride.tolist())


# ---- Run support: evaluation, the machine, the run folder and the command line. No algorithm lies below. ----
class UsageError(Exception):
    """A mistake that the user can mend: `main` prints it as one line."""


def evaluate(args: Args, agent: Agent, folder: Path, step: int, longest: int, stop: Callable = lambda: None) -> dict:
    """The true scores of whole episodes, in fresh environments. `longest` is the length of training's longest."""
    count = max(1, min(args.num_envs, args.eval_episodes))
    quota = (args.eval_episodes + np.arange(count)) // count  # taking the first to finish would favour short episodes
    envs, seeds = Environments(args, 1 + max(5_000, 2 * longest)), env_seeds(args.seed, 0, count, evaluation=True)
    rng, returns, film, cut = np.random.default_rng(seeds), list[float](), defaultdict[int, Any](ExitStack), 0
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
                film[i].append_data(envs.pictures[i, -1] if envs.native else envs.vector.envs[i].render())
            for i, score, length in envs.step(epsilon_greedy(agent, envs, args.eval_epsilon, rng))[1]:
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
    bf16 = envs.atari and name == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    precision = ("bf16" if bf16 else "fp32") if args.precision == "auto" else args.precision
    torch.set_num_threads(CORES if args.threads == "auto" else args.threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to denormals, which slow its step tenfold
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD. Keep freed memory, or every update faults its large tensors in afresh
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    args = replace(envs.args, device=name, precision=precision, threads=torch.get_num_threads())
    agent = Agent(args, envs.obs_shape, envs.num_actions, torch.device(name), envs.white)
    return compiled(agent) if args.compile else agent


def compiled(agent: Any) -> Agent:
    if agent.device.type == "cpu" and any(isinstance(x, nn.Conv2d) for x in networks_of(agent).modules()):
        print("--compile is left off: on a CPU it would only slow convolutions down.")
        return agent

    def check(optimizer: Any, *_: Any) -> None:  # or a backward() that follows a graph break is silently dropped
        if all(weight.grad is None for group in optimizer.param_groups for weight in group["params"]):
            raise UsageError("--compile lost a gradient at a graph break: a print() in a loss, or zero_grad() after it")

    for optimizer in (part for part in parts_of(agent).values() if isinstance(part, torch.optim.Optimizer)):
        optimizer.register_step_pre_hook(check)
    torch._dynamo.config.trace_autograd_ops = True  # so that a loss and its gradient compile together
    options: Any = {"cpp_wrapper": agent.device.type == "cpu"}
    agent.update = torch.compile(agent.update, options=options)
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


def put(x: Tensor, index: Any, values: np.ndarray) -> None:
    if x.device.type == "cpu":  # a small write takes NumPy a fraction of PyTorch's time
        x.numpy()[index] = values
    else:
        x[index] = torch.as_tensor(values, dtype=x.dtype, device=x.device)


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
    if saved["settings"]["env_id"] != agent.args.env_id:  # another task has another background
        theirs = {name: x for name, x in theirs.items() if not name.endswith("mean_frame")}
    layer = {name: re.sub(r"\.(weight\w*|bias\w*|count|mean|variance)$", "", name) for name in own | theirs}
    fresh = {layer[name] for name in own if name not in theirs or theirs[name].shape != own[name].shape}
    for name in own:
        if layer[name] not in fresh:
            own[name].copy_(theirs[name])
    for title, layers in {"left fresh": fresh, "had no place for": {layer[x] for x in theirs.keys() - own}}.items():
        names = sorted(name.removeprefix("online.") for name in layers if not name.startswith("target."))
        print(f"--init-from {title}: {', '.join(names) or 'nothing'}")


class Policy:
    """The agent of a run folder, or of its best.pt, on the CPU. Call it with an observation for its best action."""

    def __init__(self, run_dir: str | Path):
        self.envs = envs = Environments(parse_args([f"--evaluate={run_dir}"]))
        self.agent = Agent(envs.args, envs.obs_shape, envs.num_actions, torch.device("cpu"), envs.white)
        load_agent(envs, self.agent, Path(run_dir))
        networks_of(self.agent).eval()

    def reset(self) -> None:
        """Start an episode. This agent has nothing to forget."""

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: float | None = None) -> Any:
        obs = torch.from_numpy(self.envs.encode(observation, action_mask))
        return int(self.envs.actions[int(self.agent.act(obs))])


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
        return in_effect(tyro.cli(Args, args=argv, default=PRESETS[args.preset]), argv)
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
    fall = args.exploration_fraction * args.total_timesteps
    for idle, when, flags in [
        (not args.prioritized, "without --prioritized", "priority-alpha priority-beta"),
        (fall <= args.learning_starts, "when epsilon's fall ends by --learning-starts", "start-e exploration-fraction"),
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
