"""Updates against Stable-Baselines3 and sb3-contrib, from the same weights and batches."""

import shlex
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import CPU, assert_same_ppo_metrics, is_dqn, started
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples, RolloutBufferSamples
from torch.nn.utils import vector_to_parameters

TASKS = {"breakout": "--env-id BreakoutNoFrameskip-v4", "cartpole": "--preset classic"}


def real_batches(script, flags, count, steps=100):
    """A new agent, and batches of 32 from its random play in 8 environments."""
    args = script.parse_args(shlex.split(f"{flags} --threads 1 --precision fp32 --num-envs 8"))
    envs, rng = started(script, args, script.env_seeds(0, 0, 8)), np.random.default_rng(0)
    agent = script.Agent(args, envs.obs_shape, envs.num_actions, CPU)
    if is_dqn(script):
        buffer = script.ReplayBuffer(replace(args, buffer_size=800), envs.obs_shape, envs.dtype, CPU)
        for _ in range(steps):
            buffer.add(envs.step(script.epsilon_greedy(agent, envs, 1.0, rng))[0])
        return agent, [buffer.sample(32, 1, args.gamma) for _ in range(count)]
    rollout = script.Rollout(replace(args, num_steps=steps), envs.obs_shape, envs.dtype, CPU)
    for _ in range(steps):
        action, log_prob, value = agent.sample(envs.obs, rng)
        rollout.add(envs.step(action)[0], log_prob, value, np.ones(8))
    batch = rollout.drain(agent)
    return agent, [script.Batch(*(x[rows] for x in batch)) for rows in torch.randint(8 * steps, (count, 32))]


def peer_env(task):
    env = gym.make("CartPole-v1")
    if task == "breakout":
        env.observation_space, env.action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(4)
    return env


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


def in_peer_layout(network):
    """Our weights as the peers order them: features by channel first, and outputs by quantile first."""
    weights = [x.detach() for x in network.parameters()]
    if weights[0].ndim == 4:
        weights[6] = weights[6].unflatten(1, (7, 7, 64)).permute(0, 3, 1, 2).flatten(1)
    if hasattr(network, "num_quantiles"):
        weights[-2:] = [x.unflatten(0, (-1, network.num_quantiles)).transpose(0, 1).flatten(0, 1) for x in weights[-2:]]
    return flat(weights)


def assert_same_move(agent, peer_network, start):
    theirs = flat(peer_network.parameters())
    assert (in_peer_layout(agent.online) - theirs).norm() < 2e-3 * (theirs - start).norm()


@pytest.mark.scripts("dqn_atari", "qrdqn_atari")
@pytest.mark.parametrize("task", TASKS)
def test_twenty_value_updates_in_lockstep(script, task):
    """On Breakout the peers keep their defaults, the reference settings. DQN's clip is set so that it acts."""
    dqn = script.__name__ == "dqn_atari"
    agent, batches = real_batches(script, TASKS[task] + " --huber --max-grad-norm 0.1" * dqn, 20)
    assert any((batch.discount == 0).any() for batch in batches) and any(batch.reward.any() for batch in batches)
    options = {"policy": "CnnPolicy"}
    if task == "cartpole":
        shape = {"net_arch": [256, 256]} | ({} if dqn else {"n_quantiles": 10})
        options = {"policy": "MlpPolicy", "learning_rate": 2.3e-3, "batch_size": 64, "policy_kwargs": shape}
    options |= {"env": peer_env(task), "buffer_size": 1, "device": "cpu"}
    peer = DQN(**options, max_grad_norm=0.1) if dqn else QRDQN(**options)
    online, target = (peer.q_net, peer.q_net_target) if dqn else (peer.quantile_net, peer.quantile_net_target)
    peer.set_logger(Logger(None, []))
    start = in_peer_layout(agent.online)
    for network in (online, target):
        vector_to_parameters(start.clone(), network.parameters())

    for i, b in enumerate(batches):
        columns = b.action[:, None], b.next_obs.squeeze(1), (b.discount == 0).float()[:, None], b.reward[:, None]
        samples = ReplayBufferSamples(b.obs.squeeze(1), *columns)
        peer.replay_buffer.sample = lambda *_, samples=samples, **__: samples
        peer.train(1, 32)
        assert agent.update(b)["td_loss"].item() == pytest.approx(peer.logger.name_to_value["train/loss"], rel=1e-4)
        if i == 9:
            agent.sync_target()
            target.load_state_dict(online.state_dict())
    assert_same_move(agent, online, start)


@pytest.mark.scripts("ppo_atari")
@pytest.mark.parametrize("task", TASKS)
def test_twenty_ppo_updates_in_lockstep(script, task):
    """The peer's value loss lacks our factor of a half, so it gets half the coefficient."""
    flags = "--no-clip-vloss --learning-rate 2.5e-4 --clip-coef 0.01 --ent-coef 0.01"
    agent, batches = real_batches(script, f"{TASKS[task]} {flags}", 20)
    policy, shape = ("CnnPolicy", {}) if task == "breakout" else ("MlpPolicy", {"activation_fn": torch.nn.ReLU})
    options = {"n_epochs": 1, "clip_range": 0.01, "ent_coef": 0.01, "vf_coef": 0.25, "policy_kwargs": shape}
    peer = PPO(policy, peer_env(task), 2.5e-4, n_steps=64, device="cpu", **options)
    peer.set_logger(Logger(None, []))
    start, clipped = in_peer_layout(agent.online), 0
    vector_to_parameters(start.clone(), peer.policy.parameters())

    for b in batches:
        samples = RolloutBufferSamples(
            b.obs.squeeze(1), b.action, b.value, b.log_prob, b.advantage, b.value + b.advantage
        )
        peer.rollout_buffer.get = lambda _, samples=samples: [samples]
        peer.train()
        assert_same_ppo_metrics(ours := agent.update(b), peer)
        clipped += ours["clipfrac"]
    assert clipped > 0
    assert_same_move(agent, peer.policy, start)


@pytest.mark.parametrize(  # the three share the only part that runs in bf16
    ("script", "preset"),
    [("qrdqn_atari", "reference"), ("dqn_atari", "fast"), ("ppo_atari", "fast")],
    indirect=["script"],
)
def test_bf16_gradients_stay_close_to_fp32(script, preset):
    exact, (batch,) = real_batches(script, f"--preset {preset}", 1, steps=30)
    for module in (*exact.online.modules(), *getattr(exact, "target", exact.online).modules()):
        if isinstance(module, script.Encoder) and exact.args.center_frames:
            module.center(batch.obs)
    rounded = script.Agent(replace(exact.args, precision="bf16"), batch.obs.shape[1:], 6, CPU)
    rounded.load_state_dict(exact.state_dict())
    for agent in (exact, rounded):
        agent.update(batch)
    full, half = (flat(p.grad for p in agent.online.parameters()) for agent in (exact, rounded))
    assert 0 < (full - half).norm() < 0.1 * full.norm()
    assert {p.dtype for p in rounded.online.parameters()} == {torch.float32}
