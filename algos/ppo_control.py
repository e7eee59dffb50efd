# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11,<3", "gymnasium>=1.4,<2", "numpy>=2", "tyro>=1.0.17,<2", "tensorboard>=2.22",
#     "tqdm>=4.66", "filelock>=3.14"]
# ///
"""PPO for any action space (Schulman et al., arXiv 1707.06347), with GAE (arXiv 1506.02438) and normalised inputs.

    A_t  = sum_k (gamma * lambda)^k * delta_(t+k), where delta_t = r_t + gamma * V(s_(t+1)) - V(s_t)
    loss = -min(ratio * A, clip(ratio, 1 - c, 1 + c) * A) + vf_coef * (V - return)^2 / 2 - ent_coef * entropy

Departures from the paper: the settings are CleanRL's for continuous actions. Its running statistics of observations
and rewards move at every step; here they move once a rollout, and a time limit is not taken for the task's end.

Shapes: B batch, T steps, E environments, D parts of an action, A outputs of the actor, F features.
"""

from __future__ import annotations

import atexit
import copy
import csv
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
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import partial
from importlib import import_module, util
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, get_args, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass(frozen=True)
class Args:
    """Train, resume or evaluate PPO. A step is one action in one environment; periods count all environments."""

    # A type holds its flag's range. Free flags may change on --resume and --evaluate, EvalFree ones on --evaluate.
    algorithm: ClassVar[str] = "ppo_control"  # a checkpoint opens only in a script of the same algorithm
    env_id: str = "Pendulum-v1"  # a Gymnasium id with Box, Discrete or MultiDiscrete actions, or module:Id
    preset: Literal["reference", "fast"] = "reference"  # defaults that other flags override
    run_dir: str | None = None  # a new or empty folder for the run; None makes one under runs/
    resume: Free[str | None] = None  # run folder to continue
    evaluate: Free[str | None] = None  # run folder, or its best.pt, whose agent to evaluate, without training
    init_from: str | None = None  # run folder, or its best.pt, from whose weights a new run starts

    total_timesteps: Free[Size] = 1_000_000  # steps to train for
    learning_rate: Positive = 3e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 at the last step
    adam_eps: Positive = 1e-5  # Adam's epsilon, in units of the gradient
    max_grad_norm: Positive = 0.5  # scale longer gradients down to this norm
    gamma: Share = 0.99  # discount per step
    gae_lambda: Share = 0.95  # decay per step of the advantage's later terms
    num_steps: Size = 2_048  # steps of each environment in a rollout
    update_epochs: Size = 10  # passes over each rollout
    num_minibatches: Size = 32  # updates per pass
    norm_adv: bool = True  # give the advantages of each minibatch mean 0 and deviation 1
    clip_coef: Positive = 0.2  # how far the probability ratio may move from 1 before its gradient stops
    clip_vloss: bool = True  # limit the value's move too, to the same number in units of return
    ent_coef: Amount = 0.0  # weight of the entropy bonus, per nat
    vf_coef: Amount = 0.5  # weight of the value loss
    target_kl: Positive | None = None  # skip a rollout's remaining passes once one averages more KL than this, in nats
    hidden_sizes: tuple[Size, ...] = (64, 64)  # units of each hidden layer, in the actor and in the critic
    normalize_obs: bool = True  # standardise each input by its running mean and deviation
    normalize_reward: bool = True  # divide rewards by the running deviation of their discounted sum

    num_envs: Size = 1  # environments that step together; under torchrun, in each process
    env_kwargs: EvalFree[Json] = field(default_factory=dict)  # JSON object for gym.make
    action_masks: Free[bool] = True  # obey the task's action_masks(), or an "action_mask" in its info or observation

    seed: EvalFree[Count] = 1  # governs weights, exploration, sampling and environments
    exp_name: str = algorithm  # part of the default run folder's name
    target_return: Free[Real | None] = None  # stop when the last 10 training episodes average this score
    eval_episodes: Free[Count] = 10  # episodes per evaluation; 0 skips it
    eval_frequency: Free[Count] = 0  # steps between evaluations; 0 is only the last. best.pt keeps the best
    eval_sample: Free[bool] = False  # in evaluation, draw actions from the policy rather than take its likeliest
    capture_video: Free[bool] = False  # film each evaluation episode to videos/
    checkpoint_frequency: Free[Size] = 50_000  # steps between checkpoints
    log_frequency: Free[Size] = 4_096  # steps between rows of the log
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
        preset="fast", total_timesteps=100_000, learning_rate=1e-3, gamma=0.98, gae_lambda=0.8, ent_coef=0.01,
        hidden_sizes=(128, 128), num_envs=8, num_steps=64, num_minibatches=2,
    ),
}  # fmt: skip


