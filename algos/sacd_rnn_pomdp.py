# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11,<3", "gymnasium>=1.4,<2", "ale-py>=0.12.1,<0.13", "numpy>=2", "tyro>=1.0.17,<2",
#     "tensorboard>=2.22", "tqdm>=4.66", "filelock>=3.14"]
# ///
"""Recurrent SAC-discrete (Christodoulou, arXiv 1910.07207), with the memory of Ni et al. (arXiv 2110.05038).

    V(h) = sum_a pi(a|h) * (min_i Q_i(h, a) - alpha * log pi(a|h)), where h is the episode so far
    the critics regress on r + gamma * V_target(h'), and the actor maximises V(h)

Departures from the papers: the actor, critics and temperature take their steps together from one forward pass, and
an episode longer than --window is learnt from in pieces. The memory sees asinh of the reward.

Shapes: T steps, B windows in a batch, E environments, A actions, F features.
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

import ale_py  # noqa: F401  (it registers the Atari ids)
import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

CARTPOLE = {"total_timesteps": 11_000, "gamma": 0.9}
LANDER = {"total_timesteps": 205_000, "learning_starts": 5_000, "train_frequency": 5, "target_entropy": 0.5}
BY_TASK: dict[tuple[str, str], dict[str, Any]] = {  # (preset, env id): the defaults that differ there
    ("reference", "CartPole-V"): CARTPOLE,
    ("reference", "CartPole-P"): CARTPOLE,
    ("reference", "LunarLander-V"): LANDER,
    ("reference", "LunarLander-P"): LANDER,
    ("reference", "LunarLander-v3"): {"total_timesteps": 505_000, "learning_starts": 5_000},
    ("reference", "DelayedCatch"): {"total_timesteps": 400_000, "learning_starts": 345, "train_frequency": 4,
                                    "alpha": 0.1, "embedding_size": 100},
    ("fast", "DelayedCatch"): {"total_timesteps": 1_000_000, "learning_rate": 3e-3, "gamma": 0.997, "td_lambda": 0.95,
                               "alpha": 0.02, "memory_span": 1_000, "window": 300, "batch_size": 12,
                               "convs": (), "hidden_sizes": (64,), "layer_norm": False},
}  # fmt: skip


@dataclass(frozen=True)
class Args:
    """Train, resume or evaluate SAC-discrete. A step is one action in one environment; periods count all of them."""

    # A type holds its flag's range. Free flags may change on --resume and --evaluate, EvalFree ones on --evaluate.
    algorithm: ClassVar[str] = "sacd_rnn_pomdp"  # a checkpoint opens only in a script of the same algorithm
    env_id: str = "CartPole-V"  # CartPole-V, -P, LunarLander-V, -P, DelayedCatch, a Gymnasium id, or module:Id
    preset: Literal["reference", "fast"] = "reference"  # defaults that other flags override
    run_dir: str | None = None  # a new or empty folder for the run; None makes one under runs/
    resume: Free[str | None] = None  # run folder to continue
    evaluate: Free[str | None] = None  # run folder, or its best.pt, whose agent to evaluate, without training
    init_from: str | None = None  # run folder, or its best.pt, from whose weights a new run starts

    total_timesteps: Free[Size] = 101_000  # steps to train for
    learning_rate: Positive = 3e-4  # Adam's step size, for the actor, the critics and the temperature
    anneal_lr: bool = False  # lower the learning rate linearly to 0 at the last step
    gamma: Share = 0.99  # discount per step
    td_lambda: Share = 0.0  # weight per step of later TD errors in a window; 0 is the one-step target
    huber: Positive | None = None  # a TD error beyond this, in units of return, counts linearly; None is squared
    tau: Rate = 0.005  # share of the way that the target critic moves to the critic in each update
    alpha: Amount | None = None  # a fixed temperature, in reward per nat; None tunes it to --target-entropy
    initial_alpha: Positive = 1.0  # where a tuned temperature starts, in reward per nat
    target_entropy: Rate = 0.7  # what a tuned temperature aims for, as a share of log(legal actions)
    memory: Literal["lstm", "gru", "none"] = "lstm"  # none sees only the current observation
    memory_size: Size = 128  # units of the recurrent layer
    memory_span: Count = 0  # the recurrent units start out remembering from 1 to this many steps; 0 has no such start
    shared_memory: bool = False  # the actor reads the critic's features, and has no recurrent layer of its own
    window: Size = 300  # most steps of an episode that are learnt from in one piece
    burn_in: Count = 40  # steps before a window that only fill the memory
    buffer_size: Size = 1_000_000  # observations in the replay
    batch_size: Size | None = None  # windows per update; None is 32, or 256 single steps with no memory and no lambda
    learning_starts: Count = 1_000  # steps of random play before the first update
    train_frequency: Size = 1  # steps between updates
    convs: tuple[tuple[Size, Size, Size], ...] | None = None  # channels, kernel, stride; None goes by the image's size
    embedding_size: Size = 32  # units of each embedding of the observation
    hidden_sizes: tuple[Size, ...] = (128, 128)  # units of each hidden layer of a head
    layer_norm: bool = False  # LayerNorm after each hidden layer of a head
    dueling: bool = False  # separate value and advantage outputs
    value_scale: Positive = 1.0  # units of return for each unit of the critics' output (with --dueling, of the value's)

    num_envs: Size = 1  # environments that step together
    env_kwargs: EvalFree[Json] = field(default_factory=dict)  # JSON object for gym.make
    action_masks: Free[bool] = True  # obey the task's action_masks(), or an "action_mask" in its info or observation

    seed: EvalFree[Count] = 1  # governs weights, exploration, sampling and environments
    exp_name: str = algorithm  # part of the default run folder's name
    target_return: Free[Real | None] = None  # stop when the last 10 training episodes average this score
    eval_episodes: Free[Count] = 10  # episodes per evaluation; 0 skips it
    eval_frequency: Free[Count] = 0  # steps between evaluations; 0 is only the last. best.pt keeps the best
    eval_sample: Free[bool] = False  # in evaluation, draw actions from the policy rather than take its likeliest
    capture_video: Free[bool] = False  # film each evaluation episode to videos/
    checkpoint_frequency: Free[Size] = 5_000  # steps between checkpoints
    log_frequency: Free[Size] = 1_000  # steps between rows of the log
    track: Free[bool] = False  # mirror the log to Weights & Biases
    wandb_project_name: Free[str] = "onefile-rl"  # project for --track
    device: Free[str] = "auto"  # cpu, cuda, cuda:1, mps; auto is CUDA if there is one, else the CPU
    precision: Free[Literal["auto", "fp32", "bf16"]] = "auto"  # auto is fp32; bf16 applies to the hidden layers
    threads: Free[Size | Literal["auto"]] = "auto"  # cores to use; auto is PyTorch's choice
    compile: Free[bool] = False  # run the update through torch.compile
    cuda_graphs: Free[bool] = False  # replay acting and learning as CUDA graphs


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast", total_timesteps=100_000, learning_rate=4e-3, td_lambda=0.8, tau=0.1,
        initial_alpha=0.5, target_entropy=0.5, memory_size=32, memory_span=20, shared_memory=True, window=200,
        train_frequency=16, hidden_sizes=(64, 64), layer_norm=True, dueling=True, value_scale=3.0, num_envs=16,
        log_frequency=5_000, checkpoint_frequency=20_000,
    ),
}  # fmt: skip


# ---- Training ----
def train(args: Args) -> dict[str, Any]:
    """Train a new agent, or continue or evaluate a saved one, and return the result."""
    envs = Environments(args)
    agent = make_agent(args, envs)
    if args.evaluate:
        return evaluate_saved(args, envs, agent, Path(args.evaluate))
    buffer = SequenceReplay(args, envs.parts | envs.mask_part, agent.device)
    update = graphed(partial(learn, args, agent, buffer), agent, buffer.device)
    warm_up = max(args.learning_starts, args.num_envs)

    with Run(args, envs, agent, buffer, warm_up) as run:
        policy = agent.policy(run.rng)
        while not run.finished():
            learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            action = policy(envs.obs)  # in the warm-up too, so that its memory holds the whole episode
            if run.step < args.learning_starts:
                action = envs.random_actions(run.rng)

            # Learn before stepping, so that a GPU works while the environments do. No period depends on E.
            steps = run.next_steps()  # E of them, or none while a resume refills the replay
            for step in steps:
                if step > warm_up and step % args.train_frequency == 0:
                    agent.optimizer.param_groups[0]["lr"].fill_(learning_rate)
                    run.record_update(update(buffer.room))

            transition, episodes = envs.step(action)
            buffer.add(*transition)
            run.step += len(steps)
            run.record_step(episodes, alpha=agent.online.log_alpha.detach().exp(), learning_rate=learning_rate)
        return run.finish()


def learn(args: Args, agent: Agent, buffer: SequenceReplay, room: int) -> dict[str, Tensor]:
    """One update. On a GPU it stays there, so that it can be a CUDA graph: one for each length of the batch."""
    return agent.update(*buffer.sample(args.batch_size or (256 if buffer.single_steps else 32), room, agent.device))


# ---- Agent, losses and networks ----
class Batch(NamedTuple):
    rows: dict[str, Tensor]  # each [T + 1, B, ...]. Step t goes from row t to row t + 1, which holds its action
    mask: Tensor  # [T, B], false in the burn-in and the padding


class Agent:
    """The networks and their optimiser. Every module, optimiser and tensor that is set here is saved with the run."""

    def __init__(self, args: Args, parts: dict[str, Any], num_actions: int, device: torch.device):
        self.args, self.num_actions, self.device = args, num_actions, device
        self.online = SoftActorCritic(args, parts, num_actions)
        self.target = copy.deepcopy(self.online.critic).requires_grad_(False).to(device)
        self.online.to(device)  # after the copy, so that each recurrent layer's weights are packed for the device
        self.rewards = deque[float](maxlen=1_000)  # the latest, for a `Policy` that is not told its own
        lr = torch.tensor(args.learning_rate, device=device)  # a tensor, so that a CUDA graph sees it change
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr, fused=True, capturable=args.cuda_graphs)

    @torch.no_grad()
    def act(self, rows: dict[str, Tensor], state: Any = None) -> tuple[Tensor, Any]:
        """Logits [E, A] and the memory's next state, from one row [E, ...] of each environment."""
        going_on = rows["action"][:, None] >= 0  # a new episode starts with an empty memory
        state = tree_map_only(Tensor, lambda x: x * going_on, state)
        history = self.online.actor_history or self.online.critic.history
        features, state = history({name: x[None] for name, x in rows.items()}, state)
        return only_legal(self.online.actor(features[0]), rows), state

    def policy(self, rng: np.random.Generator | None = None) -> Callable:
        """A player with a memory of its own. It samples with `rng`, and without one takes the likeliest action."""
        state = None

        def play(rows: dict[str, Any], rng: Any = rng) -> np.ndarray:
            nonlocal state
            self.rewards.extend(rows["reward"][rows["action"] >= 0].tolist() if self.online.training else [])
            logits, state = self.act({name: torch.as_tensor(x, device=self.device) for name, x in rows.items()}, state)
            return (logits.cpu().numpy() + (rng.gumbel(size=logits.shape) if rng else 0)).argmax(1)

        return play

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and the metrics, each summed over the valid steps."""
        args, net, (rows, mask) = self.args, self.online, batch
        alpha, taken = net.log_alpha.detach().exp(), one_hot(rows["action"][1:], self.num_actions)  # [T, B, A]
        features = net.critic.history(rows)[0]  # [T + 1, B, F]
        logits = net.actor(net.actor_history(rows)[0] if net.actor_history else features.detach())
        log_pi = only_legal(logits, rows).log_softmax(2)
        most_entropy = rows["legal"][:-1].sum(2).log() if "legal" in rows else math.log(self.num_actions)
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
            "alpha_loss": temperature_loss(net.log_alpha, entropy, args.target_entropy * most_entropy),
            "q_values": q_taken.detach().mean(0),
            "entropy": entropy,
        }
        sums = {name: (x * mask).sum() for name, x in terms.items()}
        return sums["qf_loss"] + sums["actor_loss"] + sums.pop("alpha_loss"), sums

    def update(self, *groups: Batch) -> dict[str, Tensor]:
        """One step on the mean loss over the valid steps of all groups. Whatever this returns is logged."""
        steps, metrics = sum(batch.mask.sum() for batch in groups), dict[str, Tensor]()
        self.optimizer.zero_grad()
        for batch in groups:
            loss, sums = self.loss(batch)
            (loss / steps).backward()
            metrics = {name: metrics.get(name, 0) + x.detach() / steps for name, x in sums.items()}
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.target.parameters()], [*self.online.critic.parameters()], self.args.tau)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        state = {name: x.detach() if isinstance(x, Tensor) else x.state_dict() for name, x in parts_of(self).items()}
        return state | {"rewards": list(self.rewards)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rewards.extend(state["rewards"])
        for name, part in parts_of(self).items():
            if isinstance(part, Tensor):
                part.data = state[name].to(part.device)
            elif isinstance(part, torch.optim.Optimizer):  # its settings belong to this run and this device
                part.load_state_dict(part.state_dict() | {"state": state[name]["state"]})
            else:
                part.load_state_dict(state[name])


def only_legal(logits: Tensor, rows: dict[str, Tensor]) -> Tensor:
    return logits.where(rows["legal"] > 0, -1e20) if "legal" in rows else logits  # -inf would make the entropy NaN


def soft_value(log_pi: Tensor, q: Tensor, alpha: Tensor) -> Tensor:
    """The expectation under the policy, not the mean over actions, of Q - alpha log pi: [..., A] to [...]."""
    assert log_pi.shape == q.shape, (log_pi.shape, q.shape)
    return (log_pi.exp() * (q - alpha * log_pi)).sum(-1)


def lambda_targets(one_step: Tensor, later_q: Tensor, mask: Tensor, decay: float) -> Tensor:
    """G(t) = one_step(t) + decay * (G(t + 1) - later_q(t)), [T, B]. `later_q` values the action taken at t + 1."""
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


class SoftActorCritic(nn.Module):
    def __init__(self, args: Args, parts: dict[str, Any], num_actions: int):
        super().__init__()
        self.critic = TwinCritic(args, parts, num_actions)
        self.actor_history = None if args.shared_memory else History(args, parts, num_actions)
        self.actor = MLP(args, self.critic.history.width, num_actions, args.layer_norm)
        alpha = args.initial_alpha if args.alpha is None else args.alpha
        self.log_alpha = nn.Parameter(torch.tensor(max(alpha, 1e-30)).log(), requires_grad=args.alpha is None)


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


class History(nn.Module):
    """Rows [T, B, ...] to features [T, B, F] of the episode so far or, without memory, of the observation alone."""

    def __init__(self, args: Args, parts: dict[str, Any], num_actions: int):
        super().__init__()
        encoders = [PartEncoder(args.convs, **part) for part in parts.values()]
        self.names, self.encoders, self.num_actions = list(parts), nn.ModuleList(encoders), num_actions
        self.width, self.rnn = sum(encoder.width for encoder in encoders), None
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
        if self.rnn is None:
            return obs, None
        action, reward = one_hot(rows["action"], self.num_actions), rows["reward"].asinh()[..., None]  # tames big ones
        inputs = torch.cat([self.embed_obs(obs), self.embed_action(action), self.embed_reward(reward)], 2)
        memory, state = self.rnn(inputs.relu_(), state)
        return torch.cat([memory, self.shortcut(obs).relu()], 2), state


class PartEncoder(nn.Module):
    """One array of the observation to features [T, B, F]. An image has three axes, or two of pixels."""

    def __init__(self, convs: Sequence | None, shape: list[int], classes: int, divisor: int, dtype: str):
        super().__init__()
        self.classes, self.divisor, self.convs = classes, divisor, nn.Sequential()
        self.width = math.prod(shape) * max(1, classes)
        self.shape = shape = [*shape, 1] if len(shape) == 2 and dtype == "uint8" and not classes else shape
        if len(shape) == 3:
            self.channel_axis = 1 if shape[0] < shape[2] and shape[0] != shape[1] else 3
            channels, *sides = shape if self.channel_axis == 1 else (shape[2], *shape[:2])
            channels *= max(1, classes)
            for out_channels, kernel, stride in choose_convs(np.array(sides)) if convs is None else convs:
                if np.all(np.array(sides) >= kernel):
                    self.convs.extend([nn.Conv2d(channels, out_channels, kernel, stride), nn.ReLU(inplace=True)])
                    channels, sides = out_channels, ((np.array(sides) - kernel) // stride + 1).tolist()
            if (width := channels * math.prod(sides)) > 20_000:  # a batch holds thousands of images
                raise UsageError(f"an image of {shape} gives {width} features; use strides, or --convs None")
            self.width = width

    def forward(self, part: Tensor) -> Tensor:
        x = part.reshape(-1, *self.shape).movedim(self.channel_axis, 3) if self.convs else part
        x = one_hot(x, self.classes) if self.classes else x.float() / self.divisor
        if self.convs:
            x = self.convs(x.flatten(3).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x.reshape(*part.shape[:2], self.width)


def choose_convs(sides: np.ndarray) -> list[tuple[int, Any, int]]:
    """The reference's two for a grid. A larger image gets strides until it is small, and kernels that miss no edge."""
    if sides.max() <= 16:
        return [(8, 2, 1), (16, 2, 1)]
    convs: list[tuple[int, Any, int]] = []
    while sides.max() > 6:
        stride = 4 if sides.max() > 40 else 2
        kernel = np.minimum(sides, stride + sides % stride)
        convs.append((32 if convs else 16, tuple(kernel.tolist()), stride))
        sides = (sides - kernel) // stride + 1
    return convs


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


