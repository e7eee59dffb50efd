"""PPO for any action space: its distributions, running statistics and rollouts, by hand and beside the peer."""

import json
import shlex

import control_tasks
import gymnasium as gym
import numpy as np
import ppo_control
import pytest
import torch
from helpers import CPU, assert_same_ppo_metrics, checkpoint, counter, started, tiny
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from torch.nn.utils import parameters_to_vector, vector_to_parameters

pytestmark = pytest.mark.scripts("ppo_control")


def orders(**kwargs):
    return f"--env-id control_tasks:Orders-v0 --env-kwargs '{json.dumps(kwargs)}'"


def players(flags):
    args = ppo_control.parse_args(shlex.split(f"{flags} --num-envs 3 --num-steps 40 --num-minibatches 2"))
    envs = started(ppo_control, args, [1, 2, 3])
    agent = ppo_control.Agent(args, envs.obs_size, envs.actions, CPU)
    return envs, agent, ppo_control.Rollout(args, envs.row_size, agent, envs.dtype)


def collect(envs, agent, rollout):
    for _ in range(agent.args.num_steps):
        rollout.add(envs.step(agent.play(envs.obs, explore=True))[0])
    return rollout.drain(agent)


def test_the_defaults_are_cleanrls():
    expected = {"total_timesteps": 10**6, "learning_rate": 3e-4, "num_envs": 1, "num_steps": 2048, "anneal_lr": True}
    expected |= {"gamma": 0.99, "gae_lambda": 0.95, "num_minibatches": 32, "update_epochs": 10, "norm_adv": True}
    expected |= {"clip_coef": 0.2, "clip_vloss": True, "ent_coef": 0, "vf_coef": 0.5, "max_grad_norm": 0.5}
    expected |= {"adam_eps": 1e-5, "hidden_sizes": (64, 64), "normalize_obs": True, "normalize_reward": True}
    assert expected.items() <= vars(ppo_control.parse_args([])).items()


@pytest.mark.parametrize("kind", ["unit", "discrete", "multi"])
def test_twenty_control_updates_in_lockstep(kind):
    """The peer gets the normalised observations, and half the value's coefficient, as its loss lacks our half."""
    envs, agent, rollout = players(f"{orders(kind=kind)} --no-clip-vloss --clip-coef 0.01 --ent-coef 0.01")
    batch, net = collect(envs, agent, rollout), agent.online
    env = gym.make("CartPole-v1")
    env.observation_space = gym.spaces.Box(-10, 10, (4,))
    from_zero = {"discrete": gym.spaces.Discrete(3), "multi": gym.spaces.MultiDiscrete([2, 3, 4])}
    env.action_space = from_zero.get(kind, envs.actions)
    peer = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, clip_range=0.01, ent_coef=0.01, vf_coef=0.25, device="cpu")
    peer.set_logger(Logger(None, []))
    layers = [net.head, net.actor.hidden, net.critic.hidden, net.actor.output, net.critic.output]  # the peer's order
    weights = [x for layer in layers for x in layer.parameters()]
    start, clipped = parameters_to_vector(weights).detach(), 0
    vector_to_parameters(start.clone(), peer.policy.parameters())

    for rows in torch.randint(120, (20, 32)):
        b = ppo_control.Batch(*(x[rows] for x in batch))
        columns = net.inputs(b.obs), b.action, b.value, b.log_prob, b.advantage, b.value + b.advantage
        peer.rollout_buffer.get = lambda _, columns=columns: [RolloutBufferSamples(*columns)]
        peer.train()
        assert_same_ppo_metrics(ours := agent.update(b), peer)
        clipped += ours["clipfrac"]
    theirs = parameters_to_vector(peer.policy.parameters())
    assert clipped > 0 and (parameters_to_vector(weights) - theirs).norm() < 2e-3 * (theirs - start).norm()


def test_statistics_and_advantages_of_three_rollouts_equal_the_peers():
    """The values are those of the statistics that played, which a rollout moves only once it has been learnt from."""
    envs, agent, rollout = players(f"{orders()} --gamma 0.9")
    inputs, sums, discounted = RunningMeanStd(1e-12, (4,)), RunningMeanStd(1e-12), np.zeros(3)
    for _ in range(3):
        batch, t = collect(envs, agent, rollout), rollout.steps
        ended = t.terminated + t.truncated
        assert t.terminated.any() and t.truncated.any()
        both = torch.tensor((np.stack([t.obs, t.next_obs]) - inputs.mean) / np.sqrt(inputs.var)).float().clamp(-10, 10)
        agent.online.normalizer.observe(batch.obs)
        for step in range(40):
            inputs.update(t.obs[step].astype(float))
            discounted = 0.9 * discounted + t.reward[step]
            sums.update(discounted)
            discounted *= 1 - ended[step]
        np.testing.assert_allclose(agent.online.normalizer.mean, inputs.mean, 1e-5)
        np.testing.assert_allclose(agent.online.normalizer.variance, inputs.var, 1e-3)
        np.testing.assert_allclose(agent.returns.variance, sums.var, 1e-4)

        value, next_value = agent.online.critic(both).detach()[..., 0]
        peer = RolloutBuffer(40, envs.actions, envs.actions, "cpu", 0.95, 0.9, 3)
        peer.rewards = t.reward / np.sqrt(sums.var) + 0.9 * t.truncated * next_value.numpy()
        peer.values, peer.episode_starts = value.numpy(), np.roll(ended, 1, 0)
        peer.compute_returns_and_advantage(next_value[-1], ended[-1])
        np.testing.assert_allclose(batch.advantage, peer.advantages.flatten(), atol=1e-3)


