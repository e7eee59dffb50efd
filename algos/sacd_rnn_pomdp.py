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
import platform
import random
import re
import shlex
import signal
import sys
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import import_module, util
from itertools import pairwise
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
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

LANDER = {"total_timesteps": 205_000, "learning_starts": 5_000, "train_frequency": 5, "gamma": 0.99,
          "target_entropy": 0.5}  # fmt: skip
BY_TASK: dict[tuple[str, str], dict[str, Any]] = {
    ("reference", "LunarLander-V"): LANDER,
    ("reference", "LunarLander-P"): LANDER,
    ("reference", "CartPole-v1"): {"total_timesteps": 101_000, "gamma": 0.99},
    ("reference", "LunarLander-v3"): {"total_timesteps": 505_000, "learning_starts": 5_000, "gamma": 0.99},
    ("reference", "DelayedCatch"): {"total_timesteps": 400_000, "learning_starts": 345, "train_frequency": 4,
                                    "gamma": 0.99, "alpha": 0.1, "embedding_size": 100},
    ("fast", "DelayedCatch"): {"total_timesteps": 1_000_000, "learning_rate": 3e-3, "gamma": 0.997, "td_lambda": 0.95,
                               "alpha": 0.02, "memory_span": 1_000, "window": 300, "batch_size": 12,
                               "convs": (), "hidden_sizes": (64,), "layer_norm": False},
}  # fmt: skip


@dataclass(frozen=True)
class Args:
    """Train, resume or evaluate SAC-discrete. A step is one action in one environment; periods count all of them."""

    # A type holds its flag's range. Free flags may change on --resume and --evaluate, EvalFree ones on --evaluate.
    algorithm: ClassVar[str] = "sacd_rnn_pomdp"  # a checkpoint opens only in a script of the same algorithm
    by_task: ClassVar[dict[tuple[str, str], dict[str, Any]]] = BY_TASK  # (preset, env id): the defaults that differ
    env_id: str = "CartPole-V"  # CartPole-V, -P, LunarLander-V, -P, DelayedCatch, a Gymnasium id, or module:Id
    preset: Literal["reference", "fast"] = "reference"  # defaults that other flags override
    run_dir: str | None = None  # a new or empty folder for the run; None makes one under runs/
    resume: Free[str | None] = None  # run folder to continue
    evaluate: Free[str | None] = None  # run folder, or its best.pt, whose agent to evaluate, without training
    init_from: str | None = None  # run folder, or its best.pt, from whose weights a new run starts

    total_timesteps: Free[Size] = 11_000  # steps to train for
    learning_rate: Positive = 3e-4  # Adam's step size, for the actor, the critics and the temperature
    anneal_lr: bool = False  # lower the learning rate linearly to 0 at the last step
    gamma: Share = 0.9  # discount per step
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
    batch_size: Size | None = None  # windows per update; None is 32, or 256 single steps with --memory none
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
    action_masks: bool = True  # keep to the actions that info["action_mask"] or action_masks() allows, if there is one

    seed: EvalFree[Count] = 1  # governs weights, exploration, sampling and environments
    exp_name: str = algorithm  # part of the default run folder's name
    target_return: Free[Real | None] = None  # stop when the last 10 training episodes average this score
    eval_episodes: Free[Count] = 10  # episodes per evaluation; 0 skips it
    eval_frequency: Free[Count] = 0  # steps between evaluations, of which best.pt keeps the best; 0 is only the last
    capture_video: Free[bool] = False  # play evaluation episodes one by one, and film them to videos/
    checkpoint_frequency: Free[Size] = 5_000  # steps between checkpoints
    log_frequency: Free[Size] = 1_000  # steps between rows of the log
    track: Free[bool] = False  # mirror the log to Weights & Biases
    wandb_project_name: Free[str] = "onefile-rl"  # project for --track
    device: Free[str] = "auto"  # cpu, cuda, cuda:1, mps; auto is CUDA if there is one, else the CPU
    precision: Free[Literal["auto", "fp32", "bf16"]] = "auto"  # auto is fp32; bf16 applies to the hidden layers
    threads: Free[Size | Literal["auto"]] = "auto"  # cores to use; auto is PyTorch's choice
    compile: Free[bool] = False  # run the loss through torch.compile
    cuda_graphs: Free[bool] = False  # replay acting and learning as CUDA graphs


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast", total_timesteps=100_000, learning_rate=4e-3, gamma=0.99, td_lambda=0.8, tau=0.1,
        initial_alpha=0.5, target_entropy=0.5, memory_size=32, memory_span=20, shared_memory=True, window=200,
        train_frequency=16, hidden_sizes=(64, 64), layer_norm=True, dueling=True, value_scale=3.0, num_envs=16,
        log_frequency=5_000, checkpoint_frequency=20_000,
    ),
}  # fmt: skip


