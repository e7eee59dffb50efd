"""The speedrun: each of its tricks by hand, and its loop on the emulator."""

import json
from pathlib import Path

import ale_py
import imageio.v2 as imageio
import numpy as np
import pytest
import qrdqn_atari
import speedrun_atari as speedrun
import torch
from helpers import CPU, checkpoint, column, held, started, tiny_atari, weight_hash
from speedrun_atari import Agent, Args, Batch, muon_step, quantile_huber_loss
from torch import tensor
from toy_envs import ScriptedEmulator

pytestmark = pytest.mark.scripts("speedrun_atari")


def test_the_quantile_loss_by_hand():
    assert quantile_huber_loss(tensor([[0.0, 1.0]]), tensor([[0.5, 2.0, 3.0]])) == pytest.approx(0.854167, abs=1e-6)
    quantiles, targets = 2 * torch.randn(3, 5), 2 * torch.randn(3, 7)
    torch.testing.assert_close(
        quantile_huber_loss(quantiles, targets), qrdqn_atari.quantile_huber_loss(quantiles, targets)
    )


@pytest.mark.parametrize(("alpha", "expected"), [(0, [3.0, 3.0, 3.0]), (0.5, [3.0, 2.75, 2.5])])
def test_advantage_learning_lowers_a_target_by_its_actions_gap(alpha, expected, spy):
    agent, calls = Agent(Args(advantage_learning=alpha), 3, CPU), spy(speedrun, "quantile_huber_loss")
    online = tensor([[4.0, 6.0], [0.0, 9.0], [1.0, 3.0]], requires_grad=True)  # gaps of 0, 0.5, and 3 clipped to 1
    agent.online = lambda obs: online.expand(3, 3, 2)
    agent.target = lambda obs: tensor([[0.0, 0.0], [4.0, 4.0], [0.0, 0.0]]).expand(3, 3, 2)
    agent.loss(Batch(None, tensor([0, 1, 2]), torch.ones(3), None, torch.full((3,), 0.5)))
    assert calls[0][1].tolist() == [[y, y] for y in expected] and not calls[0][1].requires_grad


def test_advantage_learning_keeps_the_best_value_and_widens_the_gap():
    """Two actions end the episode with 1 and 0.8. The gap settles at 0.2 / (1 - alpha)."""
    agent = Agent(Args(advantage_learning=0.6, num_quantiles=2, learning_rate=2e-3), 2, CPU)
    obs = torch.randint(256, (1, 4, 64, 64), dtype=torch.uint8).expand(2, -1, -1, -1)
    for i in range(300):
        agent.optimizer.param_groups[0]["lr"].fill_(2e-3 * (1 - i / 300))
        agent.update(Batch(obs, tensor([0, 1]), tensor([1.0, 0.8]), obs, torch.zeros(2)))
    assert agent.online(obs)[0].mean(1).tolist() == pytest.approx([1, 0.5], abs=0.02)


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (6, 5, 2, 2)])
def test_muon_steps_equal_pytorchs(shape):
    """To 3%: PyTorch iterates in bf16."""
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    ours, momentum = (torch.zeros(shape).contiguous(memory_format=layout) for _ in range(2))
    theirs = ours.flatten(1).clone()
    peer = torch.optim.Muon([theirs], 0.01, weight_decay=0, momentum=0.9, ns_steps=3, adjust_lr_fn="match_rms_adamw")
    for _ in range(10):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.flatten(1).clone()
        muon_step(ours, momentum, torch.tensor(0.01))
        peer.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * theirs.norm()


def test_each_weight_has_exactly_one_optimiser():
    agent = Agent(Args(), 6, CPU)
    owned = [*agent.momenta, *agent.optimizer.param_groups[0]["params"]]
    assert sorted(map(id, owned)) == sorted(map(id, agent.online.parameters()))
    assert [w.ndim for w in agent.momenta] == [4, 4, 4, 2]


def test_the_first_convolution_keeps_motion_and_damps_the_rest():
    conv = speedrun.MotionConv2d(4, 4, 1)
    conv.weight.data, conv.bias.data = torch.eye(4).view(4, 4, 1, 1), torch.zeros(4)
    frames = tensor([[2.0, 2, 2, 2], [2, -2, 0, 0]]).view(2, 4, 1, 1)
    torch.testing.assert_close(conv(frames).flatten(1), tensor([[0.2] * 4, [2, -2, 0, 0]]))


def test_frames_lose_their_mean_and_are_scaled_once(spy):
    network, inputs = speedrun.QuantileNetwork(Args(), 6), spy(speedrun.MotionConv2d, "forward")
    frames = tensor([49, 151], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 4, 64, 64)
    network.center(frames)
    assert network(frames).shape == (2, 6, 16)
    assert [x.unique().item() for x in inputs[0][1]] == pytest.approx([-1.6, 1.6])