def one_hot(x: Tensor, classes: int) -> Tensor:
    return (x[..., None] == torch.arange(classes, device=x.device)).float()  # F.one_hot refuses -1, and reads x back


# ---- Buffer ----
class SequenceReplay:
    """A ring of rows for each environment. An episode of n steps takes n + 1 rows, and is learnt from in windows."""

    def __init__(self, args: Args, parts: dict[str, Any], device: torch.device):
        self.single_steps = args.memory == "none" and args.td_lambda == 0
        self.window, self.burn_in = 1 if self.single_steps else args.window, args.burn_in * (args.memory != "none")
        self.size, self.lanes = args.buffer_size // args.num_envs, np.arange(args.num_envs)
        if self.size <= self.burn_in + self.window:
            raise UsageError(f"--buffer-size must be at least {args.num_envs * (self.burn_in + self.window + 1)}")
        row = {name: np.zeros(part["shape"], part["dtype"]) for name, part in parts.items()}
        row |= {"action": np.zeros((), np.int32), "reward": np.zeros((), np.float32), "terminated": np.zeros((), bool)}
        self.gib = args.buffer_size * (sum(x.nbytes for x in row.values()) + 8) / 2**30
        self.device, self.names = buffer_device(self.gib, device, "lower --buffer-size"), list(row)
        with self.device:  # `age` counts an episode's steps. The row that a window starts from holds its `length`
            self.data = {name: torch.tensor(x).new_empty(args.num_envs, self.size, *x.shape) for name, x in row.items()}
            self.data |= {name: torch.zeros(args.num_envs, self.size, dtype=torch.int32) for name in ("age", "length")}
            self.ends = torch.zeros(args.num_envs, dtype=torch.int64)  # `added`, for a CUDA graph to see
        self.added, self.age = np.zeros_like(self.lanes), np.zeros_like(self.lanes, np.int32)
        self.rows_added = self.room = 0  # `room` is for the steps of any window so far

    def write(self, lanes: np.ndarray, rows: dict[str, Any]) -> None:
        slots = torch.as_tensor(lanes * self.size + self.added[lanes] % self.size, device=self.device)
        for name, x in (rows | {"age": self.age}).items():
            self.data[name].flatten(0, 1)[slots] = torch.as_tensor(x[lanes], device=self.device)
        self.added[lanes] += 1

    def add(self, rows: dict[str, Any], next_rows: dict[str, Any], ended: np.ndarray) -> None:
        if not self.age.all():  # an episode's first step also stores the row that it starts from
            self.write(self.lanes[self.age == 0], rows)
        length, self.age = self.age % self.window + 1, self.age + 1
        self.data["length"][self.lanes, (self.added - length) % self.size] = torch.as_tensor(length, device=self.device)
        self.write(self.lanes, next_rows)
        self.recount(int(self.age.max()))
        self.age[ended] = 0

    def recount(self, age: int) -> None:
        self.rows_added = int(self.added.sum())
        self.ends.copy_(torch.as_tensor(self.added))
        self.room = max(self.room, min(20 * math.ceil(age / 20), self.burn_in + self.window))  # round, for few graphs

    def sample(self, size: int, room: int, device: torch.device) -> list[Batch]:
        """Windows, all equally likely, padded to `room`. A CPU, which pays for padding, gets groups of like length."""
        shortlist = torch.randint(2**62, (2 * size + 16 * (room + 1),), device=self.device)  # of steps
        lane = shortlist % len(self.lanes)
        row = self.ends[lane] - 1 - shortlist // len(self.lanes) % self.ends.max().clamp(max=self.size)
        age = self.data["age"][lane, row % self.size]
        earlier = (age - 1) // self.window * self.window  # the episode's steps in its other windows
        start, burn_in = row - age + earlier, earlier.clamp(max=self.burn_in)
        length = self.data["length"][lane, start % self.size]
        share = (age > 0) * (start - burn_in >= self.ends[lane] - self.size) / length.clamp(min=1)  # 0 if overwritten
        marks, total = (torch.arange(size, device=self.device) + 0.5) / size, share.cumsum(0)
        picks = torch.searchsorted(total, marks * total[-1])  # a step stands for its window, by its share of it
        windows = torch.column_stack([lane, start - burn_in, burn_in, burn_in + length])[picks]
        if device.type != "cpu":
            return [self.gather(windows, room, device)]
        groups = by_length(windows[windows[:, -1].argsort(descending=True, stable=True)])
        return [self.gather(group, int(group[0, -1]), device) for group in groups]

    def gather(self, windows: Tensor, room: int, device: torch.device) -> Batch:
        lane, first, burn_in, steps = windows.T
        t = torch.arange(room + 1, device=self.device)[:, None]
        slots = lane * self.size + (first + t.minimum(steps)) % self.size  # the padding repeats the last row
        rows = {name: self.data[name].flatten(0, 1)[slots].to(device) for name in self.names}
        return Batch(rows, ((burn_in <= t) & (t < steps))[:-1].to(device))

    def state_dict(self) -> dict[str, Any]:
        data = {name: [pieces(lane[: self.added.max()]) for lane in x] for name, x in self.data.items()}
        return {"data": data, "counts": [self.added.tolist()], "room": self.room}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state["data"].items():
            for part, lane in zip(saved, self.data[name], strict=True):
                fill_from(part, lane)
        if "legal" in self.data.keys() - state["data"].keys():  # a mask that release 0.2.0 did not obey
            self.data["legal"].fill_(1)
        self.added = np.array(state["counts"][0])
        for i, end in enumerate([] if "age" in state["data"] else state["counts"][0]):  # 0.2.0 saved no age or length
            row = torch.arange(max(0, end - self.size), end, device=self.device)
            age = row - row.where(self.data["action"][i, row % self.size] < 0, row[:1]).cummax(0).values
            self.data["age"][i, row % self.size] = age.int()
            self.data["length"][i].index_add_(0, (row - 1 - (age - 1) % self.window) % self.size, age.sign().int())
        self.recount(state.get("room") or int(self.data["age"].max()))