# ---- Training ----
def train(args: Args) -> dict[str, Any]:
    """Train, resume or evaluate, as `args` says, and return the result."""
    envs, machine = Environments(args), set_up(args)
    agent = Agent(machine, envs.parts, envs.num_actions, torch.device(machine.device))
    if args.evaluate:
        return evaluate_saved(args, envs, agent, Path(args.evaluate))
    buffer = SequenceReplay(args, envs.parts | envs.mask_part, agent.device)

    with ExitStack() as exits:
        run = Run(args, envs, agent, buffer, exits)
        policy = agent.policy(run.rng)
        obs, update = envs.obs, with_graphs(learn, agent, buffer)
        while not run.finished():
            learning_rate = learning_rate_at(args, run.step)
            actions = policy(obs)  # in the warm-up too, so that its memory holds the whole episode
            if run.step < args.learning_starts:
                actions = envs.random_actions(run.rng)
            run.lap("act")

            for step in steps_due(args, run, ready=len(buffer) > 0):  # a GPU learns while the environments step
                if step % args.train_frequency == 0:
                    agent.optimizer.param_groups[0]["lr"].fill_(learning_rate_at(args, min(step, run.step)))
                    run.record_update(update(buffer.padded_length()))
            run.lap("learn")

            (before, after, ended), episodes = envs.step(actions)
            last_chance = run.learned < run.step and run.step + 2 * args.num_envs >= args.total_timesteps
            obs = buffer.add((before, after, ended | last_chance), envs.obs)  # owed updates need closed windows
            agent.rewards.extend(after["reward"].tolist())
            run.step += args.num_envs
            run.lap("env")
            run.record_step(episodes, alpha=agent.online.log_alpha.detach().exp(), learning_rate=learning_rate)
        return run.finish()


def learn(args: Args, agent: Agent, buffer: SequenceReplay, length: int) -> dict[str, Tensor]:
    """One update. On a GPU it stays there, so that it can be a CUDA graph: one for each `length` of the batch."""
    batch_size = args.batch_size or (256 if args.memory == "none" else 32)
    return agent.update(*buffer.sample(batch_size, length, agent.device))


def steps_due(args: Args, run: Run, ready: bool) -> Iterator[int]:
    """Each step that is owed its learning, up to those under way. They come singly, so that no period depends on E.

    They wait until the buffer is `ready` and, after a resume without it, has warmed up again or the run is ending.
    """
    end = run.step + args.num_envs
    if ready and end >= min(run.refill_step + args.learning_starts, args.total_timesteps):
        for step in range(max(run.learned, args.learning_starts) + 1, end + 1):
            run.stop_if_signalled()
            yield step
            run.learned = step


def evaluate(args: Args, agent: Agent, folder: Path, step: int, longest: int, stop: Callable = lambda: None) -> dict:
    """The true scores of whole episodes, in fresh environments. `longest` is the length of training's longest."""
    count = 1 if args.capture_video else max(1, min(args.num_envs, args.eval_episodes))
    quota = (args.eval_episodes + np.arange(count)) // count  # taking the first to finish would favour short episodes
    envs, seeds = Environments(args, 1 + max(5_000, 2 * longest)), env_seeds(args.seed, 0, count, evaluation=True)
    policy, returns, cut = agent.policy(), list[float](), 0
    bar = tqdm(desc="evaluating", total=args.eval_episodes, delay=2, mininterval=2, miniters=0, leave=False)
    with envs.start(seeds), bar, ExitStack() as film:
        while quota.any():
            stop()
            bar.update(len(returns) - bar.n)  # with miniters=0, its clock runs between the ends of episodes too
            if args.capture_video:
                if envs.lengths[0] == 0:
                    film.close()
                    (path := folder / f"videos/step{step}-{time.time_ns()}.mp4").parent.mkdir(exist_ok=True)
                    video = film.enter_context(import_module("imageio.v2").get_writer(path, fps=30, macro_block_size=2))
                video.append_data(envs.vector.render()[0])
            for i, score, length in envs.step(policy(envs.obs))[1]:
                if quota[i] > 0:
                    quota[i] -= 1
                    returns.append(score)
                    cut += length == envs.cap
    if cut:
        print(f"{cut} episodes were cut at {envs.cap} steps; set max_episode_steps in --env-kwargs", file=sys.stderr)
    mean = float(np.mean(returns)) if returns else None
    return {"steps": step, "eval_returns": returns, "eval_mean": mean, "eval_cut": cut}


def learning_rate_at(args: Args, step: int) -> float:
    return args.learning_rate * (1 - step / args.total_timesteps if args.anneal_lr else 1)


# ---- Agent, losses and networks ----
class Batch(NamedTuple):
    rows: dict[str, Tensor]  # each [T + 1, B, ...]. Step t goes from row t to row t + 1, which holds its action
    mask: Tensor  # [T, B], false in the burn-in and the padding


class Agent:
    """The networks and their optimiser. `act`, `loss` and `update` neither read from the device nor upload to it."""

    def __init__(self, args: Args, parts: dict[str, Any], num_actions: int, device: torch.device):
        self.args, self.num_actions, self.device = args, num_actions, device
        self.online = SoftActorCritic(args, parts, num_actions)
        self.target = copy.deepcopy(self.online.critic).requires_grad_(False).to(device)
        self.online.to(device)  # after the copy, so that each recurrent layer's weights are packed for the device
        self.critics = [list[Tensor](critic.parameters()) for critic in (self.target, self.online.critic)]
        self.rewards = deque[float](maxlen=1_000)  # the latest, for a `Policy` that is not told its own
        lr = torch.tensor(args.learning_rate, device=device)  # a tensor, so that a CUDA graph sees it change
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr, fused=True, capturable=args.cuda_graphs)
        if args.compile:
            self.loss = torch.compile(self.loss)  # type: ignore[method-assign]

    @torch.no_grad()
    def act(self, rows: dict[str, Tensor], state: Any = None) -> tuple[Tensor, Any]:
        """Logits [E, A] and the memory's next state, from one row [E, ...] of each environment."""
        going_on = rows["action"][:, None] >= 0  # a new episode starts with an empty memory
        if state is not None:
            state = tuple(x * going_on for x in state) if isinstance(state, tuple) else state * going_on
        history = self.online.actor_history or self.online.critic.history
        features, state = history({name: x[None] for name, x in rows.items()}, state)
        return only_legal(self.online.actor(features[0]), rows), state

    def policy(self, rng: np.random.Generator | None = None) -> Callable[[dict[str, Any]], np.ndarray]:
        """A player with a memory of its own. It samples with `rng`, and without one takes the likeliest action."""
        state = None

        def play(rows: dict[str, Any]) -> np.ndarray:
            nonlocal state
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
        self.online.zero_grad()
        for batch in groups:
            loss, sums = self.loss(batch)
            (loss / steps).backward()
            metrics = {name: metrics.get(name, 0) + x.detach() / steps for name, x in sums.items()}
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.critics[0], self.critics[1], self.args.tau)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        networks = {"online": self.online.state_dict(), "target": self.target.state_dict()}
        return networks | {"optimizer": self.optimizer.state_dict(), "rewards": list(self.rewards)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.online.load_state_dict(state["online"])
        self.target.load_state_dict(state["target"])
        self.rewards.extend(state["rewards"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]["state"]})


