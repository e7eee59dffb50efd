"""DQN's loss, its extensions and its priorities, against hand arithmetic."""

import itertools

import dqn_atari
import numpy as np
import pytest
import torch
from dqn_atari import Agent, Args, Batch, PrioritizedReplay, QNetwork, Transition, q_targets, td_loss
from helpers import CPU, checkpoint, counter, tiny
from torch import nn, tensor

pytestmark = pytest.mark.scripts("dqn_atari")


def test_worked_losses():
    q, targets = tensor([0.0, 1.0]), tensor([1.0, 3.0])
    assert td_loss(q, targets) == 2.5
    assert td_loss(q, targets, tensor([1, 1 / 3])) == pytest.approx(1.1667, abs=1e-4)
    assert td_loss(q, targets, huber=True) == (0.5 + 1.5) / 2
    assert td_loss(tensor([1.0, 2, 3]), tensor([1.0, 2, 3])) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda row, col: td_loss(row, col),
        lambda row, col: td_loss(row, row, col),
        lambda row, col: q_targets(col, row, torch.ones(3, 2), torch.ones(3, 2)),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call):
    with pytest.raises(AssertionError):
        call(torch.ones(3), torch.ones(3, 1))


@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 20), (True, 1 + 0.5 * 4)])
def test_who_picks_the_next_action(double, target):
    agent = Agent(Args(double=double), [1, 1], 2, CPU)
    agent.online, agent.target = (lambda obs: tensor([[9.0, 2.0]])), (lambda obs: tensor([[4.0, 20.0]]))
    loss, metrics = agent.loss(Batch(None, tensor([1]), tensor([1.0]), None, tensor([0.5])), tensor([0.5]))
    assert (loss, metrics["td_error"], metrics["q_values"]) == (0.5 * (target - 2) ** 2, target - 2, 2)
    assert agent.act(None).tolist() == [0]


def test_dueling_centres_the_advantages():
    network = QNetwork(Args(dueling=True), [1, 1], 3)
    nn.init.zeros_(network.head.weight)
    network.head.bias.data = tensor([10.0, 1, 2, 6])
    assert network(torch.ones(1, 1, 1)).tolist() == [[8, 9, 13]]


def random_batch():
    return Batch(torch.randn(4, 1, 2), tensor([0, 1, 0, 1]), torch.ones(4), torch.randn(4, 1, 2), torch.ones(4))


def test_weight_decay_shrinks_every_weight_and_no_target():
    agent = Agent(Args(learning_rate=0.1, weight_decay=0.5), [1, 2], 2, CPU)
    agent.update(random_batch(), torch.zeros(4))  # no gradient
    for online, target in zip(agent.online.parameters(), agent.target.parameters(), strict=True):
        torch.testing.assert_close(online, 0.95 * target)


def test_adams_epsilon_damps_the_first_step():
    agent = Agent(Args(learning_rate=0.1, adam_eps=3.0), [1, 2], 2, CPU)
    agent.update(random_batch())
    grad = agent.online.head.bias.grad
    torch.testing.assert_close(agent.target.head.bias - agent.online.head.bias, 0.1 * grad / (grad.abs() + 3))


def add_steps(buffer, count, resets=lambda: False):
    """Each row's reward is its number."""
    for _ in range(count):
        obs, number = np.zeros((buffer.num_envs, 1, 1), np.float32), buffer.rows_added + np.arange(buffer.num_envs)
        end = np.full(buffer.num_envs, resets())
        buffer.add(Transition(obs, 0 * number, number, obs, end, end & False, end))


def prioritized(size, num_envs, **settings):
    return PrioritizedReplay(Args(buffer_size=size, num_envs=num_envs, **settings), (1, 1), torch.float32, CPU)


def with_priorities(errors, alpha=1.0):
    add_steps(buffer := prioritized(len(errors), len(errors), priority_alpha=alpha), 1)
    buffer.prioritize(torch.arange(len(errors)), errors)
    return buffer


def test_worked_probabilities_and_weights():
    index, weight = with_priorities(tensor([1.0, -3.0])).draw(20_000, beta=1.0)
    assert (index.bincount() / 20_000).tolist() == pytest.approx([0.25, 0.75], abs=0.01)
    torch.testing.assert_close(weight, tensor([1, 1 / 3])[index])


@pytest.mark.parametrize("alpha", [0.0, 0.6])
def test_frequencies_follow_the_priorities_across_blocks(alpha):
    errors = 0.1 + 10 * torch.rand(1100) * torch.linspace(0, 1, 1100)
    index, weight = with_priorities(errors, alpha).draw(200_000, beta=0.5)
    expected = 200_000 * errors**alpha / (errors**alpha).sum()
    chi_squared = ((index.bincount(minlength=1100) - expected) ** 2 / expected).sum()
    assert abs(chi_squared - 1099) < 4 * (2 * 1099) ** 0.5
    torch.testing.assert_close(weight, (expected[index] / expected[index].min()) ** -0.5)


