"""SAC-discrete's own tasks, and the kinds of observation that it takes."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import sacd_rnn_pomdp as sacd
import torch
from helpers import column, tiny, without_memory

pytestmark = pytest.mark.scripts("sacd_rnn_pomdp")


def catch(runs, player, seed=0):
    """The boards and rewards of one episode."""
    env = sacd.make_pomdp(sacd.Args(env_id="DelayedCatch", env_kwargs={"runs": runs}))
    boards, rewards, terminated = [env.reset(seed=seed)[0][0]], [], False
    while not terminated:
        board, reward, terminated, truncated, _ = env.step(player(boards[-1]))
        boards.append(board[0])
        rewards.append(reward)
        assert not truncated
    return np.array(boards), rewards


def chase(board):
    return 1 + int(np.sign(board.argmin() % 7 - board[6].argmax()))


@pytest.mark.parametrize("runs", [1, 5, 40])
def test_a_scripted_player_catches_every_ball_and_is_paid_at_the_end(runs):
    assert catch(runs, chase)[1] == [0] * (7 * runs - 2) + [runs]


def test_a_random_player_catches_its_share():
    rng = np.random.default_rng(0)
    assert sum(catch(5000, lambda _: rng.integers(3))[1]) / 5000 == pytest.approx(0.153, abs=0.012)


def test_the_board_follows_the_rules():
    boards = catch(300, lambda _: 2)[0].reshape(300, 7, 7, 7)  # run, step, row, column
    balls, paddles = boards[:, 0, 0].argmin(1), boards[:, 0, 6].argmax(1)
    assert (set(balls), set(paddles)) == (set(range(6)), set(range(1, 5)))  # a new run ignores the action
    expected = np.zeros_like(boards)
    for step in range(7):
        expected[range(300), step, step, balls] = -1
        expected[range(300), step, 6, np.minimum(paddles + step, 6)] = 1
    np.testing.assert_array_equal(boards, expected)
    assert catch(50, lambda _: 0)[0][6::7, 6, 0].tolist() == [1] * 50  # at the wall, and drawn over a ball


@pytest.mark.parametrize(
    ("env_id", "whole", "kept", "limit"),
    [
        ("CartPole-V", "CartPole-v1", [1, 3], 200),
        ("CartPole-P", "CartPole-v1", [0, 2], 200),
        ("LunarLander-V", "LunarLander-v3", [2, 3, 5, 6, 7], 1000),
        ("LunarLander-P", "LunarLander-v3", [0, 1, 4, 6, 7], 1000),
    ],
)
def test_a_partial_view_keeps_the_right_numbers(env_id, whole, kept, limit):
    ours, theirs = sacd.make_pomdp(sacd.Args(env_id=env_id)), gym.make(whole)
    for env in (ours, theirs):
        env.reset(seed=1)
    assert ours.step(1)[0].tolist() == theirs.step(1)[0][kept].tolist()
    assert sacd.Environments(sacd.Args(env_id=env_id), eval_cap=5).make().spec.max_episode_steps == limit


@pytest.mark.parametrize("flags", ["", "--memory none", "--preset fast"])
def test_each_part_of_a_nested_observation_keeps_its_dtype(script, train, spy, flags):
    adds = spy(sacd.SequenceReplay, "add")
    flags = without_memory(tiny(script)) if "none" in flags else f"{tiny(script)} {flags}"
    train(f"{flags} --env-id toy_envs:Nested-v0 --total-timesteps 40 --eval-episodes 1")
    data = {name.removeprefix("observation."): x[0, :50] for name, x in adds[0][0].data.items()}
    expected = {
        "camera": torch.uint8,
        "inner.wallet.0": torch.float32,
        "inner.wallet.1": torch.int64,
        "flags": torch.int8,
    }
    assert {name: data[name].dtype for name in expected} == expected
    assert data["inner.wallet.1"].unique().tolist() == data["dials"].unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("channels_first", [False, True])
def test_an_image_reaches_the_convolutions_upright_and_scaled_once(spy, channels_first):
    image = torch.zeros(5, 6, 3, dtype=torch.uint8)
    image[1, 4, 2] = 255
    image = image.permute(2, 0, 1) if channels_first else image
    encoder, convs = (
        sacd.PartEncoder(sacd.Args.convs, list(image.shape), 0, 255, "uint8"),
        spy(torch.nn.Conv2d, "forward"),
    )
    assert encoder(image[None, None]).shape == (1, 1, 16 * 3 * 4)
    assert convs[0][1].shape == (1, 3, 5, 6) and convs[0][1][0, 2, 1, 4] == convs[0][1].sum() == 1


@pytest.mark.parametrize(
    ("high", "shape", "dtype", "seen"),
    [(255, (6, 7), "uint8", (1, 6, 7)), (1, (6, 7), "uint8", (1, 6, 7)), (255, (5, 5, 8), "uint16", (8, 5, 5))],
)
def test_grey_images_and_deep_grids_get_convolutions(script, train, spy, monkeypatch, high, shape, dtype, seen):
    space, make, convs = gym.spaces.Box(0, high, shape, dtype), gym.make, spy(torch.nn.Conv2d, "forward")
    monkeypatch.setattr(
        gym, "make", lambda *x, **y: gym.wrappers.TransformObservation(make(*x, **y), lambda _: space.sample(), space)
    )
    assert train(f"{tiny(script)} --env-id CartPole-v1 --total-timesteps 8")["updates"] == 2
    assert convs[0][1].shape[1:] == seen


def test_only_images_of_bytes_are_scaled():
    parts = sacd.Environments(sacd.Args(env_id="toy_envs:Nested-v0")).parts
    assert {name: part["divisor"] for name, part in parts.items() if part["divisor"] != 1} == {
        "observation.camera": 255
    }
    assert sacd.Environments(sacd.Args(env_id="toy_envs:Bytes-v0")).parts["observation"]["divisor"] == 1


def test_an_image_smaller_than_the_kernels_works(script, train):
    assert (
        train(f"""{tiny(script)} --env-id toy_envs:Nested-v0 --env-kwargs '{{"side": 1}}' --total-timesteps 8""")[
            "updates"
        ]
        == 2
    )


def test_minigrids_lava_crossing_trains_with_the_defaults(train, spy):
    convs, flags = spy(torch.nn.Conv2d, "forward"), "--learning-starts 1500 --total-timesteps 1502 --eval-episodes 1"
    assert train(f"--env-id MiniGrid-LavaCrossingS9N1-v0 {flags} --threads 1 --run-dir run")["updates"] == 2
    assert min(column("run", "episodes", "length")) < 10
    assert convs[0][1].shape[1:] == (33, 7, 7) and convs[0][1].sum(1).unique().tolist() == [3]  # one-hot codes


def test_minigrid_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    with pytest.raises(sacd.UsageError, match="minigrid"):
        sacd.Environments(sacd.Args(env_id="MiniGrid-LavaCrossingS9N1-v0"))


def test_a_rule_without_memory_balances_cartpole_v():
    env = sacd.make_pomdp(sacd.Args(env_id="CartPole-V"))
    for seed in range(20):
        obs, _ = env.reset(seed=seed)
        for _ in range(200):
            cart, pole = obs
            obs, _, terminated, _, _ = env.step(int(pole + 0.3 * cart > 0))
            assert not terminated