def only_legal(logits: Tensor, rows: dict[str, Tensor]) -> Tensor:
    """Actions that a mask forbids get the probability 0. Minus infinity would give NaNs in the entropy."""
    return logits.where(rows["legal"] > 0, -1e20) if "legal" in rows else logits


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
    """All zeros for -1. F.one_hot would refuse that, and would read its input back from the device."""
    return (x[..., None] == torch.arange(classes, device=x.device)).float()


# ---- Buffer ----
class SequenceReplay:
    """For each environment, a ring of rows and a ring of the windows into which its episodes are cut.

    An episode of n steps takes n + 1 rows. Every step is in exactly one window, so all are equally likely in a batch.
    """

    def __init__(self, args: Args, parts: dict[str, Any], device: torch.device):
        self.window, self.burn_in = (1, 0) if args.memory == "none" else (args.window, args.burn_in)
        self.size, lanes = args.buffer_size // args.num_envs, args.num_envs
        if self.size <= self.burn_in + self.window:
            raise UsageError(f"--buffer-size must be at least {lanes * (self.burn_in + self.window + 1)}")
        row = {name: np.zeros(part["shape"], part["dtype"]) for name, part in parts.items()}
        row |= {"action": np.zeros((), np.int32), "reward": np.zeros((), np.float32), "terminated": np.zeros((), bool)}
        self.gib = args.buffer_size * (sum(x.nbytes for x in row.values()) + 12) / 2**30
        self.device = buffer_device(self.gib, device, "lower --buffer-size")
        with self.device:
            self.data = {name: torch.tensor(x).new_empty(lanes, self.size, *x.shape) for name, x in row.items()}
        self.windows = np.zeros((lanes, self.size, 3), np.int32)  # first row, steps of burn-in, all steps
        self.rows_added, self.oldest, self.newest = np.zeros((3, lanes), int)  # windows oldest to newest - 1 are held
        self.steps, self.longest = np.zeros(lanes, int), 0  # of each current episode, and of any window so far
        self.table = torch.as_tensor(self.windows, device=self.device)  # the device's copy of `windows`
        self.counts = torch.zeros(2, lanes, dtype=torch.int64, device=self.device)  # and of `oldest` and `newest`

    def __len__(self) -> int:
        return int((self.newest - self.oldest).sum())

    def add(self, transition: tuple, obs: dict[str, Any]) -> dict[str, Tensor]:
        """Store a step. `obs`, the next rows to act on, shares its upload and comes back as tensors."""
        rows, next_rows, ended = transition
        lane, size = np.arange(len(ended)), self.size
        count = np.where(self.steps == 0, 2, 1)  # an episode's first step also stores the row that it starts from
        while (lost := self.threatened(count)).any():
            self.oldest += lost
        self.rows_added += count
        self.steps += 1
        for i in np.flatnonzero(ended | (self.steps % self.window == 0)).tolist():
            self.close_window(i)
        self.steps[ended] = 0
        slots = np.stack([self.rows_added - 2, self.rows_added - 1, self.newest - 1]) % size  # two rows, one window
        arrays = {name: np.stack([rows[name], next_rows[name], obs[name]]) for name in self.data}
        arrays |= {"slots": lane * size + slots, "window": self.windows[lane, slots[2]]}
        sent = upload(arrays | {"counts": np.stack([self.oldest, self.newest])}, self.device)
        for name, ring in self.data.items():  # the first of the two rows is new only at the start of an episode
            ring.flatten(0, 1)[sent["slots"][:2]] = sent[name][:2]
        self.table.flatten(0, 1)[sent["slots"][2]] = sent["window"]
        self.counts.copy_(sent["counts"])
        return {name: sent[name][2] for name in self.data}

    def threatened(self, count: np.ndarray) -> np.ndarray:
        """Whether the next `count` rows of each lane would overwrite its oldest window."""
        first = self.windows[np.arange(len(count)), self.oldest % self.size, 0]
        return (self.oldest < self.newest) & ((first - self.rows_added) % self.size < count)

    def close_window(self, i: int) -> None:
        earlier = (self.steps[i] - 1) // self.window * self.window  # the episode's steps in its other windows
        burn_in = min(earlier, self.burn_in)
        steps = burn_in + self.steps[i] - earlier
        self.windows[i, self.newest[i] % self.size] = (self.rows_added[i] - 1 - steps) % self.size, burn_in, steps
        self.newest[i] += 1
        self.longest = max(self.longest, int(steps))

    def padded_length(self) -> int:
        """Room for any window. It is rounded up, so that few graphs are needed."""
        return min(20 * math.ceil(self.longest / 20), self.burn_in + self.window)

    def locate(self, index: Tensor) -> Tensor:
        """The lane, first row, steps of burn-in and all steps, [B, 4], of window `index`, modulo their number."""
        oldest, newest = self.counts
        ends = (newest - oldest).cumsum(0)
        index = index % ends[-1]
        lane = torch.searchsorted(ends, index, right=True)
        return torch.column_stack([lane, self.table[lane, (newest[lane] - ends[lane] + index) % self.size]])

    def gather(self, windows: Tensor, length: int, device: torch.device) -> Batch:
        lane, first, burn_in, steps = windows.T
        t = torch.arange(length + 1, device=self.device)[:, None]
        slots = lane * self.size + (first + t.minimum(steps)) % self.size  # the padding repeats the last row
        rows = {name: x.flatten(0, 1)[slots].to(device) for name, x in self.data.items()}
        return Batch(rows, ((burn_in <= t) & (t < steps))[:-1].to(device))

    def sample(self, size: int, length: int, device: torch.device) -> list[Batch]:
        """One batch, padded to `length`. A CPU, which pays for padding, gets it in groups of similar length."""
        windows = self.locate(torch.randint(2**62, (size,), device=self.device))
        if device.type != "cpu":
            return [self.gather(windows, length, device)]
        groups = by_length(windows[windows[:, -1].argsort(descending=True, stable=True)])
        return [self.gather(group, int(group[0, -1]), device) for group in groups]

    def state_dict(self) -> dict[str, Any]:
        for i in np.flatnonzero(self.steps % self.window).tolist():  # a resumed run starts new episodes
            self.close_window(i)
        self.steps[:] = 0
        used = int(self.rows_added.max())  # the copies keep torch.save from writing the unused rest
        data = {name: x[:, :used].to("cpu", copy=used < self.size) for name, x in self.data.items()}
        counts = [x.tolist() for x in (self.rows_added, self.oldest, self.newest)]
        return {"data": data, "windows": torch.tensor(self.windows[:, :used]), "counts": counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows_added, self.oldest, self.newest = np.array(state["counts"])
        self.windows[:, : state["windows"].shape[1]] = state["windows"].numpy()
        self.table, self.longest = torch.as_tensor(self.windows, device=self.device), int(self.windows[..., 2].max())
        self.counts.copy_(torch.tensor(state["counts"][1:]))
        for name, saved in state["data"].items():
            self.data[name][:, : saved.shape[1]] = saved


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
    """Stops at what would spoil the run, and drops `info`, whose values may not stack.

    `mask` is the task's action mask as it came. `legal` is the checked one, and is empty unless the task is `masked`.
    """

    def __init__(self, env: gym.Env, action_masks: bool = False, masked: bool = False):
        super().__init__(env)
        self.honours_masks, self.masked, self.mask, self.legal = action_masks, masked, None, np.ones(0, np.int8)

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self.read_mask(info, ended=False)
        return conform(self.observation_space, obs), {}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not np.isfinite(np.float32(reward := np.asarray(reward).item())):
            raise UsageError(f"the reward is not finite: {reward}")
        self.read_mask(info, ended=terminated or truncated)
        if self.mask is not None and not self.masked:
            raise UsageError("the task has an action mask now, but had none at its first reset; give one there too")
        return conform(self.observation_space, obs), reward, terminated, truncated, {}

    def read_mask(self, info: dict[str, Any], ended: bool) -> None:
        self.mask = info.get("action_mask") if self.honours_masks else None
        if self.mask is None and self.honours_masks and self.has_wrapper_attr("action_masks"):
            self.mask = self.get_wrapper_attr("action_masks")
            self.mask = self.mask() if callable(self.mask) else self.mask
        if self.masked:
            self.legal = legal_actions(self.action_space, self.mask, ended)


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
    with suppress(TypeError, ValueError):  # not numbers, or too few or too many
        given = np.asarray(value).squeeze()
        x = given.astype(space.dtype).reshape(space.shape)
        intact = np.isfinite(x.astype(np.float32)).all() if x.dtype.kind == "f" else (x.squeeze() == given).all()
        in_range = isinstance(space, gym.spaces.Box) or x in space
        if intact and in_range and x.squeeze().shape == given.shape:
            return x
    raise UsageError(f"the {name} is not finite, or does not fit {space}: {value!r:.200}")


def leaves(space: Any, value: Any, name: str = "observation") -> Iterator[tuple[str, Any, Any]]:
    """The name, space and value of each array in an observation, however its Dicts and Tuples are nested."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from leaves(part, value[key], f"{name}.{key}")
    elif isinstance(space, gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        yield name, space, value
    else:
        raise UsageError(f"the {name} is {space}; only Box and discrete spaces work, alone or in Dicts and Tuples")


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
            self.parts = {name: describe(space) for name, space, _ in leaves(self.space, self.space)}
            if args.action_masks:
                env.reset()  # only that shows whether it has masks
        self.masked, self.num_actions = env.get_wrapper_attr("mask") is not None, int(self.actions.n)
        self.mask_part = {"legal": {"shape": [self.num_actions], "dtype": "int8"}} if self.masked else {}
        extra = all(map(util.find_spec, ["imageio", "imageio_ffmpeg", "pygame"]))
        if args.capture_video and not (extra and "rgb_array" in env.metadata.get("render_modes", [])):
            raise UsageError("--capture-video needs a task that renders, and `pip install imageio[ffmpeg] pygame-ce`")
        self.cap = 0 if env.spec.max_episode_steps else eval_cap
        options: Any = {"max_episode_steps": self.cap} if self.cap else {}
        options |= {"render_mode": "rgb_array"} if eval_cap and args.capture_video else {}
        self.make = partial(make_pomdp, args, self.masked, **options)
        self.spaces = {"observations": str(self.space), "actions": str(self.actions)}
        self.protocol = {"observation": self.parts, "num_actions": self.num_actions, "action_masks": self.masked}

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
        for name, space, x in leaves(self.space, obs):
            rows[name] = (x - getattr(space, "start", 0)).astype(self.parts[name]["dtype"])
        return rows | {"terminated": np.zeros(len(action), bool)}

    def encode(self, observation: Any, action_mask: Any, action: np.ndarray, reward: np.ndarray) -> dict[str, Any]:
        """One observation of the task, as the rows of a single environment."""
        if self.masked and action_mask is None:
            raise UsageError("this task has action masks: call policy(observation, action_mask)")
        obs = tree_map_only(np.ndarray, lambda x: x[None], conform(self.space, observation))
        return self.rows(obs, action, reward, [] if action_mask is None else [legal_actions(self.actions, action_mask)])

    def random_actions(self, rng: np.random.Generator) -> np.ndarray:
        if self.masked:
            return (self.obs["legal"] + rng.random(self.obs["legal"].shape)).argmax(1)
        return rng.integers(self.num_actions, size=len(self.scores))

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


def describe(space: Any) -> dict[str, Any]:
    """One array of an observation. It keeps its dtype, unless PyTorch cannot index that, or a Mac hold it."""
    substitutes = {"float64": "float32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
    counts = space.n if isinstance(space, gym.spaces.Discrete) else getattr(space, "nvec", 0)
    pixels = isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1
    part = {"shape": list(space.shape), "dtype": substitutes.get(space.dtype.name, space.dtype.name)}
    return part | {"classes": int(np.max(counts)), "divisor": max(1, int(space.high.max())) if pixels else 1}


def env_seeds(seed: int, step: int, count: int, evaluation: bool = False) -> np.ndarray:
    """Hashed rather than seed + i, so that neighbouring runs, resumes and evaluations share no environment."""
    return np.random.default_rng([seed, step, evaluation]).integers(2**31, size=count, dtype=np.int32)


# ---- Run support: the machine, the run folder and the command line. No algorithm lies below. ----
class UsageError(Exception):
    """A mistake that the user can mend: `main` prints it as one line."""


def set_up(args: Args) -> Args:
    """Seed the generators, tune the CPU, and return `args` with what each `auto` means on this machine."""
    device = ("cuda" if torch.cuda.is_available() else "cpu") if args.device == "auto" else args.device
    precision = "fp32" if args.precision == "auto" else args.precision
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        reason = re.split(r"\. |\n", str(error))[0]
        raise UsageError(f"PyTorch cannot use {device} ({reason}); try --device cpu") from error
    if device.startswith("cuda"):
        torch.cuda.set_stream(torch.cuda.Stream(device))  # the default stream cannot be captured
    elif args.cuda_graphs:
        raise UsageError("no CUDA device is in use; give --no-cuda-graphs")
    torch.set_num_threads(CORES if args.threads == "auto" else args.threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to denormals, which slow its step tenfold
    if platform.libc_ver()[0] == "glibc":  # keep freed memory, or every update faults its large tensors in afresh
        ctypes.CDLL(None).mallopt(-1, 2**28)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    return replace(args, device=device, precision=precision, threads=torch.get_num_threads())


def buffer_device(gib: float, device: torch.device, cure: str) -> torch.device:
    if device.type == "cuda" and gib + 2 < torch.cuda.mem_get_info(device)[0] / 2**30:
        return device
    if os.name == "posix" and gib + 1 > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30):
        raise UsageError(f"the buffer needs {gib:.1f} GiB and the memory is {memory:.1f} GiB; {cure}")
    return torch.device("cpu")


def upload(arrays: dict[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """To a GPU, all go in one copy from pinned memory, which does not wait for it."""
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # so that each is aligned in the block
    tensors = {name: torch.from_numpy(arrays[name]) for name in names}
    if device.type == "cpu":
        return tensors
    sizes = [x.nbytes for x in tensors.values()]
    block = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True)
    np.concatenate([arrays[name].ravel().view(np.uint8) for name in names], out=block.numpy())
    parts = block.to(device, non_blocking=True).split(sizes)
    return {name: part.view(x.dtype).view(x.shape) for (name, x), part in zip(tensors.items(), parts, strict=True)}


def with_graphs(learn: Callable, agent: Any, buffer: Any) -> Callable:
    """With --cuda-graphs, capture acting and `learn`. If the buffer is in main memory, only the update can be."""
    learn = partial(learn, agent.args, agent, buffer)
    if agent.args.cuda_graphs:
        torch.compiler.config.force_cudagraph_gc = True  # freeing an earlier run's graph would break a capture
        agent.act = graphed(agent.act)
        if buffer.device.type == "cuda":
            return graphed(learn)
        agent.update = graphed(agent.update)
    return learn


def graphed(function: Callable) -> Callable:
    """After three plain calls with the same shapes and Python values, the GPU replays their work without Python."""
    calls, graphs, pool = defaultdict[str, int](int), {}, torch.cuda.graph_pool_handle()

    def replay(*inputs: Any) -> Any:
        key = repr(tree_map_only(Tensor, Tensor.size, inputs))
        calls[key] += 1
        if calls[key] <= 3:
            return function(*tree_map_only(Tensor, torch.clone, inputs))  # the layout that the capture will get
        if key not in graphs:
            fixed = tree_map_only(Tensor, torch.clone, inputs)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, torch.cuda.current_stream()):
                graphs[key] = graph, fixed, function(*fixed)
        graph, fixed, result = graphs[key]
        for old, new in zip(tree_leaves(fixed), tree_leaves(inputs), strict=True):
            if isinstance(old, Tensor):
                old.copy_(new)
        graph.replay()
        return tree_map_only(Tensor, torch.clone, result)

    return replay


class Run:
    """The run folder, the counters, the clock and the stop signals. If `exits` closes early, it saves everything."""

    def __init__(self, args: Args, envs: Environments, agent: Agent, buffer: Any, exits: ExitStack):
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 10**6}")
        self.dir, self.rng = Path(args.resume or args.run_dir or f"runs/{name}"), np.random.default_rng(args.seed)
        self.args, self.envs, self.agent, self.buffer = args, envs, agent, buffer
        self.id, self.planned, self.seconds = uuid.uuid4().hex, args.total_timesteps, 0.0
        self.step = self.updates = self.longest = 0  # `longest` is an episode's length
        self.learned = self.evaluated = self.refill_step = 0  # the last step learnt from, evaluated, and not stored
        self.returns, self.signals, self.columns = list[float](), list[int](), dict[str, list[str]]()
        self.totals, self.counts, self.spent = (defaultdict[str, Any](int) for _ in range(3))  # since the last log row
        self.marks = deque[tuple[str, Any]](maxlen=30_000)
        if args.track and not util.find_spec("wandb"):
            raise UsageError("--track needs `pip install wandb`")
        lock = filelock.FileLock(self.dir / ".lock", blocking=False)
        if args.resume:
            exits.enter_context(lock)
            self.restore()
        elif args.init_from is not None:
            init_from(agent, Path(args.init_from))
        exits.enter_context(envs.start(env_seeds(args.seed, self.step, args.num_envs)))
        self.open_folder(lock, exits)
        hangup = os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # nohup ignores it
        with suppress(ValueError):  # only the main thread can have handlers
            for number in [signal.SIGINT, signal.SIGTERM] + ([signal.SIGHUP] if hangup else []):
                exits.callback(signal.signal, number, signal.signal(number, self.note_signal))
        exits.push(self.suspend)
        self.clock = time.perf_counter()
        self.began = self.reported = self.logged = self.step

    def open_folder(self, lock: Any, exits: ExitStack) -> None:
        args, envs, agent, buffer = self.args, self.envs, self.agent, self.buffer
        if not args.resume and any(self.dir.glob("[!.]*")):
            raise UsageError(f"{self.dir} is not empty; choose another --run-dir, or continue it with --resume")
        exits.enter_context(lock)  # a resume has it already; a new run gets a folder only once its task has started
        if args.track:
            options = {"project": args.wandb_project_name, "name": str(self.dir), "config": asdict(args)}
            tracked = import_module("wandb").init(id=self.id, resume="allow", sync_tensorboard=True, **options)
            exits.push(lambda _, error, __: tracked.finish(int(isinstance(error, Exception))))  # a stop is no failure

        exits.callback((self.dir / "saving.partial").unlink, missing_ok=True)  # what a failed save leaves
        for table, columns in {"episodes": ["return", "length"], "evaluations": ["eval_mean"], "progress": []}.items():
            try:
                self.rewrite(table, ["step", "seconds", *columns])
            except (ValueError, KeyError) as error:
                raise UsageError(f"{self.dir / table}.csv is damaged ({error}); mend it, or move it away") from error
        self.checkpoint()  # on a resume too, which may bring a new length
        machine = {"device": agent.args.device, "precision": agent.args.precision, "threads": agent.args.threads}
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

    def lap(self, phase: str) -> None:
        previous, self.clock = self.clock, time.perf_counter()
        self.spent[phase] += self.clock - previous
        self.seconds += self.clock - previous
        if self.agent.device.type == "cuda":  # the host runs ahead of a GPU, where a phase ends at this mark
            self.marks.append((phase, torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))))

    def record_update(self, metrics: dict[str, Any]) -> None:
        self.updates += 1
        for name, value in metrics.items():  # summed on the device, so that nothing waits for it
            self.totals[name] += torch.as_tensor(value).detach().float().mean()
            self.counts[name] += 1

    def record_step(self, episodes: list[tuple[int, float, int]], **schedules: Any) -> None:
        first = self.step - self.args.num_envs + 1  # the step that environment 0 took
        self.report([(first + i, score, length) for i, score, length in episodes], schedules)
        self.stop_if_signalled()

    def report(self, episodes: list[tuple[int, float, int]], schedules: dict[str, Any]) -> None:
        """Log, evaluate and save, as far as these have fallen due. An episode is its last step, score and length."""
        args, steps, self.reported = self.args, self.step - self.reported, self.step
        if self.step == self.began + steps:  # only now is an earlier result out of date
            (self.dir / "result.json").unlink(missing_ok=True)
        self.bar.update(steps)
        for step, score, length in episodes:
            self.write("episodes", step, {"charts/episodic_return": score, "charts/episodic_length": length})
            self.returns, self.longest = [*self.returns[-9:], score], max(self.longest, length)
            self.bar.set_postfix_str(f"return {np.mean(self.returns):.1f}", refresh=False)
        if self.step % args.log_frequency < steps or self.finished():
            self.log(schedules)
        due = args.eval_frequency and self.step // args.eval_frequency > self.evaluated // args.eval_frequency
        if due and args.eval_episodes:
            self.write("evaluations", self.step, {"eval/eval_mean": self.judge()["eval_mean"]})
            self.clock, self.evaluated = time.perf_counter(), self.step
            self.marks.clear()
        if self.step % args.checkpoint_frequency < steps or self.finished():
            self.checkpoint()

    def judge(self) -> dict[str, Any]:
        scores = evaluate(self.args, self.agent, self.dir, self.step, self.longest, self.stop_if_signalled)
        best = load(self.dir / "best.pt")["eval_mean"] if (self.dir / "best.pt").exists() else -np.inf
        if self.args.eval_frequency and scores["eval_mean"] >= best:
            self.checkpoint("best.pt", eval_mean=scores["eval_mean"])
        return scores

    def log(self, schedules: dict[str, Any]) -> None:
        self.check_finite()
        speed = (self.step - self.logged) / (sum(self.spent.values()) or np.nan)  # a coarse clock may not have moved
        if self.marks:
            self.spent.clear()
            for (_, start), (phase, end) in pairwise(self.marks):
                self.spent[phase] += start.elapsed_time(end)
            self.marks.clear()
        charts = {"updates": self.updates, "SPS": speed} | schedules
        scalars = {f"charts/{name}": x.item() if isinstance(x, Tensor) else x for name, x in charts.items()}
        scalars |= {f"losses/{name}": float(total) / self.counts[name] for name, total in self.totals.items()}
        spent = sum(self.spent.values()) or np.nan
        scalars |= {f"time/{x}_share": self.spent[x] / spent for x in ("env", "act", "learn")}
        self.write("progress", self.step, scalars)
        if self.bar.disable and self.returns:  # there is no terminal for the bar
            print(f"step {self.step}, {speed:.0f} steps/s, return {np.mean(self.returns):.1f}", flush=True)
        self.totals, self.counts, self.spent = (defaultdict(int) for _ in range(3))
        self.logged = self.step

    def write(self, table: str, step: int, scalars: dict[str, float]) -> None:
        row = {"step": step, "seconds": round(self.seconds, 3)}
        for tag, value in scalars.items():
            self.board.add_scalar(tag, value, step)
            row[re.sub(r"^\w+/(episodic_)?", "", tag)] = value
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

    def check_finite(self) -> None:
        losses = [total for name, total in self.totals.items() if name.endswith("loss")]
        if not all(x.isfinite().all() for x in (*losses, *self.agent.online.parameters())):
            raise UsageError(f"the loss is not finite by step {self.step}; check the task, or lower --learning-rate")

    def checkpoint(self, name: str = "checkpoint.pt", **notes: Any) -> None:
        self.check_finite()
        counters = {"planned": self.planned, "step": self.step, "learned": self.learned, "updates": self.updates}
        counters |= {"evaluated": self.evaluated, "refill_step": self.refill_step, "longest": self.longest}
        state = {"settings": asdict(self.args), "spaces": self.envs.spaces, "agent": self.agent.state_dict()}
        state["counters"] = counters | {"id": self.id, "seconds": self.seconds, "returns": self.returns}
        state["generators"] = {"numpy": self.rng.bit_generator.state, "torch": torch.get_rng_state()}
        with atomic(self.dir / name, "wb") as file:
            torch.save(FORMAT | state | notes, file)

    def suspend(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.checkpoint()
            with atomic(self.dir / "replay.pt", "wb") as file:
                torch.save(FORMAT | {"id": self.id, "step": self.step} | self.buffer.state_dict(), file)
            print(f"Saved at step {self.step}. Continue with --resume {shlex.quote(str(self.dir))}")

    def restore(self) -> None:
        saved = load_agent(self.args, self.envs, self.agent, self.dir)
        vars(self).update(saved["counters"])
        if self.args.total_timesteps < min(self.step - self.args.num_envs + 1, saved["settings"]["total_timesteps"]):
            raise UsageError(f"--total-timesteps must be at least the {self.step} steps done")
        torch.manual_seed(self.args.seed + (self.step << 32))  # a fresh stream for a GPU
        torch.set_rng_state(saved["generators"]["torch"])
        self.rng.bit_generator.state = saved["generators"]["numpy"]
        replay = {}
        if (path := self.dir / "replay.pt").exists():
            replay = load(path, replay=True)
            if replay["id"] != self.id or replay["step"] > self.step:
                raise UsageError(f"{path} is from another run; move it away")
            self.buffer.load_state_dict(replay)
        if replay.get("step") != self.step:
            self.refill_step = self.step
            if not self.finished():
                print(f"No saved replay of step {self.step}: learning waits for fresh steps.")

    def finish(self) -> dict[str, Any]:
        self.envs.vector.close()  # some tasks allow only one open instance
        result = {"steps": self.step, "updates": self.updates, "seconds": self.seconds}
        scores: dict[str, Any] = {"eval_returns": [], "eval_mean": None, "eval_cut": 0}
        if self.args.eval_episodes:
            scores |= self.judge()
        with atomic(self.dir / "result.json", "w") as file:
            print(json.dumps(result | scores, indent=2), file=file)
        (self.dir / "replay.pt").unlink(missing_ok=True)
        return result | scores


@contextmanager
def atomic(path: Path, mode: str) -> Iterator[Any]:
    with path.with_name("saving.partial").open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    path.with_name("saving.partial").replace(path)  # until this line the previous file stays whole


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
        folder = shlex.quote(str(path.parent))
        raise UsageError(f"{path} has an older format; run: python benchmark_scripts/migrate.py {folder}")
    if not replay and "agent" not in state:
        raise UsageError(f"{path} holds no agent")
    return state


def load_agent(args: Args, envs: Environments, agent: Agent, path: Path) -> dict[str, Any]:
    """Give `agent` its saved state, and return the whole checkpoint."""
    saved = load(path)
    for name, space in saved["spaces"].items():
        if args.env_kwargs != saved["settings"]["env_kwargs"] and envs.spaces[name] != space:
            raise UsageError(f"--env-kwargs changes the {name} from {space} to {envs.spaces[name]}")
    agent.load_state_dict(saved["agent"])
    return saved


def evaluate_saved(args: Args, envs: Environments, agent: Agent, path: Path) -> dict[str, Any]:
    counters = load_agent(args, envs, agent, path)["counters"]
    return evaluate(args, agent, path if path.is_dir() else path.parent, counters["step"], counters["longest"])


def init_from(agent: Agent, path: Path) -> None:
    """Give `agent` each layer of a saved one that has the same name and shapes. The optimiser stays fresh."""
    saved = load(path)
    own, theirs = tensors_of(agent.state_dict()), tensors_of(saved["agent"])
    del theirs["online.log_alpha"]  # the temperature follows the new run's flags
    layer = {name: re.sub(r"\.(weight\w*|bias\w*|count|mean|variance)$", "", name) for name in own | theirs}
    fresh = {layer[name] for name in own if name not in theirs or theirs[name].shape != own[name].shape}
    for name in own:
        if layer[name] not in fresh:
            own[name].copy_(theirs[name])
    for title, layers in {"left fresh": fresh, "had no place for": {layer[x] for x in theirs.keys() - own}}.items():
        names = sorted(name.removeprefix("online.") for name in layers if not name.startswith("target."))
        print(f"--init-from {title}: {', '.join(names) or 'nothing'}")


def tensors_of(state: dict[str, Any]) -> dict[str, Tensor]:
    parts = state.keys() & {"online", "target", "normalizer"}
    return {f"{part}.{name}": x for part in parts for name, x in state[part].items()}


def load_policy(run_dir: str | Path) -> Policy:
    """The agent of a run folder, or of its best.pt, on the CPU. It opens the task once, to learn its spaces."""
    args = parse_args([f"--evaluate={run_dir}"])
    envs = Environments(args)
    agent = Agent(args, envs.parts, envs.num_actions, torch.device("cpu"))
    load_agent(args, envs, agent, Path(run_dir))
    return Policy(agent, envs)


@dataclass
class Policy:
    """Plays one environment: call it with each observation, and the reward that came too, for the likeliest action."""

    agent: Agent
    envs: Environments

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start an episode, with an empty memory."""
        self.play, self.action = self.agent.policy(), np.array([-1])

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: float | None = None) -> Any:
        """Without `reward`, the memory gets the usual reward of a step in training."""
        reward = float(np.median(self.agent.rewards or [0])) if reward is None else reward
        rewards = np.where(self.action < 0, 0, np.ravel(reward))
        self.action = self.play(self.envs.encode(observation, action_mask, self.action, rewards))
        return int(self.action[0] + self.envs.actions.start)


