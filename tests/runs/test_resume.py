"""Checkpoints, and runs that are stopped and continued."""

import errno
import shlex
import signal
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    column,
    counter,
    is_dqn,
    main_loss,
    off_policy,
    start,
    table,
    tiny,
    tiny_atari,
    weight_hash,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Counter

REPLAY_EXTRAS = "--anneal-lr --n-step 3 --buffer-size 40 --double --dueling"
EXTRAS = {
    "qrdqn_atari": REPLAY_EXTRAS,
    "dqn_atari": f"{REPLAY_EXTRAS} --prioritized --weight-decay 0.1",
    "ppo_atari": "--anneal-lr --num-steps 7 --update-epochs 2 --num-minibatches 3",  # stops inside a rollout
    "ppo_control": "--num-steps 7 --update-epochs 2 --num-minibatches 3",
    "sacd_rnn_pomdp": "--anneal-lr --buffer-size 44 --td-lambda 0.9 --memory gru --shared-memory",
    "ddpg_continuous": "--buffer-size 41 --noise ou --normalize-obs --layer-norm",
}


@pytest.mark.parametrize("extras", [False, True])
def test_an_interrupted_run_equals_an_unbroken_one(script, train, interrupted, extras):
    flags = f"{counter(script, length=5, count_episodes=False)} --total-timesteps 200 --log-frequency 20"
    flags += " --target-network-frequency 30 --exploration-fraction 0.9" * is_dqn(script)
    flags += f" --num-envs 4 {EXTRAS[script.__name__]}" * extras
    train(f"{flags} --run-dir whole")
    interrupted(f"{flags} --run-dir parts", 100)
    assert not Path("parts/result.json").exists()
    train("--resume parts")
    assert weight_hash("parts") == weight_hash("whole")
    schedules = table("whole", "progress")[0].keys() & {"learning_rate", "epsilon", "alpha"}
    for key in ("step", "updates", main_loss(script), *schedules):
        np.testing.assert_array_equal(column("parts", "progress", key), column("whole", "progress", key))
    assert not Path("parts/replay.pt").exists()


@pytest.mark.dqns
def test_an_atari_run_resumes_with_its_replay(script, train, interrupted, spy):
    interrupted(f"{tiny_atari(script)} --center-frames --total-timesteps 60 --run-dir run", 40)
    mean_frame, adds = checkpoint("run")["agent"]["online"]["body.encoder.mean_frame"], spy(script.ReplayBuffer, "add")
    assert train("--resume run")["updates"] == 60 // 4
    assert len(adds[0][0]) == 60
    assert torch.equal(checkpoint("run")["agent"]["online"]["body.encoder.mean_frame"], mean_frame)


@pytest.mark.dqns
def test_extending_a_run_refills_the_replay_and_keeps_epsilon_low(script, train, capsys):
    flags = "--learning-starts 20 --exploration-fraction 0.8 --end-e 0.1 --log-frequency 20"
    train(f"{counter(script)} {flags} --total-timesteps 100 --run-dir run")
    result = train("--resume run --total-timesteps 200 --threads 2")
    assert "No saved replay" in capsys.readouterr().out
    assert column("run", "progress", "updates")[4:] == [20, 25, 30, 35, 40, 45]
    assert column("run", "progress", "epsilon")[4:] == [0.1] * 6
    assert (seconds := column("run", "progress", "seconds")) == sorted(seconds) and result["steps"] == 200


def test_a_setting_that_a_checkpoint_lacks_takes_its_default(script, train, interrupted):
    interrupted(f"{counter(script)} --total-timesteps 40 --exp-name other --run-dir run", 20)
    del (state := checkpoint("run"))["settings"]["exp_name"]
    torch.save(state, "run/checkpoint.pt")
    assert train("--resume run")["steps"] == 40
    assert checkpoint("run")["settings"]["exp_name"] == script.__name__


def test_a_signal_ends_an_evaluation_and_saves(script, train, monkeypatch):
    step = Counter.step

    def signalling(self, action):
        if self.total == 30:  # training takes only 20 steps
            signal.raise_signal(signal.SIGTERM)
        assert self.total < 32
        return step(self, action)

    monkeypatch.setattr(Counter, "step", signalling)
    with pytest.raises(SystemExit, match="143"):
        train(f"{counter(script, length=99)} --total-timesteps 20 --eval-episodes 1 --run-dir run")
    assert Path("run/replay.pt").exists() and not Path("run/result.json").exists()


def test_resuming_a_finished_run_trains_no_further(script, train):
    first = train(f"{tiny(script)} --total-timesteps 50 --num-envs 8 --eval-episodes 2 --run-dir run")
    assert train("--resume run") == first


def test_a_run_that_met_its_target_goes_on_without_it(script, train):
    assert train(f"{counter(script)} --target-return 3 --total-timesteps 50 --run-dir run")["steps"] == 30
    first = Path("run/config.json").read_text()
    assert train("--resume run --total-timesteps 80")["steps"] == 30
    assert train("--resume run --total-timesteps 80 --target-return None")["steps"] == 80
    assert Path("run/config.first.json").read_text() == first != Path("run/config.json").read_text()