# ---- Training ----
def train(args: Args) -> dict[str, Any]:
    """Train a new agent, or continue or evaluate a saved one, and return the result."""
    args = join_processes(args)  # under torchrun; without it, WORLD is 1
    envs = Environments(args)
    agent = make_agent(args, envs)
    if args.evaluate:
        return evaluate_saved(args, envs, agent, Path(args.evaluate))
    rollout, stride = Rollout(args, envs.row_size, agent, envs.dtype), args.num_envs * WORLD

    with Run(args, envs, agent, rollout) as run:
        while not run.finished():
            learning_rate = learning_rate_at(args, run.step - rollout.filled * stride)  # at the rollout's start
            transition, episodes = envs.step(agent.play(envs.obs, explore=True))
            rollout.add(transition)
            run.step += stride

            if rollout.filled == args.num_steps:
                agent.optimizer.param_groups[0]["lr"].fill_(learning_rate)
                batch = rollout.drain(agent)
                for metrics in learn(args, agent, batch):
                    run.record_update(metrics)
                if isinstance(agent.online.normalizer, Normalizer):  # only now, so that the ratios start at 1
                    agent.online.normalizer.observe(joined(batch.obs[:, : envs.obs_size]))
            run.record_step(episodes, learning_rate=learning_rate)  # logs, evaluates and saves
        return run.finish()


def learn(args: Args, agent: Agent, batch: Batch) -> Iterator[dict[str, Tensor]]:
    """Learn from one rollout in shuffled minibatches, and yield the metrics of each update."""
    explained = 1 - batch.advantage.var() / (batch.value + batch.advantage).var().clamp(min=1e-8)
    for _ in range(args.update_epochs):
        kl: Any = 0
        for rows in torch.randperm(len(batch.action), device=batch.action.device).tensor_split(args.num_minibatches):
            metrics = agent.update(Batch(*(x.index_select(0, rows).to(agent.device) for x in batch)))
            kl += metrics["approx_kl"] / args.num_minibatches
            yield metrics | {"explained_variance": explained}
        if args.target_kl is not None and kl > args.target_kl:
            break


def learning_rate_at(args: Args, step: int) -> float:
    return args.learning_rate * (1 - step / args.total_timesteps if args.anneal_lr else 1)


# ---- Agent, losses and networks ----
class Batch(NamedTuple):
    obs: Tensor  # [B, F], as the task gave them, and then the action mask if it has one
    action: Tensor  # [B, D]
    log_prob: Tensor  # [B], of that action when it was taken
    value: Tensor  # [B], the estimate before this rollout's updates
    advantage: Tensor  # [B]


