# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11,<3", "gymnasium>=1.4,<2", "ale-py>=0.12.1,<0.13", "numpy>=2", "tyro>=1.0.17,<2",
#     "tensorboard>=2.22", "tqdm>=4.66", "filelock>=3.14"]
# ///
"""Our quickest recipe for Atari on a CPU. It is no paper's algorithm: to build on one, copy qrdqn_atari.py instead.

It is dueling n-step DQN, which moves Q(s, a) towards r_1 + ... + gamma^(n-1) r_n + gamma^n max Q_target(s_n, .), with
- a narrow, deep network that normalises every layer, on frames without their background;
- values as histograms, learnt by cross-entropy (HL-Gauss, arXiv 2403.03950);
- advantage learning, which widens the gaps between actions (arXiv 1512.04860), and a penalty for a lost life;
- Muon (arXiv 2502.16982) with weight decay, and a learning rate that ends at 0;
- transitions drawn by their last error, without importance weights (arXiv 2007.06049);
- a moving average of the weights, which gives the targets, plays, and is evaluated.

Shapes: B batch, E environments, A actions, N bins, K stacked frames, H and W pixels.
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

import ale_py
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


@dataclass(frozen=True)
class Args:
    """Train, resume or evaluate the speedrun. A step is one action in one game; periods count all environments."""

    # A type holds its flag's range. Free flags may change on --resume and --evaluate, EvalFree ones on --evaluate.
    algorithm: ClassVar[str] = "speedrun_atari"  # a checkpoint opens only in a script of the same algorithm
    env_id: str = "ALE/Pong-v5"  # an Atari id, such as ALE/Breakout-v5 or PongNoFrameskip-v4
    run_dir: str | None = None  # a new or empty folder for the run; None makes one under runs/
    resume: Free[str | None] = None  # run folder to continue
    evaluate: Free[str | None] = None  # run folder, or its best.pt, whose agent to evaluate, without training
    init_from: str | None = None  # run folder, or its best.pt, from whose weights a new run starts

    total_timesteps: Free[Size] = 400_000  # steps to train for
    learning_rate: Positive = 2.5e-3  # step size of Muon and Adam at step 0; it falls linearly to 0
    weight_decay: Share = 0.4  # an update shrinks Muon's weights by this share of the learning rate
    n_step: Size = 5  # steps of real reward in a target
    gamma: Share = 0.98  # discount per step
    advantage_learning: Share = 0.6  # share of an action's gap to the best, up to 1, that its target loses
    life_penalty: Share = 1.0  # taken off the reward when a life is lost
    tau: Rate = 0.05  # share of the way that the averaged weights move in an update
    priority_alpha: Share = 0.5  # a transition is drawn in proportion to this power of its error
    buffer_size: Size = 100_000  # transitions in the replay
    batch_size: Size = 64  # transitions per update
    learning_starts: Count = 4_000  # steps of random play before the first update
    train_frequency: Size = 32  # steps between updates; at --num-envs, each hides one step of the emulators
    end_e: Share = 0.005  # probability of a random action once exploration is over
    exploration_steps: Size = 20_000  # steps over which that probability falls from 1

    num_envs: Size = 32  # environments that step together
    env_kwargs: EvalFree[Json] = field(default_factory=dict)  # JSON object for gym.make
    sticky_actions: EvalFree[Share | None] = None  # probability that a frame repeats an action; None is the id's

    seed: EvalFree[Count] = 1  # governs weights, exploration, sampling and environments
    exp_name: str = algorithm  # part of the default run folder's name
    target_return: Free[Real | None] = None  # stop when the last 10 training episodes average this score
    eval_episodes: Free[Count] = 20  # episodes per evaluation; 0 skips it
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


# ---- Training ----
def train(args: Args) -> dict[str, Any]:
    """Train a new agent, or continue or evaluate a saved one, and return the result."""
    envs = Environments(args)
    agent = make_agent(args, envs)
    if args.evaluate:
        return evaluate_saved(args, envs, agent, Path(args.evaluate))
    buffer = PrioritizedReplay(args, (4, 64, 64), torch.uint8, agent.device)
    update = graphed(partial(learn, args, agent, buffer), agent, buffer.device)
    warm_up = max(args.learning_starts, args.n_step * args.num_envs)

    with Run(args, envs, agent, buffer, warm_up) as run:
        while not run.finished():
            epsilon, learning_rate = epsilon_at(args, run.step), learning_rate_at(args, run.step)
            envs.send(epsilon_greedy(agent, envs.obs, epsilon, run.rng))

            # Learn while the emulators run. No period depends on E.
            steps = run.next_steps()  # E of them, or none while a resume refills the replay
            for step in steps:
                if step > warm_up and step % args.train_frequency == 0:
                    if run.updates == 0:
                        agent.center(buffer.sample(1024, 1, args.gamma).next_obs)
                    agent.optimizer.param_groups[0]["lr"].fill_(learning_rate)
                    run.record_update(update())

            has_lives = envs.lives > 0  # the end of a game without lives, such as Pong, is no loss
            transition, episodes = envs.recv()
            penalty = np.float32(args.life_penalty) * (has_lives & transition.terminated)
            buffer.add(transition._replace(reward=transition.reward - penalty))
            run.step += len(steps)
            run.record_step(episodes, epsilon=epsilon, learning_rate=learning_rate)  # logs, evaluates and saves
        return run.finish()


def learn(args: Args, agent: Agent, buffer: PrioritizedReplay) -> dict[str, Tensor]:
    """One update. It stays on the device, so that it can be a CUDA graph."""
    index = buffer.draw(args.batch_size, args.n_step)
    metrics = agent.update(buffer.gather(index, args.n_step, args.gamma))
    buffer.prioritize(index, metrics["td_error"] ** args.priority_alpha)
    return metrics


def epsilon_at(args: Args, step: int) -> float:
    left = max(0.0, 1 - step / args.exploration_steps)
    return 1.0 if step < args.learning_starts else args.end_e + (1 - args.end_e) * left


def learning_rate_at(args: Args, step: int) -> float:
    return args.learning_rate * (1 - step / args.total_timesteps)


def epsilon_greedy(agent: Agent, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    greedy = agent.act(torch.as_tensor(obs, device=agent.device)).cpu().numpy()
    return np.where(rng.random(len(obs)) < epsilon, rng.integers(agent.num_actions, size=len(obs)), greedy)


# ---- Agent, losses and networks ----
class Batch(NamedTuple):
    obs: Tensor  # [B, K, ...]
    action: Tensor  # [B]
    reward: Tensor  # [B], the discounted sum over up to n steps
    next_obs: Tensor  # [B, K, ...], after those steps
    discount: Tensor  # [B], gamma to the power of those steps, or 0 if they ended in termination


class Agent:
    """The networks and their optimisers. Every module, optimiser and tensor that is set here is saved with the run."""

    def __init__(self, args: Args, num_actions: int, device: torch.device):
        self.args, self.num_actions, self.device = args, num_actions, device
        self.online = QNetwork(args, num_actions).to(device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)  # the moving average
        body = [*self.online.convs.parameters(), *self.online.hidden.parameters()]
        self.momenta = Muon([weight for weight in body if weight.ndim > 1], args.weight_decay)
        rest = [weight for weight in self.online.parameters() if weight not in set(self.momenta.weights)]
        lr = torch.tensor(args.learning_rate, device=device)  # a tensor, so that a CUDA graph sees it change
        self.optimizer = torch.optim.Adam(rest, lr, betas=(0.9, 0.99), fused=True, capturable=args.cuda_graphs)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return mean_value(self.target(obs)).argmax(1)

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and each row's value and absolute error. The error sets the row's priority."""
        logits = self.online(batch.obs)
        values = mean_value(logits.detach())
        q = of_action(values, batch.action)
        targets = batch.reward + batch.discount * mean_value(self.target(batch.next_obs)).amax(1)
        targets -= self.args.advantage_learning * (values.amax(1) - q).clamp(max=1)
        loss = F.cross_entropy(of_action(logits, batch.action), histogram(targets))
        return loss, {"q_values": q, "td_error": (targets - q).abs()}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """One step of Adam, of Muon and of the average. Whatever this returns is logged, as its mean."""
        loss, metrics = self.loss(batch)
        self.online.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.momenta.step(self.optimizer.param_groups[0]["lr"])
        with torch.no_grad():
            for average, weight in zip(self.target.parameters(), self.online.parameters(), strict=True):
                average.lerp_(weight, self.args.tau)
        return {"td_loss": loss.detach()} | metrics

    def center(self, obs: Tensor) -> None:
        """Take the background from a sample of observations, unless --init-from has brought one."""
        mean, brought = obs[:, -1].float().mean(0)[..., None], self.online.mean_frame
        for network in (self.online, self.target):
            network.mean_frame.copy_(torch.where(brought.any(), brought, mean))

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


