"""SAC-discrete: its losses against hand arithmetic and a slow loop, its memory, and what it learns."""

import copy
import itertools
import math
import shlex

import numpy as np
import pytest
import sacd_rnn_pomdp as sacd
import torch
from helpers import CPU, checkpoint, column, counter, stacked, tiny, without_memory
from torch import tensor

pytestmark = pytest.mark.scripts("sacd_rnn_pomdp")
PARTS = {"observation": {"shape": [5], "dtype": "float32", "classes": 0, "divisor": 1}}
SMALL = {"memory_size": 6, "embedding_size": 4, "hidden_sizes": (7,), "buffer_size": 500, "initial_alpha": 0.5}


def make_agent(**settings):
    agent = sacd.Agent(sacd.Args(**SMALL | settings), PARTS, 3, CPU)
    for weight in agent.target.parameters():  # so that a mix-up of the two critics shows
        weight += 0.3 * torch.randn_like(weight)
    return agent


def episode(length, terminated, rng):
    """The length + 1 rows of a random episode."""
    return [
        {
            "observation": rng.normal(size=5).astype(np.float32),
            "action": np.int32(rng.integers(3) if t else -1),
            "reward": np.float32(rng.normal() if t else 0),
            "terminated": np.bool_(terminated and t == length),
        }
        for t in range(length + 1)
    ]


def tensors(rows):
    return {name: torch.from_numpy(x) for name, x in stacked(rows).items()}


def everything(agent, episodes):
    """A replay that holds `episodes`, and all its windows: lane, first row, steps of burn-in, all steps."""
    buffer, windows = sacd.SequenceReplay(agent.args, PARTS, CPU), []
    for rows in episodes:
        for start in range(0, len(rows) - 1, buffer.window):
            burn_in, steps = min(start, buffer.burn_in), min(buffer.window, len(rows) - 1 - start)
            windows.append([0, buffer.rows_added + start - burn_in, burn_in, burn_in + steps])
        for row, next_row in itertools.pairwise(rows):
            buffer.add(stacked([row]), stacked([next_row]), np.array([next_row is rows[-1]]))
    return buffer, tensor(windows)


@pytest.fixture
def episodes():
    rng = np.random.default_rng(0)
    return [episode(1, True, rng), episode(2, False, rng), episode(5, True, rng)]


def test_the_soft_value_is_an_expectation():
    value = sacd.soft_value(tensor([0.25, 0.75]).log(), tensor([1.0, 3.0]), tensor(0.5))
    assert value.item() == pytest.approx(2.78117, abs=1e-5)


@pytest.mark.parametrize(("ratio", "rises"), [(0.98, True), (0.7, False)])
def test_the_temperature_moves_towards_the_target_entropy(episodes, ratio, rises):
    agent = sacd.Agent(sacd.Args(**SMALL, target_entropy=ratio), PARTS, 2, CPU)
    agent.online.actor.output.weight.data.zero_()
    agent.online.actor.output.bias.data = tensor([0.25, 0.75]).log()
    buffer, windows = everything(agent, episodes)
    assert agent.update(buffer.gather(windows, 5, CPU))["entropy"].item() == pytest.approx(0.5623, abs=1e-4)
    assert agent.online.log_alpha.item() - math.log(0.5) == pytest.approx(3e-4 if rises else -3e-4, rel=1e-2)


@pytest.mark.parametrize("alpha", [0, 0.2])
def test_a_fixed_temperature_stays(script, train, alpha):
    train(f"{counter(script)} --alpha {alpha} --total-timesteps 40 --log-frequency 20 --run-dir run")
    assert column("run", "progress", "alpha") == pytest.approx([alpha] * 2)


def test_lambda_targets_by_hand():
    one_step, later_q = tensor([[1.0, 1], [2, 2], [4, math.nan]]), tensor([[1.0, 1], [2, math.nan]])
    targets = sacd.lambda_targets(one_step, later_q, ~one_step.isnan(), 0.5)
    assert targets[:, 0].tolist() == [1 + 0.5 * (3 - 1), 2 + 0.5 * (4 - 2), 4]
    assert targets[:2, 1].tolist() == [1 + 0.5 * (2 - 1), 2]


def test_the_twin_loss_by_hand():
    q, targets = tensor([[[1.0, 2, 3]], [[1, 2, 8]]]), tensor([[1.0, 1, 3]])
    assert sacd.twin_loss(q, targets, None).tolist() == [[0, 2, 25]]
    assert sacd.twin_loss(q, targets, 2.0).tolist() == [[0, 2, 2 * 2 * 5 - 4]]
    with pytest.raises(AssertionError):
        sacd.twin_loss(q, targets[..., None], None)


