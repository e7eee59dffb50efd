"""What a run shows and writes: banner, progress, tables, TensorBoard, W&B and videos."""

import itertools
import json
import os
import pty
import re
import shlex
import signal
import sys
import termios
from contextlib import suppress
from dataclasses import fields
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from helpers import (
    SCRIPTS,
    checkpoint,
    column,
    counter,
    is_dqn,
    main_loss,
    off_policy,
    small,
    start,
    table,
    tiny,
    tiny_atari,
)
from imageio.core import Format
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

OWN_TAGS = {
    "ppo_atari": "charts/learning_rate losses/policy_loss losses/entropy losses/approx_kl losses/clipfrac"
    " losses/explained_variance",
    "sacd_rnn_pomdp": "charts/learning_rate charts/alpha losses/actor_loss losses/q_values losses/entropy",
    "ddpg_continuous": "losses/qf1_values losses/actor_loss",
}
OWN_TAGS["ppo_control"] = OWN_TAGS["ppo_atari"]


def test_the_files_of_a_run(script, train, spy):
    records = spy(script.Run, "record_update")
    flags = f"{counter(script)} --num-envs 2 --total-timesteps 40 --log-frequency 16 --eval-episodes 2 --run-dir run"
    result, loss = train(flags if off_policy(script) else f"{flags} --num-steps 2"), main_loss(script)
    assert json.loads(Path("run/result.json").read_text()) == result
    scores = {"eval_returns": [3, 3], "eval_mean": 3, "eval_cut": 0, "train_mean": 3}
    assert result == {"steps": 40, "updates": 10, "seconds": result["seconds"]} | scores
    config = json.loads(Path("run/config.json").read_text())
    assert (config["settings"]["num_envs"], config["versions"]["torch"]) == (2, torch.__version__)
    assert checkpoint("run")["format_version"] == 2
    assert Path("run/script.py").read_bytes() == Path(script.__file__).read_bytes()

    assert Path("run/episodes.csv").read_text().startswith("step,seconds,return,length\n")
    assert column("run", "episodes", "step") == [5, 6, 11, 12, 17, 18, 23, 24, 29, 30, 35, 36]
    rows = table("run", "progress")
    assert [(row["step"], row["updates"]) for row in rows] == [(16, 4), (32, 8), (40, 10)]
    assert rows[1][loss] == pytest.approx(np.mean([losses[loss].item() for _, losses in records[4:8]]))
    assert not [name for name in rows[0] if name.endswith("_share")]

    board = EventAccumulator("run").Reload()
    assert [event.value for event in board.Scalars("charts/episodic_return")] == [3] * 12
    own = OWN_TAGS.get(script.__name__, "charts/learning_rate charts/epsilon losses/q_values")
    for tag in ("charts/SPS", f"losses/{loss}", *own.split()):
        expected = [row[tag.split("/")[1]] for row in rows]
        assert [event.value for event in board.Scalars(tag)] == pytest.approx(expected)


def test_evaluation_is_not_counted_as_training_time(script, train, monkeypatch):
    clock = {"now": 0.0}

    def tick():
        clock["now"] += 1e-3
        return clock["now"]

    def slow_evaluation(*args):
        clock["now"] += 1000
        return {"eval_mean": 0.0}

    monkeypatch.setattr(script.time, "perf_counter", tick)
    monkeypatch.setattr(script, "evaluate", slow_evaluation)
    assert 0 < train(f"{counter(script)} --total-timesteps 20 --eval-frequency 5 --eval-episodes 1")["seconds"] < 1000


def test_default_folders_never_collide(script, train):
    for _ in range(2):
        train(f"{counter(script)} --total-timesteps 4 --exp-name my/idea")
    assert len(list(Path("runs").glob("toy_envs_Counter-v0__my_idea__1__*/result.json"))) == 2


