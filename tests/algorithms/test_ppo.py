"""PPO's advantages, losses and rollouts, by hand and through the real loop."""

import json
import os

import ale_py
import numpy as np
import ppo_atari
import pytest
import torch
from helpers import CPU, column, counter, start, table, tiny_atari
from ppo_atari import Agent, Args, Batch, clipped_policy_loss, gae, normalize, value_loss
from torch import tensor
from toy_envs import ScriptedEmulator

pytestmark = pytest.mark.scripts("ppo_atari")


@pytest.fixture
def batches(monkeypatch):
    """A live list of the rollouts that the loop learns from."""
    seen, learn = [], ppo_atari.learn

    def recorded(args, agent, batch):
        seen.append(Batch(*(x.clone() for x in batch)))
        return learn(args, agent, batch)

    monkeypatch.setattr(ppo_atari, "learn", recorded)
    return seen


def values_are(monkeypatch, value):
    def forward(self, obs):
        return (torch.zeros(len(obs), 2) * self.actor.bias).log_softmax(1), value(obs[:, 0]) + 0 * self.critic.bias

    monkeypatch.setattr(ppo_atari.ActorCritic, "forward", forward)


@pytest.mark.parametrize(("ending", "expected"), [("truncated", [1.45, 1, 1]), ("terminated", [-2.6, -8, 1])])
def test_advantages_where_an_episode_ends(script, train, batches, monkeypatch, ending, expected):
    values_are(monkeypatch, lambda obs: torch.full((len(obs),), 10.0))
    flags = counter(script, length=2, ending=ending, rewards=[2])
    train(f"{flags} --num-steps 3 --total-timesteps 3 --gamma 0.9 --gae-lambda 0.5")
    assert batches[0].advantage.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("resume_at", [None, 4, 8])
def test_each_step_bootstraps_from_its_true_successor(script, train, interrupted, batches, monkeypatch, resume_at):
    """The value is the step's number: one more after every step, but 0 after a reset or a resume."""
    values_are(monkeypatch, lambda obs: obs[:, 1])
    flags = f"{counter(script, ending='truncated', rewards=[0])} --num-envs 2 --total-timesteps 24 --run-dir run"
    flags += " --gamma 1 --gae-lambda 0"
    if resume_at:
        interrupted(flags, resume_at)
    train("--resume run" if resume_at else flags)
    assert torch.cat([batch.advantage for batch in batches]).tolist() == [1] * 24


def test_gae_equals_the_sum_that_defines_it():
    reward, value, next_value = torch.randn(3, 9, 4)
    terminated, truncated = torch.rand(2, 9, 4) < 0.2
    expected = torch.zeros(9, 4)
    for t, env in np.ndindex(9, 4):
        for k in range(t, 9):
            delta = reward[k, env] + (0 if terminated[k, env] else 0.9 * next_value[k, env]) - value[k, env]
            expected[t, env] += (0.9 * 0.7) ** (k - t) * delta
            if terminated[k, env] or truncated[k, env]:
                break
    torch.testing.assert_close(gae(reward, value, next_value, terminated, truncated, 0.9, 0.7), expected)


def test_a_rollout_holds_only_real_steps(script, train, batches):
    train(f"{counter(script, rewards=[5, -3, 0.5])} --num-envs 2 --num-steps 7 --total-timesteps 14 --gamma 0")
    (batch,) = batches
    assert batch.obs[::2, 0].tolist() == [[1, 0], [1, 1], [1, 2], [2, 0], [2, 1], [2, 2], [3, 0]]
    assert (batch.value + batch.advantage)[::2].tolist() == pytest.approx([5, -3, 0.5, 5, -3, 0.5, 5])


def test_the_policy_loss_stops_only_gains_beyond_the_clip():
    ratio = tensor([1.5, 0.5, 1.5, 0.5, 1.1], requires_grad=True)
    loss = clipped_policy_loss(ratio, tensor([2.0, 2, -2, -2, 2]), 0.2)
    assert loss.tolist() == pytest.approx([-2.4, -1, 3, 1.6, -2.2])
    assert torch.autograd.grad(loss.sum(), ratio)[0].tolist() == [0, -2, 2, 0, -2]


