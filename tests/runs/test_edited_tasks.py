"""A run is compared with its task as it is now."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from helpers import checkpoint, is_atari, is_ddpg, odd, tiny
from odd_tasks import Base, Given

ONE, UNEVEN = Box(0, 1, (1,)), np.linspace(1, 2, 2000, dtype=np.float32)


@pytest.fixture
def declare(monkeypatch):
    def declare(space):
        monkeypatch.setattr(Given, "declared", space)
        monkeypatch.setattr(Given, "value", space.sample())

    return declare


@pytest.fixture
def assert_refused(script, train):
    def check(pattern):
        saved = checkpoint("run")["counters"]
        for flags in ("--resume run --total-timesteps 16", "--evaluate run"):
            with pytest.raises(script.UsageError, match=pattern) as error:
                train(flags)
        with pytest.raises(script.UsageError, match=pattern):
            script.load_policy("run")
        assert checkpoint("run")["counters"] == saved and len(str(error.value)) < 800

    return check


@pytest.mark.scripts("dqn_atari", "ppo_control", "ddpg_continuous", "sacd_rnn_pomdp")  # one for each `Environments`
@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        (Box(0, 1, (2,)), Box(0, 5, (2,)), r"from Box\(0.0, 1.0, .* to Box\(0.0, 5.0, "),
        (Dict(cash=ONE, price=ONE), Dict(price=ONE, wallet=ONE), "from Dict.'cash'.* to Dict.'price'.*'wallet'"),
        (Box(0, UNEVEN), Box(0, np.where(np.arange(2000) == 1000, np.float32(7.5), UNEVEN)), r"(?s)to .* 7\.5\b"),
    ],
    ids=["bounds", "keys", "one bound of many"],
)
def test_other_observations_of_the_same_size_are_named(script, train, declare, assert_refused, old, new, pattern):
    declare(old)
    train(f"{odd(script, 'Given')} --total-timesteps 8 --run-dir run")
    declare(new)
    assert_refused(pattern)
    train(f"{odd(script, 'Given')} --total-timesteps 8 --init-from run")


@pytest.mark.scripts("ddpg_continuous", "ppo_control")
def test_other_bounds_of_the_actions_are_named(script, train, monkeypatch, assert_refused):
    train(f"{odd(script, 'Base', bound=1)} --total-timesteps 8 --run-dir run")
    init = Base.__init__
    monkeypatch.setattr(Base, "__init__", lambda self, bound: init(self, 6 * bound))
    assert_refused(r"the actions changed from Box\(-1.0, 1.0, .* to Box\(-6.0, 6.0, ")


def test_a_wrapper_that_changes_a_space_counts(script, train, monkeypatch, assert_refused):
    train(f"{odd(script, 'Base')} --total-timesteps 8 --run-dir run")
    checked = script.Checked
    monkeypatch.setattr(script, "Checked", lambda env, *x: checked(gym.wrappers.RescaleObservation(env, 0, 9), *x))
    assert_refused(("wrapped " if is_atari(script) or is_ddpg(script) else "") + "observations changed")


@pytest.mark.scripts("dqn_atari", "ppo_control", "sacd_rnn_pomdp")
def test_a_mask_that_has_gone_is_named(script, train, monkeypatch, assert_refused):
    with monkeypatch.context() as patch:
        patch.setattr(Base, "info", lambda _: {"action_mask": [1, 0]})
        train(f"{odd(script, 'Base')} --total-timesteps 8 --run-dir run")
    assert_refused("use of masks changed from True to False")


def test_numpys_print_options_are_no_change(script, train):
    task = "LunarLanderContinuous-v3" if is_ddpg(script) else "CartPole-v1"
    with np.printoptions(precision=2, linewidth=20):
        train(f"{tiny(script)} --env-id {task} --total-timesteps 8 --run-dir run")
    with np.printoptions(precision=1):
        script.load_policy("run")
        space = gym.make(task).observation_space
        saved = checkpoint("run") | {"spaces": {"observations": str(space)}}  # as 0.2.0 saved it under such options
        torch.save(saved, "run/checkpoint.pt")
        assert script.load_policy("run")(space.sample()) is not None