def slow_losses(agent, episodes):
    """The critics', the actor's and the temperature's mean losses, one step and one action at a time."""
    args, net, alpha, losses = agent.args, agent.online, agent.online.log_alpha.exp().item(), []

    def at_end(rows):
        inputs = {name: x[:, None] for name, x in tensors(rows).items()}
        features = net.critic.history(inputs)[0]
        pi = net.actor(features.detach() if args.shared_memory else net.actor_history(inputs)[0])[-1, 0].softmax(0)
        return pi, net.critic(features)[:, -1, 0], agent.target(agent.target.history(inputs)[0])[:, -1, 0]

    def value(pi, q):
        return sum(pi[a] * (min(q[0, a].item(), q[1, a].item()) - alpha * pi[a].log()) for a in range(3))

    for rows in episodes:
        correction = 0.0
        for t in reversed(range(len(rows) - 1)):
            (pi, q, old_q), (next_pi, _, next_q), after = at_end(rows[: t + 1]), at_end(rows[: t + 2]), rows[t + 1]
            target, action = float(after["reward"]), after["action"]
            if not after["terminated"]:
                target += args.gamma * (value(next_pi, next_q).item() + args.td_lambda * correction)
            correction = target - old_q[:, action].min().item()
            entropy = -sum(p.item() * math.log(p.item()) for p in pi)
            critics = (q[0, action] - target) ** 2 + (q[1, action] - target) ** 2
            losses.append(torch.stack([critics, -value(pi, q), net.log_alpha * (entropy - 0.7 * math.log(3))]))
    return torch.stack(losses).mean(0)


@pytest.mark.parametrize("memory", ["lstm", "gru", "none"])
@pytest.mark.parametrize("extras", [{}, {"td_lambda": 0.8, "shared_memory": True, "dueling": True}], ids=len)
@pytest.mark.parametrize("grouped", [False, True])
def test_losses_and_gradients_equal_a_slow_loop(episodes, memory, extras, grouped):
    agent = make_agent(memory=memory, **extras)
    slow, (buffer, windows) = copy.deepcopy(agent), everything(agent, episodes)
    groups = [windows[:2], windows[2:]] if grouped else [windows]
    for weight in agent.online.parameters():
        weight.grad = torch.ones_like(weight)  # as if left by an earlier update
    metrics = agent.update(*(buffer.gather(group, group[:, -1].max(), CPU) for group in groups))
    (expected := slow_losses(slow, episodes)).sum().backward()
    assert [metrics["qf_loss"].item(), metrics["actor_loss"].item()] == pytest.approx(expected[:2].tolist(), rel=1e-5)
    for ours, theirs in zip(agent.online.parameters(), slow.online.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-6)


def test_garbage_in_the_padding_changes_nothing(episodes):
    clean = make_agent(td_lambda=0.9)
    dirty, (buffer, windows) = copy.deepcopy(clean), everything(clean, episodes)
    batch = buffer.gather(windows, 7, CPU)
    assert batch.mask.sum() == 8
    expected = clean.update(batch)
    for name, garbage in {"observation": 1e3, "action": 2, "reward": -1e3, "terminated": False}.items():
        batch.rows[name][1:][~batch.mask] = garbage
    torch.testing.assert_close(dirty.update(batch), expected, rtol=0, atol=0)
    for first, second in zip(clean.online.parameters(), dirty.online.parameters(), strict=True):
        assert torch.equal(first.grad, second.grad)


def test_a_long_enough_burn_in_gives_the_loss_of_whole_episodes(episodes):
    def loss(**settings):
        torch.manual_seed(0)
        buffer, windows = everything(agent := make_agent(**settings), episodes)
        return agent.update(buffer.gather(windows, 5, CPU))["qf_loss"].item()

    assert loss(window=2, burn_in=4) == pytest.approx(loss(), rel=1e-6)
    assert loss(window=2, burn_in=0) != pytest.approx(loss(), rel=1e-4)


@pytest.mark.parametrize("memory", ["lstm", "gru"])
@pytest.mark.parametrize("shared", [False, True])
def test_acting_equals_the_unroll_and_forgets_the_last_episode(episodes, memory, shared):
    agent, (one, two, five) = make_agent(memory=memory, shared_memory=shared), episodes
    state, acted = None, []
    for rows in zip([*one, *two, *five], [*five, *one, *two], strict=True):  # the resets fall on different steps
        logits, state = agent.act(tensors(rows), state)
        acted.append(logits)
    history = agent.online.critic.history if shared else agent.online.actor_history
    unrolled = agent.online.actor(history({k: x[:, None] for k, x in tensors(five).items()})[0])[:, 0]
    for stepwise in (torch.stack(acted)[5:, 0], torch.stack(acted)[:6, 1]):
        torch.testing.assert_close(stepwise, unrolled, rtol=0, atol=1e-5)


def test_training_samples_the_policy_and_evaluation_takes_its_mode(episodes):
    agent, rows = make_agent(), stacked(episodes[0][:1] * 6000)
    agent.online.actor.output.weight.data.zero_()
    agent.online.actor.output.bias.data = tensor([0.1, 0.6, 0.3]).log()
    assert np.bincount(agent.policy(np.random.default_rng(0))(rows)) / 6000 == pytest.approx([0.1, 0.6, 0.3], abs=0.02)
    assert set(agent.policy()(rows)) == {1}


