"""The speedrun: each of its tricks by hand, and its loop on the emulator."""

import json
import math
from pathlib import Path
from statistics import NormalDist

import ale_py
import imageio.v2 as imageio
import numpy as np
import pytest
import qrdqn_atari
import speedrun_atari as speedrun
import torch
from helpers import CPU, checkpoint, column, held, started, tiny_atari, weight_hash
from speedrun_atari import Agent, Args, Batch, Transition, histogram, mean_value, muon
from torch import tensor
from toy_envs import ScriptedEmulator

pytestmark = pytest.mark.scripts("speedrun_atari")


def certain(*bins):
    """Logits with all their weight on one bin each, counted from the middle."""
    return 100 * torch.eye(61)[30 + tensor(bins)]


def worth(k):
    """What bin k counts for in a mean."""
    return math.sinh(0.12 * k) / 1.004661


@pytest.mark.parametrize("sign", [1, -1])
def test_a_histogram_by_hand(sign):
    normal = NormalDist(30 + sign * math.asinh(1) / 0.12, 0.75)
    expected = [normal.cdf(i + 0.5) - normal.cdf(i - 0.5) for i in range(61)]
    assert histogram(tensor([sign * 1.0]))[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_a_value_beyond_the_bins_goes_to_the_last_ones():
    shares = histogram(tensor([-1e6, 1e6]))
    assert shares.sum(1).tolist() == pytest.approx([1, 1]) and shares.argmax(1).tolist() == [0, 60]


def test_the_mean_of_a_histogram_is_its_value():
    assert mean_value(certain(-10, 0, 20)).tolist() == pytest.approx([worth(-10), 0, worth(20)], abs=1e-5)
    values = torch.linspace(-12, 12, 999)
    torch.testing.assert_close(mean_value(histogram(values).log()), values, rtol=3e-5, atol=1e-5)


def test_backups_at_a_long_horizon_do_not_inflate_a_value():
    true, values = tensor([-5, 0, 0.1, 1]), torch.ones(4)
    for _ in range(3000):
        values = mean_value(histogram(0.003 * true + 0.997 * values).log())
    torch.testing.assert_close(values, true, rtol=0, atol=0.01)


def test_the_loss_by_hand():
    agent, best = Agent(Args(advantage_learning=0), 3, CPU), worth(10)
    online = torch.zeros(2, 3, 61)
    online[0, 2, 30] = math.log(2)  # twice the weight on the bin of 0
    online[1, 0] = certain(-10)[0] / 5
    agent.online, agent.target = {"now": online}.get, {"next": certain(-20, 10, 5).expand(2, 3, 61)}.get
    reward = tensor([-best / 2, -math.sinh(1.2)])
    loss, metrics = agent.loss(Batch("now", tensor([2, 0]), reward, "next", tensor([0.5, 0])))
    own_bin = 2 * NormalDist(0, 0.75).cdf(0.5) - 1  # the targets are the middles of bins 0 and -10
    assert loss == pytest.approx((math.log(62) - own_bin * math.log(2) + 20 * (1 - own_bin)) / 2, rel=1e-5)
    assert metrics["q_values"].tolist() == pytest.approx([0, -best], abs=1e-5)
    assert metrics["td_error"].tolist() == pytest.approx([0, math.sinh(1.2) - best], abs=1e-5)


def test_advantage_learning_lowers_a_target_by_its_actions_gap(spy):
    agent, targets = Agent(Args(advantage_learning=0.5), 3, CPU), spy(speedrun, "histogram")
    online = certain(5, 0, -10).requires_grad_()  # gaps of 0, 0.63, and 2.1 cut to 1
    agent.online, agent.target = (lambda _: online.expand(3, 3, 61)), (lambda _: certain(0).expand(3, 3, 61))
    agent.loss(Batch(None, tensor([0, 1, 2]), torch.ones(3), None, torch.ones(3)))
    assert targets[0][0].tolist() == pytest.approx([1, 1 - worth(5) / 2, 0.5])
    assert not targets[0][0].requires_grad


def test_it_learns_the_best_value_and_a_wider_gap():
    """Two actions end the episode with 1 and 0.8. The gap settles at 0.2 / (1 - alpha)."""
    agent = Agent(Args(advantage_learning=0.6), 2, CPU)
    obs = torch.randint(256, (1, 4, 64, 64), dtype=torch.uint8).expand(2, -1, -1, -1)
    for i in range(200):
        metrics = agent.update(Batch(obs, tensor([0, 1]), tensor([1, 0.8]), obs, torch.zeros(2)))
        if i == 0:
            assert metrics["td_error"].tolist() == pytest.approx([1, 0.8], abs=0.2)
    assert mean_value(agent.target(obs))[0].tolist() == pytest.approx([1, 0.5], abs=0.05)


def test_the_average_follows_by_tau_and_plays():
    agent, obs = Agent(Args(tau=0.25), 6, CPU), torch.randint(256, (2, 4, 64, 64), dtype=torch.uint8)
    before = [x.clone() for x in agent.target.parameters()]
    agent.update(Batch(obs, tensor([0, 1]), torch.ones(2), obs, torch.ones(2)))
    for old, average, new in zip(before, agent.target.parameters(), agent.online.parameters(), strict=True):
        assert not torch.equal(old, new)
        torch.testing.assert_close(average, 0.75 * old + 0.25 * new)
    agent.target = lambda obs: certain(0, -30, 2, 1)[None]
    assert agent.act(obs).tolist() == [2]


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (6, 5, 2, 2)])
def test_muons_steps_equal_pytorchs(shape):
    """To 3%: PyTorch iterates in bf16."""
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    ours, momentum = (torch.zeros(shape).contiguous(memory_format=layout) for _ in range(2))
    theirs = ours.flatten(1).clone()
    peer = torch.optim.Muon([theirs], 0.01, weight_decay=0, momentum=0.9, ns_steps=3, adjust_lr_fn="match_rms_adamw")
    for _ in range(10):
        grad = torch.randn_like(ours)
        theirs.grad = grad.flatten(1).clone()
        ours -= 0.01 * muon(grad, momentum)
        peer.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * theirs.norm()


