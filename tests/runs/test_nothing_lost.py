"""However a run is stopped, and however its resume fails, what it had is kept."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import gymnasium as gym
import pytest
import torch
from helpers import REFERENCES, checkpoint, column, counter, is_dqn, off_policy, start, tiny_atari, wait_until
from toy_envs import Counter


@pytest.fixture
def killed(script, train, monkeypatch):
    """`killed(flags, step)` trains until that step is under way, and leaves without saving."""

    def run(flags, step):
        def record_step(self, episodes, **schedules):
            if self.step > step:
                raise ChildProcessError
            original(self, episodes, **schedules)

        original = script.Run.record_step
        with monkeypatch.context() as patch, pytest.raises(ChildProcessError):
            patch.setattr(script.Run, "record_step", record_step)
            patch.setattr(script.Run, "suspend", lambda *_: None)
            train(flags)

    return run


@pytest.mark.parametrize(  # `main` is the same text in all
    ("script", "error"),
    [
        *((name, TimeoutError) for name in REFERENCES),
        ("dqn_atari", ModuleNotFoundError),
        ("dqn_atari", gym.error.Error),
    ],
    indirect=["script"],
)
def test_an_exception_from_the_environment_saves_the_run_and_keeps_its_traceback(script, train, monkeypatch, error):
    step = Counter.step

    def failing(self, action):
        if self.total == 30:
            raise error
        return step(self, action)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Counter, "step", failing)
        patch.setattr(sys, "argv", ["script.py", *shlex.split(f"{counter(script)} --total-timesteps 60 --run-dir run")])
        script.main()
    assert checkpoint("run")["counters"]["step"] == 30 and Path("run/replay.pt").exists()
    assert train("--resume run")["updates"] == 15


@pytest.mark.once
@pytest.mark.parametrize("nohup", [False, True])
def test_a_hang_up_saves_and_stops_unless_nohup_ignores_it(script, train, monkeypatch, request, nohup):
    def fatal(*_):
        raise AssertionError("this would have ended the process")

    old, step = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else fatal), Counter.step
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, old))
    monkeypatch.setattr(Counter, "step", lambda *x: signal.raise_signal(signal.SIGHUP) or step(*x))
    flags = f"{counter(script)} --total-timesteps 8 --run-dir run"
    if nohup:
        assert train(flags)["steps"] == 8
    else:
        with pytest.raises(SystemExit, match="129"):
            train(flags)
        assert checkpoint("run")["counters"]["step"] == 1 and Path("run/replay.pt").exists()


@pytest.mark.once
def test_a_closed_pipe_saves_the_run(script, train):
    flags = f"{counter(script)} --total-timesteps 1e7 --log-frequency 50 --run-dir run"
    with start(script, shlex.split(flags), stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        process.stdout.close()
        try:
            wait_until(lambda: process.poll() is not None, 60)
        finally:
            process.kill()
    saved = checkpoint("run")["counters"]["step"]
    assert saved >= 50 and process.returncode != 0 and Path("run/replay.pt").exists()
    assert train(f"--resume run --total-timesteps {saved + 10}")["updates"] == (saved + 10) // 4


@pytest.mark.once
def test_a_resume_goes_on_from_what_was_saved_last_and_reads_it_under_the_lock(script, interrupted, monkeypatch):
    interrupted(f"{counter(script)} --total-timesteps 100 --run-dir run", 10)
    args, load, steps = script.parse_args(["--resume", "run"]), script.load, []
    interrupted("--resume run", 80)  # the old process saves while the new one starts

    def locked_load(path, **options):
        with pytest.raises(filelock.Timeout):
            filelock.FileLock("run/.lock", blocking=False).acquire()
        steps.append((state := load(path, **options)).get("counters", state)["step"])
        return state

    monkeypatch.setattr(script, "load", locked_load)
    assert script.train(args)["updates"] == 25 and steps == [80, 80]


def test_a_resume_that_fails_before_its_first_step_keeps_the_result(script, train, monkeypatch):
    train(f"{counter(script)} --total-timesteps 20 --eval-episodes 1 --run-dir run")
    result = Path("run/result.json").read_text()
    for method in ("reset", "step"):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Counter, method, lambda *_, **__: 1 / 0)
            train("--resume run --total-timesteps 40")
        assert Path("run/result.json").read_text() == result


@pytest.mark.once
@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x + "\n \n,,,\n",
        lambda x: "\ufeff" + x.replace("\n", "\r\n").strip(),
        lambda x: x.replace("\n3,", '\n"3",'),
    ],
)
def test_a_log_that_an_editor_has_saved_is_resumed(script, train, edit):
    train(f"{counter(script)} --total-timesteps 9 --run-dir run")
    (path := Path("run/episodes.csv")).write_text(edit(path.read_text()), "utf-8")
    train("--resume run --total-timesteps 15")
    assert column("run", "episodes", "step") == [3, 6, 9, 11, 14]  # the refill took one step


def test_a_failed_save_keeps_the_old_replay_and_the_run_goes_on(script, train, interrupted, monkeypatch, spy):
    interrupted(f"{counter(script)} --total-timesteps 60 --checkpoint-frequency 8 --run-dir run", 21)
    old, save = Path("run/replay.pt").read_bytes(), torch.save

    def no_room_for_a_replay(state, file):
        if "agent" not in state:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, file)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", no_room_for_a_replay)
        interrupted("--resume run", 42)
    assert Path("run/replay.pt").read_bytes() == old and checkpoint("run")["counters"]["step"] == 42
    adds = spy(script.ReplayBuffer, "add") if is_dqn(script) else None
    assert train("--resume run")["updates"] == (15 if off_policy(script) else 42 // 4 + 18 // 4)
    assert adds is None or len(adds[0][0]) == 21 + 18


def test_a_kill_early_in_an_extension_keeps_the_new_length(script, train, killed):
    train(f"{counter(script)} --total-timesteps 20 --run-dir run")
    killed("--resume run --total-timesteps 40", 22)
    assert not Path("run/result.json").exists()
    assert train("--resume run")["steps"] == 40


def test_another_runs_replay_is_refused(script, train, interrupted):
    for name in ("run", "twin"):  # with the same settings, seed and step
        interrupted(f"{counter(script)} --total-timesteps 40 --run-dir {name}", 21)
    shutil.copy("twin/replay.pt", "run")
    with pytest.raises(script.UsageError, match=r"run/replay\.pt is from another run"):
        train("--resume run")
    os.remove("run/replay.pt")
    shutil.copytree("run", "fork")
    interrupted("--resume fork", 30)
    shutil.copy("fork/replay.pt", "run")
    with pytest.raises(script.UsageError, match="from another run"):
        train("--resume run")
    os.remove("run/replay.pt")
    assert train("--resume run")["updates"] == (10 if off_policy(script) else 21 // 4 + 19 // 4)


@pytest.mark.parametrize(
    ("how", "total", "num_envs"), [("extended", 90, 1), ("extended", 150, 3), ("killed", 90, 3), ("killed", 150, 1)]
)
def test_a_run_without_its_buffer_skips_no_update(script, train, killed, how, total, num_envs):
    """The refill takes 42 steps, which is more than the shorter run has left. PPO's new rollouts start at step 66."""
    flags = f"{counter(script)} --num-envs {num_envs} --checkpoint-frequency 66"
    flags += " --learning-starts 42" if off_policy(script) else f" --num-steps {15 // num_envs}"
    if how == "extended":
        train(f"{flags} --total-timesteps 66 --run-dir run")
    else:
        killed(f"{flags} --total-timesteps {total} --run-dir run", 78)
    expected = total // 4 - 42 // 4 if off_policy(script) else 66 // 15 + (total - 66) // 15
    assert train(f"--resume run --total-timesteps {total}")["updates"] == expected


