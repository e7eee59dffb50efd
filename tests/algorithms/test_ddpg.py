"""DDPG: its loss by hand and against Stable-Baselines3, its actions and noise, its replay, and what it learns."""

import copy
import shlex

import ddpg_continuous as ddpg
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import CPU, checkpoint, column, counter, started, tiny
from stable_baselines3 import DDPG, TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from toy_envs import Counter

pytestmark = pytest.mark.scripts("ddpg_continuous")
LOPSIDED = [[0, -3], [10, 1]]


def test_the_critics_loss_by_hand():
    q, no = tensor([1.0, 2, 3]), torch.zeros(3)
    assert ddpg.critic_loss(q, q, no, no, 0.9) == 0
    assert ddpg.critic_loss(q, q + 1, tensor([0.0, 1, 0]), tensor([10.0, 10, -2]), 0.5).item() == pytest.approx(37 / 3)
    with pytest.raises(AssertionError):
        ddpg.critic_loss(q[:, None], q, no, no, 0.9)


@pytest.mark.parametrize(("ending", "expected"), [("truncated", 10), ("terminated", 1)])
def test_a_time_limit_bootstraps_from_the_final_observation(script, train, spy, monkeypatch, ending, expected):
    q, errors = ddpg.ActorAndCritic.q, spy(torch.nn.functional, "mse_loss")
    monkeypatch.setattr(ddpg.ActorAndCritic, "q", lambda self, obs, action: 10 * obs[:, 1] + 0 * q(self, obs, action))
    train(
        f"{counter(script, length=1, ending=ending)} --gamma 0.9 --total-timesteps 4"
    )  # only a final step is worth 10
    assert errors[0][1].tolist() == pytest.approx([expected] * 4)


@pytest.mark.parametrize("num_envs", [1, 3])
def test_the_replay_holds_the_newest_real_transitions(script, train, spy, num_envs):
    adds, steps = spy(ddpg.FlatReplay, "add"), spy(Counter, "step")
    flags = f"--num-envs {num_envs} --total-timesteps {9 * num_envs} --buffer-size {7 * num_envs} --exploration-noise 2"
    train(f"{counter(script, rewards=[5, -3, 0.5])} {flags}")
    executed = iter(action.item() for _, action in steps)
    expected = [
        [episode, t, next(executed), [5, -3, 0.5][t], episode, t + 1, t == 2]
        for episode in (1, 2, 3)
        for t in range(3)
        for _ in range(num_envs)
    ]
    obs, action, reward, next_obs, terminated = adds[0][0].sample(2000, CPU)
    sampled = torch.column_stack([obs, action, reward, next_obs, terminated]).unique(dim=0)
    np.testing.assert_allclose(sampled, np.unique(expected[2 * num_envs :], axis=0), atol=1e-6)


def executed_actions(script, train, spy, monkeypatch, flags, **task):
    """[step, environment, dimension] under lopsided bounds, with an actor that always puts out zero."""
    steps = spy(Counter, "step")
    monkeypatch.setattr(ddpg.Agent, "act", lambda self, obs: torch.zeros(len(obs), 2))
    train(f"{counter(script, bounds=LOPSIDED, **task)} --num-envs 2 --train-frequency 1e6 {flags}")
    return np.array([action for _, action in steps]).reshape(-1, 2, 2)


def test_noise_is_scaled_to_the_bounds_and_independent(script, train, spy, monkeypatch):
    actions = executed_actions(script, train, spy, monkeypatch, "--total-timesteps 4000 --eval-episodes 2", length=500)
    trained, evaluated = actions[:2000].reshape(2000, 4), actions[2000:]
    assert (evaluated == [5, -1]).all() and len(evaluated) == 500
    assert trained.mean(0) == pytest.approx([5, -1] * 2, abs=0.03)
    assert trained.std(0) == pytest.approx([0.5, 0.2] * 2, rel=0.05)
    assert np.corrcoef(np.hstack([trained[1:], trained[:-1]]).T) == pytest.approx(np.eye(8), abs=0.08)


def test_the_warm_up_fills_the_bounds(script, train, spy, monkeypatch):
    actions = executed_actions(script, train, spy, monkeypatch, "--total-timesteps 2000 --learning-starts 2000")
    assert np.array([actions.min((0, 1)), actions.max((0, 1))]) == pytest.approx(np.array(LOPSIDED), abs=0.05)