def by_length(windows: Tensor) -> list[Tensor]:
    """Cut windows, longest first, into groups wherever that saves more padding than another pass costs."""
    saved = (windows[0, -1] - windows[:, -1]) * torch.arange(len(windows), 0, -1)
    cut = int(saved.argmax())
    return [windows] if saved[cut] < 800 else by_length(windows[:cut]) + by_length(windows[cut:])


# ---- Environment ----
PARTIAL_VIEWS = {  # id: the whole task, its time limit, and the indices of its observation that are kept
    "CartPole-V": ("CartPole-v1", 200, [1, 3]),
    "CartPole-P": ("CartPole-v1", 200, [0, 2]),
    "LunarLander-V": ("LunarLander-v3", 1000, [2, 3, 5, 6, 7]),
    "LunarLander-P": ("LunarLander-v3", 1000, [0, 1, 4, 6, 7]),
}


def make_pomdp(args: Args, masked: bool = False, **kwargs: Any) -> gym.Env:
    """One environment. Add your own wrappers here."""
    kwargs, env_id = args.env_kwargs | kwargs, args.env_id.removeprefix("minigrid:")
    if env_id == "DelayedCatch":
        env = gym.make(gym.envs.registration.EnvSpec(env_id, DelayedCatch), **kwargs)  # type: ignore[arg-type]
    elif env_id in PARTIAL_VIEWS:
        whole, limit, kept = PARTIAL_VIEWS[env_id]
        env = gym.make(whole, kwargs.pop("max_episode_steps", limit), **kwargs)
        env = gym.wrappers.TransformObservation(env, lambda x: x[kept], gym.spaces.Box(-np.inf, np.inf, (len(kept),)))
    elif env_id.startswith("MiniGrid-"):  # its cells are category codes, not brightness; the mission text is dropped
        env = gym.make(f"minigrid:{env_id}", **kwargs)
        codes = gym.spaces.MultiDiscrete(np.full([env.get_wrapper_attr("agent_view_size")] * 2 + [3], 11), np.uint8)
        env = gym.wrappers.TransformObservation(env, lambda x: x["image"], codes)
    else:
        env = gym.make(args.env_id, **kwargs)
    return Checked(env, args.action_masks, masked)