@pytest.mark.scripts("dqn_atari", "qrdqn_atari", "speedrun_atari")
def test_updates_wait_for_the_refill_which_survives_a_stop_and_is_off_the_count(script, train, monkeypatch, capsys):
    flags = "--learning-starts 20 --learning-rate 0.001" + " --anneal-lr" * hasattr(script.Args, "anneal_lr")
    train(f"{tiny_atari(script)} {flags} --total-timesteps 24 --run-dir run")
    add, update, held, seen = script.ReplayBuffer.add, script.Agent.update, [], []

    def adding(buffer, transition):
        add(buffer, transition)
        held.append(len(buffer))
        if len(held) == 7:
            signal.raise_signal(signal.SIGTERM)

    def updating(agent, *batch):
        seen.append((held[-1], 1000 * agent.optimizer.param_groups[0]["lr"].item()))
        return update(agent, *batch)

    monkeypatch.setattr(script.ReplayBuffer, "add", adding)
    monkeypatch.setattr(script.Agent, "update", updating)
    with pytest.raises(SystemExit, match="143"):
        train("--resume run --total-timesteps 40")
    assert "refilling it with 20 steps" in capsys.readouterr().out and checkpoint("run")["counters"]["step"] == 24
    assert train("--resume run")["updates"] == 5 and held == list(range(1, 20 + 16 + 1))
    assert seen == [(20 + step - 24, pytest.approx(1 - step / 40)) for step in (27, 31, 35, 39)]