def test_ornstein_uhlenbeck_noise_builds_up_and_restarts_with_each_episode(script, train, spy, monkeypatch):
    flags = "--noise ou --ou-theta 0.2 --total-timesteps 6000"
    noise = (executed_actions(script, train, spy, monkeypatch, flags)[..., 0].reshape(1000, 3, 2) - 5) / 5
    assert noise.std((0, 2)) == pytest.approx(0.1 * np.sqrt([1, 1 + 0.8**2, 1 + 0.8**2 + 0.8**4]), rel=0.05)


def test_nested_observations_and_a_matrix_of_actions(script, train, spy):
    adds, task = spy(ddpg.FlatReplay, "add"), """--env-id toy_envs:Nested-v0 --env-kwargs '{"continuous": true}'"""
    assert train(f"{tiny(script)} {task} --normalize-obs --total-timesteps 20 --eval-episodes 1")["updates"] == 5
    assert adds[0][0].widths[:2] == [5 * 5 * 3 + (2 + 3) + 2 + (1 + 3), 2 * 3]


def test_the_normaliser_matches_the_statistics_of_all_it_saw():
    data, normalizer = torch.randn(300, 3) * tensor([1e-2, 5, 0]) + tensor([0.0, 1e4, 7]), ddpg.Normalizer(3)
    for rows in data.split([1, 1, 98, 200]):
        normalizer.observe(rows)
    expected = ((data - data.mean(0)) / data.std(0, correction=0)).nan_to_num()
    torch.testing.assert_close(normalizer(data), expected, rtol=1e-3, atol=1e-3)
    assert normalizer(data + 1e6).unique(dim=0).tolist() == [[10, 10, 0]]


def test_every_network_sees_normalised_observations(spy):
    agent, inputs = ddpg.Agent(ddpg.Args(normalize_obs=True), 2, 1, CPU), spy(ddpg.MLP, "forward")
    agent.normalizer.observe(tensor([[90.0, 90], [110, 110]]))
    obs, zero = torch.full((3, 2), 120.0), torch.zeros(3)
    for step in (agent.update, agent.update_actor, lambda batch: agent.act(batch.obs)):
        step(ddpg.Batch(obs, zero[:, None], zero, obs, zero))
    assert [x[:, :2].unique().item() for _, x in inputs] == pytest.approx([2] * 6)


def test_input_statistics_are_saved_and_evaluation_leaves_them(script, train, spy):
    acts = spy(ddpg.Agent, "act")
    train(f"{counter(script)} --normalize-obs --total-timesteps 30 --eval-episodes 1 --eval-frequency 9 --run-dir run")
    assert checkpoint("run")["agent"]["normalizer"]["mean"].tolist() == pytest.approx([5.5, 1])
    train("--evaluate run")
    trained, loaded, obs = acts[0][0], acts[-1][0], tensor([[3.0, 2]])
    assert trained is not loaded and torch.equal(trained.act(obs), loaded.act(obs))


def test_layer_norm_is_in_the_critic_alone():
    net = ddpg.ActorAndCritic(ddpg.Args(layer_norm=True), 3, 2)
    assert [sum(isinstance(x, torch.nn.LayerNorm) for x in part.modules()) for part in (net.critic, net.actor)] == [
        2,
        0,
    ]


def pendulum_batches(count):
    envs, rng = started(ddpg, ddpg.Args(), range(4)), np.random.default_rng(0)
    buffer = ddpg.FlatReplay(400, 3, 1, CPU)
    for t in range(100):
        buffer.add(envs.step(rng.uniform(-1, 1, (4, 1)))[0]._replace(terminated=np.full(4, t % 9 == 0)))
    return [buffer.sample(256, CPU) for _ in range(count)]


def test_each_step_moves_only_its_own_network():
    agent, (batch,) = ddpg.Agent(ddpg.Args(), 3, 1, CPU), pendulum_batches(1)

    def moved(step):
        parts = [agent.online.critic, agent.online.actor, agent.target.critic, agent.target.actor]
        before = [parameters_to_vector(part.parameters()) for part in parts]
        step(batch)
        return [
            not torch.equal(parameters_to_vector(x.parameters()), old) for x, old in zip(parts, before, strict=True)
        ]

    for _ in range(2):  # the second time, Adam has momentum for both
        assert moved(agent.update) == [True, False, False, False]
        assert moved(agent.update_actor) == [False, True, True, True]