class DelayedCatch(gym.Env):
    """Catch a falling ball `runs` times. The only reward is the number of catches, paid at the last step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, runs: int = 10, render_mode: str | None = None):
        if not isinstance(runs, int) or runs < 1:
            raise UsageError(f"runs must be a whole number above 0, not {runs!r}")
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
    if value is space:  # a check of the space alone, which names each of its arrays
        return [name, space]
    with suppress(TypeError, ValueError):  # not numbers, or too few or too many
        given = np.asarray(value).squeeze()
        x = given.astype(space.dtype).reshape(space.shape)
        intact = np.isfinite(x.astype(np.float32)).all() if x.dtype.kind == "f" else (x.squeeze() == given).all()
        in_range = isinstance(space, gym.spaces.Box) or x in space
        if intact and in_range and x.squeeze().shape == given.shape:
            return x
    raise UsageError(f"the {name} is not finite, or does not fit {space}: {value!r:.200}")


class Environments:
    """E environments, seen as rows: the arrays of an observation, and the action, reward and end that came with it."""

    def __init__(self, args: Args, eval_cap: int = 0):
        """In evaluation, a task with no time limit of its own is cut at `eval_cap` steps."""
        sys.path.append(os.getcwd())  # a module:Id may name a file in the working folder
        try:
            env: Any = make_pomdp(args)
        except (gym.error.Error, ModuleNotFoundError) as error:  # an unknown id, or a missing package
            raise UsageError(error) from error
        with env:
            self.space, self.actions = env.observation_space, env.action_space
            if not isinstance(self.actions, gym.spaces.Discrete):
                raise UsageError(f"{args.env_id} has the actions {self.actions}; this script needs Discrete ones")
            self.arrays = dict(tree_leaves(conform(self.space, self.space), is_leaf=lambda x: isinstance(x, list)))
            env.reset()  # only that shows whether it has masks
        self.masked, self.num_actions = env.get_wrapper_attr("mask") is not None, int(self.actions.n)
        self.parts = {name: self.describe(space) for name, space in self.arrays.items()}
        self.mask_part = {"legal": {"shape": [self.num_actions], "dtype": "int8"}} if self.masked else {}
        extra = all(map(util.find_spec, ["imageio", "imageio_ffmpeg", "pygame"]))
        if args.capture_video and not (extra and "rgb_array" in env.metadata.get("render_modes", [])):
            raise UsageError("--capture-video needs a task that renders, and `pip install imageio[ffmpeg] pygame-ce`")
        self.cap = 0 if env.spec.max_episode_steps else eval_cap
        options: Any = {"max_episode_steps": self.cap} if self.cap else {}
        options |= {"render_mode": "rgb_array"} if eval_cap and args.capture_video else {}
        self.make = partial(make_pomdp, args, self.masked, **options)
        self.spaces = {"observations": self.space, "actions": self.actions, "use of masks": self.masked}
        self.protocol = {"observation": self.parts, "num_actions": self.num_actions, "action_masks": self.masked}

    def describe(self, space: Any) -> dict[str, Any]:
        """One array of an observation. It keeps its dtype, unless PyTorch cannot index that, or a Mac hold it."""
        substitutes = {"float64": "float32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
        counts = space.n if isinstance(space, gym.spaces.Discrete) else getattr(space, "nvec", 0)
        pixels = isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1
        part = {"shape": list(space.shape), "dtype": substitutes.get(space.dtype.name, space.dtype.name)}
        return part | {"classes": int(np.max(counts)), "divisor": max(1, int(space.high.max())) if pixels else 1}

    def start(self, seeds: np.ndarray) -> closing:
        self.vector: Any = gym.vector.SyncVectorEnv([self.make] * len(seeds), autoreset_mode="Disabled")
        self.scores, self.lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
        self.obs = self.rows(self.vector.reset(seed=seeds.tolist())[0], np.full(len(seeds), -1), np.zeros(len(seeds)))
        return closing(self.vector)

    def rows(self, obs: Any, action: np.ndarray, reward: np.ndarray, legal: Any = None) -> dict[str, Any]:
        """Categories count from 0. An episode's first row has the action -1."""
        rows = {"action": action.astype(np.int32), "reward": reward.astype(np.float32)}
        if self.masked or legal:
            rows["legal"] = np.stack(legal or self.vector.get_attr("legal"))
        for (name, space), x in zip(self.arrays.items(), tree_leaves(obs), strict=True):
            rows[name] = (x - getattr(space, "start", 0)).astype(self.parts[name]["dtype"])
        return rows | {"terminated": np.zeros(len(action), bool)}

    def random_actions(self, rng: np.random.Generator) -> np.ndarray:
        return (self.obs.get("legal", 1) + rng.random((len(self.scores), self.num_actions))).argmax(1)

    def step(self, action: np.ndarray) -> tuple[tuple, list[tuple[int, float, int]]]:
        """The rows before and after, and where an episode ended. Then (environment, score, length) for each end."""
        obs, reward, terminated, truncated, _ = self.vector.step(action + self.actions.start)
        self.scores, self.lengths, ended = self.scores + reward, self.lengths + 1, terminated | truncated
        episodes = [(i, float(self.scores[i]), int(self.lengths[i])) for i in np.flatnonzero(ended).tolist()]
        self.scores[ended] = self.lengths[ended] = 0
        before, after = self.obs, self.rows(obs, action, reward) | {"terminated": terminated}
        self.obs = after
        if episodes:
            obs, _ = self.vector.reset(options={"reset_mask": ended})
            self.obs = self.rows(obs, np.where(ended, -1, action), np.where(ended, 0, reward))
        return (before, after, ended), episodes


