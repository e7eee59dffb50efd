"""What the real training loop stores and bootstraps from where an episode ends."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import column, counter, held, tiny
from toy_envs import Counter


@pytest.fixture
def replay_of(script, train, spy):
    def run(flags):
        adds = spy(script.ReplayBuffer, "add")
        train(f"{flags} --run-dir run")
        return adds[0][0]

    return run


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.dqns
def test_only_real_transitions_are_stored(script, replay_of, ending, num_envs):
    batch = held(replay_of(f"{counter(script, ending=ending)} --num-envs {num_envs} --total-timesteps {9 * num_envs}"))
    expected = [[episode, step] for episode in (1, 2, 3) for step in (0, 1, 2) for _ in range(num_envs)]
    assert batch.obs[:, 0].tolist() == expected
    assert (batch.next_obs - batch.obs)[:, 0].tolist() == [[0, 1]] * len(expected)  # though the array is reused


@pytest.mark.parametrize(
    ("length", "ending", "n_step", "gamma", "value", "expected"),
    [
        (1, "truncated", 1, 0.9, 10.0, 10),
        (1, "terminated", 1, 0.9, 10.0, 1),
        (9, "terminated", 3, 0.5, 16.0, 5),
        (2, "truncated", 3, 0.5, 16.0, 6),
        (2, "terminated", 3, 0.5, 16.0, 2),
    ],
)
@pytest.mark.dqns
def test_first_target_of_a_run(script, train, spy, monkeypatch, length, ending, n_step, gamma, value, expected):
    def constant(self, obs):
        return value + 0 * forward(self, obs)

    network, loss = {"dqn_atari": ("QNetwork", "td_loss")}.get(
        script.__name__, ("QuantileNetwork", "quantile_huber_loss")
    )
    forward, losses = getattr(script, network).forward, spy(script, loss)
    monkeypatch.setattr(getattr(script, network), "forward", constant)
    flags = counter(script, length=length, ending=ending, rewards=[1, 2, 4])
    train(f"{flags} --n-step {n_step} --gamma {gamma} --train-frequency 1 --total-timesteps 4")
    assert losses[0][1].unique().tolist() == pytest.approx([expected])


@pytest.mark.dqns
def test_vector_rewards_are_not_clipped(script, replay_of):
    assert held(replay_of(f"{counter(script, rewards=[5, -3, 0.5])} --total-timesteps 3")).reward.tolist() == [
        5,
        -3,
        0.5,
    ]
    assert column("run", "episodes", "return") == [2.5]


@pytest.mark.atari
def test_actions_need_not_start_at_zero(script, train, spy):
    updates, steps = spy(script.Agent, "update"), spy(Counter, "step")
    train(f"{counter(script, first_action=-7)} --total-timesteps 40 --eval-episodes 1")
    assert {action for _, action in steps} == {-7, -6}
    assert {action for _, batch in updates for action in batch.action.tolist()} == {0, 1}


@pytest.mark.scripts("dqn_atari", "ppo_atari", "sacd_rnn_pomdp")  # QR-DQN has DQN's `Flat` and `Encoder`
def test_dict_observations_are_flattened(script, train):
    flags = "--env-id toy_envs:Cue-v0 --total-timesteps 1200 --learning-rate 0.02 --eval-episodes 30"
    flags += " --batch-size 16 --hidden-sizes 32 --learning-rate 0.005" * hasattr(script.Args, "memory")
    assert train(f"{tiny(script)} {flags}")["eval_mean"] == 1


@pytest.mark.atari
def test_a_wrapper_in_make_env_may_change_the_spaces(script, train, spy, monkeypatch):
    make_env, acts = script.make_env, spy(script.Agent, "act")

    def with_wrappers(*args):
        env = gym.wrappers.DiscretizeAction(make_env(*args), 5)
        space = gym.spaces.Box(-np.inf, np.inf, (1, 6))
        return gym.wrappers.TransformObservation(env, lambda obs: np.tile(obs, 2), space)

    monkeypatch.setattr(script, "make_env", with_wrappers)
    assert train(f"{tiny(script)} --env-id Pendulum-v1 --total-timesteps 40")["updates"] == 10
    assert acts[-1][1].shape == (1, 1, 6)
