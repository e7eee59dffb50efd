"""QR-DQN's loss and targets, against hand arithmetic and a slow loop."""

import itertools

import pytest
import qrdqn_atari
import torch
from helpers import CPU
from qrdqn_atari import Agent, Args, Batch, QuantileNetwork, of_action, quantile_huber_loss, quantile_targets
from torch import nn, tensor


def looped_loss(quantiles, targets, tau, kappa):
    total = 0
    for b, i, j in itertools.product(*map(range, (*quantiles.shape, targets.shape[1]))):
        u = targets[b, j] - quantiles[b, i]
        huber = u.abs() if kappa == 0 else u**2 / 2 if u.abs() <= kappa else kappa * (u.abs() - kappa / 2)
        total = total + abs(tau[b, i] - float(u < 0)) * huber
    return total / targets.numel()


def test_worked_example():
    quantiles, targets = tensor([[0.0, 1.0]]), tensor([[0.5, 2.0, 3.0]])
    assert quantile_huber_loss(quantiles, targets) == pytest.approx(0.854167, abs=1e-6)
    assert quantile_huber_loss(quantiles, targets, sum_over_quantiles=False) == pytest.approx(0.427083, abs=1e-6)
    assert quantile_huber_loss(quantiles, targets, tensor([0.75, 0.25])) == pytest.approx(1.229167, abs=1e-6)


@pytest.mark.parametrize("kappa", [0.0, 0.3, 1.0, 2.5])
@pytest.mark.parametrize("levels", ["midpoints", "shared", "per row"])
def test_value_and_gradient_equal_the_plain_formula(kappa, levels):
    quantiles = (2 * torch.randn(3, 5, dtype=torch.float64)).requires_grad_()
    targets = 2 * torch.randn(3, 7, dtype=torch.float64)
    targets[0, :3] = quantiles[0, 0].item()  # ties
    cum_prob = {"midpoints": None, "shared": torch.rand(5).double(), "per row": torch.rand(3, 5).double()}[levels]
    tau = tensor([0.1, 0.3, 0.5, 0.7, 0.9], dtype=torch.float64) if cum_prob is None else cum_prob
    losses = (
        quantile_huber_loss(quantiles, targets, cum_prob, kappa),
        looped_loss(quantiles, targets, tau.expand(3, 5), kappa),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, quantiles) for loss in losses))


def test_a_nan_target_gives_a_nan_loss():
    targets = torch.randn(2, 7)
    targets[1, 3] = torch.nan
    assert quantile_huber_loss(torch.randn(2, 5), targets).isnan()


def test_small_errors_survive_large_returns():
    quantiles, targets = 1000 + torch.randn(2, 20) / 10, 1000 + torch.randn(2, 7) / 10
    tau = (torch.arange(20).expand(2, 20) + 0.5) / 20
    exact = looped_loss(quantiles.double(), targets.double(), tau, 1.0)
    assert quantile_huber_loss(quantiles, targets).item() == pytest.approx(exact.item(), rel=1e-4)


def test_the_minimum_lies_at_the_quantiles():
    quantiles = torch.zeros(1, 4, requires_grad=True)
    optimizer = torch.optim.Adam([quantiles], 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        quantile_huber_loss(quantiles, torch.linspace(0, 1, 401)[None], kappa=0).backward()
        optimizer.step()
    assert quantiles[0].tolist() == pytest.approx([0.125, 0.375, 0.625, 0.875], abs=0.01)


def test_rows_never_meet_other_rows():
    values = tensor([[1.0], [2.0], [3.0]])
    assert quantile_huber_loss(values, values) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: quantile_huber_loss(torch.ones(3, 2), torch.ones(3)),
        lambda: quantile_huber_loss(torch.ones(3, 2), torch.ones(1, 2)),
        lambda: quantile_huber_loss(torch.ones(3, 2), torch.ones(3, 2), torch.ones(3, 1)),
        lambda: quantile_targets(torch.ones(3, 1), torch.ones(3), torch.ones(3, 4, 2), torch.ones(3, 4)),
        lambda: of_action(torch.ones(3, 4, 2), torch.zeros(3, 1, dtype=torch.long)),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call):
    with pytest.raises(AssertionError):
        call()


class Fixed(nn.Module):
    def __init__(self, quantiles):
        super().__init__()
        self.quantiles = tensor(quantiles)

    def forward(self, obs):
        return self.quantiles.expand(len(obs), -1, -1)


@pytest.mark.parametrize(("double", "expected"), [(False, [[6.0, 7.0, 11.0]]), (True, [[1.0, 2.0, 15.0]])])
def test_who_picks_the_next_action(double, expected, spy):
    agent, calls = Agent(Args(double=double), [1, 1], 2, CPU), spy(qrdqn_atari, "quantile_huber_loss")
    agent.online = Fixed([[9.0, 9.0, 9.0], [1.0, 2.0, 3.0]])
    agent.target = Fixed([[0.0, 2.0, 28.0], [10.0, 12.0, 20.0]])  # the best mean is not the best top quantile
    agent.loss(Batch(torch.ones(1, 1, 1), tensor([1]), tensor([1.0]), torch.ones(1, 1, 1), tensor([0.5])))
    assert [x.tolist() for x in calls[0]] == [[[1.0, 2.0, 3.0]], expected]


def test_acting_is_greedy_in_the_mean():
    agent = Agent(Args(), [1, 1], 3, CPU)
    agent.online = Fixed([[-9.0, 9.0], [1.0, 3.0], [1.5, 1.5]])
    assert agent.act(torch.ones(1, 1, 1)).tolist() == [1]


def test_dueling_centres_the_advantages_of_each_quantile():
    network = QuantileNetwork(Args(dueling=True, num_quantiles=3), [1, 1], 2)
    nn.init.zeros_(network.head.weight)
    network.head.bias.data = tensor([10.0, 20, 30, 1, 2, 3, 3, 6, 9])
    assert network(torch.ones(1, 1, 1)).tolist() == [[[9, 18, 27], [11, 22, 33]]]