def test_the_value_loss_takes_the_worse_of_clipped_and_plain():
    value, old, returns = tensor([2.0, -1.0]), torch.zeros(2), tensor([3.0, 3.0])
    assert value_loss(value, old, returns, None) == (1 + 16) / 4
    assert value_loss(value, old, returns, 0.5) == (6.25 + 16) / 4
    assert value_loss(returns, old, returns, None) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda row, col: clipped_policy_loss(row, col, 0.1),
        lambda row, col: value_loss(col, row, row, None),
        lambda row, col: normalize(row, row, col),
        lambda row, col: gae(row, col, col, row > 0, row > 0, 1, 1),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call):
    with pytest.raises(AssertionError):
        call(torch.ones(3), torch.ones(3, 1))


@pytest.mark.parametrize(("mask", "expected"), [([1, 1, 1, 0], [-1, 0, 1, 0]), ([0, 1, 0, 0], [0] * 4), ([0] * 4,) * 2])
def test_normalisation_ignores_forced_rows_and_stays_finite(mask, expected):
    advantage, mask = tensor([2.0, 4, 6, 99]), tensor(mask).float()
    assert (normalize(advantage, advantage, mask) * mask).tolist() == pytest.approx(expected)


def test_the_diagnostics_by_hand():
    agent = Agent(Args(norm_adv=False, clip_coef=0.2, clip_vloss=False), [1, 1], 2, CPU)
    agent.online = lambda obs: (tensor([[0.25, 0.75]] * 2).log(), tensor([1.0, 1.0]))
    old = tensor([0.5, 0.75]).log()  # ratios 0.5 and 1
    loss, parts = agent.loss(Batch(None, tensor([0, 1]), old, torch.zeros(2), tensor([2.0, 4.0]), torch.ones(2)))
    expected = {"policy_loss": -2.5, "entropy": 0.562335, "approx_kl": 0.096574, "clipfrac": 0.5, "value_loss": 2.5}
    assert {name: x.item() for name, x in parts.items()} == pytest.approx(expected, abs=1e-6)
    assert loss.item() == pytest.approx(-2.5 + 0.5 * 2.5 - 0.01 * 0.562335)