def test_the_schedules_and_periods_that_the_loop_uses_across_a_resume(script, train, interrupted, spy, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    samples, copies, rates, step = spy(speedrun.ReplayBuffer, "sample"), spy(Agent, "sync_target"), [], muon_step
    monkeypatch.setattr(speedrun, "muon_step", lambda w, m, lr: rates.append(1000 * lr.item()) or step(w, m, lr))
    flags = "--start-n-step 10 --n-step 2 --start-gamma 0 --gamma 0.9 --horizon-steps 160 --train-frequency 20"
    flags += " --target-network-frequency 50 --exploration-fraction 0.5 --end-e 0.1 --log-frequency 51"
    interrupted(f"{tiny_atari(script)} {flags} --total-timesteps 200 --run-dir run", 50)
    assert train("--resume run")["updates"] == 10 and len(copies) == 1 + 4  # the first shares the mean frame
    seen = [samples[step // 20] for step in (20, 80, 160, 200)]
    assert [call[2] for call in seen] == [9, 6, 2, 2]
    assert [call[3].item() for call in seen] == pytest.approx([0.1125, 0.45, 0.9, 0.9])
    assert [rates[0], rates[-1]] == pytest.approx([0.905, 0.005])
    assert column("run", "progress", "epsilon") == pytest.approx([0.55, 0.1, 0.1, 0.1])


def test_the_log_gets_the_whole_score_and_the_learner_its_lives(script, train, spy, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    adds = spy(speedrun.ReplayBuffer, "add")
    result = train(f"{tiny_atari(script)} --total-timesteps 6 --eval-episodes 1 --run-dir run")
    batch = held(adds[0][0])
    assert column("run", "episodes", "return") == result["eval_returns"] == [21]
    assert batch.reward.tolist() == batch.discount.tolist() == [1, 0, 1, 0, 1, 0]
    assert batch.action[::2].tolist() == [1, 1, 1]


@pytest.mark.parametrize("settings", [{"env_id": "ALE/Breakout-v5"}, {"sticky_actions": 0.5}], ids=str)
def test_its_games_are_the_references(settings):
    settings = settings | {"env_kwargs": {"max_num_frames_per_episode": 1000}}
    ours = started(speedrun, Args(**settings, threads=1), [1, 2])
    theirs = started(qrdqn_atari, qrdqn_atari.Args(**settings, frame_size=64), [1, 2])
    for action in np.random.default_rng(0).integers(4, size=(300, 2)):
        for envs in (ours, theirs):
            envs.send(action)
        np.testing.assert_equal(ours.recv(), theirs.recv())


def test_an_interrupted_run_equals_an_unbroken_one(script, train, interrupted, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    flags = f"{tiny_atari(script)} --total-timesteps 48"
    train(f"{flags} --run-dir whole")
    interrupted(f"{flags} --run-dir parts", 24)
    train("--resume parts")
    assert weight_hash("parts") == weight_hash("whole")
    torch.testing.assert_close(*(checkpoint(x)["agent"]["momenta"] for x in ("parts", "whole")), rtol=0, atol=0)


def test_the_video_shows_the_game_that_was_scored(script, train, spy):
    flags = """--env-id ALE/Breakout-v5 --env-kwargs '{"max_num_frames_per_episode": 400}' --eval-epsilon 1"""
    train(f"{tiny_atari(script)} {flags} --total-timesteps 4 --run-dir run")
    sends = spy(speedrun.Environments, "send")
    train("--evaluate run --eval-episodes 2 --capture-video")
    videos = [imageio.mimread(path) for path in sorted(Path("run/videos").iterdir())]
    assert len(videos) == 2 and sum(map(len, videos)) == len(sends) and videos[0][0].shape == (210, 160, 3)
    envs = sends[0][0]
    for _ in range(30):  # the twin is still in step, sticky actions and all
        envs.send(np.array([2]))
        envs.recv()
    seen = torch.nn.functional.adaptive_avg_pool2d(tensor(envs.picture).float().mean(2)[None], 64)[0]
    assert np.corrcoef(seen[57:60].flatten(), envs.obs[0, -1, 57:60].flatten())[0, 1] > 0.9  # the paddle's rows


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--env-id CartPole-v1", "needs Atari"),
        ("--env-id Pong-v4", "frame skip of 4"),
        (f"--env-kwargs '{json.dumps({'mode': 1})}'", "only the settings"),
        ("--buffer-size 303", "--start-n-step"),
        ("--buffer-size 1e9", "GiB; lower --buffer-size"),
    ],
)
def test_what_it_cannot_play_is_refused(train, flags, phrase):
    with pytest.raises(speedrun.UsageError, match=phrase):
        train(flags)
    assert not Path("runs").exists()