@pytest.mark.atari
def test_the_first_line_names_the_folder_the_machine_and_the_buffer(script, train, capsys):
    size = "--buffer-size 1e5 --learning-starts 32" if is_dqn(script) else "--num-steps 20000"
    train(f"{small(script)} --total-timesteps 4 {size} --run-dir here")
    machine = {"device": "cpu", "precision": "fp32", "threads": 1}
    task = json.loads(Path("here/config.json").read_text())["protocol"] | {"obs_shape": (4, 84, 84)}
    assert capsys.readouterr().out == f"here: {machine}, with 0.66 GiB of buffer on cpu. Task: {task}\n"


def test_progress_comes_in_plain_lines_without_a_terminal(script, train, capsys):
    train(f"{counter(script)} --total-timesteps 32 --log-frequency 16")
    assert re.findall(r"step (\d+), \d+ steps/s, return 3.0\n", capsys.readouterr().out) == ["16", "32"]


def test_whatever_the_update_returns_is_logged_as_its_mean(script, train, monkeypatch):
    """Here a number and a vector, which appear only after the log's first row."""
    update, count = script.Agent.update, itertools.count(1)

    def with_more(self, *batch):
        n = next(count)
        return update(self, *batch) | ({"number": n, "vector": torch.tensor([0.0, 4 * n])} if n > 2 else {})

    monkeypatch.setattr(script.Agent, "update", with_more)
    train(f"{counter(script)} --total-timesteps 24 --log-frequency 8 --run-dir run")
    np.testing.assert_array_equal(column("run", "progress", "number"), [np.nan, 3.5, 5.5])
    assert [event.value for event in EventAccumulator("run").Reload().Scalars("losses/vector")] == [7, 11]


@pytest.mark.once
def test_an_edited_copys_run_opens_with_the_script_in_its_folder(script):
    line, source = "    gamma: Share", Path(script.__file__).read_text()
    Path("mine.py").write_text(edited := source.replace(line, f"    mine: Size = 1  # a new flag\n{line}"))
    flags = shlex.split(f"{counter(script)} --total-timesteps 8 --run-dir run")
    assert start(SimpleNamespace(__file__="mine.py"), flags).wait() == 0
    Path("mine.py").unlink()
    with pytest.raises(script.UsageError, match=r"lacks the settings \['mine'\]; open run with the run's script.py"):
        script.parse_args(["--resume", "run"])
    out, _ = start(
        SimpleNamespace(__file__="run/script.py"), ["--resume", "run", "--total-timesteps", "16"]
    ).communicate()
    assert json.loads(out.splitlines()[-1])["steps"] == 16 and Path("run/script.py").read_text() == edited


@pytest.mark.once
def test_a_resume_keeps_the_script_that_began_the_run(script, train):
    train(f"{counter(script)} --total-timesteps 8 --run-dir run")
    Path("run/script.py").write_text("# as it was")
    for steps in (16, 24):
        train(f"--resume run --total-timesteps {steps}")
    assert Path("run/script.first.py").read_text() == "# as it was"
    assert Path("run/script.py").read_bytes() == Path(script.__file__).read_bytes()


