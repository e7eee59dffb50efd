"""Updates against sb3-contrib's QR-DQN and PyTorch's Muon, from the same weights and batches."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import CPU
from qrdqn_atari import (
    PRESETS,
    Agent,
    Args,
    Environments,
    env_protocol,
    env_seeds,
    epsilon_greedy,
    make_buffer,
    muon_step,
)
from sb3_contrib import QRDQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples


def real_batches(args, count):
    """A new agent, and batches from random play."""
    protocol, rng = env_protocol(args), np.random.default_rng(0)
    agent = Agent(args, protocol["obs_shape"], protocol["num_actions"], CPU)
    envs, (buffer, _) = Environments(args, protocol, env_seeds(0, 0, args.num_envs)), make_buffer(args, protocol, CPU)
    for _ in range(args.buffer_size // args.num_envs):
        envs.send(epsilon_greedy(agent, envs.obs, 1.0, rng))
        buffer.add(envs.recv()[0])
    envs.close()
    return agent, [buffer.sample(args.batch_size, 1, args.gamma) for _ in range(count)]


def in_peer_layout(network, num_quantiles):
    """Our weights as sb3-contrib orders them: features by channel first, and outputs by quantile first."""
    weights = [x.detach() for x in network.parameters()]
    if weights[0].ndim == 4:
        weights[6] = weights[6].unflatten(1, (7, 7, 64)).permute(0, 3, 1, 2).flatten(1)
    weights[-2:] = [x.unflatten(0, (-1, num_quantiles)).transpose(0, 1).flatten(0, 1) for x in weights[-2:]]
    return weights


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


@pytest.mark.parametrize("atari", [True, False], ids=["breakout", "cartpole"])
def test_twenty_updates_in_lockstep(atari):
    args = Args(env_id="BreakoutNoFrameskip-v4") if atari else PRESETS["classic"]
    agent, batches = real_batches(replace(args, buffer_size=800, threads=1), 20)
    assert any((batch.discount == 0).any() for batch in batches) and any(batch.reward.any() for batch in batches)
    env = gym.make("CartPole-v1")
    if atari:
        env.observation_space, env.action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(4)
        peer = QRDQN("CnnPolicy", env, buffer_size=1, device="cpu")  # its defaults are the reference settings
    else:
        shape = {"net_arch": [256, 256], "n_quantiles": 10}
        peer = QRDQN("MlpPolicy", env, 2.3e-3, buffer_size=1, policy_kwargs=shape, device="cpu")
    peer.set_logger(Logger(None, []))
    start = flat(in_peer_layout(agent.online, args.num_quantiles))
    for network in (peer.quantile_net, peer.quantile_net_target):
        torch.nn.utils.vector_to_parameters(start.clone(), network.parameters())

    for i, b in enumerate(batches):
        columns = b.action[:, None], b.next_obs.squeeze(1), (b.discount == 0).float()[:, None], b.reward[:, None]
        samples = ReplayBufferSamples(b.obs.squeeze(1), *columns)
        peer.replay_buffer.sample = lambda *_, samples=samples, **__: samples
        peer.train(1, args.batch_size)
        assert agent.update(b)["td_loss"].item() == pytest.approx(peer.logger.name_to_value["train/loss"], rel=1e-4)
        if i == 9:
            agent.sync_target()
            peer.quantile_net_target.load_state_dict(peer.quantile_net.state_dict())
    ours, theirs = flat(in_peer_layout(agent.online, args.num_quantiles)), flat(peer.quantile_net.parameters())
    assert (ours - theirs).norm() < 2e-3 * (theirs - start).norm()


@pytest.mark.parametrize("preset", ["reference", "fast"])
def test_bf16_gradients_stay_close_to_fp32(preset):
    args = replace(PRESETS[preset], buffer_size=1600, batch_size=16, threads=1)
    exact, (batch,) = real_batches(args, 1)
    if args.center_frames:
        exact.center_frames(batch.next_obs)
    rounded = Agent(replace(args, precision="bf16"), batch.obs.shape[1:], 6, CPU)
    rounded.load_state_dict(exact.state_dict())
    for agent in (exact, rounded):
        agent.update(batch)
    full, half = (flat(p.grad for p in agent.online.parameters()) for agent in (exact, rounded))
    assert 0 < (full - half).norm() < 0.1 * full.norm()
    assert {p.dtype for p in rounded.online.parameters()} == {torch.float32}


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (6, 5, 2, 2)])
def test_muon_steps_equal_pytorchs(shape):
    """To 3%: PyTorch iterates in bf16."""
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    ours, momentum = (torch.zeros(shape).contiguous(memory_format=layout) for _ in range(2))
    theirs = ours.flatten(1).clone()
    peer = torch.optim.Muon([theirs], 0.01, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(10):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.flatten(1).clone()
        muon_step(ours, momentum, torch.tensor(0.01))
        peer.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * theirs.norm()


def test_each_weight_has_exactly_one_optimiser():
    agent = Agent(PRESETS["fast"], [4, 64, 64], 6, CPU)
    owned = [*agent.momenta, *agent.optimizer.param_groups[0]["params"]]
    assert sorted(map(id, owned)) == sorted(map(id, agent.online.parameters()))
    assert [w.ndim for w in agent.momenta] == [4, 4, 4, 2]