def test_every_weight_moves_and_the_target_follows_by_tau(episodes):
    agent = make_agent(tau=0.25)
    before, (buffer, windows) = copy.deepcopy(agent), everything(agent, episodes)
    agent.update(buffer.gather(windows, 5, CPU))
    assert not any(map(torch.equal, agent.online.parameters(), before.online.parameters()))
    for new, old, online in zip(
        *(x.parameters() for x in (agent.target, before.target, agent.online.critic)), strict=True
    ):
        torch.testing.assert_close(new, 0.75 * old + 0.25 * online)


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_the_memory_span_sets_how_long_units_remember(memory):
    rnn = sacd.History(sacd.Args(memory=memory, memory_size=3, memory_span=100), PARTS, 3).rnn
    rnn.weight_hh_l0.data.zero_()
    state = (torch.ones(1, 1, 3),) * 2 if memory == "lstm" else torch.ones(1, 1, 3)
    kept = rnn(torch.zeros(1, 1, rnn.input_size), state)[1][-1]
    assert kept.flatten().tolist() == pytest.approx([1 / 2, 10 / 11, 100 / 101])


def test_the_value_scale_and_the_dueling_head_by_hand(episodes):
    critic = sacd.TwinCritic(sacd.Args(memory="none", dueling=True, value_scale=10.0), PARTS, 3)
    for head in critic.heads:
        head.output.weight.data.zero_()
        head.output.bias.data = tensor([2.0, 1, 2, 6])
    features = critic.history({"observation": torch.ones(1, 1, 5)})[0]
    assert critic(features)[:, 0, 0].tolist() == [[18, 19, 23]] * 2


@pytest.mark.parametrize("memory", ["lstm", "none"])
@pytest.mark.parametrize(("ending", "expected"), [("truncated", 10), ("terminated", 1)])
def test_a_time_limit_is_not_death(script, train, spy, monkeypatch, memory, ending, expected):
    forward, losses = sacd.TwinCritic.forward, spy(sacd, "twin_loss")
    monkeypatch.setattr(sacd.TwinCritic, "forward", lambda self, features: 10 + 0 * forward(self, features))
    flags = counter(script, length=1, ending=ending)
    train(f"{without_memory(flags) if memory == 'none' else flags} --alpha 0 --gamma 0.9 --total-timesteps 4")
    assert losses[0][1].flatten().tolist() == pytest.approx([expected] * 4)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("--memory none", (1, 256)),
        ("--memory none --td-lambda 0.5", (3, 32)),
        ("", (3, 32)),
        ("--batch-size 5", (3, 5)),
    ],
)
def test_the_default_batches(train, spy, flags, shape):
    updates = spy(sacd.Agent, "update")
    train(
        f"--env-id toy_envs:Counter-v0 --learning-starts 63 --total-timesteps 64 --threads 1 --eval-episodes 0 {flags}"
    )
    assert [batch.mask.shape for _, batch in updates] == [shape]


def test_the_defaults_are_the_published_settings():
    def settings(flags):
        a = sacd.parse_args(shlex.split(flags))
        assert (a.learning_rate, a.tau, a.memory_size, a.hidden_sizes, a.td_lambda) == (3e-4, 0.005, 128, (128, 128), 0)
        return a.total_timesteps, a.learning_starts, a.train_frequency, a.gamma, a.alpha or a.target_entropy

    assert settings("") == (11_000, 1_000, 1, 0.9, 0.7)
    assert settings("--env-id LunarLander-V") == (205_000, 5_000, 5, 0.99, 0.5)
    assert settings("--env-id LunarLander-v3") == (505_000, 5_000, 1, 0.99, 0.7)
    assert settings("--env_id=DelayedCatch")[2:] == (4, 0.99, 0.1)
    assert settings("--gamma 0.5 --env-id DelayedCatch")[2:] == (4, 0.5, 0.1)


@pytest.mark.long
@pytest.mark.parametrize(("memory", "low", "high"), [("lstm", 0.97, 1), ("gru", 0.97, 1), ("none", 0.2, 0.45)])
def test_recalling_a_cue_needs_memory(train, memory, low, high):
    flags = "--preset fast --env-id toy_envs:Recall-v0 --total-timesteps 12000 --eval-episodes 200 --threads 1"
    flags += " --td-lambda 0" * (memory == "none")  # single steps are quicker
    assert low <= train(f"{flags} --memory {memory} --device cpu")["eval_mean"] <= high


def test_a_resume_keeps_the_temperature_and_goes_on_tuning(script, train):
    train(f"{tiny(script)} --total-timesteps 40 --log-frequency 40 --run-dir run")
    train("--resume run --total-timesteps 80")
    first, second = column("run", "progress", "alpha")
    assert [math.log(first), math.log(second)] == pytest.approx([-10 * 3e-4, -20 * 3e-4], rel=0.05)
    assert checkpoint("run")["agent"]["online"]["log_alpha"].exp().item() == second