def test_every_forced_fire_is_marked_whatever_the_policy_drew(script, train, batches, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", ScriptedEmulator)
    train(f"{tiny_atari(script)} --num-steps 120 --total-timesteps 120 --gamma 0")
    (batch,) = batches
    assert batch.obs.dtype == torch.uint8
    assert batch.chosen.tolist() == [0, 1] * 60
    assert batch.action[::2].tolist() == [1] * 60 and len(batch.action[1::2].unique()) == 6
    assert (batch.value + batch.advantage).tolist() == pytest.approx([1, 0] * 60, abs=1e-6)


def test_forced_rows_train_the_value_and_leave_the_policy_alone():
    agent = Agent(Args(separate_critic=True, ent_coef=1), [1, 3], 4, CPU)
    torch.nn.init.normal_(agent.online.actor.weight, std=0.1)  # the entropy of an even policy has no gradient
    columns = torch.randn(8, 1, 3), torch.randint(4, (8,)), -1.4 + torch.randn(8) / 20, *torch.randn(2, 8)
    mixed = Batch(*columns, tensor([1.0] * 5 + [0.0] * 3))
    mixed.log_prob[5:], mixed.advantage[5:] = -200, 50
    policy = [*agent.online.bodies[0].parameters(), agent.online.actor.weight]
    full, chosen = (
        torch.autograd.grad(agent.loss(batch)[0], [*policy, agent.online.critic.bias])
        for batch in (mixed, Batch(*(x[:5] for x in mixed)))
    )
    torch.testing.assert_close(full[:-1], chosen[:-1])
    assert not torch.allclose(full[-1], chosen[-1])


def test_actions_are_drawn_from_the_policy():
    agent, probabilities = Agent(Args(), [1, 1], 3, CPU), np.array([0.1, 0.2, 0.7])
    agent.online = lambda obs: (tensor(probabilities).log().expand(len(obs), 3), torch.zeros(len(obs)))
    action, log_prob, _ = agent.sample(np.zeros((20_000, 1, 1)), np.random.default_rng(0))
    assert np.bincount(action) / 20_000 == pytest.approx(probabilities, abs=0.01)
    assert np.exp(log_prob) == pytest.approx(probabilities[action])


@pytest.mark.parametrize("flags", ["", "--center-frames"])
def test_each_rollout_starts_at_a_ratio_of_one(script, train, flags):
    """But for the first one that is centred, which sets the mean frame after it has been played."""
    train(f"{tiny_atari(script)} {flags} --total-timesteps 40 --log-frequency 20 --learning-rate 0.01 --run-dir run")
    assert max(column("run", "progress", "approx_kl")[bool(flags) :]) < 1e-9


def test_an_epoch_uses_each_row_once_in_a_new_order(script, train, spy):
    updates = spy(Agent, "update")
    flags = "--num-steps 11 --total-timesteps 11 --update-epochs 2 --num-minibatches 3"
    train(f"{counter(script, length=99)} {flags}")
    assert [len(batch.obs) for _, batch in updates] == [4, 4, 3] * 2
    first, second = torch.cat([batch.obs[:, 0, 1] for _, batch in updates]).view(2, 11).tolist()
    assert first != second and sorted(first) == sorted(second) == list(range(11))


@pytest.mark.parametrize(("flag", "updates"), [("", 8), ("--target-kl 100", 8), ("--target-kl 1e-6", 2)])
def test_a_target_kl_ends_the_epochs(script, train, flag, updates):
    """The first pass over a single minibatch has no KL, so the second is the first that can exceed the target."""
    flags = f"{counter(script)} --num-steps 16 --total-timesteps 16 --update-epochs 8 --learning-rate 0.05 {flag}"
    assert train(flags)["updates"] == updates


@pytest.mark.parametrize(("scale", "expected"), [(1, 1), (0.5, 0.75), (0, 0)])
def test_explained_variance_is_logged(script, train, monkeypatch, scale, expected):
    values_are(monkeypatch, lambda obs: scale * obs[:, 1])
    train(f"{counter(script, rewards=[0, 1, 2])} --gamma 0 --total-timesteps 4 --run-dir run")
    assert table("run", "progress")[0]["explained_variance"] == pytest.approx(expected, abs=1e-6)


def test_orthogonal_initialisation():
    network = Agent(Args(), [4, 84, 84], 6, CPU).online
    layers = network.bodies[0].encoder.layers[2], network.bodies[0].hidden[0], network.actor, network.critic
    for layer, gain in zip(layers, (2**0.5, 2**0.5, 0.01, 1), strict=True):
        weight = layer.weight.detach().flatten(1) / gain
        torch.testing.assert_close(weight @ weight.T, torch.eye(len(weight)), atol=1e-4, rtol=0)
        assert not layer.bias.any()


@pytest.mark.long
def test_memory_is_flat_however_long_an_episode_lasts(script):
    """Keeping one episode of these 40 kB observations would take 400 MB."""
    peaks = []
    for length in (100, 10_000):
        kwargs = json.dumps({"length": length, "size": 10_000})
        flags = "--preset classic --device cpu --threads 1 --eval-episodes 0 --hidden-sizes 2 --no-separate-critic"
        flags += " --num-envs 1 --num-steps 100 --update-epochs 1 --env-id toy_envs:Counter-v0"
        flags += f" --total-timesteps {max(length, 2000)} --run-dir {length}"
        process = start(script, [*flags.split(), "--env-kwargs", kwargs], stdout=None, stderr=None)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0 and column(str(length), "episodes", "length")[0] == length
        peaks.append(usage.ru_maxrss / 1024)
    assert peaks[1] < peaks[0] + 30


def test_the_defaults_are_the_published_settings():
    a = ppo_atari.parse_args([])
    assert (a.total_timesteps, a.num_envs, a.num_steps, a.update_epochs, a.num_minibatches) == (1e7, 8, 128, 4, 4)
    assert (a.learning_rate, a.anneal_lr, a.adam_eps, a.max_grad_norm) == (2.5e-4, True, 1e-5, 0.5)
    assert (a.gamma, a.gae_lambda, a.clip_coef, a.ent_coef, a.vf_coef) == (0.99, 0.95, 0.1, 0.01, 0.5)
    assert (a.clip_vloss, a.norm_adv, a.target_kl, a.separate_critic) == (True, True, None, False)