# ---- Run support: evaluation, the machine, the run folder and the command line. No algorithm lies below. ----
class UsageError(Exception):
    """A mistake that the user can mend: `main` prints it as one line."""


def evaluate(args: Args, agent: Agent, folder: Path, step: int, longest: int, stop: Callable = lambda: None) -> dict:
    """The true scores of whole episodes, in fresh environments. `longest` is the length of training's longest."""
    count = max(1, min(args.num_envs, args.eval_episodes))
    quota = (args.eval_episodes + np.arange(count)) // count  # taking the first to finish would favour short episodes
    envs, seeds = Environments(args, 1 + max(5_000, 2 * longest)), env_seeds(args.seed, 0, count, evaluation=True)
    policy = agent.policy(np.random.default_rng(seeds) if args.eval_sample else None)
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
            for i, score, length in envs.step(policy(envs.obs))[1]:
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
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD. Keep freed memory, or every update faults its large tensors in afresh
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    args = replace(args, device=name, precision=precision, threads=torch.get_num_threads())
    agent = Agent(args, envs.parts, envs.num_actions, torch.device(name))
    if args.convs and not (args.resume or args.evaluate or any(type(x) is nn.Conv2d for x in agent.online.modules())):
        raise UsageError("--convs has no effect: this task has no image as large as a kernel")
    return compiled(agent) if args.compile else agent