def test_each_weight_has_exactly_one_optimiser_and_muons_decay(monkeypatch):
    agent, obs = Agent(Args(learning_rate=0.1, weight_decay=0.5), 6, CPU), torch.ones(1, 4, 64, 64)
    owned = [*agent.momenta.weights, *agent.optimizer.param_groups[0]["params"]]
    assert sorted(map(id, owned)) == sorted(map(id, agent.online.parameters()))
    assert [w.ndim for w in agent.momenta.weights] == [4, 4, 4, 4, 2]
    monkeypatch.setattr(speedrun, "muon", lambda grad, momentum: torch.ones_like(grad))
    expected = [0.95 * w - 0.1 for w in agent.momenta.weights]
    agent.update(Batch(obs, tensor([0]), torch.ones(1), obs, torch.ones(1)))
    torch.testing.assert_close(agent.momenta.weights, expected)


def test_frames_lose_their_mean_and_are_scaled_once():
    agent, inputs = Agent(Args(), 6, CPU), []
    frames = tensor([49, 151], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 4, 64, 64)
    agent.center(frames)
    for network in (agent.online, agent.target):
        network.convs.register_forward_pre_hook(lambda _, x: inputs.extend(x[0]))
        assert network(frames).shape == (2, 6, 61)
    assert [x.unique().item() for x in inputs] == pytest.approx([-1.6, 1.6] * 2)


def test_rows_are_drawn_by_priority_once_their_steps_are_complete():
    buffer = speedrun.PrioritizedReplay(Args(buffer_size=10, num_envs=2, n_step=2), (4, 1), torch.uint8, CPU)
    obs, no = np.zeros((2, 4, 1), np.uint8), np.zeros(2, bool)
    step = Transition(obs, np.zeros(2, int), np.zeros(2), obs, no, no, no)
    for _ in range(7):
        buffer.add(step)
    buffer.prioritize(torch.arange(10), tensor([9, 9, 0, 0.5, 0.25, 0.25, 2, math.nan, 0.5, 0.5]))
    buffer.add(step)  # in place of the oldest two
    expected = tensor([0.02, 0.5, 0.25, 0.25, 2, 1, 0.5, 0.5, 1, 1])
    assert torch.equal(buffer.priority.roll(-int(buffer.start)), expected)
    counts = torch.cat([buffer.draw(100, 2) for _ in range(100)]).bincount()
    torch.testing.assert_close(counts / 10_000, expected[:8] / expected[:8].sum(), atol=0.02, rtol=0)