@pytest.mark.parametrize(("num_envs", "n_step"), [(1, 1), (3, 1), (2, 3)])
def test_exactly_the_rows_that_the_replay_can_give_have_priority(num_envs, n_step):
    """Through wrap-arounds, short episodes that evict rows early, and gaps longer than the replay."""
    rng, buffer = np.random.default_rng(0), prioritized(42, num_envs, n_step=n_step, priority_alpha=1.0)
    naive, highest = {}, 1.0
    for gap in [3, *rng.integers(4, size=40), 100, 1, 2]:
        add_steps(buffer, gap, lambda: rng.random() < 0.4)
        index, _ = buffer.draw(8, 1.0)
        valid = range(buffer.rows_added - len(buffer), buffer.rows_added - (n_step - 1) * num_envs)
        naive = {number: naive.get(number, highest) for number in valid}
        expected = np.zeros(256)
        expected[[number % 42 for number in naive]] = list(naive.values())
        np.testing.assert_allclose(buffer.priority, expected, atol=1e-4)
        numbers = buffer.gather(index, n_step, 0.0).reward
        assert set(numbers.tolist()) <= naive.keys()
        buffer.prioritize(index, numbers % 7 + 0.5)
        naive |= {number: number % 7 + 0.5 for number in numbers.tolist()}
        highest = max(highest, *naive.values())


def test_the_loop_weights_each_row_and_feeds_its_error_back(script, train, spy):
    losses, samples, updates = (
        spy(script, "td_loss"),
        spy(PrioritizedReplay, "draw"),
        spy(PrioritizedReplay, "prioritize"),
    )
    train(f"{counter(script, rewards=[0, 1, 9])} --prioritized --priority-beta 0.2 --total-timesteps 80")
    assert [samples[i][2].item() for i in (0, 9, 19)] == pytest.approx([0.24, 0.6, 1])
    for (q, targets, weight, _), (_, _, error) in zip(losses, updates, strict=True):
        assert torch.equal(error, targets - q) and weight.max() == 1
    assert min(weight.min() for _, _, weight, _ in losses) < 0.5


def test_a_loss_that_overflows_under_priorities_is_reported(script, train):
    with pytest.raises(script.UsageError, match="loss is not finite"):
        train(f"{counter(script, odd=[5, 3e38])} --prioritized --total-timesteps 200 --run-dir run")
    assert checkpoint("run")["counters"]["step"] == 0


EXTENSIONS = ["--double", "--dueling", "--n-step 3", "--prioritized"]


@pytest.mark.parametrize("flags", [" ".join(x) for n in range(5) for x in itertools.combinations(EXTENSIONS, n)])
def test_every_combination_finds_the_true_values(script, train, flags):
    """Rewards 1, 1.5, 5 at a discount of 0.5 are worth 3, 4 and 5."""
    flags += " --gamma 0.5 --end-e 1 --hidden-sizes 32 --batch-size 16 --learning-rate 0.03 --anneal-lr --num-envs 4"
    task = counter(script, rewards=[1, 1.5, 5], count_episodes=False)
    train(f"{task} {flags} --target-network-frequency 20 --total-timesteps 600 --run-dir run")
    network = QNetwork(Args(**checkpoint("run")["settings"]), [1, 2], 2)
    network.load_state_dict(checkpoint("run")["agent"]["online"])
    values = network(tensor([[[0.0, 0]], [[0, 1]], [[0, 2]]]))
    torch.testing.assert_close(values, tensor([[3.0, 3], [4, 4], [5, 5]]), atol=0.1, rtol=0)


def test_frozen_lake_is_learnt_from_one_hot_states(script, train, spy):
    updates = spy(Agent, "update")
    flags = (
        """--env-id FrozenLake-v1 --env-kwargs '{"is_slippery": false}' --num-envs 8 --gamma 0.9 --eval-episodes 5"""
    )
    flags += " --hidden-sizes 64 --batch-size 64 --train-frequency 8 --exploration-fraction 0.8 --total-timesteps 8000"
    assert train(f"{tiny(script)} {flags}")["eval_mean"] == 1
    assert torch.equal(updates[-1][1].obs.sort().values, torch.eye(16)[-1].expand(64, 1, 16))


def test_the_defaults_are_the_published_settings():
    a = dqn_atari.parse_args([])
    assert (a.total_timesteps, a.buffer_size, a.learning_starts, a.target_network_frequency) == (1e7, 1e6, 8e4, 1e3)
    assert (a.learning_rate, a.gamma, a.batch_size, a.train_frequency, a.gradient_steps) == (1e-4, 0.99, 32, 4, 1)
    assert (a.start_e, a.end_e, a.exploration_fraction, a.priority_alpha, a.priority_beta) == (1, 0.01, 0.1, 0.6, 0.4)
    assert not any([a.huber, a.max_grad_norm, a.weight_decay, a.double, a.dueling, a.prioritized, a.n_step > 1])
