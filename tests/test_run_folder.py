"""What a run shows and writes: banner, progress, tables, TensorBoard, W&B and videos."""

import json
import os
import pty
import shlex
import sys
import termios
from contextlib import nullcontext, suppress
from dataclasses import fields
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    column,
    counter,
    evaluator,
    is_atari,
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


def test_the_files_of_a_run(script, train, spy):
    records = spy(script.Run, "record_update")
    flags = f"{counter(script)} --num-envs 2 --total-timesteps 40 --log-frequency 16 --eval-episodes 2 --run-dir run"
    result, loss = train(flags if off_policy(script) else f"{flags} --num-steps 2"), main_loss(script)
    assert json.loads(Path("run/result.json").read_text()) == result
    assert result == {"steps": 40, "updates": 10, "seconds": result["seconds"], "eval_returns": [3, 3], "eval_mean": 3}
    config = json.loads(Path("run/config.json").read_text())
    assert (config["settings"]["num_envs"], config["versions"]["torch"]) == (2, torch.__version__)
    assert checkpoint("run")["format_version"] == 1

    assert Path("run/episodes.csv").read_text().startswith("step,seconds,return,length\n")
    assert column("run", "episodes", "step") == [5, 6, 11, 12, 17, 18, 23, 24, 29, 30, 35, 36]
    rows = table("run", "progress")
    assert [(row["step"], row["updates"]) for row in rows] == [(16, 4), (32, 8), (40, 10)]
    assert rows[1][loss] == pytest.approx(np.mean([losses[loss].item() for _, losses in records[4:8]]))
    assert [row["env_share"] + row["act_share"] + row["learn_share"] for row in rows] == pytest.approx([1] * 3)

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

    monkeypatch.setattr(script.time, "monotonic", tick)
    monkeypatch.setattr(script, evaluator(script), slow_evaluation)
    assert 0 < train(f"{counter(script)} --total-timesteps 20 --eval-frequency 5 --eval-episodes 1")["seconds"] < 1000


def test_default_folders_never_collide(script, train):
    for _ in range(2):
        train(f"{counter(script)} --total-timesteps 4 --exp-name my/idea")
    assert len(list(Path("runs").glob("toy_envs_Counter-v0__my_idea__1__*/result.json"))) == 2


@pytest.mark.atari
def test_the_banner_and_plain_progress_lines(script, train, capsys):
    size = "--buffer-size 1e5 --learning-starts 32" if is_dqn(script) else "--num-steps 20000"
    train(f"{small(script)} --total-timesteps 32 --log-frequency 16 {size} --run-dir here")
    out = capsys.readouterr().out
    for phrase in ("cpu, fp32", '"sticky_actions": 0.0', "0.66 GiB", "run folder: here", "--preset fast", "step 16, "):
        assert phrase in out
    assert "ended before its first update" in out and "nan" not in out


def test_the_banner_names_the_preset_for_a_vector_task(script, train, capsys):
    train(f"{counter(script)} --preset reference --total-timesteps 1")
    assert f"--preset {'classic' if is_atari(script) else 'fast'} learns" in capsys.readouterr().out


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
def test_wandb_tells_the_runs_of_a_sweep_apart(script, train, monkeypatch):
    started = []
    monkeypatch.setattr("wandb.init", lambda **options: nullcontext(started.append(options["name"])))
    for name in ("a", "b"):
        train(f"{counter(script)} --total-timesteps 4 --track --run-dir {name}/seed1")
    assert started == ["a/seed1", "b/seed1"]


@pytest.mark.once
def test_wandb_receives_the_log_offline(script, tmp_path):
    flags = shlex.split(f"{counter(script)} --total-timesteps 30 --track --wandb-project-name a-project")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    process = start(script, flags, env=offline)
    err = process.communicate()[1]
    assert process.returncode == 0, err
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
    sends, frames = spy(script.Environments, "send"), spy(Format.Writer, "append_data")
    monkeypatch.setattr(script.Agent, "play", lambda *_: np.array([int(len(frames) != len(sends) + 1) * 99]))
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


@pytest.mark.scripts("dqn_atari", "sacd_rnn_pomdp")
def test_a_users_own_environment_is_found_in_the_working_folder(script):
    Path("my_task.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'toy_envs:Counter')")
    process = start(script, f"{tiny(script)} --env-id my_task:Mine-v0 --total-timesteps 6 --eval-episodes 1".split())
    assert json.loads(process.communicate()[0].splitlines()[-1])["eval_returns"] == [3]
