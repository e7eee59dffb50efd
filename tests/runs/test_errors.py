"""A user's mistake gets a message that names it, a failing exit status, and no run folder."""

import importlib
import json
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import REFERENCES, checkpoint, counter, is_ddpg, is_dqn, start, tiny
from toy_envs import Counter


@pytest.fixture
def refused(script, monkeypatch, capsys):
    def run(flags, *phrases):
        before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
        monkeypatch.setattr(sys, "argv", ["script.py", *shlex.split(flags)])
        with pytest.raises(SystemExit) as stop:
            script.main()
        if (message := stop.value.code) == 2:  # tyro has drawn its own
            message = " ".join(capsys.readouterr().err.replace("│", "").split())
        else:
            assert message.startswith("error: ") and "\n" not in message
        assert all(phrase in message for phrase in phrases), message
        assert before == {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    return run


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--env-id CartPole-v9", "v1"),
        ("--env-id no_such_module:Thing-v0", "no_such_module"),
        ("--env-kwargs '{colour: 1}'", "--env-kwargs"),
        ("--env-kwargs '[1]'", "--env-kwargs"),
        ("--gamma 1.5", "1.5 is not between 0 and 1"),
        ("--learning-rate nan", "--learning-rate"),
        ("--num-envs 0", "--num-envs"),
        ("--seed -1", "--seed"),
        ("--threads 0", "--threads"),
        ("--threads many", "--threads"),
        ("--hidden-sizes 64 0", "--hidden-sizes"),
        ("--total-timesteps 1.5", "whole number"),
        ("--preset quick", "fast"),
        ("--learnin-rate 1", "--learning-rate"),
        ("--device abacus", "cannot use abacus"),
        ("--device cpu --cuda-graphs", "no CUDA device"),
        ("--resume nowhere", "nowhere/checkpoint.pt"),
        ("--evaluate nowhere", "nowhere/checkpoint.pt"),
        ("--resume ''", "name a folder"),
        ("--evaluate ''", "name a folder"),
        ("--resume", "--resume"),
    ],
)
def test_a_wrong_flag(refused, flags, phrase):
    refused(flags, phrase)


@pytest.mark.atari
@pytest.mark.once
@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--env-id PongNoFrameskp-v4", "PongNoFrameskip"),
        ("--env-id ALE/Brekout-v5", "Breakout"),
        ("--env-id Pendulum-v1", "Discrete"),
        ("--env-id Pong-v4", "PongNoFrameskip-v4 or ALE/Pong-v5"),
        ("""--env-kwargs '{"obs_type": "ram"}'""", "RGB"),
        ("""--env-kwargs '{"obs_type": "rgb"}' --obs-type ram""", "give only --obs-type ram"),
        ("--env-id CartPole-v1 --sticky-actions 0.25", "--sticky-actions"),
        ("--env-id CartPole-v1 --obs-type ram", "--obs-type"),
    ],
)
def test_a_wrong_atari_flag(refused, flags, phrase):
    refused(flags, phrase)