@pytest.mark.parametrize("frequency", [1, 2])
def test_twenty_updates_of_the_real_loop_in_lockstep_with_stable_baselines3(train, spy, monkeypatch, frequency):
    """The peer's DDPG is its TD3 with one critic and no smoothing; only as TD3 can it delay the actor."""
    batches, starts, init = pendulum_batches(20), [], ddpg.Agent.__init__
    monkeypatch.setattr(ddpg.FlatReplay, "sample", lambda *_, rest=iter(batches): next(rest))  # noqa: B008
    monkeypatch.setattr(ddpg.Agent, "__init__", lambda self, *x: init(self, *x) or starts.append(copy.deepcopy(self)))
    updates, records = spy(ddpg.Agent, "update"), spy(ddpg.Run, "record_update")
    train(f"--policy-frequency {frequency} --learning-starts 4 --total-timesteps 24 --device cpu --threads 1")

    options = {"learning_rate": 3e-4, "buffer_size": 1, "policy_kwargs": {"net_arch": [256, 256], "n_critics": 1}}
    options |= {"policy": "MlpPolicy", "env": gym.make("Pendulum-v1"), "device": "cpu"}
    peer = DDPG(**options) if frequency == 1 else TD3(**options, policy_delay=2, target_noise_clip=0)
    peer.set_logger(Logger(None, []))
    theirs = [peer.actor, peer.critic, peer.actor_target, peer.critic_target]
    start, ours = (
        [parameters_to_vector(x.parameters()).detach() for x in (*a.online.children(), *a.target.children())]
        for a in (starts[0], updates[0][0])
    )
    for weights, network in zip(start, theirs, strict=True):
        vector_to_parameters(weights.clone(), network.parameters())
    for i, (b, (_, losses)) in enumerate(zip(batches, records, strict=True), 1):
        samples = ReplayBufferSamples(b.obs, b.action, b.next_obs, b.terminated[:, None], b.reward[:, None])
        peer.replay_buffer.sample = lambda *_, samples=samples, **__: samples
        peer.train(1, 256)
        assert losses["qf1_loss"].item() == pytest.approx(peer.logger.name_to_value["train/critic_loss"], rel=1e-4)
        if i % frequency == 0:
            assert losses["actor_loss"].item() == pytest.approx(peer.logger.name_to_value["train/actor_loss"], rel=1e-3)
    for first, last, network in zip(start, ours, theirs, strict=True):
        expected = parameters_to_vector(network.parameters())
        assert (last - expected).norm() < 5e-3 * (expected - first).norm()


def test_the_defaults_are_the_published_settings():
    a = ddpg.parse_args([])
    assert (a.env_id, a.total_timesteps, a.learning_starts, a.buffer_size) == ("Pendulum-v1", 1e6, 25e3, 1e6)
    assert (a.hidden_sizes, a.learning_rate, a.batch_size, a.tau, a.gamma) == ((256, 256), 3e-4, 256, 0.005, 0.99)
    assert (a.noise, a.exploration_noise, a.policy_frequency, a.train_frequency) == ("gaussian", 0.1, 2, 1)


@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "LunarLanderContinuous-v3"])
def test_the_extras_tasks_train(script, train, env_id):
    assert train(shlex.join([*tiny(script).split(), "--env-id", env_id, "--total-timesteps", "8"]))["updates"] == 2


@pytest.mark.long
def test_it_learns_pendulum(train):
    result = train("--preset fast --total-timesteps 12000 --eval-episodes 20 --device cpu --threads 1")
    assert result["eval_mean"] > -300  # random play scores about -1,200


def test_the_actors_loss_is_averaged_over_its_own_steps(script, train, spy):
    records = spy(ddpg.Run, "record_update")
    train(f"{counter(script)} --total-timesteps 24 --policy-frequency 3 --run-dir run")
    losses = [metrics["actor_loss"].item() for _, metrics in records if "actor_loss" in metrics]
    assert len(losses) == 2 and column("run", "progress", "actor_loss") == pytest.approx([sum(losses) / 2])