def number(kind: type, rule: str, holds: Callable[[float], bool]) -> Any:
    def parse(words: list[str]) -> Any:
        if not np.isfinite(value := float(words[0])) or kind(value) != value or not holds(value):
            raise ValueError(f"{words[0]} is not {rule}")
        return kind(value)  # so that 1e6 is a whole number

    return Spec(1, kind.__name__.upper(), parse, lambda x: isinstance(x, int | float), lambda x: [str(x)])


FORMAT: dict[str, Any] = {"algorithm": Args.algorithm, "format_version": 2}
SOURCE, CORES = Path(__file__).read_bytes(), torch.get_num_threads()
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
        return tyro.cli(Args, args=argv, default=replace(PRESETS[args.preset], **by_task))
    if args.resume and Path(folder).is_file():
        raise UsageError("--resume takes a run's folder; --init-from starts a new run from a file")
    settings = load(Path(folder))["settings"] | {"run_dir": None, "resume": None}
    if unknown := settings.keys() - asdict(args):
        script = Path(folder).with_name("script.py") if Path(folder).is_file() else Path(folder, "script.py")
        raise UsageError(f"this script lacks the settings {sorted(unknown)}; open the run with {script}")
    if args.evaluate:
        settings |= {"device": "auto", "cuda_graphs": False, "capture_video": False}
        settings["eval_episodes"] = settings["eval_episodes"] or Args.eval_episodes
    args, hints = tyro.cli(Args, args=argv, default=Args(**settings)), get_type_hints(Args, include_extras=True)
    args = replace(args, env_kwargs=settings["env_kwargs"] | args.env_kwargs)
    for name, value in asdict(Args(**settings)).items():
        if asdict(args)[name] != value and ("resume" if args.resume else "evaluate") not in get_args(hints[name]):
            raise UsageError(f"--{name.replace('_', '-')} cannot change: the run in {folder} has {value}")
    return args


def main() -> None:
    try:
        print(json.dumps(train(parse_args())))
    except (UsageError, filelock.Timeout) as error:
        sys.exit(f"error: {error}".replace("\n", " "))


if __name__ == "__main__":
    main()