REPLAY_MISTAKES = {
    "--batch-size 0": "--batch-size",
    "--buffer-size 10 --n-step 3": "--buffer-size",
    "--buffer-size 1e9": "GiB; lower --buffer-size",
    "--buffer-size 39 --n-step 3": "at least 40",
    "--eval-epsilon 2": "--eval-epsilon",
}
OWN_MISTAKES = {
    "qrdqn_atari": REPLAY_MISTAKES | {"--kappa -1": "--kappa", "--num-quantiles 0": "--num-quantiles"},
    "dqn_atari": REPLAY_MISTAKES
    | {
        "--priority-alpha -1": "--priority-alpha",
        "--weight-decay -1": "--weight-decay",
        "--max-grad-norm 0": "--max-grad-norm",
    },
    "ppo_atari": {
        "--num-envs 1 --num-steps 4 --num-minibatches 4": "--num-minibatches must be at most half",
        "--num-steps 1e8": "GiB; lower --num-steps",
        "--gae-lambda 2": "--gae-lambda",
        "--clip-coef 0": "--clip-coef",
        "--target-kl 0": "--target-kl",
    },
    "ppo_control": {
        "--num-steps 4 --num-minibatches 4": "--num-minibatches must be at most half",
        "--num-steps 1e10": "GiB; lower --num-steps",
        """--env-id control_tasks:Orders-v0 --env-kwargs '{"kind": "bits"}'""": "has the actions MultiBinary",
        """--env-id toy_envs:Nested-v0 --env-kwargs '{"text": true}'""": "observation.note is Text",
    },
    "sacd_rnn_pomdp": {
        "--env-id Pendulum-v1": "needs Discrete",
        """--env-id DelayedCatch --env-kwargs '{"runs": 0}'""": "runs must be",
        """--env-id toy_envs:Nested-v0 --env-kwargs '{"text": true}'""": "observation.note is Text",
        """--env-id toy_envs:Nested-v0 --env-kwargs '{"side": 84}' --convs 8 2 1""": "--convs",
        "--memory transformer": "lstm",
        "--alpha -1": "--alpha",
        "--target-entropy 1.5": "at most 1",
        "--td-lambda 2": "--td-lambda",
        "--tau 0": "--tau",
        "--batch-size 0": "--batch-size",
        "--buffer-size 340": "at least 341",
        "--buffer-size 1e12": "GiB; lower --buffer-size",
    },
    "ddpg_continuous": {
        "--env-id CartPole-v1": "discrete or mixed actions Discrete(2)",
        """--env-id toy_envs:Counter-v0 --env-kwargs '{"bounds": [[0, 0], [1, Infinity]]}'""": "unbounded",
        """--env-id toy_envs:Counter-v0 --env-kwargs '{"bounds": [[-3.4e38], [3.4e38]]}'""": "unbounded",
        """--env-id toy_envs:Nested-v0 --env-kwargs '{"text": true, "continuous": true}'""": "observation.note is Text",
        "--noise pink": "gaussian",
        "--exploration-noise -1": "--exploration-noise",
        "--policy-frequency 0": "--policy-frequency",
        "--tau 0": "--tau",
        "--buffer-size 1e12": "GiB; lower --buffer-size",
    },
}


def test_a_wrong_flag_of_the_algorithm(script, refused):
    for flags, phrase in OWN_MISTAKES[script.__name__].items():
        refused(flags, phrase)


def test_a_video_of_a_task_that_cannot_be_drawn(script, refused):
    refused(f"{counter(script)} --capture-video --eval-episodes 1", "a task that renders")


@pytest.mark.parametrize(
    ("flag", "module"), [("--track", "wandb"), ("--capture-video", "imageio_ffmpeg"), ("--capture-video", "pygame")]
)
def test_a_missing_extra(script, refused, monkeypatch, flag, module):
    monkeypatch.setitem(sys.modules, module, None)
    refused(f"{tiny(script)} {flag} --eval-episodes 1", module.split("_")[-1])


@pytest.mark.scripts("ppo_atari")
def test_flags_are_checked_against_their_own_preset(script):
    assert script.parse_args(shlex.split("--preset classic --num-envs 1 --num-steps 5")).num_minibatches == 1


@pytest.mark.atari
def test_the_refusal_names_both_sizes(script, refused, monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**20, "SC_PAGE_SIZE": 4096}.get)
    refused("--device cpu" if is_dqn(script) else "--device cpu --num-steps 25000", "6.6 GiB", "4.0 GiB")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("""--env-kwargs '{"colour": 1}'""", "colour"),
        ("--run-dir file/below", "file/below"),
    ],
)
def test_what_a_library_refuses_leaves_no_folder(script, train, flags, phrase):
    Path("file").touch()
    with pytest.raises((TypeError, OSError), match=phrase):
        train(f"{tiny(script)} {flags}")
    assert list(Path().iterdir()) == [Path("file")]


@pytest.mark.parametrize(("nan", "name"), [("observation", "observation.inner.wallet.0"), ("reward", "reward")])
def test_a_nan_from_the_environment_is_named(script, train, nan, name):
    kwargs = json.dumps({"nan": nan, "continuous": is_ddpg(script)})
    with pytest.raises(script.UsageError, match=f"the {name} is not finite"):
        train(
            f"{tiny(script)} --env-id toy_envs:Nested-v0 --env-kwargs '{kwargs}' --checkpoint-frequency 1 --run-dir run"
        )
    assert checkpoint("run")["counters"]["step"] == 2