BINS, WIDTH = 61, 0.12  # even in asinh(v): fine near 0, and out to values of 18
DEVIATION = 0.75  # of a target's histogram, in bins


def histogram(values: Tensor) -> Tensor:
    """A normal distribution around each of `values` [B], as shares of bins: [B, N]."""
    position = (values.asinh() / WIDTH).clamp(-BINS / 2, BINS / 2)
    edges = torch.arange(BINS + 1, device=values.device) - BINS / 2
    shares = torch.special.ndtr((edges - position[:, None]) / DEVIATION).diff()
    return shares / shares.sum(1, keepdim=True)


def mean_value(logits: Tensor) -> Tensor:
    """The means of histograms: [..., N] to [...]."""
    centers = (torch.arange(BINS, device=logits.device) - BINS // 2) * WIDTH
    inflation = math.exp(WIDTH**2 * (DEVIATION**2 + 1 / 12) / 2)  # of a mean by `histogram`; targets would compound it
    return logits.softmax(-1) @ (centers.sinh() / inflation)


class Muon:
    """torch.optim.Muon takes no convolutions, and works in bf16, which many CPUs lack."""

    def __init__(self, weights: list[nn.Parameter], weight_decay: float):
        self.weights, self.weight_decay = weights, weight_decay
        self.momenta = [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def step(self, lr: Tensor) -> None:
        for weight, momentum in zip(self.weights, self.momenta, strict=True):
            weight.sub_(lr * (muon(weight.grad, momentum) + self.weight_decay * weight))

    def state_dict(self) -> list[Tensor]:
        return self.momenta

    def load_state_dict(self, state: list[Tensor]) -> None:
        for momentum, saved in zip(self.momenta, state, strict=True):
            momentum.copy_(saved)


def muon(grad: Any, momentum: Tensor) -> Tensor:
    """A step's direction: Nesterov momentum, with its singular values pushed towards 1."""
    momentum.lerp_(grad, 0.1)
    x = grad.lerp(momentum, 0.9).flatten(1)
    x = x / (x.norm() + 1e-12)
    for _ in range(3):  # Newton-Schulz iterations
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.view(grad.shape) * 0.2 * max(x.shape) ** 0.5  # about the size of Adam's


class QNetwork(nn.Module):
    """Frames [B, K, 64, 64] to the logits of each action's histogram, [B, A, N]. Only this scales pixels."""

    def __init__(self, args: Args, num_actions: int):
        super().__init__()
        self.bf16 = args.precision == "bf16"
        self.mean_frame = nn.Buffer(torch.zeros(64, 64, 4))
        self.convs = nn.Sequential(conv(4, 16, 4, 4), conv(16, 32, 3, 2), conv(32, 32, 3, 1), conv(32, 32, 3, 2))
        self.hidden = nn.Sequential(nn.Linear(32 * 4 * 4, 128), nn.LayerNorm(128), nn.ReLU())
        self.head = nn.Linear(128, (1 + num_actions) * BINS)
        for weight in self.head.parameters():  # LayerNorm's large features would start the actions far apart
            weight.data *= 0.05
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> Tensor:
        x = torch.stack(frames.unbind(1), -1).float()  # [B, H, W, K]: convolutions are faster with channels last
        x = x.sub_(self.mean_frame).mul_(8 / 255).permute(0, 3, 1, 2)  # what moves is small and faint
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False) if self.bf16 else nullcontext():
            x = self.hidden(self.convs(x).permute(0, 2, 3, 1).flatten(1))
        logits = self.head(x.float()).unflatten(1, (-1, BINS))  # a head in bf16 would blur close actions
        value, advantage = logits[:, :1], logits[:, 1:]
        return value + advantage - advantage.mean(1, keepdim=True)


def conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=(size - stride + 1) // 2)
    nn.init.zeros_(layer.get_parameter("bias"))  # random biases would drown what moves
    return nn.Sequential(layer, nn.GroupNorm(1, outputs), nn.ReLU(inplace=True))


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
    """Draws rows by priority from a uniform shortlist, so that a draw costs the same however many rows are held."""

    def __init__(self, args: Args, obs_shape: Sequence[int], dtype: torch.dtype, device: torch.device):
        super().__init__(args, obs_shape, dtype, device)
        self.priority = self.data["priority"] = torch.ones(self.size, device=self.device)

    def add(self, t: Transition) -> None:
        row = self.rows_added % self.size
        self.priority[row : row + self.num_envs].fill_(1)  # as if its error were a whole reward
        super().add(t)

    def draw(self, batch_size: int, n_step: int) -> Tensor:
        """Indices for `gather`."""
        complete = self.held - (n_step - 1) * self.num_envs
        index = torch.randint(2**62, (16 * batch_size,), device=self.device) % complete
        return index[self.priority[(self.start + index) % self.size].multinomial(batch_size)]

    def prioritize(self, index: Tensor, priority: Tensor) -> None:
        priority = priority.to(self.device).nan_to_num(1, 1, 1)  # the log reports a NaN
        self.priority[(self.start + index) % self.size] = priority.clamp(min=0.02)  # so that every row comes again


# ---- Environment ----
class Transition(NamedTuple):
    obs: np.ndarray  # [E, K, ...]
    action: np.ndarray  # the one that was executed
    reward: np.ndarray  # its sign, on Atari
    next_obs: np.ndarray  # the true successor, also where the environment was then reset
    terminated: np.ndarray  # a lost life counts
    truncated: np.ndarray
    reset: np.ndarray  # the whole episode is over, so the next transition starts from a new observation


class Environments:
    """E games in ale-py's C++ threads, with lives, FIRE, reward signs and true scores in one place."""

    def __init__(self, args: Args, evaluation: bool = False):
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        try:
            env: Any = gym.make(args.env_id, **args.env_kwargs)
        except (gym.error.Error, ModuleNotFoundError) as error:  # an unknown id, or a missing package
            raise UsageError(error) from error
        env.close()
        kwargs = env.spec.kwargs
        known = {"game", "frameskip", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
        if not isinstance(env.unwrapped, ale_py.AtariEnv) or kwargs.get("frameskip", 4) not in (1, 4):
            raise UsageError("this script needs Atari with a frame skip of 4, as in PongNoFrameskip-v4 or ALE/Pong-v5")
        plain = str(env).startswith("<OrderEnforcing<PassiveEnvChecker<AtariEnv<")
        if not plain or "game" not in kwargs or kwargs.keys() - known:  # the C++ threads would leave the rest out
            raise UsageError(f"this script takes no wrappers, and only the settings {sorted(known)}")
        if (kwargs.get("max_num_frames_per_episode", 4) or 0) < 4:  # the emulator would truncate every step
            raise UsageError("max_num_frames_per_episode must be at least the 4 frames of a step")
        if args.capture_video and not all(map(util.find_spec, ["imageio", "imageio_ffmpeg"])):
            raise UsageError("--capture-video needs `pip install imageio[ffmpeg]`")
        ale, fire = env.unwrapped.ale, env.unwrapped.get_action_meanings()[1] == "FIRE"
        sticky = ale.getFloat("repeat_action_probability") if args.sticky_actions is None else args.sticky_actions
        self.presses = 1 + math.ceil(8 * sticky) if fire else 0  # FIRE is held longer, the stickier the game
        self.rules = kwargs | {"repeat_action_probability": sticky, "frameskip": 4}
        self.threads = CORES if args.threads == "auto" else args.threads
        self.filming, self.num_actions = evaluation and args.capture_video, int(env.action_space.n)
        self.spaces = {"observations": env.observation_space, "actions": env.action_space}
        self.protocol = {"num_actions": self.num_actions, "atari": True} | self.rules

    def start(self, seeds: np.ndarray) -> closing:
        count, same_step = len(seeds), gym.vector.AutoresetMode.SAME_STEP  # the default mode invents a transition
        options = self.rules | {"num_envs": count, "num_threads": self.threads, "autoreset_mode": same_step}
        options |= {"reward_clipping": False, "use_fire_reset": False}  # `recv` and `send` do these properly
        self.vector: Any = ale_py.AtariVectorEnv(**options, img_height=64, img_width=64)
        if self.filming:  # these emulators cannot render, so twins play the same games in full size and colour
            self.twins = ale_py.AtariVectorEnv(**options, img_height=210, img_width=160, grayscale=False)
            self.pictures = self.twins.reset(seed=seeds)[0]
        self.obs, info = self.vector.reset(seed=seeds)
        self.lives, self.must_fire = info["lives"], np.full(count, self.presses)  # for this many more steps
        self.scores, self.lengths = np.zeros(count), np.zeros(count, int)
        return closing(self.vector)

    def step(self, action: np.ndarray) -> tuple[Transition, list[tuple[int, float, int]]]:
        self.send(action)
        return self.recv()

    def send(self, action: np.ndarray) -> None:
        """Start a step. The emulators work in the background until `recv`. An action out of range would hang them."""
        self.action = np.where(self.must_fire, 1, np.arange(self.num_actions)[action])
        self.vector.send(self.action)
        if self.filming:
            self.pictures = self.twins.step(self.action)[0]

    def recv(self) -> tuple[Transition, list[tuple[int, float, int]]]:
        """Finish the step. Also returns (environment, true score, length) for each whole episode that ended."""
        obs, reward, terminated, truncated, info = self.vector.recv()
        self.scores, self.lengths = self.scores + reward, self.lengths + 1
        reset, next_obs, episodes = terminated | truncated, obs.copy(), []
        for i in np.flatnonzero(reset).tolist():
            next_obs[i] = info["final_obs"][i]
            episodes.append((i, float(self.scores[i]), int(self.lengths[i])))
            self.scores[i] = self.lengths[i] = 0
        lost_life = ~reset & (info["lives"] > 0) & (info["lives"] < self.lives)
        reward, terminated, self.lives = np.sign(reward, dtype=np.float32), terminated | lost_life, info["lives"]
        self.must_fire = np.where(reset | lost_life, self.presses, np.maximum(self.must_fire - 1, 0))
        previous, self.obs = self.obs, obs
        return Transition(previous, self.action, reward, next_obs, terminated, truncated, reset), episodes


# ---- Run support: evaluation, the machine, the run folder and the command line. No algorithm lies below. ----
class UsageError(Exception):
    """A mistake that the user can mend: `main` prints it as one line."""


def evaluate(args: Args, agent: Agent, folder: Path, step: int, longest: int, stop: Callable = lambda: None) -> dict:
    """The true scores of whole episodes, in fresh environments. The emulator ends each, however long the `longest`."""
    count = max(1, min(5, args.eval_episodes))  # few, as all run until the last game ends
    quota = (args.eval_episodes + np.arange(count)) // count  # taking the first to finish would favour short episodes
    envs, seeds = Environments(args, evaluation=True), env_seeds(args.seed, 0, count, evaluation=True)
    rng, returns, film = np.random.default_rng(seeds), list[float](), defaultdict[int, Any](ExitStack)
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
                film[i].append_data(envs.pictures[i, -1])
            for i, score, _ in envs.step(epsilon_greedy(agent, envs.obs, args.eval_epsilon, rng))[1]:
                if quota[i] > 0:
                    quota[i] -= 1
                    returns.append(score)
    mean = float(np.mean(returns)) if returns else None
    return {"steps": step, "eval_returns": returns, "eval_mean": mean, "eval_cut": 0}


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
    bf16 = name == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    precision = ("bf16" if bf16 else "fp32") if args.precision == "auto" else args.precision
    torch.set_num_threads(CORES if args.threads == "auto" else args.threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to denormals, which slow its step tenfold
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD. Keep freed memory, or every update faults its large tensors in afresh
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    args = replace(args, device=name, precision=precision, threads=torch.get_num_threads())
    torch.set_num_threads(math.ceil(torch.get_num_threads() / 2))  # leaves cores free for the emulators
    agent = Agent(args, envs.num_actions, torch.device(name))
    if args.compile and name == "cpu":
        print("--compile is left off: on a CPU it would only slow convolutions down.")
    elif args.compile:
        agent.update = torch.compile(agent.update)  # type: ignore[method-assign]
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
        self.envs = envs = Environments(args := parse_args([f"--evaluate={run_dir}"]))
        self.agent = Agent(args, envs.num_actions, torch.device("cpu"))
        load_agent(envs, self.agent, Path(run_dir))
        networks_of(self.agent).eval()

    def reset(self) -> None:
        """Start an episode. This agent has nothing to forget."""

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: float | None = None) -> Any:
        if (frames := np.asarray(observation)).shape != (4, 64, 64) or frames.dtype != np.uint8:
            raise UsageError(f"the observation must be 4 frames of 64x64 bytes, not {frames.shape} of {frames.dtype}")
        return int(self.agent.act(torch.from_numpy(frames[None].copy())))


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
Share = Annotated[float, number(float, "between 0 and 1", lambda x: 0 <= x <= 1)]
Rate = Annotated[float, number(float, "above 0 and at most 1", lambda x: 0 < x <= 1)]
Json = Annotated[Any, Spec(1, "JSON", lambda x: dict(json.loads(x[0])), lambda _: True, lambda x: [json.dumps(x)])]
T = TypeVar("T")
Free = Annotated[T, "resume", "evaluate"]
EvalFree = Annotated[T, "evaluate"]


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """With --resume and --evaluate, flags override the saved settings."""
    args = tyro.cli(Args, args=argv)
    if "" in (folders := [args.run_dir, args.resume, args.evaluate]) or folders.count(None) < 2:
        raise UsageError("give only one of --run-dir, --resume and --evaluate, and name a folder")
    if not (folder := args.resume or args.evaluate):
        return in_effect(args, argv)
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
        (args.exploration_steps <= args.learning_starts, "when it is at most --learning-starts", "exploration-steps"),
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
