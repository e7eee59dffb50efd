"""The classic-control table is of the plain algorithms at the published settings, and its peer gets the same ones."""

from dataclasses import replace

import classic_peer
import pytest
from toolkit import experiment
from toolkit.scripts import import_script

COLUMNS = ["total_timesteps", "learning_rate", "anneal_lr", "batch_size", "buffer_size", "learning_starts", "gamma"]
COLUMNS += ["target_network_frequency", "train_frequency", "gradient_steps", "exploration_fraction", "end_e"]
CARTPOLE = (50_000, 2.3e-3, False, 64, 100_000, 1_000, 0.99, 256, 256, 128, 0.16, 0.04)
MOUNTAIN_CAR = (120_000, 4e-3, False, 128, 10_000, 1_000, 0.98, 600, 16, 8, 0.2, 0.07)
ACROBOT = (100_000, 6.3e-4, False, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1)
LANDER = (100_000, 1.5e-3, True, 128, 100_000, 10_000, 0.995, 256, 256, 256, 0.24, 0.18)
ZOO = {  # the RL Baselines3 Zoo's settings and quantiles. A target copy within each burst's period is one a burst
    ("DQN", "CartPole-v1"): (CARTPOLE, None),
    ("DQN", "MountainCar-v0"): (MOUNTAIN_CAR, None),
    ("DQN", "Acrobot-v1"): (ACROBOT, None),
    ("DQN", "LunarLander-v3"): (ACROBOT, None),
    ("QR-DQN", "CartPole-v1"): (CARTPOLE, 10),
    ("QR-DQN", "MountainCar-v0"): (MOUNTAIN_CAR, 25),
    ("QR-DQN", "Acrobot-v1"): (ACROBOT, 25),
    ("QR-DQN", "LunarLander-v3"): (LANDER, 170),
}


@pytest.fixture(scope="module")
def settings():
    runs = experiment.plan(experiment.read(classic_peer.FILE, experiment.Experiment), classic_peer.FILE)
    return {(x.name, x.task): import_script(x.script).parse_args(x.flags) for x in runs if x.seed == 1}


@pytest.mark.parametrize("row", ZOO, ids=" ".join)
def test_a_row_is_plain_and_has_the_published_settings(row, settings):
    args = vars(settings[row])
    assert (tuple(args[name] for name in COLUMNS), args.get("num_quantiles")) == ZOO[row]
    assert (args["hidden_sizes"], args["n_step"], args["num_envs"]) == ((256, 256), 1, 1)
    assert not any(args.get(name) for name in ("double", "dueling", "layer_norm", "prioritized", "weight_decay"))


@pytest.mark.parametrize("row", ZOO, ids=" ".join)
def test_the_peer_has_the_same_settings_and_by_itself_our_epsilon_and_clipping(row, settings):
    args, peer = settings[row], classic_peer.peer_of(replace(settings[row], device="cpu"))
    assert peer.policy.optimizer.defaults["eps"] == pytest.approx(args.adam_eps)
    assert peer.max_grad_norm == vars(args).get("max_grad_norm")
    found = (args.total_timesteps, peer.lr_schedule(1), peer.lr_schedule(0) == 0, peer.batch_size, peer.buffer_size)
    found += (peer.learning_starts, peer.gamma, peer.target_update_interval, peer.train_freq.frequency)
    found += (peer.gradient_steps, peer.exploration_fraction, peer.exploration_final_eps)
    assert (found, getattr(peer, "n_quantiles", None)) == ZOO[row] and peer.policy.net_arch == [256, 256]


def test_the_peer_scores_each_algorithm_and_seed(capsys):
    classic_peer.main(seeds=(7, 8), flags="--total-timesteps 256 --eval-episodes 10")
    header, *rows = (line.split(",") for line in capsys.readouterr().out.splitlines())
    assert header == ["name", "task", "seed", "steps", "evaluation"]
    assert [row[:4] for row in rows] == [[x, "CartPole-v1", seed, "256"] for x in ("DQN", "QR-DQN") for seed in "78"]
    assert all(8 <= float(row[4]) < 200 for row in rows)  # no update has been made


def test_the_peer_refuses_a_task_that_the_table_lacks():
    with pytest.raises(SystemExit, match="no runs on Taxi-v4"):
        classic_peer.main(tasks=("Taxi-v4",))
