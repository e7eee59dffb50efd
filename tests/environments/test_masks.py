"""Valid-action masks. The task raises at an illegal move."""

import json
import math
import shlex

import pytest
import torch
from helpers import CPU, REFERENCES, checkpoint, column, is_dqn, tiny
from torch import tensor

pytestmark = pytest.mark.scripts(*(name for name in REFERENCES if name != "ddpg_continuous"))


def schedule(script, **kwargs):
    return f"{tiny(script)} --env-id control_tasks:Schedule-v0 --env-kwargs '{json.dumps(kwargs)}' --num-envs 2"


@pytest.mark.parametrize("kwargs", [{"style": "shared", "first": -3}, {"style": "method", "cut": True}])
def test_no_move_is_illegal(script, train, interrupted, kwargs):
    """In the warm-up, in exploration, after a resume, in evaluation, and from `load_policy`."""
    flags = f"{schedule(script, **kwargs)} --total-timesteps 96 --eval-episodes 2 --run-dir run"
    flags += " --learning-starts 30" * hasattr(script.Args, "learning_starts")
    interrupted(flags + " --end-e 0.5 --eval-epsilon 0.5 --double --n-step 2" * is_dqn(script), 60)
    assert len(train("--resume run")["eval_returns"]) == 2
    assert all(abs(x) < 100 for name in ("q_values", "td_loss", "qf_loss", "entropy") for x in logged(name))
    policy, env = script.load_policy("run"), script.gym.make("control_tasks:Schedule-v0", **kwargs).unwrapped
    obs, _ = env.reset(seed=0)
    with pytest.raises(script.UsageError, match=r"policy\(observation, action_mask\)"):
        policy(obs)
    for _ in range(12):
        obs = env.step(policy(obs, env.todo))[0]
    assert not env.todo.any()


def test_a_mask_in_the_observation_is_obeyed(script, train):
    flags = f"{tiny(script)} --env-id hard_tasks:MaskInObservation-v0 --total-timesteps 60 --eval-episodes 3"
    train(flags + " --run-dir run" + " --learning-starts 30" * hasattr(script.Args, "learning_starts"))
    policy, env = script.load_policy("run"), script.gym.make("MaskInObservation-v0")
    for seed in range(20):
        obs = env.reset(seed=seed)[0]
        assert obs["action_mask"][policy(obs)] and policy(obs, [0, 0, 1, 0]) == 2
    with pytest.raises(AssertionError, match="forbidden"):
        train(f"{flags} --no-action-masks")


def logged(name):
    with open("run/progress.csv") as file:
        return column("run", "progress", name) if name in file.readline().split(",") else []


def test_masks_can_be_turned_off(script, train):
    with pytest.raises(ValueError, match="already done"):
        train(f"{schedule(script)} --total-timesteps 96 --no-action-masks --run-dir run")
    assert checkpoint("run")["settings"]["action_masks"] is False


@pytest.mark.scripts("dqn_atari", "ppo_control")
@pytest.mark.parametrize(
    ("style", "phrase"), [("indices", "action mask .* does not fit"), ("empty", "allows nothing"), ("late", "reset")]
)
def test_a_wrong_mask_is_named(script, train, style, phrase):
    with pytest.raises(script.UsageError, match=phrase):
        train(f"{schedule(script, style=style)} --total-timesteps 96")


def constant(layer, outputs):
    layer.weight.data.zero_()
    layer.bias.data = tensor(outputs)


@pytest.mark.dqns
@pytest.mark.parametrize("double", [False, True])
def test_the_target_takes_the_best_legal_action(script, double):
    settings = {"num_quantiles": 1, "kappa": 0} if hasattr(script.Args, "kappa") else {}
    agent = script.Agent(script.Args(hidden_sizes=(), double=double, **settings), [1, 1], 3, CPU)
    constant(agent.online.head, [0.0, 1, 9])
    constant(agent.target.head, [6.0, 4, 20])
    obs, next_obs = tensor([[[0.0, 1, 0, 0]]]), tensor([[[0.0, 1, 1, 0]]])
    loss = agent.loss(script.Batch(obs, tensor([0]), tensor([1.0]), next_obs, tensor([0.5])))[0]
    target = 1 + 0.5 * (4 if double else 6)
    assert loss.item() == (target / 2 if settings else target**2)
    assert agent.act(torch.cat([obs, next_obs])).tolist() == [0, 1]


@pytest.mark.scripts("ppo_atari", "ppo_control")
def test_the_entropy_counts_only_legal_actions(script, train):
    """A new policy is nearly uniform, and an episode has from 12 legal actions down to 1."""
    train(f"{schedule(script)} --num-steps 12 --total-timesteps 24 --run-dir run")
    assert column("run", "progress", "entropy") == pytest.approx([math.log(math.factorial(12)) / 12], rel=1e-3)


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_the_entropy_target_counts_only_legal_actions(script):
    args = script.parse_args(shlex.split("--memory none --hidden-sizes --gamma 1 --target-entropy 0.5"))
    agent = script.Agent(args, {"x": {"shape": [1], "dtype": "float32", "classes": 0, "divisor": 1}}, 4, CPU)
    constant(agent.online.actor.output, [0.0, 0, 0, 5])
    for head in (*agent.online.critic.heads, *agent.target.heads):
        constant(head.output, [1.0, 2, 6, 100])
    rows = {"x": torch.zeros(2, 1, 1), "action": tensor([[-1], [0]]), "reward": torch.zeros(2, 1)}
    rows |= {"terminated": torch.zeros(2, 1).bool(), "legal": tensor([[[1, 1, 0, 0]], [[1, 1, 1, 0]]])}
    loss, sums = agent.loss(script.Batch(rows, tensor([[True]])))
    loss.backward()
    assert sums["qf_loss"].item() == pytest.approx(2 * (3 + math.log(3) - 1) ** 2)
    assert sums["actor_loss"].item() == pytest.approx(-1.5 - math.log(2))
    assert agent.online.log_alpha.grad.item() == pytest.approx(0.5 * math.log(2))