@pytest.mark.once
def test_a_terminal_gets_one_bar(script):
    """The bar appears after a second, and these steps take longer than that on any machine."""
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    flags = f"{counter(script)} --env-id toy_envs:Gated-v0 --total-timesteps 15 --log-frequency 5"
    process = start(script, shlex.split(flags), stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(reader, 4096):
            shown += chunk
    assert b"15/15" in shown and b"return 3.0" in shown
    assert "steps/s" not in process.communicate()[0]


@pytest.mark.scripts(*SCRIPTS)
def test_every_flag_has_help(script, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--help"])
    with pytest.raises(SystemExit, match="0"):
        script.main()
    out = capsys.readouterr().out
    assert all(f"--{field.name.replace('_', '-')}" in out for field in fields(script.Args))
    assert "steps to train for" in out


def test_the_config_says_what_auto_came_to(script, train):
    train(f"{counter(script)} --total-timesteps 4 --precision auto --run-dir run")
    config = json.loads(Path("run/config.json").read_text())
    assert config["settings"]["precision"] == "auto"
    assert config["machine"] == {"device": "cpu", "precision": "fp32", "threads": 1}


@pytest.mark.once
def test_wandb_keeps_one_run_for_each_folder_and_only_an_error_fails_it(script, train, interrupted, monkeypatch):
    started, exit_codes = [], []

    def init(**options):
        started.append(options)
        return SimpleNamespace(finish=exit_codes.append)

    monkeypatch.setitem(sys.modules, "wandb", wandb := module_from_spec(ModuleSpec("wandb", None)))
    wandb.init = init
    interrupted(f"{counter(script)} --total-timesteps 8 --track --run-dir a/seed1", 4)
    train("--resume a/seed1")
    with pytest.raises(script.UsageError, match="not finite"):
        train(f"{counter(script, odd=[2, 'nan'])} --track --run-dir b/seed1")
    assert [options["name"] for options in started] == ["a/seed1", "a/seed1", "b/seed1"] and exit_codes == [0, 0, 1]
    assert started[0]["id"] == started[1]["id"] != started[2]["id"] and started[1]["resume"] == "allow"


@pytest.mark.once
def test_wandb_receives_the_log_offline_up_to_a_quiet_ctrl_c(script, tmp_path):
    flags = f"{counter(script)} --total-timesteps 1e7 --log-frequency 30 --track --wandb-project-name a-project"
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    process = start(script, shlex.split(flags), env=offline, process_group=0)
    try:
        next(line for line in process.stdout if line.startswith("step 30"))
    finally:
        os.killpg(process.pid, signal.SIGINT)
    err = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in err, err
    (record,) = Path("wandb").glob("offline-run-*/*.wandb")
    for phrase in (
        b"a-project",
        b"toy_envs:Counter-v0",
        b"charts/episodic_return",
        f"losses/{main_loss(script)}".encode(),
    ):
        assert phrase in record.read_bytes()


@pytest.mark.once
@pytest.mark.parametrize("atari", [False, True], ids=["vector", "atari"])
def test_each_evaluation_episode_is_streamed_to_a_video(script, train, spy, monkeypatch, atari):
    flags = f"{tiny_atari(script)} --env-id BreakoutNoFrameskip-v4" if atari else tiny(script)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    train(f"{flags} --total-timesteps 16 --run-dir run")
    sends, frames = spy(script.Environments, "step"), spy(Format.Writer, "append_data")
    monkeypatch.setattr(script, "epsilon_greedy", lambda *_: np.array([int(len(frames) != len(sends) + 1) * 99]))
    train("--evaluate run --capture-video --eval-episodes 2")  # action 99, an error, unless the frame is written
    videos = [imageio.mimread(path, memtest=False) for path in sorted(Path("run/videos").iterdir())]
    assert len(videos) == 2 and sum(map(len, videos)) == len(sends)
    assert np.abs(videos[1][0].astype(int) - videos[1][-1]).max() > 50


@pytest.mark.scripts("ddpg_continuous", "sacd_rnn_pomdp")
def test_each_episode_of_a_vector_task_gets_a_video(script, train, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    task = {"sacd_rnn_pomdp": "--env-id DelayedCatch"}.get(script.__name__, "")
    flags = f"""{task} --env-kwargs '{{"max_episode_steps": 20}}' --capture-video --eval-episodes 2"""
    train(f"{tiny(script)} {flags} --total-timesteps 8 --run-dir run")
    videos = [imageio.mimread(path) for path in sorted(Path("run/videos").iterdir())]
    assert list(map(len, videos)) == [20, 20]
    assert np.abs(videos[1][0].astype(int) - videos[1][-1]).max() > 50
    train("--evaluate run --capture-video --eval-episodes 1")  # of the same step
    assert len(list(Path("run/videos").iterdir())) == 3


@pytest.mark.scripts("dqn_atari", "sacd_rnn_pomdp")
def test_a_users_own_environment_is_found_in_the_working_folder(script):
    Path("my_task.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'toy_envs:Counter')")
    process = start(script, f"{tiny(script)} --env-id my_task:Mine-v0 --total-timesteps 6 --eval-episodes 1".split())
    assert json.loads(process.communicate()[0].splitlines()[-1])["eval_returns"] == [3]
