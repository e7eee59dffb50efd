"""Periods and schedules, as the real loop uses them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CPU, checkpoint, column, counter, is_ddpg, off_policy, tiny

PERIODS = "--learning-starts 24 --total-timesteps 1224 --train-frequency 4 --target-network-frequency 50 --run-dir run"


@pytest.mark.parametrize(("num_envs", "resumed"), [(1, False), (3, True), (8, False), (8, True)])
@pytest.mark.dqns
def test_periods_ignore_the_number_of_environments(script, train, interrupted, spy, num_envs, resumed):
    updates, copies = spy(script.Agent, "update"), spy(script.Agent, "sync_target")
    if resumed:
        interrupted(f"{counter(script)} {PERIODS} --num-envs {num_envs}", 530)
    result = train("--resume run" if resumed else f"{counter(script)} {PERIODS} --num-envs {num_envs}")
    assert (result["steps"], result["updates"], len(updates), len(copies)) == (1224, 300, 300, 24)


@pytest.mark.dqns
def test_a_burst_drawn_at_once_equals_its_updates_one_by_one(script, train):
    for name, period, updates in [("burst", 8, 4), ("singles", 2, 1)]:  # eight steps are stored at a time
        flags = f"--num-envs 8 --train-frequency {period} --gradient-steps {updates} --target-network-frequency 16"
        assert (
            train(f"{tiny(script)} {flags} --learning-starts 16 --total-timesteps 64 --run-dir {name}")["updates"] == 24
        )
    torch.testing.assert_close(*(checkpoint(x)["agent"]["online"] for x in ("burst", "singles")), rtol=0, atol=0)


@pytest.mark.dqns
def test_the_target_is_a_separate_network_until_it_is_copied(script):
    agent, obs = script.Agent(script.Args(), [1, 2], 2, CPU), torch.randn(4, 1, 2)
    batch = script.Batch(obs, torch.tensor([0, 1, 0, 1]), torch.ones(4), torch.randn(4, 1, 2), torch.ones(4))
    for _ in range(2):
        before = agent.online(obs)
        agent.update(batch)
        after = agent.online(obs)
        assert torch.equal(agent.target(obs), before) and not torch.equal(after, before)
        agent.sync_target()
        assert torch.equal(agent.target(obs), after)


@pytest.mark.scripts("sacd_rnn_pomdp", "ddpg_continuous")
@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_updates_ignore_the_number_of_environments_and_a_resume(script, train, interrupted, spy, num_envs):
    updates, actor = spy(script.Agent, "update"), spy(script.Agent, "update_actor") if is_ddpg(script) else None
    interrupted(
        f"{counter(script)} --total-timesteps 600 --learning-starts 120 --num-envs {num_envs} --run-dir run", 270
    )
    assert train("--resume run")["updates"] == len(updates) == 120
    assert actor is None or len(actor) == 60


@pytest.mark.dqns
def test_bursts_start_after_the_warm_up(script, train):
    flags = "--total-timesteps 1200 --learning-starts 500 --train-frequency 100 --gradient-steps 3 --log-frequency 300"
    train(f"{counter(script)} {PERIODS} {flags}")
    assert column("run", "progress", "updates") == [0, 3, 12, 21]


@pytest.mark.dqns
def test_epsilon_falls_linearly_and_evaluation_has_its_own(script, train, spy):
    calls = spy(script, "epsilon_greedy")
    flags = "--start-e 0.9 --end-e 0.1 --exploration-fraction 0.5 --learning-starts 10 --eval-epsilon 0.03"
    train(f"{counter(script)} {flags} --total-timesteps 200 --eval-episodes 1")
    epsilons = [call[2] for call in calls]
    assert [epsilons[step] for step in (0, 9, 10, 50, 100, 199)] == pytest.approx([1, 1, 0.82, 0.5, 0.1, 0.1])
    assert epsilons[200:] == [0.03] * 3


@pytest.mark.dqns
def test_each_environment_explores_on_its_own(script):
    agent = script.Agent(script.Args(hidden_sizes=(1,)), [1, 2], 4, CPU)
    envs = SimpleNamespace(obs=np.zeros((8000, 1, 2), np.float32), num_actions=4, masked=False)
    shares = np.bincount(script.epsilon_greedy(agent, envs, 0.4, np.random.default_rng(0))) / 8000
    assert sorted(shares) == pytest.approx([0.1, 0.1, 0.1, 0.7], abs=0.02)


@pytest.mark.scripts("dqn_atari", "qrdqn_atari", "ppo_atari", "sacd_rnn_pomdp")
@pytest.mark.parametrize(("flag", "expected"), [("--anneal-lr", [0.99, 0.5, 0.01]), ("--no-anneal-lr", [1, 1, 1])])
def test_the_learning_rate_that_adam_sees(script, train, monkeypatch, flag, expected):
    rates, update = [], script.Agent.update

    def recorded(self, batch):
        rates.append(self.optimizer.param_groups[0]["lr"].item())
        return update(self, batch)

    monkeypatch.setattr(script.Agent, "update", recorded)
    every_step = "--train-frequency 1 --total-timesteps 100"
    if not off_policy(script):
        every_step = "--num-steps 1 --num-envs 2 --total-timesteps 200"
    train(f"{counter(script, length=1)} {every_step} --learning-rate 1e-3 {flag}")
    rates[:0] = [None] * off_policy(script)  # the first step has nothing to learn from
    assert [1000 * rates[step] for step in (1, 50, 99)] == pytest.approx(expected)


def test_the_target_return_needs_ten_episodes(script, train):
    assert train(f"{counter(script)} --target-return 3")["steps"] == 30
    assert train(f"{counter(script)} --target-return 3.1 --total-timesteps 60")["steps"] == 60


@pytest.mark.scripts("qrdqn_atari")
def test_the_defaults_are_the_published_settings(script):
    a = script.parse_args([])
    assert (a.total_timesteps, a.buffer_size, a.learning_starts, a.target_network_frequency) == (1e7, 1e6, 5e4, 1e4)
    assert (a.num_quantiles, a.kappa, a.learning_rate, a.adam_eps, a.gamma) == (200, 1, 5e-5, 0.01 / 32, 0.99)
    assert (a.batch_size, a.train_frequency, a.gradient_steps, a.n_step, a.double, a.dueling) == (32, 4, 1, 1, 0, 0)
    assert (a.end_e, a.exploration_fraction, a.eval_epsilon) == (0.01, 0.025, 0.001)
    assert not any([a.anneal_lr, a.layer_norm, a.center_frames])


@pytest.mark.atari
def test_flags_override_a_preset_in_any_order(script):
    args = script.parse_args(["--total-timesteps", "2.5e3", "--preset=fast", "--seed", "1_000", "--no-layer-norm"])
    assert (args.total_timesteps, args.seed, args.layer_norm) == (2500, 1000, False)
    assert args.convs == script.PRESETS["fast"].convs != script.Args().convs
