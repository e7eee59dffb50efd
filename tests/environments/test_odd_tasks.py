"""Valid tasks train however odd they are, and invalid ones are refused by name."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import checkpoint, counter, odd, tiny, tiny_atari
from odd_tasks import Given
from toy_envs import Counter

BYTES, THREE = Box(0, 255, (2,), np.uint8), Box(-1, 1, (3,))


@pytest.mark.parametrize("task", ["LegalMoves", "MaybeNone"])
def test_an_info_that_does_not_stack_is_no_obstacle(script, train, task):
    assert 4 <= train(f"{odd(script, task)} --num-envs 8 --total-timesteps 80 --eval-episodes 8")["eval_mean"] <= 8


def test_a_task_that_allows_one_instance_trains_resumes_and_evaluates(script, train):
    train(f"{odd(script, 'Single')} --total-timesteps 12 --eval-episodes 2 --run-dir run")
    result = train("--resume run --total-timesteps 24")
    assert train("--evaluate run")["eval_returns"] == result["eval_returns"] and result["steps"] == 24


@pytest.mark.parametrize(
    ("space", "value", "name"),
    [
        (Discrete(12), np.ones(12, int), "observation"),
        (THREE, np.zeros(7), "observation"),
        (THREE, np.zeros(1), "observation"),
        (Box(0, 1, (2, 3)), np.zeros((3, 2)), "observation"),
        (THREE, (np.zeros(3), {}), "observation"),
        (THREE, [0, np.inf, 0], "observation"),
        (Discrete(3), 3, "observation"),
        (Discrete(3), -1, "observation"),
        (Discrete(3), 0.5, "observation"),
        (MultiDiscrete([2, 3]), [2, 0], "observation"),
        (MultiBinary(2), [0, 2], "observation"),
        (BYTES, [0.25, 0.5], "observation"),
        (BYTES, [0, 300], "observation"),
        (Dict(price=THREE, held=Discrete(2)), {"price": np.zeros(3), "held": None}, "observation.held"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.once
def test_what_does_not_fit(script, space, value, name):
    with pytest.raises(script.UsageError, match=rf"the {name} is .*does not fit (Box|Discrete|Multi)"):
        script.conform(space, value)


@pytest.mark.parametrize(("space", "value"), [(Discrete(12), np.ones(12, int)), (THREE, np.zeros(7))])
def test_a_task_whose_observation_does_not_fit_is_refused_and_leaves_no_folder(
    script, train, monkeypatch, space, value
):
    monkeypatch.setattr(Given, "declared", space)
    monkeypatch.setattr(Given, "value", value)
    with pytest.raises(script.UsageError, match=f"the observation .*does not fit {re.escape(str(space))}"):
        train(f"{odd(script, 'Given')} --total-timesteps 8")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (THREE, [5.0, -7, 0]),
        (THREE, np.zeros((3, 1), int)),
        (Box(0, 1, (1,)), 0.5),
        (BYTES, np.array([0.0, 255])),
        (Box(0, 2**63 - 1, (1,), np.int64), [2**63 - 1]),
        (Discrete(3, start=-1), -1.0),
        (MultiDiscrete([2, 3]), [1.0, 2.0]),
    ],
)
@pytest.mark.scripts("dqn_atari", "sacd_rnn_pomdp")  # one flattens, and the other does not
def test_a_list_another_dtype_a_spare_axis_or_an_overstepped_box_is_accepted(script, train, monkeypatch, space, value):
    monkeypatch.setattr(Given, "declared", space)
    monkeypatch.setattr(Given, "value", value)
    assert train(f"{odd(script, 'Given')} --total-timesteps 3")["steps"] == 3
    assert script.conform(space, value).ravel().tolist() == np.ravel(value).tolist()


@pytest.mark.parametrize("name", ["observation", "reward"])
def test_evaluation_stops_at_a_nan_and_writes_no_result(script, train, monkeypatch, name):
    step = Counter.step

    def spoilt(self, action):
        obs, _, *rest = step(self, action)
        bad = self.total == 12  # training takes only 8 steps
        return obs * (np.nan if bad and name == "observation" else 1), np.nan if bad and name == "reward" else 1, *rest

    monkeypatch.setattr(Counter, "step", spoilt)
    for flags in (f"{counter(script)} --total-timesteps 8 --eval-episodes 5 --run-dir run", "--evaluate run"):
        with pytest.raises(script.UsageError, match=f"the {name} is not finite"):
            train(flags)
    assert checkpoint("run")["counters"]["step"] == 8 and not Path("run/result.json").exists()


@pytest.mark.atari
def test_the_part_of_minigrid_that_cannot_be_flattened_is_named(script, train):
    with pytest.raises(script.UsageError, match=r"observation\.mission is MissionSpace"):
        train(f"{tiny(script)} --env-id minigrid:MiniGrid-Empty-5x5-v0")


@pytest.mark.once
@pytest.mark.parametrize(
    ("game", "flags"),
    [("Backgammon", "--capture-video --env-backend sb3"), ("VideoCheckers", "--obs-type ram --convs")],
)
def test_a_game_without_a_no_op_plays_outside_the_native_emulator(script, train, game, flags):
    flags += f""" --env-id ALE/{game}-v5 --env-kwargs '{{"max_num_frames_per_episode": 40}}'"""
    assert train(f"{tiny_atari(script)} {flags} --total-timesteps 8 --eval-episodes 1")["eval_returns"] == [0]


@pytest.mark.once
def test_a_wrapped_game_trains_with_its_own_stickiness_and_frame_cap(script, train):
    flags = "--env-id odd_tasks:FlickerPong-v0 --env-backend sb3 --num-envs 2 --total-timesteps 24 --run-dir run"
    train(f"{tiny_atari(script)} {flags}")
    protocol = json.loads(Path("run/config.json").read_text())["protocol"]
    assert (protocol["repeat_action_probability"], protocol["max_num_frames_per_episode"]) == (0, 4_000)