def compiled(agent: Any) -> Agent:
    slowed = any(isinstance(x, nn.Conv2d | nn.RNNBase) for x in networks_of(agent).modules()) or agent.args.td_lambda
    if agent.device.type == "cpu" and slowed:
        print("--compile is left off: on a CPU it would only slow convolutions and windows of steps down.")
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
    del theirs["online.log_alpha"]  # the temperature follows the new run's flags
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
        self.envs = envs = Environments(args := parse_args([f"--evaluate={run_dir}"]))
        self.agent = Agent(args, envs.parts, envs.num_actions, torch.device("cpu"))
        load_agent(envs, self.agent, Path(run_dir))
        networks_of(self.agent).eval()
        self.reset()

    def reset(self) -> None:
        """Start an episode, with an empty memory."""
        self.play, self.action = self.agent.policy(), np.array([-1])

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: Any = None, sample: bool = False) -> Any:
        """`reward` came with the observation. Without it, the memory gets the usual reward of a step in training."""
        if self.envs.masked and action_mask is None and (action_mask := mask_in(observation)) is None:
            raise UsageError("this task has action masks: call policy(observation, action_mask)")
        obs = tree_map_only(np.ndarray, lambda x: x[None], conform(self.envs.space, observation))
        legal = [] if action_mask is None else [legal_actions(self.envs.actions, action_mask)]
        paid = np.ravel(np.median(self.agent.rewards or [0]) if reward is None else reward)
        rows = self.envs.rows(obs, self.action, np.where(self.action < 0, 0, paid), legal)
        self.action = self.play(rows, np.random if sample else None)
        return int(self.action[0] + self.envs.actions.start)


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
        by_task = BY_TASK.get((args.preset, args.env_id), {})
        return in_effect(tyro.cli(Args, args=argv, default=replace(PRESETS[args.preset], **by_task)), argv)
    if args.resume and Path(folder).is_file():
        raise UsageError("--resume takes a run's folder; --init-from starts a new run from a file")
    settings = load(Path(folder))["settings"] | {"run_dir": None, "resume": None}
    if "eval_sample" not in settings and settings.get("memory") == "none":  # release 0.2.0 left its lambda unused
        settings["td_lambda"] = 0.0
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
        (args.memory == "none", "with --memory none", "memory-size memory-span shared-memory burn-in embedding-size"),
        (args.memory == "none" and not args.td_lambda, "with --memory none and --td-lambda 0", "window"),
        (args.window == 1, "with --window 1", "td-lambda"),
        (args.alpha is not None, f"with --alpha {args.alpha}; give --alpha None", "initial-alpha target-entropy"),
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