def test_a_reward_may_be_an_array_of_one_number(script, train, monkeypatch):
    monkeypatch.setattr(Counter, "step", lambda self, _: (self.obs, np.full(self.length, 2.0), True, False, {}))
    assert train(f"{counter(script, length=1)} --total-timesteps 8 --eval-episodes 1")["eval_mean"] == 2
    with pytest.raises(ValueError, match="size 1"):
        train(f"{counter(script, length=2)} --total-timesteps 8")


def test_a_bug_in_the_users_constructor_keeps_its_traceback(script, monkeypatch):
    monkeypatch.setattr(Counter, "__init__", lambda self: {}["size"])
    monkeypatch.setattr(sys, "argv", ["script.py", "--env-id", "toy_envs:Counter-v0"])
    with pytest.raises(KeyError, match="size"):
        script.main()


def test_an_occupied_folder(script, refused):
    Path("run").mkdir()
    Path("run/thesis.tex").write_text("months of work")
    refused(f"{tiny(script)} --run-dir run", "not empty")


@pytest.mark.scripts("dqn_atari", "ddpg_continuous", "sacd_rnn_pomdp")  # the others have DQN's `parse_args`
@pytest.mark.parametrize("flag", ["--resume", "--evaluate"])
@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save({"weights": torch.ones(1)}, path), "not from one of these scripts"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "damaged"),
        (lambda path: torch.save(checkpoint("run") | {"algorithm": "other"}, path), "is from other"),
        (lambda path: torch.save(checkpoint("run") | {"format_version": 99}, path), "in format 99"),
        (lambda path: torch.save(checkpoint("run") | {"settings": {"extra": 1}}, path), "lacks the settings"),
        (lambda path: torch.save(checkpoint("run") | {"format_version": 1}, path), "benchmark_scripts/migrate.py run"),
    ],
)
def test_a_bad_checkpoint(script, train, refused, flag, damage, phrase):
    train(f"{tiny(script)} --total-timesteps 8 --run-dir run")
    damage(Path("run/checkpoint.pt"))
    refused(f"{flag} run", phrase)


def test_a_resume_keeps_what_defines_the_run(script, interrupted, refused):
    interrupted(f"{tiny(script)} --run-dir run", 20)
    refused("--resume run --gamma 0.5", "--gamma cannot change", "has 0.9")
    refused("--resume run --run-dir other", "only one")
    refused("--resume run --preset fast", "--preset cannot change")
    refused("--resume run --total-timesteps 10", "20 steps done")
    refused("--resume run --seed 2", "--seed cannot change")
    refused("--evaluate run --num-envs 2", "--num-envs cannot change")
    Path("run/replay.pt").write_bytes(b"rubbish")
    refused("--resume run", "replay.pt", "damaged")


def test_another_scripts_run_is_named_as_such(script, refused):
    other = importlib.import_module(REFERENCES[REFERENCES.index(script.__name__) - 1])
    other.train(other.parse_args(shlex.split(f"{tiny(other)} --total-timesteps 4 --run-dir run")))
    refused("--resume run", f"is from {other.__name__}")


@pytest.mark.parametrize("flags", ["--env-id Pong-v4", "--env-id Nothing-v0"])
@pytest.mark.once
def test_a_real_process_prints_nothing_else(script, flags):
    process = start(script, flags.split())
    out, err = process.communicate()
    assert (process.returncode, out, err.count("\n"), err[:6]) == (1, "", 1, "error:")


def test_a_missing_gpu_points_to_the_cpu(refused):
    refused("--device cuda:99", "cuda:99", "--device cpu")


def test_a_card_that_pytorch_lists_but_cannot_use_points_to_the_cpu(refused, monkeypatch):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for...")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=error))
    refused("", "cannot use cuda", "no kernel image", "--device cpu")


def test_auto_never_picks_mps(script, train, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    train(f"{tiny(script)} --device auto --total-timesteps 1 --run-dir run")
    assert json.loads(Path("run/config.json").read_text())["machine"]["device"] == "cpu"


@pytest.mark.dqns
def test_the_smallest_replay_that_is_accepted_still_learns(script, train):
    assert train(f"{counter(script, length=1)} --n-step 9 --buffer-size 17 --total-timesteps 80")["updates"] == 18