def test_an_update_gives_the_rows_that_it_drew_their_errors(script, train, spy, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    gathers, priorities = spy(speedrun.ReplayBuffer, "gather"), spy(speedrun.PrioritizedReplay, "prioritize")
    monkeypatch.setattr(Agent, "update", lambda *_: {"td_error": tensor([1.0, 4, 9, 16])})
    train(f"{tiny_atari(script)} --total-timesteps 8 --priority-alpha 0.5 --n-step 2 --gamma 0.7")
    assert gathers[-1][1] is priorities[-1][1] and gathers[-1][2:] == (2, 0.7)
    assert priorities[-1][2].tolist() == [1, 2, 3, 4]


def test_the_schedules_and_periods_that_the_loop_uses_across_a_resume(script, train, interrupted, spy, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    centers, rates, update = spy(Agent, "center"), [], Agent.update

    def noted(agent, batch):
        rates.append(1000 * agent.optimizer.param_groups[0]["lr"].item())
        return update(agent, batch)

    monkeypatch.setattr(Agent, "update", noted)
    flags = "--learning-rate 0.001 --train-frequency 20"
    flags += " --exploration-steps 100 --end-e 0.1 --log-frequency 51"
    interrupted(f"{tiny_atari(script)} {flags} --total-timesteps 200 --run-dir run", 50)
    assert train("--resume run")["updates"] == 10 and len(centers) == 1
    assert rates == pytest.approx([0.905 - 0.1 * i for i in range(10)])
    assert column("run", "progress", "epsilon") == pytest.approx([0.55, 0.1, 0.1, 0.1])


def test_the_log_gets_the_whole_score_and_the_learner_its_lives(script, train, spy, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    adds = spy(speedrun.ReplayBuffer, "add")
    result = train(f"{tiny_atari(script)} --total-timesteps 6 --eval-episodes 1 --run-dir run")
    batch = held(adds[0][0])
    assert column("run", "episodes", "return") == result["eval_returns"] == [21]
    assert batch.reward.tolist() == [1, -1, 1, -1, 1, -1] and batch.discount.tolist() == [1, 0, 1, 0, 1, 0]
    assert batch.action[::2].tolist() == [1, 1, 1]


def test_the_end_of_a_game_without_lives_costs_nothing(script, train, spy):
    adds = spy(speedrun.PrioritizedReplay, "add")
    flags = "--total-timesteps 1200 --learning-starts 2000 --buffer-size 2000 --run-dir run"
    train(f"{tiny_atari(script)} --env-id ALE/Pong-v5 {flags}")
    assert [t.reward.item() for _, t in adds if t.terminated] == [-1]


@pytest.mark.parametrize("settings", [{"env_id": "ALE/Breakout-v5"}, {"sticky_actions": 0.5}], ids=str)
def test_its_games_are_the_references(settings):
    settings = {"env_id": "PongNoFrameskip-v4"} | settings | {"env_kwargs": {"max_num_frames_per_episode": 1000}}
    ours = started(speedrun, Args(**settings, threads=1), [1, 2])
    theirs = started(qrdqn_atari, qrdqn_atari.Args(**settings, frame_size=64), [1, 2])
    for action in np.random.default_rng(0).integers(4, size=(300, 2)):
        ours.send(action)
        np.testing.assert_equal(ours.recv(), theirs.step(action))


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
    assert len(videos) == 2 and max(map(len, videos)) == len(sends) and videos[0][0].shape == (210, 160, 3)
    envs = sends[0][0]
    for _ in range(30):  # the twins are still in step, sticky actions and all
        envs.send(np.array([2, 3]))
        envs.recv()
    seen = torch.nn.functional.adaptive_avg_pool2d(tensor(envs.pictures[0, -1]).float().mean(2)[None], 64)[0]
    assert np.corrcoef(seen[57:60].flatten(), envs.obs[0, -1, 57:60].flatten())[0, 1] > 0.9  # the paddle's rows


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--env-id CartPole-v1", "needs Atari"),
        ("--env-id Pong-v4", "frame skip of 4"),
        ("--env-id odd_tasks:BonusPong-v0", "takes no wrappers"),
        (f"--env-kwargs '{json.dumps({'mode': 1})}'", "only the settings"),
        ("--buffer-size 100", "--n-step"),
        ("--buffer-size 1e9", "GiB; lower --buffer-size"),
    ],
)
def test_what_it_cannot_play_is_refused(train, flags, phrase):
    with pytest.raises(speedrun.UsageError, match=phrase):
        train(flags)
    assert not Path("runs").exists()


def test_an_average_that_would_never_move_is_refused(capsys):
    with pytest.raises(SystemExit):
        speedrun.parse_args(["--tau", "0"])
    assert "--tau" in capsys.readouterr().err