class Agent:
    """The networks and their optimiser. Every module, optimiser and tensor that is set here is saved with the run."""

    def __init__(self, args: Args, obs_size: int, actions: gym.Space, device: torch.device):
        self.args, self.device = args, device
        self.online = ActorCritic(args, obs_size, actions).to(device)
        self.returns = Normalizer(1, args.device).to(device)  # of the discounted sums of rewards
        lr = torch.tensor(args.learning_rate, device=device)  # a tensor, so that a CUDA graph sees it change
        weights = self.online.parameters()
        self.optimizer = torch.optim.Adam(weights, lr, eps=args.adam_eps, fused=True, capturable=args.cuda_graphs)

    @torch.inference_mode()
    def act(self, obs: Tensor, explore: bool = False) -> Tensor:
        """Actions [B, D]: drawn from the policy, or its likeliest."""
        return self.online.head.choose(self.online.outputs(obs, self.online.inputs(obs)), explore)

    def play(self, obs: np.ndarray, explore: bool = False) -> np.ndarray:
        actions = self.act(torch.from_numpy(obs).to(self.device), explore).cpu().numpy()
        if np.isnan(actions).any():  # the environment would get the blame
            raise UsageError("the actor is not finite: check the task, or lower --learning-rate")
        return actions

    def loss(self, batch: Batch, whole: Batch | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and its parts and diagnostics. Under torchrun, `whole` is the minibatch of all processes."""
        args, (log_prob, entropy, value) = self.args, self.online(batch.obs, batch.action)
        log_ratio = log_prob - batch.log_prob
        ratio, returns = log_ratio.exp(), batch.value + batch.advantage
        advantage = standardize(batch.advantage, (whole or batch).advantage) if args.norm_adv else batch.advantage
        means = {
            "policy_loss": clipped_policy_loss(ratio, advantage, args.clip_coef).mean(),
            "value_loss": value_loss(value, batch.value, returns, args.clip_coef if args.clip_vloss else None),
            "entropy": entropy,
        }
        loss = means["policy_loss"] + args.vf_coef * means["value_loss"] - args.ent_coef * entropy
        with torch.no_grad():
            means["approx_kl"] = (ratio - 1 - log_ratio).mean()
            means["clipfrac"] = ((ratio - 1).abs() > args.clip_coef).float().mean()
        return loss, {name: x.detach() for name, x in means.items()}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """One step of Adam, on the minibatches of all processes. Whatever this returns is logged, as its mean."""
        self.optimizer.zero_grad()
        loss, metrics = self.loss(batch, batch._replace(advantage=joined(batch.advantage)))
        loss.backward()
        average(self.online, metrics)
        nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], self.args.max_grad_norm)
        self.optimizer.step()
        return metrics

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


def gae(reward: Any, value: Any, next_value: Any, terminated: Any, truncated: Any, gamma: float, lam: float) -> Any:
    """Advantages [T, E]. `next_value` is of each step's true successor: a truncated step bootstraps from it."""
    assert reward.shape == value.shape == next_value.shape == terminated.shape == truncated.shape, reward.shape
    advantage = reward + gamma * next_value * ~terminated - value
    carry = gamma * lam * ~(terminated | truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += carry[t] * advantage[t + 1]
    return advantage


def standardize(advantage: Tensor, among: Tensor) -> Tensor:
    return (advantage - among.mean()) / (among.std() + 1e-8)


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Minus equation 7 of the paper, for each row: [B]."""
    assert ratio.shape == advantage.shape, (ratio.shape, advantage.shape)
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def value_loss(value: Tensor, old_value: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Half the mean squared error. With `clip`, a value that has moved that far from the old one gains no more."""
    assert value.shape == old_value.shape == returns.shape, (value.shape, old_value.shape, returns.shape)
    error = (value - returns) ** 2
    if clip is not None:
        error = torch.maximum(error, (old_value + (value - old_value).clamp(-clip, clip) - returns) ** 2)
    return error.mean() / 2


class ActorCritic(nn.Module):
    """Observations and actions to the actions' log-probabilities [B], the mean entropy, and the values [B]."""

    def __init__(self, args: Args, obs_size: int, actions: Any):
        super().__init__()
        self.obs_size = obs_size
        self.normalizer = Normalizer(obs_size, args.device) if args.normalize_obs else nn.Identity()
        self.head = Gaussian(actions) if isinstance(actions, gym.spaces.Box) else Categorical(actions)
        self.actor, self.critic = MLP(args, obs_size, gym.spaces.flatdim(actions), 0.01), MLP(args, obs_size, 1, 1)
        self.start_within_bounds(margin=1)

    def start_within_bounds(self, margin: float) -> None:
        """An action that lacks a bound is not scaled. Beyond its other bound, all draws would be clipped alike."""
        if isinstance(self.head, Gaussian):
            low, high, bias = self.head.space.low.ravel(), self.head.space.high.ravel(), self.actor.output.bias.data
            inside = bias.cpu().numpy().clip(low + margin, high - margin)
            bias.copy_(torch.tensor(np.where(bounded(self.head.space).ravel(), bias.cpu(), inside)))

    def inputs(self, obs: Tensor) -> Tensor:
        return self.normalizer(obs[:, : self.obs_size])

    def outputs(self, obs: Tensor, inputs: Tensor) -> Tensor:
        """Means or logits [B, A]. A mask's illegal actions sink; minus infinity would give NaNs in the entropy."""
        outputs = self.actor(inputs)
        return outputs.where(obs[:, self.obs_size :] > 0, -1e20) if obs.shape[1] > self.obs_size else outputs

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.inputs(obs)
        return *self.head(self.outputs(obs, inputs), action), self.critic(inputs).squeeze(1)


class Gaussian(nn.Module):
    """For a Box: independent normal numbers, whose deviations do not depend on the observation."""

    def __init__(self, space: gym.spaces.Box):
        super().__init__()
        self.space, self.parts = space, math.prod(space.shape)
        self.log_std = nn.Parameter(torch.zeros(self.parts))

    def choose(self, mean: Tensor, explore: bool) -> Tensor:
        return mean.addcmul(torch.randn_like(mean), self.log_std.exp()) if explore else mean

    def forward(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_peak = -self.parts * math.log(2 * math.pi) / 2 - self.log_std.sum()  # the log-density at the mean
        squares = ((action - mean) / self.log_std.exp()).square().sum(1)
        return log_peak - squares / 2, self.parts / 2 - log_peak


class Categorical(nn.Module):
    """For Discrete and MultiDiscrete: an independent choice for each part of the action."""

    def __init__(self, space: gym.Space):
        super().__init__()
        self.sizes = choices(space)
        self.parts = len(self.sizes)

    def choose(self, logits: Tensor, explore: bool) -> Tensor:
        if explore:  # the largest logit after Gumbel noise is a draw from their softmax
            logits = logits - (-torch.rand_like(logits).clamp(min=1e-20).log()).log()
        return torch.stack([part.argmax(1) for part in logits.split(self.sizes, 1)], 1)

    def forward(self, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        parts = [part.log_softmax(1) for part in logits.split(self.sizes, 1)]
        taken = [part.gather(1, action[:, i, None].long()) for i, part in enumerate(parts)]
        log_probs = torch.cat(parts, 1)
        return torch.cat(taken, 1).sum(1), -(log_probs.exp() * log_probs).sum(1).mean()


class MLP(nn.Module):
    """Hidden layers, which alone may run in bf16, and a linear output whose first weights have the size `gain`."""

    def __init__(self, args: Args, width: int, outputs: int, gain: float):
        super().__init__()
        self.bf16 = args.precision == "bf16"
        self.hidden: Any = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([width, *args.hidden_sizes]))
        self.output = nn.Linear([width, *args.hidden_sizes][-1], outputs)
        for layer in [*self.hidden, self.output]:
            nn.init.orthogonal_(layer.weight, gain if layer is self.output else math.sqrt(2))
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False) if self.bf16 else nullcontext():
            for layer in self.hidden:
                x = layer(x).tanh()
        return self.output(x.float())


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
class Rollout:
    """T steps of E environments. They wait in main memory, and go to the device as a batch when all are in."""

    def __init__(self, args: Args, row_size: int, agent: Agent, dtype: Any = np.float32):
        rows, parts = args.num_steps * args.num_envs, agent.online.head.parts
        if rows < 2 * args.num_minibatches:
            raise UsageError(f"--num-minibatches must be at most half of {rows} steps")
        self.filled, self.gib = 0, np.dtype(dtype).itemsize * rows * (3 * row_size + 2 * parts) / 2**30
        self.device = buffer_device(self.gib, torch.device("cpu"), "lower --num-steps or --num-envs")
        shapes: Any = [row_size], [parts], [], [row_size], [], []
        self.steps = Transition(*(np.zeros((args.num_steps, args.num_envs, *shape), dtype) for shape in shapes))
        self.discounted = np.zeros(args.num_envs)  # each episode's sum of rewards so far

    def add(self, transition: Transition) -> None:
        for column, values in zip(self.steps, transition, strict=True):
            column[self.filled] = values
        self.filled += 1

    @torch.no_grad()
    def drain(self, agent: Agent) -> Batch:
        """Empty a full rollout into a batch."""
        args, net, t, self.filled = agent.args, agent.online, self.steps, 0
        for x, standardised in (t.obs, args.normalize_obs), (t.reward, args.normalize_reward):
            if standardised and (span := np.ptp(x, axis=(0, 1)).max()) > 1e15:  # it would flatten all other values
                raise UsageError(f"a change of {span:.1e} is too large for an observation or a reward; clip it")
        obs, action, next_obs = (torch.tensor(x, device=agent.device).flatten(0, 1) for x in (*t[:2], t.next_obs))
        value, next_value = (net.critic(net.inputs(x)).cpu().numpy().reshape(t.reward.shape) for x in (obs, next_obs))
        reward = self.scaled_rewards(agent, t) if args.normalize_reward else t.reward
        advantage = gae(reward, value, next_value, t.terminated > 0, t.truncated > 0, args.gamma, args.gae_lambda)
        value, advantage = (torch.tensor(x, device=agent.device).flatten().float() for x in (value, advantage))
        return Batch(obs, action.float(), net(obs, action.float())[0], value, advantage)

    def scaled_rewards(self, agent: Agent, t: Transition) -> np.ndarray:
        sums, going_on = np.zeros_like(t.reward), t.terminated + t.truncated == 0
        for i, reward in enumerate(t.reward):
            sums[i] = agent.args.gamma * self.discounted + reward
            self.discounted = sums[i] * going_on[i]
        agent.returns.observe(joined(torch.from_numpy(sums).view(-1, 1).to(agent.device)))
        least = (agent.returns.mean / 5) ** 2  # or rewards that are large and alike would all clip to the same number
        return (t.reward / np.sqrt(agent.returns.variance.maximum(least).cpu().numpy() + 1e-36)).clip(-10, 10)

    def state_dict(self) -> dict[str, Any]:
        steps = [torch.tensor(column[: self.filled]) for column in self.steps]
        return {"steps": steps, "discounted": self.discounted.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.filled = 0 if state.get("lost") else len(state["steps"][0])  # release 0.2.0 left blank rows for lost steps
        for column, saved in zip(self.steps, state["steps"], strict=True):
            column[:] = 1  # this stays in a mask that release 0.2.0 did not obey
            column[tuple(map(slice, saved.shape))] = saved.numpy()
        if self.filled:
            self.discounted = np.array(state["discounted"])
            self.steps.truncated[self.filled - 1] = True  # a resumed run starts new episodes


# ---- Environment ----
class Transition(NamedTuple):
    obs: np.ndarray  # [E, F]
    action: np.ndarray  # [E, D], as the policy drew it
    reward: np.ndarray
    next_obs: np.ndarray  # the true successor, also where the environment was then reset
    terminated: np.ndarray
    truncated: np.ndarray


def make_control_task(args: Args, masked: bool = False, **kwargs: Any) -> Checked:
    """One environment. Add your own wrappers here, before `Checked`."""
    env = gym.make(args.env_id, **args.env_kwargs | kwargs)
    continuous = isinstance(space := env.action_space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)
    if not continuous and not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        raise UsageError(f"{args.env_id} has the actions {space}; give it a Box of floats, Discrete or MultiDiscrete")
    conform(env.observation_space, env.observation_space)  # raises at a part that cannot be flattened
    return Checked(env, args.action_masks and not continuous, masked)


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
    """1 for each choice that `mask` allows, part after part. Without a mask, or at the episode's end, all are legal."""
    sizes = choices(space)
    if mask is None or ended:
        return np.ones(sum(sizes), np.int8)
    legal = conform(gym.spaces.MultiBinary(sum(sizes)), np.concatenate(tree_leaves(mask), axis=None), "action mask")
    if not all(part.any() for part in np.split(legal, np.cumsum(sizes)[:-1])):
        raise UsageError("the action mask allows nothing, but the episode has not ended")
    return legal


def bounded(box: gym.spaces.Box) -> np.ndarray:
    return np.maximum(-box.low, box.high) < np.float64(1e30)  # the largest float32 often stands for infinity


def choices(space: Any) -> list[int]:
    return np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec).tolist()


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
    """E environments that start their next episode as soon as one ends. Observations are rows, and actions too."""

    def __init__(self, args: Args, eval_cap: int = 0):
        """In evaluation, a task with no time limit of its own is cut at `eval_cap` steps."""
        sys.path.append(os.getcwd())  # a module:Id may name a file in the working folder
        try:
            env: Any = make_control_task(args)
        except (gym.error.Error, ModuleNotFoundError) as error:  # an unknown id, or a missing package
            raise UsageError(error) from error
        with env:
            env.reset()  # only that shows whether it has masks
        extra = all(map(util.find_spec, ["imageio", "imageio_ffmpeg", "pygame"]))
        if args.capture_video and not (extra and "rgb_array" in env.metadata.get("render_modes", [])):
            raise UsageError("--capture-video needs a task that renders, and `pip install imageio[ffmpeg] pygame-ce`")
        self.cap = 0 if env.spec.max_episode_steps else eval_cap
        options: Any = {"max_episode_steps": self.cap} if self.cap else {}
        options |= {"render_mode": "rgb_array"} if eval_cap and args.capture_video else {}
        self.space, self.actions, self.masked = env.observation_space, env.action_space, env.mask is not None
        self.make = partial(make_control_task, args, self.masked, **options)
        self.obs_size = gym.spaces.flatdim(self.space)
        self.dtype = row_dtype(args, self.space)
        self.row_size = self.obs_size + self.masked * gym.spaces.flatdim(self.actions)
        self.spaces = {"observations": self.space, "actions": self.actions, "use of masks": self.masked}
        self.protocol = {"obs_size": self.obs_size, "actions": as_text(self.actions), "action_masks": self.masked}
        if isinstance(self.actions, gym.spaces.Box):
            box = self.actions
            low, high = np.where(bounded(box), box.low.astype(float), -1), np.where(bounded(box), box.high, 1)
            self.middle, self.reach = (low + high) / 2, (high - low) / 2

    def row(self, obs: Any, legal: Any) -> np.ndarray:
        numbers: Any = gym.spaces.flatten(self.space, obs)
        return np.concatenate([numbers, legal], dtype=self.dtype)

    def encode(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """One observation of the task, as a batch for the network."""
        if self.masked and action_mask is None and (action_mask := mask_in(observation)) is None:
            raise UsageError("this task has action masks: call policy(observation, action_mask)")
        legal: Any = [] if action_mask is None else legal_actions(self.actions, action_mask)
        return self.row(conform(self.space, observation), legal)[None]

    def decode(self, action: np.ndarray) -> Any:
        """For the task. In a Box, -1 and 1 stand for the bounds; a number that lacks one of them is not scaled."""
        space = self.actions
        if isinstance(space, gym.spaces.Box):
            action = self.middle + self.reach * action.reshape(space.shape)
            return action.clip(space.low, space.high).astype(space.dtype)
        return (space.start + action.reshape(space.shape)).astype(space.dtype)

    def start(self, seeds: np.ndarray) -> ExitStack:
        with ExitStack() as opened:
            self.tasks = [opened.enter_context(self.make()) for _ in seeds]
            first = [task.reset(seed=seed)[0] for task, seed in zip(self.tasks, seeds.tolist(), strict=True)]
            self.obs = np.array([self.row(obs, task.legal) for obs, task in zip(first, self.tasks, strict=True)])
            self.scores, self.lengths = [0.0] * len(seeds), [0] * len(seeds)
            self.vector = opened.pop_all()
        return self.vector

    def step(self, action: np.ndarray) -> tuple[Transition, list[tuple[int, float, int]]]:
        """Also returns (environment, score, length) for each episode that ended."""
        before, self.obs, results, episodes = self.obs, np.empty_like(self.obs), [], []
        for i, task in enumerate(self.tasks):  # Gymnasium's vector environments cost as much as a MuJoCo step
            obs, reward, terminated, truncated, _ = task.step(self.decode(action[i]))
            self.obs[i] = next_obs = self.row(obs, task.legal)
            results.append((reward, next_obs, terminated, truncated))
            self.scores[i] += reward
            self.lengths[i] += 1
            if terminated or truncated:
                episodes.append((i, self.scores[i], self.lengths[i]))
                self.obs[i] = self.row(task.reset()[0], task.legal)
                self.scores[i], self.lengths[i] = 0.0, 0
        return Transition(before, action, *map(np.array, zip(*results, strict=True))), episodes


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
        if args.eval_sample:  # with draws of its own, which leave training's as they are
            cards = [] if agent.device.type == "cpu" else [agent.device]
            exits.enter_context(torch.random.fork_rng(cards, device_type=agent.device.type))
            torch.manual_seed(seeds[0])
        while quota.any():
            stop()
            bar.update(len(returns) - bar.n)  # with miniters=0, its clock runs between the ends of episodes too
            for i in np.flatnonzero(quota).tolist() if args.capture_video else []:
                if envs.lengths[i] == 0:
                    film[i].close()
                    (path := folder / f"videos/step{step}-{i}-{time.time_ns()}.mp4").parent.mkdir(exist_ok=True)
                    film[i] = exits.enter_context(import_module("imageio").get_writer(path, fps=30, macro_block_size=2))
                film[i].append_data(envs.tasks[i].render())
            for i, score, length in envs.step(agent.play(envs.obs, args.eval_sample))[1]:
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
    agent = Agent(args, envs.obs_size, envs.actions, torch.device(name))
    return compiled(agent) if args.compile else agent


def compiled(agent: Any) -> Agent:
    def check(optimizer: Any, *_: Any) -> None:  # or a backward() that follows a graph break is silently dropped
        if all(weight.grad is None for group in optimizer.param_groups for weight in group["params"]):
            raise UsageError("--compile lost a gradient at a graph break: a print() in a loss, or zero_grad() after it")

    for optimizer in (part for part in parts_of(agent).values() if isinstance(part, torch.optim.Optimizer)):
        optimizer.register_step_pre_hook(check)
    torch._dynamo.config.trace_autograd_ops = True  # so that a loss and its gradient compile together
    options: Any = {"cpp_wrapper": agent.device.type == "cpu" and WORLD == 1}  # it cannot call torch.distributed
    agent.update = torch.compile(agent.update, options=options)
    return agent


def join_processes(args: Args) -> Args:
    """Under torchrun, meet the other processes. Each has a GPU of its own, and all but the first another seed."""
    if WORLD > 1:
        gpus = torch.cuda.device_count() if args.device in ("auto", "cuda") else int(args.device.startswith("cuda"))
        if gpus:
            if (here := int(os.environ["LOCAL_WORLD_SIZE"])) > gpus:
                raise UsageError(f"{here} processes need a GPU each; --device {args.device} gives them {gpus}")
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=timedelta(minutes=30))
        atexit.register(dist.destroy_process_group)
    return replace(args, seed=int(env_seeds(args.seed, 0, WORLD)[RANK])) if RANK else args


def joined(x: Tensor) -> Tensor:
    """The rows of all torchrun's processes, each of which must call this at the same point."""
    if WORLD == 1:
        return x
    dist.all_gather(parts := [x.new_empty(x.shape) for _ in range(WORLD)], x.contiguous())
    return torch.cat(parts)


def average(network: nn.Module, metrics: dict[str, Tensor]) -> None:
    """Replace the network's gradients, and the metrics, with their means over torchrun's processes."""
    if WORLD > 1:
        for x in [*(weight.grad for weight in network.parameters() if weight.grad is not None), *metrics.values()]:
            dist.all_reduce(x.div_(WORLD))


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

    def __init__(self, args: Args, envs: Environments, agent: Any, buffer: Any):
        super().__init__()
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 10**6}")
        self.dir, self.rng = Path(args.resume or args.run_dir or f"runs/{name}"), np.random.default_rng(args.seed)
        self.args, self.envs, self.agent, self.buffer = args, envs, agent, buffer
        self.id, self.planned, self.seconds = os.urandom(16).hex(), args.total_timesteps, 0.0
        self.result, self.idle = dict[str, Any](), False  # what a finished run left; a resume may have nothing to add
        self.step = self.updates = self.evaluated = self.longest = 0  # `longest` is an episode's length
        self.returns, self.signals, self.columns = list[float](), list[int](), dict[str, list[str]]()
        self.totals, self.counts = defaultdict[str, Any](int), Counter[str]()  # of metrics since the last log row
        self.ended = list[tuple[int, float, int]]()  # episodes that wait to be reported
        with ExitStack() as exits:
            lock: Any = nullcontext() if RANK else filelock.FileLock(self.dir / ".lock", blocking=False)
            if args.resume:
                exits.enter_context(lock)
                self.restore()
                if self.idle:
                    return
            elif args.init_from is not None and RANK == 0:
                init_from(agent, Path(args.init_from))
            exits.enter_context(envs.start(env_seeds(args.seed, self.step, args.num_envs)))
            if RANK == 0:
                self.open_folder(lock, exits)
            else:  # a resume has brought the first process's generators
                self.rng = np.random.default_rng([args.seed, self.step])
                torch.manual_seed(self.rng.integers(2**31))
            for x in networks_of(agent).state_dict().values() if WORLD > 1 else []:
                dist.broadcast(x, 0)
            hangup = os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # nohup ignores it
            with suppress(ValueError):  # only the main thread can have handlers
                for number in [signal.SIGINT, signal.SIGTERM] + ([signal.SIGHUP] if hangup else []):
                    exits.callback(signal.signal, number, signal.signal(number, self.note_signal))
            exits.push(self.suspend)
            self.push(exits.pop_all())
        agent.act, agent.update = graphed(agent.act, agent, agent.device), graphed(agent.update, agent, agent.device)
        self.began = self.reported = self.step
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

    def record_step(self, episodes: list[tuple[int, float, int]], **schedules: Any) -> None:
        """Under torchrun, the processes pool their episodes and stop signals after each rollout."""
        first = self.step - (WORLD - RANK) * self.args.num_envs + 1  # the step that environment 0 took
        self.ended += [(first + i, score, length) for i, score, length in episodes]
        pooled = [(self.ended, self.signals)] * WORLD
        if WORLD > 1:
            if self.buffer.filled and self.step < self.args.total_timesteps:
                return
            dist.all_gather_object(pooled, pooled[0])
        episodes, self.ended = sorted(episode for ended, _ in pooled for episode in ended), []
        if RANK == 0:
            self.report(episodes, schedules)
        else:
            self.returns = [*self.returns, *(score for _, score, _ in episodes)][-10:]
        for _, signals in pooled:
            if signals:
                sys.exit(128 + signals[0])

    def report(self, episodes: list[tuple[int, float, int]], schedules: dict[str, Any]) -> None:
        """Log, evaluate and save, as far as these have fallen due. An episode is its last step, score and length."""
        args, steps, self.reported = self.args, self.step - self.reported, self.step
        self.seconds = time.perf_counter() - self.clock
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
            self.clock, self.evaluated = time.perf_counter() - self.seconds, self.step  # evaluation is off the clock
        if self.step % args.checkpoint_frequency < steps or self.finished():
            self.checkpoint()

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
        if kind and RANK == 0:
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
        replay = load(path, replay=True) if (path := self.dir / "replay.pt").exists() else {}
        if replay and (replay["id"] != self.id or replay["step"] > self.step):
            raise UsageError(f"{path} is from another run; move it away")
        if replay.get("step") == self.step:
            self.buffer.load_state_dict(replay)
        elif not self.finished():
            print(f"No saved replay of step {self.step}: a whole new rollout begins.")

    def finish(self) -> dict[str, Any]:
        if RANK:
            sys.exit()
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
    if "refill_step" in saved["counters"]:  # only release 0.2.0 saved that
        split_moments(saved["agent"]["optimizer"]["state"], list(agent.online.parameters()))
    if any(x.dtype == torch.float32 for name, x in saved["agent"]["online"].items() if name == "normalizer.mean"):
        agent.online.normalizer.float()  # it must go on rounding as it did in training
    own, theirs = agent.state_dict(), saved["agent"]
    if odd := [name for name in own.keys() ^ theirs.keys() if name in own or isinstance(theirs[name], dict)]:
        raise UsageError(f"only one of Agent and {path} has {odd}; use the run's script.py, or --init-from")
    agent.load_state_dict(saved["agent"])
    return saved


def evaluate_saved(args: Args, envs: Environments, agent: Agent, path: Path) -> dict[str, Any]:
    counters, folder = load_agent(envs, agent, path)["counters"], path if path.is_dir() else path.parent
    return summary(counters) | evaluate(args, agent, folder, counters["step"], counters["longest"])


def split_moments(state: dict[int, Any], weights: list[Tensor]) -> None:
    """Release 0.2.0 saved Adam's moments for all weights as one vector."""
    flat, sizes = state.get(0, {}), [x.numel() for x in weights]
    for i, weight in enumerate(weights if flat else []):
        state[i] = {name: x.split(sizes)[i].view_as(weight) if x.ndim else x.clone() for name, x in flat.items()}


def init_from(agent: Agent, path: Path) -> None:
    """Give `agent` each layer of a saved one that has the same name and shapes. The optimisers stay fresh."""
    saved, parts = load(path), [name for name, part in parts_of(agent).items() if isinstance(part, nn.Module)]
    parts.remove("returns")  # the scale of rewards is the new task's
    own = {f"{part}.{name}": x for part in parts for name, x in agent.state_dict()[part].items()}
    theirs = {f"{part}.{name}": x for part in parts for name, x in saved["agent"].get(part, {}).items()}
    layer = {name: re.sub(r"\.(weight\w*|bias\w*|count|mean|variance)$", "", name) for name in own | theirs}
    fresh = {layer[name] for name in own if name not in theirs or theirs[name].shape != own[name].shape}
    for name in own:
        if layer[name] not in fresh:
            own[name].copy_(theirs[name])
    agent.online.start_within_bounds(margin=0)
    if isinstance(agent.online.normalizer, Normalizer) and agent.online.normalizer.count:
        refit(agent.online.normalizer, agent)
    for title, layers in {"left fresh": fresh, "had no place for": {layer[x] for x in theirs.keys() - own}}.items():
        names = sorted(name.removeprefix("online.") for name in layers)
        print(f"--init-from {title}: {', '.join(names) or 'nothing'}")


def refit(normalizer: Normalizer, agent: Agent) -> None:
    """Renew the statistics that would hide an input in a short play. The weights depend on the rest, which stay."""
    envs, fresh = Environments(agent.args), Normalizer(len(normalizer.mean), agent.args.device).to(agent.device)
    with envs.start(env_seeds(agent.args.seed, 0, 1)):
        seen = [envs.step(agent.play(envs.obs))[0].obs[0] for _ in range(500)]
        seen += [envs.row(task.reset()[0], task.legal) for task in envs.tasks * 50]  # some vary only by episode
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
        self.agent = Agent(args, envs.obs_size, envs.actions, torch.device("cpu"))
        load_agent(envs, self.agent, Path(run_dir))
        networks_of(self.agent).eval()

    def reset(self) -> None:
        """Start an episode. This agent has nothing to forget."""

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: Any = None, sample: bool = False) -> Any:
        return self.envs.decode(self.agent.play(self.envs.encode(observation, action_mask), sample)[0])


def number(kind: type, rule: str, holds: Callable[[float], bool]) -> Any:
    def parse(words: list[str]) -> Any:
        if not np.isfinite(value := float(words[0])) or kind(value) != value or not holds(value):
            raise ValueError(f"{words[0]} is not {rule}")
        return kind(value)  # so that 1e6 is a whole number

    return Spec(1, kind.__name__.upper(), parse, lambda x: isinstance(x, int | float), lambda x: [str(x)])


FORMAT: dict[str, Any] = {"algorithm": Args.algorithm, "format_version": 2}
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # torchrun sets them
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
    for idle, when, flags in [
        (args.update_epochs == 1, "with --update-epochs 1", "target-kl"),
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