def test_a_stored_log_probability_is_that_of_the_policy_that_acted(script, train, monkeypatch, spy):
    act, means, updates = script.Agent.act, {}, spy(script.Agent, "update")

    def noting(agent, obs, explore):
        agent.online.head.log_std.data.zero_()
        means[obs.sum().item()] = act(agent, obs)[0]
        return act(agent, obs, explore)

    monkeypatch.setattr(script.Agent, "act", noting)
    train(f"{tiny(script)} {orders()} --learning-rate 0.1 --total-timesteps 16")
    assert len(updates) == 4
    for _, batch in updates:
        mean = torch.stack([means[row.sum().item()] for row in batch.obs])
        torch.testing.assert_close(batch.log_prob, torch.distributions.Normal(mean, 1).log_prob(batch.action).sum(1))


def test_draws_follow_the_distributions():
    gaussian = ppo_control.Gaussian(gym.spaces.Box(-1, 1, (2,)))
    gaussian.log_std.data = torch.tensor([0.5, 3]).log()
    drawn = gaussian.choose(torch.tensor([[1.0, -2]]).expand(20_000, 2), explore=True).detach()
    assert [*drawn.mean(0), *drawn.std(0)] == pytest.approx([1, -2, 0.5, 3], rel=0.03)
    categorical, shares = ppo_control.Categorical(gym.spaces.MultiDiscrete([2, 3])), [0.2, 0.8, 0.6, 0.1, 0.3]
    logits = torch.tensor([shares]).log().expand(20_000, 5)
    counts = torch.cat([x.bincount() for x in categorical.choose(logits, explore=True).T])
    assert (counts / 20_000).tolist() == pytest.approx(shares, abs=0.01)
    assert categorical.choose(logits[:1], explore=False).tolist() == [[1, 0]]


def test_a_large_constant_input_becomes_zero_and_an_outlier_ten():
    normalizer = ppo_control.Normalizer(2)
    for _ in range(3):
        normalizer.observe(torch.stack([torch.full((2_047,), 10_000.1), torch.randn(2_047)], 1))
    assert normalizer(torch.tensor([10_000.1, -50])).tolist() == [0, -10]


def test_rewards_with_a_large_offset_stay_apart():
    _, agent, rollout = players(orders())
    steps = rollout.steps._replace(reward=np.float32(99 + 2 * (np.arange(120) % 2)).reshape(40, 3))
    steps.terminated[:] = True
    assert np.unique(rollout.scaled_rewards(agent, steps)) == pytest.approx([4.95, 5.05])


def test_a_huge_outlier_is_named_and_spoils_no_statistic(script, train):
    with pytest.raises(script.UsageError, match=r"1.0e\+20 is too large"):
        train(f"{counter(script, odd=[6, 1e20])} --total-timesteps 20 --run-dir run")
    assert checkpoint("run")["agent"]["returns"]["count"] == 4


def test_minus_one_and_one_are_the_bounds_where_there_are_both():
    envs, _, _ = players(orders(kind="amounts"))
    assert envs.decode(np.float32([0.5, 0.5, 7, 7])).tolist() == [[750, -5], [7, 7]]
    assert envs.decode(np.float32([-3, -3, -3, -3])).tolist() == [[0, -5], [0, -3]]


@pytest.mark.parametrize(("kind", "masks"), [("amounts", None), ("multi", None), ("multi", "tuple"), ("multi", "flat")])
def test_every_action_fits_its_space_and_mask(script, train, kind, masks):
    """The task checks each one."""
    control_tasks.Orders.taken.clear()
    train(f"{tiny(script)} {orders(kind=kind, masks=masks)} --total-timesteps 80 --eval-episodes 2")
    assert len(control_tasks.Orders.taken) == 80 + 14 and len({x.tobytes() for x in control_tasks.Orders.taken}) >= 8


def test_statistics_are_saved_and_stand_still_in_evaluation(script, train):
    flags = f"{tiny(script)} {orders()} --total-timesteps 80 --eval-episodes 3"
    results = [train(f"{flags} --run-dir {n} --eval-frequency {n}") for n in (0, 8)]
    plain, evaluated = (checkpoint(name)["agent"] for name in "08")
    torch.testing.assert_close([plain["online"], plain["returns"]], [evaluated["online"], evaluated["returns"]])
    assert plain["online"]["normalizer.count"] == plain["returns"]["count"] == 80
    assert train("--evaluate 0")["eval_returns"] == results[0]["eval_returns"]


def test_the_scale_of_observations_and_rewards_changes_nothing(script, train, monkeypatch):
    flags = f"--preset fast {orders(kind='discrete')} --total-timesteps 2048 --threads 1"
    plain, make = train(flags)["eval_mean"], script.gym.make

    def shrunk(*args, **kwargs):
        env = gym.wrappers.TransformReward(make(*args, **kwargs), lambda reward: reward / 1024)
        return gym.wrappers.TransformObservation(env, lambda obs: obs | {"price": obs["price"] * 64}, None)

    monkeypatch.setattr(script.gym, "make", shrunk)
    assert train(flags)["eval_mean"] * 1024 == plain == 7 * 53