@pytest.mark.off_policy
def test_the_episodes_of_a_refill_are_not_logged(script, train, spy):
    train(f"{counter(script)} --learning-starts 12 --total-timesteps 15 --run-dir run")
    steps = spy(Counter, "step")
    train("--resume run --total-timesteps 21")
    refill = 9 if hasattr(script.Args, "memory") else 12  # SAC-discrete counts each episode's first row too
    assert len(steps) == refill + 6 and column("run", "episodes", "step") == [3, 6, 9, 12, 15, 18, 21]


@pytest.mark.scripts("ppo_atari", "ppo_control")
def test_a_lost_rollout_is_replaced_by_a_whole_new_one(script, train, interrupted, killed, spy, monkeypatch, capsys):
    flags = f"{counter(script, length=99)} --num-steps 10 --checkpoint-frequency 7 --learning-rate 0.001"
    interrupted(f"{flags} --total-timesteps 30 --run-dir run", 5)  # this replay.pt is stale by step 7
    killed("--resume run", 8)
    updates, rates, step = spy(script.Agent, "update"), [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda x: rates.append(x.param_groups[0]["lr"].item()) or step(x))
    train("--resume run")
    assert "a whole new rollout" in capsys.readouterr().out
    assert rates == pytest.approx([1e-3 * (1 - 7 / 30), 1e-3 * (1 - 17 / 30)])
    first, second = (sorted(batch.obs.flatten(1)[:, 1].tolist()) for _, batch in updates)
    assert first == list(range(10)) and second == list(range(10, 20))


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_an_extension_shorter_than_a_window_makes_its_updates(script, train):
    train(f"{counter(script, length=99)} --window 40 --num-envs 2 --total-timesteps 100 --run-dir run")
    assert train("--resume run --total-timesteps 120")["updates"] == 30


@pytest.mark.once
def test_an_evaluation_that_was_stopped_is_played_after_the_resume(script, train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(script, "evaluate", lambda *_: sys.exit(143))
        train(f"{counter(script)} --total-timesteps 25 --eval-frequency 10 --eval-episodes 1 --run-dir run")
    train("--resume run")
    assert column("run", "evaluations", "step") == [11, 20]


@pytest.mark.once
@pytest.mark.parametrize("line", [b"total,,9,9\n", b"3,0,1,3,extra\n", b"caf\xe9\n"])
def test_a_log_that_cannot_be_read_is_named_and_left_as_it_is(script, train, line):
    train(f"{counter(script)} --total-timesteps 9 --run-dir run")
    (path := Path("run/episodes.csv")).write_bytes(log := path.read_bytes() + line)
    with pytest.raises(script.UsageError, match=r"run/episodes\.csv is damaged"):
        train("--resume run --total-timesteps 15")
    assert path.read_bytes() == log and Path("run/result.json").exists()


@pytest.mark.once
def test_a_clock_that_has_not_moved_stops_nothing(script, train, monkeypatch):
    monkeypatch.setattr(script.time, "perf_counter", lambda: 0.0)
    train(f"{counter(script)} --total-timesteps 17 --log-frequency 16 --run-dir run")
    assert json.loads(Path("run/result.json").read_text())["steps"] == checkpoint("run")["counters"]["step"] == 17


@pytest.mark.once
def test_the_hint_to_resume_is_a_command_that_a_shell_takes(script, train, interrupted, capsys):
    interrupted(f"{counter(script)} --total-timesteps 8 --run-dir 'my run; $HOME'", 4)
    assert train(capsys.readouterr().out.split("Continue with ")[1])["steps"] == 8