@pytest.mark.off_policy
def test_an_empty_saved_replay_is_refilled(script, train, monkeypatch):
    train(f"{counter(script)} --learning-starts 20 --total-timesteps 40 --log-frequency 10 --run-dir run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(script, "evaluate", lambda *_: sys.exit(130))
        train("--resume run --eval-episodes 1")
    assert Path("run/replay.pt").exists()
    train("--resume run --total-timesteps 70")
    assert column("run", "progress", "updates")[3:] == [5, 7, 10, 12]


def test_a_moved_run_folder_resumes_where_it_is(script, train, interrupted):
    interrupted(f"{tiny(script)} --total-timesteps 50 --run-dir run", 20)
    Path("run").rename("moved here")
    assert train("--resume 'moved here'")["steps"] == 50
    assert not Path("run").exists()


def wait_for_step(process, step):
    deadline, path = time.monotonic() + 120, Path("run/progress.csv")
    while not (path.exists() and path.read_text().count("\n") > step // 50):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(  # `Run` has two texts; `interrupted` and `killed` test each script's loop
    ("script", "number"),
    [
        ("dqn_atari", signal.SIGKILL),
        ("ppo_control", signal.SIGKILL),
        ("sacd_rnn_pomdp", signal.SIGTERM),
        ("ppo_atari", signal.SIGINT),
    ],
    indirect=["script"],
    ids=lambda x: getattr(x, "name", x),
)
def test_a_real_process_is_stopped_and_resumed(script, train, number):
    flags = f"{counter(script)} --total-timesteps 1e7 --log-frequency 50 --checkpoint-frequency 300"
    warm_up = 48 * off_policy(script)
    flags += " --learning-starts 48" * off_policy(script)
    process = start(script, shlex.split(f"{flags} --run-dir run"))
    try:
        wait_for_step(process, 400)
        with pytest.raises(filelock.Timeout):
            train("--resume run")
        process.send_signal(number)
        out, err = process.communicate(timeout=60)
    finally:
        process.kill()
    killed, saved = number == signal.SIGKILL, checkpoint("run")["counters"]["step"]
    assert (process.returncode, err) == (-9 if killed else 128 + number, "")
    assert Path("run/replay.pt").exists() != killed
    total = (saved // 50 + 4) * 50
    time.sleep(1.01 - time.time() % 1)  # TensorBoard orders its files by the second in which they began
    if killed:
        with open("run/episodes.csv", "a") as file:
            file.write("1")  # a torn row
        train(f"--resume run --total-timesteps {total}")
    else:
        train(f"{out.split('Continue with ')[1]} --total-timesteps {total}")
    assert table("run", "progress")[-1]["updates"] == (total - warm_up) // 4
    assert column("run", "progress", "step") == list(range(50, total + 1, 50))
    episodes = column("run", "episodes", "step")
    assert episodes == [*range(3, saved + 1, 3), *range(saved + 3, total + 1, 3)]
    assert [event.step for event in EventAccumulator("run").Reload().Scalars("charts/episodic_return")] == episodes


@pytest.mark.parametrize("presses", [2, 3])
def test_only_a_third_ctrl_c_leaves_a_step_that_hangs(script, train, monkeypatch, presses):
    step = Counter.step

    def hanging(self, action):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return step(self, action)

    monkeypatch.setattr(Counter, "step", hanging)
    with pytest.raises(KeyboardInterrupt if presses == 3 else SystemExit):
        train(f"{counter(script)} --total-timesteps 8 --run-dir run")
    assert checkpoint("run")["counters"]["step"] == (0 if presses == 3 else 1) and Path("run/replay.pt").exists()


def test_a_full_disk_keeps_the_previous_checkpoint(script, train, monkeypatch):
    train(f"{tiny(script)} --total-timesteps 20 --run-dir run")
    before = weight_hash("run")

    def half_a_save(state, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", half_a_save)
    with pytest.raises(OSError, match="No space left"):
        train("--resume run --total-timesteps 40")
    assert weight_hash("run") == before
    assert not list(Path("run").glob("*.partial"))


@pytest.mark.once
def test_a_kill_during_a_save_keeps_the_previous_checkpoint(script, train, tmp_path):
    train(f"{tiny(script)} --total-timesteps 20 --run-dir run")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, torch\ntorch.save = lambda _, file: (file.write(b'half'), file.flush(), os.kill(os.getpid(), 9))"
    )
    assert start(script, ["--resume", "run", "--total-timesteps", "40"], env={"PYTHONPATH": str(tmp_path)}).wait() == -9
    assert checkpoint("run")["counters"]["step"] == 20
    assert train("--resume run --total-timesteps 40")["steps"] == 40


@pytest.mark.parametrize("log_frequency", [10, 10_000])
def test_a_non_finite_loss_keeps_the_last_good_checkpoint(script, train, log_frequency):
    flags = f"{counter(script, odd=[55, 3e38])} --checkpoint-frequency 50 --log-frequency {log_frequency}"
    flags += " --buffer-size 8 --batch-size 64" * off_policy(script)  # so that the bad step is drawn
    flags += " --no-normalize-reward" * hasattr(script.Args, "normalize_reward")
    with pytest.raises(script.UsageError, match=r"(loss|actor) is not finite"):
        train(f"{flags} --total-timesteps 200 --run-dir run")
    saved = checkpoint("run")
    assert saved["counters"]["step"] == 50
    assert all(x.isfinite().all() for x in saved["agent"]["online"].values())
