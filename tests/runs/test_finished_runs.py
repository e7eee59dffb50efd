"""No harmless-looking command costs a finished run its agent or its result."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import SCRIPTS, checkpoint, counter, is_speedrun, tiny_atari
from toy_envs import Counter

every_script = pytest.mark.scripts(*SCRIPTS)


def short(script):
    game = """--env-kwargs '{"max_num_frames_per_episode": 60}'"""
    return (f"{tiny_atari(script)} {game}" if is_speedrun(script) else counter(script)) + " --total-timesteps 8"


def files():
    return {x: (x.read_bytes(), x.stat().st_mtime_ns) for x in Path("run").iterdir() if x.name != ".lock"}


@pytest.fixture
def scoring(script, monkeypatch):
    """`scoring(5, 1)` makes those the means of the coming evaluations."""
    evaluate, scores = script.evaluate, []
    monkeypatch.setattr(script, "evaluate", lambda *x: evaluate(*x) | {"eval_mean": scores.pop(0)})
    return lambda *means: scores.extend(means)


@pytest.mark.parametrize("has_best", [True, False], ids=["today", "as 0.2.0 left it"])
def test_an_extension_keeps_the_better_agent(script, train, scoring, has_best):
    scoring(500, 110, 501)
    train(f"{short(script)} --eval-episodes 1 --run-dir run")
    first = checkpoint("run")["agent"]["online"]
    os.rename("run/best.pt", "run/best.pt" if has_best else "elsewhere.pt")
    train("--resume run --total-timesteps 12 --eval-episodes 0")
    assert train("--resume run --total-timesteps 16 --eval-episodes 1")["eval_mean"] == 110
    best = torch.load("run/best.pt")
    assert (best["eval_mean"], best["counters"]["step"]) == (500, 8)
    assert not has_best or best["settings"]["eval_episodes"] == 1  # so it has not been written again
    torch.testing.assert_close(best["agent"]["online"], first, rtol=0, atol=0)
    train("--resume run --total-timesteps 20")
    assert torch.load("run/best.pt")["counters"]["step"] == 20


@every_script
def test_a_resume_with_nothing_to_do_changes_no_file_and_says_why(script, train, capsys):
    result, before = train(f"{short(script)} --eval-episodes 2 --run-dir run"), files()
    for flags in ("", "--eval-episodes 0", "--eval-episodes 1 --log-frequency 2"):
        assert train(f"--resume run {flags}") == result and files() == before
        assert "Nothing to do: run has reached its --total-timesteps" in capsys.readouterr().out


def test_a_reached_target_is_named_as_the_reason(script, train, capsys):
    result, before = train(f"{counter(script)} --target-return 3 --run-dir run"), files()
    assert train("--resume run --total-timesteps 1e6") == result and files() == before
    assert "reached its --target-return" in capsys.readouterr().out


@pytest.mark.once
def test_a_resume_plays_an_evaluation_that_was_skipped_or_whose_result_is_damaged(script, train):
    train(f"{short(script)} --run-dir run")
    assert train("--resume run --eval-episodes 2")["eval_returns"] == [3, 3]
    Path("run/result.json").write_text("{")
    assert train("--resume run")["eval_mean"] == json.loads(Path("run/result.json").read_text())["eval_mean"] == 3


@pytest.mark.once
def test_ctrl_c_during_evaluate_ends_with_one_line(script, train, monkeypatch, capsys):
    train(f"{short(script)} --run-dir run")
    before, _ = files(), capsys.readouterr()
    monkeypatch.setattr(Counter, "step", lambda *_: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(sys, "argv", shlex.split("script.py --evaluate run"))
    with pytest.raises(SystemExit, match="130"):
        script.main()
    assert tuple(capsys.readouterr()) == ("", "Interrupted.\n") and files() == before


def test_a_run_without_an_update_says_so(script, train, capsys):
    for flags in (f"{counter(script)} --total-timesteps 3 --eval-episodes 1 --run-dir run", "--evaluate run"):
        assert train(flags)["updates"] == 0 and "made no update in its 3 steps" in capsys.readouterr().err
    assert train("--resume run --total-timesteps 12")["updates"] and "no update" not in capsys.readouterr().err
